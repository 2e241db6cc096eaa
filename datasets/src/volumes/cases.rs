//! A split's cases, read on demand and kept within a bound.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_dataset::Dataset;

use super::blend::blend_bytes;
use super::foreground::Region;
use super::grid::Grid;
use super::scan::Scan;
use super::survey::Entry;
use super::{Size, voxels};
use crate::loader::limit::CacheReservation;
use crate::{Case, CaseFormat, Error, MemoryLimit, ScanPreprocessing};

/// What the decoded cases of a data set may take.
pub(super) const CACHE_BYTES: usize = 4_000_000_000;

/// Returns the peak bytes of reading a case, which holds a second copy of a channel and of the mask.
pub(super) fn decode_bytes(entry: &Entry) -> usize {
    2 * entry.bytes()
}

/// One split of a segmentation data set. Clones share their cases.
#[derive(Clone)]
pub struct Cases {
    pub(super) entries: Arc<[Entry]>,
    /// The grid of each entry under `preprocessing`.
    grids: Arc<[Grid]>,
    labels: Arc<[i64]>,
    format: Arc<CaseFormat>,
    preprocessing: Arc<ScanPreprocessing>,
    cache: Arc<Mutex<Cache>>,
    /// The size of the cases that are shuffled together. It decides the order of the patches, so it
    /// must not follow the limit.
    pub(crate) shuffle_buffer_bytes: usize,
    pub(crate) limit: MemoryLimit,
}

/// Locked while its case is read, so that threads that want the same one wait for the first.
type Slot = Arc<Mutex<Option<Arc<Case>>>>;

/// A case's split and its index there.
type Key = (bool, usize);

#[derive(Default)]
struct Cache {
    slots: HashMap<Key, Slot>,
    /// Oldest first.
    queue: VecDeque<(Key, CacheReservation)>,
    bytes: usize,
    /// The latest case, if the cache has no memory for it. It is part of the limit's working set.
    overflow: Option<Key>,
    /// Whether a training loader reads the cases. An evaluation alone reads each only once.
    is_training: bool,
    validation_grids: Arc<[Grid]>,
}

impl Cache {
    /// Evicts the oldest cases until one of `bytes` fits, and enters it under `key`.
    fn reserve(&mut self, key: Key, bytes: usize, limit: &MemoryLimit) {
        if let Some(previous) = self.overflow.take() {
            self.slots.remove(&previous);
        }
        let is_useful = self.is_training || limit.get().is_none();
        loop {
            if is_useful
                && self.bytes + bytes <= CACHE_BYTES
                && let Some(reservation) = limit.reserve_cache(bytes)
            {
                self.bytes += bytes;
                return self.queue.push_back((key, reservation));
            }
            let Some((oldest, reservation)) = self.queue.pop_front() else {
                self.overflow = Some(key);
                return;
            };
            self.slots.remove(&oldest);
            self.bytes -= reservation.bytes;
        }
    }
}

impl Cases {
    /// The training and validation splits, with one cache between them.
    pub(super) fn split(entries: Vec<Entry>, labels: &[i64], format: &CaseFormat) -> [Self; 2] {
        let (val, train): (Vec<_>, _) = entries.into_iter().partition(|entry| entry.pair.val);
        let create_grid = |entry: &Entry| Grid::new(entry.size, Region::whole(entry.size), None);
        Self::share_new_cache([train, val].map(|entries| Self {
            grids: entries.iter().map(create_grid).collect(),
            entries: entries.into(),
            labels: labels.into(),
            format: Arc::new(format.clone()),
            preprocessing: Arc::default(),
            cache: Arc::default(),
            shuffle_buffer_bytes: CACHE_BYTES,
            limit: MemoryLimit::global(),
        }))
    }

