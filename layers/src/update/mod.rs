//! One optimiser step for one parameter, in place and in one pass.

mod compact;
mod format;
mod gradients;

use burn::tensor::{DType, TensorData};
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::launch::{Given, cube_dim, threads};
use crate::{memory::watch, raw::Raw};
pub use format::Format;
use format::{join, split};
pub use gradients::{blend, flag_not_finite, inspect};

/// Where [`Coefficients::unscale`] is in their tensor.
const UNSCALE: usize = 10;

/// What the second moment follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// There is none, as in SGD.
    Momentum,
    /// The gradient, as in Adam.
    Square,
    /// The gradient's distance from the first moment, as in AdaBelief.
    Surprise,
}

/// The numbers of one step. They are read from the device, so that a CUDA graph sees them change.
///
/// ```text
/// g ← unscale · gradient
/// m ← beta1 · m + gain1 · g
/// s ← beta2 · s + gain2 · (g or g − m)² + floor
/// θ ← keep · θ − (along_moment · m + along_gradient · g) / (root_scale · √s + epsilon)
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Coefficients {
    /// The share of the first moment that stays.
    pub beta1: f64,
    /// The gradient's weight in it.
    pub gain1: f64,
    /// The share of the second moment that stays.
    pub beta2: f64,
    /// The square's weight in it.
    pub gain2: f64,
    /// Added to the second moment at each step, as in AdaBelief.
    pub floor: f64,
    /// The share of a weight that decay leaves.
    pub keep: f64,
    /// The step along the first moment.
    pub along_moment: f64,
    /// The step along the gradient, for Nesterov's momentum.
    pub along_gradient: f64,
    /// Corrects the second moment's bias.
    pub root_scale: f64,
    /// Keeps the divisor from zero.
    pub epsilon: f64,
    /// Undoes loss scaling, and clips.
    pub unscale: f64,
}

impl Coefficients {
    /// The tensor that [`Slot::update`] reads.
    pub fn to_data(self) -> TensorData {
        let values = [
            self.beta1,
            self.gain1,
            self.beta2,
            self.gain2,
            self.floor,
            self.keep,
            self.along_moment,
            self.along_gradient,
            self.root_scale,
            self.epsilon,
            self.unscale,
        ];
        TensorData::from(values.map(|value| value as f32))
    }
}

/// The new weight and moments. `k` holds the [`Coefficients`] in their order.
#[cube]
#[inline(always)]
fn advance(
    state: (f32, f32, f32),
    gradient: f32,
    k: &[f32],
    decays: bool,
    #[comptime] rule: Rule,
) -> (f32, f32, f32) {
    let (weight, first, second) = state;
    let gradient = gradient * k[UNSCALE];
    let m = k[0] * first + k[1] * gradient;
    let observed = if comptime![rule == Rule::Surprise] {
        gradient - m
    } else {
        gradient
    };
    let s = k[2] * second + k[3] * observed * observed + k[4];
    let mut step = k[6] * m + k[7] * gradient;
    if comptime![rule != Rule::Momentum] {
        step /= k[8] * f32::sqrt(s) + k[9];
    }
    (weight * select(decays, k[5], 1.0f32) - step, m, s)
}

/// A parameter with its optimiser state, made by [`Format::slot`]. All its tensors are contiguous.
#[derive(Clone, Debug)]
pub struct Slot {
    format: Format,
    weight: Raw,
    /// What a 16-bit weight lacks of its master.
    rest: Option<Raw>,
    first: Raw,
    second: Option<Raw>,
    /// Of compact moments.
    scales: Option<Raw>,
}

/// The tensors that steer an update.
#[derive(Debug)]
pub struct Controls<'a> {
    /// From [`Coefficients::to_data`].
    pub coefficients: &'a Raw,
    /// An i32 that calls the update off unless it is zero.
    pub hold: Option<&'a Raw>,
    /// For a compact slot, the step's [random words](crate::backend::Stream::words).
    pub key: Option<&'a Raw>,
    /// An i32 that is set when a result is not finite, and from then on calls every update off.
    pub fault: Option<&'a mut Raw>,
}

