//! Classification layouts and tables as they are published.

use proptest::prelude::*;

use super::tree::{Tree, contents, stored};
use super::{assert_fails, seeded};
use crate::split::{LayoutRules, SplitName};
use crate::{Error, ImageData, ImageOptions, Images, Split, SplitMode};

/// Returns the index of each sample's file among the names of its [`Tree`].
fn list_ids(images: &Images) -> Vec<u8> {
    contents(images).into_iter().map(|(id, _)| id).collect()
}

#[track_caller]
fn assert_split(tree: &Tree, train: &[u8], val: &[u8]) {
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["a", "b"]);
    assert_eq!([list_ids(&data.train), list_ids(&data.val)], [train, val]);
}

/// Asserts that the first four files, and no others, are split by the seed.
#[track_caller]
fn assert_held_out(tree: &Tree) {
    let data = tree.open().unwrap();
    let mut ids = [list_ids(&data.train), list_ids(&data.val)].concat();
    ids.sort_unstable();
    assert_eq!((data.held_out, ids), (true, vec![0, 1, 2, 3]));
    assert_eq!(data.classes, ["a", "b"]);
}

/// Returns a table in which each of `labels` has two images.
fn create_table(labels: &[&str]) -> Tree {
    let names = Vec::from_iter((0..2 * labels.len()).map(|id| format!("{id}.png")));
    let rows = names.iter().zip(labels.iter().cycle());
    let rows: String = rows
        .map(|(name, label)| format!("{name},\"{label}\"\n"))
        .collect();
    let tree = Tree::new(&names);
    tree.write("labels.csv", format!("file,label\n{rows}").as_bytes());
    tree
}

fn open_single_label(tree: &Tree) -> Result<ImageData, Error> {
    let options = ImageOptions {
        is_single_label: true,
        ..ImageOptions::default()
    };
    ImageData::open(tree.path(), &options)
}

#[test]
fn split_directories_may_have_affixes_and_wrappers() {
    for [train, val] in [
        ["seg_train/seg_train", "seg_test/seg_test"],
        ["Training_Set", "Validation_Set"],
        ["archive/flowers/train", "archive/flowers/dev"],
        ["trainset", "eval"],
        ["train2017", "val2017"],
        ["Training", "Testing"],
        ["train", "final-test"],
    ] {
        let names = [
            format!("{train}/a/0.png"),
            format!("{train}/b/1.png"),
            format!("{val}/b/2.png"),
        ];
        assert_split(&Tree::new(&names), &[0, 1], &[2]);
    }
    let nested_class = Tree::new(&["train/a/0.png", "train/b/1.png", "val/b/indoors/2.png"]);
    assert_split(&nested_class, &[0, 1], &[2]);
}

#[test]
fn classes_that_contain_a_split_word_stay_classes() {
    for [first, second] in [
        ["bus", "steam_train"],
        ["blood_test", "steam_train"],
        ["steam", "steam_train"],
        ["contest", "trainers"],
        ["invalid", "valid"],
    ] {
        let tree = Tree::new(&[0, 1, 2].map(|id| format!("{}/{id}.png", [first, second][id % 2])));
        assert_eq!(tree.open().unwrap().classes, [first, second]);
    }
}

#[test]
fn unlabelled_directories_are_unused() {
    let train = [
        "train/a/0.png",
        "train/a/1.png",
        "train/b/2.png",
        "train/b/3.png",
    ];
    for unused in [
        "test/4.png",
        "test/test/4.png",
        "test/unknown/4.png",
        "seg_pred/seg_pred/4.png",
    ] {
        assert_held_out(&Tree::new(&[&train[..], &[unused]].concat()));
    }
}

#[test]
fn directories_that_may_be_no_classes_need_the_task() {
    for (names, remedy) in [
        (
            ["x/a/0.png", "x/b/1.png", "y/a/2.png", "y/b/3.png"],
            "--val-data",
        ),
        (
            ["images/0.png", "images/1.png", "masks/0.png", "masks/1.png"],
            "--task segmentation",
        ),
        (
            ["train/0.png", "train/1.png", "test/2.png", "extra/3.png"],
            "no class directory",
        ),
    ] {
        let tree = Tree::new(&names);
        assert_fails(tree.open(), &[remedy]);
        assert!(open_single_label(&tree).unwrap().held_out);
    }
}

