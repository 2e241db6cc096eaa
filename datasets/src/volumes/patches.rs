//! Cases to batches of training patches.

use std::iter::repeat_n;
use std::num::NonZeroUsize;

use burn_dataset::Dataset;
use rand::seq::SliceRandom;

use super::cut::{PatchSize, resolve_patch};
use super::{Size, voxels};
use crate::loader::prefetch::{Prefetch, Workers, batches_or_error};
use crate::loader::share::Partition;
use crate::random::Stream;
use crate::{Cases, Error, Order, PatchAugment, Share};

/// The most patches of a case in an epoch.
const MAX_PATCHES: usize = 64;

/// Patches of one size, with their masks.
#[derive(Clone, Debug, PartialEq)]
pub struct PatchBatch {
    /// `[samples, channels, patch..]`.
    pub values: Vec<f32>,
    /// `[samples, patch..]`.
    pub classes: Vec<i32>,
    /// The patches in this batch.
    pub samples: usize,
}

/// Cuts random patches on all cores, a few batches ahead of their use.
///
/// In an epoch a case gives as many patches as it has room for, from 1 to 64. A patch depends only
/// on the seed, the epoch and its number.
#[derive(Clone)]
pub struct PatchLoader {
    cases: Cases,
    channels: usize,
    patch: Size,
    batch_size: NonZeroUsize,
    augment: PatchAugment,
    seed: u64,
    share: Share,
    /// The patches of each case in an epoch.
    counts: Vec<usize>,
}

impl PatchLoader {
    /// Creates a loader of patches of size `patch`. Nothing is read before [`PatchLoader::epoch`].
    ///
    /// # Errors
    ///
    /// If there is no case, or if a batch would be empty or over 2,000 million values.
    pub fn new(
        cases: Cases,
        patch: impl Into<PatchSize>,
        batch_size: NonZeroUsize,
        augment: PatchAugment,
        seed: u64,
    ) -> Result<Self, Error> {
        let first = cases
            .entries
            .first()
            .ok_or_else(|| Error::Invalid("no case to cut patches from".into()))?;
        let channels = first.channels;
        let patch = resolve_patch(
            patch.into(),
            first.axes,
            channels.saturating_mul(batch_size.get()),
        )?;
        let count = |size: Size| {
            let room: f64 = (0..3)
                .map(|i| (size[i] as f64 / patch[i] as f64).max(1.0))
                .product();
            (room.round() as usize).min(MAX_PATCHES)
        };
        let counts = cases.sizes().map(count).collect();
        cases.prepare_training(patch);
        Ok(Self {
            cases,
            channels,
            patch,
            batch_size,
            augment,
            seed,
            share: Share::default(),
            counts,
        })
    }

    /// Loads only this process's part of each batch.
    #[must_use]
    pub fn with_share(self, share: Share) -> Self {
        Self { share, ..self }
    }

    /// The numbers of the batches that are only [stand-ins](Share).
    pub fn stand_ins(&self) -> Vec<usize> {
        self.partition().stand_ins(self.whole_sizes())
    }

    /// The size of each batch of an epoch, in order. All epochs are alike in this.
    pub fn batch_sizes(&self) -> Vec<usize> {
        self.partition().sizes(self.whole_sizes())
    }

    fn partition(&self) -> Partition {
        self.share.partition(self.batch_size, self.shuffled())
    }

    fn shuffled(&self) -> Order {
        Order::Shuffled { seed: self.seed }
    }

    fn whole_sizes(&self) -> Vec<usize> {
        (self.shuffled()).batch_sizes(self.counts.iter().sum(), self.batch_size)
    }

    /// Starts loading the batches of `epoch`, on threads that stop when the iterator is dropped.
    /// A batch with a case that cannot be read is an `Err` in that batch's place.
    pub fn epoch(&self, epoch: usize) -> impl Iterator<Item = Result<PatchBatch, Error>> + use<> {
        self.epoch_from(epoch, 0)
    }

    /// [`PatchLoader::epoch`] without the batches before `first_batch`, which are not loaded.
    pub fn epoch_from(
        &self,
        epoch: usize,
        first_batch: usize,
    ) -> impl Iterator<Item = Result<PatchBatch, Error>> + use<> {
        self.epoch_on(epoch, first_batch, 0)
    }

    /// [`PatchLoader::epoch_from`] on a given number of threads, where zero means all cores.
    pub(crate) fn epoch_on(
        &self,
        epoch: usize,
        first_batch: usize,
        threads: usize,
    ) -> impl Iterator<Item = Result<PatchBatch, Error>> + use<> {
        let (loader, order) = (self.clone(), self.order(epoch));
        let batches = self.shuffled().split(0..order.len(), self.batch_size);
        let batches = self.partition().cut(batches, first_batch);
        let (limit, sample_count) = (&self.cases.limit, batches.first().map_or(0, Vec::len));
        limit.record_batch(
            sample_count * (self.channels + 1) * voxels(self.patch) * size_of::<f32>(),
        );
        let started = Prefetch::start(batches, threads, limit, move |workers, samples| {
            loader.batch(workers, samples, &order, epoch)
        });
        batches_or_error(started)
    }

    /// The case of each patch. Cases that exceed the shuffle buffer come in groups that fill half
    /// of it, so that a cache of that size decodes each about once in an epoch. The order does not
    /// depend on the cache's actual size.
    fn order(&self, epoch: usize) -> Vec<usize> {
        let mut rng = Stream::Shuffle { epoch }.rng(self.seed);
        let mut cases: Vec<_> = (0..self.cases.len())
            .map(|index| (index, self.cases.count_bytes(index)))
            .collect();
        cases.shuffle(&mut rng);
        let buffer_bytes = self.cases.shuffle_buffer_bytes;
        let all_fit = cases.iter().map(|(_, bytes)| bytes).sum::<usize>() <= buffer_bytes;
        let (mut order, mut group, mut filled) = (Vec::new(), 0, 0);
        for (case, bytes) in cases {
            if !all_fit && filled + bytes > buffer_bytes / 2 {
                order[group..].shuffle(&mut rng);
                (group, filled) = (order.len(), 0);
            }
            order.extend(repeat_n(case, self.counts[case]));
            filled += bytes;
        }
        order[group..].shuffle(&mut rng);
        order
    }

    fn batch(
        &self,
        workers: &Workers,
        samples: &[usize],
        order: &[usize],
        epoch: usize,
    ) -> Result<PatchBatch, Error> {
        let area = voxels(self.patch);
        let mut values = vec![0.0; samples.len() * self.channels * area];
        let mut classes = vec![0; samples.len() * area];
        let places = values
            .chunks_exact_mut(self.channels * area)
            .zip(classes.chunks_exact_mut(area));
        workers.load(samples, places, |sample, (values, classes)| {
            // A case that the cache evicts stays in memory until its patch is cut.
            let _permit = self.cases.limit.acquire_decoder();
            let case = self.cases.get(order[sample])?;
            let mut rng = Stream::Augment { epoch, sample }.rng(self.seed);
            self.augment
                .cut(&case, self.patch, &mut rng, values, classes);
            Ok(())
        })?;
        Ok(PatchBatch {
            values,
            classes,
            samples: samples.len(),
        })
    }

    /// The channels of a patch.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The size of a patch.
    pub fn patch_size(&self) -> PatchSize {
        PatchSize(self.patch)
    }
}
