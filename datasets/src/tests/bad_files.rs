use std::num::NonZeroUsize;

use image::ImageFormat::{Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};
use proptest::prelude::*;

use super::tree::{Tree, contents};
use super::{assert_fails, encode, noise, seeded};
use crate::images::decode::check_image;
use crate::{
    Crop, ImageData, ImageOptions, Images, Interpolation, Loader, Order, Problem, Transform,
    check_images, image_files,
};

const SKIP: ImageOptions = ImageOptions {
    seed: 0,
    classes: None,
    skip_bad: true,
    val_data: None,
    label_column: None,
    is_single_label: false,
};

/// A PNG whose two ends are sound.
fn rotten() -> Vec<u8> {
    let mut png = encode(noise(16, 16, 0), Png);
    png[200..300].fill(0);
    png
}

fn names(problems: &[Problem]) -> Vec<&str> {
    let names = problems.iter().map(|problem| problem.file.file_name());
    names.map(|name| name.unwrap().to_str().unwrap()).collect()
}

fn in_pairs(images: &Images, order: Order) -> Loader {
    let transform = Transform {
        size: 1,
        crop: Crop::Whole,
        interpolation: Interpolation::Bilinear,
    };
    Loader::new(
        images.clone(),
        transform,
        NonZeroUsize::new(2).unwrap(),
        order,
    )
}

#[test]
fn bad_pictures_are_named_on_opening() {
    let jpeg = encode(noise(32, 32, 0), Jpeg);
    let heic = b"\0\0\0\x18ftypheic\0\0\0\0";
    let cases: [(&str, &[u8], &str); 5] = [
        ("empty.jpg", b"", "is empty"),
        ("page.png", b"<html>", "not a JPEG"),
        ("phone.HEIC", b"anything", "not a JPEG"),
        ("phone", heic, "not a JPEG"),
        ("cut.jpg", &jpeg[..jpeg.len() - 99], "truncated"),
    ];
    for (name, bytes, cause) in cases {
        let result = Tree::sound().write(&format!("val/a/{name}"), bytes).open();
        assert_fails(result, &[name, cause]);
    }
}

#[test]
fn skipping_gives_the_set_without_the_bad_files() {
    let tree = Tree::new(&Vec::from_iter(
        (0..20).map(|i| format!("{}/{i}.png", i % 2)),
    ));
    let clean = tree.open().unwrap();
    tree.write("0/1.png", b"").write("1/2.jpg", b"<html>");
    let data = ImageData::open(tree.path(), &SKIP).unwrap();
    assert_eq!(names(&data.skipped), ["1.png", "2.jpg"]);
    assert_eq!(contents(&data.train), contents(&clean.train));
    assert_eq!(contents(&data.val), contents(&clean.val));

    tree.write("stray.png", b"");
    assert_fails(ImageData::open(tree.path(), &SKIP), &["stray.png"]);
}

#[test]
fn a_file_that_fails_late_is_replaced_in_training_and_left_out_in_evaluation() {
    let files = Vec::from_iter((0..6).map(|i| format!("{i}.png")));
    let tree = Tree::new(&files);
    for bad in [0, 2, 3] {
        tree.write(&files[bad], &rotten());
    }
    let images = image_files(files.iter().map(|file| tree.path().join(file)).collect());
    assert_fails(
        in_pairs(&images, Order::Sequential)
            .epoch(0)
            .next()
            .unwrap(),
        &["0.png"],
    );

    let images = images.with_skip_bad(true);
    let batches = |order| {
        let batches = in_pairs(&images, order).epoch(0).map(Result::unwrap);
        Vec::from_iter(batches.map(|batch| {
            let colours = batch.pixels.chunks(3).map(|pixel| usize::from(pixel[0]));
            assert_eq!(Vec::from_iter(colours), batch.samples);
            batch.samples
        }))
    };
    let training = batches(Order::Shuffled { seed: 0 });
    assert!(training.iter().all(|batch| batch.len() == 2));
    let mut training = training.concat();
    training.sort();
    assert_eq!(training, [1, 1, 4, 4, 4, 5]);
    assert_eq!(batches(Order::Sequential), [vec![1], vec![4, 5]]);
    assert_eq!(names(&images.skipped()), ["0.png", "2.png", "3.png"]);

    let none = image_files(vec![tree.path().join("0.png")]).with_skip_bad(true);
    let mut epoch = in_pairs(&none, Order::Shuffled { seed: 0 }).epoch(0);
    assert_fails(epoch.next().unwrap(), &["0.png", "no picture of its split"]);
}

#[test]
fn a_check_finds_every_problem() {
    let files = [
        "train/a/0.png",
        "train/b/1.png",
        "val/b/2.png",
        "val/emu/3.png",
        "val/4.png",
    ];
    let tree = Tree::new(&files);
    tree.write("train/a/empty.jpg", b"")
        .write("train/b/rotten.png", &rotten())
        .write("train/b/twin.png", &encode(noise(4, 4, 0), Png))
        .write("val/a/twin.bmp", &encode(noise(4, 4, 0), Bmp));
    let report = check_images(tree.path(), 0).unwrap();
    assert_eq!(report.classes, ["a", "b"]);
    assert_eq!((report.train, report.val), (3, 2));
    assert_eq!(report.per_class, [[1, 1], [2, 1]]);
    let found = ["empty.jpg", "4.png", "emu", "rotten.png", "twin.bmp"];
    assert_eq!(names(&report.problems), found);
    let (twin, others) = report.problems.split_last().unwrap();
    assert!(!twin.fatal && twin.message.contains("twin.png"));
    assert!(others.iter().all(|problem| problem.fatal));

    assert_eq!(check_images(Tree::sound().path(), 0).unwrap().problems, []);
    assert_fails(check_images("absent".as_ref(), 0), &["absent"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn truncation_shows_before_the_first_step(
        format in prop::sample::select(&[Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP][..]),
        is_large: bool,
        kept in 0.0..0.9,
    ) {
        // A large one is longer than the part that is read for its header.
        let side = if is_large { 200 } else { 12 };
        let mut image = noise(side, side, 0);
        image.iter_mut().for_each(|level| *level &= 0xc0);
        let (bytes, tree) = (encode(image, format), Tree::new(&["a/"]));
        let file = tree.write("cut", &bytes).path().join("cut");
        check_image(&file).unwrap();
        tree.write("cut", &bytes[..(bytes.len() as f64 * kept) as usize]);
        assert_fails(check_image(&file), &["cut"]);
    }
}