#[test]
fn ids_are_found_in_the_directory_of_their_split() {
    for (table, directory, extension) in [
        ("train_labels.csv", "train", ""),
        ("labels.csv", "train/train", ""),
        ("train.csv", "train_images", ".png"),
        ("metadata.csv", "photos", ".0"),
    ] {
        let names = (0..4).map(|id| format!("{directory}/{id}.png"));
        let tree = Tree::new(&Vec::from_iter(names.chain(["test/0.png".into()])));
        let rows: String = (0..4)
            .map(|id| format!("{id},{id}{extension},{}\n", ["a", "b"][id / 2]))
            .collect();
        tree.write(table, format!(",id,breed\n{rows}").as_bytes())
            .write("sample_submission.csv", b"id,breed\n0,a\n");
        assert_held_out(&tree);
    }
}

#[test]
fn an_id_is_never_resolved_by_guessing() {
    let tree = Tree::new(&["train/0.png", "train/1.png", "test/2.png"]);
    tree.write("train.csv", b"id,label\n0,a\n1,b\n2,b\n");
    assert_fails(tree.open(), &["cannot read"]);
    let tree = Tree::new(&["train/0.png", "train/1.png", "train/1.jpg"]);
    tree.write("train.csv", b"id,label\n0,a\n1,b\n");
    assert_fails(tree.open(), &["`1` could be", "1.jpg", "1.png"]);
}

#[test]
fn a_list_of_class_names_is_no_table_of_ids() {
    let tree = Tree::new(&["a/0.png", "a/1.png", "b/2.png", "b/3.png"]);
    assert_held_out(tree.write("labels.csv", b"id,name\n0,cat\n1,dog\n"));
}

#[test]
fn one_hot_tables_in_split_directories_give_classes() {
    let tree = Tree::new(&["train/0.png", "train/1.png", "valid/2.png", "test/3.png"]);
    tree.write(
        "train/_classes.csv",
        b"filename, b, a\n0.png, 0, 1\n1.png, 1, 0\n",
    )
    .write("valid/_classes.csv", b"filename, a, b\n2.png, 0, 1\n");
    assert_split(&tree, &[0, 1], &[2]);
    assert_eq!(contents(&tree.open().unwrap().train), [(0, 0), (1, 1)]);
    tree.write("valid/_classes.csv", b"filename, a, b\n2.png, 1, 1\n");
    assert_fails(tree.open(), &["line 2", "--task multi-label"]);
}

#[test]
fn split_columns_may_be_boolean_or_have_any_header() {
    let tree = Tree::new(&["0.png", "1.png", "2.png"]);
    for [header, train, val] in [
        ["is_valid", "False", "True"],
        ["Is Train", "1", "0.0"],
        ["usage", "Training", "dev"],
        ["valid", "False", "True"],
    ] {
        let table = format!("fname,y,{header}\n0.png,a,{train}\n1.png,b,{train}\n2.png,a,{val}\n");
        assert_split(tree.write("labels.csv", table.as_bytes()), &[0, 1], &[2]);
    }
    tree.write("labels.csv", b"fname,y,is_valid\n0.png,a,maybe\n");
    assert_fails(tree.open(), &["line 2", "`maybe`"]);
}

#[test]
fn unclear_split_columns_are_errors() {
    let tree = Tree::new(&["0.png", "1.png", "2.png"]);
    for ([header, first, second, third], cause) in [
        (["set", "train", "", "val"], "line 3"),
        (["set", "train", "trian", "val"], "`trian`"),
        (["valid", "0", "", "1"], "line 3"),
        (["valid", "1", "1", "0"], "`is_valid`"),
    ] {
        let table =
            format!("file,label,{header}\n0.png,a,{first}\n1.png,b,{second}\n2.png,a,{third}");
        assert_fails(tree.write("labels.csv", table.as_bytes()).open(), &[cause]);
    }
    tree.write(
        "labels.csv",
        b"file,bus,train\n0.png,1,0\n1.png,1,0\n2.png,0,1",
    );
    assert_eq!(tree.open().unwrap().classes, ["bus", "train"]);
}

