//! BatchNorm's arithmetic for one channel, between the passes over the tensor.

use burn::tensor::DType;
use cubecl::prelude::*;

use crate::columns::partial::{Partial, Parts, Total, add_up};
use crate::columns::{Columns, INVERSE_DEVIATION, MEAN, SCALE, SHIFT, TERMS};
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::raw::Raw;

#[derive(CubeType, CubeLaunch)]
struct Setup {
    channels: usize,
    rows: f32,
    epsilon: f32,
    momentum: f32,
}

impl Setup {
    fn launch(&self) -> SetupLaunch {
        SetupLaunch::new(self.channels, self.rows, self.epsilon, self.momentum)
    }
}

#[cube]
fn fill(
    table: &mut [f32],
    channel: usize,
    statistics: (f32, f32),
    affine: (f32, f32),
    setup: &Setup,
) {
    let (mean, variance) = statistics;
    let (weight, bias) = affine;
    let inverse_deviation = 1.0 / f32::sqrt(variance + setup.epsilon);
    let scale = weight * inverse_deviation;
    table[SCALE * setup.channels + channel] = scale;
    table[SHIFT * setup.channels + channel] = bias - mean * scale;
    table[MEAN * setup.channels + channel] = mean;
    table[INVERSE_DEVIATION * setup.channels + channel] = inverse_deviation;
}

/// The batch's mean and variance, which the running ones move towards.
#[cube]
fn observe(
    total: &Total,
    pivot: f32,
    running_mean: &mut [f32],
    running_var: &mut [f32],
    setup: &Setup,
) -> (f32, f32) {
    let offset = total.first / setup.rows;
    let spread = total.second / setup.rows - offset * offset;
    let variance = select(spread < 0.0, 0.0f32, spread);
    let mean = pivot + offset;
    if setup.momentum > 0.0 {
        let (channel, keep) = (total.channel, 1.0 - setup.momentum);
        let unbiased = variance * setup.rows / f32::max(setup.rows - 1.0, 1.0);
        running_mean[channel] = running_mean[channel] * keep + mean * setup.momentum;
        running_var[channel] = running_var[channel] * keep + unbiased * setup.momentum;
    }
    (mean, variance)
}

/// The coefficients from `x`. On a GPU, `running` is written over whoever holds it.
pub(super) fn from_batch(
    x: &Raw,
    [weight, bias]: &[Raw; 2],
    [mean, var]: &mut [Raw; 2],
    epsilon: f32,
    momentum: f32,
) -> Raw {
    let columns = Columns::whole(x);
    let setup = Setup {
        channels: columns.channels,
        rows: columns.rows as f32,
        epsilon,
        momentum,
    };
    let (partial, pivots) = (columns.moments(x, true), columns.pivot() * columns.channels);
    let mut table = x.empty(&[TERMS, columns.channels], DType::F32);
    if !x.is_gpu() {
        for total in partial.totals() {
            let c = total.channel;
            let statistics = observe(
                &total,
                x.slice()[pivots + c],
                mean.slice_mut(),
                var.slice_mut(),
                &setup,
            );
            let affine = (weight.slice()[c], bias.slice()[c]);
            fill(table.slice_mut(), c, statistics, affine, &setup);
        }
        return table;
    }
    // SAFETY: every buffer has at least an element for each channel, and the table `TERMS`.
    unsafe {
        from_batch_kernel::launch_unchecked(
            x.client(),
            partial.cubes(),
            cube_dim(),
            partial.sums.arg(),
            x.arg(),
            weight.arg(),
            bias.arg(),
            mean.arg(),
            var.arg(),
            table.arg(),
            partial.launch(),
            setup.launch(),
            pivots,
            x.elem(),
        );
    }
    table
}

#[cube(launch_unchecked)]
fn from_batch_kernel<F: Float>(
    sums: &[f32],
    x: &[F],
    weight: &[f32],
    bias: &[f32],
    running_mean: &mut [f32],
    running_var: &mut [f32],
    table: &mut [f32],
    parts: &Parts,
    setup: &Setup,
    pivots: usize,
    #[define(F)] _type: ElemType,
) {
    let total = add_up(sums, parts);
    if total.complete {
        let c = total.channel;
        let statistics = observe(
            &total,
            f32::cast_from(x[pivots + c]),
            running_mean,
            running_var,
            setup,
        );
        fill(table, c, statistics, (weight[c], bias[c]), setup);
    }
}

