//! Detects f16 gradients that saturated instead of overflowing to infinity.
//!
//! Direct3D and drivers that round toward zero convert an out-of-range value to ±65504. A later
//! sum or product moves it off that value, so each gradient is tested as soon as it is produced.

use std::cell::RefCell;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use cubecl::prelude::*;

use crate::launch::{cube_dim, threads};
use crate::raw::Raw;

/// The largest finite f16 value.
const F16_MAX: f32 = 65_504.0;

thread_local!(static ACTIVE_FLAG: RefCell<Option<Raw>> = const { RefCell::new(None) });

/// An f32 scalar that is zero until a backward pass produces a saturated f16 gradient, and then
/// infinite. It can therefore be summed over micro-batches and ranks like a gradient.
#[derive(Clone, Debug)]
pub struct SaturationFlag(Raw);

impl SaturationFlag {
    /// Allocates a cleared flag on the device of `tensor`. Returns `None` for CUDA, whose
    /// conversions overflow to infinity, and for the CPU, which does not compute in f16.
    pub fn for_device_of(tensor: &Raw) -> Option<Self> {
        let may_saturate = tensor.is_gpu() && !matches!(tensor.gpu().device, CubeDevice::Cuda(_));
        may_saturate.then(|| Self(tensor.filled(&[1], DType::F32, 0.0)))
    }

    /// Returns the scalar.
    pub fn into_raw(self) -> Raw {
        self.0
    }
}

/// Runs `backward` with `flag` as the target of [`check_gradient`].
pub(super) fn with_flag<R>(flag: Option<SaturationFlag>, backward: impl FnOnce() -> R) -> R {
    crate::holding(&ACTIVE_FLAG, flag.map(SaturationFlag::into_raw), backward).0
}

/// Sets the active flag, if there is one, when `gradient` is f16 and has a saturated element.
pub(super) fn check_gradient(gradient: &Raw) {
    if gradient.dtype() != DType::F16 {
        return;
    }
    let Some(flag) = ACTIVE_FLAG.with_borrow(Clone::clone) else {
        return;
    };
    let order = gradient.memory_order();
    let gradient = gradient.clone().permute(&order).dense(DType::F16);
    let vector_width = gradient.width(gradient.count());
    let vector_count = gradient.count() / vector_width;
    // SAFETY: the gradient is contiguous with `vector_count` vectors, and the flag has one element.
    unsafe {
        saturation_kernel::launch_unchecked(
            gradient.client(),
            threads(vector_count),
            cube_dim(),
            vector_width,
            gradient.read_arg(),
            flag.arg(),
            vector_count,
            f32::INFINITY,
            gradient.elem(),
        );
    }
}

/// `infinity` is an argument because WGSL has no such constant.
#[cube(launch_unchecked)]
fn saturation_kernel<F: Float, N: Size>(
    gradient: &[Vector<F, N>],
    flag: &mut [f32],
    vector_count: usize,
    infinity: f32,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < vector_count {
        let values = Vector::<f32, N>::cast_from(gradient[ABSOLUTE_POS]);
        #[unroll]
        for lane in 0..N::value() {
            if f32::abs(values.extract(lane)) >= F16_MAX {
                flag[0] = infinity;
            }
        }
    }
}
