//! This process's place among those that a launcher has started.

use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use smolder_launcher::Job;
use smolder_layers::ranks::{Link, Ranks};

use crate::escape::{Lines, escape_error, escape_line, escape_usage_error};
use crate::output::{note, write_note};
use crate::train::{STOPPED, Stopped};

/// The exit status for flags that cannot be read.
const USAGE: u8 = 2;

static RANKS: OnceLock<Ranks> = OnceLock::new();

/// Alone, outside a command that runs [`together`].
pub fn current() -> Ranks {
    RANKS.get().cloned().unwrap_or_default()
}

/// Runs `command` as one rank of the launcher's job, if there is one.
pub fn together(command: impl FnOnce() -> Result<()>) -> ExitCode {
    let job = match Job::join() {
        Ok(job) => job,
        Err(error) => return alone(|| Err(error.into())),
    };
    RANKS.get_or_init(|| job.ranks());
    let (message, status) = ending(command());
    job.leave(message, status, write_note);
    status.into()
}

/// Runs `command` whatever other processes there are.
pub fn alone(command: impl FnOnce() -> Result<()>) -> ExitCode {
    let (message, status) = ending(command());
    message.into_iter().for_each(write_note);
    status.into()
}

/// A command's last line, and its exit status.
fn ending(outcome: Result<()>) -> (Option<String>, u8) {
    match outcome {
        Ok(()) => (None, 0),
        Err(error) if error.is::<Stopped>() => (Some(escape_line(error)), STOPPED),
        Err(error) => match error.downcast_ref::<clap::Error>() {
            Some(usage) => match escape_usage_error(usage) {
                // In colour, where no other rank would repeat it.
                None if current().count() == 1 && usage.print().is_ok() => (None, USAGE),
                escaped => {
                    let text = escaped.unwrap_or_else(|| usage.to_string());
                    (Some(text.trim_end().to_owned()), USAGE)
                }
            },
            None => (Some(format!("error: {}", escape_error(&error))), 1),
        },
    }
}

/// Says how the ranks exchange gradients, and how many cores the launcher has left each.
pub fn announce(link: &Link) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let count = current().count();
    note(format_args!(
        "ranks: {count}, on {cores} core(s) each, through {link}"
    ));
}

/// Refuses ranks that do not all have these `facts`, and names those that differ.
pub fn check_same(facts: Vec<String>) -> Result<()> {
    let all = current().gather(facts);
    let Some(rank) = all.iter().position(|facts| *facts != all[0]) else {
        return Ok(());
    };
    let only = |rank: usize, other: usize| {
        let own = all[rank].iter().filter(|fact| !all[other].contains(fact));
        let own: Vec<_> = own.map(String::as_str).collect();
        if own.is_empty() {
            "none of that".to_owned()
        } else {
            own.join(", ")
        }
    };
    bail!(
        "rank {rank} has other data or flags than rank 0: {}, against {}",
        only(rank, 0),
        only(0, rank)
    )
}

/// Runs `work` on rank 0 alone. If it fails all do, so that the job ends in good order.
pub fn on_the_lead<R>(work: impl FnOnce() -> Result<R>) -> Result<Option<R>> {
    let ranks = current();
    let outcome = ranks.leads().then(work).transpose();
    let failure = outcome.as_ref().err().map(|error| escape_error(error).0);
    match ranks.gather(failure).swap_remove(0) {
        Some(lines) if !ranks.leads() => bail!(Lines(lines)),
        _ => outcome,
    }
}

/// Lets rank 0 fill a cache, then one rank of each other machine, and then the rest.
pub fn in_turns<R>(fetch: impl FnOnce() -> Result<R>) -> Result<R> {
    let ranks = current();
    let own = usize::from(!ranks.leads()) + usize::from(ranks.local_rank() > 0);
    (0..own).for_each(|_| ranks.meet());
    let fetched = fetch()?;
    (own..2).for_each(|_| ranks.meet());
    Ok(fetched)
}
