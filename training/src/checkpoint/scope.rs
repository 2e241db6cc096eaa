//! Gives each checkpoint call the plan's decision on it, and its random stream.

use std::cell::RefCell;

use burn::tensor::Device;
use smolder_layers::backend::{Phase, Stream};

use super::Recompute;

struct Scope {
    plan: Recompute,
    calls: usize,
    /// Only a step's own calls have numbers.
    is_step: bool,
}

// The steps and blocks that this thread is inside.
thread_local!(static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) });

/// Runs `work` with its checkpoint calls decided by `plan`, and counts them.
#[cfg(feature = "trainer")]
pub(crate) fn step<R>(plan: Recompute, work: impl FnOnce() -> R) -> (R, usize) {
    within(plan, true, work)
}

fn within<R>(plan: Recompute, is_step: bool, work: impl FnOnce() -> R) -> (R, usize) {
    SCOPES.with_borrow_mut(|scopes| {
        scopes.push(Scope {
            plan,
            calls: 0,
            is_step,
        })
    });
    scopeguard::defer!(drop(SCOPES.with_borrow_mut(Vec::pop)));
    let result = work();
    (
        result,
        SCOPES.with_borrow(|scopes| scopes.last().map_or(0, |scope| scope.calls)),
    )
}

pub(super) struct Call {
    pub device: Device,
    pub recompute: bool,
    pub number: Option<usize>,
    /// A block has its own whether it is kept or not, so the draws do not depend on the plan.
    pub stream: Stream,
}

impl Call {
    pub fn next(device: Device) -> Self {
        let planned = SCOPES.with_borrow_mut(|scopes| {
            let scope = scopes.last_mut()?;
            let number = scope.calls;
            scope.calls += 1;
            Some((scope.plan.contains(number), scope.is_step.then_some(number)))
        });
        let (recompute, number) = planned.unwrap_or((true, None));
        Self {
            stream: Stream::next(&device),
            recompute,
            number,
            device,
        }
    }

    /// Tells a dry run of the step that a phase of this block begins.
    pub fn begin(&self, phase: impl FnOnce(usize) -> Phase) {
        self.number.map(phase).into_iter().for_each(Phase::begin);
    }

    /// The block's first run.
    pub fn forward<R>(&self, work: impl FnOnce() -> R) -> R {
        self.begin(Phase::Forward);
        let result = self.run(work);
        self.begin(|block| Phase::After(block + 1));
        result
    }

    /// Blocks inside this one follow its decision.
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        let inner = if self.recompute {
            Recompute::All
        } else {
            Recompute::none()
        };
        self.stream
            .during(&self.device, || within(inner, false, work).0)
    }
}
