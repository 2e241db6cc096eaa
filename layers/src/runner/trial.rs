//! Dry runs, which tell what a piece of work will hold without taking the memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeDevice;
use burn_flex::{FlexTensor, Layout};
use cubecl::dry_run::{DryRun, launch_mode};
use cubecl::logging::{LaunchObservation, LaunchObserver};

use super::{Program, Runner, TURN, call, exactly, is_stock, panics, stage};
use crate::cuda::tune::Tuning;
use crate::memory::ledger::{self, Span};
use crate::memory::lives::Lives;
use crate::memory::{self, arena, paper, watch};
use crate::{Error, raw::Raw};

/// What CubeCL may keep in a CUDA pool for one of Burn's kernels: its tensors' shapes and strides.
const METADATA: u64 = 512;

/// For the losses of earlier steps that are still on their way to the host.
const IN_FLIGHT: u64 = 8192;

/// What a dry run found. Sizes are in bytes.
#[derive(Clone, Debug)]
pub struct Trial {
    /// On a GPU, the results that are laid out in one slab.
    pub arena: u64,
    /// The other results, and on the CPU all of them.
    pub pool: u64,
    /// What stays on the device while other work runs.
    pub metadata: u64,
    /// On the CPU, the most that one kernel allocates besides its results. `pool` excludes it.
    pub scratch: u64,
    /// The tensors that the work returns, each of which is copied to the host.
    pub outputs: u64,
    /// The phases, in order.
    pub spans: Vec<Span>,
    /// The results of the forward pass. An extrapolated trial has none.
    pub lives: Arc<Lives>,
    /// Whether much of it was computed after all, as Burn's CPU operations and its `autotune` are.
    pub was_real: bool,
    /// About how many of Burn's own operations there were.
    pub stock: u64,
    pub(super) program: Option<Program>,
}

impl Runner {
    /// Whether [`measure`](Self::measure) works: with replay on, and on the CPU with the
    /// [`CountingAllocator`](crate::memory::CountingAllocator).
    pub fn can_measure(&self) -> bool {
        self.replay && (self.gpu.is_some() || memory::is_counting())
    }

    /// Lets go of the arena, and tells what is held on a GPU without it. Trials leave that out.
    pub fn release(&mut self) -> Result<u64, Error> {
        (self.recording, self.slab, self.last) = (None, None, None);
        let Some(gpu) = &self.gpu else { return Ok(0) };
        gpu.client().memory_cleanup().map_err(Error::device)?;
        memory::sample(gpu);
        self.pooled = memory::pooled(gpu);
        Ok(memory::usage(gpu).bytes_reserved)
    }

    /// A dry run of `work`, on stand-ins for its `inputs` and for what `arrange` makes of its
    /// `resident` tensors, which are not counted. It follows a [`release`](Self::release).
    pub fn measure<R>(
        &mut self,
        resident: &[(Shape, DType)],
        arrange: impl Fn(Vec<Raw>) -> R,
        inputs: &[(Shape, DType)],
        tuning: Tuning,
        work: impl Fn(R, Vec<Raw>) -> Vec<Raw>,
    ) -> Result<Trial, Error> {
        let Some(gpu) = self.gpu.clone() else {
            return Ok(paper::during(|| {
                let resident = arrange(zeros(resident));
                on_cpu(|| call(|inputs| work(resident, inputs), zeros(inputs)))
            }));
        };
        let attempt = || self.on_gpu(&gpu, resident, &arrange, inputs, tuning, &work);
        let trial = attempt()?;
        // Burn's `autotune` times its kernels at their first use, on tensors that no later run makes.
        if trial.was_real { attempt() } else { Ok(trial) }
    }