pub(super) fn from_running([weight, bias]: &[Raw; 2], [mean, var]: &[Raw; 2], epsilon: f32) -> Raw {
    let setup = Setup {
        channels: weight.count(),
        rows: 0.0,
        epsilon,
        momentum: 0.0,
    };
    let mut table = weight.empty(&[TERMS, setup.channels], DType::F32);
    if !table.is_gpu() {
        watch::kernel(|| {
            for c in 0..setup.channels {
                let [mean, var, weight, bias] = [mean, var, weight, bias].map(|t| t.slice()[c]);
                fill(table.slice_mut(), c, (mean, var), (weight, bias), &setup);
            }
        });
        return table;
    }
    // SAFETY: every buffer has an element for each channel, and the table `TERMS`.
    unsafe {
        from_running_kernel::launch_unchecked(
            table.client(),
            threads(setup.channels),
            cube_dim(),
            weight.arg(),
            bias.arg(),
            mean.arg(),
            var.arg(),
            table.arg(),
            setup.launch(),
        );
    }
    table
}

#[cube(launch_unchecked)]
fn from_running_kernel(
    weight: &[f32],
    bias: &[f32],
    mean: &[f32],
    var: &[f32],
    table: &mut [f32],
    setup: &Setup,
) {
    let c = ABSOLUTE_POS;
    if c < setup.channels {
        fill(table, c, (mean[c], var[c]), (weight[c], bias[c]), setup);
    }
}

/// `share` is one row's part in the statistics: zero if they did not come from the batch.
#[cube]
fn differentiate(
    total: &Total,
    table: &[f32],
    correction: &mut [f32],
    d_weight: &mut [f32],
    d_bias: &mut [f32],
    channels: usize,
    share: f32,
) {
    let c = total.channel;
    let inverse_deviation = table[INVERSE_DEVIATION * channels + c];
    let pull = -table[SCALE * channels + c] * share;
    let slope = pull * total.second * inverse_deviation * inverse_deviation;
    correction[c] = slope;
    correction[channels + c] = pull * total.first - slope * table[MEAN * channels + c];
    d_weight[c] = total.second * inverse_deviation;
    d_bias[c] = total.first;
}

/// What the statistics add to the input's gradient, then the weight's and the bias's gradients.
pub(super) fn backward(sums: Partial, table: &Raw, columns: Columns, from_batch: bool) -> [Raw; 3] {
    let channels = columns.channels;
    let share = f32::from(from_batch) / columns.rows as f32;
    let mut results = [2 * channels, channels, channels].map(|n| table.empty(&[n], DType::F32));
    if !table.is_gpu() {
        let [correction, d_weight, d_bias] = results.each_mut().map(Raw::slice_mut);
        for total in sums.totals() {
            differentiate(
                &total,
                table.slice(),
                correction,
                d_weight,
                d_bias,
                channels,
                share,
            );
        }
        return results;
    }
    let [correction, d_weight, d_bias] = results.each_ref().map(Raw::arg);
    // SAFETY: the results were just sized for these channels.
    unsafe {
        backward_kernel::launch_unchecked(
            table.client(),
            sums.cubes(),
            cube_dim(),
            sums.sums.arg(),
            table.arg(),
            correction,
            d_weight,
            d_bias,
            sums.launch(),
            share,
        );
    }
    results
}

#[cube(launch_unchecked)]
fn backward_kernel(
    sums: &[f32],
    table: &[f32],
    correction: &mut [f32],
    d_weight: &mut [f32],
    d_bias: &mut [f32],
    parts: &Parts,
    share: f32,
) {
    let total = add_up(sums, parts);
    if total.complete {
        differentiate(
            &total,
            table,
            correction,
            d_weight,
            d_bias,
            parts.channels,
            share,
        );
    }
}