#[test]
fn a_split_column_applies_beside_another_table() {
    for (name, val_id) in [("test.csv", 2), ("val.csv", 4)] {
        let tree = Tree::new(&["0.png", "1.png", "2.png", "3.png", "4.png"]);
        let table = b"file,label,split\n0.png,a,train\n1.png,b,train\n2.png,a,val\n3.png,b,test";
        tree.write("train.csv", table)
            .write(name, b"file,label\n4.png,a");
        assert_split(&tree, &[0, 1], &[val_id]);
    }
}

#[test]
fn ids_are_found_in_the_directory_named_as_their_table() {
    for [directory, other] in [
        ["extra", "val"],
        ["extra_images", "val"],
        ["photos", "test"],
    ] {
        let [image, other] = [directory, other].map(|name| format!("{name}/0.png"));
        let tree = Tree::new(&["train/0.png", "train/1.png", &image, &other]);
        tree.write("train.csv", b"id,label\n0,a\n1,b")
            .write("extra.csv", b"id,label\n0,b");
        let options = ImageOptions {
            val_data: Some(tree.path().join("extra.csv")),
            ..ImageOptions::default()
        };
        let data = ImageData::open(&tree.path().join("train.csv"), &options).unwrap();
        assert_eq!(contents(&data.val), [(2, 1)], "{directory}");
    }
}

#[test]
fn a_table_that_contradicts_the_directories_is_never_ignored() {
    let create_tree = |table: &str, prefix: &str, labels: [&str; 4]| {
        let names = [0, 1, 2, 3].map(|id| format!("{prefix}part{}/{id}.png", id / 2));
        let base = &table[..table.rfind('/').map_or(0, |index| index + 1)];
        let rows = names.iter().zip(labels);
        let rows = rows.map(|(name, label)| format!("{},{label}\n", &name[base.len()..]));
        let tree = Tree::new(&names);
        tree.write(
            table,
            format!("file_name,label\n{}", String::from_iter(rows)).as_bytes(),
        );
        tree
    };
    let mixed = ["a", "b", "a", "b"];
    for (table, prefix) in [
        ("train.csv", "train/"),
        ("metadata.csv", ""),
        ("train/metadata.csv", "train/"),
    ] {
        assert_held_out(&create_tree(table, prefix, mixed));
        let consistent = create_tree(table, prefix, ["0", "0", "1", "1"]);
        assert_eq!(consistent.open().unwrap().classes, ["part0", "part1"]);
    }
    let tree = create_tree("notes.csv", "", mixed);
    assert_fails(
        tree.open(),
        &["notes.csv", "--data", "--task classification"],
    );
    assert_eq!(
        open_single_label(&tree).unwrap().classes,
        ["part0", "part1"]
    );
}

#[test]
fn a_prediction_directory_without_other_splits_is_a_class() {
    let tree = Tree::new(&["pred/x/0.png", "pred/y/1.png", "prey/z/2.png"]);
    assert_eq!(tree.open().unwrap().classes, ["pred", "prey"]);
    let tree = Tree::new(&["a/0.png", "b/1.png", "unlabeled/2.png"]);
    assert_fails(tree.open(), &["unlabeled", "--task classification"]);
}

#[test]
fn the_label_column_can_be_named() {
    let tree = Tree::new(&["0.png", "1.png", "2.png"]);
    tree.write(
        "train.csv",
        b"file,site,Dx\n0.png,x,a\n1.png,x,a\n2.png,y,b\n",
    )
    .write("test.csv", b"file,site\n2.png,x\n");
    assert_fails(tree.open(), &["\"site\", \"Dx\"", "--label-column"]);
    let open = |tree: &Tree, name: &str| {
        let options = ImageOptions {
            label_column: Some(name.into()),
            ..ImageOptions::default()
        };
        ImageData::open(tree.path(), &options)
    };
    assert_eq!(open(&tree, "dx").unwrap().classes, ["a", "b"]);
    assert_fails(open(&tree, "age"), &["no column `age`"]);
    assert_fails(open(&Tree::sound(), "dx"), &["--label-column", "no table"]);
}

