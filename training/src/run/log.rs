//! A run's events, in `metrics.jsonl` and for TensorBoard.

use std::io::{self, Seek, SeekFrom, Write};

use super::{METRICS, RunFolder, naming, read_regular_file};
use crate::tensorboard::TensorBoard;
use crate::{Error, Event};

impl RunFolder {
    /// Appends a line to the metrics.
    pub fn log(&mut self, event: &Event) -> Result<(), Error> {
        self.record.observe(event);
        let line = serde_json::to_string(event).map_err(io::Error::other);
        let written = line.and_then(|line| {
            self.metrics.seek(SeekFrom::End(0))?;
            self.metrics.write_all((line + "\n").as_bytes())
        });
        naming(&self.path.join(METRICS), written)?;
        let board = self
            .board
            .take()
            .map_or_else(|| TensorBoard::create(&self.path, &[]), Ok);
        naming(
            &self.path,
            board.and_then(|board| self.board.insert(board).log(event)),
        )
    }

    /// How many of the [restored](Self::restore) steps have no line in the metrics. Training does
    /// not depend on those.
    pub fn unlogged_steps(&self) -> usize {
        self.unlogged
    }

    /// Puts what has been logged on the disk.
    pub(super) fn sync_log(&mut self) -> Result<(), Error> {
        let flushed = self.board.as_mut().map_or(Ok(()), TensorBoard::flush);
        naming(&self.path, flushed)?;
        naming(&self.path.join(METRICS), self.metrics.sync_all())
    }

    /// Drops what was logged after the save of so many `steps`.
    pub(super) fn rewind_log(&mut self, steps: usize) -> Result<(), Error> {
        let file = self.path.join(METRICS);
        let lines = read_regular_file(&file)?;
        let (events, length) = up_to(&lines, steps, self.record.evaluated);
        naming(&file, self.metrics.set_len(length as u64))?;
        let is_step = |event: &&Event| matches!(event, Event::Step { .. });
        self.unlogged = steps.saturating_sub(events.iter().filter(is_step).count());
        if !events.is_empty() {
            let board = TensorBoard::create(&self.path, &events);
            self.board = Some(naming(&self.path, board)?);
        }
        Ok(())
    }
}

/// The events up to so many `steps` and the evaluation after step `evaluated`, and where their last
/// line ends. Lines that are no events are passed over.
fn up_to(lines: &[u8], steps: usize, evaluated: usize) -> (Vec<Event>, usize) {
    let (mut events, mut length, mut place) = (Vec::new(), 0, 0);
    for line in lines.split_inclusive(|&byte| byte == b'\n') {
        place += line.len();
        match serde_json::from_slice(line) {
            Ok(Event::Step { step, .. }) if step > steps => break,
            Ok(Event::Evaluation { step, .. }) if step > evaluated => break,
            Ok(event) if line.ends_with(b"\n") => {
                events.push(event);
                length = place;
            }
            _ => {}
        }
    }
    (events, length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_is_cut_anywhere_keeps_its_whole_lines_up_to_the_save() {
        let step = |step| format!("{{\"step\":{step},\"epoch\":1,\"loss\":1.0,\"lr\":0.1}}\n");
        let evaluation =
            |step| format!("{{\"step\":{step},\"epoch\":1,\"val_loss\":1.0,\"peak_mib\":2.0}}\r\n");
        let saved = [step(1), evaluation(1), "\0\0\n".to_owned() + &step(2)];
        let log = [saved.concat(), evaluation(2), step(3)].concat();
        for cut in 0..=log.len() {
            let whole = (0..=3).rfind(|&count| saved[..count].concat().len() <= cut);
            let kept = &saved[..whole.unwrap()];
            let (events, length) = up_to(&log.as_bytes()[..cut], 2, 1);
            assert_eq!((events.len(), length), (kept.len(), kept.concat().len()));
        }
    }
}
