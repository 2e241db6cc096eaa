//! Runs the same work again and again in a fixed amount of memory, as a CUDA graph where it can.

mod panics;
mod profile;
mod trial;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Shape, TensorData};
use burn_cubecl::CubeDevice;
use burn_flex::FlexTensor;
use cubecl::MemoryAllocationMode;
use cubecl::client::Graph;
use cubecl::logging::{LaunchObservation, LaunchObserver};

use crate::cuda::{self, Landing, tune::Tuning};
use crate::memory::arena::{self, Script};
use crate::memory::{
    self,
    slab::{Slab, counted_apart},
    watch,
};
use crate::{
    Error,
    device::gpu_of,
    raw::Raw,
    tap,
    transfer::{Readback, pinned},
};
pub use panics::{attempt, catch_kernel_failure};
pub use profile::{KernelTime, profile};
pub use trial::Trial;

/// Tensors in, tensors out. Apart from its effects on the device, it must do the same each time
/// for the same shapes: it is also called to record, when no kernel runs.
pub type Work<'a> = &'a mut dyn FnMut(Vec<Raw>) -> Vec<Raw>;

/// A kind of work, and the shapes of its inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key(&'static str, Vec<(Shape, DType)>);

#[derive(Clone, Debug)]
struct Program {
    script: Arc<Script>,
    recordable: bool,
    tuning: Tuning,
}

struct Recording {
    graph: Graph,
    inputs: Vec<(Raw, Option<Landing>)>,
    outputs: Vec<Raw>,
}

/// Runs pieces of [`Work`] that share one arena, as large as the most demanding of them.
///
/// Each kind of work is [measured](Self::measure) for each set of input shapes, and then
/// [adopted](Self::adopt). CubeCL's dry run is process-wide: kernels that other threads launch in
/// that moment, other than through a `Runner`, are skipped too.
pub struct Runner {
    gpu: Option<CubeDevice>,
    replay: bool,
    programs: HashMap<Key, Program>,
    slab: Option<Slab>,
    host_peak: u64,
    /// What the pools held for other work.
    pooled: u64,
    last: Option<Key>,
    /// Of `last`. A graph locks the pool's buffers that it touched, so other work drops it first.
    recording: Option<Recording>,
}

/// Keeps one runner's dry run from swallowing another's kernels.
static TURN: Mutex<()> = Mutex::new(());

impl Runner {
    /// Without `replay`, work runs as plain Burn code would, and need not repeat itself.
    pub fn new(device: &Device, replay: bool) -> Self {
        Self {
            gpu: gpu_of(device).inspect(|_| panics::remember()),
            replay,
            programs: HashMap::new(),
            slab: None,
            host_peak: 0,
            pooled: 0,
            last: None,
            recording: None,
        }
    }

    /// Whether the latest work is held as a CUDA graph.
    pub fn has_graph(&self) -> bool {
        self.recording.is_some()
    }

    /// Makes these the work that [`run`](Self::run) knows: each kind, its inputs' shapes, and its
    /// trial.
    pub fn adopt<'a>(
        &mut self,
        work: impl Iterator<Item = (&'static str, &'a [(Shape, DType)], &'a Trial)>,
    ) {
        let programs = work.filter_map(|(kind, shapes, trial)| {
            Some((Key(kind, shapes.to_vec()), trial.program.clone()?))
        });
        self.programs = programs.collect();
        (self.recording, self.slab, self.last) = (None, None, None);
    }

    /// On CUDA, keeps the next work out of a graph unless `agreed`, which is told whether that work
    /// repeats the latest, and so would be recorded or replayed.
    pub fn record_only_if(
        &mut self,
        kind: &'static str,
        shapes: Vec<(Shape, DType)>,
        agreed: impl FnOnce(bool) -> bool,
    ) {
        let is_cuda = matches!(self.gpu, Some(CubeDevice::Cuda(_)));
        if is_cuda && !agreed(self.last == Some(Key(kind, shapes))) {
            self.last = None;
        }
    }

    /// The most that a run on the CPU has held, besides the tensors that were there before it.
    pub fn host_peak(&self) -> u64 {
        self.host_peak
    }