#[cube]
fn is_held(hold: &ComptimeOption<&[i32]>) -> bool {
    let mut held = false;
    #[comptime]
    if let ComptimeOption::Some(hold) = hold {
        held = hold[0] != 0;
    }
    held
}

#[cube]
fn has_failed(fault: &mut ComptimeOption<&mut [i32]>) -> bool {
    let mut failed = false;
    #[comptime]
    if let ComptimeOption::Some(fault) = fault {
        failed = fault[0] != 0;
    }
    failed
}

/// Sets `flag` if `value` is not finite: by its bits, since a shader compiler may take every float
/// for finite.
#[cube]
#[allow(
    clippy::collapsible_if,
    reason = "the inner test is made at compile time"
)]
fn flag_unless_finite(value: f32, flag: &mut ComptimeOption<&mut [i32]>) {
    if u32::reinterpret(value) & 0x7f80_0000 == 0x7f80_0000 {
        #[comptime]
        if let ComptimeOption::Some(flag) = flag {
            flag[0] = 1;
        }
    }
}

impl Slot {
    /// Takes one step along the contiguous `gradient`. On a GPU it writes over the slot's tensors,
    /// whoever else holds them.
    pub fn update(&mut self, gradient: &Raw, controls: Controls, decays: bool) {
        let (
            count,
            Format {
                dtype,
                rule,
                compact,
            },
        ) = (self.weight.count(), self.format);
        assert_eq!(gradient.count(), count);
        if !gradient.is_gpu() {
            return self.update_on_cpu(gradient.slice(), controls, decays);
        }
        if compact {
            return self.update_compact(gradient, controls, decays);
        }
        let width = self.first.width(count);
        // SAFETY: the tensors have `count` elements each, as `Format::slot` and the above assert.
        unsafe {
            update_kernel::launch_unchecked(
                gradient.client(),
                threads(count / width),
                cube_dim(),
                width,
                gradient.read_arg(),
                controls.coefficients.arg(),
                self.weight.arg(),
                self.first.arg(),
                self.second.as_ref().map(Raw::arg).into(),
                self.rest.as_ref().map(Raw::arg).into(),
                controls.hold.map(Raw::arg).into(),
                controls.fault.as_deref().map(Raw::arg).into(),
                count / width,
                u32::from(decays),
                self.given(&controls),
                dtype == DType::BF16,
                rule,
                [
                    self.weight.elem(),
                    self.rest.as_ref().unwrap_or(&self.weight).elem(),
                    gradient.elem(),
                ],
            );
        }
    }

    fn given(&self, controls: &Controls) -> Given {
        Given::of([
            self.second.is_some(),
            self.rest.is_some(),
            controls.hold.is_some(),
            controls.fault.is_some(),
        ])
    }

    fn update_on_cpu(&mut self, gradient: &[f32], controls: Controls, decays: bool) {
        let is_set = |flag: &Raw| flag.slice::<i32>()[0] != 0;
        if controls.hold.is_some_and(is_set) || controls.fault.as_deref().is_some_and(is_set) {
            return;
        }
        let k = controls.coefficients.slice().try_into();
        let k = k.expect("eleven coefficients");
        match self.format.compact {
            true => {
                let key = controls.key.expect("a compact slot is given a key");
                let key = [0, 1].map(|word| key.slice::<i32>()[word] as u32);
                self.update_compact_on_cpu(gradient, &k, key, decays);
            }
            false => self.update_exact_on_cpu(gradient, k, self.format.rule, decays),
        }
        if let Some(fault) = controls.fault {
            // A gradient that is not finite spoils the weight, but one too large to square does not.
            let second = self.second.iter().filter(|_| !self.format.compact);
            second
                .chain([&self.weight])
                .for_each(|tensor| flag_not_finite(tensor, fault));
        }
    }

