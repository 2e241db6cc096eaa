//! A tensor as the kernels see it: no rank in its type, and no autodiff.

use burn::backend::{
    BackendTensor, Cube, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    TensorMetadata,
};
use burn::tensor::{DType, Device, Element, Shape, Tensor, kind::Basic};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_flex::{FlexTensor, Layout};
use bytemuck::Pod;

use crate::{
    convert,
    memory::{arena, paper},
};

/// Turns a build with Burn's `fusion` feature into one readable error.
#[diagnostic::on_unimplemented(
    message = "Smolder needs Burn without its `fusion` feature",
    note = "depend on `burn` with `default-features = false`"
)]
trait Unfused {
    const CHECKED: () = ();
}
impl Unfused for CubeBackend {}
const _: () = <Cube as Unfused>::CHECKED;

/// The memory behind a Burn tensor, with its shape and strides.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation for each view"
)]
pub enum Raw {
    /// On a CUDA or wgpu device.
    Gpu(CubeTensor),
    /// In host memory.
    Cpu(FlexTensor),
}

impl From<CubeTensor> for Raw {
    fn from(tensor: CubeTensor) -> Self {
        Self::Gpu(tensor)
    }
}

impl From<FlexTensor> for Raw {
    fn from(tensor: FlexTensor) -> Self {
        Self::Cpu(tensor)
    }
}

impl<const D: usize, K: Basic> From<Tensor<D, K>> for Raw {
    fn from(tensor: Tensor<D, K>) -> Self {
        Self::from_kind(tensor.into_dispatch().kind)
    }
}

impl Raw {
    pub(crate) fn from_kind(kind: DispatchTensorKind) -> Self {
        use BackendTensor::{Autodiff, Float, Int};
        match kind {
            DispatchTensorKind::Autodiff(inner) => Self::from_kind(*inner),
            DispatchTensorKind::Cube(Float(tensor) | Int(tensor)) => tensor.into(),
            DispatchTensorKind::Cube(Autodiff(tensor)) => tensor.into_primitive().into(),
            DispatchTensorKind::Flex(Float(tensor) | Int(tensor)) => tensor.into(),
            DispatchTensorKind::Flex(Autodiff(tensor)) => tensor.into_primitive().into(),
            _ => panic!("Smolder's layers take float and int tensors on CUDA, wgpu or flex"),
        }
    }

    /// A Burn tensor on the same memory, off the autodiff device.
    pub fn into_tensor<const D: usize, K: Basic>(self) -> Tensor<D, K> {
        assert_eq!(self.shape().len(), D, "the tensor has another rank");
        Tensor::from_dispatch(self.into_dispatch())
    }

    pub(crate) fn into_dispatch(self) -> DispatchTensor {
        let kind = match (self.dtype().is_float(), self) {
            (true, Self::Gpu(tensor)) => DispatchTensorKind::Cube(BackendTensor::Float(tensor)),
            (false, Self::Gpu(tensor)) => DispatchTensorKind::Cube(BackendTensor::Int(tensor)),
            (true, Self::Cpu(tensor)) => DispatchTensorKind::Flex(BackendTensor::Float(tensor)),
            (false, Self::Cpu(tensor)) => DispatchTensorKind::Flex(BackendTensor::Int(tensor)),
        };
        let autodiff = DispatchAutodiffContext::Disabled;
        DispatchTensor { kind, autodiff }
    }

