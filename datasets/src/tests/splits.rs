//! Stored splits: no change to the files brings a training sample into a validation set.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use burn_dataset::Dataset;
use image::ImageFormat;
use proptest::prelude::*;
use proptest::sample::Index;
use rand::RngExt;
use tempfile::{TempDir, tempdir};

use super::volumes::{Volume, write};
use super::{assert_fails, encode, noise, rng, seeded};
use crate::images::decode::check_image;
use crate::split::{Anchors, ContentHash};
use crate::{
    Error, ImageData, ImageOptions, SegmentationData, SegmentationOptions, Split, SplitMode,
    SplitSummary, TextData, TextOptions, Tokenizer, Tokens, walk,
};

const INITIAL_FILE_COUNT: u32 = 12;
const WORDS_PER_FILE: u32 = 40;

/// The kinds of data set. Each sample carries an identifier in its content.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Images,
    Volumes,
    /// Each word is a sample.
    Text,
}

const KINDS: [Kind; 3] = [Kind::Images, Kind::Volumes, Kind::Text];

/// The identifiers in the two parts of an opened data set.
struct Opened {
    train: BTreeSet<u32>,
    val: BTreeSet<u32>,
    split: Split,
    summary: SplitSummary,
}

struct DataSet {
    kind: Kind,
    directory: TempDir,
    subdirectories: &'static [&'static str],
}

impl DataSet {
    fn new(kind: Kind, has_validation: bool) -> Self {
        let data_set = Self {
            kind,
            directory: tempdir().unwrap(),
            subdirectories: match (kind, has_validation) {
                (Kind::Images, false) => &["a", "b"],
                (Kind::Images, true) => &["train/a", "train/b", "val/a", "val/b"],
                (Kind::Volumes, false) => &["images"],
                (Kind::Volumes, true) => &["train/images", "val/images"],
                (Kind::Text, false) => &["."],
                (Kind::Text, true) => &["train", "val"],
            },
        };
        (0..INITIAL_FILE_COUNT).for_each(|id| data_set.write_sample(id, id));
        data_set
    }

    /// Returns the path of the file numbered `number`, and writes its mask if it needs one.
    fn prepare_path(&self, number: u32) -> PathBuf {
        let subdirectory = self.subdirectories[number as usize % self.subdirectories.len()];
        let extension = ["bmp", "nii", "txt"][self.kind as usize];
        let path = (self.directory.path()).join(format!("{subdirectory}/{number}.{extension}"));
        if self.kind == Kind::Volumes {
            create_mask().write(&find_mask(&path));
        }
        path
    }

    fn write_sample(&self, number: u32, id: u32) {
        let path = self.prepare_path(number);
        match self.kind {
            Kind::Images => {
                let mut image = noise(20, 20, id.into());
                image[(0, 0)][0] = id as u8;
                write(&path, encode(image, ImageFormat::Bmp));
            }
            Kind::Volumes => {
                let mut volume = create_mask();
                let mut rng = rng(id.into());
                volume.values.fill_with(|| rng.random());
                volume.values[..3].copy_from_slice(&[0.0, 1.0, id as f32]);
                volume.write(&path);
            }
            Kind::Text => {
                let words = (0..WORDS_PER_FILE).map(|word| format!("<{:05}>", id * 100 + word));
                write(&path, words.collect::<String>());
            }
        }
    }

    fn list_files(&self) -> Vec<PathBuf> {
        let mut files = walk::files_under(self.directory.path()).unwrap();
        files.retain(|file| !file.parent().unwrap().ends_with("masks"));
        files
    }

    fn remove(&self, file: &Path) {
        fs::remove_file(file).unwrap();
        if self.kind == Kind::Volumes {
            fs::remove_file(find_mask(file)).unwrap();
        }
    }

