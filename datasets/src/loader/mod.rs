//! Samples to batches.

mod cache;
pub(crate) mod limit;
pub(crate) mod mix;
pub(crate) mod order;
pub(crate) mod prefetch;
pub(crate) mod share;

use std::borrow::Cow;
use std::num::NonZeroUsize;
use std::sync::Arc;

use image::RgbImage;
use rand::Rng;

use crate::images::augment::{
    self,
    colour::{luma, standardise},
};
use crate::random::Stream;
use crate::{
    Crop, Error, ImageSize, Images, LabelledImage, MemoryLimit, Mix, Order, Share, Transform,
};
use cache::Cache;
use prefetch::{Prefetch, Workers, batches_or_error};
use share::Partition;

/// The most bytes of decoded pictures that a loader keeps, unless it is told otherwise.
const CACHE_BYTES: usize = 1 << 30;

/// Pictures of one size, with their labels.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageBatch {
    /// RGB bytes, laid out as `[labels.len(), height, width, 3]`, or one grey byte for a pixel.
    pub pixels: Vec<u8>,
    /// The class of each picture.
    pub labels: Vec<u32>,
    /// The index of each picture in its data set.
    pub samples: Vec<usize>,
    /// The height of each image in pixels, which for a square [`Transform`] is also its width.
    pub size: usize,
    /// The second classes. Every batch has them under [`Loader::with_strong`], and none otherwise.
    pub mixed: Option<Mix>,
}

/// Decodes and transforms pictures on all cores, a few batches ahead of their use.
///
/// A picture's bytes depend only on the seed, the epoch and its index in the data set, and under
/// [`Loader::with_strong`] on the batch that it is mixed in. Clones share one cache.
#[derive(Clone)]
pub struct Loader {
    images: Images,
    transform: Transform<[usize; 2]>,
    batch_size: NonZeroUsize,
    order: Order,
    share: Share,
    grey: bool,
    strong: bool,
    flip: bool,
    keep_elongated: bool,
    auto_contrast: bool,
    allows_single_sample: bool,
    cache: Arc<Cache>,
    limit: MemoryLimit,
}

impl Loader {
    /// A loader over `images`, which follows [`MemoryLimit::global`]. If that is set, a shuffled
    /// loader decodes one image for its size. Nothing else is read before [`Loader::epoch`].
    pub fn new(
        images: Images,
        transform: Transform<impl ImageSize>,
        batch_size: NonZeroUsize,
        order: Order,
    ) -> Self {
        Self {
            cache: Arc::new(Cache::new(images.len(), CACHE_BYTES)),
            images,
            transform: transform.with_explicit_shape(),
            batch_size,
            order,
            share: Share::default(),
            grey: false,
            strong: false,
            flip: false,
            keep_elongated: false,
            auto_contrast: false,
            allows_single_sample: false,
            limit: MemoryLimit::default(),
        }
        .with_memory_limit(MemoryLimit::global())
    }

    pub(crate) fn with_memory_limit(self, limit: MemoryLimit) -> Self {
        let loader = Self { limit, ..self };
        // A step is planned before the first epoch, and leaves memory for the working set.
        if loader.limit.get().is_some() && loader.order != Order::Sequential {
            let first = (!loader.images.is_empty()).then(|| loader.images.get(0));
            if let Some(Ok(item)) = first {
                loader.record_sample(&item);
                loader.record_batch(loader.batch_size.get().min(loader.images.len()));
            }
        }
        loader
    }

    /// A decoder may hold the file and a second pixel format beside the image, and augmentation
    /// two copies of the result.
    fn record_sample(&self, item: &LabelledImage) {
        self.limit
            .record_sample(3 * item.image.len() + 2 * self.result_bytes());
    }

    /// A grey batch is converted from a complete RGB one, and so takes a third more.
    fn record_batch(&self, sample_count: usize) {
        self.limit
            .record_batch(sample_count * self.result_bytes() / 3 * 4);
    }

    fn result_bytes(&self) -> usize {
        self.transform
            .validate()
            .map_or(0, |()| self.transform.bytes())
    }

