//! The documents of a text, and the files of each split.

use proptest::prelude::*;
use serde_json::json;

use super::tree::Tree;
use super::{assert_fails, seeded};
use crate::{Dataset, Split, SplitMode, TextData, TextOptions, Tokenizer, check_text, is_text};

fn create_tree(files: &[(&str, &str)]) -> Tree {
    let tree = Tree::new(&[""; 0]);
    for (name, text) in files {
        tree.write(name, text.as_bytes());
    }
    tree
}

/// Returns the training text and the validation text.
fn decode_parts(data: &TextData) -> [String; 2] {
    [&data.train, &data.val].map(|tokens| {
        let ids: Vec<_> = tokens.ids(0..tokens.len()).collect();
        data.tokenizer.decode(&ids).unwrap()
    })
}

fn read_parts(files: &[(&str, &str)]) -> [String; 2] {
    decode_parts(&TextData::open(create_tree(files).path(), None).unwrap())
}

#[test]
fn validation_and_test_files_are_never_trained_on() {
    for [train, val, test] in [
        ["wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"],
        ["input.txt", "valid.txt", "test.txt"],
        ["corpus.train", "corpus.dev", "corpus.test"],
        ["book.txt", "book_val.txt", "book_test.txt"],
        ["input.txt", "shakespeare_valid.txt", "test.txt"],
        ["en/input.txt", "en/plays-validation.txt", "test.txt"],
        ["en/train.txt", "en/dev.txt", "test.txt"],
        ["train/test.txt", "eval/train.txt", "testing/a.txt"],
        [
            "en/train-00000-of-00001.txt",
            "en/validation-00000-of-00001.txt",
            "en/test.txt",
        ],
    ] {
        assert_eq!(
            read_parts(&[(train, "aaa"), (val, "bb"), (test, "c")]),
            ["aaa", "bb"],
            "{train}"
        );
    }
    let only_validation = create_tree(&[("valid.txt", "abc")]);
    assert_fails(
        TextData::open(only_validation.path(), None),
        &["no training text", "--val-data"],
    );
}

#[test]
fn nested_source_files_are_no_validation_split() {
    for name in [
        "lib/eval.py",
        "lib/dev/x.py",
        "lib/validate.py",
        "lib/is_valid.py",
    ] {
        let files = [("a.py", "a"), (name, "b"), ("test/x.py", "c")];
        assert_eq!(read_parts(&files), ["a\nb", "c"], "{name}");
    }
}

#[test]
fn non_finite_numbers_in_other_json_fields_are_ignored() {
    // An odd record length puts the block boundaries at different offsets in a record.
    let record = "{\"a\":NaN,\"text\":\"\\\"NaN\",\"b\":[-Infinity,NaN,Infinity]}\n";
    let files = [
        ("train.jsonl", &record.repeat(20_000)[..]),
        ("val.txt", "v"),
    ];
    assert!(read_parts(&files)[0] == ["\"NaN"; 20_000].join("\n"));
}

#[test]
fn documents_get_a_line_break_or_the_end_of_text_token() {
    let files = [
        ("a.txt", "a"),
        ("blood_test.txt", "b"),
        ("src/test/c.txt", "c"),
        ("val.txt", "a b"),
    ];
    assert_eq!(read_parts(&files), ["a\nb\nc", "a b"]);
    let tree = create_tree(&files);
    assert_eq!(check_text(tree.path()).unwrap().train, 5);

    let end = json!({
        "id": 3, "content": "<|endoftext|>", "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    });
    let model =
        json!({ "type": "WordLevel", "unk_token": "a", "vocab": { "a": 0, "b": 1, "c": 2 } });
    let file = json!({ "version": "1.0", "added_tokens": [end], "pre_tokenizer": { "type": "Whitespace" }, "model": model });
    let tokenizer = Tokenizer::from_bytes(file.to_string().as_bytes()).unwrap();
    let data = TextData::open(tree.path(), Some(tokenizer)).unwrap();
    assert_eq!(Vec::from_iter(data.train.ids(0..9)), [0, 3, 1, 3, 2]);
}

#[test]
fn binary_files_are_errors_that_can_be_skipped() {
    let tree = create_tree(&[
        ("input.txt", "0123456789"),
        ("train.bin", "a\0b\0"),
        ("val.bin", "c\0"),
    ]);
    assert!(is_text(tree.path()));
    assert_fails(
        TextData::open(tree.path(), None),
        &["train.bin", "binary", "--skip-bad"],
    );
    let data = TextData::open_skipping_bad(tree.path(), None).unwrap();
    assert_eq!(decode_parts(&data), ["012345678", "9"]);
}

#[test]
fn bad_json_records_are_named_by_line() {
    let long = "{\"text\": \"a\"}\n".repeat(10_000);
    for (last_line, cause) in [
        ("{\"content\": \"b\"}", "[\"content\"]"),
        ("{\"text\": null}", "string field `text`"),
        ("{\"text\": \"b", "invalid JSON"),
    ] {
        let tree = create_tree(&[("a.jsonl", &format!("{long}{last_line}"))]);
        assert_fails(
            TextData::open(tree.path(), None),
            &["a.jsonl", "line 10001", cause],
        );
    }
}

#[test]
fn separate_validation_text_is_never_trained_on_and_repeats_no_training_file() {
    let files = [
        ("a.txt", "aaa"),
        ("valid.txt", "v"),
        ("extra/b.txt", "bb"),
        ("extra/copy.txt", "aaa"),
    ];
    let tree = create_tree(&files);
    let options = TextOptions {
        val_data: Some(tree.path().join("extra")),
        ..TextOptions::default()
    };
    let open = |mode| TextData::open_split(tree.path(), &options, mode).unwrap();
    let data = open(SplitMode::New);
    assert_eq!(decode_parts(&data), ["aaa", "bb"]);
    assert_eq!(
        decode_parts(&open(SplitMode::Resume(&data.split))),
        ["aaa", "bb"]
    );
    assert_eq!(
        decode_parts(&open(SplitMode::Evaluate(&data.split))),
        ["", "bb"]
    );
}

#[test]
fn format_1_joins_raw_files_and_needs_a_training_file_for_a_split() {
    let tree = create_tree(&[("a.jsonl", "{\"text\":\"a\"}"), ("valid.txt", "b\0")]);
    let (options, split) = (TextOptions::default(), Split::empty_format_1());
    let data = TextData::open_split(tree.path(), &options, SplitMode::Evaluate(&split)).unwrap();
    assert_eq!(decode_parts(&data)[1], "{\"text\":\"a\"}b\0");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_records_read_as_the_same_documents_in_files(
        texts in prop::collection::vec("[aé😀\"\\\\\n {}]{1,20}", 1..5),
        repeat_count in prop::sample::select(&[1, 3000][..]),
        form in 0..3,
    ) {
        let texts = Vec::from_iter(texts.iter().map(|text| text.repeat(repeat_count)));
        let records = texts.iter().map(|text| json!({ "id": 1, "text": text }));
        let content = match form {
            0 => format!("{:#}", json!(Vec::from_iter(records))),
            1 => records.map(|record| format!("{record}\r\n\r\n")).collect(),
            _ => records.map(|record| format!("{record}\n").replace('é', "\\u00e9")).collect(),
        };
        let name = if form == 0 { "train.json" } else { "train.jsonl" };
        prop_assert!(read_parts(&[(name, &content), ("val.txt", "v")])[0] == texts.join("\n"));
    }
}