#[test]
fn label_spellings_are_merged_and_missing_labels_are_errors() {
    let tree = create_table(&[
        "0",
        "-0.0",
        "1",
        "1.0",
        "1,0",
        "big cat",
        "big\u{a0}cat",
        "cat",
        "none",
    ]);
    assert_eq!(
        tree.open().unwrap().classes,
        ["0", "1", "big cat", "cat", "none"]
    );
    for misspelled in ["cat.", "ｃａｔ"] {
        let tree = create_table(&["cat", misspelled]);
        assert_fails(tree.open(), &[misspelled, "use one spelling"]);
    }
    for missing in ["NaN", "n/a", "#N/A"] {
        let tree = create_table(&["a", "b", missing]);
        assert_fails(
            open_single_label(&tree),
            &["line 4", missing, "missing label"],
        );
    }
}

#[test]
fn labels_of_another_task_need_the_task() {
    let cases: [(&[&str], &str); 9] = [
        (&["1e-3", "2e-3"], "--task regression"),
        (&["01", "1"], "same number"),
        (&["1", "1.5"], "--task regression"),
        (&["rust", "scab", "scab rust"], "--task multi-label"),
        (&["a", "a b", "a c", "a b c"], "--task multi-label"),
        (&["a|b", "b|c"], "--task multi-label"),
        (&["['a', 'b']", "['a']"], "--task multi-label"),
        (&["x_mask.png", "y_mask.png"], "--task segmentation"),
        (&["Mild", "None"], "missing label"),
    ];
    for (labels, cause) in cases {
        let tree = create_table(labels);
        assert_fails(tree.open(), &[cause, "--task classification"]);
        assert_eq!(
            open_single_label(&tree).unwrap().classes.len(),
            labels.len()
        );
    }
    let phrases = [
        "red shirt",
        "red dress",
        "blue shirt",
        "blue dress",
        "tench, Tinca tinca",
    ];
    assert_eq!(create_table(&phrases).open().unwrap().classes.len(), 5);
}

#[test]
fn separate_validation_data_is_never_trained_on_and_repeats_no_training_image() {
    let tree = Tree::new(&["a/0.png", "b/1.png", "extra/b/2.png"]);
    tree.write(
        "extra/a/copy.png",
        &std::fs::read(tree.path().join("a/0.png")).unwrap(),
    );
    let options = ImageOptions {
        val_data: Some(tree.path().join("extra")),
        ..stored(&["a", "b"])
    };
    let data = ImageData::open(tree.path(), &options).unwrap();
    assert_eq!(
        [list_ids(&data.train), list_ids(&data.val)],
        [vec![0, 1], vec![2]]
    );
    for mode in [
        SplitMode::Resume(&data.split),
        SplitMode::Evaluate(&data.split),
    ] {
        let again = ImageData::open_split(tree.path(), &options, mode).unwrap();
        assert_eq!(
            (list_ids(&again.val), again.summary.excluded_count),
            (vec![2], 1)
        );
    }
}

#[test]
fn format_1_keeps_literal_labels_and_exact_split_names() {
    let evaluate = |tree: &Tree| {
        let (options, split) = (ImageOptions::default(), Split::empty_format_1());
        let data = ImageData::open_split(tree.path(), &options, SplitMode::Evaluate(&split));
        data.unwrap().classes
    };
    assert_eq!(
        evaluate(&create_table(&["1", "1.0", "NaN"])),
        ["1", "1.0", "NaN"]
    );
    let tree = Tree::new(&["seg_train/a/0.png", "seg_test/a/1.png"]);
    assert_eq!(evaluate(&tree), ["seg_test", "seg_train"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_shared_affix_makes_split_names_and_a_lone_one_does_not(
        affix in "[qxz]{1,6}",
        delimiter in "[-_. ]",
        is_prefix: bool,
    ) {
        let [train, val] = ["Train", "VALID"].map(|word| match is_prefix {
            true => format!("{affix}{delimiter}{word}"),
            false => format!("{word}{delimiter}{affix}"),
        });
        let parse = |names: [&str; 2]| SplitName::from_siblings(&names, LayoutRules::Current);
        prop_assert_eq!(parse([&train, &val]), [Some(SplitName::Train), Some(SplitName::Validation)]);
        prop_assert_eq!(parse([&train, "bus"]), [None, None]);
    }
}
