//! Chooses what to recompute for a budget, from dry runs of the step.

mod agreement;
mod batch;
mod chain;
mod parts;
mod probe;
mod search;

use std::collections::HashMap;

use burn::module::Module;
use smolder_layers::backend::{Phase, Trial};
use smolder_layers::memory;

use super::Step;
use super::state::Storage;
use crate::tasks::{Shapes, Task};
use crate::{Budget, Error, Recompute};
pub use batch::Remedies;
use probe::Case;

/// How a step would use a budget. Sizes are in bytes, at the moment of the peak.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Whether [`peak`](Self::peak) is inside the budget. If not, this is the leanest plan.
    pub fits: bool,
    /// What is computed again in the backward pass.
    pub recompute: Recompute,
    /// How many blocks the model has.
    pub blocks: usize,
    /// An estimate of the time that recomputing adds, as a share of a step without it. It leaves
    /// out a [`Recompute::Elementwise`] that was given, or that ranks have agreed on.
    pub cost: f64,
    /// Weights, their masters, and running statistics.
    pub weights: u64,
    /// The optimiser's moments, and the average of the weights.
    pub optimizer: u64,
    /// Those of the weights. Few exist at once, unless they are summed, clipped or scaled.
    pub gradients: u64,
    /// The batch, the layers' results, and their gradients.
    pub activations: u64,
    /// The scratch memory of cuDNN or cuBLASLt, or with
    /// [`loader_memory`](crate::StepConfig::loader_memory) that of the CPU's kernels.
    pub workspace: u64,
    /// On the CPU with `loader_memory`, the batches that wait for the step and the outputs that wait
    /// to be scored.
    pub loader: u64,
    /// Held but not in use, or in use by other work on the device.
    pub slack: u64,
    /// The host memory that the step needs. On the CPU that is its [`peak`](Self::peak). For a GPU
    /// it is the batches in transit, and the copies of the weights for an upload or a save.
    pub host: u64,
    /// The memory through one step.
    pub course: Vec<Moment>,
    /// Of a step that recomputes nothing.
    work: u64,
}

/// A stretch of a step, with the most bytes that are in use during it.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// Where in the step.
    pub phase: Phase,
    /// With weights and optimiser state.
    pub bytes: u64,
}

impl Plan {
    /// The most that will be held on the device.
    pub fn peak(&self) -> u64 {
        self.weights
            + self.optimizer
            + self.gradients
            + self.activations
            + self.workspace
            + self.loader
            + self.slack
    }
}

/// A choice that has had no dry run yet, with what is predicted of it.
struct Guess {
    recompute: Recompute,
    /// Of the bytes that are live, without weights and optimiser state.
    peak: u64,
    /// What it adds.
    work: u64,
}

pub(super) struct Planner {
    pub recompute: Recompute,
    plan: Option<Plan>,
    /// Settled at its first use, since what is free changes.
    budget: Option<Budget>,
    others: u64,
    /// The shapes that the plan covers.
    training: Vec<Shapes>,
    evaluation: Vec<Shapes>,
    trials: HashMap<Case, Trial>,
}

impl Planner {
    pub fn new(recompute: Recompute) -> Self {
        Self {
            recompute,
            plan: None,
            budget: None,
            others: 0,
            training: Vec::new(),
            evaluation: Vec::new(),
            trials: HashMap::new(),
        }
    }
}

