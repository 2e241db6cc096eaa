//! Float tensors of any rank, for code that handles a module's tensors as a list.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor, kind::Autodiff};

use super::{Note, Op, node};
use crate::raw::Raw;

/// A float tensor of any rank, with its place in the autodiff graph.
#[derive(Clone, Debug)]
pub struct Var(pub(super) DispatchTensor);

impl<const D: usize> From<Tensor<D>> for Var {
    fn from(tensor: Tensor<D>) -> Self {
        Self(tensor.into_dispatch())
    }
}

/// `tensor` with autodiff if `device` has it, and then with its strategy for checkpoints. Burn
/// refuses an operation on tensors of two strategies.
pub fn on_terms_of<const D: usize, K: Autodiff>(
    device: &Device,
    tensor: Tensor<D, K>,
) -> Tensor<D, K> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

impl Var {
    /// The tensor again. `D` must be its rank.
    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_dispatch(self.0)
    }

    /// For those of Burn's methods that do not look at the rank.
    fn erased(&self) -> Tensor<1> {
        self.clone().into_tensor()
    }

    /// The device, with autodiff if the tensor has it.
    pub fn device(&self) -> Device {
        self.erased().device()
    }

    /// Whether a gradient will flow to it.
    pub fn is_tracked(&self) -> bool {
        node::is_tracked(&self.0)
    }

    /// A new leaf of the graph on the same values, on the autodiff `device`'s terms.
    pub fn leaf(value: Raw, device: &Device, tracked: bool) -> Self {
        let tensor = Tensor::<1>::from_dispatch(value.into_dispatch()).autodiff();
        on_terms_of(device, tensor).set_require_grad(tracked).into()
    }

    /// The bytes that an operation keeps in order to read this tensor in its backward pass: none,
    /// if it can be rebuilt.
    pub fn kept_bytes(&self) -> u64 {
        let note = node::guard(&self.0).and_then(|guard| Note::find(guard.id()));
        match note.is_some_and(|note| note.recipe.is_some()) {
            true => 0,
            false => self.clone().into_raw().bytes(),
        }
    }

    /// The values, without their history.
    pub fn into_raw(self) -> Raw {
        Raw::from_kind(self.0.kind)
    }

    pub(super) fn zeros(&self) -> Raw {
        self.erased().without_autodiff().zeros_like().into()
    }
}

/// A backward pass from `outputs`, each with its gradient, to `leaves`. It may run inside another
/// one, if no tracked tensor belongs to both.
pub fn differentiate(outputs: Vec<(Var, Raw)>, leaves: &[Var]) -> Vec<Option<Raw>> {
    let Some(root) = root(outputs) else {
        return vec![None; leaves.len()];
    };
    let mut gradients = root.into_tensor::<1>().backward();
    let found = leaves
        .iter()
        .map(|leaf| leaf.erased().grad_remove(&mut gradients));
    found.map(|gradient| gradient.map(Raw::from)).collect()
}

/// Runs a forward pass from `leaves`. If it panics, its graph is freed before the panic goes on.
pub fn forward_from<R>(leaves: &[Var], forward: impl FnOnce() -> R) -> R {
    catch_unwind(AssertUnwindSafe(forward)).unwrap_or_else(|panic| {
        // An operation's backward pass holds its parameters, so Burn takes the graph to be in use. It
        // looks closer only after a backward pass that shares a node with it.
        if let Some(Var(leaf)) = leaves.iter().find(|leaf| leaf.is_tracked()) {
            let parents = leaves.iter().filter_map(|leaf| node::guard(&leaf.0));
            let scalar = Raw::from_kind(leaf.kind.clone()).empty(&[1], DType::F32);
            let root = node::record(parents.collect(), scalar, leaf.autodiff, Box::new(|_| ()));
            drop(Var(root).into_tensor::<1>().backward());
        }
        resume_unwind(panic)
    })
}

/// A tensor whose backward pass gives `outputs` their gradients, if any needs one.
pub(super) fn root(outputs: Vec<(Var, Raw)>) -> Option<Var> {
    let mut op = Op::new();
    let seeds = outputs
        .into_iter()
        .map(|(output, gradient)| (op.input(output).1, gradient));
    let seeds: Vec<_> = seeds.collect();
    // Burn fills a gradient of the root's shape with ones, so the root is a scalar.
    let root = op
        .is_tracked()
        .then(|| seeds[0].1.empty(&[1], DType::F32))?;
    Some(op.finish_var(root, move |_, gradients| {
        for (edge, gradient) in seeds {
            gradients.give(&edge, gradient);
        }
    }))
}
