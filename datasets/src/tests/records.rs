use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use image::Rgb;

use super::assert_fails;
use super::tree::{Tree, contents, stored};
use crate::ImageData;

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sides: Vec<_> = shape.iter().flat_map(|side| side.to_be_bytes()).collect();
    [&[0, 0, 8, shape.len() as u8], &sides[..], values].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn mnist() -> Tree {
    let tree = Tree::new(&["notes/"]);
    tree.write(
        "train-images.idx3-ubyte",
        &idx(&[3, 2, 3], &Vec::from_iter(0..18)),
    )
    .write("train-labels-idx1-ubyte", &idx(&[3], &[7, 1, 7]))
    .write(
        "t10k-images-idx3-ubyte.gz",
        &gzip(&idx(&[1, 2, 3], &[99; 6])),
    )
    .write("t10k-labels-idx1-ubyte.gz", &gzip(&idx(&[1], &[7])));
    tree
}

#[test]
fn mnist_is_read_plain_or_gzipped() {
    let data = mnist().open().unwrap();
    assert_eq!(data.classes, ["1", "7"]);
    assert_eq!((data.flippable, data.native_size), (false, Some(3)));
    assert_eq!(contents(&data.train), [(0, 1), (6, 0), (12, 1)]);
    assert_eq!(contents(&data.val), [(99, 1)]);
    let image = data.train.get(1).unwrap().image;
    assert_eq!((image.dimensions(), image[(1, 1)]), ((3, 2), Rgb([10; 3])));
}

#[test]
fn damaged_mnist_files_are_named() {
    let (images, labels) = ("train-images.idx3-ubyte", "train-labels-idx1-ubyte");
    let zipped = gzip(&idx(&[3], &[7, 1, 7]));
    for (name, bytes, cause) in [
        (images, Vec::new(), "empty"),
        (images, idx(&[3, 2, 3], &[0; 17]), "truncated"),
        (images, idx(&[3, 2, 3], &[0; 19]), "longer"),
        (images, idx(&[u32::MAX; 3], &[]), "over 8 GiB"),
        (images, idx(&[3, 0, 3], &[]), "is empty"),
        (images, idx(&[3], &[0; 3]), "not an IDX file"),
        (labels, idx(&[2], &[0; 2]), "2 labels for 3"),
        (labels, zipped[..zipped.len() - 4].to_vec(), "truncated"),
    ] {
        assert_fails(mnist().write(name, &bytes).open(), &[name, cause]);
    }
    let tree = mnist();
    std::fs::remove_file(tree.path().join(labels)).unwrap();
    assert_fails(tree.open(), &[images, labels]);
}

/// A record whose red is `id`, whose green is the row, and whose blue is the column.
fn record(prefix: &[u8], id: u8) -> Vec<u8> {
    let plane = |level: fn(usize) -> usize| Vec::from_iter((0..1024).map(|at| level(at) as u8));
    [
        prefix,
        &[id; 1024],
        &plane(|at| at / 32),
        &plane(|at| at % 32),
    ]
    .concat()
}

#[test]
fn cifar_10_is_read_with_its_names() {
    let tree = Tree::new(&["cifar-10-batches-bin/"]);
    let write = |name, bytes: &[u8]| tree.write(&format!("cifar-10-batches-bin/{name}"), bytes);
    write(
        "data_batch_1.bin",
        &[record(&[1], 0), record(&[0], 1)].concat(),
    );
    write("data_batch_2.bin", &record(&[1], 2));
    write("test_batch.bin", &record(&[1], 3));
    write("batches.meta.txt", b"airplane\r\nautomobile\r\n\r\n");
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["airplane", "automobile"]);
    assert_eq!((data.flippable, data.native_size), (true, Some(32)));
    assert_eq!(contents(&data.train), [(0, 1), (1, 0), (2, 1)]);
    assert_eq!(data.val.get(0).unwrap().image[(5, 9)], Rgb([3, 9, 5]));
    assert!(data.train.file(2).unwrap().ends_with("data_batch_2.bin"));

    let cut = write("data_batch_2.bin", &record(&[1], 2)[1..]).open();
    assert_fails(cut, &["data_batch_2.bin", "truncated"]);
    let unnamed = write("data_batch_2.bin", &record(&[2], 2)).open();
    assert_fails(unnamed, &["data_batch_2.bin", "label 2"]);
}

#[test]
fn cifar_100_uses_the_fine_labels() {
    let tree = Tree::new(&["notes/"]);
    tree.write(
        "train.bin",
        &[record(&[0, 10], 0), record(&[0, 2], 1)].concat(),
    )
    .write("test.bin", &record(&[19, 10], 2));
    let data = tree.open().unwrap();
    assert_eq!(data.classes, ["02", "10"]);
    assert_eq!(contents(&data.val), [(2, 1)]);
    assert_fails(
        ImageData::for_evaluation(tree.path(), &stored(&["02"])),
        &["test.bin", "`10`"],
    );
}

#[test]
fn a_gap_among_the_files_of_cifar_10_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (name, pixel) in [
        ("data_batch_1.bin", 1),
        ("data_batch_3.bin", 1),
        ("test_batch.bin", 0),
    ] {
        let mut records = [[0; 3073], [1; 3073]].concat();
        records[1] = pixel;
        std::fs::write(folder.path().join(name), records).unwrap();
    }
    let problems = crate::check_images(folder.path(), 0).unwrap().problems;
    let missing: Vec<_> = problems
        .iter()
        .filter(|problem| problem.fatal)
        .map(|problem| problem.file.file_name().unwrap())
        .collect();
    assert_eq!(missing, ["data_batch_2.bin"]);
}
