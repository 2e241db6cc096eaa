//! Dry runs of the step, and the [`Plan`] that they add up to.

use std::cell::Cell;
use std::time::{Duration, Instant};

use burn::module::Module;
use smolder_layers::backend::{Phase, Trial, Tuning, attempt};

use super::{Moment, Plan, Question};
use crate::step::state::{Sizes, Storage};
use crate::step::{EVALUATE, Step, TRAIN, convert_shapes};
use crate::tasks::{Shapes, Task, count_bytes, samples_of};
use crate::{Error, Recompute};

/// After so long, a CPU run that is far from its budget is extrapolated.
const PATIENCE: Duration = Duration::from_secs(1);

/// All that a dry run depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Case {
    /// `None` for an evaluation.
    pub recompute: Option<Recompute>,
    pub shapes: Shapes,
    storage: Storage,
    timed: bool,
}

impl Case {
    pub fn kind(&self) -> &'static str {
        if self.recompute.is_some() {
            TRAIN
        } else {
            EVALUATE
        }
    }
}

impl Question<'_> {
    pub(super) fn cases(&self, recompute: &Recompute) -> impl Iterator<Item = Case> {
        let training = self
            .training
            .iter()
            .map(|shapes| (Some(recompute.clone()), shapes));
        let evaluation = self.evaluation.iter().map(|shapes| (None, shapes));
        training.chain(evaluation).map(|(recompute, shapes)| Case {
            recompute,
            shapes: convert_shapes(shapes),
            storage: self.storage,
            timed: self.timed,
        })
    }
}

impl<M: Module, T: Task<M>> Step<M, T> {
    pub(super) fn sizes(&self, question: &Question) -> Result<Sizes, Error> {
        self.work.state.sizes(question.storage, &self.work.device)
    }

    fn dry_run(&mut self, case: &Case, allowance: u64) -> Result<Trial, Error> {
        if let Some(trial) = self.planner.trials.get(case) {
            return Ok(trial.clone());
        }
        let tuning = if case.timed {
            Tuning::Timed(allowance)
        } else {
            Tuning::Ranked
        };
        let (work, layout) = (&self.work, self.work.state.layout(case.storage));
        let arrange = |tensors| work.state.arrange(case.storage, tensors);
        let refusal = Cell::new(None);
        let pass = |resident, inputs| {
            let Some(recompute) = &case.recompute else {
                return work.evaluate(&resident, inputs);
            };
            let train = || vec![work.train(resident, recompute, inputs).loss];
            if *recompute != Recompute::Elementwise {
                return train();
            }
            let trained = attempt(train).map_err(|cause| refusal.set(Some(cause)));
            trained.unwrap_or_default()
        };
        let trial = self
            .runner
            .measure(&layout, arrange, &case.shapes, tuning, pass);
        if let Some(cause) = refusal.take() {
            return Err(Error::Elementwise(cause));
        }
        let trial = trial?;
        self.planner.trials.insert(case.clone(), trial.clone());
        Ok(trial)
    }

    /// Burn's CPU operations really run, so there the batch grows only while the next size fits.
    fn trial(&mut self, case: &Case, question: &Question, room: u64) -> Result<Trial, Error> {
        let (samples, start) = (samples_of(&case.shapes), Instant::now());
        let room = room.min(self.host.capacity);
        let (mut size, mut smaller) = (1, None::<(usize, Trial)>);
        while size < samples && self.is_on_cpu() {
            let Some(shapes) = self.work.task.resized(&case.shapes, size) else {
                break;
            };
            let trial = self.dry_run(
                &Case {
                    shapes: convert_shapes(&shapes),
                    ..case.clone()
                },
                0,
            )?;
            let next = samples.min(size * if trial.was_real || size == 1 { 2 } else { 8 });
            if let Some((fewer, smaller)) = smaller.filter(|_| trial.was_real) {
                let at = |more: usize| {
                    trial.extrapolated(&smaller, (more - size) as f64 / (size - fewer) as f64)
                };
                let whole = at(samples);
                let is_clear = !question.timed || whole.pool < room / 5 * 4;
                if at(next).pool > room + room / 20 || (is_clear && start.elapsed() > PATIENCE) {
                    return Ok(whole);
                }
            }
            (smaller, size) = (Some((size, trial)), next);
        }
        // Timing cuDNN's engines takes memory and seconds: only the main batch earns that.
        let is_main =
            question.training.first().or(question.evaluation.first()) == Some(&case.shapes);
        let trains = case.recompute.is_some() || question.training.is_empty();

        let free = question
            .budget
            .0
            .saturating_sub(question.others + self.placed);
        self.dry_run(case, if is_main && trains { free } else { 0 })
    }

