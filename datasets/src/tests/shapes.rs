use std::collections::HashSet;

use crate::ImageData;

#[test]
fn the_splits_are_balanced_and_share_no_picture() {
    let data = ImageData::shapes(0);
    assert_eq!(data.classes, ["circle", "cross", "square", "triangle"]);
    let mut seen = HashSet::new();
    for (images, per_class) in [(data.train, 256), (data.val, 64)] {
        let mut counts = [0; 4];
        for item in (0..images.len()).map(|index| images.get(index).unwrap()) {
            counts[item.label as usize] += 1;
            assert_eq!(item.image.dimensions(), (32, 32));
            assert!(seen.insert(item.image.into_raw()));
        }
        assert_eq!(counts, [per_class; 4]);
        assert_eq!(images.class_counts(5), [&counts[..], &[0]].concat());
    }
}

#[test]
fn the_seed_decides_the_pictures() {
    let picture = |seed| ImageData::shapes(seed).train.get(5).unwrap();
    assert_eq!(picture(1), picture(1));
    assert_ne!(picture(1), picture(2));
}

#[test]
fn a_picture_shows_its_class() {
    // The share of its bounding box that each shape fills.
    let fills = [0.7..0.9, 0.4..0.65, 1.0..1.01, 0.45..0.65];
    let images = ImageData::shapes(0).val;
    for item in (0..images.len()).map(|index| images.get(index).unwrap()) {
        let (xs, ys): (Vec<u32>, Vec<u32>) = (item.image.enumerate_pixels())
            .filter_map(|(x, y, pixel)| (pixel[0] > 80).then_some((x, y)))
            .unzip();
        let extent = |v: &[u32]| v.iter().max().unwrap() - v.iter().min().unwrap() + 1;
        let fill = xs.len() as f64 / f64::from(extent(&xs) * extent(&ys));
        let label = item.label as usize;
        assert!(fills[label].contains(&fill), "class {label} fills {fill}");
    }
}
