//! One image as a model sees it, and the way back from classes to a file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::foreground::{Foreground, Region};
use super::grid::Grid;
use super::intensity::standardize;
use super::mask::{IGNORED_CLASS, MAX_LABELS};
use super::scan::Scan;
use super::{Size, voxels};
use crate::{CaseFormat, Error, ScanPreprocessing};

/// The most voxels of a class that patches are aimed at.
const SPOTS: usize = 256;

/// What the spots of one class take at most.
pub(super) const SPOT_BYTES: usize = SPOTS * size_of::<usize>();

/// A preprocessed image, with its mask if it has one.
///
/// A volume's axes run towards superior, anterior and right, however its file stores them. A 2D
/// image's run down and right. [`shape`](Self::shape), [`values`](Self::values) and
/// [`classes`](Self::classes) are those after cropping and resampling, and the methods that start
/// with `input_` use the grid of the file.
#[derive(Clone)]
pub struct Case {
    file: PathBuf,
    format: CaseFormat,
    /// The geometry of the file. Its values have moved to `values`.
    pub(super) scan: Scan,
    pub(super) grid: Grid,
    values: Vec<f32>,
    classes: Option<Vec<u8>>,
    /// The mask on the file's grid, if that is another one.
    input_classes: Option<Vec<u8>>,
    /// Whether the data set has so many labels that [`IGNORED_CLASS`] is one of them.
    has_max_labels: bool,
    /// For each foreground class that occurs, the offsets of voxels spread over it.
    pub(super) spots: Vec<Vec<usize>>,
}

impl Case {
    /// Reads an image that has no mask, with the default format and preprocessing.
    ///
    /// # Errors
    ///
    /// If the file is unreadable, truncated or over the limits.
    pub fn read(file: &Path) -> Result<Self, Error> {
        Self::read_with(file, &CaseFormat::default(), &ScanPreprocessing::default())
    }

    /// As [`read`](Self::read), with the `format` and `preprocessing` that a model was trained with.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read), or if `preprocessing` is for another number of channels.
    pub fn read_with(
        file: &Path,
        format: &CaseFormat,
        preprocessing: &ScanPreprocessing,
    ) -> Result<Self, Error> {
        Self::from_scan(file, Scan::read(file, format)?, format, preprocessing)
    }

    pub(super) fn from_scan(
        file: &Path,
        mut scan: Scan,
        format: &CaseFormat,
        preprocessing: &ScanPreprocessing,
    ) -> Result<Self, Error> {
        let (size, channel_count) = (scan.size, scan.channels());
        let mut values = std::mem::take(&mut scan.values);
        let intensities = &preprocessing.intensities;
        let foreground = (preprocessing.crops_margin || !intensities.is_empty())
            .then(|| Foreground::detect(&values, size));
        let region = foreground
            .as_ref()
            .map_or(Region::whole(size), |it| it.region);
        let grid = (preprocessing.create_grid(size, channel_count, region, scan.spacing()))
            .map_err(|problem| Error::layout(file, problem))?;
        for (channel, values) in values.chunks_exact_mut(voxels(size)).enumerate() {
            match intensities.get(channel).zip(foreground.as_ref()) {
                Some((intensity, foreground)) => intensity.normalize(values, foreground, channel),
                None => standardize(values),
            }
        }
        Ok(Self {
            file: file.to_owned(),
            format: format.clone(),
            scan,
            grid,
            values: grid.transform_image(values),
            classes: None,
            input_classes: None,
            has_max_labels: false,
            spots: Vec::new(),
        })
    }

    pub(super) fn with_mask(mut self, file: &Path, labels: &[i64]) -> Result<Self, Error> {
        let classes = self.scan.read_classes(file, labels, &self.format)?;
        self.input_classes = (!self.grid.is_identity()).then(|| classes.clone());
        self.has_max_labels = labels.len() == MAX_LABELS;
        let classes = self.grid.transform_mask(classes);
        self.spots = select_spots(&classes, |class| class > 0 && !self.is_ignored(class));
        self.classes = Some(classes);
        Ok(self)
    }

