//! Matches image files with mask files by their names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Words that the name of an image may have before or after that of its case.
const IMAGE_WORDS: &[&str] = &["image", "img", "imaging", "volume", "sat"];

/// Words that the name of a mask may have before or after that of its case.
const MASK_WORDS: &[&str] = &[
    "mask",
    "masks",
    "label",
    "labels",
    "seg",
    "segmentation",
    "gt",
    "annot",
    "annotation",
];

/// Suffixes of channel files, beside the four digits of nnU-Net.
const MODALITIES: &[&str] = &[
    "adc", "ct", "dwi", "flair", "pet", "t1", "t1c", "t1ce", "t1gd", "t1n", "t1w", "t2", "t2f",
    "t2w",
];

const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];

/// Files by their path inside a directory, without the extension.
pub(super) type NamedFiles = BTreeMap<String, PathBuf>;

/// The files of a case.
#[derive(Clone)]
pub(super) struct Pair {
    /// The first image's path inside its directory, without the extension.
    pub name: String,
    /// One file, or one for each of `channel_suffixes`.
    pub images: Vec<PathBuf>,
    /// Empty if there is one image file.
    pub channel_suffixes: Vec<String>,
    pub mask: PathBuf,
    pub val: bool,
}

impl Pair {
    fn new(name: &str, image: &Path, mask: PathBuf) -> Self {
        Self {
            name: name.to_owned(),
            images: vec![image.to_owned()],
            channel_suffixes: Vec::new(),
            mask,
            val: false,
        }
    }

    /// The file that stands for the case.
    pub(super) fn image(&self) -> &Path {
        &self.images[0]
    }
}

/// Removes the files that belong together from `images` and `masks`, and returns them sorted by
/// name. Without `join_channels`, only the file of channel 0 is matched.
pub(super) fn match_files(
    images: &mut NamedFiles,
    masks: &mut NamedFiles,
    join_channels: bool,
) -> Vec<Pair> {
    let mut mask_names = BTreeMap::new();
    for name in masks.keys() {
        // `_L` is CamVid's suffix.
        let case =
            strip_word(name, MASK_WORDS).or_else(|| Some(name.strip_suffix("_L")?.to_owned()));
        if let Some(case) = case {
            mask_names.entry(case).or_insert_with(|| name.clone());
        }
    }
    let mut take_mask = |case: &str| {
        masks
            .remove(case)
            .or_else(|| masks.remove(mask_names.get(case)?))
    };
    let mut pairs = Vec::new();
    images.retain(|name, image| {
        let mask = take_mask(name).or_else(|| take_mask(&strip_word(name, IMAGE_WORDS)?));
        mask.map(|mask| pairs.push(Pair::new(name, image, mask)))
            .is_none()
    });

    let mut channel_suffixes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (case, suffix) in images.keys().filter_map(|name| split_channel_suffix(name)) {
        if join_channels || suffix == "_0000" {
            channel_suffixes
                .entry(case.to_owned())
                .or_default()
                .push(suffix.to_owned());
        }
    }
    for (case, suffixes) in channel_suffixes {
        let is_in_sequence = |(index, suffix): (usize, &String)| {
            (suffix.trim_start_matches(SEPARATORS).parse())
                .ok()
                .is_none_or(|number: usize| number == index)
        };
        if suffixes.iter().enumerate().all(is_in_sequence)
            && let Some(mask) = take_mask(&case)
        {
            let names = suffixes.iter().map(|suffix| format!("{case}{suffix}"));
            pairs.push(Pair {
                name: format!("{case}{}", suffixes[0]),
                images: names.filter_map(|name| images.remove(&name)).collect(),
                channel_suffixes: if suffixes.len() > 1 {
                    suffixes
                } else {
                    Vec::new()
                },
                mask,
                val: false,
            });
        }
    }
    pairs.sort_by(|a, b| a.name.cmp(&b.name));
    pairs
}

