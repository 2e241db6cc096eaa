//! Text to tokens and back.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Override};

use crate::{Error, read_bounded};

/// A `tokenizer.json` takes about 130 bytes for a token, so this is a vocabulary of a million.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// The end-of-text tokens of GPT-2, Llama 3, SentencePiece and Gemma vocabularies.
const END_OF_TEXT_TOKENS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>"];

/// Turns text into token ids: by character, or as a Hugging Face `tokenizer.json` says.
#[derive(Clone)]
pub struct Tokenizer(Arc<Kind>);

enum Kind {
    /// Sorted.
    Characters(Vec<char>),
    HuggingFace {
        inner: Box<tokenizers::Tokenizer>,
        json: String,
        len: usize,
    },
}

impl Tokenizer {
    /// A token for each character in `text`, in the order of their code points.
    pub fn characters(text: &str) -> Self {
        let mut alphabet = Alphabet::default();
        alphabet.add(text);
        alphabet.tokenizer()
    }

    /// Reads a Hugging Face `tokenizer.json`, or a file of [`Tokenizer::to_bytes`].
    ///
    /// # Errors
    ///
    /// If the file is unreadable, over 128 MiB, or no tokenizer.
    pub fn open(file: &Path) -> Result<Self, Error> {
        let bytes = read_bounded(file, MAX_FILE_BYTES).map_err(|cause| Error::io(file, cause))?;
        Self::from_bytes(&bytes).map_err(|error| Error::decode(file, error))
    }

    /// [`Tokenizer::open`] for the content of a file.
    ///
    /// # Errors
    ///
    /// If that is no tokenizer.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let invalid = |cause: String| Error::Invalid(format!("not a tokenizer: {cause}"));
        let json = encoding_rs::UTF_8.decode(bytes).0.into_owned();
        let value: Value = serde_json::from_str(&json).map_err(|e| invalid(e.to_string()))?;
        if let Some(characters) = value["characters"].as_str() {
            return Ok(Self::characters(characters));
        }
        let inner = Box::new(tokenizers::from_str(&json).map_err(|e| invalid(e.to_string()))?);
        // Ids may have gaps.
        let len = inner
            .get_vocab(true)
            .map(|(_, id)| id as usize + 1)
            .max()
            .unwrap_or(0);
        Ok(Self(Arc::new(Kind::HuggingFace { inner, json, len })))
    }

    /// The content of a JSON file that holds this tokenizer.
    pub fn to_bytes(&self) -> Vec<u8> {
        match &*self.0 {
            Kind::Characters(characters) => json!({ "characters": String::from_iter(characters) })
                .to_string()
                .into_bytes(),
            Kind::HuggingFace { json, .. } => json.clone().into_bytes(),
        }
    }

    /// One more than the highest id.
    pub fn len(&self) -> usize {
        match &*self.0 {
            Kind::Characters(characters) => characters.len(),
            Kind::HuggingFace { len, .. } => *len,
        }
    }

    /// Whether there are no tokens at all.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether each character is a token.
    pub fn is_by_character(&self) -> bool {
        matches!(*self.0, Kind::Characters(_))
    }

    /// Returns the text between two documents: the end-of-text token, or else a line break. It is
    /// empty if the vocabulary has neither.
    pub(super) fn find_separator(&self) -> &'static str {
        let is_token = |text: &&str| {
            let is_own_id = |&id: &u32| self.decode(&[id]).is_ok_and(|token| token == *text);
            self.encode(text).is_ok_and(|ids| ids.iter().any(is_own_id))
        };
        let line_break = || self.encode("\n").map_or("", |_| "\n");
        END_OF_TEXT_TOKENS
            .into_iter()
            .find(is_token)
            .unwrap_or_else(line_break)
    }

    /// The ids of `text`, with no special tokens added, no padding and no truncation.
    ///
    /// # Errors
    ///
    /// If `text` has a character that the tokenizer lacks.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        match &*self.0 {
            Kind::Characters(characters) => {
                let id = |character: char| match characters.binary_search(&character) {
                    Ok(id) => Ok(id as u32),
                    Err(_) => Err(Error::Invalid(format!(
                        "the character {character:?} (U+{:04X}) is not in the vocabulary",
                        u32::from(character)
                    ))),
                };
                text.chars().map(id).collect()
            }
            Kind::HuggingFace { inner, .. } => {
                let mut options = EncodeOptions::default();
                options.add_special_tokens = false;
                options.padding = Override::Off;
                options.truncation = Override::Off;
                let encodings = inner.encode(text, &options).wait();
                let encodings = encodings
                    .map_err(|cause| Error::Invalid(format!("cannot tokenize: {cause}")))?;
                Ok(encodings
                    .iter()
                    .flat_map(|encoding| encoding.ids())
                    .copied()
                    .collect())
            }
        }
    }

    /// The text of `ids`, special tokens included. Bytes that form no character become U+FFFD.
    ///
    /// # Errors
    ///
    /// If an id is not below [`Tokenizer::len`].
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.len()) {
            return Err(Error::Invalid(format!(
                "no token {id} in a vocabulary of {}",
                self.len()
            )));
        }
        match &*self.0 {
            Kind::Characters(characters) => {
                Ok(ids.iter().map(|&id| characters[id as usize]).collect())
            }
            Kind::HuggingFace { inner, .. } => (inner.decode(ids, &DecodeOptions::keep_specials()))
                .map_err(|cause| Error::Invalid(format!("cannot turn tokens into text: {cause}"))),
        }
    }
}

/// Which code points have been met.
#[derive(Default)]
pub(super) struct Alphabet(Vec<bool>);

impl Alphabet {
    pub(super) fn add(&mut self, text: &str) {
        self.0.resize(char::MAX as usize + 1, false);
        text.chars()
            .for_each(|character| self.0[character as usize] = true);
    }

    /// Removes `character`, and returns whether it was there.
    pub(super) fn remove(&mut self, character: char) -> bool {
        self.0
            .get_mut(character as usize)
            .is_some_and(std::mem::take)
    }

    pub(super) fn characters(&self) -> impl Iterator<Item = char> {
        (0..)
            .zip(&self.0)
            .filter(|(_, met)| **met)
            .filter_map(|(code, _)| char::from_u32(code))
    }

    pub(super) fn tokenizer(&self) -> Tokenizer {
        Tokenizer(Arc::new(Kind::Characters(self.characters().collect())))
    }
}
