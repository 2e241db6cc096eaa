//! Hands over each parameter's gradient as soon as it is complete, during the backward pass.
//!
//! Each operation that waits for its turn holds the graph nodes of its inputs, and so does each
//! copy of a tensor. So a parameter's gradient is complete when nothing else holds its node.

use std::cell::RefCell;
use std::rc::Rc;

use super::Op;
use super::node::{self, Holders, Tape};
use super::saturation::{self, SaturationFlag, check_gradient};
use super::var::{Var, root};
use crate::memory::ledger::{self, Phase};
use crate::raw::Raw;

/// Where [`differentiate_into`] puts gradients.
pub trait Sink: 'static {
    /// Takes the whole gradient of leaf number `leaf`. The backward pass may still be under way.
    fn take(&mut self, leaf: usize, gradient: Raw);

    /// The bytes of the gradients that it has not let go of.
    fn held_bytes(&self) -> u64;

    /// The flag that the backward pass sets if an f16 gradient saturates. With `None`, gradients
    /// are not checked.
    fn saturation_flag(&self) -> Option<SaturationFlag> {
        None
    }
}

pub(super) struct Sweeper {
    waiting: Vec<Waiting>,
    sink: Rc<RefCell<dyn Sink>>,
}

struct Waiting {
    number: usize,
    leaf: Var,
    holders: Holders,
}

thread_local!(static SWEEPER: RefCell<Option<Sweeper>> = const { RefCell::new(None) });

/// A backward pass from `loss`, whose gradient is `seed`, to `leaves`. The caller must hold no
/// other copy of a leaf, or its gradient comes only at the end.
pub fn differentiate_into<S: Sink>(loss: Var, seed: Raw, leaves: Vec<Var>, sink: S) -> S {
    let flag = sink.saturation_flag();
    saturation::with_flag(flag, || run_backward(loss, seed, leaves, sink))
}

fn run_backward<S: Sink>(loss: Var, seed: Raw, leaves: Vec<Var>, sink: S) -> S {
    let Some(root) = root(vec![(loss, seed)]) else {
        return sink;
    };
    let leaves = leaves.into_iter().enumerate();
    let (numbers, leaves): (Vec<_>, Vec<_>) = leaves.filter(|(_, leaf)| leaf.is_tracked()).unzip();
    let (root, holders) = node::count_holders(root.0, leaves.iter().map(|leaf| &leaf.0));
    let waiting = numbers.into_iter().zip(leaves).zip(holders);
    let waiting = waiting.map(|((number, leaf), holders)| Waiting {
        number,
        leaf,
        holders,
    });
    let sink = Rc::new(RefCell::new(sink));
    let sweeper = Sweeper {
        waiting: waiting.collect(),
        sink: sink.clone(),
    };
    let backward = || Var(root).into_tensor::<1>().backward();
    let (mut gradients, sweeper) = crate::holding(&SWEEPER, Some(sweeper), backward);
    for Waiting { number, leaf, .. } in sweeper.into_iter().flat_map(|sweeper| sweeper.waiting) {
        let gradient = leaf.into_tensor::<1>().grad_remove(&mut gradients);
        if let Some(gradient) = gradient.map(Raw::from) {
            check_gradient(&gradient);
            sink.borrow_mut().take(number, gradient);
        }
    }
    ledger::gradients(sink.borrow().held_bytes());
    let sink = Rc::into_inner(sink).expect("the sweeper is gone");
    sink.into_inner()
}

/// Runs one node's backward pass, and then hands over what it completed.
pub(super) fn sweep_after<T: Tape>(tape: &mut T, node: impl FnOnce(&mut T)) {
    // A backward pass inside the node has gradients of its own.
    let sweeper = SWEEPER.take();
    node(tape);
    let Some(mut sweeper) = sweeper else { return };
    let (waiting, mut sink) = (&mut sweeper.waiting, sweeper.sink.borrow_mut());
    for Waiting { number, leaf, .. } in waiting.extract_if(.., |leaf| leaf.holders.are_gone()) {
        let gradient = tape.take_leaf(&leaf.0);
        drop(leaf);
        if let Some(gradient) = gradient {
            check_gradient(&gradient);
            sink.take(number, gradient);
        }
    }
    if ledger::is_kept() {
        let partial = waiting
            .iter()
            .map(|waiting| tape.leaf_bytes(&waiting.leaf.0));
        ledger::gradients(sink.held_bytes() + partial.sum::<u64>());
    }
    drop(sink);
    SWEEPER.set(Some(sweeper));
}

impl Var {
    /// The same tensor, as a block's result. When its gradient comes back, a dry run is told that
    /// `phase` begins, and the gradients of the parameters that were used after it are handed over,
    /// which otherwise happens only after one of Smolder's operations.
    #[must_use]
    pub fn with_handover(self, phase: Option<Phase>) -> Self {
        if !self.is_tracked() || node::is_leaf(&self.0) {
            return self;
        }
        let mut op = Op::new();
        let (value, edge) = op.input(self);
        op.recipe = edge.note().and_then(|note| note.recipe.clone());
        let number = edge.note().and_then(|note| note.number);
        op.finish_as(number, value, move |gradient, gradients| {
            phase.into_iter().for_each(Phase::begin);
            gradients.give(&edge, gradient);
        })
    }
}
