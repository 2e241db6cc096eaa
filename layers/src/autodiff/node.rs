//! The one place that speaks to Burn's autodiff back end, which is generic over the device's.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use burn::backend::autodiff::{
    NodeId,
    checkpoint::{base::Checkpointer, strategy::NoCheckpointing},
    grads::Gradients,
    ops::{Backward, NodeGuard, Ops, OpsKind},
};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, Cube, Dispatch, DispatchAutodiffContext,
    DispatchTensor, DispatchTensorKind, Flex, ops::FloatTensorOps, tensor::FloatTensor,
};

use crate::raw::Raw;

pub(super) type Guard = NodeGuard;
type Closure = Box<dyn FnOnce(&mut dyn Tape) + Send>;

/// Burn's gradients, as one node sees them during its backward pass.
pub(super) trait Tape {
    fn take_own(&mut self) -> Raw;
    /// The graph's node for each tracked parent.
    fn parents(&self) -> Vec<Weak<dyn Any + Send + Sync>>;
    /// The parent must have a gradient. `None` if it is not a direct parent.
    fn take_parent(&mut self, parent: NodeId) -> Option<Raw>;
    fn take_leaf(&mut self, leaf: &DispatchTensor) -> Option<Raw>;
    fn leaf_bytes(&self, leaf: &DispatchTensor) -> u64;
    fn register(&mut self, node: NodeId, gradient: Raw);
}

/// A back end that [`Raw`] covers.
trait Supported: Backend {
    fn wrap(tensor: FloatTensor<Self>) -> Raw;
    fn unwrap(tensor: Raw) -> FloatTensor<Self>;
    fn tracked(kind: &DispatchTensorKind) -> Option<&FloatTensor<Autodiff<Self>>>;
    fn dispatch(tensor: FloatTensor<Autodiff<Self>>) -> DispatchTensorKind;
}

macro_rules! supported {
    ($backend:ident, $variant:ident) => {
        impl Supported for $backend {
            fn wrap(tensor: FloatTensor<Self>) -> Raw {
                tensor.into()
            }

            fn unwrap(tensor: Raw) -> FloatTensor<Self> {
                match tensor {
                    Raw::$variant(tensor) => tensor,
                    _ => panic!("a gradient is on another device than its tensor"),
                }
            }

            fn tracked(kind: &DispatchTensorKind) -> Option<&FloatTensor<Autodiff<Self>>> {
                match kind {
                    DispatchTensorKind::Autodiff(inner) => Self::tracked(inner),
                    DispatchTensorKind::$backend(BackendTensor::Autodiff(tensor)) => {
                        tensor.is_tracked().then_some(tensor)
                    }
                    _ => None,
                }
            }

            fn dispatch(tensor: FloatTensor<Autodiff<Self>>) -> DispatchTensorKind {
                let inner = DispatchTensorKind::$backend(BackendTensor::Autodiff(tensor));
                DispatchTensorKind::Autodiff(Box::new(inner))
            }
        }
    };
}
supported!(Cube, Gpu);
supported!(Flex, Cpu);

/// Keeps a tracked tensor's node in the graph until a child is recorded.
pub(super) fn guard(tensor: &DispatchTensor) -> Option<Guard> {
    let on_gpu = Cube::tracked(&tensor.kind).map(|tensor| tensor.node());
    on_gpu.or_else(|| Flex::tracked(&tensor.kind).map(|tensor| tensor.node()))
}

pub(super) fn is_tracked(tensor: &DispatchTensor) -> bool {
    guard(tensor).is_some()
}

pub(super) fn is_leaf(tensor: &DispatchTensor) -> bool {
    Dispatch::float_is_require_grad(tensor)
}

pub(super) fn constant(value: Raw, autodiff: DispatchAutodiffContext) -> DispatchTensor {
    let kind = match (autodiff, value) {
        (DispatchAutodiffContext::Disabled, value) => return value.into_dispatch(),
        (_, Raw::Gpu(value)) => Cube::dispatch(Autodiff::<Cube>::from_inner(value)),
        (_, Raw::Cpu(value)) => Flex::dispatch(Autodiff::<Flex>::from_inner(value)),
    };
    DispatchTensor { kind, autodiff }
}

/// Adds a node below `parents`, which are tracked and at least one.
pub(super) fn record(
    parents: Vec<Guard>,
    value: Raw,
    autodiff: DispatchAutodiffContext,
    backward: Closure,
) -> DispatchTensor {
    let kind = match value {
        Raw::Gpu(value) => Cube::dispatch(record_on::<Cube>(parents, value, backward)),
        Raw::Cpu(value) => Flex::dispatch(record_on::<Flex>(parents, value, backward)),
    };
    DispatchTensor { kind, autodiff }
}

/// The most parents that one node has. Burn fixes their number at compile time.
const PARENTS: usize = 64;

/// Counts what holds a leaf's node, once the backward pass has begun.
#[derive(Clone, Default)]
pub(super) struct Holders(Arc<OnceLock<Weak<dyn Any + Send + Sync>>>);

