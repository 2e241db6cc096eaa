//! Prints the predictions that succeeded, and reports the inputs that failed.

use anyhow::{Result, ensure};
use serde_json::Value;
use smolder_datasets::Problem;

use super::Flags;
use crate::output::Skipped;

/// What has become of the inputs so far.
pub(super) struct Results {
    values: Vec<Value>,
    lines: Vec<String>,
    /// The inputs that have no prediction.
    pub problems: Vec<Problem>,
}

impl Results {
    pub fn new(problems: Vec<Problem>) -> Self {
        Self {
            values: Vec::new(),
            lines: Vec::new(),
            problems,
        }
    }

    /// Adds the prediction for one input, as JSON and as text.
    pub fn push(&mut self, value: Value, lines: impl IntoIterator<Item = String>) {
        self.values.push(value);
        self.lines.extend(lines);
    }

    /// Prints all results, even if `outcome` is an error that cut the command short.
    pub fn print(self, flags: &Flags, outcome: Result<()>) -> Result<()> {
        let (result_count, mut skipped) = (self.values.len(), Skipped::default());
        skipped.list(self.problems);
        if result_count > 0 || (flags.skip_bad && outcome.is_ok()) {
            flags.output.print_lines(&self.values.into(), self.lines)?;
        }
        outcome?;
        let failure_count = skipped.files().len();
        ensure!(
            failure_count == 0 || flags.skip_bad,
            "{failure_count} of {} inputs have no prediction: repair them, or add --skip-bad",
            failure_count + result_count
        );
        Ok(())
    }
}
