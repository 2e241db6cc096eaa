//! Predicts the peak of any choice of blocks from one dry run with all of them recomputed, and finds
//! the fastest choice for a ceiling.

use smolder_layers::backend::{Phase, Span};

use super::Guess;
use crate::Recompute;

/// The search tells apart so many amounts of kept memory.
const RESOLUTION: u64 = 4096;

#[derive(Clone, Copy, Debug, Default)]
struct Block {
    /// What keeping it adds, from its forward pass to its backward pass.
    kept: u64,
    /// The work of running it again. A frozen block has none.
    again: u64,
}

/// Whether each block is kept.
pub(super) type Choice = Vec<bool>;

#[derive(Debug)]
pub(super) struct Chain {
    blocks: Vec<Block>,
    /// For each number of leading blocks, the peak of the phases during which just those wait for
    /// their backward pass.
    peaks: Vec<u64>,
}

impl Chain {
    pub fn new(spans: &[Span], count: usize) -> Self {
        let (mut blocks, mut peaks) = (vec![Block::default(); count], vec![0; count + 1]);
        let mut before = 0;
        for span in spans {
            let waiting = match span.phase {
                Phase::After(count) | Phase::Forward(count) | Phase::Back(count) => count,
                Phase::Again(block) => {
                    (before, blocks[block].again) = (span.start, span.work.max(1));
                    block
                }
                Phase::Backward { block, outputs } => {
                    blocks[block].kept = span.start.saturating_sub(before + outputs);
                    block
                }
            };
            peaks[waiting] = span.peak.max(peaks[waiting]);
        }
        Self { blocks, peaks }
    }

    pub fn peak(&self, choice: &[bool]) -> u64 {
        let kept = self
            .blocks
            .iter()
            .zip(choice)
            .scan(0, |sum, (block, &keep)| {
                *sum += u64::from(keep) * block.kept;
                Some(*sum)
            });
        let kept = [0].into_iter().chain(kept);
        kept.zip(&self.peaks)
            .map(|(kept, peak)| kept + peak)
            .max()
            .unwrap_or(0)
    }

    /// With every block recomputed.
    pub fn least(&self) -> u64 {
        self.peaks.iter().copied().max().unwrap_or(0)
    }

    /// The work of the blocks that run again.
    pub fn cost(&self, choice: &[bool]) -> u64 {
        let blocks = self.blocks.iter().zip(choice);
        blocks
            .map(|(block, &keep)| u64::from(!keep) * block.again)
            .sum()
    }

    /// A knapsack with a ceiling after each block. Of the choices so far it follows only those that
    /// no other beats in both memory and time.
    pub fn fastest(&self, ceiling: u64) -> Choice {
        let ceiling = ceiling.max(self.least());
        let grain = self.blocks.iter().map(|block| block.kept).sum::<u64>() / RESOLUTION + 1;
        let mut front = vec![(0, 0, Choice::new())];
        for (number, block) in self.blocks.iter().enumerate() {
            let room = ceiling - self.peaks[number + 1..].iter().max().unwrap_or(&0);
            let options = front.into_iter().flat_map(|(kept, cost, choice)| {
                let with = |keep| [&choice[..], &[keep]].concat();
                [
                    (kept + block.kept, cost, with(true)),
                    (kept, cost + block.again, with(false)),
                ]
            });
            front = options.filter(|(kept, ..)| *kept <= room).collect();
            front.sort_by_key(|&(kept, cost, _)| (kept.div_ceil(grain), cost, kept));
            let mut cheapest = u64::MAX;
            front.retain(|&(_, cost, _)| {
                let is_cheaper = cost < cheapest;
                cheapest = cheapest.min(cost);
                is_cheaper
            });
        }
        front.pop().map(|(.., choice)| choice).unwrap_or_default()
    }

    /// Each choice that keeps one more block, the fastest first.
    pub fn one_more(&self, recompute: &Recompute) -> Vec<Guess> {
        let blocks = || 0..self.blocks.len();
        let with = |block| {
            let keeps = blocks().map(|other| !recompute.contains(other) || other == block);
            self.guess(&keeps.collect::<Choice>())
        };
        let mut guesses: Vec<_> = blocks()
            .filter(|&block| recompute.contains(block))
            .map(with)
            .collect();
        guesses.sort_by_key(|guess| guess.work);
        guesses
    }

    pub fn guess(&self, choice: &[bool]) -> Guess {
        Guess {
            recompute: (0..choice.len()).filter(|&block| !choice[block]).collect(),
            peak: self.peak(choice),
            work: self.cost(choice),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::step::seeded())]

        #[test]
        fn no_choice_under_the_ceiling_is_faster(
            blocks in prop::collection::vec((0..400u64, 1..100u64, 0..900u64), 0..9),
            room in 0..1500u64,
        ) {
            let chain = Chain {
                peaks: [100].into_iter().chain(blocks.iter().map(|block| block.2)).collect(),
                blocks: blocks.iter().map(|&(kept, again, _)| Block { kept, again }).collect(),
            };
            let ceiling = chain.least() + room;
            let all = (0..1 << blocks.len()).map(|bits| (0..blocks.len()).map(|at| bits >> at & 1 == 1).collect::<Choice>());
            let best = all.filter(|choice| chain.peak(choice) <= ceiling).map(|choice| chain.cost(&choice)).min();
            let found = chain.fastest(ceiling);
            prop_assert!(found.len() == blocks.len() && chain.peak(&found) <= ceiling);
            prop_assert_eq!(Some(chain.cost(&found)), best);
        }
    }
}
