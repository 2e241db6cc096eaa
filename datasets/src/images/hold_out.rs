//! A validation split for a data set that has none.

use rand::seq::SliceRandom;

use super::layouts::gtsrb::track;
use super::set::Sample;
use crate::random::Stream;

/// Returns whether each of `samples`, which are sorted by label, is for validation: a fifth of each
/// class, and at least one image unless the class has only one. With `by_track`, whole tracks are
/// selected instead of single images.
pub(super) fn hold_out(samples: &[&Sample], seed: u64, by_track: bool) -> Vec<bool> {
    let is_same_group = |a: &&Sample, b: &&Sample| by_track && track(a.file()) == track(b.file());
    let mut is_held_out = Vec::with_capacity(samples.len());
    for class in samples.chunk_by(|a, b| a.label == b.label) {
        let group_count = class.chunk_by(is_same_group).count();
        let held_out_count = ((group_count + 2) / 5).max(1).min(group_count - 1);
        let mut selected: Vec<_> = (0..group_count).map(|i| i < held_out_count).collect();
        let label = class[0].label;
        selected.shuffle(&mut Stream::Split { label }.rng(seed));
        for (group, is_selected) in class.chunk_by(is_same_group).zip(selected) {
            is_held_out.extend(group.iter().map(|_| is_selected));
        }
    }
    is_held_out
}