    fn open(&self, seed: u64, mode: SplitMode) -> Result<Opened, Error> {
        let (path, skip_bad) = (self.directory.path(), true);
        let ([train, val], split, summary) = match self.kind {
            Kind::Images => {
                let classes = Some(vec!["a".into(), "b".into()]);
                let options = ImageOptions {
                    seed,
                    classes,
                    skip_bad,
                    ..ImageOptions::default()
                };
                let data = ImageData::open_split(path, &options, mode)?;
                let parts = [data.train, data.val].map(|images| {
                    let samples = (0..images.len()).filter_map(|index| images.get(index).ok());
                    samples.map(|s| s.image[(0, 0)][0].into()).collect()
                });
                (parts, data.split, data.summary)
            }
            Kind::Volumes => {
                let options = SegmentationOptions {
                    seed,
                    skip_bad,
                    ..SegmentationOptions::default()
                };
                let data = SegmentationData::open_split(path, &options, mode)?;
                let parts = [data.train, data.val].map(|cases| {
                    let cases = (0..cases.len()).map(|index| cases.get(index).unwrap());
                    cases.map(|case| decode_volume_id(case.values())).collect()
                });
                (parts, data.split, data.summary)
            }
            Kind::Text => {
                let tokenizer = Some(Tokenizer::characters("<0123456789> \n"));
                let options = TextOptions {
                    tokenizer,
                    skip_bad,
                    val_data: None,
                };
                let data = TextData::open_split(path, &options, mode)?;
                let parts = [&data.train, &data.val].map(|t| decode_word_ids(t, &data.tokenizer));
                (parts, data.split, data.summary)
            }
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, split.to_bytes()).unwrap();
        Ok(Opened {
            train,
            val,
            split: Split::open(file.path())?,
            summary,
        })
    }
}

fn create_mask() -> Volume {
    Volume::new([7, 7, 7], |[x, ..]| (x % 2) as f32)
}

fn find_mask(image: &Path) -> PathBuf {
    let masks = image.parent().unwrap().with_file_name("masks");
    masks.join(image.file_name().unwrap())
}

/// Undoes the normalization with the voxels that held 0 and 1.
fn decode_volume_id(values: &[f32]) -> u32 {
    ((values[2] - values[0]) / (values[1] - values[0])).round() as u32
}

fn decode_word_ids(tokens: &Tokens, tokenizer: &Tokenizer) -> BTreeSet<u32> {
    let ids: Vec<_> = tokens.ids(0..tokens.len()).collect();
    let text = tokenizer.decode(&ids).unwrap();
    let words = text
        .split('<')
        .skip(1)
        .filter_map(|s| s.trim().strip_suffix('>'));
    let words = words.filter(|digits| digits.len() == 5);
    words.filter_map(|digits| digits.parse().ok()).collect()
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Add,
    Remove,
    Empty,
    Truncate,
    /// Adds bytes that leave the file readable.
    Append,
    /// Changes a pixel, a voxel or a character.
    Overwrite,
    Rename,
    Copy,
    SwapNames,
}

fn generate_changes() -> impl Strategy<Value = Vec<(Change, Index, Index)>> {
    use Change::*;
    let all = [
        Add, Remove, Empty, Truncate, Append, Overwrite, Rename, Copy, SwapNames,
    ];
    let change = proptest::sample::select(all.to_vec());
    proptest::collection::vec((change, any::<Index>(), any::<Index>()), 1..8)
}