    /// Copies `inputs` to the device, queues `work`, and queues the copies of its outputs.
    ///
    /// # Panics
    /// On a GPU with replay on, if the work was not adopted.
    pub fn run(
        &mut self,
        kind: &'static str,
        inputs: Vec<TensorData>,
        work: Work,
    ) -> Result<Vec<Readback>, Error> {
        let read = |outputs: &[Raw]| -> Vec<Readback> { outputs.iter().map(Raw::glance).collect() };
        let Some(gpu) = self.gpu.clone() else {
            let inputs = inputs.into_iter().map(FlexTensor::from_data);
            let inputs: Vec<_> = inputs.map(Raw::from).collect();
            let bytes = inputs.iter().map(Raw::bytes).sum();
            let (outputs, peak) = watch::during(bytes, || (call(work, inputs), watch::read().peak));
            self.host_peak = self.host_peak.max(peak);
            return Ok(read(&outputs));
        };
        let inputs: Vec<_> = inputs.into_iter().map(|data| pinned(&gpu, data)).collect();
        let _turn = crate::lock(&TURN);
        let shapes = inputs
            .iter()
            .map(|data| (data.shape().clone(), data.dtype()));
        let key = Key(kind, shapes.collect());
        let repeated = self.last.replace(key.clone()).as_ref() == Some(&key);
        // A profile needs to see each launch.
        let as_graph = repeated && !tap::is_open();
        if let Some(recording) = self.recording.as_mut().filter(|_| as_graph) {
            for ((input, landing), data) in recording.inputs.iter_mut().zip(inputs) {
                match landing {
                    Some(landing) => landing.write(input, data),
                    None => input.write(data),
                }
            }
            // A replay would not notice that an upload has failed.
            let inputs = recording.inputs.iter().map(|(one, _)| &one.gpu().handle);
            gpu.client().check(inputs).map_err(Error::device)?;
            // SAFETY: the graph guards each allocation that it touched, and the copies to and
            // from it are queued on the stream that replays it.
            unsafe { recording.graph.replay() }.map_err(Error::device)?;
            let outputs = read(&recording.outputs);
            // CubeCL would hold the host's pinned copies until they add up to 64 MiB, and pinning
            // more takes longer than a short step.
            gpu.client().flush().map_err(Error::device)?;
            return Ok(outputs);
        }
        self.recording = None;

        let eager = |work: Work| {
            let mut staged = stage(&gpu, &key.1);
            for (input, data) in staged.iter_mut().zip(inputs) {
                input.write(data);
            }
            read(&call(work, staged))
        };
        if !self.replay {
            let outputs = eager(work);
            return panics::check(&gpu).map(|()| outputs);
        }
        let Program {
            script,
            recordable,
            tuning,
        } = self.programs[&key].clone();
        let client = gpu.client();
        if !repeated {
            // The pool keeps a buffer for each size, which other work has no use for.
            memory::sample(&gpu);
            client.memory_cleanup().map_err(Error::device)?;
        }
        let slab = self.slab(&gpu)?;
        let _lockstep = LaunchObservation::new(Arc::new(Lockstep(gpu.clone())));
        exactly(&gpu, || {
            tuning.during(|| {
                // Work that comes once, such as an epoch's last batch, is not worth a recording.
                if !(recordable && as_graph) {
                    return arena::replay(&script, &slab, || eager(work));
                }

                self.record(&gpu, (&script, &slab), &key.1, work, eager)
            })
        })
    }

    /// Takes one step through `eager`, and records the next as a graph.
    fn record(
        &mut self,
        gpu: &CubeDevice,
        (script, slab): (&Arc<Script>, &Slab),
        inputs: &[(Shape, DType)],
        work: Work,
        eager: impl FnOnce(Work) -> Vec<Readback>,
    ) -> Result<Vec<Readback>, Error> {
        let client = gpu.client();
        // CubeCL wants one real run between these two calls.
        client.graph_prepare().map_err(Error::device)?;
        let outputs = arena::replay(script, slab, || eager(work));
        let outputs = outputs.map(|outputs| outputs.into_iter().map(Readback::completed).collect());
        client.start_capture().map_err(Error::device)?;
        // These outlive the capture even if it fails, since dropping one waits for the stream.
        let mut landings = Vec::new();
        let recorded = arena::replay(script, slab, || {
            let inputs = stage(gpu, inputs);
            // A clone would keep the work from writing over its inputs, as it did in the trace.
            let targets: Vec<_> = inputs.iter().map(alias).collect();
            let outputs;
            (outputs, landings) = cuda::branching(slab, &targets, || call(work, inputs));
            (targets, outputs)
        });
        let graph = client.stop_capture().map_err(Error::device)?;
        let (inputs, recorded) = recorded?;
        self.recording = Some(Recording {
            graph,
            inputs: inputs.into_iter().zip(landings).collect(),
            outputs: recorded,
        });
        outputs
    }

    fn slab(&mut self, gpu: &CubeDevice) -> Result<Slab, Error> {
        let sizes = self.programs.values().map(|program| program.script.bytes);
        let slab = match self.slab.take() {
            Some(slab) => slab,
            None => Slab::new(gpu, sizes.max().unwrap_or(0))?,
        };
        Ok(self.slab.insert(slab).clone())
    }
}

/// Lets the device's thread catch up before each of Burn's kernels, as it does in a dry run. Otherwise
/// its lag decides which buffers they write over, and which are free for reuse. A run could then pass
/// its plan, and a recording, which may allocate nothing, could need more than the run before.
struct Lockstep(CubeDevice);

impl LaunchObserver for Lockstep {
    fn launched(&self, kernel: &'static str) {
        if is_stock(kernel) {
            arena::drain(&self.0);
        }
        tap::launching(kernel, is_stock(kernel));
    }
}

fn is_stock(kernel: &str) -> bool {
    !kernel.contains(env!("CARGO_CRATE_NAME"))
}

/// Gives what is not in the arena buffers of exact sizes, which are used again for the same size.
/// What CubeCL's default pool holds depends on the card, and on all that it was ever asked for.
fn exactly<R>(gpu: &CubeDevice, work: impl FnOnce() -> R) -> R {
    let client = gpu.client();
    // SAFETY: the mode belongs to this thread's stream, and its window is closed on the same thread.
    let set = |mode| unsafe { client.allocation_mode(mode) };
    set(MemoryAllocationMode::Persistent);
    scopeguard::defer!(set(MemoryAllocationMode::Auto));
    work()
}

fn call(work: impl FnOnce(Vec<Raw>) -> Vec<Raw>, inputs: Vec<Raw>) -> Vec<Raw> {
    let dense = |output: Raw| {
        let dtype = output.dtype();
        output.dense(dtype)
    };
    work(inputs).into_iter().map(dense).collect()
}

fn stage(gpu: &CubeDevice, inputs: &[(Shape, DType)]) -> Vec<Raw> {
    let empty = |(shape, dtype): &(Shape, DType)| arena::empty(gpu, shape.clone(), *dtype).into();
    inputs.iter().map(empty).collect()
}

fn alias(input: &Raw) -> Raw {
    let mut tensor = input.gpu().clone();
    tensor.handle = counted_apart(tensor.handle);
    tensor.into()
}
