//! How a table is written: its delimiter, its header, and the meaning of each column.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::Request;
use super::image_index::ImageIndex;
use super::labels::{is_missing, parse_boolean};
use crate::images::format::has_picture_extension;
use crate::split::{LayoutRules, SplitName};

/// Headers, in order of preference, in lower case and without spaces or punctuation.
const FILE: &[&str] = &[
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "image",
    "id",
];
/// Preferred to [`FILE`]'s `id`, which may be a row number.
const IMAGE_ID: &[&str] = &["imageid", "imagename", "imgid", "img", "fname", "idcode"];
const LABEL: &[&str] = &[
    "label",
    "class",
    "classname",
    "classid",
    "category",
    "target",
    "labels",
];
const SPLIT: &[&str] = &["split"];
/// Headers of boolean columns, with the splits of a true and of a false cell.
const SPLIT_FLAGS: [(&[&str], [SplitName; 2]); 3] = [
    (
        &["isvalid", "isval", "isvalidation"],
        [SplitName::Validation, SplitName::Train],
    ),
    (&["istest"], [SplitName::Test, SplitName::Train]),
    (
        &["istrain", "istraining", "istrainingimage"],
        [SplitName::Train, SplitName::Test],
    ),
];

/// The number of rows from which the columns are inferred.
const PREVIEW_ROW_COUNT: usize = 32;

pub(super) struct Columns {
    delimiter: u8,
    /// The rows before the first sample: titles and the header.
    preamble_length: usize,
    /// Empty if the table has none.
    pub header: StringRecord,
    /// The directory that file names are relative to.
    base: PathBuf,
    /// Replaces `base` if the cells are no paths relative to one directory.
    pub index: Option<ImageIndex>,
    /// The number of columns, up to the last one in use.
    pub width: usize,
    pub file: usize,
    pub labels: LabelColumns,
    pub split: Option<SplitColumn>,
    /// Whether the table is GTSRB's, which pads a class number only in its directory's name.
    pub is_gtsrb: bool,
}

#[derive(PartialEq)]
pub(super) enum LabelColumns {
    Single(usize),
    /// A column of zeros and ones for each class.
    OneHot(Vec<usize>),
    /// None or several of these could hold the labels.
    Unknown(Vec<usize>),
}

#[derive(Clone, Copy)]
pub(super) struct SplitColumn {
    pub index: usize,
    /// The splits of a true and of a false cell, if the column is boolean.
    pub flag_splits: Option<[SplitName; 2]>,
}

/// The first rows of a table.
struct Preview {
    delimiter: u8,
    rows: Vec<StringRecord>,
    /// The index of the first row that names an image.
    first_sample: usize,
}

impl Preview {
    /// Finds the delimiter with which the most rows have a cell that `is_image`.
    fn new(text: &str, is_image: impl Fn(&str) -> bool) -> Option<Self> {
        let is_sample = |row: &StringRecord| row.iter().any(&is_image);
        let read_preview = |d| Vec::from_iter(read_rows(text, d).take(PREVIEW_ROW_COUNT));
        // Of equals the last wins, and a comma is the likeliest to be part of a name.
        let previews = b",;\t".map(|delimiter| (delimiter, read_preview(delimiter)));
        let (delimiter, rows) = previews.into_iter().max_by_key(|(_, rows)| {
            let samples = rows.iter().filter(|row| is_sample(row));
            samples.map(|row| row.len().min(2)).sum::<usize>()
        })?;
        Some(Self {
            delimiter,
            first_sample: rows.iter().position(is_sample)?,
            rows,
        })
    }

    fn list_cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        let samples = self.rows[self.first_sample..].iter();
        samples.filter_map(move |row| row.get(column))
    }
}