impl Holders {
    /// Whether only one tensor and the leaf's own step in the graph are left.
    pub fn are_gone(&self) -> bool {
        self.0.get().is_some_and(|node| node.strong_count() == 2)
    }
}

/// Burn shows a node only to its children's backward passes, so this puts children of all the
/// tracked `leaves` above `root`, and returns the new root.
pub(super) fn count_holders<'a>(
    mut root: DispatchTensor,
    leaves: impl Iterator<Item = &'a DispatchTensor>,
) -> (DispatchTensor, Vec<Holders>) {
    let (mut leaves, mut all) = (leaves.filter_map(guard).peekable(), Vec::new());
    while let Some(below) = guard(&root).filter(|_| leaves.peek().is_some()) {
        let id = below.id();
        let parents: Vec<_> = [below]
            .into_iter()
            .chain(leaves.by_ref().take(PARENTS - 1))
            .collect();
        let holders: Vec<_> = parents[1..].iter().map(|_| Holders::default()).collect();
        all.extend(holders.clone());
        let look = move |tape: &mut dyn Tape| {
            for (holders, node) in holders.iter().zip(tape.parents().into_iter().skip(1)) {
                holders.0.get_or_init(|| node);
            }
            let gradient = tape.take_own();
            tape.register(id, gradient);
        };
        root = record(
            parents,
            Raw::from_kind(root.kind),
            root.autodiff,
            Box::new(look),
        );
    }
    (root, all)
}

fn record_on<B: Supported>(
    mut parents: Vec<Guard>,
    value: FloatTensor<B>,
    backward: Closure,
) -> FloatTensor<Autodiff<B>> {
    if parents.len() > PARENTS {
        // The rest hang from a link, which only keeps the order of the backward pass.
        let rest = parents.split_off(PARENTS - 1);
        parents.push(record_on::<B>(rest, value.clone(), Box::new(|_| ())).node());
    }
    match parents.len() {
        ..=2 => record_fixed::<B, 2>(parents, value, backward),
        _ => record_fixed::<B, PARENTS>(parents, value, backward),
    }
}

fn record_fixed<B: Supported, const N: usize>(
    mut parents: Vec<Guard>,
    value: FloatTensor<B>,
    backward: Closure,
) -> FloatTensor<Autodiff<B>> {
    // Burn passes over an untracked parent.
    parents.resize_with(N, || Autodiff::<B>::from_inner(value.clone()).node());
    let parents: [Guard; N] = parents.try_into().expect("N is the number of parents");
    let prepared = Backward::<B, N>::prepare::<NoCheckpointing>(Custom, parents);
    match prepared.compute_bound().stateful() {
        OpsKind::Tracked(op) => op.finish(Once(Arc::new(Mutex::new(Some(backward)))), value),
        OpsKind::UnTracked(op) => op.finish(value),
    }
}

#[derive(Debug)]
struct Custom;

/// Burn asks that a node's state can be cloned, though it runs it once.
#[derive(Clone)]
struct Once(Arc<Mutex<Option<Closure>>>);

impl std::fmt::Debug for Once {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Once")
    }
}

impl<B: Supported, const N: usize> Backward<B, N> for Custom {
    type State = Once;

    fn backward(self, ops: Ops<Once, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let closure = crate::lock(&ops.state.0).take();
        let backend = std::marker::PhantomData::<B>;
        let mut visit = Visit {
            ops,
            gradients,
            backend,
        };
        super::early::sweep_after(&mut visit, |visit| {
            closure.expect("a node's backward pass runs once")(visit);
            visit.ops.parents.fill(None);
        });
    }
}

struct Visit<'a, B, const N: usize> {
    ops: Ops<Once, N>,
    gradients: &'a mut Gradients,
    backend: std::marker::PhantomData<B>,
}

impl<B: Supported, const N: usize> Tape for Visit<'_, B, N> {
    fn take_own(&mut self) -> Raw {
        B::wrap(self.gradients.consume::<B>(&self.ops.node))
    }

    fn parents(&self) -> Vec<Weak<dyn Any + Send + Sync>> {
        let parents = self.ops.parents.iter().flatten();
        parents.map(|node| Arc::downgrade(node) as _).collect()
    }

    fn take_parent(&mut self, parent: NodeId) -> Option<Raw> {
        let mut parents = self.ops.parents.iter().flatten();
        let node = parents.find(|node| node.id == parent)?;
        Some(B::wrap(self.gradients.consume::<B>(node)))
    }

    fn take_leaf(&mut self, leaf: &DispatchTensor) -> Option<Raw> {
        let leaf = B::tracked(&leaf.kind)?;
        self.gradients.remove::<B>(leaf).map(B::wrap)
    }

    fn leaf_bytes(&self, leaf: &DispatchTensor) -> u64 {
        let gradient = B::tracked(&leaf.kind).and_then(|leaf| self.gradients.get::<B>(leaf));
        gradient.map_or(0, |gradient| B::wrap(gradient).bytes())
    }

    fn register(&mut self, node: NodeId, gradient: Raw) {
        self.gradients.register::<B>(node, B::unwrap(gradient));
    }
}
