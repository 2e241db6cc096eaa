//! Mixup and cutmix, as timm does them: one draw for a batch, whose first picture pairs with its
//! last, and so on inwards.

use rand::{Rng, RngExt};
use rand_distr::Beta;

use super::ImageBatch;

const MIXUP_ALPHA: f32 = 0.8;

/// The second class of each picture in a mixed batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Mix {
    /// The class of the picture that was mixed into each one.
    pub labels: Vec<u32>,
    /// The weight of these labels, from 0 to 1. The batch's own have the rest.
    pub share: f32,
}

/// Mixes the RGB pictures of `batch`, by either method with equal chance.
pub(crate) fn mix(batch: &mut ImageBatch, shape: [usize; 2], rng: &mut impl Rng) -> Mix {
    let mut pictures = batch.pixels.chunks_exact_mut(3 * shape[0] * shape[1]);
    let pairs = std::iter::from_fn(|| pictures.next().zip(pictures.next_back()));
    let share = match rng.random() {
        true => mixup(pairs, rng),
        false => cutmix(pairs, shape, rng),
    };
    let labels = batch.labels.iter().rev().copied().collect();
    Mix { labels, share }
}

type Pair<'a> = (&'a mut [u8], &'a mut [u8]);

fn mixup<'a>(pairs: impl Iterator<Item = Pair<'a>>, rng: &mut impl Rng) -> f32 {
    let beta = Beta::new(MIXUP_ALPHA, MIXUP_ALPHA).expect("the constant is positive");
    // In 256ths, so that the blend fits 16 bits.
    let weight = (256.0 * rng.sample(beta)).round() as u16;
    let blend = |own: u8, other: u8| {
        ((u16::from(own) * (256 - weight) + u16::from(other) * weight + 128) >> 8) as u8
    };
    for (first, second) in pairs {
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) = (blend(*a, *b), blend(*b, *a));
        }
    }
    f32::from(weight) / 256.0
}

fn cutmix<'a>(
    pairs: impl Iterator<Item = Pair<'a>>,
    [height, width]: [usize; 2],
    rng: &mut impl Rng,
) -> f32 {
    let fraction = rng.random::<f32>().sqrt();
    let [across, down] = [width, height].map(|size| {
        let reach = (size as f32 * fraction) as usize / 2;
        let middle = rng.random_range(0..size);
        middle.saturating_sub(reach)..(middle + reach).min(size)
    });
    for (first, second) in pairs {
        for y in down.clone() {
            let span = 3 * (y * width + across.start)..3 * (y * width + across.end);
            first[span.clone()].swap_with_slice(&mut second[span]);
        }
    }
    // The box is clipped at the edges, so the share is that of what was really swapped.
    (across.len() * down.len()) as f32 / (height * width) as f32
}