    fn update_exact_on_cpu(&mut self, gradient: &[f32], k: [f32; 11], rule: Rule, decays: bool) {
        const PART: usize = 0x2000;
        let weights = self.weight.slice_mut::<f32>().par_chunks_mut(PART);
        let parts = weights.zip(self.first.slice_mut::<f32>().par_chunks_mut(PART));
        let parts = parts.zip(gradient.par_chunks(PART));
        let Some(second) = &mut self.second else {
            return watch::kernel(|| {
                parts.for_each(|((weights, firsts), gradients)| {
                    for ((w, m), &g) in weights.iter_mut().zip(firsts).zip(gradients) {
                        (*w, *m, _) = advance((*w, *m, 0.0), g, &k, decays, Rule::Momentum);
                    }
                })
            });
        };
        let parts = parts.zip(second.slice_mut::<f32>().par_chunks_mut(PART));
        watch::kernel(|| {
            parts.for_each(|(((weights, firsts), gradients), seconds)| {
                for (((w, m), s), &g) in weights.iter_mut().zip(firsts).zip(seconds).zip(gradients)
                {
                    (*w, *m, *s) = match rule {
                        Rule::Surprise => advance((*w, *m, *s), g, &k, decays, Rule::Surprise),
                        _ => advance((*w, *m, *s), g, &k, decays, Rule::Square),
                    };
                }
            })
        });
    }
}

#[cube(launch_unchecked)]
fn update_kernel<F: Float, L: Numeric, G: Float, N: Size>(
    gradient: &[Vector<G, N>],
    coefficients: &[f32],
    weight: &mut [Vector<F, N>],
    first: &mut [Vector<f32, N>],
    second: ComptimeOption<&mut [Vector<f32, N>]>,
    rest: ComptimeOption<&mut [Vector<L, N>]>,
    hold: ComptimeOption<&[i32]>,
    fault: ComptimeOption<&mut [i32]>,
    count: usize,
    decays: u32,
    #[comptime] _given: Given,
    #[comptime] halves: bool,
    #[comptime] rule: Rule,
    #[define(F, L, G)] _types: [ElemType; 3],
) {
    let at = ABSOLUTE_POS;
    let mut fault = fault;
    if at >= count || is_held(&hold) || has_failed(&mut fault) {
        terminate!();
    }
    let mut second = second;
    let mut rest = rest;
    let g = Vector::<f32, N>::cast_from(gradient[at]);
    let mut w = Vector::<f32, N>::cast_from(weight[at]);
    let mut m = first[at];
    let mut s = Vector::<f32, N>::new(0.0);
    #[comptime]
    if let ComptimeOption::Some(second) = &mut second {
        s = second[at];
    }
    #[comptime]
    if let ComptimeOption::Some(rest) = &mut rest {
        if halves {
            let lower = Vector::<u32, N>::cast_from(rest[at]);
            #[unroll]
            for lane in 0..N::value() {
                let upper = u32::reinterpret(w.extract(lane)) >> 16;
                w.insert(lane, f32::reinterpret(join(upper, lower.extract(lane))));
            }
        } else {
            w = Vector::cast_from(rest[at]);
        }
    }
    #[unroll]
    for lane in 0..N::value() {
        let state = (w.extract(lane), m.extract(lane), s.extract(lane));
        let (weight, first, second) =
            advance(state, g.extract(lane), coefficients, decays != 0, rule);
        flag_unless_finite(weight + first + second, &mut fault);
        w.insert(lane, weight);
        m.insert(lane, first);
        s.insert(lane, second);
    }
    #[comptime]
    if let ComptimeOption::Some(rest) = &mut rest {
        if halves {
            let mut lower = Vector::<u32, N>::new(0);
            #[unroll]
            for lane in 0..N::value() {
                let (upper, remainder) = split(u32::reinterpret(w.extract(lane)));
                w.insert(lane, f32::reinterpret(upper << 16));
                lower.insert(lane, remainder);
            }
            rest[at] = Vector::cast_from(lower);
        } else {
            rest[at] = Vector::cast_from(w);
        }
    }
    #[comptime]
    if let ComptimeOption::Some(second) = &mut second {
        second[at] = s;
    }
    weight[at] = Vector::cast_from(w);
    first[at] = m;
}
