use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use burn_dataset::Dataset;
use proptest::prelude::*;

use super::{assert_fails, noise, seeded};
use crate::{
    Crop, Error, ImageBatch, Images, Interpolation, LabelledImage, Loader, MemoryLimit, Order,
    Share, Transform,
};

const SHUFFLED: Order = Order::Shuffled { seed: 7 };
const TRANSFORM: Transform = Transform {
    size: 4,
    crop: Crop::Random { flip: true },
    interpolation: Interpolation::Bilinear,
};

/// Copies of one picture, labelled with their index, and a hook that runs before each is read.
struct Numbered<F>(usize, F);

impl<F: Fn(usize) -> Result<(), Error> + Send + Sync> Dataset<LabelledImage, Error>
    for Numbered<F>
{
    fn get(&self, index: usize) -> Result<LabelledImage, Error> {
        self.1(index)?;
        let (image, label) = (noise(12, 10, 0), index as u32);
        Ok(LabelledImage { image, label })
    }

    fn len(&self) -> usize {
        self.0
    }
}

fn hooked(
    samples: usize,
    batch_size: usize,
    order: Order,
    hook: impl Fn(usize) -> Result<(), Error> + Send + Sync + 'static,
) -> Loader {
    let images = Images::new(Numbered(samples, hook));
    let batch_size = NonZeroUsize::new(batch_size).unwrap();
    Loader::new(images, TRANSFORM, batch_size, order)
}

fn loader(samples: usize, batch_size: usize, order: Order) -> Loader {
    hooked(samples, batch_size, order, |_| Ok(()))
}

/// A shuffled loader, and how many pictures it has read.
fn counted(samples: usize, batch_size: usize) -> (Loader, Arc<AtomicUsize>) {
    let reads = Arc::new(AtomicUsize::new(0));
    let counter = reads.clone();
    let count = move |_| {
        counter.fetch_add(1, SeqCst);
        Ok(())
    };
    (hooked(samples, batch_size, SHUFFLED, count), reads)
}

fn batches(epoch: impl Iterator<Item = Result<ImageBatch, Error>>) -> Vec<ImageBatch> {
    epoch.map(Result::unwrap).collect()
}

/// The label and the bytes of each sample, in the order they came.
fn samples(epoch: impl Iterator<Item = Result<ImageBatch, Error>>) -> Vec<(u32, Vec<u8>)> {
    let mut samples = Vec::new();
    for batch in epoch.map(Result::unwrap) {
        let pictures = batch.pixels.chunks(TRANSFORM.bytes()).map(Vec::from);
        samples.extend(batch.labels.into_iter().zip(pictures));
    }
    samples
}

#[test]
fn training_avoids_a_last_batch_of_one() {
    assert_eq!(loader(9, 4, SHUFFLED).batch_sizes(), [4, 3, 2]);
    assert_eq!(loader(4, 3, SHUFFLED).batch_sizes(), [2, 2]);
    assert_eq!(loader(10, 4, SHUFFLED).batch_sizes(), [4, 4, 2]);
    assert_eq!(loader(3, 2, SHUFFLED).batch_sizes(), [2]);
    assert_eq!(loader(5, 2, SHUFFLED).batch_sizes(), [2, 2]);
    assert_eq!(loader(1, 4, SHUFFLED).batch_sizes(), [1]);
    assert_eq!(loader(9, 4, Order::Sequential).batch_sizes(), [4, 4, 1]);
}

#[test]
fn bytes_depend_on_neither_threads_nor_batch_size() {
    let expected = samples(loader(30, 4, SHUFFLED).epoch_on(2, 0, 1));
    for (batch_size, threads) in [(4, 2), (4, 9), (1, 3), (30, 3)] {
        let epoch = loader(30, batch_size, SHUFFLED).epoch_on(2, 0, threads);
        assert_eq!(samples(epoch), expected);
    }
}

