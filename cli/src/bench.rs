//! `smolder bench`

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::{module::Module, tensor::Device};
use serde_json::{Value, json};
use smolder_layers::memory::{self, mib};
use smolder_layers::{backend::KernelTime, device};
use smolder_training::{Step, Task, profile_step, time_evaluation, time_steps};

use crate::flags::{naming_the_flag, within};
use crate::output::{Output, note, rounded};
use crate::ranks;
use crate::workload::{Job, Workload, WorkloadFlags};

const RATE: f64 = 1e-4;

/// Measure the time and the peak memory of a training step, on random input
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder bench --model resnet50 --batch-size 64 --json")]
pub struct Flags {
    #[command(flatten)]
    workload: WorkloadFlags,
    /// Timed rounds, of which the median counts. Each has five steps, or one that is over 100 ms
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = within(1, 10_000))]
    rounds: usize,
    /// Also time each kind of kernel, and show the bytes that it moves and what it computes
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags, start: Instant) -> Result<()> {
    let timing = [
        ("--rounds", flags.rounds.to_string()),
        ("--profile", flags.profile.to_string()),
    ];
    ranks::check_same(timing.map(|(flag, value)| format!("{flag} {value}")).into())?;
    flags.workload.run(Bench { flags, start })
}

struct Bench<'a> {
    flags: &'a Flags,
    start: Instant,
}

impl Job for Bench<'_> {
    const NEEDS_WEIGHTS: bool = true;

    fn run<M: Module, T: Task<M>>(self, mut step: Step<M, T>, workload: &Workload) -> Result<()> {
        let (
            Self { flags, start },
            Workload {
                entry,
                setup,
                batch_size,
                ..
            },
        ) = (self, workload);
        ensure!(
            !flags.profile || setup.selection.profiles,
            "--profile needs NVIDIA's driver for CUDA 12.8 or later"
        );
        // As a run is planned, so that `plan` and `train` agree with it.
        let (shapes, evaluated) = ([workload.shapes(*batch_size)], workload.evaluation_shapes());
        step.plan(&shapes, &evaluated).map_err(naming_the_flag)?;
        let (device, batch) = (&setup.selection.device, workload.random_batch(&shapes[0]));
        let mut train = || {
            step.train_parts(vec![batch.clone(); step.accumulate()], RATE)?
                .wait()
        };
        let first_loss = train()?;
        let first_step = start.elapsed().as_secs_f64();
        train()?;
        let last_loss = train()?;
        let ms = time_steps(&mut step, &batch, RATE, flags.rounds)?.as_secs_f64() * 1e3;
        let graph = step.has_graph();
        let profile = flags.profile.then(|| profile_step(&mut step, &batch, RATE));
        let profile = profile.transpose()?;
        drop(batch);
        let mut time_of = |shapes| {
            let time = time_evaluation(&mut step, &workload.random_batch(shapes), flags.rounds);
            time.map(|time| time.as_secs_f64() * 1e3)
        };
        let evaluation = time_of(&evaluated[0])?;
        let prediction = evaluated.get(1).map(time_of).transpose()?;
        let (peak, process) = (
            mib(step.peak_bytes()),
            memory::process_bytes(device).map(mib),
        );
        for refusal in device::refusals() {
            note(format_args!("on the portable kernels: {refusal}"));
        }

        let recompute = step.recompute().to_string();
        let mut result = json!({
            "model": entry.name,
            "batch_size": batch_size,
            "size": setup.sizes.size,
            "shape": setup.shape,
            "ms": rounded(ms, 3),
            "eval_ms": rounded(evaluation, 3),
            "predict_ms": prediction.map(|ms| rounded(ms, 3)),
            "peak_mib": peak,
            "planned_mib": step.planned().map(|plan| mib(plan.peak())),
            "slack_mib": step.planned().map(|plan| mib(plan.slack)),
            "host_mib": mib(memory::peak_bytes(&Device::flex())),
            "process_mib": process,
            "first_step_s": rounded(first_step, 2),
            "first_loss": first_loss,
            "last_loss": last_loss,
            "device": setup.selection.name,
            "kernels": setup.selection.kernels,
            "precision": setup.config.precision,
            "recompute": recompute,
            "recompute_cost": step.planned().map(|plan| rounded(plan.cost, 3)),
            "graph": graph,
        });
        let process = process.map_or(String::new(), |mib| {
            format!(" (whole process {mib:.0} MiB)")
        });
        let prediction = prediction.map_or(String::new(), |ms| {
            format!(" ({ms:.2} ms to predict logits)")
        });
        let mut text = format!(
            "{workload}, recomputing {recompute}\n\
             step        {ms:.2} ms\n\
             evaluation  {evaluation:.2} ms{prediction}\n\
             peak        {peak:.0} MiB{process}\n\
             first step  {first_step:.1} s\n\
             loss        {first_loss:.3}, and {last_loss:.3} at step 3 on the same batch"
        );
        if let Some(kernels) = profile {
            result["profile"] = kernels.iter().map(kernel_as_json).collect();
            text += &kernel_table(&kernels);
        }
        flags.output.print(&result, text)
    }
}

fn kernel_as_json(kernel: &KernelTime) -> Value {
    json!({
        "kernel": kernel.name,
        "launches": kernel.launches,
        "ms": kernel.time.as_micros() as f64 / 1e3,
        "bytes": kernel.bytes,
        "operations": kernel.operations,
    })
}

fn kernel_table(kernels: &[KernelTime]) -> String {
    let total: f64 = kernels.iter().map(|kernel| kernel.time.as_secs_f64()).sum();
    let rows = kernels.iter().map(|kernel| {
        let seconds = kernel.time.as_secs_f64();
        let rate = |count: u64, unit: f64| match count > 0 && seconds > 0.0 {
            true => format!("{:.1}", count as f64 / seconds / unit),
            false => String::new(),
        };
        format!(
            "\n{:9.3} {:5.1}% {:8} {:>8} {:>8}  {}",
            seconds * 1e3,
            100.0 * seconds / total,
            kernel.launches,
            rate(kernel.bytes, 1e9),
            rate(kernel.operations, 1e12),
            kernel.name
        )
    });
    format!(
        "\n\n       ms  share launches     GB/s  TFLOP/s  kernel{}",
        rows.collect::<String>()
    )
}
