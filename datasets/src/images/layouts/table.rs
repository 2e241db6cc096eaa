//! The samples that one table lists.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use csv::StringRecord;

use super::columns::{Columns, LabelColumns};
use super::labels::{self, normalize_label, parse_boolean, parse_label};
use super::{Found, Part, Request};
use crate::images::set::{Origin, Sample};
use crate::split::SplitName;
use crate::walk::get_file_stem;
use crate::{Error, read_bounded};

/// Enough for ten million rows.
const MAX_TABLE_BYTES: u64 = 1 << 30;

const SPLITS: [SplitName; 3] = [SplitName::Train, SplitName::Validation, SplitName::Test];

/// Returns the text of a file in UTF-8, or in UTF-16 with a byte order mark.
pub(super) fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = read_bounded(path, MAX_TABLE_BYTES).map_err(|cause| Error::io(path, cause))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.lines().take_while(|l| !l.contains('\u{fffd}')).count() + 1;
        let problem = format!("line {line} is not UTF-8; save the file as \"CSV UTF-8\"");
        return Err(Error::layout(path, problem));
    }
    Ok(text.into_owned())
}

pub(super) struct Table<'a> {
    pub path: &'a Path,
    text: String,
    pub columns: Columns,
    request: Request<'a>,
    /// The split that the table's name stands for.
    named_split: SplitName,
}

/// The samples of one split of a table, before their files are located.
#[derive(Default)]
struct Rows {
    file_cells: Vec<String>,
    labels: Vec<u32>,
    labels_by_class: HashMap<String, u32>,
}

impl<'a> Table<'a> {
    /// Returns `None` if the file at `path` lists no images.
    pub(super) fn read(
        path: &'a Path,
        split: Option<SplitName>,
        request: Request<'a>,
    ) -> Option<Self> {
        // Even in the wrong encoding a table shows its purpose, and is then refused by name.
        let bytes = read_bounded(path, MAX_TABLE_BYTES).ok()?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
        let val_data = request.options.val_data.as_deref();
        let default_split = match val_data == Some(path) {
            true => SplitName::Validation,
            false => SplitName::Train,
        };
        Some(Self {
            path,
            columns: Columns::infer(path, &text, request)?,
            text,
            request,
            named_split: split.unwrap_or(default_split),
        })
    }

    pub(super) fn has_labels(&self) -> bool {
        self.columns.has_labels(&self.text, self.request.rules)
    }

    pub(super) fn count_rows(&self) -> usize {
        self.columns.read_samples(&self.text).count()
    }

    /// Returns the headers of the columns that hold the labels.
    pub(super) fn list_label_headers(&self) -> Vec<&str> {
        let columns = match &self.columns.labels {
            LabelColumns::Single(column) => std::slice::from_ref(column),
            LabelColumns::OneHot(columns) | LabelColumns::Unknown(columns) => columns,
        };
        let header = &self.columns.header;
        columns.iter().filter_map(|&c| header.get(c)).collect()
    }

    /// Whether the split column assigns some row to the validation split.
    pub(super) fn has_validation_rows(&self) -> bool {
        let mut rows = self.columns.read_samples(&self.text);
        self.columns.split.is_some() && rows.any(|row| self.parse_split(&row) == Ok(1))
    }

    /// Whether the labels group the images in another way than their directories do.
    pub(super) fn contradicts_directories(&self) -> bool {
        match &self.columns.labels {
            LabelColumns::Unknown(columns) => columns.iter().all(|&column| {
                self.contradicts_directories_by(|row| row.get(column).map(str::to_owned))
            }),
            _ => self.contradicts_directories_by(|row| self.parse_class(row).ok()),
        }
    }

    fn contradicts_directories_by(
        &self,
        get_label: impl Fn(&StringRecord) -> Option<String>,
    ) -> bool {
        let find_directory = |row: &StringRecord| {
            let cell = row.get(self.columns.file)?;
            let file = match self
                .columns
                .index
                .as_ref()
                .map(|i| i.find_files(cell))
                .as_deref()
            {
                None => self.columns.resolve(cell),
                Some([file]) => (*file).clone(),
                Some(_) => return None,
            };
            file.parent().map(Path::to_owned)
        };
        let rows = self.columns.read_samples(&self.text);
        let mut row_count = 0;
        let mut pairs: HashSet<_> = rows
            .filter_map(|row| Some((find_directory(&row)?, get_label(&row)?)))
            .inspect(|_| row_count += 1)
            .collect();
        pairs.retain(|(directory, _)| Path::new(".").join(directory).is_dir());
        let label_count = HashSet::<_>::from_iter(pairs.iter().map(|pair| &pair.1)).len();
        // Values that seldom repeat are captions, measurements or a list of class names.
        if label_count < 2 || 2 * label_count > row_count {
            return false;
        }
        let list_names = |directory: &Path| -> Vec<String> {
            let names = directory
                .iter()
                .map(|name| name.to_string_lossy().into_owned());
            names
                .filter(|name| SplitName::from_name_beside_training(name).is_none())
                .collect()
        };
        let pairs = Vec::from_iter(pairs.iter().map(|(path, label)| (list_names(path), label)));
        // The classes would be the outermost directories that differ, apart from the splits.
        let list_classes =
            |depth: usize| HashSet::<_>::from_iter(pairs.iter().map(|(names, _)| names.get(depth)));
        let max_depth = pairs
            .iter()
            .map(|(names, _)| names.len())
            .max()
            .unwrap_or(0);
        let depth = (0..max_depth).find(|&depth| list_classes(depth).len() > 1);
        depth.is_none_or(|depth| {
            let matches = pairs.iter().map(|(names, label)| (names.get(depth), label));
            HashSet::<_>::from_iter(matches).len() > label_count.min(list_classes(depth).len())
        })
    }