/// Matches the `files` of one directory that holds both images and masks. Returns the pairs, and
/// the images and the masks that are left.
pub(super) fn match_mixed_files(files: &[PathBuf], root: &Path) -> (Vec<Pair>, [Vec<PathBuf>; 2]) {
    let list_stems = |extensions: &[&str]| -> Vec<_> {
        let files = files.iter().filter(|file| has_extension(file, extensions));
        let mut stems: Vec<_> = files.map(|file| file.with_extension("")).collect();
        stems.sort_unstable();
        stems
    };
    // Without a mask word in any name, `a.png` is the mask of `a.jpg` if that is the rule here.
    let (jpeg_stems, png_stems) = (list_stems(&["jpg", "jpeg"]), list_stems(&["png"]));
    let is_png_mask = 2 * png_stems.len() > jpeg_stems.len()
        && png_stems
            .iter()
            .all(|stem| jpeg_stems.binary_search(stem).is_ok())
        && !files.iter().any(|file| has_mask_word(file));
    let (mut named, mut unmatched) = (
        [NamedFiles::new(), NamedFiles::new()],
        [Vec::new(), Vec::new()],
    );
    for file in files {
        let role = usize::from(has_mask_word(file) || is_png_mask && has_extension(file, &["png"]));
        unmatched[role].extend(named[role].insert(name_file(file, root), file.clone()));
    }
    let [images, masks] = &mut named;
    let mut pairs = match_files(images, masks, true);
    // A directory with one image and one mask is a case, whatever the image's name.
    if files.len() == 2
        && masks.len() == 1
        && let Some((name, image)) = images.pop_first()
        && let Some((_, mask)) = masks.pop_first()
    {
        pairs.push(Pair::new(&name, &image, mask));
    }
    for (unmatched, named) in unmatched.iter_mut().zip(named) {
        unmatched.extend(named.into_values());
    }
    (pairs, unmatched)
}

/// Matches the `images` of one case, which are its channels if there are several, with its `mask`.
pub(super) fn match_case_files(images: &[PathBuf], mask: &Path, root: &Path) -> Option<Pair> {
    if let [image] = images {
        return Some(Pair::new(&name_file(image, root), image, mask.to_owned()));
    }
    let name_image = |image: &PathBuf| (name_file(image, root), image.clone());
    let mut images: NamedFiles = images.iter().map(name_image).collect();
    let (case, _) = split_channel_suffix(images.keys().next()?)?;
    let mut masks = NamedFiles::from([(case.to_owned(), mask.to_owned())]);
    let pair = match_files(&mut images, &mut masks, true).pop();
    pair.filter(|_| images.is_empty())
}

/// Returns those of the `files` in `directory` that are named as the mask of another.
pub(crate) fn list_named_masks(files: &[PathBuf], directory: &Path) -> Vec<PathBuf> {
    let masks = match_mixed_files(files, directory)
        .0
        .into_iter()
        .map(|pair| pair.mask);
    masks.filter(|mask| has_mask_word(mask)).collect()
}

/// Whether the name of `file` marks it as a mask.
pub(super) fn has_mask_word(file: &Path) -> bool {
    let stem = without_extension(Path::new(file.file_name().unwrap_or_default()));
    strip_word(&stem.to_string_lossy(), MASK_WORDS).is_some()
}

/// Returns the key of `file` in [`NamedFiles`].
pub(super) fn name_file(file: &Path, directory: &Path) -> String {
    let name = without_extension(file.strip_prefix(directory).unwrap_or(file));
    name.to_string_lossy().replace('\\', "/")
}

/// `path` without its extension, of which `.nii.gz` is one.
pub(super) fn without_extension(path: &Path) -> PathBuf {
    match path.with_extension("") {
        rest if has_extension(path, &["gz"]) => rest.with_extension(""),
        rest => rest,
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension()
        .and_then(|it| it.to_str())
        .is_some_and(|it| is_among(it, extensions))
}

fn is_among(word: &str, words: &[&str]) -> bool {
    words.iter().any(|other| other.eq_ignore_ascii_case(word))
}

/// Splits `name` into its directory, with the slash, and its stem.
fn split_directory(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('/').map_or(0, |slash| slash + 1))
}

/// Returns `name` without the last or the first word of its stem, if that is one of `words`.
fn strip_word(name: &str, words: &[&str]) -> Option<String> {
    let (directory, stem) = split_directory(name);
    let (before, last_word) = stem.rsplit_once(SEPARATORS).unwrap_or(("", stem));
    let (first_word, after) = stem.split_at(
        stem.find(|c: char| !c.is_alphabetic())
            .unwrap_or(stem.len()),
    );
    let case = match () {
        () if is_among(last_word, words) => before,
        () if is_among(first_word, words) => after.trim_start_matches(SEPARATORS),
        () => return None,
    };
    Some(format!("{directory}{case}"))
}

/// Splits `name` before its channel suffix, which includes the separator.
fn split_channel_suffix(name: &str) -> Option<(&str, &str)> {
    let (directory, stem) = split_directory(name);
    let (case, suffix) =
        name.split_at(directory.len() + stem.rfind(SEPARATORS).unwrap_or_default());
    let is_number =
        |digits: &str| digits.len() == 4 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let is_channel = suffix.strip_prefix('_').is_some_and(is_number)
        || is_among(suffix.trim_start_matches(SEPARATORS), MODALITIES);
    is_channel.then_some((case, suffix))
}
