//! Saves a step's state to a run directory, and restores it.
//!
//! Finite weights may be so large that the next forward pass overflows. So a checkpoint is first
//! *staged* in [`PENDING`], where a resume finds it, and is *committed* over the previous one once
//! the trainer has verified it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use burn::module::Module;
use serde::{Deserialize, Serialize};
use smolder_datasets::read_bounded;

use super::{
    FORMAT, RunFolder, STATE, naming, read_regular_file, state_file, sync_directory, unreadable,
    versioned,
};
use crate::event::Record;
use crate::step::Saved;
use crate::{Error, Step, Task};

/// The subdirectory of the staged checkpoint.
const PENDING: &str = ".pending";
/// The outcome of the evaluation that followed the state, which then need not be written again.
const EVALUATION: &str = "evaluation.json";
const MAX_EVALUATION_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct EvaluationFile {
    format: u32,
    record: Record,
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}

impl RunFolder {
    /// Saves the step's state and weights, unless a step was not finite. Several ranks must leave
    /// this, and [`restore`](Self::restore), to a [`Trainer`](crate::Trainer).
    pub fn save<M: Module, T: Task<M>>(
        &mut self,
        step: &mut Step<M, T>,
        is_best: bool,
    ) -> Result<(), Error> {
        let state = step.saved()?;
        self.stage_checkpoint(step, state)?;
        self.commit_checkpoint()?;
        match is_best {
            true => self.save_best_weights(),
            false => Ok(()),
        }
    }

    /// Whether there is a checkpoint to resume from.
    pub fn has_state(&self) -> bool {
        self.checkpoint_path(STATE).exists()
    }

    /// Whether the latest checkpoint is staged and not yet committed.
    pub(crate) fn has_pending_checkpoint(&self) -> bool {
        self.has_pending
    }

    /// The path of the latest checkpoint's file `name`.
    fn checkpoint_path(&self, name: &str) -> PathBuf {
        match self.has_pending {
            true => self.path.join(PENDING).join(name),
            false => self.path.join(name),
        }
    }

    /// Whether `directory` has a staged checkpoint. An interrupted commit has moved its state out.
    pub(super) fn find_pending_checkpoint(directory: &Path) -> bool {
        directory.join(PENDING).join(STATE).exists()
    }

    /// Writes `state` and the step's weights, and leaves the committed checkpoint as it is.
    pub(crate) fn stage_checkpoint<M: Module, T: Task<M>>(
        &mut self,
        step: &Step<M, T>,
        state: Saved,
    ) -> Result<(), Error> {
        self.sync_log()?;
        let pending = self.path.join(PENDING);
        self.with_scratch_directory(|scratch| {
            let written = self.write_synced(&scratch.join(STATE), |file| {
                state_file::write(file, state, self.record)
            });
            naming(&self.path.join(STATE), written)?;
            let model = step.model()?;
            let written = self.write_synced(&scratch.join(Self::LATEST), |file| {
                self.write_weights(&model, file)
            });
            naming(&self.path.join(Self::LATEST), written)?;
            // The record may name the evaluation of the staged checkpoint that this one replaces.
            let best = self.checkpoint_path(Self::BEST);
            if self.has_pending && best.exists() {
                let copy = |file: &Path| fs::copy(&best, file).map(drop);
                naming(&best, self.write_synced(&scratch.join(Self::BEST), copy))?;
            }
            sync_directory(scratch);
            // Windows cannot rename onto a directory that exists.
            let removed = ignore_not_found(fs::remove_dir_all(&pending));
            naming(
                &pending,
                removed.and_then(|()| fs::rename(scratch, &pending)),
            )
        })?;
        sync_directory(&self.path);
        self.has_pending = true;
        Ok(())
    }

    /// Commits the staged checkpoint if `output`, a loss or a logit that its weights gave, is finite
    /// and of an ordinary magnitude.
    pub(crate) fn commit_if_plausible(&mut self, output: f64) -> Result<(), Error> {
        match self.record.is_plausible(output) {
            true => self.commit_checkpoint(),
            false => Ok(()),
        }
    }

    /// Replaces the committed checkpoint with the staged one, if there is one.
    fn commit_checkpoint(&mut self) -> Result<(), Error> {
        if !self.has_pending {
            return Ok(());
        }
        // The state moves first: a resume derives the other files from it.
        for name in [STATE, EVALUATION, Self::LATEST, Self::BEST] {
            let target = self.path.join(name);
            let moved = fs::rename(self.checkpoint_path(name), &target);
            naming(&target, ignore_not_found(moved))?;
        }
        sync_directory(&self.path);
        self.discard_pending_checkpoint()
    }

