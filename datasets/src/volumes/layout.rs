//! Finds the cases of a data set and their splits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::SegmentationOptions;
use super::directories::{
    Directory, Role, find_directories, find_role_directories, list_directories, parse_role,
    subdivide,
};
use super::nifti::is_nifti;
use super::pairing::{
    NamedFiles, Pair, has_mask_word, match_case_files, match_files, match_mixed_files, name_file,
};
use crate::Error;
use crate::images::decode::looks_like_picture;
use crate::split::{LayoutRules, SplitName};
use crate::walk::{children, files_under};

const NO_MASK: &str = "this image has no mask in";
const NO_IMAGE: &str = "this mask has no image in";
const NO_SPLIT: &str = "this case is in none of the split directories of";

/// The directory in which Pascal VOC lists the case names of each split.
const SPLIT_LISTS: &str = "ImageSets/Segmentation";

/// The pairs of one directory, and its unmatched images and masks.
type Matches = (Vec<Pair>, [Vec<PathBuf>; 2]);

/// The cases under a directory.
#[derive(Default)]
pub(super) struct Layout {
    pub pairs: Vec<Pair>,
    /// Whether there is a validation split.
    pub has_val: bool,
    /// Files that are part of no pair.
    pub strays: Vec<Error>,
}

/// The cases of each split that has directories.
#[derive(Default)]
struct Splits {
    train: Layout,
    validation: Option<Layout>,
    test: Option<Layout>,
}

impl Layout {
    pub(super) fn find(root: &Path, options: &SegmentationOptions) -> Result<Self, Error> {
        let is_format_1 = options
            .format
            .as_ref()
            .is_some_and(|format| format.is_format_1);
        let finder = Finder::new(root, is_format_1)?;
        let val_data = options.val_data.as_deref();
        // A directory of images alone has its masks in `--masks` too.
        let val_images = val_data.filter(|path| options.masks.is_some() && !is_segmentation(path));
        let mut splits = match &options.masks {
            Some(masks) => finder.pair_with_masks(masks, val_images)?,
            None => finder.pair_all()?,
        };
        if !is_format_1 {
            splits.apply_split_lists(root)?;
        }
        if let Some(val_data) = val_data.filter(|_| val_images.is_none()) {
            let mut parts = Finder::new(val_data, is_format_1)?.pair_all()?;
            if !is_format_1 {
                parts.apply_split_lists(val_data)?;
            }
            splits.validation = Some(parts.merge().check_not_empty(val_data)?);
        }
        if let Some(val_data) = val_data.and_then(|path| locate_inside(path, root)) {
            let Self { pairs, strays, .. } = &mut splits.train;
            pairs.retain(|pair| !pair.image().starts_with(&val_data));
            strays.retain(|error| !error.path().is_some_and(|path| path.starts_with(&val_data)));
        }
        splits.merge().check_not_empty(root)
    }

    fn check_not_empty(self, root: &Path) -> Result<Self, Error> {
        if self.pairs.is_empty() && self.strays.is_empty() {
            let problem = "no images with masks: expected imagesTr/ and labelsTr/, images/ and masks/, \
                           or NAME_mask beside each image NAME. Name any other directory with --masks";
            return Err(Error::layout(root, problem));
        }
        Ok(self)
    }

    /// Lists the images or masks in `directory` at any depth, apart from those in `excluded`.
    fn list_files(
        &mut self,
        directory: &Path,
        excluded: Option<&Path>,
    ) -> Result<NamedFiles, Error> {
        let mut files = NamedFiles::new();
        for file in files_under(directory)? {
            if is_sample(&file) && !excluded.is_some_and(|path| file.starts_with(path)) {
                let name = name_file(&file, directory);
                match files.get(&name) {
                    Some(twin) => self.add_strays([&file], "this file has the same name as", twin),
                    None => drop(files.insert(name, file)),
                }
            }
        }
        Ok(files)
    }

