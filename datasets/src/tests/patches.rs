//! Training patches.

use std::sync::Arc;

use burn_dataset::Dataset;
use tempfile::TempDir;

use super::assert_fails;
use super::volumes::{Volume, all, decathlon};
use crate::{Cases, MemoryLimit, PatchAugment, PatchBatch, PatchLoader};

/// A case whose image is its mask.
fn case(dims: [usize; 3], label: impl Fn([usize; 3]) -> usize) -> [Volume; 2] {
    let volume = Volume::new(dims, |place| label(place) as f32);
    [volume.clone(), volume]
}

fn blocks(count: usize) -> TempDir {
    decathlon((0..count).map(|i| {
        case([16, 16, 16], |[x, y, z]| {
            usize::from(x > 4 + i && y > 3 && z < 12) * (i + 1)
        })
    }))
}

fn loader(
    cases: &Cases,
    side: usize,
    batch_size: usize,
    augment: PatchAugment,
    seed: u64,
) -> PatchLoader {
    PatchLoader::new(
        cases.clone(),
        side,
        batch_size.try_into().unwrap(),
        augment,
        seed,
    )
    .unwrap()
}

fn epochs(loader: &PatchLoader, count: usize) -> Vec<PatchBatch> {
    (0..count)
        .flat_map(|epoch| loader.epoch(epoch))
        .map(Result::unwrap)
        .collect()
}

#[test]
fn patches_depend_on_the_seed_and_the_epoch_alone() {
    let root = blocks(3);
    let cases = all(root.path()).val;
    let load = |seed, batch_size, epoch, first, threads| -> Vec<_> {
        let loader = loader(&cases, 8, batch_size, PatchAugment::Mirrored, seed);
        loader
            .epoch_on(epoch, first, threads)
            .map(Result::unwrap)
            .collect()
    };
    let expected = load(1, 5, 0, 0, 1);
    let sizes: Vec<_> = expected.iter().map(|batch| batch.samples).collect();
    assert_eq!(sizes, [5, 5, 5, 5, 4]);
    assert_eq!(
        sizes,
        loader(&cases, 8, 5, PatchAugment::None, 1).batch_sizes()
    );
    assert_eq!(load(1, 5, 0, 0, 7), expected);
    assert_eq!(load(1, 5, 0, 3, 2), expected[3..]);
    assert_eq!(load(1, 5, 0, 9, 2), []);
    assert_eq!(
        load(1, 10, 0, 0, 2)[0].values[..5 * 512],
        expected[0].values
    );
    assert_ne!(load(2, 5, 0, 0, 1), expected);
    assert_ne!(load(1, 5, 1, 0, 1), expected);
    assert_fails(
        PatchLoader::new(
            cases,
            usize::MAX,
            1.try_into().unwrap(),
            PatchAugment::None,
            0,
        ),
        &["side"],
    );
}

#[test]
fn a_small_case_is_padded_about_the_middle() {
    let root = decathlon([case([2, 4, 2], |[x, ..]| x)]);
    let batches = epochs(
        &loader(&all(root.path()).val, 4, 2, PatchAugment::None, 0),
        1,
    );
    let slices = |row: [i32; 4]| [vec![0; 16], row.repeat(8), vec![0; 16]].concat();
    let values = slices([0, -1, 1, 0])
        .into_iter()
        .map(|value| value as f32)
        .collect();
    assert_eq!(
        batches,
        [PatchBatch {
            values,
            classes: slices([0, 0, 1, 0]),
            samples: 1
        }]
    );
}

#[test]
fn half_of_the_patches_find_one_foreground_voxel() {
    let root = decathlon([case([48, 40, 36], |place| {
        usize::from(place == [40, 1, 17])
    })]);
    let batches = epochs(
        &loader(&all(root.path()).val, 6, 1, PatchAugment::None, 0),
        5,
    );
    assert_eq!(batches.len(), 5 * 64);
    let hits = batches
        .iter()
        .filter(|batch| batch.classes.contains(&1))
        .count();
    assert!((130..190).contains(&hits), "{hits}");
}

#[test]
fn augmentation_keeps_masks_on_their_images_and_sides_apart() {
    // Class 2 on the left touches class 0, and 1 is nowhere near.
    let root = decathlon([
        case([16; 3], |[x, ..]| if x < 8 { 2 } else { 0 }),
        case([2; 3], |_| 1),
    ]);
    let cases = all(root.path()).val;
    for (augment, mirrors) in [(PatchAugment::Basic, false), (PatchAugment::Mirrored, true)] {
        let batches = epochs(&loader(&cases, 16, 1, augment, 0), 30);
        let (mut mirrored, mut blended) = (0, 0);
        for PatchBatch {
            values, classes, ..
        } in batches.iter().filter(|batch| batch.classes.contains(&2))
        {
            assert!(!classes.contains(&1));
            for (value, class) in values
                .iter()
                .zip(classes)
                .filter(|(value, _)| value.abs() > 0.1)
            {
                assert_eq!(*class == 2, *value > 0.0);
            }
            mirrored += usize::from(classes[(8 * 16 + 8) * 16 + 12] == 2);
            blended += usize::from(values.iter().any(|value| (0.2..0.7).contains(value)));
        }
        assert_eq!(mirrored > 0, mirrors);
        assert!((8..23).contains(&blended), "{blended}");
    }
}

#[test]
fn a_memory_limit_evicts_cases_and_changes_no_patch() {
    let root = blocks(8);
    let load = |spare_bytes: usize| {
        let mut cases = all(root.path()).val;
        cases.limit = MemoryLimit::default();
        let loader = loader(&cases, 8, 4, PatchAugment::Basic, 0);
        cases.limit.set(cases.limit.working_set() + spare_bytes);
        let held = (0..8).map(|index| Arc::downgrade(&cases.get(index).unwrap()));
        let held: Vec<_> = held.collect();
        let alive_count: usize = held.iter().map(|case| case.strong_count()).sum();
        (alive_count, epochs(&loader, 2))
    };
    let (alive_count, expected) = load(1 << 30);
    assert_eq!(alive_count, 8);
    // A case takes 24,576 bytes, and a quarter of the limit is for decoding. The latest always stays.
    for (spare_bytes, expected_count) in [(0, 1), (100_000, 3)] {
        let (alive_count, actual) = load(spare_bytes);
        assert_eq!(alive_count, expected_count);
        assert!(actual == expected, "{spare_bytes} bytes");
    }
}

#[test]
fn cases_beyond_the_shuffle_buffer_come_in_groups() {
    let root = blocks(8);
    let mut cases = all(root.path()).val;
    // Four cases fit, so a group has two.
    cases.shuffle_buffer_bytes = 100_000;
    for batch in epochs(&loader(&cases, 8, 16, PatchAugment::None, 0), 2) {
        assert_eq!(
            (1..=8)
                .filter(|class| batch.classes.contains(class))
                .count(),
            2
        );
    }
}
