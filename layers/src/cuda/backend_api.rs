//! cuDNN's graph API, in which everything is a descriptor with attributes.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use burn::tensor::DType;
use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t as Type, cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t as Kind, cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::*, cudnnDataType_t,
};

use super::{Candidate, Context, Engine, Failure};

/// Engines that cuDNN is asked to rank.
const RANKED: usize = 24;

fn check(status: sys::cudnnStatus_t) -> Result<(), Failure> {
    status.result().map_err(|error| {
        let mut text = [0u8; 512];
        // SAFETY: cuDNN writes at most the length that it is given.
        unsafe { sys::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len() - 1) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        format!("cuDNN: {:?} {}", error.0, text.to_string_lossy())
    })
}

/// A Rust type with the layout of one of cuDNN's attribute types.
pub(super) trait Attribute: Copy {
    const TYPE: Type;
}

macro_rules! attributes {
    ($($rust:ty => $cudnn:ident),* $(,)?) => {
        $(impl Attribute for $rust {
            const TYPE: Type = $cudnn;
        })*
    };
}
attributes! {
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    Pointer => CUDNN_TYPE_VOID_PTR,
    NumericalNote => CUDNN_TYPE_NUMERICAL_NOTE,
    BehaviorNote => CUDNN_TYPE_BEHAVIOR_NOTE,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnBackendDescriptor_t => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
    sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    sys::cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    bool => CUDNN_TYPE_BOOLEAN,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Pointer(u64);

// Read as numbers, since a newer cuDNN may have notes that the bindings' enums lack.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct NumericalNote(u32);

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct BehaviorNote(u32);

/// A descriptor, with those that it refers to, which cuDNN needs alive.
pub(super) struct Descriptor {
    raw: sys::cudnnBackendDescriptor_t,
    parts: Vec<Arc<Descriptor>>,
}

// SAFETY: a descriptor is host memory that is only read once it is finalised.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is the descriptor's one owner.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.raw) };
    }
}

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Self, Failure> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: `raw` is a place for the new descriptor.
        check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) })?;
        let parts = Vec::new();
        Ok(Self { raw, parts })
    }

    pub fn set<T: Attribute>(self, name: Name, values: &[T]) -> Result<Self, Failure> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast::<c_void>());
        // SAFETY: `values` holds `count` elements of the type that is declared.
        check(unsafe { sys::cudnnBackendSetAttribute(self.raw, name, T::TYPE, count, values) })?;
        Ok(self)
    }

    pub fn link(mut self, name: Name, part: &Arc<Self>) -> Result<Self, Failure> {
        self.parts.push(part.clone());
        self.set(name, &[part.raw])
    }

    pub fn finalize(self) -> Result<Arc<Self>, Failure> {
        // SAFETY: the descriptor is alive, and cuDNN validates its attributes.
        check(unsafe { sys::cudnnBackendFinalize(self.raw) })?;
        Ok(Arc::new(self))
    }

    /// Fills the start of `values`, and returns that part.
    fn get<'a, T: Attribute>(&self, name: Name, values: &'a mut [T]) -> Result<&'a [T], Failure> {
        let (room, place, mut count) = (values.len() as i64, values.as_mut_ptr().cast(), 0);
        // SAFETY: `values` has room for `room` elements of the type that is declared.
        check(unsafe {
            sys::cudnnBackendGetAttribute(self.raw, name, T::TYPE, room, &mut count, place)
        })?;
        Ok(&values[..count.clamp(0, room) as usize])
    }

    /// A tensor that is not finalised yet. Number `id` of a plan's [`Source`]s is its memory.
    pub fn tensor(
        id: usize,
        dtype: DType,
        shape: &[i64],
        strides: &[i64],
    ) -> Result<Self, Failure> {
        let dtype = match dtype {
            DType::BF16 => cudnnDataType_t::CUDNN_DATA_BFLOAT16,
            DType::F16 => cudnnDataType_t::CUDNN_DATA_HALF,
            DType::I32 => cudnnDataType_t::CUDNN_DATA_INT32,
            DType::Bool(_) => cudnnDataType_t::CUDNN_DATA_BOOLEAN,
            _ => cudnnDataType_t::CUDNN_DATA_FLOAT,
        };
        Self::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id as i64 + 1])?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, &[dtype])?
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)?
            .set(CUDNN_ATTR_TENSOR_STRIDES, strides)?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[16i64])
    }
}

/// Where one of a graph's tensors is.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// So many bytes into the operand of this number.
    Operand(usize, usize),
    /// So many bytes of scratch memory.
    Scratch(usize),
    /// A scalar on the host.
    Value(f32),
}

