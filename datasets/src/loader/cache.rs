//! Decoded images, kept from one epoch to the next.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::limit::{CacheReservation, MemoryLimit};
use crate::LabelledImage;

/// A larger set is not cached at all, so that its memory stays flat.
const MAX_SAMPLES: usize = 200_000;

/// What an entry takes besides its pixels: its `Box`, and two `malloc` headers.
const ENTRY_OVERHEAD_BYTES: usize = 96;

/// Keeps the first images that fit. An epoch visits each once, so evicting would gain nothing.
pub(super) struct Cache {
    slots: Vec<OnceLock<Box<(LabelledImage, CacheReservation)>>>,
    remaining_bytes: AtomicUsize,
}

impl Cache {
    /// A cache for up to `bytes` of pixels from a set of `samples`.
    pub(super) fn new(samples: usize, bytes: usize) -> Self {
        let is_useful = bytes > 0 && samples <= MAX_SAMPLES;
        let slot_count = if is_useful { samples } else { 0 };
        Self {
            slots: (0..slot_count).map(|_| OnceLock::new()).collect(),
            remaining_bytes: bytes.into(),
        }
    }

    pub(super) fn get(&self, sample: usize) -> Option<&LabelledImage> {
        Some(&self.slots.get(sample)?.get()?.0)
    }

    /// Keeps `item` if both this cache and `limit` have memory for it, and returns it.
    pub(super) fn insert(
        &self,
        sample: usize,
        item: LabelledImage,
        limit: &MemoryLimit,
    ) -> Cow<'_, LabelledImage> {
        let reserve = |slot| {
            let allocated = item.image.as_raw().capacity() + ENTRY_OVERHEAD_BYTES;
            let reservation = limit.reserve_cache(allocated)?;
            let take = |remaining: usize| remaining.checked_sub(item.image.len());
            self.remaining_bytes
                .try_update(Relaxed, Relaxed, take)
                .ok()?;
            Some((slot, reservation))
        };
        match self.slots.get(sample).and_then(reserve) {
            Some((slot, reservation)) => {
                Cow::Borrowed(&slot.get_or_init(|| Box::new((item, reservation))).0)
            }
            None => Cow::Owned(item),
        }
    }
}