    /// Lists all rows, whatever their split column says.
    pub(super) fn list_as_one(mut self) -> Result<Option<Part>, Error> {
        self.columns.split = None;
        Ok(self.list()?.train)
    }

    pub(super) fn list(&self) -> Result<Found, Error> {
        if self.text.contains('\u{fffd}') {
            read_text(self.path)?;
        }
        self.check_label_columns()?;
        self.check_valid_column()?;
        let mut parts = SPLITS.map(|_| (Part::new(self.path), Rows::default()));
        // Counts for nothing unless the rows of the test split are used.
        let mut test_errors = Vec::new();
        for row in self.columns.read_samples(&self.text) {
            let split = self.parse_split(&row);
            let error_split = split
                .as_ref()
                .ok()
                .copied()
                .filter(|_| self.request.is_current());
            match split.and_then(|split| Ok((split, self.parse_class(&row)?))) {
                Ok((split, class)) => {
                    let (part, rows) = &mut parts[split];
                    let add_class = |class: &String| part.add_class(class, self.path);
                    let label = rows.labels_by_class.entry(class);
                    rows.labels.push(*label.or_insert_with_key(add_class));
                    rows.file_cells.push(row[self.columns.file].to_owned());
                }
                Err(problem) => {
                    let problem = format!("line {}: {problem}", self.find_line(&row));
                    let errors = match error_split.unwrap_or(0) {
                        2 => &mut test_errors,
                        index => &mut parts[index].0.errors,
                    };
                    errors.push(Error::layout(self.path, problem));
                }
            }
        }
        if self.request.is_task_open()
            && let Some(problem) = labels::describe_other_task(&parts[0].0.classes)
        {
            return Err(Error::layout(self.path, problem));
        }
        let [train, val, test] = parts;
        let train_split = (self.columns.split).map_or(self.named_split, |_| SplitName::Train);
        let val = self.locate_files(val, SplitName::Validation).or_else(|| {
            let mut test = self.locate_files(test, SplitName::Test)?;
            test.errors.extend(test_errors);
            Some(test)
        });
        let train = self.locate_files(train, train_split);
        Ok(Found { train, val })
    }

    fn check_label_columns(&self) -> Result<(), Error> {
        let LabelColumns::Unknown(columns) = &self.columns.labels else {
            return Ok(());
        };
        let headers = self.list_label_headers();
        let problem = match (&self.request.options.label_column, columns.len()) {
            (Some(name), _) => format!("--label-column: no column `{name}` among {headers:?}"),
            (None, 0) => "there is no column of labels".to_owned(),
            (None, _) if headers.is_empty() => "several columns could hold the labels: add a \
                header row, and call one column `label` or name it with --label-column"
                .to_owned(),
            (None, _) => format!(
                "several columns could hold the labels: name one of {headers:?} with --label-column"
            ),
        };
        Err(Error::layout(self.path, problem))
    }

    /// A boolean column headed `valid` that is mostly true may mark the usable rows.
    fn check_valid_column(&self) -> Result<(), Error> {
        let Some(column) = self
            .columns
            .split
            .filter(|split| split.flag_splits.is_some())
        else {
            return Ok(());
        };
        let header = &self.columns.header[column.index];
        let is_mostly_true = || {
            let rows = self.columns.read_samples(&self.text);
            2 * rows.filter(|row| self.parse_split(row) == Ok(1)).count() > self.count_rows()
        };
        if header.eq_ignore_ascii_case("valid") && is_mostly_true() {
            let problem = format!(
                "the column `{header}` is true in most rows, so it may mark usable rows or the \
                 validation split: rename it to `is_valid` if it is the split, or else remove it"
            );
            return Err(Error::layout(self.path, problem));
        }
        Ok(())
    }

    /// Returns the index of a row's split in [`SPLITS`].
    fn parse_split(&self, row: &StringRecord) -> Result<usize, String> {
        let Some(column) = self.columns.split else {
            return Ok(0);
        };
        let cell = row.get(column.index).unwrap_or_default();
        let (split, expected) = match column.flag_splits {
            Some([if_true, if_false]) => (
                parse_boolean(cell).map(|is_true| if is_true { if_true } else { if_false }),
                "true, false, 1 or 0",
            ),
            None => (
                SplitName::from_name(cell, self.request.rules),
                "train, val or test",
            ),
        };
        let index = SPLITS.iter().position(|other| Some(*other) == split);
        index.ok_or_else(|| format!("the split `{cell}` is not {expected}"))
    }