    /// Returns the host bytes of the batches and outputs that exist outside the step while it runs.
    fn count_transit_bytes(&self, question: &Question, case: &Case, trial: &Trial) -> u64 {
        // All micro-batches of a step are loaded before it.
        let micro_batches = match (&case.recompute, question.total_samples) {
            (None, _) => 1,
            (_, None) => self.accumulate(),
            (_, Some(total)) => total.div_ceil(samples_of(&case.shapes)),
        };
        // The loader's next batch, and a second copy as it is packed. A GPU's are pinned too.
        let copies = (micro_batches as u64 + 1) * if self.is_on_cpu() { 1 } else { 2 };
        // Outputs are scored one batch late.
        copies * count_bytes(&case.shapes) + 2 * trial.outputs
    }

    /// The plan that recomputes these blocks, and the trial of its most demanding batch. Unless the
    /// question is `thorough`, the first batch that does not fit ends the search.
    pub(super) fn weigh(
        &mut self,
        question: &Question,
        recompute: &Recompute,
        thorough: bool,
    ) -> Result<(Plan, Trial), Error> {
        let sizes = self.sizes(question)?;
        let fixed = question.others + sizes.total;
        let room = question.budget.0.saturating_sub(fixed);
        let (mut arena, mut pool, mut metadata, mut largest) =
            (0, 0, 0, None::<(bool, u64, Trial)>);
        let (mut transit, mut scratch, mut host_peak) = (0, 0, 0);
        for case in question.cases(recompute) {
            let trial = self.trial(&case, question, room)?;
            let own_transit = self.count_transit_bytes(question, &case, &trial);
            (transit, scratch) = (own_transit.max(transit), trial.scratch.max(scratch));
            host_peak = host_peak.max(trial.pool + trial.scratch + own_transit);
            (arena, pool) = (trial.arena.max(arena), trial.pool.max(pool));
            metadata += trial.metadata;
            let rank = (case.recompute.is_some(), trial.arena + trial.pool);
            if largest.as_ref().is_none_or(|most| rank > (most.0, most.1)) {
                largest = Some((rank.0, rank.1, trial));
            }
            if !thorough && arena + pool + metadata > room {
                break;
            }
        }
        let (.., trial) =
            largest.ok_or_else(|| Error::Data("there is no batch to plan for".into()))?;
        let covers_run = self.is_on_cpu() && self.work.config.loader_memory.is_some();
        let reserved = if covers_run { host_peak - pool } else { 0 };
        let (peak, scratch) = (
            fixed + arena + pool + metadata + reserved,
            scratch.min(reserved),
        );
        let host = match self.is_on_cpu() {
            true => peak,
            // An upload holds the weights in f32 and in their stored form, and a save the state.
            false => {
                let state = &self.work.state;
                transit
                    + state
                        .export_bytes(question.storage)
                        .max(2 * state.master_bytes())
            }
        };
        let top = trial.spans.iter().max_by_key(|span| span.peak);
        let [live, gradients, workspace] =
            top.map_or([0; 3], |span| [span.peak, span.gradients, span.workspace]);
        let live = live.min(arena + pool).max(gradients + workspace);
        let work = |again: bool| {
            let spans = trial
                .spans
                .iter()
                .filter(|span| matches!(span.phase, Phase::Again(_)) == again);
            spans.map(|span| span.work).sum::<u64>()
        };
        let rebuilding = recompute.parts().map_or(0, |parts| parts.work);
        let (again, plain) = (
            work(true) + rebuilding,
            work(false).saturating_sub(rebuilding),
        );
        let blocks = trial
            .spans
            .iter()
            .filter(|span| matches!(span.phase, Phase::Forward(_)));
        let plan = Plan {
            fits: peak <= question.budget.0,
            recompute: recompute.clone(),
            blocks: blocks.count(),
            cost: again as f64 / plain.max(1) as f64,

            weights: sizes.weights,
            optimizer: sizes.optimizer,
            gradients: sizes.sums + gradients,
            activations: live - gradients - workspace,
            workspace: workspace + scratch,
            loader: reserved - scratch,
            slack: peak
                .saturating_sub(sizes.weights + sizes.optimizer + sizes.sums + live + reserved),
            host,
            course: trial
                .spans
                .iter()
                .map(|span| Moment {
                    phase: span.phase,
                    bytes: sizes.total + span.peak.min(live),
                })
                .collect(),
            work: plain,
        };
        Ok((plan, trial))
    }
}
