//! The files that a prediction is asked for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::images::decode::looks_like_picture;
use crate::volumes::layout::is_sample;
use crate::volumes::pairing::list_named_masks;
use crate::{Error, Problem, walk};

/// `paths`, with each directory replaced by the images at any depth in it, sorted. The second list
/// has the entries that cannot be listed, and the directories without an image.
pub fn pictures_among(paths: &[PathBuf]) -> (Vec<PathBuf>, Vec<Problem>) {
    let is_input = |file: &Path| looks_like_picture(file).unwrap_or(true);
    expand(paths, usize::MAX, is_input, "it holds no picture")
}

/// As [`pictures_among`], for images and volumes to segment. Only those directly in a directory
/// count, since those below it are often masks. Masks beside their images are skipped.
pub fn scans_among(paths: &[PathBuf]) -> (Vec<PathBuf>, Vec<Problem>) {
    let empty_message = "no picture or volume lies directly in it";
    let (mut inputs, problems) = expand(paths, 1, is_sample, empty_message);
    let mut masks = HashSet::new();
    for directory in paths.iter().filter(|path| path.is_dir()) {
        let files = inputs
            .iter()
            .filter(|file| file.parent() == Some(directory));
        masks.extend(list_named_masks(
            &files.cloned().collect::<Vec<_>>(),
            directory,
        ));
    }
    inputs.retain(|file| !masks.contains(file));
    (inputs, problems)
}

fn expand(
    paths: &[PathBuf],
    max_depth: usize,
    is_input: impl Fn(&Path) -> bool,
    empty_message: &str,
) -> (Vec<PathBuf>, Vec<Problem>) {
    let (mut inputs, mut errors) = (Vec::new(), Vec::new());
    for path in paths {
        if !path.is_dir() {
            inputs.push(path.clone());
            continue;
        }
        let mut files = walk::survey(path, max_depth, &mut errors).files;
        files.retain(|file| is_input(file));
        if files.is_empty() {
            errors.push(Error::layout(path, empty_message));
        }
        inputs.extend(files);
    }
    (inputs, errors.into_iter().map(Problem::from).collect())
}