#[derive(Clone, Copy)]
struct Question<'a> {
    budget: Budget,
    /// What other work holds on the device.
    others: u64,
    training: &'a [Shapes],
    evaluation: &'a [Shapes],
    storage: Storage,
    /// The samples of an update, if it may take other micro-batches than the configured ones.
    total_samples: Option<usize>,
    /// Whether engines are chosen by their time. Untimed ones have the same workspaces in every
    /// process, so a promise about another run rests on those.
    timed: bool,
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// The configured budget, or what the device had free, if that is known.
    pub fn budget(&mut self) -> Option<Budget> {
        let configured = self.configured_budget();
        let Self { planner, work, .. } = self;
        let free = || memory::free_bytes(&work.device).map(Budget);
        planner.budget = planner.budget.or(configured).or_else(free);
        planner.budget
    }

    fn configured_budget(&self) -> Option<Budget> {
        match self.is_on_cpu() {
            true => self.work.config.cpu_budget(),
            false => self.work.config.memory,
        }
    }

    /// The budget, or more than any step takes.
    fn ceiling(&mut self) -> Budget {
        self.budget().unwrap_or(Budget(u64::MAX / 2))
    }

    /// The plan in force, if the step could be planned.
    pub fn planned(&self) -> Option<&Plan> {
        self.planner.plan.as_ref()
    }

    /// The plan that [`plan`](Self::plan) would take for batches of these shapes and `budget`, and
    /// the least budget for them. No weight, statistic or random draw changes, and neither does the
    /// step's own plan.
    pub fn forecast(
        &mut self,
        budget: Budget,
        training: &[Shapes],
        evaluation: &[Shapes],
    ) -> Result<(Plan, Budget), Error> {
        let question = self.question(budget, training, evaluation)?;
        let (plan, _) = self.decide(question)?;
        let leanest = self.leanest(&Question {
            timed: false,
            ..question
        })?;
        let least = leanest.peak().min(plan.peak());
        Ok((plan, Budget(least)))
    }

    /// Makes the plan cover these shapes too.
    pub(super) fn admit(
        &mut self,
        training: &[Shapes],
        evaluation: &[Shapes],
    ) -> Result<(), Error> {
        let is_known =
            |known: &[Shapes], new: &[Shapes]| new.iter().all(|shapes| known.contains(shapes));
        if is_known(&self.planner.training, training)
            && is_known(&self.planner.evaluation, evaluation)
        {
            return Ok(());
        }
        let joined = |known: &[Shapes], new: &[Shapes]| {
            new.iter().fold(known.to_vec(), |mut all, shapes| {
                all.extend((!all.contains(shapes)).then(|| shapes.clone()));
                all
            })
        };
        let training = joined(&self.planner.training, training);
        let evaluation = joined(&self.planner.evaluation, evaluation);
        if self.runner.can_measure() || self.configured_budget().is_some() {
            let budget = self.ceiling();
            let allocatable = match self.is_on_cpu() {
                true => budget.min(Budget(self.host.capacity)),
                false => budget,
            };
            let question = self.question(allocatable, &training, &evaluation)?;
            let (plan, question) = self.decide_with_loaders(question)?;
            if plan.fits || allocatable < budget {
                self.check_host_memory(&plan)?;
            }
            if !plan.fits {
                let (least, remedies) = (Budget(plan.peak()), self.remedies_for(question)?);
                return Err(Error::OverBudget {
                    budget,
                    least,
                    remedies,
                });
            }
            let cases: Vec<_> = question.cases(&plan.recompute).collect();
            let trials = cases.iter().filter_map(|case| {
                Some((
                    case.kind(),
                    &case.shapes[..],
                    self.planner.trials.get(case)?,
                ))
            });
            self.runner.adopt(trials);
            self.planner.recompute = plan.recompute.clone();
            self.limit_loaders(Some(&plan));
            self.planner.plan = Some(plan);
        }
        (self.planner.training, self.planner.evaluation) = (training, evaluation);
        Ok(())
    }

    fn question<'a>(
        &mut self,
        budget: Budget,
        training: &'a [Shapes],
        evaluation: &'a [Shapes],
    ) -> Result<Question<'a>, Error> {
        if !self.runner.can_measure() {
            return Err(Error::NoForecast);
        }
        let storage = self.work.config.storage();
        let held = self.runner.release()?;
        // From then on, what the step has left behind would look like another's.
        if self.resident.is_none() {
            self.planner.others = held;
        }
        let others = self.planner.others;
        Ok(Question {
            budget,
            others,
            training,
            evaluation,
            storage,
            total_samples: None,
            timed: true,
        })
    }

    /// As [`decide`](Self::decide), but on the CPU it recomputes more if that leaves memory for the
    /// loaders' working set. That set depends on the data, so it never decides whether a run fits.
    fn decide_with_loaders<'a>(
        &mut self,
        question: Question<'a>,
    ) -> Result<(Plan, Question<'a>), Error> {
        let limit = self.work.config.loader_memory.as_ref();
        let working_set = limit.map_or(0, |limit| limit.working_set() as u64);
        if self.is_on_cpu() && working_set > 0 {
            let budget = Budget(question.budget.0.saturating_sub(working_set));
            let (plan, answered) = self.decide(Question { budget, ..question })?;
            if plan.peak() <= question.budget.0 {
                return Ok((Plan { fits: true, ..plan }, answered));
            }
        }
        self.decide(question)
    }

    /// A fast plan that fits, or else the leanest, with the question that it answers.
    fn decide<'a>(&mut self, timed: Question<'a>) -> Result<(Plan, Question<'a>), Error> {
        if let Some(plan) = self.fastest(&timed)? {
            return Ok((plan, timed));
        }
        let question = Question {
            timed: false,
            ..timed
        };
        let plan = self
            .fastest(&question)?
            .map_or_else(|| self.leanest(&question), Ok)?;
        Ok((plan, question))
    }
}
