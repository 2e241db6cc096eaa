//! Recognizes the directories of images and of masks by their names.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::split::{LayoutRules, SplitName};
use crate::walk::children;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Images,
    Masks,
}

/// The names of each role's directories, which may also precede or follow a split's name.
const ROLE_WORDS: [(Role, &[&str]); 2] = [
    (
        Role::Images,
        &[
            "images",
            "image",
            "imgs",
            "img",
            "img_dir",
            "jpegimages",
            "volumes",
        ],
    ),
    (
        Role::Masks,
        &[
            "labels",
            "label",
            "masks",
            "mask",
            "annotations",
            "annotation",
            "annot",
            "ann_dir",
            "segmentations",
            "segmentationclass",
            "gt",
            "groundtruth",
            "ground_truth",
        ],
    ),
];

/// A directory, and what its name and its parent's say about it.
#[derive(Clone)]
pub(super) struct Directory {
    pub path: PathBuf,
    pub split: Option<SplitName>,
    pub role: Option<Role>,
}

/// Lists the directories `ROLE`, `ROLE_SPLIT`, `SPLIT_ROLE`, `ROLE/SPLIT` and `SPLIT/ROLE` in `root`,
/// and each `SPLIT` that holds no `ROLE`.
pub(super) fn find_directories(root: &Path, rules: LayoutRules) -> Result<Vec<Directory>, Error> {
    let mut found = Vec::new();
    for outer in list_directories(root, rules)? {
        match (outer.split, outer.role) {
            (None, None) => {}
            (Some(_), Some(_)) => found.push(outer),
            _ => found.extend(subdivide(outer, rules)?),
        }
    }
    Ok(found)
}

/// Returns the subdirectories of `outer` that name the split or the role it lacks, or else `outer`.
pub(super) fn subdivide(outer: Directory, rules: LayoutRules) -> Result<Vec<Directory>, Error> {
    let mut inner = list_directories(&outer.path, rules)?;
    inner.retain(|inner| match outer.role {
        Some(role) => inner.split.is_some() && inner.role.is_none_or(|own| own == role),
        None => inner.role.is_some() && (inner.split.is_none() || inner.split == outer.split),
    });
    // `train_001` and `train_002` are cases, not splits.
    let is_numbered = |it: &Directory| get_name(&it.path).ends_with(|c: char| c.is_ascii_digit());
    let has_twin =
        |it: &Directory| inner.iter().filter(|other| other.split == it.split).count() > 1;
    if inner.is_empty() || inner.iter().all(is_numbered) && inner.iter().any(has_twin) {
        return Ok(vec![outer]);
    }
    let complete = |inner: Directory| Directory {
        split: outer.split.or(inner.split),
        role: outer.role.or(inner.role),
        ..inner
    };
    Ok(inner.into_iter().map(complete).collect())
}

/// Lists the directories directly in `parent`, with what their own names say.
pub(super) fn list_directories(parent: &Path, rules: LayoutRules) -> Result<Vec<Directory>, Error> {
    let paths = children(parent)?.folders;
    let names: Vec<_> = paths.iter().map(|path| get_name(path)).collect();
    let (roles, rests): (Vec<_>, Vec<_>) = names.iter().map(|name| strip_role(name)).unzip();
    let splits = SplitName::from_siblings(&rests, rules);
    let describe = |(index, path)| {
        let (role, rest): (Option<Role>, &str) = (roles[index], rests[index]);
        // The abbreviations of the Medical Segmentation Decathlon.
        let split = match rest.to_ascii_lowercase().as_str() {
            "tr" => Some(SplitName::Train),
            "ts" => Some(SplitName::Test),
            _ => splits[index],
        };
        let role = role.filter(|_| rest.is_empty() || split.is_some());
        Directory { path, split, role }
    };
    Ok(paths.into_iter().enumerate().map(describe).collect())
}

/// Returns the role of a directory whose name is a role word and nothing else.
pub(super) fn parse_role(directory: &Path) -> Option<Role> {
    let name = get_name(directory);
    let (role, rest) = strip_role(&name);
    role.filter(|_| rest.is_empty())
}

/// Returns the subdirectories of `parent` for images and for masks, if it has both.
pub(super) fn find_role_directories(parent: &Path) -> Option<[PathBuf; 2]> {
    let paths = children(parent).ok()?.folders;
    let find_role = |role| paths.iter().find(|path| parse_role(path) == Some(role));
    Some([find_role(Role::Images)?, find_role(Role::Masks)?].map(PathBuf::clone))
}

fn get_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Splits the longest role word off either end of `name`.
fn strip_role(name: &str) -> (Option<Role>, &str) {
    let lowercase = name.to_ascii_lowercase();
    let words = ROLE_WORDS
        .iter()
        .flat_map(|&(role, words)| words.iter().map(move |word| (role, word)));
    let matches = words.filter_map(|(role, word)| match () {
        () if lowercase.starts_with(word) => Some((role, &name[word.len()..])),
        () if lowercase.ends_with(word) => Some((role, &name[..name.len() - word.len()])),
        () => None,
    });
    match matches.min_by_key(|(_, rest)| rest.len()) {
        Some((role, rest)) => (Some(role), rest.trim_matches(['_', '-', ' '])),
        None => (None, name),
    }
}