    /// Deletes the staged checkpoint, so that the committed one is the latest.
    pub(crate) fn discard_pending_checkpoint(&mut self) -> Result<(), Error> {
        let pending = self.path.join(PENDING);
        self.has_pending = false;
        // The state goes first, so that no part of a checkpoint is taken for a whole one.
        let removed = ignore_not_found(fs::remove_file(pending.join(STATE)))
            .and_then(|()| ignore_not_found(fs::remove_dir_all(&pending)));
        naming(&pending, removed)
    }

    /// Adds the evaluation that was just logged to the latest checkpoint, whose weights it scored.
    pub(crate) fn save_evaluation(&mut self) -> Result<(), Error> {
        self.sync_log()?;
        let (format, record) = (FORMAT, self.record);
        self.publish(&self.checkpoint_path(EVALUATION), |file| {
            fs::write(
                file,
                serde_json::to_vec(&EvaluationFile { format, record })?,
            )
        })?;
        match record.is_best(record.evaluated) {
            true => self.save_best_weights(),
            false => Ok(()),
        }
    }

    fn save_best_weights(&self) -> Result<(), Error> {
        self.publish(&self.checkpoint_path(Self::BEST), |file| {
            fs::copy(self.checkpoint_path(Self::LATEST), file).map(drop)
        })
    }

    /// Writes the weights of a restored `step` again, in case a kill came between the files.
    pub(crate) fn rewrite_weights<M: Module, T: Task<M>>(
        &self,
        step: &Step<M, T>,
    ) -> Result<(), Error> {
        let model = step.model()?;
        self.publish(&self.checkpoint_path(Self::LATEST), |file| {
            self.write_weights(&model, file)
        })?;
        match self.record.is_best(step.steps()) {
            true => self.save_best_weights(),
            false => Ok(()),
        }
    }

    /// The record that includes the evaluation after `step_count` steps, if that has finished.
    /// Without a readable one the trainer repeats the evaluation.
    fn read_evaluation(&self, step_count: usize) -> Option<Record> {
        let json = read_bounded(&self.checkpoint_path(EVALUATION), MAX_EVALUATION_BYTES).ok()?;
        let EvaluationFile { record, .. } = versioned(&json).ok()?;
        (record.evaluated == step_count).then_some(record)
    }

    /// Brings the step and the metrics back to the last save.
    pub fn restore<M: Module, T: Task<M>>(&mut self, step: &mut Step<M, T>) -> Result<(), Error> {
        self.restore_on_root(step).map(drop)
    }

    /// [Restores](Self::restore), and broadcasts the state to the other ranks.
    pub(crate) fn restore_on_root<M: Module, T: Task<M>>(
        &mut self,
        step: &mut Step<M, T>,
    ) -> Result<Record, Error> {
        let (file, mut bytes, mut step_count) = (self.checkpoint_path(STATE), Vec::new(), 0);
        if self.has_state() {
            bytes = read_regular_file(&file)?;
            let (saved, record) =
                state_file::read(&bytes).map_err(|cause| unreadable(&file, cause))?;
            step.restore(saved)?;
            step_count = step.steps();
            self.record = self.read_evaluation(step_count).unwrap_or(record);
        } else if self.path.join(Self::LATEST).exists() {
            return Err(unreadable(
                &file,
                "it is missing, and without it the run would start again",
            ));
        }
        // One that is ahead of the state would be taken for that of a later checkpoint.
        if self.record.evaluated != step_count || step_count == 0 {
            let stale = self.checkpoint_path(EVALUATION);
            naming(&stale, ignore_not_found(fs::remove_file(&stale)))?;
        }
        step.ranks().broadcast(bytes, 0);
        self.record = step.ranks().gather(self.record)[0];
        self.rewind_log(step_count).map(|()| self.record)
    }

    /// What the other ranks call while rank 0 calls [`restore_on_root`](Self::restore_on_root).
    pub(crate) fn restore_from_root<M: Module, T: Task<M>>(
        step: &mut Step<M, T>,
    ) -> Result<Record, Error> {
        let bytes = step.ranks().broadcast(Vec::new(), 0);
        let record = step.ranks().gather(Record::default())[0];
        if !bytes.is_empty() {
            let (saved, _) =
                state_file::read(&bytes).map_err(|cause| unreadable(STATE.as_ref(), cause))?;
            step.restore(saved)?;
        }
        Ok(record)
    }
}