    /// Whether a process's [share](Share) of a batch may be one sample where others have two. By
    /// default the epoch omits that sample, since BatchNorm cannot train on it.
    #[must_use]
    pub fn with_single_sample_batches(self, allows_single_sample: bool) -> Self {
        Self {
            allows_single_sample,
            ..self
        }
    }

    fn partition(&self) -> Partition {
        Partition {
            omits_single_sample: !self.allows_single_sample && self.order != Order::Sequential,
            ..self.share.partition(self.batch_size, self.order)
        }
    }

    /// Gives one byte for a pixel in place of three: its luma, with the weights of ITU-R BT.601.
    #[must_use]
    pub fn with_grey(self, grey: bool) -> Self {
        Self { grey, ..self }
    }

    /// Adds RandAugment and random erasing after the crop, and mixup or cutmix to each batch.
    #[must_use]
    pub fn with_strong(self, strong: bool) -> Self {
        Self { strong, ..self }
    }

    /// Mirrors half of the images horizontally, after any [`Crop`].
    #[must_use]
    pub fn with_flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Keeps all of an elongated image in view: one whose aspect ratio is over 1.6, or differs from
    /// the result's by more than that factor. [`Crop::Center`] then resizes the whole image, and a
    /// random crop shrinks it by up to an eighth on each axis and shifts it within the result.
    #[must_use]
    pub fn with_keep_elongated(self, keep_elongated: bool) -> Self {
        Self {
            keep_elongated,
            ..self
        }
    }

    /// Keeps up to `bytes` of decoded pictures in place of 1 GiB. This changes no batch. A set of
    /// over 200,000 samples is never cached.
    #[must_use]
    pub fn with_cache(self, bytes: usize) -> Self {
        let cache = Arc::new(Cache::new(self.images.len(), bytes));
        Self { cache, ..self }
    }

    /// Loads only this process's part of each batch.
    #[must_use]
    pub fn with_share(self, share: Share) -> Self {
        Self { share, ..self }
    }

    /// The numbers of the batches that are only [stand-ins](Share).
    pub fn stand_ins(&self) -> Vec<usize> {
        let sizes = self.order.batch_sizes(self.images.len(), self.batch_size);
        self.partition().stand_ins(sizes)
    }

    /// The size of each batch of an epoch, in order. All epochs are alike in this, except that
    /// [`Order::Sequential`] leaves out the files that it skips.
    pub fn batch_sizes(&self) -> Vec<usize> {
        let sizes = self.order.batch_sizes(self.images.len(), self.batch_size);
        self.partition().sizes(sizes)
    }

    /// Starts loading the batches of `epoch`, on threads that stop when the iterator is dropped.
    ///
    /// A batch with a sample that cannot be loaded is an `Err` in that batch's place. If loading
    /// cannot start, as with a [`Transform`] out of range, the only item is an `Err`.
    ///
    /// If the images [skip bad files](Images::with_skip_bad), [`Order::Shuffled`] puts the next
    /// sound sample of the set in a bad one's place, and [`Order::Sequential`] leaves it out.
    pub fn epoch(&self, epoch: usize) -> impl Iterator<Item = Result<ImageBatch, Error>> + use<> {
        self.epoch_from(epoch, 0)
    }

    /// [`Loader::epoch`] without the batches before `first_batch`, which are not loaded.
    pub fn epoch_from(
        &self,
        epoch: usize,
        first_batch: usize,
    ) -> impl Iterator<Item = Result<ImageBatch, Error>> + use<> {
        self.epoch_on(epoch, first_batch, 0)
    }

