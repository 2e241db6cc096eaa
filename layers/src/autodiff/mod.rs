//! Operations with a hand-written backward pass, as nodes of Burn's autodiff graph.
//!
//! An [`Op`] takes Burn tensors apart into [`Raw`] values and [`Edge`]s, and puts the result back
//! together with a closure. That closure is dropped as it runs, and what it kept with it.

mod early;
mod node;
mod note;
mod saturation;
mod saved;
mod var;

use std::sync::{Arc, Mutex, atomic::Ordering};

use burn::backend::{DispatchAutodiffContext, DispatchTensor, autodiff::NodeId};
use burn::tensor::{DType, Tensor};

use crate::memory::ledger;
use crate::{convert, raw::Raw};
pub use early::{Sink, differentiate_into};
use node::{Guard, Tape};
use note::Note;
pub use saturation::SaturationFlag;
use saturation::check_gradient;
pub use saved::{Saved, Schedule};
pub use var::{Var, differentiate, forward_from, on_terms_of};

/// The way from an operation back to one of its inputs.
#[derive(Debug)]
pub struct Edge {
    /// `None` if the input needs no gradient.
    target: Option<Target>,
    dtype: DType,
}

#[derive(Debug)]
enum Target {
    /// A parameter. It outlives the step anyway, so holding it costs nothing.
    Leaf(NodeId, Box<DispatchTensor>),
    Activation(NodeId, Arc<Note>),
}

impl Edge {
    /// Whether the input needs a gradient.
    pub fn is_tracked(&self) -> bool {
        self.target.is_some()
    }

    /// Keeps this input, whose values are `value`, for the backward pass. If its producer will
    /// rebuild it, the recipe is kept in its place.
    pub fn save(&self, value: &Raw) -> Saved {
        let note = self.note();
        let kept = || Saved::kept(note.and_then(|note| note.number), value.clone());
        note.and_then(|note| note.recipe.clone())
            .unwrap_or_else(kept)
    }

    fn note(&self) -> Option<&Arc<Note>> {
        match &self.target {
            Some(Target::Activation(_, note)) => Some(note),
            _ => None,
        }
    }

    /// The input's element type, which its gradient has too.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    fn mark(&self, has_gradient: bool) {
        if let Some(note) = self.note() {
            note.has_gradient.store(has_gradient, Ordering::Relaxed);
        }
    }
}

/// The gradients of a backward pass under way.
pub struct Gradients<'a>(&'a mut dyn Tape);

impl Gradients<'_> {
    /// Removes what other operations have given to this input so far, for a kernel that adds to
    /// it as it writes. The sum must then be [given](Self::give).
    pub fn take(&mut self, edge: &Edge) -> Option<Raw> {
        match edge.target.as_ref()? {
            Target::Leaf(_, leaf) => self.0.take_leaf(leaf),
            // Burn cannot be asked whether a gradient is there, so the note remembers.
            Target::Activation(id, note) if note.has_gradient.load(Ordering::Relaxed) => {
                self.0.take_parent(*id)
            }
            Target::Activation(..) => None,
        }
        .inspect(|_| edge.mark(false))
    }

    /// For an input that the result turned out not to depend on. `like` has its shape.
    pub fn give_nothing(&mut self, edge: &Edge, like: &Var) {
        if let Some(Target::Activation(..)) = edge.target {
            self.give(edge, like.zeros());
        }
    }

    /// Adds `gradient` to the input's, if it needs one.
    pub fn give(&mut self, edge: &Edge, gradient: Raw) {
        let Some(Target::Leaf(id, _) | Target::Activation(id, _)) = edge.target else {
            return;
        };
        let mut gradient = gradient;
        check_gradient(&gradient);
        if gradient.dtype() != edge.dtype {
            let order = gradient.memory_order();
            gradient = gradient.permute(&order).dense(edge.dtype).unpermute(&order);
            check_gradient(&gradient);
        }
        if let Some(earlier) = self.take(edge) {
            gradient = convert::add(gradient, earlier);
            check_gradient(&gradient);
        }
        self.0.register(id, gradient);
        edge.mark(true);
    }
}

/// When a result is rebuilt in the backward pass, so that those who read it need not keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rebuild {
    /// It takes one pass over what is kept anyway.
    Always,
    /// If the step's [`Schedule`] says so.
    IfScheduled,
}

/// An operation while its forward pass runs.
#[derive(Default)]
pub struct Op {
    context: DispatchAutodiffContext,
    activations: Vec<Guard>,
    /// Gradients reach a leaf by its id alone, so one is enough to make the result tracked.
    leaf: Option<Guard>,
    recipe: Option<Saved>,
    /// For a dry run, the inputs of the recipe, whether it is taken or not.
    offer: Option<(Vec<usize>, Rebuild)>,
}

impl Op {
    /// An operation with no inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input.
    pub fn input(&mut self, tensor: impl Into<Var>) -> (Raw, Edge) {
        let Var(tensor) = tensor.into();
        self.context = self.context.merge(tensor.autodiff);
        let target = node::guard(&tensor).map(|guard| {
            let id = guard.id();
            if node::is_leaf(&tensor) {
                self.leaf = Some(guard);
                Target::Leaf(id, Box::new(tensor.clone()))
            } else {
                self.activations.push(guard);
                let note = Note::of(id);
                note.number.into_iter().for_each(ledger::read);
                Target::Activation(id, note)
            }
        });
        let value = Raw::from_kind(tensor.kind);
        let dtype = value.dtype();
        (value, Edge { target, dtype })
    }