    fn add_strays<'a>(
        &mut self,
        files: impl IntoIterator<Item = &'a PathBuf>,
        problem: &str,
        other: &Path,
    ) {
        let to_error =
            |file: &PathBuf| Error::layout(file, format!("{problem} {}", other.display()));
        self.strays.extend(files.into_iter().map(to_error));
    }
}

impl Splits {
    /// Returns the cases of `split`. Those with no split are for training.
    fn get_layout(&mut self, split: Option<SplitName>) -> &mut Layout {
        match split {
            None | Some(SplitName::Train) => &mut self.train,
            Some(SplitName::Validation) => self.validation.get_or_insert_default(),
            Some(SplitName::Test | SplitName::Unlabeled) => self.test.get_or_insert_default(),
        }
    }

    /// Distributes the training cases as the files in [`SPLIT_LISTS`] specify, if `root` has them.
    fn apply_split_lists(&mut self, root: &Path) -> Result<(), Error> {
        let directory = root.join(SPLIT_LISTS);
        if !directory.join("train.txt").is_file() || self.validation.is_some() {
            return Ok(());
        }
        let Layout {
            pairs, mut strays, ..
        } = std::mem::take(&mut self.train);
        let mut pairs: BTreeMap<_, _> = pairs.into_iter().map(|it| (it.name.clone(), it)).collect();
        let mut listed_names = BTreeSet::new();
        // A case in several lists is never trained on.
        for (file_name, split) in [
            ("val.txt", SplitName::Validation),
            ("test.txt", SplitName::Test),
            ("train.txt", SplitName::Train),
        ] {
            let list = directory.join(file_name);
            if !list.is_file() {
                continue;
            }
            let bytes = fs::read(&list).map_err(|cause| Error::io(&list, cause))?;
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            for name in text.lines().map(str::trim).filter(|name| !name.is_empty()) {
                let is_new = listed_names.insert(name.to_owned());
                let layout = self.get_layout(Some(split));
                match pairs.remove(name) {
                    Some(pair) => layout.pairs.push(pair),
                    None if is_new => {
                        let problem = format!("the case {name} lacks its image or its mask");
                        layout.strays.push(Error::layout(&list, problem));
                    }
                    None => {}
                }
            }
        }
        // Unlisted images without masks belong to the other tasks of Pascal VOC.
        strays.retain(|error| !error.to_string().contains(NO_MASK));
        self.train.strays.extend(strays);
        let unlisted_masks = pairs.values().map(|pair| &pair.mask);
        (self.train).add_strays(
            unlisted_masks,
            "this case is in none of the split lists in",
            &directory,
        );
        Ok(())
    }

    /// The test split stands in for a missing validation split, unless it has no masks.
    fn merge(self) -> Layout {
        let mut layout = self.train;
        let labeled_test = self.test.filter(|test| !test.pairs.is_empty());
        if let Some(validation) = self.validation.or(labeled_test) {
            let pairs = validation.pairs.into_iter();
            layout
                .pairs
                .extend(pairs.map(|pair| Pair { val: true, ..pair }));
            layout.strays.extend(validation.strays);
            layout.has_val = true;
        }
        layout
    }
}

/// Pairs the files under one root.
struct Finder<'a> {
    root: &'a Path,
    rules: LayoutRules,
    directories: Vec<Directory>,
}

