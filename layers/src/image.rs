//! Turns the bytes of pictures into a model's input on the device, so that only bytes are uploaded.

use burn::tensor::{DType, Int, Tensor, TensorData};
use cubecl::prelude::*;
use serde::{Deserialize, Serialize};

use crate::autodiff::on_terms_of;
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::raw::Raw;

/// Maps a byte of channel `c` to `(byte / 255 − mean[c]) / deviation[c]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normalization {
    /// One for each channel.
    pub mean: Vec<f32>,
    /// One for each channel.
    pub deviation: Vec<f32>,
}

impl Normalization {
    /// Packs pixels four bytes to a word, since wgpu has no type for one.
    pub fn pack(mut pixels: Vec<u8>) -> TensorData {
        let words = pixels.len().div_ceil(4);
        pixels.resize(4 * words, 0);
        match bytemuck::try_cast_slice::<u8, i32>(&pixels) {
            Ok(_) => TensorData::from_bytes_vec(pixels, [words], DType::I32),
            Err(_) => TensorData::new(bytemuck::pod_collect_to_vec::<u8, i32>(&pixels), [words]),
        }
    }

    /// From [packed](Self::pack) `[batch, height, width, channels]` bytes to a tensor of shape
    /// `[batch, channels, height, width]`, in `dtype` where the device computes in it.
    pub fn apply(
        &self,
        packed: Tensor<1, Int>,
        [batch, height, width]: [usize; 3],
        dtype: DType,
    ) -> Tensor<4> {
        let channels = self.mean.len();
        assert_eq!(self.deviation.len(), channels);
        let (device, words) = (packed.device(), Raw::from(packed).dense(DType::I32));
        let mut images = words.empty(
            &[batch, height, width, channels],
            words.compute_dtype(dtype),
        );
        assert_eq!(
            words.count(),
            images.count().div_ceil(4),
            "the pixels are of another shape"
        );
        let scales: Vec<f32> = self.deviation.iter().map(|d| 1.0 / (255.0 * d)).collect();
        let shifts = self
            .mean
            .iter()
            .zip(&self.deviation)
            .map(|(mean, d)| -mean / d);
        if images.is_gpu() {
            // SAFETY: the assertion above gives each element its byte.
            unsafe {
                normalise_kernel::launch_unchecked(
                    words.client(),
                    threads(images.count()),
                    cube_dim(),
                    words.arg(),
                    images.arg(),
                    scales.into_iter().collect(),
                    shifts.collect(),
                    images.count(),
                    images.elem(),
                );
            }
        } else {
            let bytes = bytemuck::cast_slice::<i32, u8>(words.slice());
            let terms = scales.into_iter().zip(shifts).collect::<Vec<_>>();
            let values = bytes.iter().zip(terms.iter().cycle());
            watch::kernel(|| {
                for (out, (&byte, (scale, shift))) in
                    images.slice_mut::<f32>().iter_mut().zip(values)
                {
                    *out = f32::from(byte) * scale + shift;
                }
            });
        }
        on_terms_of(&device, images.channels_first().into_tensor())
    }
}

#[cube(launch_unchecked)]
fn normalise_kernel<F: Float>(
    words: &[i32],
    images: &mut [F],
    scales: Sequence<f32>,
    shifts: Sequence<f32>,
    count: usize,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let byte = (words[ABSOLUTE_POS / 4] >> (ABSOLUTE_POS % 4 * 8) as i32) & 0xff;
        let mut value = 0.0f32;
        #[unroll]
        for channel in 0..scales.len() {
            if ABSOLUTE_POS % scales.len() == channel {
                value = byte as f32 * scales[channel] + shifts[channel];
            }
        }
        images[ABSOLUTE_POS] = F::cast_from(value);
    }
}
