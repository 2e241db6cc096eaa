//! Finds the fastest and the leanest plan, among single results and among whole blocks.

use burn::module::Module;
use burn::tensor::Device;
use smolder_layers::backend::{Phase, Trial};

use super::chain::Chain;
use super::parts::Descent;
use super::{Guess, Plan, Question};
use crate::tasks::Task;
use crate::{Error, Recompute, Step};

/// The dry runs that each stage of the search may take.
const ATTEMPTS: usize = 5;

/// Burn searches lists for each element-wise result that it recomputes, and recurses along a chain of
/// them. So it is not asked to in a step with more of its operations than this.
const MOST_STOCK: u64 = 20_000;

impl Question<'_> {
    /// The ceiling on a prediction at which the real peak would meet the budget.
    fn ceiling(&self, plan: &Plan, predicted: u64) -> u64 {
        (predicted + self.budget.0).saturating_sub(plan.peak())
    }
}

fn descent(none: &Plan, trial: &Trial) -> Descent {
    Descent::new(trial.lives.clone(), none.work)
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// The configured blocks, or none if nothing trains.
    fn given(&self, question: &Question) -> Option<Recompute> {
        match &self.work.config.recompute {
            Recompute::Auto => question.training.is_empty().then(Recompute::none),
            given => Some(given.clone()),
        }
    }

    fn chain(&mut self, question: &Question) -> Result<(Plan, Chain), Error> {
        let (all, trial) = self.weigh(question, &Recompute::All, false)?;
        let chain = Chain::new(&trial.spans, all.blocks);
        Ok((all, chain))
    }

    /// The plan that recomputes nothing, unless it cannot be tried without taking its memory. On the
    /// CPU a trial starts with a small batch.
    fn plain(&mut self, question: &Question) -> Result<Option<(Plan, Trial)>, Error> {
        let can_shrink = |shapes| self.work.task.resized(shapes, 1).is_some();
        let is_safe =
            self.work.device != Device::flex() || question.training.iter().all(can_shrink);
        let plain = is_safe.then(|| self.weigh(question, &Recompute::none(), false));
        plain.transpose()
    }

    /// The plan that recomputes Burn's element-wise results, if Burn can do that for the step that has
    /// this `other` plan and trial.
    fn elementwise(
        &mut self,
        question: &Question,
        (other, trial): (&Plan, &Trial),
        thorough: bool,
    ) -> Result<Option<Plan>, Error> {
        // Only a panic tells of a model that Burn refuses.
        if !(1..=MOST_STOCK).contains(&trial.stock) || !cfg!(panic = "unwind") {
            return Ok(None);
        }
        match self.weigh(question, &Recompute::Elementwise, thorough) {
            Ok((plan, _)) => Ok(Some(Plan {
                cost: plan.work.saturating_sub(other.work) as f64 / other.work.max(1) as f64,
                work: other.work,
                ..plan
            })),
            Err(Error::Elementwise(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The leanest plan that recomputes only single results of Smolder's layers.
    fn leanest_parts(&mut self, question: &Question) -> Result<Option<(Plan, Trial)>, Error> {
        let Some((none, trial)) = self.plain(question)? else {
            return Ok(None);
        };
        let guess = descent(&none, &trial).fastest(0);
        self.weigh(question, &guess.recompute, true).map(Some)
    }

    /// Keeping a block lowers the peak now and then: a recomputed one holds all its gradients at once.
    pub(super) fn leanest(&mut self, question: &Question) -> Result<Plan, Error> {
        if let Some(given) = self.given(question) {
            return Ok(self.weigh(question, &given, true)?.0);
        }
        let (parts, (all, chain)) = (self.leanest_parts(question)?, self.chain(question)?);
        let mut plans = Vec::new();
        if let Some((parts, trial)) = parts {
            let stock = self.elementwise(question, (&parts, &trial), true)?;
            plans.extend([parts].into_iter().chain(stock));
        }
        if plans.iter().all(|parts| is_near(&all, parts.peak())) {
            for choice in [chain.guess(&chain.fastest(0)).recompute, Recompute::All] {
                plans.push(self.weigh(question, &choice, true)?.0);
            }
        }
        Ok(plans.into_iter().min_by_key(Plan::peak).unwrap_or(all))
    }

    /// As [`leanest`](Self::leanest), with fewer dry runs where they cannot change the verdict.
    pub(super) fn lean_enough(&mut self, question: &Question) -> Result<Plan, Error> {
        let parts = self
            .given(question)
            .is_none()
            .then(|| self.leanest_parts(question));
        match parts.transpose()?.flatten() {
            Some((plan, _)) if plan.fits => Ok(plan),
            _ => self.leanest(question),
        }
    }

    pub(super) fn fastest(&mut self, question: &Question) -> Result<Option<Plan>, Error> {
        if let Some(given) = self.given(question) {
            let (plan, _) = self.weigh(question, &given, false)?;
            if !question.training.is_empty() {
                self.check_blocks(plan.blocks)?;
            }
            return Ok(plan.fits.then_some(plan));
        }
        let Some((none, trial)) = self.plain(question)? else {
            return self.fastest_blocks(question);
        };
        // Smolder's layers never keep what one pass rebuilds. Burn's do not either, if that saves a fifth.
        // Where Smolder's results could be most of the memory, that is not worth a dry run.
        let own: u64 = trial.lives.results.iter().map(|life| life.bytes).sum();
        let aim = none.peak() - (none.peak() - question.others) / 5;
        if 2 * own < none.activations
            && let Some(plan) = self.elementwise(question, (&none, &trial), false)?
            && plan.fits
            && (plan.peak() <= aim || !none.fits)
        {
            return Ok(Some(plan));
        }
        if none.fits {
            return Ok(Some(none));
        }
        let mut descent = descent(&none, &trial);
        let ceiling = question.ceiling(&none, descent.peak());
        // Blocks would save their share of the memory for their share of the forward pass.
        let forward = trial
            .spans
            .iter()
            .filter(|span| matches!(span.phase, Phase::Forward(_)));
        let share = 1.0 - ceiling as f64 / descent.peak().max(1) as f64;
        let with_blocks =
            share * forward.map(|span| span.work).sum::<u64>() as f64 / none.work as f64;
        let parts = self.close_in(question, ceiling, None, |ceiling| descent.fastest(ceiling))?;
        let parts = parts.map(|(_, plan)| plan);
        if parts.as_ref().is_some_and(|plan| plan.cost <= with_blocks) {
            return Ok(parts);
        }
        let plans = parts.into_iter().chain(self.fastest_blocks(question)?);
        Ok(plans.min_by(|first, second| first.cost.total_cmp(&second.cost)))
    }

    /// Predictions leave out the layout's gaps, so dry runs correct the ceiling that `propose` is
    /// given. The last that is tried is the leanest.
    fn close_in(
        &mut self,
        question: &Question,
        mut ceiling: u64,
        mut best: Option<(Guess, Plan)>,
        mut propose: impl FnMut(u64) -> Guess,
    ) -> Result<Option<(Guess, Plan)>, Error> {
        let mut too_high = u64::MAX;
        for attempt in 0..=ATTEMPTS {
            let asked = if attempt == ATTEMPTS {
                0
            } else {
                ceiling.min(too_high.saturating_sub(1))
            };
            let guess = propose(asked);
            // Less than a 500th of the step is not worth a dry run.
            let is_no_better =
                |(best, plan): &(Guess, Plan)| best.work <= guess.work + plan.work / 500;
            if best.as_ref().is_some_and(is_no_better) {
                break;
            }
            let (plan, _) = self.weigh(question, &guess.recompute, false)?;
            ceiling = question.ceiling(&plan, guess.peak);
            match plan.fits {
                true => best = Some((guess, plan)),
                false if guess.peak > asked => break,
                // Each miss doubles the margin.
                false => too_high = guess.peak - guess.peak / 512 * ((1 << attempt) - 1),
            }
        }
        Ok(best)
    }

    fn fastest_blocks(&mut self, question: &Question) -> Result<Option<Plan>, Error> {
        let (all, chain) = self.chain(question)?;
        let ceiling = question.ceiling(&all, chain.least());
        let best = all
            .fits
            .then(|| (chain.guess(&vec![false; all.blocks]), all));
        let propose = |ceiling| chain.guess(&chain.fastest(ceiling));
        let Some((mut guess, mut plan)) = self.close_in(question, ceiling, best, propose)? else {
            return Ok(None);
        };
        // A block that is predicted not to fit, but only just, gets its chance.
        let mut refused = Vec::new();
        for _ in 0..ATTEMPTS {
            let near = question.ceiling(&plan, guess.peak) + guess.peak / 25;
            let mut others = chain.one_more(&guess.recompute).into_iter();
            let Some(other) =
                others.find(|other| other.peak <= near && !refused.contains(&other.recompute))
            else {
                break;
            };
            match self.weigh(question, &other.recompute, false)?.0 {
                better if better.fits => (guess, plan) = (other, better),
                _ => refused.push(other.recompute),
            }
        }
        Ok(Some(plan))
    }
}

/// Whether some choice of blocks may come under `bytes`, when recomputing `all` takes what it does.
fn is_near(all: &Plan, bytes: u64) -> bool {
    all.peak() <= bytes + bytes / 10
}
