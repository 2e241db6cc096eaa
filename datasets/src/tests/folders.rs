use image::ImageFormat;
use proptest::prelude::*;

use super::tree::{Tree, contents, stored};
use super::{assert_fails, encode, noise, seeded};
use crate::{ImageData, ImageOptions};

#[test]
fn labels_follow_the_sorted_training_classes() {
    let tree = Tree::new(&[
        "Training/zèbre rayé/été 1.JPG",
        "Training/cat/z.png",
        "Training/cat/indoors/asleep/no extension",
        "Training/ant/x.jpeg",
        "VALID/zèbre rayé/x.png",
        "VALID/cat/",
        "test/ant/x.png",
    ]);
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["ant", "cat", "zèbre rayé"]);
    assert_eq!(contents(&data.train), [(3, 0), (2, 1), (1, 1), (0, 2)]);
    assert_eq!(contents(&data.val), [(4, 2)]);
}

#[test]
fn accents_match_however_they_are_stored() {
    let tree = Tree::new(&["train/e\u{301}/0.png", "train/f/1.png", "val/é/2.png"]);
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["f", "é"]);
    assert_eq!(contents(&data.val), [(2, 1)]);
}

#[test]
fn test_stands_in_for_val() {
    let tree = Tree::new(&["train/a/0.png", "train/b/1.png", "Test/a/2.png"]);
    assert_eq!(contents(&tree.open().unwrap().val), [(2, 0)]);
}

#[test]
fn a_class_may_be_called_train() {
    let tree = Tree::new(&["bus/0.png", "bus/1.png", "train/2.png"]);
    assert_eq!(tree.open().unwrap().classes, ["bus", "train"]);
}

#[test]
fn litter_is_neither_class_nor_sample() {
    let (tree, picture) = (Tree::sound(), encode(noise(1, 1, 0), ImageFormat::Png));
    tree.write("__MACOSX/train/a/0.png", &picture)
        .write("train/.ipynb_checkpoints/0.png", &picture)
        .write("train/a/._0.png", b"resource fork")
        .write("train/a/Thumbs.db", &picture)
        .write(
            "train/a/notes.txt",
            b"BMW photos, taken in the spring of that year",
        )
        .write("train/a/todo", b"P1: sort these")
        .write("train/README", b"")
        .write("docs/labels.csv", b"a,b");
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["a", "b"]);
    assert_eq!(contents(&data.train), [(0, 0), (1, 1)]);
}

#[test]
fn bad_layouts_are_explained() {
    let cases: [(&[&str], &[&str]); 12] = [
        (&[], &["no classes"]),
        (&["cat/0.png", "cat/1.png"], &["only one class", "cat"]),
        (&["cat/0.png", "dog/"], &["dog", "no pictures"]),
        (&["cat/0.png", "dog/1.png"], &["no validation images"]),
        (&["cat/0.png", "dog/1.png", "2.png"], &["2.png", "no class"]),
        (&["train/0.png", "val/1.png"], &["0.png", "no class"]),
        (&["train/a/0.png", "more/a/1.png"], &["1.png", "no class"]),
        (&["val/a/0.png", "b/1.png"], &["no `train` directory"]),
        (
            &["train/a/", "training/a/"],
            &["train and", "training could"],
        ),
        (&["train/", "val/", "Valid/"], &["Valid and", "val could"]),
        (
            &["train/a/0.png", "train/b/1.png", "val/"],
            &["val: no validation images"],
        ),
        (
            &["train/a/0.png", "train/b/1.png", "val/emu/2.png"],
            &["`emu` is not among the training classes"],
        ),
    ];
    for (names, words) in cases {
        assert_fails(Tree::new(names).open(), words);
    }
    let options = &ImageOptions::default();
    assert_fails(ImageData::open("absent".as_ref(), options), &["absent"]);
    let tree = Tree::new(&["0.png"]);
    let file = tree.path().join("0.png");
    assert_fails(
        ImageData::open(&file, options),
        &["0.png", "not a directory"],
    );
}

#[cfg(unix)]
#[test]
fn links_are_followed() {
    let (tree, elsewhere) = (
        Tree::sound(),
        Tree::new(&["a/", "b/", "c/", "c/3.png", "4.png"]),
    );
    tree.link("train/c", elsewhere.path().join("c"))
        .link("val/b/3.png", elsewhere.path().join("4.png"))
        .link("val/b/.#lock", "nowhere");
    let data = tree.open().unwrap();
    assert_eq!(contents(&data.train), [(0, 0), (1, 1), (3, 2)]);
    assert_eq!(contents(&data.val), [(2, 1), (4, 1)]);
}

