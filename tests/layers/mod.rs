//! Each layer, forward and backward, against its plain definition in stock Burn on the CPU.

mod activation;
mod affine;
mod attention;
mod batch_norm;
mod conv;
mod dropout;
mod embedding;
mod grids;
mod group_norm;
mod initial;
mod keys;
mod layer_norm;
mod linear;
mod loss;
mod loss_precision;
mod pool;
mod shape;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use half::bf16;
use rand::{SeedableRng, rngs::ChaCha8Rng};
use smolder_layers::backend::{Raw, Var, differentiate, place};

use crate::support::formula::{integers, noise};
use crate::support::{Target, assert_close, values};

/// The source of a property test's cases.
fn cases() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(7)
}

/// The inputs of a function under test, in order.
struct Arguments(std::vec::IntoIter<Var>);

impl Arguments {
    fn tensor<const D: usize>(&mut self) -> Tensor<D> {
        self.0.next().unwrap().into_tensor()
    }

    fn param<const D: usize>(&mut self) -> Param<Tensor<D>> {
        Param::initialized(ParamId::new(), self.tensor())
    }
}

/// Noise that bf16 holds exactly, so that both sides start from the same numbers.
fn exact_noise(name: &str, shape: &[usize]) -> TensorData {
    noise(name, shape).convert::<bf16>().convert::<f32>()
}

fn tolerance(target: &Target) -> f64 {
    match target.dtype() {
        DType::F32 => 2e-5,
        DType::F16 => 4e-3,
        _ => 1.5e-2,
    }
}

/// Only convolutions may round their operands to TF32, which has the 10 mantissa bits of f16.
fn convolution_tolerance(target: &Target) -> f64 {
    if target.tf32 { 2e-3 } else { tolerance(target) }
}

/// Gives noise more mantissa bits than TF32 holds, if `target` computes in f32.
fn fill_mantissa(target: &Target) -> impl Fn(usize, f32) -> f32 + use<> {
    let factor = if target.dtype() == DType::F32 {
        1.001
    } else {
        1.0
    };
    move |_, value| value * factor
}

/// The bound on one element's error, as a multiple of the tolerance for the norm.
const ELEMENT_TOLERANCE_FACTOR: f64 = 4.0;

/// Bounds the norm of the error as [`assert_close`] does, and each element's error relative to
/// its expected magnitude plus the root mean square of `expected`.
#[track_caller]
fn assert_matches_reference(actual: &[f32], expected: &[f32], tolerance: f64, context: &str) {
    assert_close(actual, expected, tolerance, context);
    let squares = expected.iter().map(|&value| f64::from(value).powi(2));
    let root_mean_square = (squares.sum::<f64>() / expected.len() as f64).sqrt();
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let magnitude = f64::from(expected.abs()) + root_mean_square;
        let bound = ELEMENT_TOLERANCE_FACTOR * tolerance * magnitude;
        assert!(
            f64::from(actual - expected).abs() <= bound,
            "{context}: element {index} is {actual}, expected {expected} ± {bound:.3e}"
        );
    }
}

#[test]
#[should_panic = "element 7 is 0.5, expected 1"]
fn one_wrong_element_fails_although_the_norm_is_within_tolerance() {
    let expected = vec![1.0; 10_000];
    let mut actual = expected.clone();
    actual[7] = 0.5;
    assert_matches_reference(&actual, &expected, 1.5e-2, "ones");
}

/// Indices below `limit`, the same on every device.
fn indices<const D: usize>(limit: usize, shape: [usize; D], device: &Device) -> Tensor<D, Int> {
    let indices = integers("indices", limit, shape.iter().product());
    Tensor::from_data(TensorData::new(indices, shape).convert::<i32>(), device)
}

/// Compares the results of `fused` and `plain` on noise of the given shapes, and the gradient of
/// each input.
fn compare<const D: usize>(
    target: &Target,
    case: &str,
    shapes: &[&[usize]],
    fused: impl Fn(&mut Arguments) -> Tensor<D>,
    plain: impl Fn(&mut Arguments) -> Tensor<D>,
) {
    compare_on(target, case, shapes, |_, value| value, fused, plain);
}

/// [`compare`], on what `adjust` makes of an input's index and its noise. The target's type
/// must hold that exactly.
fn compare_on<const D: usize>(
    target: &Target,
    case: &str,
    shapes: &[&[usize]],
    adjust: impl Fn(usize, f32) -> f32,
    fused: impl Fn(&mut Arguments) -> Tensor<D>,
    plain: impl Fn(&mut Arguments) -> Tensor<D>,
) {
    compare_within(
        tolerance(target),
        target,
        case,
        shapes,
        adjust,
        fused,
        plain,
    );
}

/// [`compare`] for a function with a convolution, on inputs that TF32 has to round.
fn compare_convolution<const D: usize>(
    target: &Target,
    case: &str,
    shapes: &[&[usize]],
    fused: impl Fn(&mut Arguments) -> Tensor<D>,
    plain: impl Fn(&mut Arguments) -> Tensor<D>,
) {
    let (tolerance, adjust) = (convolution_tolerance(target), fill_mantissa(target));
    compare_within(tolerance, target, case, shapes, adjust, fused, plain);
}

/// [`compare_on`] with an explicit `tolerance`.
fn compare_within<const D: usize>(
    tolerance: f64,
    target: &Target,
    case: &str,
    shapes: &[&[usize]],
    adjust: impl Fn(usize, f32) -> f32,
    fused: impl Fn(&mut Arguments) -> Tensor<D>,
    plain: impl Fn(&mut Arguments) -> Tensor<D>,
) {
    let what = format!("{case} {shapes:?} on {}", target.name);
    let leaves = |device: &Device, dtype| {
        let inputs = shapes.iter().enumerate().map(|(index, shape)| {
            let dtype = if shape.len() > 1 { dtype } else { DType::F32 };
            let noise = exact_noise(&format!("input {index}"), shape);
            let input = noise.iter::<f32>().map(|value| adjust(index, value));
            TensorData::new(input.collect(), shape.to_vec()).convert_dtype(dtype)
        });
        let inputs = place(device, inputs.collect()).unwrap().into_iter();
        inputs
            .map(|input| Var::leaf(input, device, true))
            .collect::<Vec<_>>()
    };

    let cpu = Device::flex();
    let plain_leaves = leaves(&cpu, DType::F32);
    let want = plain(&mut Arguments(plain_leaves.clone().into_iter()));
    let seed = exact_noise("gradient", &want.dims());
    let weighted = want.clone() * Tensor::from_data(seed.clone(), &cpu.autodiff());
    let gradients = weighted.sum().backward();

    let fused_leaves = leaves(&target.device, target.dtype());
    let got = fused(&mut Arguments(fused_leaves.clone().into_iter()));
    assert_eq!(got.dims(), want.dims(), "{what}");
    assert_matches_reference(&values(got.clone()), &values(want), tolerance, &what);

    let seed: Raw = place(&target.device, vec![seed.convert_dtype(got.dtype())])
        .unwrap()
        .remove(0);
    let found = differentiate(vec![(got.into(), seed)], &fused_leaves);
    for (index, (got, leaf)) in found.into_iter().zip(plain_leaves).enumerate() {
        let want = leaf.into_tensor::<1>().grad(&gradients).unwrap();
        let what = format!("gradient {index} of {what}");
        assert_eq!(
            got.as_ref().map(Raw::shape),
            Some(shapes[index].to_vec()),
            "{what}"
        );
        assert_matches_reference(&values(got.unwrap()), &values(want), tolerance, &what);
    }
}