impl Columns {
    /// Infers the columns of the `text` of `table`. `None` means that it lists no images.
    pub(super) fn infer(table: &Path, text: &str, request: Request) -> Option<Self> {
        let directory = table.parent().unwrap_or(table);
        let mut bases = vec![directory.to_owned(), directory.join(table.file_stem()?)];
        bases.push(directory.join("images"));
        bases.extend((!request.is_current()).then(|| directory.join("train")));
        let exists = |base: &Path, cell: &str| resolve(base, cell).is_file();
        let is_path = |cell: &str| {
            has_picture_extension(cell.as_ref()) || bases.iter().any(|base| exists(base, cell))
        };
        let (mut index, mut preview) = (None, Preview::new(text, is_path));
        let has_ids = preview.is_none() && request.is_current();
        if has_ids {
            let index = index.insert(ImageIndex::new(directory));
            preview = Preview::new(text, |cell| !index.find_files(cell).is_empty());
        }
        let preview = preview?;
        let is_image = |cell: &str| match &index {
            Some(index) => !index.find_files(cell).is_empty(),
            None => is_path(cell),
        };

        // A known header need not be the last row before an image: the next may be a wrong one.
        let is_header = |row: &StringRecord| {
            find_column(row, LABEL).is_some()
                || find_label_column(row, request).is_some()
                || (has_ids
                    && row.len() > 1
                    && find_column(row, &[IMAGE_ID, FILE].concat()).is_some())
        };
        let header_index = preview.rows[..preview.first_sample]
            .iter()
            .rposition(is_header);
        let preamble_length = header_index.map_or(preview.first_sample, |row| row + 1);
        let header = preview.rows[..preamble_length].last();
        let header = header
            .filter(|row| row.len() > 1)
            .cloned()
            .unwrap_or_default();

        let sample = &preview.rows[preview.first_sample];
        // A column without a header is the row number, as pandas writes it.
        let titles = if header.is_empty() { sample } else { &header };
        let used: Vec<_> = (0..titles.len())
            .filter(|&c| !titles[c].is_empty())
            .collect();
        let find_file_column = |names| {
            find_column(&header, names).filter(|&column| sample.get(column).is_some_and(is_image))
        };
        let file = match has_ids {
            // A label or a row number may be the id of an image too, but ids are all different.
            true => find_file_column(IMAGE_ID)
                .or(find_file_column(FILE))
                .or_else(|| {
                    used.iter().rev().copied().max_by_key(|&column| {
                        let cells = preview.list_cells(column).filter(|cell| is_image(cell));
                        cells.collect::<HashSet<_>>().len()
                    })
                }),
            false => find_file_column(FILE).or_else(|| sample.iter().position(is_image)),
        }?;
        let mut others: Vec<_> = used.iter().copied().filter(|&c| c != file).collect();
        let split = find_split_column(&header, &preview, text, &others, request);
        others.retain(|&column| split.is_none_or(|split| split.index != column));

        let count_files = |base: &&PathBuf| {
            let cells = preview.list_cells(file);
            cells.filter(|cell| exists(base, cell)).count()
        };
        let base = bases.iter().rev().max_by_key(count_files)?;
        if index.is_none() && request.is_current() && count_files(&base) == 0 {
            index = Some(ImageIndex::new(directory));
        }
        let has_column = |name| find_column(&header, &[name]).is_some();
        Some(Self {
            delimiter: preview.delimiter,
            preamble_length,
            base: base.clone(),
            index,
            width: used.last().map_or(0, |last| last + 1).max(file + 1),
            file,
            labels: find_labels(&header, &preview, others, request),
            split,
            is_gtsrb: has_column("roix1") && has_column("filename"),
            header,
        })
    }

    /// Iterates over the rows of `text` that stand for samples.
    pub(super) fn read_samples(&self, text: &str) -> impl Iterator<Item = StringRecord> {
        read_rows(text, self.delimiter).skip(self.preamble_length)
    }

    /// Whether some row of `text` has a label. Competitions give their test set none.
    pub(super) fn has_labels(&self, text: &str, rules: LayoutRules) -> bool {
        match &self.labels {
            LabelColumns::Single(column) if rules == LayoutRules::Current => {
                let mut rows = self.read_samples(text);
                rows.any(|row| !is_missing(row.get(*column).unwrap_or_default()))
            }
            labels => *labels != LabelColumns::Unknown(Vec::new()),
        }
    }

    /// Whether the labels are under a header such as `label` or `class`.
    pub(super) fn has_label_header(&self) -> bool {
        find_column(&self.header, LABEL).is_some()
    }

    /// Returns the path that a cell names, relative to the base directory.
    pub(super) fn resolve(&self, cell: &str) -> PathBuf {
        resolve(&self.base, cell)
    }
}

