//! Which blocks are recomputed, or which parts of them.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use smolder_layers::backend::Schedule;

use crate::ParseError;

/// The blocks that a step recomputes, numbered from zero in the order of their
/// [`checkpoint`](super::checkpoint) calls. A block inside another follows the outer one.
///
/// It parses from `auto`, `all`, `none`, or a list such as `0-3,7`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "trainer", derive(serde::Serialize, serde::Deserialize))]
pub enum Recompute {
    /// The fastest choice that fits the budget, or every block if the step cannot be planned. For
    /// stock layers, [`Elementwise`](Self::Elementwise) comes first where it saves a fifth of the peak.
    #[default]
    Auto,
    /// Every block.
    All,
    /// Those in one of the ranges.
    Blocks(Vec<RangeInclusive<usize>>),
    /// No block as a whole, but single results of Smolder's layers. Only the planner chooses this.
    Parts(Parts),
    /// No block, but the results of Burn's element-wise operations, by its `gradient_checkpointing`.
    /// Burn refuses a model that uses a bare `Tensor` field or an integer `Param`, or calls `autodiff()`.
    /// That is an error in a step that is planned, and a panic in any other.
    Elementwise,
}

/// The results that a step rebuilds one by one in its backward pass.
#[derive(Clone, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "trainer", derive(serde::Serialize, serde::Deserialize))]
pub struct Parts {
    pub(crate) schedule: Schedule,
    /// For each result that would otherwise be kept, the block that it is in.
    blocks: Vec<Option<usize>>,
    /// What it adds to the step's.
    pub(crate) work: u64,
}

impl Parts {
    #[cfg(feature = "trainer")]
    pub(crate) fn new(schedule: Schedule, blocks: Vec<Option<usize>>, work: u64) -> Self {
        Self {
            schedule,
            blocks,
            work,
        }
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocks: BTreeSet<_> = self.blocks.iter().flatten().copied().collect();
        match blocks.is_empty() {
            true => f.write_str("results outside all"),
            false => write!(f, "parts of {}", Recompute::from_iter(blocks)),
        }
    }
}

impl fmt::Debug for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} results, {self}", self.blocks.len())
    }
}

impl Recompute {
    /// Keeps every block.
    pub fn none() -> Self {
        Self::Blocks(Vec::new())
    }

    /// Whether block number `index` is recomputed as a whole.
    pub fn contains(&self, index: usize) -> bool {
        match self {
            Self::Auto | Self::All => true,
            Self::Blocks(ranges) => ranges.iter().any(|range| range.contains(&index)),
            Self::Parts(_) | Self::Elementwise => false,
        }
    }

    #[cfg(feature = "trainer")]
    pub(crate) fn parts(&self) -> Option<&Parts> {
        match self {
            Self::Parts(parts) => Some(parts),
            _ => None,
        }
    }

    /// The highest number that is named.
    #[cfg_attr(not(feature = "trainer"), allow(dead_code))]
    pub(crate) fn last(&self) -> Option<usize> {
        match self {
            Self::Auto | Self::All | Self::Parts(_) | Self::Elementwise => None,
            Self::Blocks(ranges) => ranges.iter().map(|range| *range.end()).max(),
        }
    }
}

impl FromIterator<usize> for Recompute {
    fn from_iter<I: IntoIterator<Item = usize>>(blocks: I) -> Self {
        let mut ranges: Vec<RangeInclusive<usize>> = Vec::new();
        for block in blocks {
            let before = ranges.pop_if(|range| range.end() + 1 == block);
            ranges.push(before.map_or(block, |range| *range.start())..=block);
        }
        Self::Blocks(ranges)
    }
}

impl FromStr for Recompute {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "all" => Ok(Self::All),
            "none" => Ok(Self::none()),
            list => {
                let ranges = list.split(',').map(range).collect::<Option<_>>();
                ranges.map(Self::Blocks).ok_or(ParseError(
                    "auto, all, none, or block numbers such as 0-3,7",
                ))
            }
        }
    }
}

impl fmt::Display for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto | Self::All => f.write_str("all"),
            Self::Parts(parts) => parts.fmt(f),
            Self::Elementwise => f.write_str("element-wise results"),
            Self::Blocks(ranges) if ranges.is_empty() => f.write_str("none"),
            Self::Blocks(ranges) => {
                let parts = ranges
                    .iter()
                    .map(|range| match (range.start(), range.end()) {
                        (first, last) if first == last => first.to_string(),
                        (first, last) => format!("{first}-{last}"),
                    });
                f.write_str(&parts.collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_parse_and_print() {
        let plan: Recompute = "0-2, 7".parse().unwrap();
        let chosen: Vec<_> = (0..10).filter(|&block| plan.contains(block)).collect();
        assert_eq!(chosen, [0, 1, 2, 7]);
        assert_eq!((plan.to_string().as_str(), plan.last()), ("0-2,7", Some(7)));
        assert_eq!(Recompute::from_iter(chosen), plan);
        assert_eq!("NONE".parse(), Ok(Recompute::none()));
        for bad in ["", "3-1", "1,,2", "-1", "first"] {
            assert!(bad.parse::<Recompute>().is_err(), "{bad}");
        }
    }
}
