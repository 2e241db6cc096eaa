//! Draws a language model's next token.

use rand::distr::weighted::WeightedIndex;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

/// Turns logits into tokens. A seed gives the same draws on every machine.
#[derive(Debug)]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    random: ChaCha8Rng,
}

impl Sampler {
    /// The logits are divided by `temperature`, and all but the `top_k` largest left out. At a
    /// temperature of zero the likeliest token is taken.
    pub fn new(temperature: f32, top_k: Option<usize>, seed: u64) -> Self {
        let top_k = if temperature > 0.0 {
            top_k.unwrap_or(usize::MAX).max(1)
        } else {
            1
        };
        Self {
            temperature,
            top_k,
            random: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    /// The next token. `None` if a logit is not finite.
    pub fn draw(&mut self, logits: &[f32]) -> Option<u32> {
        let mut tokens: Vec<_> = (0..logits.len()).collect();
        tokens.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        tokens.truncate(self.top_k);
        let best = logits[*tokens
            .first()
            .filter(|_| logits.iter().all(|logit| logit.is_finite()))?];
        let weight = |&token: &usize| match logits[token] - best {
            0.0 => 1.0,
            below => f64::from(below / self.temperature).exp(),
        };
        let weights = WeightedIndex::new(tokens.iter().map(weight)).ok()?;
        Some(tokens[self.random.sample(weights)] as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_softmax_of_the_likeliest() {
        let logits = [1f32, 4.0, 0.5, 2.0].map(f32::ln);
        for (temperature, top_k, want) in [
            (1.0, None, [1.0, 4.0, 0.5, 2.0]),
            (0.5, Some(3), [1.0, 16.0, 0.0, 4.0]),
            (0.0, None, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let (mut sampler, mut shares) = (Sampler::new(temperature, top_k, 1), [0.0; 4]);
            (0..10_000).for_each(|_| shares[sampler.draw(&logits).unwrap() as usize] += 1e-4);
            let close = shares.iter().zip(want).all(|(share, weight): (&f64, f64)| {
                (share - weight / want.iter().sum::<f64>()).abs() < 0.015
            });
            assert!(close, "{shares:?} for {want:?}");
        }
        assert_eq!(Sampler::new(1.0, None, 1).draw(&[0.0, f32::NAN]), None);
    }
}
