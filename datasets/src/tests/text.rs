//! Texts, tokenizers and windows of tokens.

use std::path::Path;

use burn_dataset::Dataset;
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::tempdir;

use super::volumes::write;
use super::{assert_fails, seeded};
use crate::text::pieces::Pieces;
use crate::{
    Error, Order, TextData, TokenBatch, TokenLoader, Tokenizer, Tokens, check_text, is_text,
};

fn open(bytes: impl AsRef<[u8]>, tokenizer: Option<Tokenizer>) -> Result<TextData, Error> {
    let root = tempdir().unwrap();
    let file = root.path().join("input.txt");
    write(&file, bytes);
    TextData::open(&file, tokenizer)
}

fn ids(tokens: &Tokens) -> Vec<u32> {
    tokens.ids(0..tokens.len()).collect()
}

fn text(data: &TextData) -> String {
    data.tokenizer.decode(&ids(&data.all)).unwrap()
}

/// A text in which each token is its own place.
fn counting(count: usize) -> Tokens {
    open(('一'..).take(count).collect::<String>(), None)
        .unwrap()
        .all
}

fn loader(
    tokens: &Tokens,
    context: usize,
    batch_size: usize,
    order: Order,
) -> Result<TokenLoader, Error> {
    TokenLoader::new(
        tokens.clone(),
        context.try_into().unwrap(),
        batch_size.try_into().unwrap(),
        order,
    )
}

fn epoch(loader: &TokenLoader, epoch: usize) -> Vec<TokenBatch> {
    let batches: Vec<_> = loader.epoch(epoch).map(Result::unwrap).collect();
    assert!(
        batches
            .iter()
            .map(|batch| [batch.samples, batch.length])
            .eq(loader.batch_shapes())
    );
    for TokenBatch {
        tokens,
        next,
        samples,
        length,
    } in &batches
    {
        assert_eq!(tokens.len(), samples * length);
        assert!(
            tokens
                .iter()
                .map(|token| token + 1)
                .eq(next.iter().copied())
        );
    }
    batches
}

