//! Verification of a downloaded file against the digest that the hub announces as its ETag.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SHA1_HEX_LENGTH: usize = 40;
const SHA256_HEX_LENGTH: usize = 64;

/// A SHA-1 or SHA-256 digest in lowercase hexadecimal. For a Git LFS file the hub announces the
/// SHA-256 of its contents, and for any other file its Git blob ID.
pub(super) struct Checksum(String);

impl Checksum {
    /// Returns `None` for an ETag that is not a digest, as a mirror may send.
    pub fn from_etag(etag: &str) -> Option<Self> {
        let digest = etag.trim_start_matches("W/").trim_matches('"');
        let is_digest = matches!(digest.len(), SHA1_HEX_LENGTH | SHA256_HEX_LENGTH)
            && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_digest.then(|| Self(digest.to_ascii_lowercase()))
    }

    /// Whether this is the digest of the contents of `file`, or of those contents as a Git blob.
    pub fn matches(&self, file: &File) -> io::Result<bool> {
        let compute_digest = match self.0.len() {
            SHA1_HEX_LENGTH => compute_digest::<Sha1>,
            _ => compute_digest::<Sha256>,
        };
        let blob_header = format!("blob {}\0", file.metadata()?.len());
        Ok(compute_digest("", file)? == self.0 || compute_digest(&blob_header, file)? == self.0)
    }
}

impl std::fmt::Display for Checksum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes `prefix` followed by the contents of `file`.
fn compute_digest<D: Digest>(prefix: &str, mut file: &File) -> io::Result<String> {
    file.rewind()?;
    let mut hasher = D::new_with_prefix(prefix);
    let mut reader = BufReader::with_capacity(1 << 20, file);
    while let buffer @ [_, ..] = reader.fill_buf()? {
        hasher.update(buffer);
        let length = buffer.len();
        reader.consume(length);
    }
    let digest = hasher.finalize();
    Ok(digest.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether `file` starts as an HTML document, which JSON and safetensors files cannot.
pub(super) fn is_html(mut file: &File) -> io::Result<bool> {
    file.rewind()?;
    let mut prefix = Vec::new();
    file.take(1024).read_to_end(&mut prefix)?;
    let prefix = String::from_utf8_lossy(&prefix).to_lowercase();
    let prefix = prefix.trim_start_matches('\u{feff}').trim_start();
    let tags = ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"];
    Ok(tags.iter().any(|tag| prefix.starts_with(tag)))
}
