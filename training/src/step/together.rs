//! What a step does only as one of several ranks.

use burn::module::Module;
use smolder_layers::memory;
use smolder_layers::ranks::{Link, Ranks};

use super::resident::{Entry, Resident};
use super::work::TRAIN;
use super::{Step, placed};
use crate::tasks::{Shapes, Task};
use crate::{Budget, Error, Score};

/// Refuses a `value` that is not the same on all ranks.
pub(crate) fn check_same(ranks: &Ranks, what: &'static str, value: String) -> Result<(), Error> {
    ranks.dissent(value).map_or(Ok(()), |(rank, values)| {
        Err(Error::Dissent { what, rank, values })
    })
}

/// Makes bad data on one rank an error on all, so that they can still save together. Any other
/// error leaves at once.
pub(crate) fn pool_errors<R>(ranks: &Ranks, outcome: Result<R, Error>) -> Result<R, Error> {
    let problem = match &outcome {
        Ok(_) => None,
        Err(Error::Data(cause)) => Some(cause.to_string()),
        Err(_) => return outcome,
    };
    match (ranks.gather(problem).into_iter().flatten().next(), outcome) {
        (Some(problem), Ok(_)) => Err(Error::Data(problem.into())),
        (_, outcome) => outcome,
    }
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// The processes that take this step together.
    pub fn ranks(&self) -> &Ranks {
        &self.work.config.ranks
    }

    /// What carries the gradients between them, unless the process is alone.
    pub fn link(&self) -> Option<&Link> {
        self.work.link.as_ref()
    }

    /// The highest [peak](Self::peak_bytes) of any rank. All must ask.
    pub fn highest_peak(&self) -> u64 {
        let peaks = self.ranks().gather(self.peak_bytes());
        peaks.into_iter().fold(0, u64::max)
    }

    /// Connects the devices, and gives all ranks the weights of rank 0.
    pub(super) fn join(&mut self) -> Result<(), Error> {
        let (ranks, work) = (self.ranks().clone(), &mut self.work);
        let Some(link) = Link::open(&ranks, &work.device)? else {
            return Ok(());
        };
        let config = &mut work.config;
        if !config.replay && ranks.count() > 1 {
            return Err(Error::NotInStep);
        }
        let settings = (
            (config.precision, config.compact_state, config.optimizer),
            (config.accumulate, config.clip_norm, config.average),
            (config.seed, config.shard_optimizer),
        );
        check_same(&ranks, "the step's settings", format!("{settings:?}"))?;
        let layout = format!("{:?}", work.state.layout(config.storage()));
        let checksum = format!("checksum {:08x}", crc32c::crc32c(layout.as_bytes()));
        check_same(&ranks, "the model's shapes", checksum)?;
        work.state.follow(&ranks);
        if config.shard_optimizer {
            work.state.shard(&ranks);
        }
        if link.sharers() > 1 && config.memory.is_none() && self.runner.can_measure() {
            let free = memory::free_bytes(&work.device);
            config.memory = free.map(|free| Budget(free / link.sharers() as u64));
        }
        // No rank takes its memory before all have seen what is free.
        ranks.meet();
        work.link = Some(link);
        Ok(())
    }

    /// NCCL needs all ranks to record a pass, or replay it, or none.
    pub(super) fn align_recording(&mut self, shapes: impl FnOnce() -> Shapes) {
        if let Some(link) = &self.work.link {
            let ranks = &self.work.config.ranks;
            self.runner.record_only_if(TRAIN, shapes(), |repeats| {
                link.is_recordable() && !ranks.any(!repeats)
            });
        }
    }

    /// The sum of what `score` finds on each rank, with the running statistics of rank 0.
    pub(crate) fn score_together(
        &mut self,
        score: impl FnOnce(&mut Self) -> Result<Score, Error>,
    ) -> Result<Score, Error> {
        let Some(link) = &self.work.link else {
            return score(self);
        };
        let Resident { entries, controls } = placed(self.resident.as_mut());
        let statistics = entries.iter_mut().flat_map(Entry::statistics);
        link.broadcast(statistics.map(|tensor| (tensor, 0)).collect());
        link.check()?;
        // A rank with nothing to evaluate would leave its part of that queued, and the others waiting.
        controls.fault.read().wait()?;
        let (own, ranks) = (score(self), self.ranks());
        let has_diverged = matches!(own, Err(Error::NotANumber));
        let is_interrupted = matches!(own, Err(Error::Interrupted { .. }));
        let own = match has_diverged || is_interrupted {
            true => Ok(Score::default()),
            false => own,
        };
        let own = pool_errors(ranks, own)?;
        match (ranks.any(has_diverged), ranks.any(is_interrupted)) {
            (true, _) => Err(Error::NotANumber),
            (_, true) => Err(Error::Interrupted { step: self.steps }),
            _ => Ok(own.pooled(ranks)),
        }
    }
}