    fn parse_class(&self, row: &StringRecord) -> Result<String, String> {
        let get_cell = |column| row.get(column).unwrap_or_default();
        let file = get_cell(self.columns.file);
        let class = match &self.columns.labels {
            LabelColumns::Single(column) => get_cell(*column),
            LabelColumns::OneHot(columns) => self.parse_one_hot(row, columns)?,
            LabelColumns::Unknown(_) => "",
        };
        if file.is_empty() || class.is_empty() {
            return Err(format!("`{file}{class}` needs both a file and a label"));
        }
        let mut extra_cells = row.iter().skip(self.columns.width);
        if extra_cells.any(|cell| !cell.is_empty()) {
            return Err("too many fields; put quotes round one that holds the delimiter".into());
        }
        if class.contains(['\n', '\r']) {
            return Err("a quote in the label is not closed on its line".into());
        }
        let class = match &self.columns.labels {
            LabelColumns::OneHot(_) => normalize_label(class),
            _ if self.request.is_current() => parse_label(class, self.request)?,
            _ => class.to_owned(),
        };
        let width = if self.columns.is_gtsrb { 5 } else { 0 };
        Ok(format!("{class:0>width$}"))
    }

    /// Returns the header of the one of `columns` that is set in `row`, or an empty string.
    fn parse_one_hot(&self, row: &StringRecord, columns: &[usize]) -> Result<&str, String> {
        let mut classes = Vec::new();
        for &column in columns {
            let (class, cell) = (
                &self.columns.header[column],
                row.get(column).unwrap_or_default(),
            );
            let is_set = parse_boolean(cell);
            let is_set = is_set.ok_or_else(|| format!("`{class}` must be 0 or 1, got `{cell}`"))?;
            classes.extend(is_set.then_some(class));
        }
        match classes[..] {
            [first, second, ..] => Err(format!(
                "both `{first}` and `{second}` are set, which is data for --task multi-label; to \
                 classify by one column, name it with --label-column"
            )),
            _ => Ok(classes.pop().unwrap_or_default()),
        }
    }

    /// Adds the samples of `rows` to `part`. Returns `None` if the split does not occur.
    fn locate_files(&self, (mut part, rows): (Part, Rows), split: SplitName) -> Option<Part> {
        let cells: Vec<_> = rows.file_cells.iter().map(String::as_str).collect();
        let index = self.columns.index.as_ref();
        let stem = get_file_stem(self.path);
        let candidates = index.map_or(Vec::new(), |index| index.resolve_all(&cells, &stem, split));
        for (row, (cell, label)) in cells.into_iter().zip(rows.labels).enumerate() {
            let file: PathBuf = match candidates.get(row).map_or(&[][..], Vec::as_slice) {
                [] => self.columns.resolve(cell),
                [file] => (*file).clone(),
                [first, second, ..] => {
                    let (first, second) = (first.display(), second.display());
                    let problem = format!(
                        "`{cell}` could be {first} or {second}: write its path in the table"
                    );
                    part.errors.push(Error::layout(self.path, problem));
                    continue;
                }
            };
            let origin = Origin::File(file);
            part.samples.push(Sample { origin, label });
        }
        part.label_column = Some(self.list_label_headers().join("`, `"));
        (!part.samples.is_empty() || !part.errors.is_empty())
            .then(|| deduplicate(part, self.request))
    }

    fn find_line(&self, row: &StringRecord) -> u64 {
        // The reader places a row where the one before ended, ahead of any line ends that follow.
        row.position().map_or(0, |position| {
            let rest = self.text.bytes().skip(position.byte() as usize);
            let gap = rest.take_while(|byte| b"\r\n".contains(byte));
            position.line() + gap.filter(|&byte| byte == b'\n').count() as u64
        })
    }
}

/// Sorts by file, so that the order of the rows changes nothing, and keeps each file once.
fn deduplicate(mut part: Part, request: Request) -> Part {
    part.samples.sort_by(|a, b| a.file().cmp(b.file()));
    part.samples.dedup_by(|again, first| {
        let is_same = again.file() == first.file();
        if is_same && again.label != first.label {
            let [a, b] = [&first, &again].map(|sample| &part.classes[sample.label as usize].name);
            let problem = format!(
                "{} lists it as both `{a}` and `{b}`, and only --task multi-label allows that",
                part.path.display()
            );
            part.errors.push(Error::layout(first.file(), problem));
        }
        is_same
    });
    let problems = labels::describe_misspellings(&part.classes, request).into_iter();
    (part.errors).extend(problems.map(|problem| Error::layout(&part.path, problem)));
    part
}