/// Operations for cuDNN to run as one.
pub(super) struct Graph {
    pub operations: Vec<Arc<Descriptor>>,
    pub sources: Vec<Source>,
    /// Rules out tensor cores.
    pub exact: bool,
}

/// The engines for `graph`, the most promising first.
pub(super) fn candidates(context: &Context, graph: Graph) -> Result<Vec<Candidate<'_>>, Failure> {
    let Graph {
        operations,
        sources,
        exact,
    } = graph;
    // Fused engines only exist compiled at run time. Others are not worth the seconds that takes.
    let fused = operations.len() > 1;
    let raw: Vec<_> = operations.iter().map(|operation| operation.raw).collect();
    let mut graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?;
    graph.parts = operations;
    let graph = graph
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, &raw)?
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[context.cudnn()?])?
        .finalize()?;
    let [best, rest] =
        [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK].map(|mode| ranked(&graph, mode));
    let configs = match (best, rest.unwrap_or_default()) {
        (Err(failure), rest) if rest.is_empty() => return Err(failure),
        (best, rest) => best.into_iter().flatten().chain(rest),
    };
    let candidates = configs.map(|config| -> Candidate {
        let sources = sources.clone();
        Box::new(move || {
            if !fused {
                admit(&config, exact)?;
            }
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[context.cudnn()?])?
                .link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &config)?
                .finalize()?;
            let mut workspace = [0i64];
            plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut workspace)?;
            let workspace = workspace[0] as usize;
            let sources = sources.clone();
            Ok(Arc::new(Plan {
                plan,
                workspace,
                sources,
            }))
        })
    });
    Ok(candidates.collect())
}

fn ranked(
    graph: &Arc<Descriptor>,
    mode: sys::cudnnBackendHeurMode_t,
) -> Result<Vec<Arc<Descriptor>>, Failure> {
    let heuristics = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)?
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, &[mode])?
        .finalize()?;
    let configs = (0..RANKED).map(|_| Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    let configs = configs.collect::<Result<Vec<_>, _>>()?;
    let mut raw: Vec<_> = configs.iter().map(|config| config.raw).collect();
    let count = heuristics
        .get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut raw)?
        .len();
    let filled = configs.into_iter().take(count).map(|mut config| {
        config.parts.push(heuristics.clone());
        Arc::new(config)
    });
    Ok(filled.collect())
}

/// Refuses an engine that rounds more than was asked for, or that takes seconds to compile.
fn admit(config: &Descriptor, exact: bool) -> Result<(), Failure> {
    use sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    use sys::cudnnBackendNumericalNote_t::*;

    let engine = Descriptor::new(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
    config.get(CUDNN_ATTR_ENGINECFG_ENGINE, &mut [engine.raw])?;
    let (mut numerical, mut behavior) = ([NumericalNote(0); 32], [BehaviorNote(0); 32]);
    let numerical = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, &mut numerical)?;
    let behavior = engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, &mut behavior)?;
    let has = |note| numerical.contains(&NumericalNote(note as u32));
    let refused = has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)
        || has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)
        || (exact && has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE))
        || behavior.contains(&BehaviorNote(
            CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32,
        ));
    match refused {
        true => Err("cuDNN: the engine's notes rule it out".into()),
        false => Ok(()),
    }
}

struct Plan {
    plan: Arc<Descriptor>,
    workspace: usize,
    sources: Vec<Source>,
}

impl Engine for Plan {
    fn workspace(&self) -> usize {
        let scratch = self.sources.iter().map(|source| match source {
            Source::Scratch(bytes) => bytes.next_multiple_of(256),
            _ => 0,
        });
        scratch.sum::<usize>() + self.workspace
    }

    unsafe fn run(
        &self,
        context: &Context,
        operands: &[u64],
        mut scratch: u64,
    ) -> Result<(), Failure> {
        let ids: Vec<i64> = (1..=self.sources.len() as i64).collect();
        let pointers = self.sources.iter().map(|source| match source {
            Source::Operand(number, offset) => operands[*number] + *offset as u64,
            Source::Value(value) => std::ptr::from_ref(value) as u64,
            Source::Scratch(bytes) => {
                let next = scratch + bytes.next_multiple_of(256) as u64;
                std::mem::replace(&mut scratch, next)
            }
        });
        let pointers: Vec<_> = pointers.map(Pointer).collect();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[Pointer(scratch)])?
            .finalize()?;
        // SAFETY: the caller vouches for the pointers.
        check(unsafe { sys::cudnnBackendExecute(context.cudnn()?, self.plan.raw, pack.raw) })
    }
}