    /// Whether an input is on an autodiff device, which is how Burn tells training from inference.
    pub fn is_training(&self) -> bool {
        self.context != DispatchAutodiffContext::Disabled
    }

    /// Whether there will be a backward pass.
    pub fn is_tracked(&self) -> bool {
        self.leaf.is_some() || !self.activations.is_empty()
    }

    /// Offers to rebuild the result from `inputs`, which `rebuild` is handed. It must give the bits
    /// of the forward pass. This follows the last [`input`](Self::input).
    pub(crate) fn rebuild_with(
        &mut self,
        when: Rebuild,
        inputs: impl IntoIterator<Item = Saved>,
        rebuild: impl Fn(Vec<Raw>) -> Raw + Send + Sync + 'static,
    ) {
        if !self.is_tracked() {
            return;
        }
        let inputs: Vec<_> = inputs.into_iter().collect();
        self.offer = Some((inputs.iter().filter_map(Saved::number).collect(), when));
        let (number, stays) = Schedule::peek().unzip();
        let stays = stays.flatten().or((when == Rebuild::Always).then(Vec::new));
        self.recipe = stays.map(|stays| Saved::rebuilt(number, inputs, rebuild, stays));
    }

    /// As [`Edge::save`], for this operation's own result.
    pub(crate) fn save_result(&self, value: &Raw) -> Saved {
        let number = Schedule::peek().map(|(number, _)| number);
        let kept = || Saved::kept(number, value.clone());
        self.recipe.clone().unwrap_or_else(kept)
    }

    /// `value` as a tensor on the inputs' device, with no history.
    pub fn constant(&self, value: Raw) -> Var {
        Var(node::constant(value, self.context))
    }

    /// Ends the forward pass. `backward` receives the gradient of `value`, and must give one to
    /// each tracked input that is no parameter.
    pub fn finish<const D: usize>(
        self,
        value: Raw,
        backward: impl FnOnce(Raw, &mut Gradients) + Send + 'static,
    ) -> Tensor<D> {
        self.finish_var(value, backward).into_tensor()
    }

    fn finish_var(
        mut self,
        value: Raw,
        backward: impl FnOnce(Raw, &mut Gradients) + Send + 'static,
    ) -> Var {
        let number = self.is_tracked().then(Schedule::take_number).flatten();
        if number.is_some() {
            let offer = self.offer.take();
            ledger::result(
                &value,
                offer.map(|(from, when)| (from, when == Rebuild::Always)),
            );
        }
        self.finish_as(number, value, backward)
    }

    fn finish_as(
        mut self,
        number: Option<usize>,
        value: Raw,
        backward: impl FnOnce(Raw, &mut Gradients) + Send + 'static,
    ) -> Var {
        let note = Arc::new(Note {
            number,
            recipe: self.recipe.take(),
            ..Note::default()
        });
        let held = note.clone();
        let result = self.record(value, move |tape| {
            let is_checked = held.has_gradient.load(Ordering::Relaxed);
            // The recipe shares memory that `backward` would like to write over.
            drop(held);
            ledger::next_turn();
            let gradient = tape.take_own();
            // `Gradients::give` has not seen a gradient that only Burn's operations produced.
            if !is_checked {
                check_gradient(&gradient);
            }
            backward(gradient, &mut Gradients(tape));
        });
        if let Some(guard) = node::guard(&result.0) {
            Note::attach(guard.id(), &note);
        }
        result
    }

    /// As [`finish`](Self::finish), with several results. One that the loss does not depend on
    /// has no gradient.
    pub fn finish_many(
        self,
        values: Vec<Raw>,
        backward: impl FnOnce(Vec<Option<Raw>>, &mut Gradients) + Send + 'static,
    ) -> Vec<Var> {
        let Some(first) = values.first().cloned() else {
            return Vec::new();
        };
        let inbox = Arc::new(Mutex::new(vec![None; values.len()]));
        let received = inbox.clone();
        // Burn runs a node after all that depend on it, so the hub finds the inbox complete.
        let hub = self.record(first, move |tape| {
            let gradients = std::mem::take(&mut *crate::lock(&received));
            backward(gradients, &mut Gradients(tape));
        });
        let results = values.into_iter().enumerate().map(|(index, value)| {
            let (mut op, inbox) = (Op::new(), inbox.clone());
            op.input(hub.clone());
            op.finish_var(value, move |gradient, _| {
                crate::lock(&inbox)[index] = Some(gradient);
            })
        });
        results.collect()
    }

    fn record(self, value: Raw, backward: impl FnOnce(&mut dyn Tape) + Send + 'static) -> Var {
        if !self.is_tracked() {
            return self.constant(value);
        }
        let mut parents = self.activations;
        if parents.is_empty() {
            parents.extend(self.leaf);
        }
        Var(node::record(
            parents,
            value,
            self.context,
            Box::new(backward),
        ))
    }
}
