//! Tokenizing text that has no word boundary, in bounded memory.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::seeded;
use crate::Tokenizer;
use crate::text::pieces::Pieces;

const PIECE_BYTES: usize = 5000;
const LLAMA_3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

fn build_tokenizer(pre_tokenizer: Value, model: Value) -> Tokenizer {
    let file = json!({
        "version": "1.0", "added_tokens": [], "normalizer": null, "decoder": null,
        "pre_tokenizer": pre_tokenizer, "model": model,
    });
    Tokenizer::from_bytes(file.to_string().as_bytes()).unwrap()
}

fn number_tokens(tokens: impl IntoIterator<Item = String>) -> Value {
    tokens.into_iter().zip(0..).collect()
}

/// BPE with merges of repeated characters: without a pre-tokenizer, with digits in groups of three
/// as in Llama 3, and with a prefix as in Llama 2. Then WordPiece and Unigram.
fn build_tokenizers() -> [Tokenizer; 5] {
    let merges = [
        ["a", "a"],
        ["aa", "aa"],
        ["a", "b"],
        ["1", "1"],
        ["11", "1"],
        ["é", "b"],
        ["▁", "a"],
    ];
    let characters = || "ab1é▁".chars().map(String::from);
    let tokens = || characters().chain(merges.map(|pair| pair.concat()));
    let bpe = json!({ "type": "BPE", "vocab": number_tokens(tokens()), "merges": merges });
    let digits = json!({
        "type": "Split", "pattern": { "Regex": LLAMA_3_PATTERN }, "behavior": "Isolated", "invert": false,
    });
    let prefix = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    let continuations = characters().map(|token| format!("##{token}"));
    let word_piece = json!({
        "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": number_tokens(characters().chain(continuations).chain(["[UNK]".to_owned()])),
    });
    let scores: Vec<_> = tokens()
        .zip(0..)
        .map(|(token, rank)| json!([token, -4.0 - 0.25 * f64::from(rank)]))
        .collect();
    let unigram = json!({ "type": "Unigram", "unk_id": 0, "vocab": scores });
    [
        build_tokenizer(Value::Null, bpe.clone()),
        build_tokenizer(digits, bpe.clone()),
        build_tokenizer(prefix.clone(), bpe),
        build_tokenizer(json!({ "type": "Whitespace" }), word_piece),
        build_tokenizer(prefix, unigram),
    ]
}

/// Returns all ids, and how many of them `finish` gave.
fn encode_in_pieces(tokenizer: &Tokenizer, parts: &[String]) -> (Vec<u32>, usize) {
    let mut pieces = Pieces::new(tokenizer, PIECE_BYTES);
    let mut ids: Vec<_> = parts
        .iter()
        .flat_map(|part| pieces.push(part).unwrap())
        .collect();
    let last = pieces.finish().unwrap();
    ids.extend(&last);
    (ids, last.len())
}

#[test]
fn repeated_patterns_are_cut_at_their_token_boundaries() {
    for (index, tokenizer) in build_tokenizers().iter().enumerate().take(4) {
        for pattern in ["a", "1", "aab", "éb", "a111b1"] {
            let parts = vec![pattern.repeat(1001); 120];
            let (actual, pending_count) = encode_in_pieces(tokenizer, &parts);
            let expected = tokenizer.encode(&parts.concat()).unwrap();
            assert!(actual == expected, "tokenizer {index}, pattern {pattern}");
            assert!(
                pending_count <= 2 * PIECE_BYTES,
                "tokenizer {index}, pattern {pattern}"
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, max_shrink_iters: 0, ..seeded() })]

    #[test]
    fn text_without_spaces_has_the_ids_of_the_whole(
        parts in prop::collection::vec("(a{1,30}|b|1{1,20}|é){50,150}", 40..60),
    ) {
        for (index, tokenizer) in build_tokenizers().iter().enumerate() {
            let (actual, pending_count) = encode_in_pieces(tokenizer, &parts);
            prop_assert!(actual == tokenizer.encode(&parts.concat()).unwrap(), "tokenizer {index}");
            prop_assert!(pending_count <= PIECE_BYTES, "tokenizer {index}");
        }
    }
}

#[test]
fn a_run_of_one_letter_beyond_the_piece_limit_keeps_every_character() {
    let parts = vec!["a".repeat(1 << 20); 9];
    let unigram = build_tokenizers().into_iter().next_back().unwrap();
    let (ids, _) = encode_in_pieces(&unigram, &parts);
    let decoded = unigram.decode(&ids).unwrap();
    assert_eq!(decoded.matches('a').count(), 9 << 20);
}