#[test]
fn seed_epoch_and_sample_each_change_the_draw() {
    let draw = |seed, epoch| {
        let mut samples = samples(loader(30, 4, Order::Shuffled { seed }).epoch(epoch));
        let order: Vec<u32> = samples.iter().map(|sample| sample.0).collect();
        samples.sort();
        (order, samples)
    };
    let (order, crops) = draw(0, 0);
    assert_ne!(crops[0].1, crops[1].1);
    for (other_order, other_crops) in [draw(1, 0), draw(0, 1)] {
        assert_ne!(order, other_order);
        assert_ne!(crops, other_crops);
    }
}

#[test]
fn errors_and_panics_do_not_shorten_the_epoch() {
    let loader = hooked(8, 2, Order::Sequential, |index| match index {
        2 | 3 => Err(Error::decode(format!("{index}.png").as_ref(), "broken")),
        5 => panic!("a bug"),
        _ => Ok(()),
    });
    let batches: Vec<_> = loader.epoch(0).collect();
    let [first, error, panic, last] = batches.try_into().unwrap();
    assert_eq!(first.unwrap().labels, [0, 1]);
    assert_fails(error, &["2.png", "broken"]);
    assert_fails(panic, &["sample 5", "a bug"]);
    assert_eq!(last.unwrap().labels, [6, 7]);
}

#[test]
fn a_transform_out_of_range_is_an_error() {
    let center = |fraction| Crop::Center { fraction };
    for (size, crop, word) in [
        (0, Crop::Whole, "size"),
        (usize::MAX, Crop::Whole, "size"),
        (4, center(0.0), "fraction"),
        (4, center(1.5), "fraction"),
        (4, center(f32::NAN), "fraction"),
    ] {
        let mut transform = TRANSFORM;
        (transform.size, transform.crop) = (size, crop);
        let images = Images::new(Numbered(1, |_| Ok(())));
        let loader = Loader::new(images, transform, NonZeroUsize::MIN, SHUFFLED);
        assert_fails(loader.epoch(0).next().unwrap(), &[word]);
    }
}

#[test]
fn reading_ahead_is_bounded_and_ends_on_drop() {
    let (loader, reads) = counted(1000, 10);
    let mut epoch = loader.epoch_on(0, 0, 2);
    drop(loader);
    epoch.next().unwrap().unwrap();
    std::thread::sleep(Duration::from_millis(50));
    drop(epoch);
    assert!(reads.load(SeqCst) <= 40);
    assert_eq!(Arc::strong_count(&reads), 1, "a thread holds the data set");
}

#[test]
fn all_threads_work_whether_batches_are_few_or_small() {
    const THREADS: usize = 6;
    for batch_size in [1, THREADS] {
        let (arrived, arrival) = (Mutex::new(0), Condvar::new());
        let meet = move |_| {
            let mut count = arrived.lock().unwrap();
            *count += 1;
            arrival.notify_all();
            let patience = Duration::from_secs(20);
            let wait = arrival.wait_timeout_while(count, patience, |count| *count < THREADS);
            assert!(!wait.unwrap().1.timed_out(), "a thread stayed idle");
            Ok(())
        };
        let epoch = hooked(THREADS, batch_size, SHUFFLED, meet).epoch_on(0, 0, THREADS);
        assert_eq!(samples(epoch).len(), THREADS);
    }
}

#[test]
fn resuming_gives_the_same_batches_and_loads_no_earlier_one() {
    let whole = batches(loader(30, 4, SHUFFLED).with_strong(true).epoch_on(3, 0, 1));
    for (first, left) in [(0, 30), (5, 10), (8, 0), (99, 0)] {
        let (loader, reads) = counted(30, 4);
        let rest = batches(loader.with_strong(true).epoch_on(3, first, 5));
        assert_eq!(rest, whole[first.min(8)..]);
        assert_eq!(reads.load(SeqCst), left);
    }
}

#[test]
fn the_cache_keeps_what_fits_and_changes_no_byte() {
    const PICTURE: usize = 12 * 10 * 3;
    let expected = batches(loader(10, 4, SHUFFLED).with_cache(0).epoch(1));
    for (bytes, read_again) in [(0, 10), (4 * PICTURE - 1, 7), (10 * PICTURE, 0)] {
        let (loader, reads) = counted(10, 4);
        let loader = loader.with_cache(bytes);
        batches(loader.epoch(0));
        assert_eq!(batches(loader.epoch(1)), expected);
        assert_eq!(reads.load(SeqCst), 10 + read_again);
    }
}

