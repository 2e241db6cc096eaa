//! Reads `metrics.jsonl`, which another process may be writing.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

/// Steps, each with a value.
pub type Series = Vec<(f64, f64)>;

#[derive(Deserialize)]
struct Line {
    step: usize,
    epoch: usize,
    loss: Option<f64>,
    lr: Option<f64>,
    val_loss: Option<f64>,
    val_accuracy: Option<f64>,
    val_dice: Option<f64>,
    peak_mib: Option<f64>,
}

#[derive(Default)]
pub struct Metrics {
    pub loss: Series,
    pub lr: Series,
    pub val_loss: Series,
    pub val_accuracy: Series,
    pub val_dice: Series,
    pub peak_mib: Series,
    /// The latest.
    pub step: usize,
    pub epoch: usize,
    /// Whole lines that could not be read.
    pub damaged: usize,
    pub is_missing: bool,
}

impl Metrics {
    /// A missing file counts as empty: a run does not depend on it.
    pub fn read(file: &Path) -> Result<Self> {
        let named = || file.display().to_string();
        let handle = match File::open(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Self {
                    is_missing: true,
                    ..Self::default()
                });
            }
            handle => handle.with_context(named)?,
        };
        let length = handle.metadata().with_context(named)?.len();
        let mut reader = BufReader::new(handle.take(length));
        let (mut metrics, mut line) = (Self::default(), Vec::new());
        while reader.read_until(b'\n', &mut line).with_context(named)? > 0 {
            match serde_json::from_slice(&line) {
                Ok(line) => metrics.add(&line),
                Err(_) if line.ends_with(b"\n") => metrics.damaged += 1,
                // The run is in the middle of writing it.
                Err(_) => break,
            }
            line.clear();
        }
        Ok(metrics)
    }

    fn add(&mut self, line: &Line) {
        (self.step, self.epoch) = (self.step.max(line.step), self.epoch.max(line.epoch));
        for (series, value) in [
            (&mut self.loss, line.loss),
            (&mut self.lr, line.lr),
            (&mut self.val_loss, line.val_loss),
            (&mut self.val_accuracy, line.val_accuracy),
            (&mut self.val_dice, line.val_dice),
            (&mut self.peak_mib, line.peak_mib),
        ] {
            series.extend(value.map(|value| (line.step as f64, value)));
        }
    }
}
