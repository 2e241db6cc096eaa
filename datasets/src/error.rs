//! What can be wrong with a data set.

use std::io;
use std::path::{Path, PathBuf};

/// Why data could not be read. The message names the file or folder, and includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing or unreadable.
    #[error("cannot read {path}: {cause}")]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system reported.
        cause: io::Error,
    },
    /// The folders do not form a data set.
    #[error("{path}: {problem}")]
    Layout {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A file is not a whole picture in a supported format.
    #[error("cannot decode {path}: {problem}")]
    Decode {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// Images of more than 8 bits have such different ranges that no single one suits them.
    #[error(
        "{}: its values span {} to {}, as do many others, but the set's span {} to {}, \
         at which these images would be nearly flat",
        file.display(), image_range[0], image_range[1], set_range[0], set_range[1]
    )]
    MixedRanges {
        /// One of the images with a narrow range.
        file: PathBuf,
        /// Its minimum and maximum.
        image_range: [f32; 2],
        /// Those of the set.
        set_range: [f32; 2],
    },
    /// A [`Transform`](crate::Transform) is out of range, or was given an empty picture.
    #[error("cannot resize pictures: {0}")]
    Transform(String),
    /// A thread that reads data panicked or could not start.
    #[error("a data loading thread failed: {0}")]
    Worker(String),
    /// A size, a text or a tokenizer given by the caller cannot be used.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether leaving out the file that it names is a cure.
    pub(crate) fn is_bad_file(&self) -> bool {
        matches!(self, Self::Io { .. } | Self::Decode { .. })
    }

    /// Returns the file or directory that the error is about.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Io { path, .. } | Self::Layout { path, .. } | Self::Decode { path, .. } => {
                Some(path)
            }
            _ => None,
        }
    }

    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        let path = path.to_owned();
        Self::Io { path, cause }
    }

    pub(crate) fn layout(path: &Path, problem: impl ToString) -> Self {
        let (path, problem) = (path.to_owned(), problem.to_string());
        Self::Layout { path, problem }
    }

    pub(crate) fn decode(path: &Path, problem: impl ToString) -> Self {
        let (path, problem) = (path.to_owned(), problem.to_string());
        Self::Decode { path, problem }
    }

    pub(crate) fn transform(problem: impl ToString) -> Self {
        Self::Transform(problem.to_string())
    }

    pub(crate) fn worker(problem: impl ToString) -> Self {
        Self::Worker(problem.to_string())
    }
}
