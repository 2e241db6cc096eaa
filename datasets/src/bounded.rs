//! Whole-file reads with a size limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads the file or pipe at `path` to its end.
///
/// # Errors
///
/// If it cannot be read, or holds more than `max_bytes`, as an endless device does.
pub fn read_bounded(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let too_large = || {
        let limit = max_bytes as f64 / f64::from(1 << 20);
        let message = format!("the file exceeds the size limit of {limit} MiB");
        io::Error::new(io::ErrorKind::FileTooLarge, message)
    };
    let file = File::open(path)?;
    // A pipe or a device reports a length of 0.
    let length = file.metadata()?.len();
    if length > max_bytes {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length as usize)?;
    file.take(max_bytes.saturating_add(1))
        .read_to_end(&mut bytes)?;
    match bytes.len() as u64 > max_bytes {
        true => Err(too_large()),
        false => Ok(bytes),
    }
}