impl<'a> Finder<'a> {
    /// The rules of format 1 apply only to a layout that they recognize.
    fn new(root: &'a Path, is_format_1: bool) -> Result<Self, Error> {
        if !root
            .metadata()
            .map_err(|cause| Error::io(root, cause))?
            .is_dir()
        {
            return Err(Error::layout(root, "not a directory"));
        }
        let rules = if is_format_1 {
            LayoutRules::Format1
        } else {
            LayoutRules::Current
        };
        let mut directories = find_directories(root, rules)?;
        directories.retain(|directory| directory.split != Some(SplitName::Unlabeled));
        // Annotations for another task, such as XML files, do not compete with masks.
        let is_masks = |it: &Directory| it.role == Some(Role::Masks);
        let has_samples = |it: &Directory| {
            probe(&it.path, 2, &|files| {
                files.iter().any(|file| is_sample(file))
            })
        };
        let candidates = directories.clone();
        directories.retain(|it| {
            let is_alternative = |other: &Directory| {
                is_masks(other)
                    && other.split == it.split
                    && other.path != it.path
                    && has_samples(other)
            };
            !is_masks(it) || !candidates.iter().any(is_alternative) || has_samples(it)
        });
        let finder = Self {
            root,
            rules,
            directories,
        };
        match is_format_1 && !finder.has_role(Role::Images) {
            true => Self::new(root, false),
            false => Ok(finder),
        }
    }

    fn has_role(&self, role: Role) -> bool {
        self.directories
            .iter()
            .any(|directory| directory.role == Some(role))
    }

    /// Returns the directory of `split` with `role`. A directory with no split is for training.
    fn get_directory(&self, split: SplitName, role: Option<Role>) -> Result<Option<&Path>, Error> {
        let mut matches = (self.directories.iter())
            .filter(|it| it.role == role && it.split.unwrap_or(SplitName::Train) == split);
        match (matches.next(), matches.next()) {
            (Some(first), Some(second)) => {
                let hint = match role {
                    Some(Role::Masks) => ", or choose one with --masks",
                    _ => "",
                };
                let second = second.path.display();
                Err(Error::layout(
                    &first.path,
                    format!("{second} stands for the same files; keep one{hint}"),
                ))
            }
            (first, _) => Ok(first.map(|directory| directory.path.as_path())),
        }
    }

    /// Returns the images of `split`: `train/images`, or else `train` itself.
    fn get_images(&self, split: SplitName) -> Result<Option<&Path>, Error> {
        match self.get_directory(split, Some(Role::Images))? {
            None => self.get_directory(split, None),
            images => Ok(images),
        }
    }

    fn pair_all(&self) -> Result<Splits, Error> {
        let is_test = |it: &Directory| it.split == Some(SplitName::Test);
        if self
            .directories
            .iter()
            .any(|it| it.role == Some(Role::Masks) && !is_test(it))
        {
            return self.pair_directories();
        }
        let splits = self.pair_mixed_directories(self.root)?;
        let layouts = [
            Some(&splits.train),
            splits.validation.as_ref(),
            splits.test.as_ref(),
        ];
        match layouts
            .iter()
            .flatten()
            .any(|layout| !layout.pairs.is_empty())
        {
            true => Ok(splits),
            // This finds a lone test split, or reports the missing directory of masks.
            false => self.pair_directories(),
        }
    }

    /// Pairs the files of each split's directory of images with those of its directory of masks.
    fn pair_directories(&self) -> Result<Splits, Error> {
        let mut splits = Splits::default();
        for outer in list_directories(self.root, self.rules)? {
            let is_divided = !self
                .directories
                .iter()
                .any(|other| other.path == outer.path);
            if is_divided && outer.role.is_some() && outer.split.is_none() {
                let files = children(&outer.path)?.files;
                let problem = "this file is in none of the split directories of";
                splits.train.add_strays(
                    files.iter().filter(|file| is_sample(file)),
                    problem,
                    &outer.path,
                );
            }
        }
        if self.rules == LayoutRules::Current {
            let masks = self.list_masks_without_split()?;
            splits.train.add_strays(&masks, NO_SPLIT, self.root);
        }
        for split in [SplitName::Train, SplitName::Validation, SplitName::Test] {
            if split == SplitName::Test && splits.validation.is_some() {
                break;
            }
            let Some(masks) = self.get_directory(split, Some(Role::Masks))? else {
                match self.get_directory(split, Some(Role::Images))? {
                    Some(images) if split != SplitName::Test => {
                        let problem =
                            "no directory of masks goes with these images: name it with --masks";
                        return Err(Error::layout(images, problem));
                    }
                    _ => {}
                }
                if let Some(mixed) = self.pair_mixed_split(split)? {
                    let layout = splits.get_layout(Some(split));
                    layout.pairs.extend(mixed.pairs);
                    layout.strays.extend(mixed.strays);
                }
                continue;
            };
            let Some(images) = self.get_images(split)? else {
                return Err(Error::layout(
                    masks,
                    "no directory of images goes with these masks",
                ));
            };
            let layout = splits.get_layout(Some(split));
            let mut mask_files = layout.list_files(masks, None)?;
            self.pair_images(layout, images, masks, &mut mask_files)?;
            layout.add_strays(mask_files.values(), NO_IMAGE, images);
        }
        Ok(splits)
    }

