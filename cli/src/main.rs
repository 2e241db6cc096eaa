//! The `smolder` command: flags in, progress and results out.

mod bench;
mod check;
mod completions;
mod doctor;
mod escape;
mod eval;
mod export;
mod flags;
mod generate;
mod models;
mod output;
mod pictures;
mod plan;
mod predict;
mod progress;
mod ranks;
mod report;
mod stored_split;
mod train;
mod unet;
mod validation;
mod weights;
mod workload;

use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, FromArgMatches, Parser};
use smolder_layers::memory::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Trains Burn models in less memory.
#[derive(Parser)]
#[command(
    name = "smolder",
    version,
    after_help = "Example:\n  smolder train --model resnet18 --data builtin:shapes --out runs/shapes"
)]
enum Command {
    Train(Box<train::Flags>),
    Plan(plan::Flags),
    Check(check::Flags),
    Eval(eval::Flags),
    Report(report::Flags),
    Predict(predict::Flags),
    Generate(generate::Flags),
    Export(export::Flags),
    Models(models::Flags),
    Bench(bench::Flags),
    Doctor(doctor::Flags),
    Completions(completions::Flags),
}

fn main() -> ExitCode {
    let start = Instant::now();
    // SAFETY: no other thread has started.
    unsafe { smolder_layers::device::find_headers() };
    smolder_layers::memory::limit_malloc_arenas();
    smolder_layers::device::cache_kernels();
    let parser = Command::command().mut_subcommand("train", train::lenient);
    let matches = match parser.try_get_matches() {
        Ok(matches) => matches,
        Err(usage) if usage.use_stderr() && has_ranks() => {
            return ranks::together(|| Err(usage.into()));
        }
        Err(usage) if usage.use_stderr() => return ranks::alone(|| Err(usage.into())),
        Err(usage) => usage.exit(),
    };
    let command = || match matches.subcommand_matches("train") {
        Some(matches) => train::run(matches, start),
        None => run(Command::from_arg_matches(&matches)?, start),
    };
    match has_ranks() {
        true => ranks::together(command),
        false => ranks::alone(command),
    }
}

/// Whether the command is one that a launcher's processes run together.
fn has_ranks() -> bool {
    let name = std::env::args_os().nth(1).unwrap_or_default();
    matches!(name.to_str(), Some("train" | "plan" | "bench"))
}

fn run(command: Command, start: Instant) -> anyhow::Result<()> {
    match command {
        Command::Train(_) => unreachable!("its flags come in layers"),
        Command::Plan(flags) => plan::run(&flags),
        Command::Predict(flags) => predict::run(&flags),
        Command::Check(flags) => check::run(&flags),
        Command::Eval(flags) => eval::run(&flags),
        Command::Report(flags) => report::run(&flags),
        Command::Generate(flags) => generate::run(&flags),
        Command::Export(flags) => export::run(&flags),
        Command::Models(flags) => models::run(&flags),
        Command::Bench(flags) => bench::run(&flags, start),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Completions(flags) => completions::run(&flags, Command::command()),
    }
}
