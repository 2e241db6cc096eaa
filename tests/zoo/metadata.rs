//! The metadata and the checksum that Smolder stores in a weights file.

use std::fs;

use burn::tensor::Device;
use smolder_zoo::{Metadata, Sizes, find, identify_model};

use super::{collect_tensors, create};
use crate::support::alone;
use crate::support::formula::fill;

fn describe_classifier(names: &[&str]) -> Metadata {
    let entry = find("trafficnet").unwrap();
    let sizes = Sizes {
        classes: names.len(),
        size: 16,
        ..entry.sizes
    };
    let mut preprocessing = entry.preprocessing(sizes);
    (preprocessing.auto_contrast, preprocessing.crop) = (true, Some(0.9));
    Metadata {
        classes: names.iter().map(|&name| name.to_owned()).collect(),
        preprocessing: Some(preprocessing),
        ..Metadata::new(entry, sizes)
    }
}

fn describe_unet(labels: &[i64]) -> Metadata {
    let entry = find("unet2d").unwrap();
    let classes = labels.len();
    Metadata {
        labels: labels.into(),
        ..Metadata::new(
            entry,
            Sizes {
                classes,
                ..entry.sizes
            },
        )
    }
}

#[test]
fn an_export_stores_its_metadata_deterministically_under_the_checksum() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (entry, file) = (find("trafficnet").unwrap(), directory.path().join("export"));
        let metadata = describe_classifier(&["yield", "stop \"now\""]);
        let model = fill(entry.create(metadata.sizes, &Device::flex()).unwrap());
        let export = || {
            entry
                .export_with_metadata(&model, &metadata, &file)
                .unwrap();
            fs::read(&file).unwrap()
        };
        let bytes = export();
        assert!((0..16).all(|_| export() == bytes));
        assert_eq!(entry.read_metadata(&file).unwrap(), metadata);
        assert_eq!(identify_model(&file).unwrap().name, "trafficnet");
        let message = find("resnet18")
            .unwrap()
            .read_metadata(&file)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains("of trafficnet, not of resnet18"),
            "{message}"
        );

        let class_name = bytes.windows(5).position(|it| it == b"yield").unwrap();
        for offset in [class_name, bytes.len() - 4] {
            let mut corrupt = bytes.clone();
            corrupt[offset] ^= 1;
            fs::write(&file, &corrupt).unwrap();
            for result in [
                entry.load(model.clone(), &file).map(drop),
                entry.load_for(model.clone(), &file, &metadata).map(drop),
                entry.load_bytes(model.clone(), corrupt, &file).map(drop),
            ] {
                let message = result.unwrap_err().to_string();
                assert!(message.contains("checksum"), "{message}");
            }
        }
    });
}

#[test]
fn a_plain_export_stores_the_sizes_of_its_tensors() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        for (name, size) in [("trafficnet", 24), ("vit_tiny_patch16_224", 48)] {
            let (entry, file) = (find(name).unwrap(), directory.path().join(name));
            let expected = Sizes {
                classes: 5,
                channels: 2,
                size,
                ..entry.sizes
            };
            let model = create(name, &Device::flex(), |sizes| *sizes = expected);
            entry.export(&model, &file).unwrap();
            assert_eq!(
                entry.read_metadata(&file).unwrap(),
                Metadata::new(entry, expected)
            );
        }
    });
}

#[test]
fn head_rows_are_matched_by_class_name_or_label() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (file, names) = (directory.path().join("export"), describe_classifier);
        let cases: [(_, _, &[Option<usize>]); 6] = [
            (
                names(&["a", "b", "c"]),
                names(&["b", "c", "z"]),
                &[Some(1), Some(2), None],
            ),
            (
                names(&["a", "b", "c"]),
                names(&["c", "a"]),
                &[Some(2), Some(0)],
            ),
            (names(&["a", "b"]), names(&["x", "y"]), &[None, None]),
            (
                names(&["a", "a", "b"]),
                names(&["a", "b"]),
                &[None, Some(2)],
            ),
            (
                Metadata {
                    classes: Vec::new(),
                    ..names(&["a", "b"])
                },
                names(&["x", "y"]),
                &[Some(0), Some(1)],
            ),
            (
                describe_unet(&[0, 7, 200]),
                describe_unet(&[0, 3, 5, 7]),
                &[Some(0), None, None, Some(1)],
            ),
        ];
        for (source, target, rows) in cases {
            let entry = find(&source.model).unwrap();
            let original = fill(entry.create(source.sizes, &Device::flex()).unwrap());
            entry
                .export_with_metadata(&original, &source, &file)
                .unwrap();
            let model = entry.create(target.sizes, &Device::flex()).unwrap();
            let initial = collect_tensors(model.clone());
            let (model, loaded_count) = entry.load_for(model, &file, &target).unwrap();
            assert_eq!(loaded_count, rows.iter().flatten().count());
            let (original, loaded) = (collect_tensors(original), collect_tensors(model));
            for key in ["head.weight", "head.bias"] {
                let [original, initial, loaded] =
                    [&original, &initial, &loaded].map(|it| it[key].iter().collect::<Vec<f32>>());
                let length = loaded.len() / rows.len();
                let expected = rows.iter().enumerate().flat_map(|(index, row)| match row {
                    Some(row) => &original[row * length..][..length],
                    None => &initial[index * length..][..length],
                });
                assert!(expected.eq(&loaded), "{key} for {rows:?}");
            }
        }
    });
}