    /// The size of each dimension.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Gpu(tensor) => tensor.meta.shape().to_vec(),
            Self::Cpu(tensor) => tensor.layout().shape().to_vec(),
        }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size of the elements together.
    pub fn bytes(&self) -> u64 {
        (self.count() * self.dtype().size()) as u64
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Gpu(tensor) => tensor.dtype,
            Self::Cpu(tensor) => tensor.dtype(),
        }
    }

    /// The device, without autodiff.
    pub fn device(&self) -> Device {
        match self {
            Self::Gpu(tensor) => Device::new(tensor.device()),
            Self::Cpu(_) => Device::flex(),
        }
    }

    /// The dimensions from the slowest in memory to the fastest.
    pub fn memory_order(&self) -> Vec<usize> {
        let strides: Vec<usize> = match self {
            Self::Gpu(tensor) => tensor.meta.strides().to_vec(),
            Self::Cpu(tensor) => {
                let strides = tensor.layout().strides().iter();
                strides.map(|stride| stride.unsigned_abs()).collect()
            }
        };
        let mut order: Vec<usize> = (0..strides.len()).collect();
        order.sort_by_key(|&dim| std::cmp::Reverse(strides[dim]));
        order
    }

    /// A view whose dimension `i` is this tensor's `order[i]`.
    pub fn permute(self, order: &[usize]) -> Self {
        match self {
            Self::Gpu(tensor) => burn_cubecl::ops::permute(tensor, order).into(),
            Self::Cpu(tensor) => tensor.permute(order).into(),
        }
    }

    /// Undoes [`permute`](Self::permute).
    pub fn unpermute(self, order: &[usize]) -> Self {
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&position| order[position]);
        self.permute(&inverse)
    }

    /// From `[batch, channels, ..]` to a contiguous `[batch, .., channels]`. Between Smolder's
    /// layers the memory is laid out so already, and nothing is copied.
    pub(crate) fn channels_last(self, dtype: DType) -> Self {
        let order = channels_last_order(self.shape().len());
        self.permute(&order).dense(dtype)
    }

    /// A `[batch, channels, ..]` view of `[batch, .., channels]`.
    pub(crate) fn channels_first(self) -> Self {
        let order = channels_last_order(self.shape().len());
        self.unpermute(&order)
    }

    /// The same values, contiguous and in `dtype`, copied only if they must be.
    pub fn dense(self, dtype: DType) -> Self {
        convert::dense(self, dtype)
    }

    /// Another shape on the same elements, in the same order.
    pub(crate) fn reshape(self, shape: &[usize]) -> Self {
        assert_eq!(self.count(), shape.iter().product::<usize>());
        self.leading(shape)
    }

    /// The first elements of its memory, once that is contiguous. There must be enough of them.
    pub(crate) fn leading(self, shape: &[usize]) -> Self {
        let (dtype, shape) = (self.dtype(), Shape::from(shape.to_vec()));
        match self.dense(dtype) {
            Self::Gpu(t) => {
                CubeTensor::new_contiguous(t.client, t.device, shape, t.handle, dtype).into()
            }
            Self::Cpu(tensor) => tensor.with_layout(Layout::contiguous(shape)).into(),
        }
    }

    /// A contiguous tensor on the same device, for a kernel to fill.
    pub(crate) fn empty(&self, shape: &[usize], dtype: DType) -> Self {
        let shape = Shape::from(shape.to_vec());
        match self {
            Self::Gpu(tensor) => arena::empty(&tensor.device, shape, dtype).into(),
            Self::Cpu(_) => {
                assert_eq!(dtype.size(), 4, "the CPU kernels work on 32-bit elements");
                FlexTensor::new(
                    paper::zeros(shape.num_elements()),
                    Layout::contiguous(shape),
                    dtype,
                )
                .into()
            }
        }
    }

    /// Whether no other tensor shares this memory, so that a kernel may write over it.
    pub(crate) fn is_writable(&self) -> bool {
        match self {
            Self::Gpu(tensor) => arena::is_writable(tensor),
            Self::Cpu(tensor) => tensor.is_unique(),
        }
    }

    /// Whether the rest of the step will not read this [placed](crate::backend::place) tensor
    /// through another handle. On a GPU without replay that is never known.
    pub fn is_unshared(&self) -> bool {
        match self {
            Self::Gpu(tensor) => arena::is_unshared(tensor),
            Self::Cpu(tensor) => tensor.is_unique(),
        }
    }

    /// This contiguous tensor, or a copy if another tensor shares its memory.
    pub fn into_writable(self) -> Self {
        match self {
            // Flex copies on the first write.
            Self::Gpu(_) if !self.is_writable() => convert::copy(&self, self.dtype()),
            _ => self,
        }
    }

    /// The type that kernels compute in on this device, given that they are asked for `dtype`.
    pub(crate) fn compute_dtype(&self, dtype: DType) -> DType {
        match (self, dtype) {
            (Self::Gpu(_), DType::BF16 | DType::F16) => dtype,
            _ => DType::F32,
        }
    }

    pub(crate) fn is_gpu(&self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    pub(crate) fn gpu(&self) -> &CubeTensor {
        match self {
            Self::Gpu(tensor) => tensor,
            Self::Cpu(_) => panic!("a layer was given tensors on a GPU and on the CPU"),
        }
    }

    /// The elements of a contiguous CPU tensor. In a dry run a [meta](paper::is_meta) tensor has
    /// none, so only code inside `watch::kernel` may index them.
    pub(crate) fn slice<E: Element + Pod>(&self) -> &[E] {
        match self {
            Self::Cpu(_) if paper::is_meta(self.bytes()) => &[],
            Self::Cpu(tensor) => tensor.storage(),
            Self::Gpu(_) => panic!("a layer was given tensors on the CPU and on a GPU"),
        }
    }

    /// The bits of a contiguous CPU tensor of f32 or i32, for a copy.
    pub(crate) fn words(&self) -> &[f32] {
        match self.dtype() {
            DType::I32 => bytemuck::cast_slice(self.slice::<i32>()),
            _ => self.slice(),
        }
    }

    pub(crate) fn words_mut(&mut self) -> &mut [f32] {
        match self.dtype() {
            DType::I32 => bytemuck::cast_slice_mut(self.slice_mut::<i32>()),
            _ => self.slice_mut(),
        }
    }

    /// As [`slice`](Self::slice), after a copy if the memory is shared.
    pub(crate) fn slice_mut<E: Element + Pod>(&mut self) -> &mut [E] {
        let is_meta = paper::is_meta(self.bytes());
        match self {
            Self::Cpu(tensor) if is_meta => {
                // A dry run counts the copy that a real run would make.
                if !tensor.is_unique() {
                    let copy = (*tensor.data_arc()).clone();
                    *tensor = FlexTensor::new(copy, tensor.layout().clone(), tensor.dtype());
                }
                &mut []
            }
            Self::Cpu(tensor) => tensor.storage_mut(),
            Self::Gpu(_) => panic!("a layer was given tensors on the CPU and on a GPU"),
        }
    }
}

fn channels_last_order(rank: usize) -> Vec<usize> {
    assert!(rank >= 2, "expected a [batch, channels, ..] tensor");
    [0].into_iter().chain(2..rank).chain([1]).collect()
}
