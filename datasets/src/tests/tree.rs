//! Data sets on disk, made for one test.

use std::fs;
use std::path::Path;

use image::{ImageFormat, Rgb, RgbImage};
use tempfile::TempDir;

use super::encode;
use crate::{Error, ImageData, ImageOptions, Images};

/// A folder of files to open as a data set.
pub(super) struct Tree(TempDir);

impl Tree {
    /// A name that ends in `/` is a folder. The others are pictures, whose colour is their index.
    pub(super) fn new(names: &[impl AsRef<str>]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for (name, id) in names.iter().map(AsRef::as_ref).zip(0..) {
            if name.ends_with('/') {
                fs::create_dir_all(tree.0.path().join(name)).unwrap();
            } else {
                let picture = RgbImage::from_pixel(1, 1, Rgb([id; 3]));
                tree.write(name, &encode(picture, ImageFormat::Png));
            }
        }
        tree
    }

    /// The least that opens.
    pub(super) fn sound() -> Self {
        Self::new(&["train/a/0.png", "train/b/1.png", "val/b/2.png"])
    }

    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> &Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
        self
    }

    #[cfg(unix)]
    pub(super) fn link(&self, name: &str, target: impl AsRef<Path>) -> &Self {
        std::os::unix::fs::symlink(target, self.0.path().join(name)).unwrap();
        self
    }

    pub(super) fn open(&self) -> Result<ImageData, Error> {
        ImageData::open(self.0.path(), &ImageOptions::default())
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }
}

/// The colour and the label of each sample.
pub(super) fn contents(images: &Images) -> Vec<(u8, u32)> {
    (0..images.len())
        .map(|index| images.get(index).unwrap())
        .map(|item| (item.image[(0, 0)][0], item.label))
        .collect()
}

/// The options of a stored run with these classes.
pub(super) fn stored(classes: &[&str]) -> ImageOptions {
    ImageOptions {
        classes: Some(classes.iter().map(|&class| class.to_owned()).collect()),
        ..ImageOptions::default()
    }
}