fn apply_changes(data_set: &DataSet, changes: &[(Change, Index, Index)]) {
    for (&(change, first, second), number) in changes.iter().zip(INITIAL_FILE_COUNT..) {
        let files = data_set.list_files();
        let (file, other_file) = (first.get(&files), second.get(&files));
        let bytes = fs::read(file).unwrap();
        match change {
            Change::Add => data_set.write_sample(number, number),
            Change::Remove => data_set.remove(file),
            Change::Empty => write(file, ""),
            // A passage of a training text is identified from twice the block length on.
            Change::Truncate => write(file, &bytes[..bytes.len().min(bytes.len() / 2 + 70)]),
            Change::Overwrite if bytes.len() > 9 => {
                let mut bytes = bytes;
                let index = bytes.len() - 9;
                bytes[index] = b'0';
                write(file, bytes);
            }
            Change::Overwrite => {}
            Change::Append => write(file, [&bytes[..], b"0"].concat()),
            Change::Rename | Change::Copy => {
                write(&data_set.prepare_path(number), bytes);
                if matches!(change, Change::Rename) {
                    data_set.remove(file);
                }
            }
            Change::SwapNames => {
                write(file, fs::read(other_file).unwrap());
                write(other_file, bytes);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_sequence_of_file_changes_puts_a_trained_sample_into_validation(
        has_validation: bool,
        seed in 0..100u64,
        changes in generate_changes(),
    ) {
        for kind in KINDS {
            let data_set = DataSet::new(kind, has_validation);
            let run = data_set.open(seed, SplitMode::New).unwrap();
            prop_assert!(!run.val.is_empty() && run.val.is_disjoint(&run.train));
            apply_changes(&data_set, &changes);
            let split = &run.split;
            for mode in [SplitMode::Evaluate(split), SplitMode::Resume(split), SplitMode::Inherit(split)] {
                // A refusal scores nothing. The tests below show that it is not the rule.
                let Ok(next) = data_set.open(seed + 1, mode) else { continue };
                let mut trained = run.train.clone();
                prop_assert!(next.val.is_disjoint(&trained), "{kind:?}");
                if !matches!(mode, SplitMode::Evaluate(_))
                    && let Ok(scored) = data_set.open(seed, SplitMode::Evaluate(&next.split))
                {
                    // A new split keeps only exact copies on one side, and a copy may be edited.
                    let has_copy = changes.iter().any(|change| matches!(change.0, Change::Copy));
                    trained.extend(next.train.iter().filter(|_| !has_copy));
                    prop_assert!(scored.val.is_disjoint(&trained), "{kind:?}");
                }
            }
        }
    }
}

#[test]
fn evaluation_scores_the_stored_validation_samples_and_the_new_ones() {
    for kind in KINDS {
        let data_set = DataSet::new(kind, false);
        let run = data_set.open(0, SplitMode::New).unwrap();
        data_set.write_sample(50, 50);
        let scored = data_set.open(0, SplitMode::Evaluate(&run.split)).unwrap();
        let (new_ids, unit_count): (BTreeSet<u32>, _) = match kind {
            Kind::Text => ((5000..5000 + WORDS_PER_FILE).collect(), 7 * 40),
            _ => ([50].into(), 1),
        };
        assert_eq!(scored.val, &run.val | &new_ids, "{kind:?}");
        let own_count = run.summary.own_count;
        let expected = SplitSummary {
            own_count,
            new_count: unit_count,
            excluded_count: INITIAL_FILE_COUNT as usize * unit_count - own_count,
            repaired: Vec::new(),
        };
        assert_eq!(scored.summary, expected, "{kind:?}");
    }
}

#[test]
fn other_samples_under_the_same_names_are_new_and_do_not_resume() {
    for kind in KINDS {
        let data_set = DataSet::new(kind, false);
        let run = data_set.open(0, SplitMode::New).unwrap();
        (0..INITIAL_FILE_COUNT).for_each(|number| data_set.write_sample(number, number + 100));
        let summary = data_set
            .open(0, SplitMode::Evaluate(&run.split))
            .unwrap()
            .summary;
        assert_eq!(
            (summary.own_count, summary.excluded_count),
            (0, 0),
            "{kind:?}"
        );
        let resume = || data_set.open(0, SplitMode::Resume(&run.split));
        assert_fails(resume(), &["same names but other contents"]);
        // An unreadable file waives no check.
        write(&data_set.prepare_path(0), "");
        assert_fails(resume(), &["has changed"]);
    }
}

#[test]
fn resuming_keeps_each_role_through_renames_damage_and_repairs() {
    for kind in [Kind::Images, Kind::Volumes] {
        let data_set = DataSet::new(kind, false);
        write(&data_set.prepare_path(20), "");
        let run = data_set.open(0, SplitMode::New).unwrap();
        let damaged: BTreeSet<_> = run.train.iter().copied().take(2).collect();
        damaged
            .iter()
            .for_each(|&id| write(&data_set.prepare_path(id), ""));
        let renamed = *run.val.first().unwrap();
        data_set.remove(&data_set.prepare_path(renamed));
        data_set.write_sample(renamed + 30, renamed);
        let resumed = data_set.open(0, SplitMode::Resume(&run.split)).unwrap();
        assert_eq!(
            (&resumed.train, &resumed.val),
            (&(&run.train - &damaged), &run.val)
        );

        damaged
            .iter()
            .chain(&[20])
            .for_each(|&id| data_set.write_sample(id, id));
        let repaired = data_set.open(0, SplitMode::Resume(&resumed.split)).unwrap();
        assert_eq!(
            (repaired.train, repaired.val),
            (&run.train | &[20].into(), run.val)
        );

        data_set.write_sample(21, 21);
        assert_fails(
            data_set.open(0, SplitMode::Resume(&repaired.split)),
            &["are new", "21."],
        );
        data_set.remove(&data_set.prepare_path(21));
        data_set.remove(&data_set.prepare_path(20));
        data_set.remove(&data_set.prepare_path(renamed + 30));
        assert_fails(
            data_set.open(0, SplitMode::Resume(&repaired.split)),
            &["1 sample(s) are missing"],
        );
    }
}

#[test]
fn a_copy_of_a_training_file_is_never_validated_on() {
    for (kind, has_validation) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, false), (kind, true)])
    {
        let data_set = DataSet::new(kind, has_validation);
        let original = data_set.open(0, SplitMode::New).unwrap();
        // With validation directories, the offset moves each copy to the other split.
        let offset = 100 + data_set.subdirectories.len() as u32 / 2 * u32::from(has_validation);
        (0..INITIAL_FILE_COUNT - 1).for_each(|id| data_set.write_sample(id + offset, id));
        let copied = data_set.open(0, SplitMode::New).unwrap();
        assert!(
            !copied.val.is_empty() && copied.val.is_disjoint(&copied.train),
            "{kind:?}"
        );
        assert_eq!(
            copied.summary.excluded_count > 0,
            has_validation,
            "{kind:?}"
        );
        assert_eq!(&copied.train | &copied.val, &original.train | &original.val);
    }
}