fn find_split_column(
    header: &StringRecord,
    preview: &Preview,
    text: &str,
    others: &[usize],
    request: Request,
) -> Option<SplitColumn> {
    let create_column = |index, flag_splits| SplitColumn { index, flag_splits };
    let label = find_label_column(header, request);
    let named = find_column(header, SPLIT).map(|index| create_column(index, None));
    if named.is_some() || !request.is_current() {
        return named;
    }
    let flag = SPLIT_FLAGS.iter().find_map(|(names, splits)| {
        Some(create_column(find_column(header, names)?, Some(*splits)))
    });
    let known_label = label.or(find_column(header, LABEL));
    // Blank and misspelled cells must not hide the column: each is an error in its row.
    let is_mostly = |column: usize, is_match: &dyn Fn(&str) -> bool| {
        let cells = preview.list_cells(column).filter(|cell| !is_missing(cell));
        let mut matches: Vec<_> = cells.map(is_match).collect();
        if matches.is_empty() {
            let rows = read_rows(text, preview.delimiter).skip(preview.rows.len());
            let cells =
                rows.filter_map(|row| row.get(column).filter(|c| !is_missing(c)).map(is_match));
            matches.extend(cells.take(PREVIEW_ROW_COUNT));
        }
        2 * matches.iter().filter(|&&is_match| is_match).count() > matches.len()
    };
    let is_boolean = |column: usize| is_mostly(column, &|cell| parse_boolean(cell).is_some());
    // A header such as `valid` or `train` may also be a class of a one-hot table.
    let find_bare_flag = || {
        let column = SPLIT_FLAGS.iter().find_map(|(_, splits)| {
            let is_flag = |&&column: &&usize| {
                let name = header.get(column).unwrap_or_default();
                SplitName::from_word(name, request.rules) == Some(splits[0]) && is_boolean(column)
            };
            Some(create_column(*others.iter().find(is_flag)?, Some(*splits)))
        })?;
        (known_label.is_some() || !others.iter().copied().all(is_boolean)).then_some(column)
    };
    // Under any header, such as `set` or `usage`. But a class may be called `train`.
    let holds_splits = |&&column: &&usize| {
        Some(column) != known_label
            && others.len() > 1
            && is_mostly(column, &|cell| {
                SplitName::from_name(cell, request.rules).is_some()
            })
    };
    flag.or_else(|| Some(create_column(*others.iter().find(holds_splits)?, None)))
        .or_else(find_bare_flag)
        .filter(|split| Some(split.index) != label)
}

fn find_labels(
    header: &StringRecord,
    preview: &Preview,
    others: Vec<usize>,
    request: Request,
) -> LabelColumns {
    if request.options.label_column.is_some() {
        let column = find_label_column(header, request);
        return column.map_or(LabelColumns::Unknown(others), LabelColumns::Single);
    }
    let is_binary = |&column: &usize| {
        let mut cells = preview.list_cells(column);
        cells.all(|cell| parse_boolean(cell).is_some())
    };
    match (find_column(header, LABEL), &others[..]) {
        (Some(label), _) | (None, &[label]) => LabelColumns::Single(label),
        (None, [_, ..])
            if request.is_current() && !header.is_empty() && others.iter().all(is_binary) =>
        {
            LabelColumns::OneHot(others)
        }
        (None, _) => LabelColumns::Unknown(others),
    }
}

/// Returns the column that `--label-column` names, exactly or else as other headers are matched.
fn find_label_column(header: &StringRecord, request: Request) -> Option<usize> {
    let name = request.options.label_column.as_deref()?;
    let exact = header.iter().position(|cell| cell == name);
    exact.or_else(|| find_column(header, &[&simplify_header(name)]))
}

fn resolve(base: &Path, cell: &str) -> PathBuf {
    base.join(cell.replace('\\', "/"))
}

/// The rows that are not empty. Text in memory with any number of fields cannot fail to parse.
fn read_rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut format = ReaderBuilder::new();
    format.delimiter(delimiter).trim(Trim::All);
    format.has_headers(false).flexible(true);
    let rows = format.from_reader(text.as_bytes()).into_records().flatten();
    rows.filter(|row| !row.as_slice().is_empty())
}

fn simplify_header(cell: &str) -> String {
    (cell.to_lowercase()).replace(|c: char| !c.is_alphanumeric(), "")
}

/// Returns the column of `header` that has the earliest of `names`.
fn find_column(header: &StringRecord, names: &[&str]) -> Option<usize> {
    let find = |name: &&str| {
        header
            .iter()
            .position(|cell| simplify_header(cell) == *name)
    };
    names.iter().find_map(find)
}