    fn on_gpu<R>(
        &self,
        gpu: &CubeDevice,
        resident: &[(Shape, DType)],
        arrange: impl FnOnce(Vec<Raw>) -> R,
        inputs: &[(Shape, DType)],
        tuning: Tuning,
        work: impl FnOnce(R, Vec<Raw>) -> Vec<Raw>,
    ) -> Result<Trial, Error> {
        let _turn = crate::lock(&TURN);
        let launches = Arc::new(Launches::default());
        let (dry_run, observation) = (DryRun::new(), LaunchObservation::new(launches.clone()));
        let stand_in =
            |(shape, dtype): &(Shape, _)| arena::stand_in(gpu, shape.clone(), *dtype).into();
        let resident = arrange(resident.iter().map(stand_in).collect());
        let mut outputs = 0;
        let run = || outputs = sum_bytes(call(|inputs| work(resident, inputs), stage(gpu, inputs)));
        let (script, spans, lives) = ledger::keep(Some(gpu), || {
            tuning.during(|| exactly(gpu, || arena::trace(gpu, run)))
        });
        let pool = memory::pooled(gpu).saturating_sub(self.pooled);
        drop((dry_run, observation));
        gpu.client().memory_cleanup().map_err(Error::device)?;
        // A dry run compiles each kernel that the work will launch.
        panics::check(gpu)?;
        let (script, is_cuda) = (Arc::new(script?), matches!(gpu, CubeDevice::Cuda(_)));
        let stock = launches.stock.load(Ordering::Relaxed);
        Ok(Trial {
            arena: script.bytes,
            pool: pool + script.lasting_bytes() + IN_FLIGHT,
            metadata: u64::from(is_cuda) * stock * METADATA,
            scratch: 0,
            outputs,
            spans,
            lives: lives.into(),
            was_real: launches.real.load(Ordering::Relaxed),
            stock,
            program: Some(Program {
                script,
                recordable: is_cuda && !launches.draws.load(Ordering::Relaxed),
                tuning: tuning.settled(),
            }),
        })
    }
}

fn zeros(tensors: &[(Shape, DType)]) -> Vec<Raw> {
    let zeros = tensors.iter().map(|(shape, dtype)| {
        let words = (shape.num_elements() * dtype.size()).div_ceil(4);
        FlexTensor::new(
            paper::zeros(words),
            Layout::contiguous(shape.clone()),
            *dtype,
        )
        .into()
    });
    zeros.collect()
}

fn sum_bytes(tensors: Vec<Raw>) -> u64 {
    tensors.iter().map(Raw::bytes).sum()
}

fn on_cpu(run: impl FnOnce() -> Vec<Raw>) -> Trial {
    let ((outputs, spans, lives), was_real, stock, scratch) = watch::during(0, || {
        let trace = ledger::keep(None, || sum_bytes(run()));
        (
            trace,
            watch::is_real(),
            watch::on_heap(),
            watch::max_scratch_bytes(),
        )
    });
    let peak = spans.iter().map(|span| span.peak).max().unwrap_or(0);
    Trial {
        arena: 0,
        // Threads take turns in another order each time, and tables grow when they must.
        pool: peak + peak / if was_real { 50 } else { 200 },
        metadata: 0,
        scratch,
        outputs,
        spans,
        lives: lives.into(),
        was_real,
        stock,
        program: None,
    }
}

#[derive(Default)]
struct Launches {
    /// Burn's random kernels take their seed as an argument, which a graph would freeze, so that
    /// stock dropout would draw one mask for ever.
    draws: AtomicBool,
    /// Those of Burn's kernels that may read shapes and strides from the device.
    stock: AtomicU64,
    /// Whether any ran in spite of the dry run.
    real: AtomicBool,
}

impl LaunchObserver for Launches {
    fn launched(&self, kernel: &'static str) {
        ledger::launch(0);
        if !launch_mode().is_skipped() {
            self.real.store(true, Ordering::Relaxed);
        }
        // Every backward pass starts with the same fill.
        if is_stock(kernel) && !kernel.contains("full_kernel") {
            self.stock.fetch_add(1, Ordering::Relaxed);
        }
        if kernel.contains("cubek_random") {
            self.draws.store(true, Ordering::Relaxed);
        }
    }
}

impl Trial {
    /// The trial that lies `steps` times as far beyond this one as this one is beyond `smaller`.
    pub fn extrapolated(&self, smaller: &Self, steps: f64) -> Self {
        let on = |last: u64, first: u64| last + (last.saturating_sub(first) as f64 * steps) as u64;
        let spans = self
            .spans
            .iter()
            .zip(&smaller.spans)
            .map(|(last, first)| Span {
                phase: match (last.phase, first.phase) {
                    (
                        ledger::Phase::Backward { block, outputs },
                        ledger::Phase::Backward { outputs: fewer, .. },
                    ) => ledger::Phase::Backward {
                        block,
                        outputs: on(outputs, fewer),
                    },
                    (phase, _) => phase,
                },
                start: on(last.start, first.start),
                peak: on(last.peak, first.peak),
                work: on(last.work, first.work),
                ..*last
            });
        let spans: Vec<_> = spans.collect();
        let peak = spans.iter().map(|span| span.peak).max().unwrap_or(0);
        Self {
            pool: peak + peak / 30,
            scratch: on(self.scratch, smaller.scratch),
            outputs: on(self.outputs, smaller.outputs),
            spans,
            lives: Arc::default(),
            ..self.clone()
        }
    }
}
