//! The binary files of CIFAR-10 and CIFAR-100.

use std::fs;
use std::path::{Path, PathBuf};

use super::records::{Records, check_length};
use super::table::read_text;
use super::{Found, Part};
use crate::Error;
use crate::walk::is_named;

const SIDE: u32 = 32;
const PIXEL_BYTES: usize = 3 * (SIDE * SIDE) as usize;

struct Edition {
    train: &'static [&'static str],
    val: &'static [&'static str],
    names: &'static str,
    classes: usize,
    /// The bytes before a picture, of which the last is its class.
    prefix: usize,
}

const EDITIONS: [Edition; 2] = [
    Edition {
        train: &[
            "data_batch_1.bin",
            "data_batch_2.bin",
            "data_batch_3.bin",
            "data_batch_4.bin",
            "data_batch_5.bin",
        ],
        val: &["test_batch.bin"],
        names: "batches.meta.txt",
        classes: 10,
        prefix: 1,
    },
    Edition {
        train: &["train.bin"],
        val: &["test.bin"],
        names: "fine_label_names.txt",
        classes: 100,
        prefix: 2,
    },
];

/// The set that `files` form, if they have CIFAR's names.
pub(super) fn open(files: &[PathBuf]) -> Result<Option<Found>, Error> {
    for edition in &EDITIONS {
        let train = edition.split(files, edition.train)?;
        let val = edition.split(files, edition.val)?;
        if train.is_some() || val.is_some() {
            return Ok(Some(Found { train, val }));
        }
    }
    match files.iter().find(|file| is_named(file, &["data_batch_1"])) {
        Some(file) => Err(Error::layout(
            file,
            "this is CIFAR for Python; use the binary version",
        )),
        None => Ok(None),
    }
}

impl Edition {
    fn split(&self, files: &[PathBuf], wanted: &[&str]) -> Result<Option<Part>, Error> {
        let batches: Vec<_> = files.iter().filter(|file| is_named(file, wanted)).collect();
        let Some(first) = batches.first() else {
            return Ok(None);
        };
        let names = self.class_names(files)?;
        let mut part = Part::new(first);
        // The first few files are a subset that someone chose, and a gap is a broken download.
        let is_absent = |name: &&&str| !files.iter().any(|file| is_named(file, &[name]));
        let absent = wanted.iter().rev().skip_while(is_absent).filter(is_absent);
        part.errors.extend(absent.map(|name| {
            Error::decode(
                &first.with_file_name(name),
                "this part of the set is missing",
            )
        }));
        for file in batches {
            match self.read(file, names.len()) {
                Ok((records, numbers)) => {
                    records.add_to(&mut part, &numbers, |n| names[usize::from(n)].clone());
                }
                Err(error) => part.errors.push(error),
            }
        }
        Ok(Some(part))
    }

    /// The names that come with the set, or else numbers, padded so that they sort as numbers.
    fn class_names(&self, files: &[PathBuf]) -> Result<Vec<String>, Error> {
        let Some(file) = files.iter().find(|file| is_named(file, &[self.names])) else {
            let width = self.classes.ilog10() as usize;
            return Ok((0..self.classes).map(|n| format!("{n:0width$}")).collect());
        };
        let text = read_text(file)?;
        let names = text.lines().map(str::trim).filter(|name| !name.is_empty());
        Ok(names.map(str::to_owned).collect())
    }

    /// The pictures in `file`, and the number of each one's class.
    fn read(&self, file: &Path, classes: usize) -> Result<(Records, Vec<u8>), Error> {
        let fail = |cause| Error::io(file, cause);
        check_length(file, file.metadata().map_err(fail)?.len())?;
        let bytes = fs::read(file).map_err(fail)?;
        let record = self.prefix + PIXEL_BYTES;
        if bytes.is_empty() || bytes.len() % record != 0 {
            let problem = format!("empty, truncated or not CIFAR: a record has {record} bytes");
            return Err(Error::decode(file, problem));
        }
        let numbers: Vec<_> = bytes.chunks(record).map(|r| r[self.prefix - 1]).collect();
        if let Some(at) = numbers.iter().position(|&n| usize::from(n) >= classes) {
            let problem = format!(
                "record {at} has label {}, of {classes} classes",
                numbers[at]
            );
            return Err(Error::decode(file, problem));
        }
        let records = Records {
            file: file.to_owned(),
            bytes,
            prefix: self.prefix,
            planes: 3,
            size: [SIDE; 2],
        };
        Ok((records, numbers))
    }
}
