//! One causal transformer three ways, with the time and memory of a step. `diff` the files beside
//! this one to see what changes.
//!
//! ```sh
//! cargo run --release --example transformer -- plain
//! cargo run --release --example transformer -- wrapped 2GiB
//! cargo run --release --example transformer -- layers 2GiB
//! ```
//!
//! `python benches/compare.py --suite crate` sets all three beside the plain model in PyTorch.

mod layers;
mod plain;
mod wrapped;

use anyhow::{Result, bail};
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor, TensorData};
use serde_json::json;
use smolder_layers::device::{Choice, cache_kernels, select};
use smolder_layers::memory::{CountingAllocator, mib};
use smolder_training::{LanguageModelling, Precision, Step, StepConfig, profile_step, time_steps};

/// Lets a run on the CPU be planned.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const TOKENS: usize = 256;
const CONTEXT: usize = 256;
const DEPTH: usize = 6;
const WIDTH: usize = 384;
const HEADS: usize = 6;
const BATCH_SIZE: usize = 64;
const RATE: f64 = 3e-4;

type Loss<M> = fn(&M, Tensor<2, Int>, Tensor<2, Int>) -> Tensor<1>;

fn measure<M: Module>(
    new: fn(&Device) -> M,
    loss: Loss<M>,
    takes_bf16: bool,
    config: StepConfig,
) -> Result<()> {
    cache_kernels();
    let selection = select(Choice::Auto)?;
    let precision = match takes_bf16 {
        true => Precision::auto(&selection),
        false => Precision::F32,
    };
    let config = StepConfig {
        precision,
        ..config
    };
    let (model, task) = (new(&Device::flex()), LanguageModelling { loss });
    let mut step = Step::new(model, task, config, &selection.device)?;

    // The text is this example's own source.
    let text = include_bytes!("plain.rs")
        .iter()
        .cycle()
        .map(|&byte| i32::from(byte));
    let window = |start| {
        text.clone()
            .skip(start)
            .take(BATCH_SIZE * CONTEXT)
            .collect()
    };
    let batch = [0, 1]
        .map(|start| TensorData::new(window(start), [BATCH_SIZE, CONTEXT]))
        .to_vec();

    let first = step.train(batch.clone(), RATE)?.wait()?;
    let time = time_steps(&mut step, &batch, RATE, 3)?;
    let last = step.train(batch.clone(), RATE)?.wait()?;
    let graph = step.has_graph();
    let mut slowest = Vec::new();
    for kernel in profile_step(&mut step, &batch, RATE)?.iter().take(6) {
        slowest.push(format!("{:.1?} in {}", kernel.time, kernel.name));
    }
    let result = json!({
        "device": format!("{}, {precision}", selection.name),
        "ms": time.as_secs_f64() * 1e3,
        "peak_mib": mib(step.peak_bytes()),
        "slack_mib": step.planned().map(|plan| mib(plan.slack)),
        "recompute": step.recompute().to_string(),
        "graph": graph,
        "slowest_kernels": slowest,
        "losses": [first, last],
    });
    println!("{result:#}");
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (way, budget) = (arguments.next(), arguments.next());
    let memory = budget.map(|text| text.parse()).transpose()?;
    let config = StepConfig {
        memory,
        ..StepConfig::default()
    };
    match way.as_deref() {
        Some("plain") => measure(
            plain::Transformer::new,
            plain::Transformer::loss,
            false,
            config,
        ),
        Some("wrapped") => measure(
            wrapped::Transformer::new,
            wrapped::Transformer::loss,
            false,
            config,
        ),
        Some("layers") => measure(
            layers::Transformer::new,
            layers::Transformer::loss,
            true,
            config,
        ),
        _ => bail!("expected plain, wrapped or layers, and then a budget such as 2GiB"),
    }
}
