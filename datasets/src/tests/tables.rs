use proptest::prelude::*;

use super::tree::{Tree, contents, stored};
use super::{assert_fails, seeded};
use crate::{Error, ImageData, ImageOptions};

const PICTURES: [&str; 3] = ["images/0.png", "images/1, é.png", "images/2"];

/// The colour and the class of each sample that a table lists.
fn listed(table: &[u8]) -> Result<Vec<(u8, String)>, Error> {
    let tree = Tree::new(&PICTURES);
    let file = tree.write("Photos.CSV", table).path().join("Photos.CSV");
    let data = ImageData::for_evaluation(&file, &ImageOptions::default())?;
    let through_folder = ImageData::for_evaluation(tree.path(), &ImageOptions::default())?;
    assert_eq!(contents(&through_folder.val), contents(&data.val));
    let name = |(id, label): (u8, u32)| (id, data.classes[label as usize].clone());
    Ok(contents(&data.val).into_iter().map(name).collect())
}

fn expected() -> Vec<(u8, String)> {
    (0..)
        .zip(["cat", "zèbre", "cat"].map(String::from))
        .collect()
}

#[test]
fn columns_are_found_by_heading_or_content() {
    for table in [
        "cat,images/0.png\nzèbre,\"images/1, é.png\"\ncat,images/2",
        "Photos of May\n\nWidth;Class Name;FILE\n1; cat ;2\n1;cat;0.png\n;;\n1;zèbre;1, é.png;\n",
        "sep=;\n;Datei;Tier\n0;images\\0.png;cat\n1;.\\images\\1, é.png;zèbre\n2;images\\2;cat",
        "file\tlabel\n0.png\tcat\n0.png\tcat\n1, é.png\tzèbre\n2\tcat\n",
    ] {
        assert_eq!(listed(table.as_bytes()).unwrap(), expected(), "{table}");
    }
}

#[test]
fn bad_tables_are_explained() {
    let cases: [(&[u8], &[&str]); 10] = [
        (b"0.png,cat\n2,Cat", &["`cat` and `Cat`"]),
        (b"", &["Photos.CSV", "no images"]),
        (b"0.png\n2\n", &["no column of labels"]),
        (b"0.png,cat,indoors", &["several columns"]),
        (
            b"file,label\r\n\r\n0.png,cat\r\n2,\r\n",
            &["line 4", "a label"],
        ),
        (b"0.png,cat\n2,cat,big", &["line 2", "too many fields"]),
        (b"0.png,\"cat\n2,cat", &["line 1", "quote"]),
        (b"0.png,cat\n2,z\xe8bre", &["line 2", "UTF-8"]),
        (b"0.png,cat\n0.png,dog", &["0.png", "`cat` and `dog`"]),
        (b"file,label\ngone,cat\n0.png,cat", &["cannot read", "gone"]),
    ];
    for (table, words) in cases {
        assert_fails(listed(table), words);
    }
}

#[test]
fn a_table_gives_the_same_split_as_class_folders() {
    let names: Vec<_> = (0..20).map(|i| format!("{}/{i}.png", i % 2)).collect();
    let tree = Tree::new(&names);
    let folders = tree.open().unwrap();
    let rows: String = names
        .iter()
        .rev()
        .map(|name| format!("{name},c{}\n", &name[..1]))
        .collect();
    let table = tree.write("labels.csv", rows.as_bytes()).open().unwrap();
    assert_eq!(table.classes, ["c0", "c1"]);
    assert_eq!(contents(&table.train), contents(&folders.train));
    assert_eq!(contents(&table.val), contents(&folders.val));
}

#[test]
fn splits_come_from_two_tables_or_a_column() {
    let tree = Tree::new(&["train/0.png", "train/1.png", "val/0.png"]);
    tree.write(
        "all.csv",
        b"file,y,split\nval/0.png,a,Test\ntrain/0.png,b,train\ntrain/1.png,a,train",
    )
    .write("Train.csv", b"0.png,b\n1.png,a")
    .write("val.csv", b"0.png,a");
    for path in [tree.path(), &tree.path().join("all.csv")] {
        let data = ImageData::open(path, &ImageOptions::default()).unwrap();
        assert_eq!(contents(&data.train), [(0, 1), (1, 0)]);
        assert_eq!((contents(&data.val), data.held_out), (vec![(2, 0)], false));
    }
    assert_fails(
        tree.write("val.csv", b"0.png,emu").open(),
        &["val.csv", "`emu`"],
    );
    assert_fails(tree.write("val.csv", b"").open(), &["val.csv", "no images"]);
}

#[test]
fn notes_beside_class_folders_are_no_table() {
    let tree = Tree::new(&["a/0.png", "a/1.png", "b/2.png"]);
    tree.write("predictions.csv", b"a/0.png,x\nb/2.png,y")
        .write("labels.csv", b"0,a\n1,b")
        .write("test.csv", b"file,label\na/0.png,x");
    assert_eq!(tree.open().unwrap().classes, ["a", "b"]);
}

#[test]
fn a_test_table_without_labels_is_unused() {
    let tree = Tree::new(&["0.png", "1.png", "2.png", "3.png"]);
    tree.write("train.csv", b"0.png,a\n1.png,a\n2.png,b")
        .write("test.csv", b"file\n3.png");
    assert!(tree.open().unwrap().held_out);
}

#[test]
fn the_test_table_of_gtsrb_names_classes_as_its_folders_do() {
    let tree = Tree::new(&["00000.ppm"]);
    tree.write(
        "GT-final_test.csv",
        b"Filename;Width;Roi.X1;ClassId\r\n00000.ppm;1;0;16\r\n",
    );
    let data = ImageData::for_evaluation(tree.path(), &stored(&["00001", "00016"])).unwrap();
    assert_eq!(contents(&data.val), [(0, 1)]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_table_reads_the_same_however_it_is_saved(
        delimiter in prop::sample::select(&[",", ";", "\t"][..]),
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "\r\n\r\n"][..]),
        slash in prop::sample::select(&["/", "\\"][..]),
        [header, quotes, bom, utf16]: [bool; 4],
    ) {
        let cell = |text: &str| match quotes || text.contains(delimiter) {
            true => format!("\"{text}\""),
            false => text.to_owned(),
        };
        let row = |file: &str, label: &str| cell(file) + delimiter + &cell(label) + line_end;
        let mut text = String::from(if bom || utf16 { "\u{feff}" } else { "" });
        text.extend(header.then(|| row("File", "LABEL")));
        for (file, (_, class)) in PICTURES.into_iter().zip(expected()) {
            text += &row(&file.replace('/', slash), &class);
        }
        let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        prop_assert_eq!(listed(if utf16 { &wide } else { text.as_bytes() }).unwrap(), expected());
    }
}

#[test]
fn a_table_over_the_size_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::with_suffix(".csv").unwrap();
    file.as_file().set_len(2 << 30).unwrap();
    let opened = crate::ImageData::open(file.path(), &Default::default());
    super::assert_fails(opened, &["size limit of 1024 MiB"]);
}