#[cfg(unix)]
#[test]
fn broken_links_are_errors() {
    let dangling = Tree::sound().link("train/a/gone.png", "absent").open();
    assert_fails(dangling, &["gone.png", "leads nowhere"]);
    let looping = Tree::sound().link("train/a/back", "..").open();
    assert_fails(looping, &["back", "loop"]);
}

#[cfg(unix)]
#[test]
fn a_listing_leaves_out_broken_links_and_names_them_in_order() {
    let (tree, broken) = (Tree::new(&["top/a/0.png"]), ["b", "c", "d", "e", "f"]);
    tree.link("top/up", "..");
    for name in broken {
        tree.link(
            &format!("top/{name}"),
            if name == "d" { "." } else { "gone" },
        );
    }
    let (top, mut errors) = (tree.path().join("top"), Vec::new());
    let listing = crate::walk::survey(&top, 1, &mut errors);
    assert_eq!(listing.folders, [top.join("a"), top.join("up")]);
    assert_eq!(errors.len(), broken.len());
    for (error, name) in errors.iter().zip(broken) {
        assert!(
            error.to_string().contains(&format!("top/{name}")),
            "{error}"
        );
    }
}

#[test]
fn the_seed_decides_the_split() {
    let names: Vec<_> = (0..40).map(|i| format!("{}/{i}.png", i % 2)).collect();
    let tree = Tree::new(&names);
    let val = |seed| {
        let options = ImageOptions {
            seed,
            ..ImageOptions::default()
        };
        contents(&ImageData::open(tree.path(), &options).unwrap().val)
    };
    assert_eq!(val(1), val(1));
    assert_ne!(val(1), val(2));
}

#[test]
fn stored_classes_decide_the_labels() {
    let tree = Tree::sound();
    let data = ImageData::open(tree.path(), &stored(&["b", "emu", "a"])).unwrap();
    assert_eq!(contents(&data.train), [(0, 2), (1, 0)]);
    assert_eq!(contents(&data.val), [(2, 0)]);
    assert!(data.val.file(0).unwrap().ends_with("val/b/2.png"));
    assert_fails(
        ImageData::open(tree.path(), &stored(&["b", "c"])),
        &["class `a`"],
    );
}

#[test]
fn evaluation_takes_the_validation_split_or_everything() {
    let evaluated = |names: &[&str]| {
        let data = ImageData::for_evaluation(Tree::new(names).path(), &stored(&["a", "b"]));
        data.map(|data| (data.train.len(), data.val.len()))
    };
    assert_eq!(
        evaluated(&["train/c/0.png", "train/b/1.png", "val/b/2.png"]).unwrap(),
        (0, 1)
    );
    assert_eq!(evaluated(&["Test/b/0.png"]).unwrap(), (0, 1));
    assert_eq!(
        evaluated(&["train/a/0.png", "train/b/1.png"]).unwrap(),
        (0, 2)
    );
    assert_eq!(
        evaluated(&["b/0.png", "b/1.png", "b/2.png"]).unwrap(),
        (0, 3)
    );
    assert_fails(evaluated(&["a/0.png", "emu/1.png"]), &["`emu`"]);
}

#[test]
fn gtsrb_is_split_by_track_and_never_flipped() {
    for prefix in ["", "GTSRB/Final_Training/Images/"] {
        let name = |id| {
            format!(
                "{prefix}0000{}/0000{}_0000{}.ppm",
                id / 30,
                id % 30 / 3,
                id % 3
            )
        };
        let tree = Tree::new(&Vec::from_iter((0..60).map(name)));
        let data = tree.open().unwrap();
        assert!(!data.flippable && data.held_out);
        let tracks: Vec<_> = contents(&data.val).iter().map(|(id, _)| id / 3).collect();
        let frames: Vec<_> = tracks.chunk_by(u8::eq).map(<[_]>::len).collect();
        assert_eq!(frames, [3; 4]);
    }
    assert!(Tree::sound().open().unwrap().flippable);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_fifth_of_each_class_is_held_out(
        counts in (2..20u8, 1..20u8),
        prefix in prop::sample::select(&["", "train/"][..]),
    ) {
        let label = |id: u8| u32::from(id >= counts.0);
        let all: Vec<_> = (0..counts.0 + counts.1).map(|id| (id, label(id))).collect();
        let names: Vec<_> = all.iter().map(|(id, l)| format!("{prefix}{l}/{id}.png")).collect();
        let tree = Tree::new(&names);
        let data = tree.open().unwrap();

        let val = contents(&data.val);
        for (label, count) in [(0, counts.0), (1, counts.1)] {
            let fifth = if count == 2 { 1.0 } else { (f64::from(count) * 0.2).round() };
            prop_assert_eq!(val.iter().filter(|item| item.1 == label).count(), fifth as usize);
        }
        let mut both = [contents(&data.train), val].concat();
        both.sort();
        prop_assert_eq!(both, all);
    }
}
