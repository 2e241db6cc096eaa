//! Lets a trainer observe an evaluation, and interrupt it on all ranks.

use std::time::{Duration, Instant};

use burn_train::Interrupter;
use smolder_layers::ranks::Ranks;

use crate::{Error, RunFolder};

/// How often the ranks exchange stop requests. An exchange after every batch would make all ranks
/// wait whenever one loads a case.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// A trainer's view of one evaluation. The default one never interrupts, and exchanges nothing.
#[derive(Default)]
pub struct Monitor<'a> {
    ranks: Ranks,
    interrupter: Interrupter,
    /// Until the first batch has been observed.
    run: Option<&'a mut RunFolder>,
    step_count: usize,
    next_poll: Option<Instant>,
    /// Whether all ranks have agreed to stop.
    is_stopped: bool,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(
        ranks: Ranks,
        interrupter: Interrupter,
        run: Option<&'a mut RunFolder>,
        step_count: usize,
    ) -> Self {
        Self {
            ranks,
            interrupter,
            run,
            step_count,
            next_poll: Some(Instant::now() + POLL_INTERVAL),
            is_stopped: false,
        }
    }

    /// The ranks that evaluate together.
    pub(crate) fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    /// Called after each batch. `output` gives its mean loss or its largest logit magnitude.
    ///
    /// # Errors
    /// [`Error::Interrupted`] if any rank has been asked to stop.
    pub(crate) fn observe_batch(&mut self, output: impl FnOnce() -> f64) -> Result<(), Error> {
        if let Some(run) = self.run.take() {
            run.commit_if_plausible(output())?;
        }
        let is_poll_due = self.next_poll.is_some_and(|time| Instant::now() >= time);
        if self.interrupter.should_stop() || is_poll_due {
            self.poll(self.interrupter.should_stop(), false);
        }
        self.check_stopped()
    }

    /// Called once, with the `outcome` of this rank's batches and before any other collective
    /// operation. Ranks have unequal numbers of batches, so this answers the polls of those that
    /// are still working. A failure stops them.
    pub(crate) fn finish<R>(&mut self, outcome: Result<R, Error>) -> Result<R, Error> {
        let mut is_complete = false;
        while !self.is_stopped && !is_complete {
            is_complete = self.poll(outcome.is_err() || self.interrupter.should_stop(), true);
        }
        outcome.and_then(|value| self.check_stopped().map(|()| value))
    }

    /// Exchanges stop requests, and returns whether all ranks have finished. Collective.
    fn poll(&mut self, requests_stop: bool, is_finished: bool) -> bool {
        let states = self.ranks.gather((requests_stop, is_finished));
        let is_complete = states.iter().all(|&(_, is_finished)| is_finished);
        self.is_stopped = !is_complete && states.iter().any(|&(requests_stop, _)| requests_stop);
        self.next_poll = Some(Instant::now() + POLL_INTERVAL);
        is_complete
    }

    fn check_stopped(&self) -> Result<(), Error> {
        match self.is_stopped {
            true => Err(Error::Interrupted {
                step: self.step_count,
            }),
            false => Ok(()),
        }
    }
}