    /// Lists the masks in `masks/OTHER` and `OTHER/masks`, where the siblings of `OTHER` are splits.
    fn list_masks_without_split(&self) -> Result<Vec<PathBuf>, Error> {
        let outer_directories = list_directories(self.root, self.rules)?;
        // Beside `imagesTr`, a directory with images and masks of its own is another data set.
        let has_training = (outer_directories.iter())
            .any(|it| it.split == Some(SplitName::Train) && it.role.is_none());
        let mut unused = Vec::new();
        for outer in outer_directories {
            let is_divided = self
                .directories
                .iter()
                .any(|it| it.path.parent() == Some(&outer.path));
            match (outer.split, outer.role) {
                (None, Some(Role::Masks)) if is_divided => {
                    let inner = list_directories(&outer.path, self.rules)?.into_iter();
                    unused.extend(inner.filter(|it| it.split.is_none()).map(|it| it.path));
                }
                (None, None) if has_training => {
                    unused.extend(find_role_directories(&outer.path).map(|[_, masks]| masks));
                }
                _ => {}
            }
        }
        let mut masks = Vec::new();
        for directory in unused {
            masks.extend(
                files_under(&directory)?
                    .into_iter()
                    .filter(|file| is_sample(file)),
            );
        }
        Ok(masks)
    }

    /// Returns the cases of a `split` that has no directory of masks, if it has any.
    fn pair_mixed_split(&self, split: SplitName) -> Result<Option<Layout>, Error> {
        if self.rules != LayoutRules::Current {
            return Ok(None);
        }
        let mut layout = Layout::default();
        for directory in self.directories.iter().filter(|it| it.split == Some(split)) {
            let mut splits = self.pair_mixed_directories(&directory.path)?;
            let part = splits.get_layout(Some(split));
            layout.pairs.append(&mut part.pairs);
            layout.strays.append(&mut part.strays);
        }
        Ok((!layout.pairs.is_empty()).then_some(layout))
    }

    /// Adds the files in `images` to `layout`, and removes their masks from `mask_files`.
    fn pair_images(
        &self,
        layout: &mut Layout,
        images: &Path,
        masks: &Path,
        mask_files: &mut NamedFiles,
    ) -> Result<(), Error> {
        let mut image_files = layout.list_files(images, locate_inside(masks, images).as_deref())?;
        let join_channels = self.rules == LayoutRules::Current;
        layout
            .pairs
            .extend(match_files(&mut image_files, mask_files, join_channels));
        layout.add_strays(image_files.values(), NO_MASK, masks);
        Ok(())
    }

