//! One limit on the host memory of several loaders.

use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

/// A limit on the memory that loaders hold together, which may change while they run. It changes
/// no batch. Clones share it.
///
/// The [working set](Self::working_set) is always allowed, so that loading goes on. Of the rest, up
/// to a quarter goes to further prefetched batches, up to a quarter to decoding samples in
/// parallel, and the remainder to caches.
#[derive(Clone, Debug, Default)]
pub struct MemoryLimit(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    usage: Mutex<Usage>,
    decoder_released: Condvar,
}

#[derive(Debug, Default)]
struct Usage {
    limit: Option<usize>,
    cached_bytes: usize,
    /// The most that decoding one sample has taken so far, or 0 before the first.
    sample_bytes: usize,
    /// The largest batch.
    batch_bytes: usize,
    /// The most that an evaluation needs to blend the windows of one case.
    blend_bytes: usize,
    /// The most batches that a loader would prefetch without a limit.
    prefetch_depth: usize,
    decoder_count: usize,
    waiter_count: usize,
}

impl Usage {
    fn working_set(&self) -> usize {
        self.sample_bytes + self.batch_bytes + self.blend_bytes
    }

    fn count_unreserved_bytes(&self) -> usize {
        self.limit
            .unwrap_or(usize::MAX)
            .saturating_sub(self.working_set())
    }

    fn compute_prefetch_quota(&self) -> usize {
        let requested = self.batch_bytes.saturating_mul(self.prefetch_depth);
        requested.min(self.count_unreserved_bytes() / 4)
    }

    fn compute_cache_quota(&self) -> usize {
        let requested = self
            .sample_bytes
            .saturating_mul(rayon::current_num_threads());
        self.count_unreserved_bytes()
            - self.compute_prefetch_quota()
            - requested.min(self.count_unreserved_bytes() / 4)
    }

    fn compute_max_decoders(&self) -> usize {
        // The caches are over their quota if larger samples came after they had filled.
        let reserved_bytes =
            self.compute_prefetch_quota() + self.cached_bytes.max(self.compute_cache_quota());
        let extra_count = self
            .count_unreserved_bytes()
            .saturating_sub(reserved_bytes)
            .checked_div(self.sample_bytes);
        self.limit
            .map_or(usize::MAX, |_| 1 + extra_count.unwrap_or(0))
    }
}

impl MemoryLimit {
    /// The limit that all loaders of this process follow. It starts unset, so that only each
    /// loader's own bounds apply.
    pub fn global() -> Self {
        static GLOBAL: LazyLock<MemoryLimit> = LazyLock::new(MemoryLimit::default);
        GLOBAL.clone()
    }

    /// Sets the limit. An image cache that is already larger stops growing, but does not shrink.
    pub fn set(&self, bytes: usize) {
        self.lock().limit = Some(bytes);
        self.0.decoder_released.notify_all();
    }

    /// Returns the limit in bytes, if it is set.
    pub fn get(&self) -> Option<usize> {
        self.lock().limit
    }

    /// Returns the bytes that the loaders need under any limit: to decode the largest sample so
    /// far, to fill one batch, and to blend the windows of one case.
    pub fn working_set(&self) -> usize {
        self.lock().working_set()
    }

    /// Records that decoding a sample takes `bytes`.
    pub(crate) fn record_sample(&self, bytes: usize) {
        let mut usage = self.lock();
        usage.sample_bytes = usage.sample_bytes.max(bytes);
    }

    /// Records that filling a batch takes `bytes`.
    pub(crate) fn record_batch(&self, bytes: usize) {
        let mut usage = self.lock();
        usage.batch_bytes = usage.batch_bytes.max(bytes);
    }

    /// Records that blending the windows of a case takes `bytes`.
    pub(crate) fn record_blend(&self, bytes: usize) {
        let mut usage = self.lock();
        usage.blend_bytes = usage.blend_bytes.max(bytes);
    }

    /// Returns how many of the `requested` batches may be prefetched, which is at least one.
    pub(crate) fn grant_prefetch_depth(&self, requested: usize) -> usize {
        let mut usage = self.lock();
        usage.prefetch_depth = usage.prefetch_depth.max(requested);
        let extra_count = usage
            .compute_prefetch_quota()
            .checked_div(usage.batch_bytes);
        extra_count.map_or(requested, |count| requested.min(1 + count))
    }

    /// Blocks until there is memory to decode one more sample, which lasts as long as the permit.
    pub(crate) fn acquire_decoder(&self) -> DecoderPermit<'_> {
        let mut usage = self.lock();
        usage.waiter_count += 1;
        let is_full = |usage: &mut Usage| usage.decoder_count >= usage.compute_max_decoders();
        let woken = self.0.decoder_released.wait_while(usage, is_full);
        let mut usage = woken.unwrap_or_else(PoisonError::into_inner);
        usage.waiter_count -= 1;
        usage.decoder_count += 1;
        DecoderPermit(self)
    }

    /// Reserves `bytes` for a cache entry, unless the caches would exceed their quota.
    pub(crate) fn reserve_cache(&self, bytes: usize) -> Option<CacheReservation> {
        let mut usage = self.lock();
        (usage.cached_bytes + bytes <= usage.compute_cache_quota()).then(|| {
            usage.cached_bytes += bytes;
            let limit = self.clone();
            CacheReservation { limit, bytes }
        })
    }

    fn lock(&self) -> MutexGuard<'_, Usage> {
        self.0.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct DecoderPermit<'a>(&'a MemoryLimit);

impl Drop for DecoderPermit<'_> {
    fn drop(&mut self) {
        let mut usage = self.0.lock();
        usage.decoder_count -= 1;
        // A notification is a system call, which would be a large part of a small sample's time.
        if usage.waiter_count > 0 {
            self.0.0.decoder_released.notify_all();
        }
    }
}

pub(crate) struct CacheReservation {
    limit: MemoryLimit,
    pub bytes: usize,
}

impl Drop for CacheReservation {
    fn drop(&mut self) {
        self.limit.lock().cached_bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn grants_never_exceed_the_limit_or_the_working_set(
            bytes in 0..100_000usize,
            [sample, batch, blend, entry] in [1..5000usize, 1..5000, 0..5000, 1..5000],
            requested_depth in 1..40usize,
        ) {
            let limit = MemoryLimit::default();
            limit.set(bytes);
            limit.record_sample(sample);
            limit.record_batch(batch);
            limit.record_blend(blend);
            let depth = limit.grant_prefetch_depth(requested_depth);
            let entries: Vec<_> = std::iter::from_fn(|| limit.reserve_cache(entry)).collect();
            let decoder_count = limit.lock().compute_max_decoders();
            let total = depth * batch + decoder_count * sample + entries.len() * entry + blend;
            prop_assert!(depth >= 1 && decoder_count >= 1);
            prop_assert!(total <= bytes.max(sample + batch + blend));
            prop_assert!(2 * (entries.len() + 1) * entry + limit.working_set() > bytes);
            drop(entries);
            prop_assert_eq!(limit.lock().cached_bytes, 0);
        }
    }
}