#[test]
fn a_memory_limit_bounds_caching_prefetching_and_decoding_and_changes_no_byte() {
    let expected = batches(loader(40, 4, SHUFFLED).epoch(1));
    let [reads, active, max_active] = [(); 3].map(|()| Arc::new(AtomicUsize::new(0)));
    let counters = (reads.clone(), max_active.clone());
    let count = move |_| {
        counters.0.fetch_add(1, SeqCst);
        counters
            .1
            .fetch_max(active.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_micros(300));
        active.fetch_sub(1, SeqCst);
        Ok(())
    };
    let limit = MemoryLimit::default();
    let loader = hooked(40, 4, SHUFFLED, count).with_memory_limit(limit.clone());
    limit.set(0);

    let mut epoch = loader.epoch_on(1, 0, 8);
    let first = epoch.next().unwrap();
    std::thread::sleep(Duration::from_millis(50));
    assert!(
        reads.load(SeqCst) <= 8,
        "one batch is taken, and one is prefetched"
    );
    assert_eq!(batches([first].into_iter().chain(epoch)), expected);
    assert_eq!((reads.load(SeqCst), max_active.load(SeqCst)), (40, 1));

    // An image has 360 bytes, and the cache gets at least half of what the working set leaves.
    for (spare_bytes, expected_reads) in [(0, 40..=40), (4000, 32..=36), (100_000, 0..=0)] {
        limit.set(limit.working_set() + spare_bytes);
        batches(loader.epoch_on(0, 0, 8));
        reads.store(0, SeqCst);
        assert_eq!(batches(loader.epoch_on(1, 0, 8)), expected);
        assert!(
            expected_reads.contains(&reads.load(SeqCst)),
            "{reads:?} in {spare_bytes} bytes"
        );
    }
}

#[test]
fn a_cached_square_is_not_changed_by_augmentation() {
    let transform = Transform {
        crop: Crop::Whole,
        ..TRANSFORM
    };
    let images = Images::new(Numbered(20, |_| Ok(())));
    let loader = Loader::new(images, transform, NonZeroUsize::MAX, SHUFFLED).with_strong(true);
    batches(loader.epoch(0));
    assert_eq!(
        batches(loader.epoch(1)),
        batches(loader.with_cache(0).epoch(1))
    );
}

