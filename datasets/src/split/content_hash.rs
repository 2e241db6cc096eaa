//! The hash that identifies a sample, whatever its name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use twox_hash::XxHash3_128;

use super::anchors::{AnchorCollector, Anchors};
use crate::Error;

const READ_BUFFER_BYTES: usize = 1 << 16;

/// A 128-bit XXH3 hash. The algorithm is specified, so a stored hash is valid in every build.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ContentHash([u8; 16]);

impl ContentHash {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes).to_be_bytes())
    }

    /// Hashes the concatenation of `parts`.
    pub(crate) fn from_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = XxHash3_128::new();
        parts.iter().for_each(|part| hasher.write(part));
        Self::from(&hasher)
    }

    /// Returns the hash and the anchors of the file at `path`.
    pub(crate) fn from_file(path: &Path) -> Result<(Self, Anchors), Error> {
        let hashes = File::open(path).and_then(|file| Self::from_open_file(file, &[]));
        hashes.map_err(|cause| Error::io(path, cause))
    }

    /// As [`Self::from_file`], for a file whose first bytes have been read into `head`.
    pub(crate) fn from_open_file(mut file: File, head: &[u8]) -> io::Result<(Self, Anchors)> {
        let mut anchors = AnchorCollector::new(file.metadata()?.len());
        file.seek(SeekFrom::Start(head.len() as u64))?;
        let mut reader = head.chain(BufReader::with_capacity(READ_BUFFER_BYTES, file));
        let mut hasher = XxHash3_128::new();
        while let bytes @ [_, ..] = reader.fill_buf()? {
            hasher.write(bytes);
            anchors.write(bytes);
            let byte_count = bytes.len();
            reader.consume(byte_count);
        }
        Ok((Self::from(&hasher), anchors.finish()))
    }

    /// Returns the low 32 bits.
    pub(crate) fn truncate(self) -> u32 {
        u128::from_be_bytes(self.0) as u32
    }
}

impl From<&XxHash3_128> for ContentHash {
    fn from(hasher: &XxHash3_128) -> Self {
        Self(hasher.finish_128().to_be_bytes())
    }
}

/// As 32 hexadecimal digits, the form that `xxh128sum` prints.
impl Serialize for ContentHash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:032x}", u128::from_be_bytes(self.0)))
    }
}

impl<'de> Deserialize<'de> for ContentHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let digits = String::deserialize(deserializer)?;
        let value = u128::from_str_radix(&digits, 16).map_err(de::Error::custom)?;
        Ok(Self(value.to_be_bytes()))
    }
}
