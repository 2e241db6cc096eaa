//! Files that hold many pictures of one size, uncompressed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::{Rgb, RgbImage};

use super::Part;
use crate::Error;
use crate::images::set::{Origin, Sample};

/// The most bytes of records in one file, which is held in memory.
const MAX_BYTES: u64 = 8 << 30;

/// Records of `prefix` bytes, and then a plane of grey or three planes of red, green and blue.
pub(in crate::images) struct Records {
    pub file: PathBuf,
    pub(super) bytes: Vec<u8>,
    pub(super) prefix: usize,
    pub(super) planes: usize,
    pub(super) size: [u32; 2],
}

impl Records {
    /// The longer side of a picture.
    pub(in crate::images) fn side(&self) -> usize {
        self.size[0].max(self.size[1]) as usize
    }

    /// Returns the planes of the record at `index`.
    pub(in crate::images) fn get_pixels(&self, index: usize) -> &[u8] {
        let byte_count = self.planes * self.size[0] as usize * self.size[1] as usize;
        &self.bytes[index * (self.prefix + byte_count) + self.prefix..][..byte_count]
    }

    pub(in crate::images) fn picture(&self, index: usize) -> RgbImage {
        let [width, height] = self.size;
        let area = width as usize * height as usize;
        let pixels = self.get_pixels(index);
        let planes = [0, 1, 2].map(|channel| &pixels[channel % self.planes * area..]);
        RgbImage::from_fn(width, height, |x, y| {
            Rgb(planes.map(|plane| plane[(y * width + x) as usize]))
        })
    }

    /// Adds each record to `part`, in the class that `name` gives its number.
    pub(super) fn add_to(self, part: &mut Part, numbers: &[u8], name: impl Fn(u8) -> String) {
        let records = Arc::new(self);
        let mut labels = HashMap::new();
        for (index, &number) in numbers.iter().enumerate() {
            let label = *labels.entry(number).or_insert_with(|| {
                let name = name(number);
                let known = part.classes.iter().position(|class| class.name == name);
                known.map_or_else(|| part.add_class(&name, &records.file), |at| at as u32)
            });
            let origin = Origin::Record(records.clone(), index);
            part.samples.push(Sample { origin, label });
        }
    }
}

/// Refuses more `bytes` than are worth holding in memory.
pub(super) fn check_length(file: &Path, bytes: u64) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        let problem = format!("{bytes} bytes of records are over {} GiB", MAX_BYTES >> 30);
        return Err(Error::decode(file, problem));
    }
    Ok(())
}