    /// Pairs the images with the files in `masks`, which may have a subdirectory for each split.
    fn pair_with_masks(&self, masks: &Path, val_images: Option<&Path>) -> Result<Splits, Error> {
        let whole = Directory {
            path: masks.to_owned(),
            split: None,
            role: Some(Role::Masks),
        };
        let mut images = Vec::new();
        for split in [SplitName::Train, SplitName::Validation, SplitName::Test] {
            let own = self
                .get_images(split)?
                .filter(|path| locate_inside(masks, path).as_deref() != Some(path));
            let path = val_images
                .filter(|_| split == SplitName::Validation)
                .or(own);
            images.extend(path.map(|path| (split, path.to_owned())));
        }
        if images
            .iter()
            .all(|(_, path)| Some(path.as_path()) == val_images)
        {
            images.push((SplitName::Train, self.find_unnamed_images(masks)?));
        }
        let mut splits = Splits::default();
        for Directory {
            path,
            split: own_split,
            ..
        } in subdivide(whole, self.rules)?
        {
            let mut mask_files = splits.train.list_files(&path, None)?;
            for (split, images) in
                images.extract_if(.., |(split, _)| own_split.is_none_or(|own| own == *split))
            {
                self.pair_images(
                    splits.get_layout(Some(split)),
                    &images,
                    &path,
                    &mut mask_files,
                )?;
            }
            splits
                .get_layout(own_split)
                .add_strays(mask_files.values(), NO_IMAGE, self.root);
        }
        for (split, images) in images {
            self.pair_images(
                splits.get_layout(Some(split)),
                &images,
                masks,
                &mut NamedFiles::new(),
            )?;
        }
        Ok(splits)
    }

    /// Returns the only directory beside `masks` if the root has no images, and else the root.
    fn find_unnamed_images(&self, masks: &Path) -> Result<PathBuf, Error> {
        let (mut listing, masks) = (children(self.root)?, locate_inside(masks, self.root));
        (listing.folders)
            .retain(|path| !masks.as_ref().is_some_and(|masks| masks.starts_with(path)));
        match &listing.folders[..] {
            [only] if masks.is_some() && !listing.files.iter().any(|file| is_sample(file)) => {
                Ok(only.clone())
            }
            _ => Ok(self.root.to_owned()),
        }
    }

    /// Removes each `CASE/images` and `CASE/masks` from `files_by_directory`, and returns their pair.
    fn extract_case_directories(
        &self,
        files_by_directory: &mut BTreeMap<PathBuf, Vec<PathBuf>>,
    ) -> Result<BTreeMap<PathBuf, Matches>, Error> {
        let is_case = |path: &&Path| {
            *path != self.root
                && !self
                    .directories
                    .iter()
                    .any(|it| it.path.parent() == Some(path))
        };
        let candidates: Vec<_> = (files_by_directory.keys())
            .filter(|path| parse_role(path) == Some(Role::Masks))
            .filter_map(|masks| find_role_directories(masks.parent().filter(is_case)?))
            .collect();
        let mut matches = BTreeMap::new();
        for [images, masks] in candidates {
            let get_files = |path| files_by_directory.get(path).map_or(&[][..], Vec::as_slice);
            let pair = match (get_files(&images), get_files(&masks)) {
                (image_files, [mask]) => match_case_files(image_files, mask, self.root),
                ([_], [_, _, ..]) => {
                    let problem = "this case has several masks for one image: merge them into one";
                    return Err(Error::layout(&masks, problem));
                }
                _ => None,
            };
            if let Some(pair) = pair {
                files_by_directory.remove(&images);
                files_by_directory.remove(&masks);
                matches.insert(images, (vec![pair], Default::default()));
            }
        }
        Ok(matches)
    }