/// Byte pairs over `a`, `b`, a space and a line end, as `space` and `end` spell them.
fn pairs(space: &str, end: &str, normalizer: Value, pre_tokenizer: Value) -> Tokenizer {
    let merges = [
        ["a", space],
        [space, "a"],
        ["a", "b"],
        [space, space],
        [end, end],
        ["b", end],
        ["ab", "ab"],
    ];
    let bytes = ('!'..='~')
        .chain('¡'..='¬')
        .chain('®'..='Ń')
        .chain(['▁', '\n'])
        .map(String::from);
    let tokens = bytes.chain(merges.map(|pair| pair.concat()));
    let vocab: serde_json::Map<_, _> = tokens
        .zip(0..)
        .map(|(token, id)| (token, json!(id)))
        .collect();
    let special = json!({
        "id": vocab.len(), "content": "<|a b|>", "special": true, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    });
    let file = json!({
        "version": "1.0", "added_tokens": [special], "normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
        "truncation": { "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 },
        "decoder": pre_tokenizer, "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    });
    Tokenizer::from_bytes(file.to_string().as_bytes()).unwrap()
}

fn like_gpt2() -> Tokenizer {
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    pairs("Ġ", "Ċ", Value::Null, byte_level)
}

/// It marks the start of a text, and merges across words.
fn like_llama() -> Tokenizer {
    let prepend = json!({ "type": "Prepend", "prepend": "▁" });
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    pairs(
        "▁",
        "\n",
        json!({ "type": "Sequence", "normalizers": [prepend, replace] }),
        Value::Null,
    )
}

#[test]
fn characters_are_sorted_and_the_last_tenth_is_held_out() {
    let data = open("é😀ba\nabababababababa", None).unwrap();
    assert_eq!(ids(&data.all)[..6], [3, 4, 2, 1, 0, 1]);
    assert_eq!(
        (data.train.len(), ids(&data.val), data.val.get(1).unwrap()),
        (18, vec![2, 1], 1)
    );
    let stored = Tokenizer::from_bytes(&data.tokenizer.to_bytes()).unwrap();
    assert_eq!(
        (stored.len(), stored.encode("a😀\n").unwrap()),
        (5, vec![1, 4, 0])
    );
    assert_fails(stored.encode("aü"), &["'ü'", "U+00FC"]);
    assert_fails(stored.decode(&[5]), &["no token 5"]);
    assert_fails(open("abc", Some(stored)), &["input.txt", "'c'"]);
    assert_fails(Tokenizer::from_bytes(b"{}"), &["not a tokenizer"]);
}

#[test]
fn a_hugging_face_tokenizer_is_stored_and_never_truncates() {
    let tokenizer = Tokenizer::from_bytes(&like_gpt2().to_bytes()).unwrap();
    assert_eq!(tokenizer.len(), 266);
    assert_eq!(
        tokenizer.encode("abab a<|a b|>!ab!").unwrap(),
        [264, 259, 265, 0, 260, 0]
    );
    let long = "abab é😀\n\n <|a b|>".repeat(40_000);
    let data = open(&long, Some(tokenizer.clone())).unwrap();
    assert!(ids(&data.all) == tokenizer.encode(&long).unwrap() && text(&data) == long);
}

#[test]
fn a_windows_file_reads_like_a_clean_one() {
    // Five bytes to a line put a block's end at each place in one.
    let clean = "€\n".repeat(70_000);
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        windows.into_bytes(),
        utf16,
        clean.replace('\n', "\r").into_bytes(),
    ] {
        assert!(text(&open(bytes, None).unwrap()) == clean);
    }
}

#[test]
fn a_folder_is_joined_in_order_and_its_faults_are_named() {
    let root = tempdir().unwrap();
    let files = [
        ("b/1.txt", "two, "),
        ("a.md", "one, "),
        ("c", "three"),
        ("README.md", "note"),
        ("._a.md", "\0"),
    ];
    files
        .iter()
        .for_each(|(name, text)| write(&root.path().join(name), text));
    assert!(is_text(root.path()) && is_text(&root.path().join("c")));
    assert_eq!(
        text(&TextData::open(root.path(), None).unwrap()),
        "one, \ntwo, \nthree"
    );

    write(&root.path().join("d.txt"), b"ok\r\ncaf\xe9 noir");
    write(&root.path().join("e.txt"), "");
    write(&root.path().join("f.txt"), b"cut \xe2\x82");
    write(&root.path().join("g.txt"), "three");
    assert_fails(
        TextData::open(root.path(), None),
        &["d.txt", "UTF-8 in line 2, column 4"],
    );
    let data = TextData::open_skipping_bad(root.path(), None).unwrap();
    // The copy of the last file is split as that file is.
    assert_eq!(
        (text(&data).as_str(), data.skipped.len()),
        ("one, \ntwo, \nthr\nthree\nee", 3)
    );
    let report = check_text(root.path()).unwrap();
    let problems = report
        .problems
        .iter()
        .map(|p| (p.file.strip_prefix(root.path()).unwrap(), p.fatal));
    let expected = [
        ("README.md", false),
        ("d.txt", true),
        ("e.txt", true),
        ("f.txt", true),
        ("g.txt", false),
    ];
    assert!(problems.eq(expected.map(|(name, fatal)| (Path::new(name), fatal))));
    assert_eq!(
        (report.train, report.val, report.classes.concat().as_str()),
        (19, 5, "\n ,ehnortw")
    );
}

#[test]
fn tables_and_pictures_are_no_text() {
    let root = tempdir().unwrap();
    for name in ["labels.csv", "cat/1.jpg", "notes.txt"] {
        write(&root.path().join(name), "file,label");
    }
    assert!(
        !is_text(root.path())
            && !is_text(&root.path().join("labels.csv"))
            && !is_text(&root.path().join("none.txt"))
    );
}

#[test]
fn a_short_text_is_an_error_that_gives_the_numbers() {
    let shuffled = Order::Shuffled { seed: 0 };
    assert_fails(
        loader(&counting(8), 8, 1, shuffled),
        &["input.txt", "context of 8", "has 8"],
    );
    assert_fails(
        loader(&counting(1), 8, 1, Order::Sequential),
        &["too short"],
    );
    assert_eq!(
        loader(&counting(9), 8, 4, shuffled).unwrap().batch_sizes(),
        [1]
    );
}

#[test]
fn each_epoch_has_its_own_offset_and_a_fair_order() {
    let loader = loader(&counting(44), 4, 10, Order::Shuffled { seed: 3 }).unwrap();
    let mut firsts = [0; 44];
    (0..4000).for_each(|number| firsts[epoch(&loader, number)[0].tokens[0] as usize] += 1);
    assert!(
        firsts[..40].iter().all(|count| (65..140).contains(count)),
        "{firsts:?}"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn pieces_have_the_ids_of_the_whole(parts in prop::collection::vec("(a|b|ab| |  |\n|é|'s|<\\|a b\\|>){0,200}", 0..30)) {
        for tokenizer in [like_gpt2(), like_llama()] {
            let mut pieces = Pieces::new(&tokenizer, 600);
            let mut ids: Vec<_> = parts.iter().flat_map(|part| pieces.push(part).unwrap()).collect();
            prop_assert!(!ids.is_empty() || parts.concat().len() < 2000);
            ids.extend(pieces.finish().unwrap());
            prop_assert_eq!(ids, tokenizer.encode(&parts.concat()).unwrap());
        }
    }

    #[test]
    fn evaluation_predicts_each_token_once(count in 2..400usize, context in 1..40usize, batch_size in 1..9usize) {
        let batches = epoch(&loader(&counting(count), context, batch_size, Order::Sequential).unwrap(), 0);
        prop_assert!(batches.iter().rev().skip(1).all(|batch| batch.length == context));
        prop_assert!(batches.into_iter().flat_map(|batch| batch.next).eq(1..count as i32));
    }

    #[test]
    fn training_windows_tile_the_text_and_resume(count in 41..400usize, context in 1..40usize, batch_size in 1..9usize, seed: u64) {
        let loader = loader(&counting(count), context, batch_size, Order::Shuffled { seed }).unwrap();
        let batches = epoch(&loader, 2);
        prop_assert!(loader.epoch_from(2, 1).map(Result::unwrap).eq(batches[1..].iter().cloned()));
        let mut seen: Vec<_> = batches.into_iter().flat_map(|batch| batch.tokens).collect();
        seen.sort_unstable();
        prop_assert!(seen.len() + 2 * context > count && seen.windows(2).all(|pair| pair[0] + 1 == pair[1]));
    }
}

#[test]
fn files_and_folders_named_for_splits_keep_to_them() {
    for names in [
        ["Train.txt", "valid.txt", "test.txt"],
        ["train/a.txt", "VAL/b.txt", "test/c.txt"],
    ] {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in names.into_iter().zip(["aaaaa", "bbb", "cc"]) {
            let file = folder.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        // Nor is a run that was written beside them read as text.
        std::fs::create_dir(folder.path().join("out")).unwrap();
        for name in ["out/run.json", "out/metrics.jsonl"] {
            std::fs::write(folder.path().join(name), "{}").unwrap();
        }
        let data = crate::TextData::open(folder.path(), None).unwrap();
        let text = |tokens: &crate::Tokens| {
            data.tokenizer
                .decode(&tokens.ids(0..99).collect::<Vec<_>>())
                .unwrap()
        };
        assert_eq!([text(&data.train), text(&data.val)], ["aaaaa", "bbb"]);
        let report = crate::check_text(folder.path()).unwrap();
        assert_eq!([report.train, report.val], [5, 3]);
    }
}
