//! MNIST's IDX files, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::GzDecoder;

use super::records::{Records, check_length};
use super::{Found, Part};
use crate::Error;
use crate::images::decode::check_size;
use crate::walk::is_named;

/// The set that `files` form, if they have MNIST's names.
pub(super) fn open(files: &[PathBuf]) -> Result<Option<Found>, Error> {
    let (train, val) = (split(files, "train")?, split(files, "t10k")?);
    Ok((train.is_some() || val.is_some()).then_some(Found { train, val }))
}

fn split(files: &[PathBuf], prefix: &str) -> Result<Option<Part>, Error> {
    let names = [("images", 3), ("labels", 1)].map(|(kind, rank)| {
        // Some programs unpack the name with a dot.
        ["-", "."].map(|joint| format!("{prefix}-{kind}{joint}idx{rank}-ubyte"))
    });
    let find = |[dash, dot]: &[String; 2]| {
        let names = [dash, dot, &format!("{dash}.gz"), &format!("{dot}.gz")].map(String::clone);
        (files.iter()).find(|file| names.iter().any(|name| is_named(file, &[name])))
    };
    let missing = |name| format!("there is no {name} beside it");
    let (images, labels) = match names.each_ref().map(find) {
        [Some(images), Some(labels)] => (images, labels),
        [Some(images), None] => return Err(Error::layout(images, missing(&names[1][0]))),
        [None, Some(labels)] => return Err(Error::layout(labels, missing(&names[0][0]))),
        [None, None] => return Ok(None),
    };

    let ([count, height, width], bytes) = read_idx(images)?;
    check_size(images, width, height)?;
    let ([label_count], numbers) = read_idx(labels)?;
    if label_count != count {
        let problem = format!("{label_count} labels for {count} pictures");
        return Err(Error::layout(labels, problem));
    }
    let records = Records {
        file: images.clone(),
        bytes,
        prefix: 0,
        planes: 1,
        size: [width, height],
    };
    let mut part = Part::new(images);
    part.digits = true;
    records.add_to(&mut part, &numbers, |number| number.to_string());
    Ok(Some(part))
}

/// The shape and the bytes of an IDX array.
fn read_idx<const RANK: usize>(path: &Path) -> Result<([u32; RANK], Vec<u8>), Error> {
    let fail = |cause: io::Error| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::decode(path, "the file is empty or truncated"),
        _ => Error::io(path, cause),
    };
    let mut file = BufReader::new(File::open(path).map_err(fail)?);
    let mut reader: Box<dyn Read> = match file.fill_buf().map_err(fail)? {
        [0x1f, 0x8b, ..] => Box::new(GzDecoder::new(file)),
        _ => Box::new(file),
    };
    let (mut magic, mut shape) = ([0; 4], [[0; 4]; RANK]);
    reader.read_exact(&mut magic).map_err(fail)?;
    if magic != [0, 0, 8, RANK as u8] {
        let problem = format!("not an IDX file of bytes in {RANK} dimensions");
        return Err(Error::decode(path, problem));
    }
    reader.read_exact(shape.as_flattened_mut()).map_err(fail)?;
    let shape = shape.map(u32::from_be_bytes);
    let length = shape
        .map(u64::from)
        .into_iter()
        .fold(1, u64::saturating_mul);
    check_length(path, length)?;

    // Reading past the end is what makes gzip compare its checksum.
    let mut bytes = Vec::new();
    (reader.take(length + 1).read_to_end(&mut bytes)).map_err(fail)?;
    match (bytes.len() as u64).cmp(&length) {
        std::cmp::Ordering::Less => Err(fail(io::ErrorKind::UnexpectedEof.into())),
        std::cmp::Ordering::Equal => Ok((shape, bytes)),
        std::cmp::Ordering::Greater => Err(Error::decode(path, "longer than its header says")),
    }
}
