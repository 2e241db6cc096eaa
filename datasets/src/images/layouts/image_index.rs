//! Finds the image that a table names by a bare id, or without its directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::images::format::has_picture_extension;
use crate::split::{LayoutRules, SplitName};
use crate::walk::{get_file_name, get_file_stem, survey};

/// Enough for `jpeg/train/CLASS/FILE`.
const MAX_DEPTH: usize = 4;

/// The images in and below the directory of a table.
pub(super) struct ImageIndex {
    directory: PathBuf,
    files_by_stem: HashMap<String, Vec<PathBuf>>,
}

impl ImageIndex {
    pub(super) fn new(directory: &Path) -> Self {
        let root = Path::new(".").join(directory);
        let mut files_by_stem: HashMap<_, Vec<_>> = HashMap::new();
        // An entry that cannot be listed is reported as missing, if the table names it.
        for file in survey(&root, MAX_DEPTH, &mut Vec::new()).files {
            if has_picture_extension(&file) {
                let stem = get_file_stem(&file).into_owned();
                let file = directory.join(file.strip_prefix(&root).unwrap_or(&file));
                files_by_stem.entry(stem).or_default().push(file);
            }
        }
        Self {
            directory: directory.to_owned(),
            files_by_stem,
        }
    }

    /// Returns the files whose path ends with `cell`, with or without their extension.
    pub(super) fn find_files(&self, cell: &str) -> Vec<&PathBuf> {
        let files = self.find_by_suffix(cell);
        // pandas writes the id 7 as `7.0` in a column that has had a gap.
        match cell.strip_suffix(".0") {
            Some(id) if files.is_empty() => self.find_by_suffix(id),
            _ => files,
        }
    }

    fn find_by_suffix(&self, cell: &str) -> Vec<&PathBuf> {
        let cell = cell.replace('\\', "/");
        let suffix = Path::new(cell.trim_start_matches("./"));
        let list = |stem: &str| self.files_by_stem.get(stem).into_iter().flatten();
        let by_name = list(&get_file_stem(suffix)).filter(|file| file.ends_with(suffix));
        let by_id = list(&get_file_name(suffix));
        let by_id = by_id.filter(|file| file.with_extension("").ends_with(suffix));
        by_name.chain(by_id).collect()
    }

    /// Returns the file of each of `cells`, which are the rows of one `split`.
    ///
    /// The directory named as the table is preferred, then the one named for `split`, then one
    /// named for no split, and then the training directory. That choice is made once, so that an
    /// image that is missing from `train/` is never taken from `test/`.
    pub(super) fn resolve_all(
        &self,
        cells: &[&str],
        table_stem: &str,
        split: SplitName,
    ) -> Vec<Vec<&PathBuf>> {
        // The validation rows of `train.csv` do not prefer `train/`.
        let table_split = SplitName::from_name(table_stem, LayoutRules::Current);
        let table_stem = table_split
            .is_none_or(|own| own == split)
            .then_some(table_stem);
        let mut ranks = HashMap::new();
        let mut rank_file = |file: &PathBuf| {
            let directory = file.parent().unwrap_or(file);
            if !ranks.contains_key(directory) {
                let rank = self.rank_directory(directory, table_stem, split);
                ranks.insert(directory.to_owned(), rank);
            }
            ranks[directory]
        };
        let mut candidates: Vec<_> = cells.iter().map(|cell| self.find_files(cell)).collect();
        let best_rank = candidates.iter().flatten().map(|f| rank_file(f)).min();
        for files in &mut candidates {
            files.retain(|file| Some(rank_file(file)) == best_rank);
        }
        candidates
    }

    /// Returns the ranks of `directory` by the table's name and by `split`. Lower is better.
    fn rank_directory(
        &self,
        directory: &Path,
        table_stem: Option<&str>,
        split: SplitName,
    ) -> [u8; 2] {
        let relative_path = directory.strip_prefix(&self.directory).unwrap_or(directory);
        let mut names = relative_path.iter().map(|name| name.to_string_lossy());
        let rank_name = |name: &str| {
            let stem = table_stem.filter(|stem| SplitName::has_same_words(stem, name))?;
            Some(u8::from(!stem.eq_ignore_ascii_case(name)))
        };
        let name_rank = names.clone().filter_map(|name| rank_name(&name)).min();
        let split_rank = match names.find_map(|name| SplitName::from_name_beside_training(&name)) {
            Some(named) if named == split => 0,
            None => 1,
            Some(SplitName::Train) => 2,
            Some(_) => 3,
        };
        [name_rank.unwrap_or(2), split_rank]
    }
}
