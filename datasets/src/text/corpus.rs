//! The files of a text, and their characters.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{DecoderResult, UTF_8};

use super::DOCUMENT_BOUNDARY;
use super::file_split::{name_files, split_files};
use super::json_lines::{RecordParser, is_json};
use crate::Error;
use crate::images::decode::looks_like_picture;
use crate::split::{LayoutRules, SplitName};
use crate::walk::{children, files_under, is_named};

/// Files about a text that are no part of it, with any extension.
const NOTES: &[&str] = &["README", "LICENSE", "LICENCE", "SOURCE"];

/// The bytes that are read at a time.
const BLOCK: usize = 1 << 16;

/// The files, and the folders, that [`is_text`] looks at.
const GLANCE: usize = 100;

pub(super) struct Corpus<'a> {
    pub data_path: &'a Path,
    pub val_data: Option<&'a Path>,
    pub rules: LayoutRules,
    /// Those of `data_path`, sorted by path, and then those of `val_data`.
    pub files: Vec<PathBuf>,
    val_files: HashSet<PathBuf>,
    /// From all names, so that leaving out one file does not change the split of its siblings.
    named_splits: HashMap<PathBuf, SplitName>,
    pub notes: Vec<PathBuf>,
}

impl<'a> Corpus<'a> {
    pub(super) fn find(
        data_path: &'a Path,
        val_data: Option<&'a Path>,
        rules: LayoutRules,
    ) -> Result<Self, Error> {
        let (mut notes, mut files) = list_files(data_path)?;
        let mut named_splits = name_files(data_path, &files, rules);
        let mut val_files = Vec::new();
        if let Some(val_data) = val_data {
            // The validation data may lie inside the data directory.
            let resolve = |path: &Path| path.canonicalize().map_err(|cause| Error::io(path, cause));
            if let Ok(inside) = resolve(val_data)?.strip_prefix(resolve(data_path)?) {
                let inside = data_path.join(inside);
                files.retain(|file| !file.starts_with(&inside));
            }
            let (val_notes, listed) = list_files(val_data)?;
            notes.extend(val_notes);
            listed.iter().for_each(|file| _ = named_splits.remove(file));
            named_splits.extend(name_files(val_data, &listed, rules));
            val_files = listed;
        }
        Ok(Self {
            data_path,
            val_data,
            rules,
            files: [files, val_files.clone()].concat(),
            val_files: val_files.into_iter().collect(),
            named_splits,
            notes,
        })
    }

    /// Returns the training files and the validation files among [`Self::files`].
    pub(super) fn split(&self) -> [Vec<PathBuf>; 2] {
        let files = self.files.iter().cloned();
        let (val_files, files) = files.partition(|file| self.val_files.contains(file));
        let [train, own_val] = split_files(files, &self.named_splits, self.rules);
        let [unnamed, named] = split_files(val_files, &self.named_splits, self.rules);
        match self.val_data {
            Some(_) if named.is_empty() => [train, unnamed],
            Some(_) => [train, named],
            None => [train, own_val],
        }
    }
}

/// Returns the notes and the other files at `path`.
fn list_files(path: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>), Error> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    let (notes, files) = match () {
        () if metadata.is_dir() => files_under(path)?
            .into_iter()
            .partition(|file| is_note(file)),
        () if metadata.is_file() => (Vec::new(), vec![path.to_owned()]),
        () => return Err(Error::layout(path, "neither a file nor a directory")),
    };
    match files.is_empty() {
        true => Err(Error::layout(path, "no text files")),
        false => Ok((notes, files)),
    }
}

/// Only in capitals, since `source.txt` is half of a parallel corpus.
fn is_note(file: &Path) -> bool {
    is_named(file, &["desktop.ini"])
        || file
            .file_stem()
            .is_some_and(|stem| NOTES.iter().any(|note| stem == *note))
}