    /// Pairs images with masks in the same directory or case directory, at any depth in `parent`.
    fn pair_mixed_directories(&self, parent: &Path) -> Result<Splits, Error> {
        let mut files_by_directory: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for file in files_under(parent)?
            .into_iter()
            .filter(|file| is_sample(file))
        {
            files_by_directory
                .entry(file.with_file_name(""))
                .or_default()
                .push(file);
        }
        let has_training = self
            .directories
            .iter()
            .any(|it| it.split == Some(SplitName::Train));
        let outer_directories = list_directories(self.root, self.rules)?;
        let mut splits = Splits::default();
        let mut matches = self.extract_case_directories(&mut files_by_directory)?;
        for (directory, files) in files_by_directory {
            matches.insert(directory, match_mixed_files(&files, self.root));
        }
        for (directory, (pairs, [images, masks])) in matches {
            let mut named = outer_directories.iter().chain(&self.directories);
            let split = named.find_map(|it| it.split.filter(|_| directory.starts_with(&it.path)));
            let layout = splits.get_layout(split);
            if split.is_none() && has_training {
                layout.add_strays(pairs.iter().map(|pair| &pair.mask), NO_SPLIT, self.root);
            } else if split != Some(SplitName::Unlabeled) {
                layout.pairs.extend(pairs);
                layout.add_strays(&images, NO_MASK, &directory);
                layout.add_strays(&masks, NO_IMAGE, &directory);
            }
        }
        Ok(splits)
    }
}

/// Returns `path` as a descendant of `root`, or as `root` itself, if it is one.
fn locate_inside(path: &Path, root: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    Some(root.join(path.strip_prefix(root.canonicalize().ok()?).ok()?))
}

/// An unreadable file counts, and is named when it is paired or read.
pub(crate) fn is_sample(file: &Path) -> bool {
    is_nifti(file) || looks_like_picture(file).unwrap_or(true)
}

pub(super) fn is_segmentation(root: &Path) -> bool {
    let Ok(finder) = Finder::new(root, false) else {
        return false;
    };
    // A classifier may well have a class called `mask` or `images`, but not one called `imagesTr`.
    let is_decathlon = |directory: &Directory| directory.path.ends_with("imagesTr");
    let is_beside_its_split = |masks: &Directory| {
        masks.role == Some(Role::Masks)
            && (masks.split).is_some_and(|split| matches!(finder.get_images(split), Ok(Some(_))))
            && probe(&masks.path, 1, &|files| {
                files.iter().any(|file| is_sample(file))
            })
    };
    finder.has_role(Role::Images) && finder.has_role(Role::Masks)
        || finder
            .directories
            .iter()
            .any(|it| is_decathlon(it) || is_beside_its_split(it))
        || probe(root, 3, &|files| {
            has_mixed_cases(files, root) || is_case_mask(files, root)
        })
}

/// Whether `files` are the only mask of a case directory that has `images/` and `masks/`.
fn is_case_mask(files: &[PathBuf], root: &Path) -> bool {
    let [mask] = files else {
        return false;
    };
    let directories = mask.ancestors().nth(2).and_then(find_role_directories);
    directories.is_some_and(|[images, masks]| {
        mask.starts_with(masks)
            && is_sample(mask)
            && children(&images).is_ok_and(|it| match_case_files(&it.files, mask, root).is_some())
    })
}

/// Whether at least half of the images and masks among the `files` of a directory form cases.
fn has_mixed_cases(files: &[PathBuf], root: &Path) -> bool {
    let is_png = |file: &PathBuf| {
        file.extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("png"))
    };
    if !files.iter().any(|file| is_png(file) || has_mask_word(file)) {
        return false;
    }
    let samples: Vec<_> = files
        .iter()
        .filter(|file| is_sample(file))
        .cloned()
        .collect();
    let (pairs, [images, masks]) = match_mixed_files(&samples, root);
    !pairs.is_empty() && 2 * (images.len() + masks.len()) <= samples.len()
}

/// Whether `predicate` holds for the files of `directory`, or of one of its first few
/// subdirectories down to `max_depth`. A large data set is not listed in full.
fn probe(directory: &Path, max_depth: usize, predicate: &dyn Fn(&[PathBuf]) -> bool) -> bool {
    const MAX_SUBDIRECTORIES: usize = 4;
    children(directory).is_ok_and(|listing| {
        let mut subdirectories = listing.folders.iter().take(MAX_SUBDIRECTORIES);
        predicate(&listing.files)
            || max_depth > 0 && subdirectories.any(|it| probe(it, max_depth - 1, predicate))
    })
}
