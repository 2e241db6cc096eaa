//! Folder listings: sorted, with symbolic links followed, and without the litter that operating
//! systems leave.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::Error;

/// Skipped, like every name that starts with a dot.
const LITTER: [&str; 6] = [
    "__MACOSX",
    "Thumbs.db",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
];

/// What a folder holds, sorted by path.
#[derive(Default)]
pub(crate) struct Listing {
    pub folders: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
}

/// What lies directly in `folder`.
pub(crate) fn children(folder: &Path) -> Result<Listing, Error> {
    list(folder, 1)
}

/// The files in `folder` at any depth.
pub(crate) fn files_under(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    Ok(list(folder, usize::MAX)?.files)
}

/// Whether the last part of `path` is one of `names`, in any letter case.
pub(crate) fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name()
        .is_some_and(|name| names.iter().any(|other| name.eq_ignore_ascii_case(other)))
}

/// Returns the last component of `path`, or an empty string.
pub(crate) fn get_file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Returns the last component of `path` without its extension, or an empty string.
pub(crate) fn get_file_stem(path: &Path) -> Cow<'_, str> {
    path.file_stem().unwrap_or_default().to_string_lossy()
}

fn list(folder: &Path, depth: usize) -> Result<Listing, Error> {
    let mut errors = Vec::new();
    let listing = survey(folder, depth, &mut errors);
    errors.into_iter().next().map_or(Ok(listing), Err)
}

/// What lies in `folder`, down to `depth`. What cannot be listed is added to `errors`.
pub(crate) fn survey(folder: &Path, depth: usize, errors: &mut Vec<Error>) -> Listing {
    let walk = WalkDir::new(folder)
        .follow_links(true)
        .min_depth(1)
        .max_depth(depth)
        // The order of file names, without parsing both paths for each comparison.
        .sort_by(|a, b| a.path().as_os_str().cmp(b.path().as_os_str()));
    let (mut listing, mut failures) = (Listing::default(), Vec::new());
    for entry in walk.into_iter().filter_entry(|e| {
        !is_litter(e.path()) && !(e.file_type().is_dir() && holds_only_runs(e.path()))
    }) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => listing.folders.push(entry.into_path()),
            Ok(entry) if entry.file_type().is_file() => listing.files.push(entry.into_path()),
            // Reading a pipe or a device could block for ever.
            Ok(_) => {}
            // Editors keep their locks as hidden links that lead nowhere.
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_litter) => {}
            // A link to a folder above is harmless where nothing enters it.
            Err(error) if depth == 1 && error.loop_ancestor().is_some_and(|to| to != folder) => {}
            Err(error) => {
                // A link that loops has already come as a folder.
                let loops = error.path().filter(|_| error.loop_ancestor().is_some());
                listing.folders.pop_if(|last| loops == Some(last.as_path()));
                failures.push(error);
            }
        }
    }
    // Links that lead nowhere come in the file system's order.
    failures.sort_by(|a, b| a.path().cmp(&b.path()));
    errors.extend(failures.into_iter().map(|error| explain(error, folder)));
    listing
}

/// Whether `directory` is a run's. One may be written inside its own data set.
fn is_run(directory: &Path) -> bool {
    let has = |name: &str| directory.join(name).is_file();
    // A copy of a run may lack the hidden lock file.
    has(".smolder.lock") || (has("run.json") && (has("metrics.jsonl") || has("state.safetensors")))
}

/// Whether `directory` is a run's, or only leads to runs, as `runs` does in `runs/first`.
fn holds_only_runs(directory: &Path) -> bool {
    count_runs(directory).is_some_and(|run_count| run_count > 0)
}

/// The runs in `directory` at any depth, or `None` as soon as a file outside a run could be data.
fn count_runs(directory: &Path) -> Option<usize> {
    if is_run(directory) {
        return Some(1);
    }
    let run_counts = directory.read_dir().ok()?.map(|entry| {
        let entry = entry.ok()?;
        let path = entry.path();
        match () {
            () if is_litter(&path) || is_weights_file(&path) => Some(0),
            () if entry.file_type().ok()?.is_dir() => count_runs(&path),
            // A symbolic link is not entered, since it could form a loop.
            () => is_run(&path).then_some(1),
        }
    });
    run_counts.sum()
}

/// An export may lie beside the runs.
fn is_weights_file(path: &Path) -> bool {
    (path.extension()).is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
}

fn is_litter(path: &Path) -> bool {
    let hidden = path
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    hidden || is_named(path, &LITTER)
}

fn explain(error: walkdir::Error, folder: &Path) -> Error {
    let path = error.path().unwrap_or(folder).to_owned();
    match error.into_io_error() {
        None => Error::layout(&path, "symbolic links form a loop here"),
        Some(cause) if path.is_symlink() && !path.exists() => {
            let problem = format!("this symbolic link leads nowhere: {cause}");
            Error::io(&path, io::Error::new(cause.kind(), problem))
        }
        Some(cause) => Error::io(&path, cause),
    }
}
