//! A few neighbouring threads that hold a few tokens between them, each a share of the features.
//! What a thread reads of another token then serves several of its own.

use cubecl::prelude::*;

use super::sizes::{Sizes, TOKENS};
use crate::raw::Raw;
use crate::rows::can_shuffle;

/// The fewest features that are worth a thread's part in each sum.
const LEAST: usize = 16;
/// The threads that start and stop together on CUDA.
const WARP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Team {
    pub threads: usize,
    pub tokens: usize,
    /// One thread's share of a token.
    pub vectors: usize,
    /// Whether its products are [split](super::split) for the matrix units. Each thread then has other
    /// scores, and otherwise all have the same.
    pub is_split: bool,
    /// The tokens that a thread has scores of at a time.
    pub columns: usize,
}

impl Team {
    /// For heads of `size` features in vectors of `width`, if a thread has `room` for so many.
    pub fn new(tensor: &Raw, size: usize, width: usize, room: usize) -> Self {
        let divides = |&threads: &usize| {
            size.is_multiple_of(threads * width)
                && size / threads >= LEAST
                && can_shuffle(tensor, threads)
        };
        let threads = [4, 2].into_iter().find(divides).unwrap_or(1);
        Self {
            threads,
            tokens: 1 << (room * threads / size).clamp(1, threads).ilog2(),
            vectors: size / width / threads,
            is_split: false,
            columns: 1,
        }
    }

    /// For heads of `size` features on the matrix units, whose registers set all but the columns.
    pub fn split(size: usize) -> Self {
        Self {
            threads: 4,
            tokens: 2,
            vectors: size / 16,
            is_split: true,
            columns: 4,
        }
    }

    /// The threads whose scores differ.
    pub fn spread(self) -> usize {
        if self.is_split { self.threads } else { 1 }
    }

    /// The tokens that a team meets at a time.
    pub fn step(self) -> usize {
        self.spread() * self.columns
    }

    /// The vectors that a staged token takes. A spare one starts the next in other banks.
    pub fn row(self) -> usize {
        self.vectors * self.threads + usize::from(self.is_split)
    }

    /// The threads of all teams of a cube.
    pub fn in_cube(self) -> usize {
        TOKENS / self.tokens * self.threads
    }
}

/// Token number `token` of this thread's team, among those of its head.
#[cube]
pub(super) fn own_token(token: usize, sizes: &Sizes, #[comptime] team: Team) -> usize {
    sizes.first_token() + UNIT_POS as usize / team.threads * team.tokens + token
}

/// Whether any thread of this one's warp has a token that exists.
#[cube]
pub(super) fn is_busy(sizes: &Sizes, #[comptime] team: Team) -> bool {
    let before = UNIT_POS as usize / WARP * comptime![WARP / team.threads * team.tokens];
    sizes.first_token() + before < sizes.queries
}

/// Which of the tokens that are met at a time this thread's `column` is.
#[cube]
pub(super) fn met_token(column: usize, #[comptime] team: Team) -> usize {
    column * comptime![team.spread()] + UNIT_POS as usize % comptime![team.spread()]
}

/// Where a vector of this thread's share is in its token.
#[cube]
pub(super) fn place(vector: usize, #[comptime] team: Team) -> usize {
    vector * team.threads + UNIT_POS as usize % team.threads
}

/// Where a token starts in a tile.
#[cube]
pub(super) fn row_at(token: usize, #[comptime] team: Team) -> usize {
    token * comptime![team.row()]
}
