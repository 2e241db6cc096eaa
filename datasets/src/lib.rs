//! Files to batches. This crate knows no model and no tensor: a batch is plain bytes.
//!
//! [`ImageData`] finds the samples, a [`Transform`] brings each to one size, and a [`Loader`]
//! makes batches of them on all cores, in an order that depends on the seed alone.

#![forbid(unsafe_code)]

mod bounded;
mod error;
mod fingerprint;
mod images;
mod inputs;
mod loader;
mod random;
mod report;
mod split;
#[cfg(test)]
mod tests;
mod text;
mod volumes;
mod walk;

pub use bounded::read_bounded;
pub use burn_dataset::Dataset;
pub use error::Error;
pub use images::check::{check_images, check_images_with};
pub use images::decode::{Decoding, read_image};
pub use images::depth::PixelRange;
pub use images::set::{Images, LabelledImage, image_files};
pub use images::statistics::ImageStatistics;
pub use images::transform::{Crop, ImageSize, Interpolation, Transform};
pub use images::{ImageData, ImageOptions};
pub use inputs::{pictures_among, scans_among};
pub use loader::limit::MemoryLimit;
pub use loader::mix::Mix;
pub use loader::order::Order;
pub use loader::share::Share;
pub use loader::{ImageBatch, Loader};
pub use report::{Problem, Report};
pub use split::{Recovery, Split, SplitChecksums, SplitMode, SplitSummary};
pub use text::loader::{TokenBatch, TokenLoader};
pub use text::tokenizer::Tokenizer;
pub use text::tokens::Tokens;
pub use text::{TextData, TextOptions, check_text, check_text_with, is_text};
pub use volumes::augment::PatchAugment;
pub use volumes::blend::{Blend, Prediction};
pub use volumes::case::Case;
pub use volumes::cases::Cases;
pub use volumes::cut::PatchSize;
pub use volumes::dice::Dice;
pub use volumes::format::{CaseFormat, IgnoreLabel};
pub use volumes::intensity::Intensity;
pub use volumes::mask::IGNORED_CLASS;
pub use volumes::patches::{PatchBatch, PatchLoader};
pub use volumes::preprocessing::ScanPreprocessing;
pub use volumes::windows::Windows;
pub use volumes::{
    SegmentationData, SegmentationOptions, check_segmentation, check_segmentation_with,
    is_segmentation,
};
