//! Tells a re-encoded or resized data set from another with the same file names.

use std::collections::HashMap;

use image::{RgbImage, imageops};
use serde::{Deserialize, Serialize};

use super::{ContentHash, SampleRecord};

/// The number of samples that have a thumbnail.
const THUMBNAIL_COUNT: usize = 8;
const SIDE: usize = 8;

/// The gray levels of an image at 8 × 8 pixels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Thumbnail(Box<[[u8; SIDE]; SIDE]>);

impl Thumbnail {
    pub(crate) fn new(image: &RgbImage) -> Self {
        let gray = imageops::grayscale(&imageops::thumbnail(image, SIDE as u32, SIDE as u32));
        let get_row = |y| std::array::from_fn(|x| gray[(x as u32, y as u32)][0]);
        Self(Box::new(std::array::from_fn(get_row)))
    }

    fn measure_distance(&self, other: &Self) -> u32 {
        let pairs = self.0.as_flattened().iter().zip(other.0.as_flattened());
        pairs.map(|(a, b)| u32::from(a.abs_diff(*b))).sum()
    }
}

/// Returns the indices of the `samples` that get a thumbnail. They depend on the names alone.
pub(crate) fn select_for_thumbnails(samples: &[SampleRecord]) -> Vec<usize> {
    let hash_name = |sample: &SampleRecord| ContentHash::from_bytes(sample.name.as_bytes());
    let hashes = samples.iter().map(|sample| hash_name(sample).truncate());
    let mut ranking: Vec<_> = hashes.zip(0..).collect();
    ranking.sort_unstable();
    (ranking
        .iter()
        .take(THUMBNAIL_COUNT)
        .map(|&(_, index)| index))
    .collect()
}

/// Returns whether most thumbnails of `found` show the image that `stored` has under that name:
/// they are at least three times as close to it as any other stored thumbnail is.
pub(super) fn show_same_images(stored: &[SampleRecord], found: &[SampleRecord]) -> bool {
    let [stored, found] = [stored, found].map(|samples| {
        let thumbnails = (samples.iter()).filter_map(|s| Some((&s.name, s.thumbnail.as_ref()?)));
        thumbnails.collect::<HashMap<_, _>>()
    });
    let verdicts = found.iter().filter_map(|(name, thumbnail)| {
        let original = stored.get(name)?;
        let others = stored.iter().filter(|(other, _)| *other != name);
        let nearest = others
            .map(|(_, other)| original.measure_distance(other))
            .min();
        Some(3 * original.measure_distance(thumbnail) <= nearest.unwrap_or(0))
    });
    let (same, other): (Vec<bool>, Vec<_>) = verdicts.partition(|&is_same| is_same);
    same.len() > other.len()
}