#[test]
fn batches_are_mixed_under_strong_augmentation_alone() {
    for strong in [false, true] {
        for batch in batches(
            loader(9, 2, SHUFFLED)
                .with_strong(strong)
                .with_grey(true)
                .epoch(0),
        ) {
            assert_eq!(batch.pixels.len(), 16 * batch.labels.len());
            assert_eq!(
                batch.mixed.map(|mix| mix.labels.len()),
                strong.then_some(batch.labels.len())
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_sample_repeats_and_no_batch_exceeds_the_batch_size(count in 0..40u32, batch_size in 1..12usize, seed: Option<u64>) {
        let order = seed.map_or(Order::Sequential, |seed| Order::Shuffled { seed });
        let loader = loader(count as usize, batch_size, order);
        let batches: Vec<_> = loader.epoch(0).map(Result::unwrap).collect();

        let sizes: Vec<_> = batches.iter().map(|batch| batch.labels.len()).collect();
        prop_assert!(sizes.iter().all(|size| (1..=batch_size).contains(size)));
        prop_assert_eq!(sizes, loader.batch_sizes());
        let mut labels: Vec<_> = batches.into_iter().flat_map(|batch| batch.labels).collect();
        if seed.is_some() {
            labels.sort();
        }
        let omitted_count = u32::from(seed.is_some() && batch_size == 2 && count > 1) * (count % 2);
        prop_assert!(labels.is_sorted_by(|a, b| a < b) && labels.iter().all(|&label| label < count));
        prop_assert_eq!(labels.len() as u32, count - omitted_count);
    }
}

#[test]
fn grey_pixels_are_the_luma_of_the_coloured_ones() {
    let loader = hooked(3, 3, SHUFFLED, |_| Ok(()));
    let pixels = |loader: Loader| loader.epoch(0).next().unwrap().unwrap().pixels;
    let (grey, coloured) = (pixels(loader.clone().with_grey(true)), pixels(loader));
    assert_eq!(3 * grey.len(), coloured.len());
    for (grey, rgb) in grey.into_iter().zip(coloured.chunks(3)) {
        let terms = rgb.iter().zip([0.299, 0.587, 0.114]);
        let luma: f64 = terms.map(|(&byte, weight)| f64::from(byte) * weight).sum();
        assert!((f64::from(grey) - luma).abs() < 0.501, "{grey} for {rgb:?}");
    }
}

#[test]
fn auto_contrast_makes_a_dim_picture_look_like_a_bright_one() {
    struct Lit;
    impl Dataset<LabelledImage, Error> for Lit {
        fn get(&self, index: usize) -> Result<LabelledImage, Error> {
            let (offset, gain) = [(3, 1), (40, 4)][index];
            let level = |x, y| image::Rgb([offset + gain * (x * 4 + y) as u8; 3]);
            Ok(LabelledImage {
                image: image::RgbImage::from_fn(4, 4, level),
                label: 0,
            })
        }

        fn len(&self) -> usize {
            2
        }
    }
    let transform = Transform {
        crop: Crop::Whole,
        ..TRANSFORM
    };
    let loader = Loader::new(
        Images::new(Lit),
        transform,
        NonZeroUsize::MIN,
        Order::Sequential,
    );
    // The middle four are 5, 6, 9 and 10.
    let level =
        |at: u8| (128.0 + (f32::from(at % 4 * 4 + at / 4) - 7.5) * 51.0 / 4.25f32.sqrt()) as u8;
    let want: Vec<_> = (0..16).map(level).collect();
    let batches: Vec<_> = loader
        .with_grey(true)
        .with_auto_contrast(true)
        .epoch(0)
        .map(|batch| batch.unwrap().pixels)
        .collect();
    assert_eq!(batches, [want.clone(), want]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn shares_add_up_to_the_batches_of_one_process(
        samples in 1..40usize,
        each in 1..5usize,
        ranks in 1..5usize,
        shuffled: bool,
        allows_single_sample: bool,
    ) {
        let order = if shuffled { SHUFFLED } else { Order::Sequential };
        let whole = loader(samples, each * ranks, order).with_single_sample_batches(allows_single_sample);
        let keeps_pairs = shuffled && !allows_single_sample;
        let load = |loader: &Loader| loader.epoch(1).map(Result::unwrap).collect::<Vec<_>>();
        let wanted = load(&whole);
        let mut joined = vec![(Vec::new(), Vec::new()); wanted.len()];
        for rank in 0..ranks {
            let share = whole.clone().with_share(Share::new(rank, ranks));
            let (batches, stand_ins) = (load(&share), share.stand_ins());
            let sizes: Vec<_> = batches.iter().map(|batch| batch.labels.len()).collect();
            prop_assert_eq!(&sizes, &share.batch_sizes());
            prop_assert!(!shuffled || sizes.len() == wanted.len());
            prop_assert!(!(keeps_pairs && each > 1 && samples > 1 && sizes.contains(&1)));
            prop_assert!(sizes.iter().all(|&size| size <= each));
            for (number, batch) in batches.into_iter().enumerate() {
                if !stand_ins.contains(&number) {
                    joined[number].0.extend(batch.samples);
                    joined[number].1.extend(batch.pixels);
                }
            }
        }
        let expected = wanted.into_iter().map(|ImageBatch { samples, pixels, .. }| {
            let is_odd = samples.len() > 1 && samples.len() % 2 == 1;
            let count = samples.len() - usize::from(keeps_pairs && each == 2 && is_odd);
            (samples[..count].to_vec(), pixels[..count * TRANSFORM.bytes()].to_vec())
        });
        prop_assert_eq!(joined, expected.collect::<Vec<_>>());
    }
}
