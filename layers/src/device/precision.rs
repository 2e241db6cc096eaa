//! Which float types a device computes in.

use burn::tensor::{DType, Device};
use burn_cubecl::CubeDevice;

use super::gpu_of;
use crate::cuda::libraries::{self, Card};

/// Returns whether Smolder's kernels compute in `dtype` on `device`. [`Device::supports_dtype`]
/// also accepts the types that a device only stores or emulates.
pub fn computes_in(device: &Device, dtype: DType) -> bool {
    match (gpu_of(device), dtype) {
        (_, DType::F32) => true,
        (Some(_), DType::F16) => device.supports_dtype(dtype),
        (Some(gpu @ CubeDevice::Cuda(_)), DType::BF16) => {
            let index = gpu.client().service_id().device.index_id;
            has_native_bf16(&libraries::found().cards, index.into())
        }
        _ => false,
    }
}

fn has_native_bf16(cards: &[Card], index: usize) -> bool {
    cards.get(index).is_some_and(|&card| card >= Card::AMPERE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_requires_compute_capability_8_on_the_selected_device() {
        // T4, A100, V100, H100, and an index without a device.
        let cards = [75, 80, 70, 90].map(Card);
        let actual = [0, 1, 2, 3, 4].map(|index| has_native_bf16(&cards, index));
        assert_eq!(actual, [false, true, false, true, false]);
    }
}
