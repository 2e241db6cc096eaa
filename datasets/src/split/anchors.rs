//! Recognizes a sample after local damage or an appended trailer, by hashes of short byte ranges.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{ContentHash, SampleRecord};

const ANCHOR_COUNT: usize = 4;
const WINDOW_BYTES: usize = 64;

/// A window with fewer distinct bytes, such as a flat background, identifies nothing.
const MIN_DISTINCT_BYTES: usize = 12;

/// The hashes of up to four windows of a sample's bytes. Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Anchors([u32; ANCHOR_COUNT]);

/// Collects the windows of a byte stream.
pub(super) struct AnchorCollector {
    /// The offset and the bytes of each window.
    windows: Vec<(u64, Vec<u8>)>,
    position: u64,
}

impl AnchorCollector {
    /// Selects the last windows that fit in `byte_count` among those at 64, 96, 128, 192, 256 and
    /// so on. A change of length therefore moves none of them.
    pub(super) fn new(byte_count: u64) -> Self {
        let offsets = (5..48).rev().flat_map(|shift| [3 << shift, 2 << shift]);
        let offsets = offsets.filter(|offset| offset + WINDOW_BYTES as u64 <= byte_count);
        Self {
            windows: offsets
                .take(ANCHOR_COUNT)
                .map(|offset| (offset, Vec::new()))
                .collect(),
            position: 0,
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        let clamp = |offset: u64| offset.saturating_sub(self.position).min(bytes.len() as u64);
        for (offset, window) in &mut self.windows {
            window.extend(
                &bytes[clamp(*offset) as usize..clamp(*offset + WINDOW_BYTES as u64) as usize],
            );
        }
        self.position += bytes.len() as u64;
    }

    pub(super) fn finish(self) -> Anchors {
        let mut anchors = Anchors::default();
        for (anchor, (offset, mut window)) in anchors.0.iter_mut().zip(self.windows) {
            let mut is_present = [false; 256];
            window
                .iter()
                .for_each(|&byte| is_present[usize::from(byte)] = true);
            if is_present.iter().filter(|&&is_present| is_present).count() >= MIN_DISTINCT_BYTES {
                window.extend(offset.to_le_bytes());
                *anchor = ContentHash::from_bytes(&window).truncate();
            }
        }
        anchors
    }
}

impl Anchors {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let mut collector = AnchorCollector::new(bytes.len() as u64);
        collector.write(bytes);
        collector.finish()
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn iter(self) -> impl Iterator<Item = u32> {
        self.0.into_iter().filter(|&anchor| anchor != 0)
    }
}

/// Maps each anchor to its sample, or to `None` if distinct samples share it, as they do a header.
pub(super) struct AnchorIndex<'a>(HashMap<u32, Option<&'a SampleRecord>>);

impl<'a> AnchorIndex<'a> {
    pub(super) fn new(samples: &'a [SampleRecord]) -> Self {
        let mut index = HashMap::new();
        for sample in samples {
            for anchor in sample.anchors.iter() {
                let owner = index.entry(anchor).or_insert(Some(sample));
                *owner = owner.filter(|owner| owner.content == sample.content);
            }
        }
        Self(index)
    }

    /// Returns the indexed sample that `sample` is an edited copy of: one with two of its anchors.
    pub(super) fn find_original(&self, sample: &SampleRecord) -> Option<&'a SampleRecord> {
        let owners: Vec<_> = (sample.anchors.iter())
            .filter_map(|anchor| *self.0.get(&anchor)?)
            .collect();
        let count_matches =
            |owner: &SampleRecord| owners.iter().filter(|o| o.content == owner.content).count();
        owners
            .iter()
            .copied()
            .find(|owner| count_matches(owner) >= 2)
    }
}
