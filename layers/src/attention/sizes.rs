//! Which head and tokens a cube of an attention kernel works on, and where they are.

use cubecl::prelude::*;

use super::Heads;
use crate::launch::cubes;

/// Of one cube.
pub(super) const TOKENS: usize = 64;

/// Sizes are in vectors.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Sizes {
    batch: usize,
    heads: usize,
    pub queries: usize,
    keys: usize,
    context_row: usize,
    pub scale: f32,
    #[cube(comptime)]
    pub size: usize,
    /// Tokens in a tile.
    #[cube(comptime)]
    pub tile: usize,
    #[cube(comptime)]
    pub causal: bool,
    /// Whether a cube's own tokens are keys that meet queries.
    #[cube(comptime)]
    pub of_keys: bool,
}

pub(super) fn arguments(h: Heads, width: usize, of_keys: bool) -> (CubeCount, SizesLaunch) {
    let tile = 1 << (2048 / h.size).clamp(1, 32).ilog2();
    let sizes = SizesLaunch::new(
        h.batch,
        h.count,
        h.queries,
        h.keys,
        h.context_row / width,
        h.scale(),
        h.size / width,
        tile,
        h.causal,
        of_keys,
    );
    (cubes(h.batch * h.count * h.queries.div_ceil(TOKENS)), sizes)
}

/// Where one head's part of each token is.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Strip {
    start: usize,
    stride: usize,
    tokens: usize,
}

#[cube]
impl Strip {
    pub fn at(&self, token: usize) -> usize {
        self.start + token.min(self.tokens - 1) * self.stride
    }
}

#[cube]
impl Sizes {
    /// This cube's head, counted through the batch, and its number among those of that head. Under a
    /// causal mask they have unequal work, so the longest start first. A spare cube repeats the last.
    fn job(&self) -> (usize, usize) {
        let (heads, cubes) = (self.batch * self.heads, self.queries.div_ceil(TOKENS));
        let cube = CUBE_POS.min(heads * cubes - 1);
        if comptime![!self.causal] {
            (cube / cubes, cube % cubes)
        } else if self.of_keys {
            (cube % heads, cube / heads)
        } else {
            (cube % heads, cubes - 1 - cube / heads)
        }
    }

    pub fn head(&self) -> usize {
        self.job().0
    }

    pub fn first_token(&self) -> usize {
        self.job().1 * TOKENS
    }

    /// Whether this cube has to write `token`, which is one of its own.
    pub fn owns(&self, token: usize) -> bool {
        let is_spare = CUBE_POS >= self.queries.div_ceil(TOKENS) * self.batch * self.heads;
        !is_spare && token < self.queries
    }

    pub fn strip(&self, tokens: usize, stride: usize, offset: usize) -> Strip {
        let start = self.head() / self.heads * tokens * stride
            + self.head() % self.heads * self.size
            + offset;
        Strip {
            start,
            stride,
            tokens,
        }
    }

    /// In a tensor with a row of `parts` widths for each query.
    pub fn part(&self, part: usize, parts: usize) -> Strip {
        self.strip(
            self.queries,
            parts * self.heads * self.size,
            part * self.heads * self.size,
        )
    }

    /// In the context, `from_end` widths before the end of each row.
    pub fn context(&self, from_end: usize) -> Strip {
        self.strip(
            self.keys,
            self.context_row,
            self.context_row - from_end * self.heads * self.size,
        )
    }

    pub fn sees(&self, query: usize, key: usize) -> bool {
        let last = if self.causal {
            query + self.keys - self.queries
        } else {
            self.keys
        };
        query < self.queries && key < self.keys && key <= last
    }

    /// The keys that any query of this cube sees.
    pub fn horizon(&self) -> usize {
        if self.causal {
            self.keys
                .min(self.first_token() + TOKENS + self.keys - self.queries)
        } else {
            self.keys
        }
    }
}