    /// Returns the training and validation `splits`, with `preprocessing` applied to their cases.
    pub(super) fn apply_preprocessing(
        mut splits: [Self; 2],
        preprocessing: &ScanPreprocessing,
    ) -> Result<[Self; 2], Error> {
        let create_grid = |entry: &Entry| {
            let (region, spacing) = (entry.statistics.region, entry.statistics.spacing);
            (preprocessing.create_grid(entry.size, entry.channels, region, spacing))
                .map_err(|problem| Error::layout(entry.pair.image(), problem))
        };
        for cases in &mut splits {
            cases.grids = cases
                .entries
                .iter()
                .map(create_grid)
                .collect::<Result<_, _>>()?;
            cases.preprocessing = Arc::new(preprocessing.clone());
        }
        Ok(Self::share_new_cache(splits))
    }

    fn share_new_cache(splits: [Self; 2]) -> [Self; 2] {
        let cache = Arc::new(Mutex::new(Cache {
            validation_grids: Arc::clone(&splits[1].grids),
            ..Cache::default()
        }));
        splits.map(|cases| Self {
            cache: Arc::clone(&cache),
            ..cases
        })
    }

    /// Returns the size of each preprocessed case.
    pub(super) fn sizes(&self) -> impl Iterator<Item = Size> {
        self.grids.iter().map(|grid| *grid.size())
    }

    /// Returns the bytes of the preprocessed case at `index`.
    pub(super) fn count_bytes(&self, index: usize) -> usize {
        let (entry, grid) = (&self.entries[index], &self.grids[index]);
        if grid.is_identity() {
            return entry.bytes();
        }
        // The file's mask stays beside the resampled one.
        let bytes_per_voxel = size_of::<f32>() * entry.channels;
        entry.bytes() - voxels(entry.size) * bytes_per_voxel
            + voxels(*grid.size()) * (bytes_per_voxel + 1)
    }

    /// Enables the cache under a limit, and records the working set of training on patches of this
    /// size and of evaluating with such windows.
    pub(super) fn prepare_training(&self, patch: Size) {
        let mut cache = self.lock_cache();
        cache.is_training = true;
        for (index, entry) in self.entries.iter().enumerate() {
            // Resampling holds its input and its output, each at most the larger of the two sizes.
            let resampling_bytes = 2 * self.count_bytes(index);
            self.limit
                .record_sample(decode_bytes(entry).max(resampling_bytes));
        }
        for grid in cache.validation_grids.iter() {
            self.limit
                .record_blend(blend_bytes(grid, patch, self.labels.len()));
        }
    }

    fn lock_cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn slot(&self, index: usize) -> Slot {
        let (key, bytes) = (
            (self.entries[index].pair.val, index),
            self.count_bytes(index),
        );
        let mut cache = self.lock_cache();
        if !cache.slots.contains_key(&key) {
            cache.reserve(key, bytes, &self.limit);
        }
        cache.slots.entry(key).or_default().clone()
    }

    /// A checksum of the cases' names and sizes, in order.
    pub fn fingerprint(&self) -> u32 {
        let parts = self
            .entries
            .iter()
            .map(|entry| format!("{}{:?}", entry.pair.name, entry.size));
        crate::fingerprint::fingerprint(parts)
    }
}

impl Dataset<Arc<Case>, Error> for Cases {
    fn get(&self, index: usize) -> Result<Arc<Case>, Error> {
        let slot = self.slot(index);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(case) = &*slot {
            return Ok(case.clone());
        }
        let entry = &self.entries[index];
        let file = entry.pair.image();
        let scan = Scan::read_files(&entry.pair.images, &self.format)?;
        if (scan.size, scan.channels()) != (entry.size, entry.channels) {
            return Err(Error::layout(
                file,
                "this file has changed since the data set was opened",
            ));
        }
        let case = Case::from_scan(file, scan, &self.format, &self.preprocessing)?;
        let case = case.with_mask(&entry.pair.mask, &self.labels)?;
        Ok(slot.insert(Arc::new(case)).clone())
    }

    fn len(&self) -> usize {
        self.entries.len()
    }
}
