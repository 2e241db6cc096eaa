//! GroupNorm's arithmetic for one channel of one sample, between the passes over the tensor.

use burn::tensor::DType;
use cubecl::prelude::*;

use crate::columns::{INVERSE_DEVIATION, MEAN, SCALE, SHIFT, TERMS};
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::raw::Raw;

#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub(super) struct Groups {
    pub samples: usize,
    pub channels: usize,
    /// Channels in a group.
    pub size: usize,
    pub rows: f32,
    pub epsilon: f32,
}

impl Groups {
    fn launch(self) -> GroupsLaunch {
        GroupsLaunch::new(
            self.samples,
            self.channels,
            self.size,
            self.rows,
            self.epsilon,
        )
    }

    pub fn table(self, inputs: [&Raw; 5]) -> Raw {
        let count = self.samples * self.channels;
        let mut table = inputs[0].empty(&[count * TERMS], DType::F32);
        if !table.is_gpu() {
            let [sums, squares, pivots, weight, bias] = inputs.map(Raw::slice);
            let terms = table.slice_mut();
            watch::kernel(|| {
                for at in 0..count {
                    describe(at, sums, squares, pivots, weight, bias, terms, &self);
                }
            });
            return table;
        }
        let [sums, squares, pivots, weight, bias] = inputs.map(Raw::arg);
        // SAFETY: the sums and pivots have `count` elements, and the others one for each channel.
        unsafe {
            let (client, grid) = (table.client(), threads(count));
            table_kernel::launch_unchecked(
                client,
                grid,
                cube_dim(),
                sums,
                squares,
                pivots,
                weight,
                bias,
                table.arg(),
                self.launch(),
            );
        }
        table
    }

    pub fn backward(self, [sums, products]: [Raw; 2], weight: &Raw, table: &Raw) -> [Raw; 3] {
        let (count, inputs) = (
            self.samples * self.channels,
            [&sums, &products, weight, table],
        );
        let mut results =
            [2 * count, self.channels, self.channels].map(|n| table.empty(&[n], DType::F32));
        if !table.is_gpu() {
            let [sums, products, weight, table] = inputs.map(Raw::slice);
            let [correction, d_weight, d_bias] = results.each_mut().map(Raw::slice_mut);
            watch::kernel(|| {
                for at in 0..count {
                    differentiate(
                        at, sums, products, weight, table, correction, d_weight, d_bias, &self,
                    );
                }
            });
            return results;
        }
        let (client, grid) = (table.client(), threads(count));
        let [sums, products, weight, table] = inputs.map(Raw::arg);
        let [correction, d_weight, d_bias] = results.each_ref().map(Raw::arg);
        // SAFETY: as in `table`, and the results were just sized.
        unsafe {
            backward_kernel::launch_unchecked(
                client,
                grid,
                cube_dim(),
                sums,
                products,
                weight,
                table,
                correction,
                d_weight,
                d_bias,
                self.launch(),
            );
        }
        results
    }
}

/// The table's entries for channel `at` of the batch. Each channel's sums are about its own pivot.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's buffers")]
fn describe(
    at: usize,
    sums: &[f32],
    squares: &[f32],
    pivots: &[f32],
    weight: &[f32],
    bias: &[f32],
    table: &mut [f32],
    groups: &Groups,
) {
    let first = at / groups.size * groups.size;
    let mut mean = 0.0f32;
    for member in first..first + groups.size {
        mean += (pivots[member] + sums[member] / groups.rows) / groups.size as f32;
    }
    let mut variance = 0.0f32;
    for member in first..first + groups.size {
        let offset = sums[member] / groups.rows;
        let apart = pivots[member] - mean + offset;
        variance +=
            (squares[member] / groups.rows - offset * offset + apart * apart) / groups.size as f32;
    }
    let inverse_deviation =
        1.0 / f32::sqrt(select(variance < 0.0, 0.0f32, variance) + groups.epsilon);
    let channel = at % groups.channels;
    let (entry, scale) = (
        (at - channel) * TERMS + channel,
        weight[channel] * inverse_deviation,
    );
    table[entry + SCALE * groups.channels] = scale;
    table[entry + SHIFT * groups.channels] = bias[channel] - mean * scale;
    table[entry + MEAN * groups.channels] = mean;
    table[entry + INVERSE_DEVIATION * groups.channels] = inverse_deviation;
}

#[cube(launch_unchecked)]
fn table_kernel(
    sums: &[f32],
    squares: &[f32],
    pivots: &[f32],
    weight: &[f32],
    bias: &[f32],
    table: &mut [f32],
    groups: &Groups,
) {
    if ABSOLUTE_POS < groups.samples * groups.channels {
        describe(
            ABSOLUTE_POS,
            sums,
            squares,
            pivots,
            weight,
            bias,
            table,
            groups,
        );
    }
}

/// The correction for channel `at` of the batch, and in the first sample the parameters' gradients.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's buffers")]
fn differentiate(
    at: usize,
    sums: &[f32],
    products: &[f32],
    weight: &[f32],
    table: &[f32],
    correction: &mut [f32],
    d_weight: &mut [f32],
    d_bias: &mut [f32],
    groups: &Groups,
) {
    let (first, channels) = (at / groups.size * groups.size, groups.channels);
    let mut sum = 0.0f32;
    let mut product = 0.0f32;
    for member in first..first + groups.size {
        sum += weight[member % channels] * sums[member];
        product += weight[member % channels] * products[member];
    }
    let channel = at % channels;
    let entry = (at - channel) * TERMS + channel;
    let inverse_deviation = table[entry + INVERSE_DEVIATION * channels];
    let pull = -inverse_deviation / (groups.rows * groups.size as f32);
    let slope = pull * product * inverse_deviation * inverse_deviation;
    correction[2 * at - channel] = slope;
    correction[2 * at - channel + channels] = pull * sum - slope * table[entry + MEAN * channels];
    if at < channels {
        let mut weight_sum = 0.0f32;
        let mut bias_sum = 0.0f32;
        for sample in 0..groups.samples {
            weight_sum += products[sample * channels + at]
                * table[(sample * TERMS + INVERSE_DEVIATION) * channels + at];
            bias_sum += sums[sample * channels + at];
        }
        d_weight[at] = weight_sum;
        d_bias[at] = bias_sum;
    }
}

#[cube(launch_unchecked)]
fn backward_kernel(
    sums: &[f32],
    products: &[f32],
    weight: &[f32],
    table: &[f32],
    correction: &mut [f32],
    d_weight: &mut [f32],
    d_bias: &mut [f32],
    groups: &Groups,
) {
    if ABSOLUTE_POS < groups.samples * groups.channels {
        differentiate(
            ABSOLUTE_POS,
            sums,
            products,
            weight,
            table,
            correction,
            d_weight,
            d_bias,
            groups,
        );
    }
}