    /// [`Loader::epoch_from`] on a given number of threads, where zero means all cores.
    pub(crate) fn epoch_on(
        &self,
        epoch: usize,
        first_batch: usize,
        threads: usize,
    ) -> impl Iterator<Item = Result<ImageBatch, Error>> + use<> {
        let started = self.transform.validate().and_then(|()| {
            let loader = self.clone();
            let batches = (self.order).batches(self.images.len(), self.batch_size, epoch);
            let batches = self.partition().cut(batches, first_batch);
            self.record_batch(batches.first().map_or(0, Vec::len));
            Prefetch::start(batches, threads, &self.limit, move |workers, samples| {
                loader.batch(workers, samples, epoch)
            })
        });
        batches_or_error(started)
            .filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.labels.is_empty()))
    }

    fn batch(
        &self,
        workers: &Workers,
        samples: &[usize],
        epoch: usize,
    ) -> Result<ImageBatch, Error> {
        let (bytes, seed) = (self.transform.bytes(), self.order.seed());
        let mut pixels = vec![0; samples.len() * bytes];
        let loaded = workers.load(samples, pixels.chunks_exact_mut(bytes), |sample, place| {
            self.fill(
                sample,
                &mut Stream::Augment { epoch, sample }.rng(seed),
                place,
            )
        })?;
        for (skipped, _) in loaded
            .iter()
            .enumerate()
            .rev()
            .filter(|item| item.1.is_none())
        {
            pixels.drain(skipped * bytes..(skipped + 1) * bytes);
        }
        let (indices, labels) = loaded.into_iter().flatten().unzip();
        let mut batch = ImageBatch {
            pixels,
            labels,
            samples: indices,
            size: self.transform.size[0],
            mixed: None,
        };
        if self.strong {
            let sample = samples[0];
            let mut rng = Stream::Mix { epoch, sample }.rng(seed);
            batch.mixed = Some(mix::mix(&mut batch, self.transform.size, &mut rng));
        }
        if self.grey {
            batch.pixels = batch.pixels.as_chunks().0.iter().map(luma).collect();
        }
        Ok(batch)
    }

    /// Writes `sample` or its stand-in to `place`, and returns that one's index and label.
    fn fill(
        &self,
        sample: usize,
        rng: &mut impl Rng,
        place: &mut [u8],
    ) -> Result<Option<(usize, u32)>, Error> {
        for index in (sample..self.images.len()).chain(0..sample) {
            match self.draw(index, rng, place)? {
                Some(label) => return Ok(Some((index, label))),
                None if self.order == Order::Sequential => return Ok(None),
                None => {}
            }
        }
        let file = self.images.file(sample).unwrap_or("the data set".as_ref());
        Err(Error::decode(file, "no picture of its split can be read"))
    }

    /// Writes `sample` to `place` and returns its label, unless it is skipped.
    fn draw(
        &self,
        sample: usize,
        rng: &mut impl Rng,
        place: &mut [u8],
    ) -> Result<Option<u32>, Error> {
        let [width, height] = self.transform.dimensions();
        // A fixed crop comes out the same in every epoch, so the cache can keep the result.
        let is_fixed = !matches!(self.transform.crop, Crop::Random { .. } | Crop::Jitter);
        let cached = self.cache.get(sample);
        let _permit = cached.is_none().then(|| self.limit.acquire_decoder());
        let item = match cached {
            Some(item) => Cow::Borrowed(item),
            None => {
                let Some(mut item) = self.images.get_or_skip(sample)? else {
                    return Ok(None);
                };
                self.record_sample(&item);
                if is_fixed {
                    let mut result = RgbImage::new(width, height);
                    self.transform
                        .apply(&item.image, self.keep_elongated, rng, &mut result)?;
                    item.image = result;
                }
                self.cache.insert(sample, item, &self.limit)
            }
        };
        match is_fixed {
            true => place.copy_from_slice(&item.image),
            false => self
                .transform
                .apply(&item.image, self.keep_elongated, rng, place)?,
        }
        if self.flip {
            self.transform.flip_randomly(rng, place);
        }
        if self.auto_contrast {
            standardise(place, self.transform.size);
        }
        if self.strong {
            let mut result = RgbImage::new(width, height);
            result.copy_from_slice(place);
            augment::strong(&mut result, rng);
            place.copy_from_slice(&result);
        }
        Ok(Some(item.label))
    }

    /// Gives the middle of each picture the same brightness and contrast. See
    /// [`ImageData::auto_contrast`](crate::ImageData::auto_contrast).
    #[must_use]
    pub fn with_auto_contrast(self, auto_contrast: bool) -> Self {
        Self {
            auto_contrast,
            ..self
        }
    }

    /// Whether its batches are [mixed](ImageBatch::mixed).
    pub fn is_strong(&self) -> bool {
        self.strong
    }
}