    /// The image's file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The length of each of the two or three axes, slowest first.
    pub fn shape(&self) -> &[usize] {
        &self.grid.size()[3 - self.scan.axes()..]
    }

    /// The number of channels.
    pub fn channels(&self) -> usize {
        self.values.len() / voxels(self.size())
    }

    /// The normalized image, `[channels, shape..]`.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The class of each voxel of [`shape`](Self::shape), if there is a mask.
    pub fn classes(&self) -> Option<&[u8]> {
        self.classes.as_deref()
    }

    /// The shape before cropping and resampling, which is that of a prediction.
    pub fn input_shape(&self) -> &[usize] {
        &self.scan.size[3 - self.scan.axes()..]
    }

    /// The class of each voxel of [`input_shape`](Self::input_shape), if there is a mask.
    pub fn input_classes(&self) -> Option<&[u8]> {
        self.input_classes.as_deref().or(self.classes())
    }

    /// Resamples one `channel` of [`values`](Self::values) back to [`input_shape`](Self::input_shape).
    ///
    /// # Panics
    ///
    /// If `channel` is not below [`channels`](Self::channels).
    pub fn restore_channel(&self, channel: usize) -> Vec<f32> {
        let length = voxels(self.size());
        (self.grid).restore_channel(self.values[channel * length..][..length].to_vec())
    }

    /// Returns whether `class`, in this case's mask, marks a voxel of the ignore label.
    pub fn is_ignored(&self, class: u8) -> bool {
        class == IGNORED_CLASS && !self.has_max_labels
    }

    /// The file that [`Case::write_mask`] makes in `directory` for a case of the default format.
    pub fn mask_path(file: &Path, directory: &Path) -> PathBuf {
        directory.join(CaseFormat::default().get_mask_name(file))
    }

    /// Writes the `labels` of `classes`, one for each voxel of [`input_shape`](Self::input_shape), as
    /// a mask with the shape, affine and orientation of the image's file. It creates `directory` if
    /// necessary, and returns the new file.
    ///
    /// # Errors
    ///
    /// If that file exists or cannot be written, or if `classes` do not fit the case or `labels`.
    pub fn write_mask(
        &self,
        classes: &[u8],
        labels: &[i64],
        directory: &Path,
    ) -> Result<PathBuf, Error> {
        let path = directory.join(self.format.get_mask_name(&self.file));
        let write = || {
            if classes.len() != voxels(self.scan.size)
                || classes
                    .iter()
                    .any(|&class| usize::from(class) >= labels.len())
            {
                return Err(io::Error::other(
                    "the classes do not fit the image and the labels",
                ));
            }
            let bytes = self
                .scan
                .encode_mask(classes, labels, &self.format, &path)?;
            fs::create_dir_all(directory)?;
            let mut file = File::create_new(&path)?;
            // A partial mask would block the next attempt.
            file.write_all(&bytes)
                .inspect_err(|_| drop(fs::remove_file(&path)))
        };
        match write() {
            Ok(()) => Ok(path),
            Err(_) if path.exists() => Err(Error::layout(
                &path,
                "this file exists, and a mask never replaces one",
            )),
            Err(cause) => Err(Error::layout(
                &path,
                format!("cannot write the mask: {cause}"),
            )),
        }
    }

    pub(super) fn size(&self) -> Size {
        *self.grid.size()
    }
}

fn select_spots(classes: &[u8], is_foreground: impl Fn(u8) -> bool) -> Vec<Vec<usize>> {
    let mut counts = [0; MAX_LABELS];
    for run in classes.chunk_by(u8::eq) {
        counts[usize::from(run[0])] += run.len();
    }
    let mut seen = [0; MAX_LABELS];
    let mut spots = vec![Vec::new(); MAX_LABELS];
    for (offset, &class) in classes
        .iter()
        .enumerate()
        .filter(|(_, class)| is_foreground(**class))
    {
        let class = usize::from(class);
        if seen[class] * SPOTS >= spots[class].len() * counts[class] {
            spots[class].push(offset);
        }
        seen[class] += 1;
    }
    spots.retain(|spots| !spots.is_empty());
    spots.shrink_to_fit();
    spots
}