/// Whether `path` is a text file, or a folder whose first files are mostly text. A CSV is not.
pub fn is_text(path: &Path) -> bool {
    let (mut files, mut folders) = (Vec::new(), VecDeque::new());
    match path.is_dir() {
        true => folders.push_back(path.to_owned()),
        false => return path.is_file() && is_text_file(path),
    }
    for _ in 0..GLANCE {
        let Some(folder) = folders.pop_front().filter(|_| files.len() < GLANCE) else {
            break;
        };
        let listing = children(&folder).unwrap_or_default();
        files.extend(
            listing
                .files
                .into_iter()
                .filter(|file| !is_note(file))
                .take(GLANCE),
        );
        folders.extend(listing.folders);
    }
    // nanoGPT keeps token ids beside the text. CIFAR has `.bin` files too, but no `val.bin`.
    if files.iter().any(|file| is_named(file, &["val.bin"])) {
        return true;
    }
    2 * files.iter().filter(|file| is_text_file(file)).count() > files.len()
}

fn is_text_file(file: &Path) -> bool {
    let extension = Path::new(file.extension().unwrap_or_default());
    if is_named(extension, &["txt", "text", "md"]) {
        return true;
    }
    let mut head = Vec::new();
    let read = File::open(file).and_then(|file| file.take(1024).read_to_end(&mut head));
    read.is_ok()
        && !head.contains(&0)
        && !is_named(extension, &["csv", "tsv"])
        && !looks_like_picture(file).unwrap_or(true)
}

/// Passes a file's text to `consume` in blocks. [`DOCUMENT_BOUNDARY`] separates JSON records.
pub(super) fn read_text(
    file: &Path,
    rules: LayoutRules,
    mut consume: impl FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    if rules == LayoutRules::Format1 {
        return decode_file(file, consume);
    }
    let mut parser = is_json(file).then(RecordParser::default);
    decode_file(file, |text| match &mut parser {
        _ if text.contains(DOCUMENT_BOUNDARY) => Err(Error::decode(
            file,
            "it has NUL bytes, so it is a binary file and no UTF-8 text: pass the text itself as \
             --data, or leave this file out with --skip-bad",
        )),
        Some(parser) => consume(&parser.push(Some(text), file)?),
        None => consume(text),
    })?;
    parser.map_or(Ok(()), |mut parser| consume(&parser.push(None, file)?))
}

pub(super) fn normalize_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Passes a file's text to `take` in blocks, without a byte order mark and with `\n` for each
/// kind of line end.
fn decode_file(file: &Path, mut take: impl FnMut(&str) -> Result<(), Error>) -> Result<(), Error> {
    let io = |cause| Error::io(file, cause);
    let mut source = BufReader::with_capacity(BLOCK, File::open(file).map_err(io)?);
    let mut decoder = UTF_8.new_decoder();
    let mut block = String::with_capacity(BLOCK);
    let (mut line, mut column, mut after_return) = (1, 1, false);
    loop {
        let bytes = source.fill_buf().map_err(io)?;
        let last = bytes.is_empty();
        block.clear();
        let (outcome, used) = decoder.decode_to_string_without_replacement(bytes, &mut block, last);
        source.consume(used);

        let text = block
            .strip_prefix('\n')
            .filter(|_| after_return)
            .unwrap_or(&block);
        let text = normalize_line_ends(text);
        after_return = block.ends_with('\r') || (after_return && block.is_empty());
        line += text.bytes().filter(|&byte| byte == b'\n').count();
        column = match text.rsplit_once('\n') {
            Some((_, rest)) => 1 + rest.chars().count(),
            None => column + text.chars().count(),
        };
        if let DecoderResult::Malformed(..) = outcome {
            let problem = format!(
                "invalid UTF-8 in line {line}, column {column}: save the file as UTF-8, or if it \
                 is a binary file, leave it out with --skip-bad"
            );
            return Err(Error::decode(file, problem));
        }
        take(&text)?;
        match (last, line, column) {
            (false, ..) => {}
            (true, 1, 1) => return Err(Error::decode(file, "the file is empty")),
            (true, ..) => return Ok(()),
        }
    }
}
