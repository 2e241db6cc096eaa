//! What a data set holds, and what is wrong with it.

use std::path::{Path, PathBuf};

use crate::Error;

/// The outcome of checking a whole data set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The class names, in label order.
    pub classes: Vec<String>,
    /// The number of sound training samples.
    pub train: usize,
    /// The number of sound validation samples.
    pub val: usize,
    /// The training and validation counts of each class.
    pub per_class: Vec<[usize; 2]>,
    /// Everything that is wrong.
    pub problems: Vec<Problem>,
}

/// One thing that is wrong with one file or folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The file or folder.
    pub file: PathBuf,
    /// What is wrong, without the file's name.
    pub message: String,
    /// Whether it stops a run.
    pub fatal: bool,
}

impl Problem {
    /// A problem that does not stop a run.
    pub(crate) fn warning(file: &Path, message: String) -> Self {
        Self {
            file: file.to_owned(),
            message,
            fatal: false,
        }
    }

    /// An error that a run goes past, by leaving its file out.
    pub(crate) fn skipped(error: Error) -> Self {
        Self {
            fatal: false,
            ..error.into()
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (file, message) = match error {
            Error::Io { path, cause } => (path, cause.to_string()),
            Error::Layout { path, problem } | Error::Decode { path, problem } => (path, problem),
            other => (PathBuf::new(), other.to_string()),
        };
        Self {
            file,
            message,
            fatal: true,
        }
    }
}
