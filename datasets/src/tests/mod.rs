//! Tests, and what they share. Each generates the files it reads.

mod augment;
mod bad_files;
mod case_layouts;
mod channels;
mod decode;
mod folders;
mod layouts;
mod loader;
mod mask_values;
mod masks;
mod patches;
mod pieces;
mod pixels;
mod records;
mod scans;
mod shapes;
mod splits;
mod tables;
mod text;
mod text_layouts;
mod transform;
mod tree;
mod volumes;
mod windows;

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::Error;

/// The same few cases on every run.
fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    }
}

fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

fn noise(width: u32, height: u32, seed: u64) -> RgbImage {
    let mut rng = rng(seed);
    RgbImage::from_fn(width, height, |_, _| Rgb(rng.random()))
}

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Error>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    for word in words {
        assert!(message.contains(word), "no `{word}` in: {message}");
    }
}