#[test]
fn fine_tuning_with_another_seed_keeps_the_validation_samples_of_the_parent() {
    for kind in KINDS {
        let data_set = DataSet::new(kind, false);
        let parent = data_set.open(0, SplitMode::New).unwrap();
        let anonymous = parent.split.anonymize();
        assert!(
            anonymous
                .samples
                .iter()
                .all(|sample| sample.name.is_empty())
        );
        let child = data_set.open(1, SplitMode::Inherit(&anonymous)).unwrap();
        assert_eq!(child.val, parent.val, "{kind:?}");
        let child = data_set.open(1, SplitMode::Inherit(&parent.split)).unwrap();
        assert_eq!(
            (child.train, child.val),
            (parent.train, parent.val),
            "{kind:?}"
        );
    }
}

#[test]
fn an_edited_text_is_scored_without_its_training_passages() {
    let data_set = DataSet::new(Kind::Text, false);
    let files = data_set.list_files();
    let parts = files.iter().map(|file| fs::read_to_string(file).unwrap());
    let book: String = parts.collect();
    files.iter().for_each(|file| data_set.remove(file));
    let file = data_set.prepare_path(0);
    write(&file, &book);
    let run = data_set.open(0, SplitMode::New).unwrap();
    let evaluate = |text: String| {
        write(&file, text);
        data_set.open(0, SplitMode::Evaluate(&run.split))
    };
    let appended = evaluate(format!("{book}<99999>")).unwrap();
    assert_eq!(appended.val, &run.val | &[99999].into());
    assert_eq!(appended.summary.new_count, 7);
    for position in [0, 700, 1400] {
        let (before, after) = book.split_at(position);
        let edited = evaluate(format!("{before}<99999>{after}")).unwrap().val;
        // The margin of the last match takes up to a block of validation text.
        assert!(edited.is_subset(&run.val) && edited.len() + 10 >= run.val.len());
    }
    let rewrapped = evaluate(book.replace("><", ">\n  <")).unwrap().val;
    assert!(rewrapped.is_subset(&run.val) && !rewrapped.is_empty());
    assert_fails(
        evaluate(book[100..900].into()),
        &["all 800 candidates are training data"],
    );
}

