//! Draws the first values of large weights on all cores. Burn takes seconds for a GPT, on one.

use burn::module::{Initializer, Param, ParamId};
use burn::tensor::{Device, Distribution, Tensor, TensorData};
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};
use rayon::prelude::*;

use crate::random::{derive, drawn_key};

/// The values from one generator, so that none depends on the number of threads.
const PIECE: usize = 1 << 16;
/// Burn draws a smaller weight in a few milliseconds.
const LARGE: usize = 8 * PIECE;

/// As [`Initializer::init_with`]. `fans` are the inputs of one output, and the outputs of one input.
pub(crate) fn weight<const D: usize>(
    initializer: &Initializer,
    shape: [usize; D],
    fans: [Option<usize>; 2],
    device: &Device,
) -> Param<Tensor<D>> {
    let count = shape.iter().product();
    let is_worthwhile = count >= LARGE && device.clone().without_autodiff() == Device::flex();
    let Some(distribution) = distribution(initializer, fans).filter(|_| is_worthwhile) else {
        return initializer.init_with(shape, fans[0], fans[1], device);
    };
    let draw = move |device: &Device, require_grad| {
        let values = values(distribution, count, drawn_key(device));
        Tensor::from_data(TensorData::new(values, shape), device).set_require_grad(require_grad)
    };
    Param::uninitialized(ParamId::new(), draw, device.clone(), true, shape.into())
}

fn distribution(initializer: &Initializer, fans: [Option<usize>; 2]) -> Option<Distribution> {
    let spread = |gain: f64, out: bool| Some(gain / (fans[usize::from(out)]? as f64).sqrt());
    match *initializer {
        Initializer::Normal { mean, std } => Some(Distribution::Normal(mean, std)),
        Initializer::KaimingNormal { gain, fan_out_only } => {
            Some(Distribution::Normal(0.0, spread(gain, fan_out_only)?))
        }
        Initializer::KaimingUniform { gain, fan_out_only } => {
            let bound = 3f64.sqrt() * spread(gain, fan_out_only)?;
            Some(Distribution::Uniform(-bound, bound))
        }
        _ => None,
    }
}

fn values(distribution: Distribution, count: usize, key: u64) -> Vec<f32> {
    let mut values = vec![0.0; count];
    // A worker that waits takes up other work, which may ask for this very weight.
    let together = rayon::current_thread_index().map_or(1, |_| count);
    let pieces = values.par_chunks_mut(PIECE).with_min_len(together);
    pieces.enumerate().for_each(|(number, piece)| {
        let mut generator = Xoshiro256PlusPlus::seed_from_u64(derive(key, number as u64));
        let mut sampler = distribution.sampler(&mut generator);
        piece.fill_with(|| sampler.sample());
    });
    values
}
