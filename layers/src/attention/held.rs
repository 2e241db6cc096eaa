//! The tokens that a [team](super::team) holds in registers, and their products with those it meets.

use cubecl::prelude::*;

use super::sizes::{Sizes, Strip};
use super::split;
use super::team::{Team, own_token, place, row_at};
use crate::rows::gathered;

/// This thread's share of one token of a `tile`.
#[cube]
fn share_of<N: Size>(
    tile: &Shared<[Vector<f32, N>]>,
    token: usize,
    #[comptime] team: Team,
) -> Array<Vector<f32, N>> {
    let mut share = Array::<Vector<f32, N>>::new(team.vectors);
    #[unroll]
    for vector in 0..team.vectors {
        share[vector] = tile[row_at(token, team) + place(vector, team)];
    }
    share
}

/// This thread's share of each of its team's tokens, in registers.
#[derive(CubeType)]
pub(super) struct Held<N: Size> {
    values: Array<Vector<f32, N>>,
    #[cube(comptime)]
    team: Team,
}

#[cube]
impl<N: Size> Held<N> {
    pub fn zeros(#[comptime] team: Team) -> Held<N> {
        let mut values = Array::<Vector<f32, N>>::new(comptime![team.tokens * team.vectors]);
        #[unroll]
        for at in 0..comptime![team.tokens * team.vectors] {
            values[at] = Vector::new(0.0);
        }
        Held::<N> { values, team }
    }

    /// The tokens of a tensor, times `factor`.
    pub fn load<F: Float>(
        tensor: &[Vector<F, N>],
        strip: &Strip,
        factor: f32,
        sizes: &Sizes,
        #[comptime] team: Team,
    ) -> Held<N> {
        let mut values = Array::<Vector<f32, N>>::new(comptime![team.tokens * team.vectors]);
        #[unroll]
        for token in 0..team.tokens {
            let start = strip.at(own_token(token, sizes, team));
            #[unroll]
            for vector in 0..team.vectors {
                let value = Vector::<f32, N>::cast_from(tensor[start + place(vector, team)]);
                values[token * team.vectors + vector] = value * Vector::new(factor);
            }
        }
        Held::<N> { values, team }
    }

    /// Writes a token, times `factor`, from `start` on.
    pub fn store<F: Float>(
        &self,
        token: usize,
        tensor: &mut [Vector<F, N>],
        start: usize,
        factor: f32,
    ) {
        let team = comptime![self.team];
        #[unroll]
        for vector in 0..team.vectors {
            let value = self.values[token * team.vectors + vector] * Vector::new(factor);
            tensor[start + place(vector, team)] = Vector::cast_from(value);
        }
    }

    pub fn of(&self, token: usize) -> Array<Vector<f32, N>> {
        let team = comptime![self.team];
        let mut share = Array::<Vector<f32, N>>::new(team.vectors);
        #[unroll]
        for vector in 0..team.vectors {
            share[vector] = self.values[token * team.vectors + vector];
        }
        share
    }

    /// The dot product of two whole tokens. The whole warp must call it.
    pub fn dot(&self, token: usize, other: &Array<Vector<f32, N>>) -> f32 {
        let team = comptime![self.team];
        let mut sum = 0.0f32;
        #[unroll]
        for vector in 0..team.vectors {
            let (first, second) = (self.values[token * team.vectors + vector], other[vector]);
            #[unroll]
            for lane in 0..N::value() {
                sum += first.extract(lane) * second.extract(lane);
            }
        }
        gathered(sum, false, team.threads)
    }

    pub fn scale(&mut self, token: usize, factor: f32) {
        let team = comptime![self.team];
        #[unroll]
        for vector in 0..team.vectors {
            self.values[token * team.vectors + vector] *= Vector::new(factor);
        }
    }

    /// The dot products with a [step](Team::step) of the tokens in `tile`, from `near` on: this
    /// thread's columns for each token. The whole warp must call it.
    pub fn scores(&self, tile: &Shared<[Vector<f32, N>]>, near: usize) -> Array<f32> {
        let team = comptime![self.team];
        let mut scores = Array::<f32>::new(comptime![team.tokens * team.columns]);
        if team.is_split {
            split::scores(&self.values, tile, near, &mut scores, team);
        } else {
            let met = share_of(tile, near, team);
            #[unroll]
            for token in 0..team.tokens {
                scores[token] = self.dot(token, &met);
            }
        }
        scores
    }

    /// Adds those tokens of `tile`, times `weights` that are laid out as their scores. The whole warp
    /// must call it.
    pub fn blend(&mut self, weights: &Array<f32>, tile: &Shared<[Vector<f32, N>]>, near: usize) {
        let team = comptime![self.team];
        if team.is_split {
            split::blend(&mut self.values, weights, tile, near, team);
        } else {
            let met = share_of(tile, near, team);
            #[unroll]
            for at in 0..comptime![team.tokens * team.vectors] {
                self.values[at] += met[at % team.vectors] * Vector::new(weights[at / team.vectors]);
            }
        }
    }
}
