//! Places buffers with known lifetimes in as few bytes as it can.

mod search;

use std::ops::Range;

/// For how many ticks a [loosened](Layout::loosened) buffer's bytes would best lie fallow, and for how
/// many at least.
const FALLOW: [usize; 2] = [24, 6];

/// A buffer that exists during the ticks of `life`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub bytes: u64,
    pub life: Range<usize>,
}

impl Buffer {
    fn meets(&self, life: &Range<usize>) -> bool {
        self.life.start < life.end && life.start < self.life.end
    }
}

/// What the device allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub alignment: u64,
    /// The largest allocation, a multiple of `alignment`. No buffer straddles a multiple of it.
    pub chunk: u64,
}

impl Limits {
    /// The lowest offset from `start` on, at which so many `bytes` lie in one chunk.
    fn first_start(self, start: u64, bytes: u64) -> u64 {
        match start % self.chunk + bytes > self.chunk {
            true => start.next_multiple_of(self.chunk),
            false => start,
        }
    }
}

/// An offset for each buffer, such that none overlaps another that exists at the same time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    pub offsets: Vec<u64>,
    pub bytes: u64,
}

impl Layout {
    /// Moves buffers, wherever there is room, to bytes that are not used again at once. A kernel then
    /// need not wait for the last readers of what was there before. It takes up to 1/256 more.
    #[must_use]
    pub fn loosened(self, buffers: &[Buffer], limits: Limits) -> Self {
        let (mut board, most) = (
            Board::new(buffers.len(), limits),
            self.bytes + self.bytes / 256,
        );
        let mut order: Vec<usize> = (0..buffers.len()).collect();
        for &index in &order {
            board.put(index, self.offsets[index], &buffers[index]);
        }
        order.sort_by_key(|&index| buffers[index].bytes);
        for index in order {
            let Buffer { bytes, life } = buffers[index].clone();
            board.placed.retain(|placed| placed.index != index);
            let longer = FALLOW.into_iter().map(|ticks| {
                let life = life.start..life.end + ticks;
                let buffer = Buffer { bytes, life };
                (board.gap(&buffer), buffer)
            });
            let mut fitting = longer.filter(|(start, _)| start + bytes <= most);
            let (start, buffer) = fitting
                .next()
                .unwrap_or((self.offsets[index], buffers[index].clone()));
            board.put(index, start, &buffer);
        }
        board.into_layout()
    }
}

struct Placed {
    index: usize,
    taken: Range<u64>,
    life: Range<usize>,
}

struct Board {
    /// Sorted by offset.
    placed: Vec<Placed>,
    limits: Limits,
}

impl Board {
    fn new(buffers: usize, limits: Limits) -> Self {
        let placed = Vec::with_capacity(buffers);
        Self { placed, limits }
    }

    /// The lowest offset that is free for all of `buffer`'s life.
    fn gap(&self, buffer: &Buffer) -> u64 {
        let (bytes, mut start) = (buffer.bytes.next_multiple_of(self.limits.alignment), 0);
        for other in self.placed.iter().filter(|other| buffer.meets(&other.life)) {
            if start + bytes <= other.taken.start {
                break;
            }
            start = self.limits.first_start(start.max(other.taken.end), bytes);
        }
        start
    }

    /// Gives the end of its place.
    fn put(&mut self, index: usize, start: u64, buffer: &Buffer) -> u64 {
        let end = start + buffer.bytes.next_multiple_of(self.limits.alignment);
        let position = self
            .placed
            .partition_point(|other| other.taken.start <= start);
        let (taken, life) = (start..end, buffer.life.clone());
        self.placed.insert(position, Placed { index, taken, life });
        end
    }

    fn into_layout(mut self) -> Layout {
        self.placed.sort_by_key(|placed| placed.index);
        let taken = || self.placed.iter().map(|placed| &placed.taken);
        Layout {
            offsets: taken().map(|taken| taken.start).collect(),
            bytes: taken().map(|taken| taken.end).max().unwrap_or(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LIMITS: Limits = Limits {
        alignment: 16,
        chunk: 1024,
    };

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn live_buffers_never_overlap(
            specs in prop::collection::vec((1..=1024u64, 0..20usize, 1..10usize), 0..40),
            loose: bool,
        ) {
            let buffers = specs.iter().map(|&(bytes, birth, ticks)| Buffer {
                bytes,
                life: birth..birth + ticks,
            });
            let buffers: Vec<_> = buffers.collect();
            let tight = Layout::new(&buffers, LIMITS);
            let most = tight.bytes + tight.bytes / 256 + LIMITS.alignment;
            let layout = if loose { tight.loosened(&buffers, LIMITS) } else { tight };
            prop_assert!(layout.bytes <= most);
            for tick in 0..30 {
                let mut taken = vec![false; layout.bytes as usize];
                for (buffer, &offset) in buffers.iter().zip(&layout.offsets) {
                    let end = offset + buffer.bytes;
                    prop_assert_eq!(offset % LIMITS.alignment, 0);
                    prop_assert_eq!(offset / LIMITS.chunk, (end - 1) / LIMITS.chunk);
                    if buffer.life.contains(&tick) {
                        let span = &mut taken[offset as usize..end as usize];
                        prop_assert!(!span.contains(&true));
                        span.fill(true);
                    }
                }
            }
        }
    }

    #[test]
    fn a_chain_needs_room_for_two_neighbours() {
        let chain = (0..9).map(|tick| Buffer {
            bytes: 256,
            life: tick..tick + 2,
        });
        assert_eq!(Layout::new(&chain.collect::<Vec<_>>(), LIMITS).bytes, 512);
    }
}
