//! Image classification data.

pub(crate) mod alpha;
pub(crate) mod augment;
mod catalogue;
pub(crate) mod check;
pub(crate) mod decode;
pub(crate) mod depth;
mod format;
mod hold_out;
mod jpeg;
mod layouts;
mod recovery;
mod resize;
pub(crate) mod set;
mod shapes;
pub(crate) mod splits;
pub(crate) mod statistics;
pub(crate) mod tiff;
pub(crate) mod transform;
mod webp;
mod window;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Error, Images, Problem, Split, SplitMode, SplitSummary};
use catalogue::Catalogue;

/// How a data set is opened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageOptions {
    /// Picks the validation samples of a set that has no split of its own.
    pub seed: u64,
    /// The classes of a stored run, which then decide the labels. Any other class is an error.
    pub classes: Option<Vec<String>>,
    /// Whether to leave out files that cannot be read, and not to fail on them.
    pub skip_bad: bool,
    /// Validation data in any layout, in place of the set's own validation split or of a held-out
    /// fifth. Its validation split is used, or all of it if it has none.
    pub val_data: Option<PathBuf>,
    /// The header of the table column that holds the labels.
    pub label_column: Option<String>,
    /// States that each image has one class, where the data could also be for regression,
    /// multi-label classification or segmentation.
    pub is_single_label: bool,
}

/// A classification data set.
#[derive(Clone)]
pub struct ImageData {
    /// The class names, sorted unless they were given. A label is an index into this list.
    pub classes: Vec<String>,
    /// The training split.
    pub train: Images,
    /// The validation split.
    pub val: Images,
    /// Whether the seed picked [`Self::val`]. The same files and options pick the same again.
    pub held_out: bool,
    /// Whether a mirrored picture keeps its class. Traffic signs and digits do not.
    pub flippable: bool,
    /// Whether the light says nothing of the class and varies enough to hide it, as in GTSRB. Pass
    /// it to [`Loader::with_auto_contrast`](crate::Loader::with_auto_contrast).
    pub auto_contrast: bool,
    /// The side of the pictures, in a set where all have one size.
    pub native_size: Option<usize>,
    /// The files that [`ImageOptions::skip_bad`] left out on opening. For those that fail only
    /// when they are decoded, see [`Images::skipped`].
    pub skipped: Vec<Problem>,
    /// The identity and the role of each sample, to store with a run.
    pub split: Arc<Split>,
    /// What [`Self::val`] consists of.
    pub summary: SplitSummary,
    /// The layout that was recognized and the source of each split, as a phrase for the user.
    pub layout: String,
}

impl ImageData {
    /// Opens class folders, a CSV of file and label, GTSRB, MNIST or CIFAR. If the set has no
    /// validation split, the seed picks a fifth of each class. No file in `val` has the bytes of a
    /// file in `train`. Each file is hashed here, and decoded on demand.
    ///
    /// # Errors
    ///
    /// If the files do not form a data set of two classes or more, if a picture would be left
    /// out, or if a picture's header or end shows that it cannot be decoded.
    pub fn open(path: &Path, options: &ImageOptions) -> Result<Self, Error> {
        Self::open_split(path, options, SplitMode::New)
    }

    /// As [`Self::open`], with the split that `mode` specifies.
    ///
    /// # Errors
    ///
    /// As [`Self::open`], or if the data does not match the split to resume.
    pub fn open_split(path: &Path, options: &ImageOptions, mode: SplitMode) -> Result<Self, Error> {
        let list_samples = match mode {
            SplitMode::Evaluate(_) => Catalogue::for_evaluation,
            _ => Catalogue::for_training,
        };
        on_all_cores(|| list_samples(path, options, mode.rules())?.into_data(options, mode))
    }

    /// Opens what a trained model is to be judged on: the set's own validation split, or else all
    /// of it. That is [`Self::val`], and [`Self::train`] is empty.
    ///
    /// # Errors
    ///
    /// As [`Self::open`], but one class is enough, and the training split is not checked.
    pub fn for_evaluation(path: &Path, options: &ImageOptions) -> Result<Self, Error> {
        Self::open_split(path, options, SplitMode::Evaluate(&Split::default()))
    }

    /// Generated 32×32 pictures of circles, crosses, squares and triangles: 1,024 for training
    /// and 256 for validation.
    pub fn shapes(seed: u64) -> Self {
        shapes::generate(seed)
    }
}

/// Runs `work` on a pool of its own, since the global one's size is for the kernels to set.
fn on_all_cores<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    let pool = rayon::ThreadPoolBuilder::new().build();
    pool.map_err(Error::worker)?.install(work)
}
