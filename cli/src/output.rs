//! Results go to standard output, and all else to standard error. Only rank 0 prints.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use smolder_datasets::Problem;

use crate::escape::{escape_json, escape_line, escape_text};
use crate::ranks;

/// Whether a command prints for a person or for a script.
#[derive(clap::Args)]
pub struct Output {
    /// Print the result as one JSON value
    #[arg(long)]
    json: bool,
}

impl Output {
    /// Prints `value` or `lines`, which may hold file and class names: each is escaped.
    pub fn print_lines(
        &self,
        value: &serde_json::Value,
        lines: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let lines = lines.into_iter().map(|line| escape_line(line) + "\n");
        self.write(value, &lines.collect::<String>())
    }

    /// Prints `value` or `text`, whose newlines are its own. It is escaped for a terminal, while a
    /// file or a pipe gets it verbatim.
    pub fn print(&self, value: &serde_json::Value, text: impl Display) -> Result<()> {
        let text = match io::stdout().is_terminal() {
            true => escape_text(text),
            false => text.to_string(),
        };
        self.write(value, &(text + "\n"))
    }

    fn write(&self, value: &serde_json::Value, text: &str) -> Result<()> {
        let written = match self.json {
            _ if !ranks::current().leads() => Ok(()),
            true => writeln!(io::stdout(), "{}", escape_json(value)),
            false => write!(io::stdout(), "{text}"),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            other => other.context("cannot write to standard output"),
        }
    }
}

/// Prints one escaped line on rank 0.
pub fn note(line: impl Display) {
    if ranks::current().leads() {
        write_note(escape_line(line));
    }
}

/// Prints text that is already escaped, on any rank. A closed terminal is no reason to end a run,
/// as it would be for `eprintln!`.
pub fn write_note(line: impl Display) {
    match &mut *held() {
        Some(lines) => lines.push(line.to_string()),
        None => drop(writeln!(io::stderr(), "{line}")),
    }
}

fn held() -> MutexGuard<'static, Option<Vec<String>>> {
    static HELD: Mutex<Option<Vec<String>>> = Mutex::new(None);
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps notes back until it is dropped, while something else has the whole screen.
pub struct HeldNotes(());

impl HeldNotes {
    pub fn start() -> Self {
        held().get_or_insert_default();
        Self(())
    }
}

impl Drop for HeldNotes {
    fn drop(&mut self) {
        let lines = held().take();
        lines.into_iter().flatten().for_each(write_note);
    }
}

/// The files that `--skip-bad` has passed over.
#[derive(Default)]
pub struct Skipped(BTreeSet<String>);

impl Skipped {
    /// Notes each one that is new, whichever rank has met it. All ranks must call it.
    pub fn list(&mut self, problems: Vec<Problem>) {
        let problems = problems.into_iter();
        let own = problems.map(|problem| (problem.file.display().to_string(), problem.message));
        let new: Vec<_> = own.filter(|(file, _)| !self.0.contains(file)).collect();
        for (file, message) in ranks::current().gather(new).concat() {
            if self.0.insert(file.clone()) {
                note(format_args!("skipped {file}: {message}"));
            }
        }
    }

    pub fn files(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }
}

/// To so many decimals, for JSON.
pub fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (value * scale).round() / scale
}