#[test]
fn a_mask_with_another_origin_or_voxel_size_is_an_error() {
    for (column, value, problem) in [(3, 5.0, "origin is [5.00"), (0, 2.0, "voxel size is [2.00")] {
        let data_set = DataSet::new(Kind::Volumes, false);
        let mut mask = create_mask();
        mask.sform.as_mut().unwrap()[0][column] = value;
        mask.write(&find_mask(&data_set.prepare_path(3)));
        let opened = SegmentationData::open(data_set.directory.path(), &Default::default());
        assert_fails(opened, &["3.nii", problem]);
        let skipping = data_set.open(0, SplitMode::New).unwrap();
        assert!(!(&skipping.train | &skipping.val).contains(&3));
    }
}

#[test]
fn reencoded_images_are_recognized_and_one_shared_file_makes_no_data_set_the_same() {
    let data_set = DataSet::new(Kind::Images, false);
    let run = data_set.open(0, SplitMode::New).unwrap();
    let shared_bytes = fs::read(data_set.prepare_path(*run.train.first().unwrap())).unwrap();
    for file in data_set.list_files() {
        let image = crate::read_image(&file).unwrap();
        write(&file, encode(image, ImageFormat::Jpeg));
    }
    let summary = data_set
        .open(0, SplitMode::Evaluate(&run.split))
        .unwrap()
        .summary;
    assert_eq!(summary.excluded_count, run.train.len());

    (0..INITIAL_FILE_COUNT).for_each(|number| data_set.write_sample(number, number + 100));
    write(&data_set.prepare_path(50), shared_bytes);
    let summary = data_set
        .open(0, SplitMode::Evaluate(&run.split))
        .unwrap()
        .summary;
    assert_eq!((summary.new_count, summary.excluded_count), (12, 1));
}

#[test]
fn resuming_accepts_a_replaced_image_only_if_it_was_unreadable() {
    let data_set = DataSet::new(Kind::Images, false);
    let mut split = data_set.open(0, SplitMode::New).unwrap().split;
    data_set.write_sample(3, 103);
    assert_fails(
        data_set.open(0, SplitMode::Resume(&split)),
        &["1 sample(s)", "3.bmp"],
    );
    let file = data_set.prepare_path(3);
    assert!(split.record_unreadable(data_set.directory.path(), [&*file].into_iter()));
    let resumed = data_set.open(0, SplitMode::Resume(&split)).unwrap();
    assert_eq!(resumed.summary.repaired, ["b/3.bmp"]);
}

#[test]
fn repeated_fine_tuning_on_one_data_set_does_not_grow_the_split() {
    for kind in KINDS {
        let data_set = DataSet::new(kind, false);
        let mut split = data_set.open(0, SplitMode::New).unwrap().split;
        for seed in 1..5 {
            split = data_set
                .open(seed, SplitMode::Inherit(&split))
                .unwrap()
                .split;
            assert_eq!(split.ancestors.len(), 1, "{kind:?}");
        }
    }
}

#[test]
fn a_validation_file_that_is_an_excerpt_of_the_training_text_is_not_scored() {
    let data_set = DataSet::new(Kind::Text, true);
    let training_text = fs::read_to_string(data_set.prepare_path(0)).unwrap();
    let expected = data_set.open(0, SplitMode::New).unwrap().val;
    write(&data_set.prepare_path(21), &training_text[35..245]);
    let run = data_set.open(0, SplitMode::New).unwrap();
    assert_eq!(
        (&run.val, run.summary.excluded_count > 0),
        (&expected, true)
    );
    for mode in [
        SplitMode::Evaluate(&run.split),
        SplitMode::Resume(&run.split),
    ] {
        assert_eq!(data_set.open(0, mode).unwrap().val, expected);
    }
}

#[test]
fn an_image_is_identified_by_all_of_its_bytes_whatever_its_size() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for side in [4, 104, 105, 300] {
        let bytes = encode(noise(side, side, 0), ImageFormat::Bmp);
        write(file.path(), &bytes);
        let expected = (ContentHash::from_bytes(&bytes), Anchors::from_bytes(&bytes));
        assert_eq!(check_image(file.path()).unwrap(), expected, "side {side}");
    }
}
