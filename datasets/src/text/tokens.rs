//! Token ids in a mapped file, so that a text may exceed the memory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn_dataset::Dataset;
use etcetera::BaseStrategy;
use filebuffer::FileBuffer;
use tempfile::{NamedTempFile, TempPath};

use crate::Error;

/// A run of token ids. Clones share their file, which goes with the last of them.
#[derive(Clone)]
pub struct Tokens {
    mapped: Arc<Mapped>,
    range: Range<usize>,
}

struct Mapped {
    bytes: FileBuffer,
    width: usize,
    /// The text's file or folder.
    source: PathBuf,
    _name: Option<TempPath>,
}

impl Tokens {
    /// The ids at the places in `range`, as far as there are any.
    pub fn ids(&self, range: Range<usize>) -> impl Iterator<Item = u32> {
        let Mapped { bytes, width, .. } = &*self.mapped;
        let ids = bytes[self.range.start * width..self.range.end * width].chunks_exact(*width);
        let id = |bytes: &[u8]| bytes.iter().rfold(0, |id, &byte| id << 8 | u32::from(byte));
        ids.skip(range.start).take(range.len()).map(id)
    }

    pub(super) fn source(&self) -> &Path {
        &self.mapped.source
    }

    pub(super) fn split_at(&self, at: usize) -> (Self, Self) {
        let part = |range| Self {
            range,
            ..self.clone()
        };
        let at = self.range.start + at;
        (part(self.range.start..at), part(at..self.range.end))
    }

    /// A checksum of the tokens.
    pub fn fingerprint(&self) -> u32 {
        let Mapped { bytes, width, .. } = &*self.mapped;
        crate::fingerprint::fingerprint([&bytes[self.range.start * width..self.range.end * width]])
    }
}

impl Dataset<u32, Error> for Tokens {
    fn get(&self, index: usize) -> Result<u32, Error> {
        let id = self.ids(index..index.saturating_add(1)).next();
        id.ok_or_else(|| Error::Invalid(format!("no token {index} among {}", self.len())))
    }

    fn len(&self) -> usize {
        self.range.len()
    }
}

/// Tokens on their way to the disk.
pub(super) struct TokenFile {
    file: File,
    name: Option<TempPath>,
    folder: PathBuf,
    /// The bytes of an id, least significant first.
    width: usize,
}

impl TokenFile {
    /// An empty file for ids below `vocabulary`.
    pub(super) fn new(vocabulary: usize) -> Result<Self, Error> {
        let create = |folder: PathBuf| match fs::create_dir_all(&folder)
            .and_then(|()| NamedTempFile::new_in(&folder))
        {
            Ok(file) => Ok((file.into_parts(), folder)),
            Err(cause) => Err(cannot_write(&folder, cause)),
        };
        // The folder for temporary files often lies in memory, so it comes second.
        let cache = etcetera::choose_base_strategy()
            .ok()
            .and_then(|base| create(base.cache_dir().join("smolder")).ok());
        let ((file, name), folder) = cache.map_or_else(|| create(std::env::temp_dir()), Ok)?;
        let width = (vocabulary.max(2) - 1).ilog(256) as usize + 1;
        // Without a name, the file cannot outlive a process that is killed.
        let name = (!cfg!(unix)).then_some(name);
        Ok(Self {
            file,
            name,
            folder,
            width,
        })
    }

    pub(super) fn write(&mut self, ids: &[u32]) -> Result<(), Error> {
        let bytes: Vec<u8> = ids
            .iter()
            .flat_map(|id| id.to_le_bytes().into_iter().take(self.width))
            .collect();
        self.file
            .write_all(&bytes)
            .map_err(|cause| cannot_write(&self.folder, cause))
    }

    /// All that was written, as the tokens of the text at `source`.
    pub(super) fn map(self, source: &Path) -> Result<Tokens, Error> {
        #[cfg(unix)]
        let path = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.file));
        #[cfg(not(unix))]
        let path = self.name.as_deref().unwrap_or(&self.folder);
        let bytes = FileBuffer::open(path).map_err(|cause| Error::io(&self.folder, cause))?;
        let range = 0..bytes.len() / self.width;
        let mapped = Mapped {
            bytes,
            width: self.width,
            source: source.to_owned(),
            _name: self.name,
        };
        Ok(Tokens {
            mapped: Arc::new(mapped),
            range,
        })
    }
}

fn cannot_write(folder: &Path, cause: io::Error) -> Error {
    Error::layout(folder, format!("cannot write the tokens here: {cause}"))
}
