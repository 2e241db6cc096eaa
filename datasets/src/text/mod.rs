//! Language modelling data.

pub(crate) mod blocks;
mod check;
mod corpus;
mod document;
mod file_split;
mod json_lines;
pub(crate) mod loader;
mod overlap;
pub(crate) mod pieces;
mod recovery;
mod selection;
pub(crate) mod tokenizer;
pub(crate) mod tokens;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn_dataset::Dataset;

use crate::split::LayoutRules;
use crate::{Error, Problem, Split, SplitMode, SplitSummary, Tokenizer, Tokens};
pub use check::{check_text, check_text_with};
use corpus::Corpus;
pub use corpus::is_text;
use document::{Document, Span, group_by_document, read_spans};
use pieces::Pieces;
use selection::Documents;
use tokenizer::Alphabet;
use tokens::TokenFile;

/// Stands for the separator between two records of a file until the text is tokenized. No text
/// contains it, since a file that does is binary.
const DOCUMENT_BOUNDARY: char = '\0';

/// How a [`TextData`] is opened.
#[derive(Clone, Default)]
pub struct TextOptions {
    /// Without one, each character of the text is a token.
    pub tokenizer: Option<Tokenizer>,
    /// Whether to leave out the files that are empty, unreadable or not UTF-8.
    pub skip_bad: bool,
    /// A file or directory to validate on, in place of the text's own validation files or its
    /// last tenth.
    pub val_data: Option<PathBuf>,
}

/// A text as tokens.
#[derive(Clone)]
pub struct TextData {
    /// What made the tokens.
    pub tokenizer: Tokenizer,
    /// `train`, followed by `val`.
    pub all: Tokens,
    /// The first nine tenths of the characters, or the files for training.
    pub train: Tokens,
    /// The last tenth, or the files for validation. No file in it repeats one in `train`.
    pub val: Tokens,
    /// Whether `val` is a tenth that was held out, since the files come with no split.
    pub held_out: bool,
    /// The files that [`TextOptions::skip_bad`] left out.
    pub skipped: Vec<Problem>,
    /// The identity and the role of each file, to store with a run.
    pub split: Arc<Split>,
    /// What `val` consists of, in characters.
    pub summary: SplitSummary,
    /// The source of each split, as a phrase for the user.
    pub layout: String,
}

impl TextData {
    /// Encodes a UTF-8 file, or the files of a directory with separators, into a temporary file in the
    /// user's cache folder, and maps that. With no `tokenizer`, each character is a token.
    ///
    /// # Errors
    ///
    /// If there is no text, if a file is not UTF-8 or has a character that `tokenizer` lacks, or if
    /// the tokens cannot be written.
    pub fn open(path: &Path, tokenizer: Option<Tokenizer>) -> Result<Self, Error> {
        let options = TextOptions {
            tokenizer,
            ..TextOptions::default()
        };
        Self::open_split(path, &options, SplitMode::New)
    }

    /// [`TextData::open`] without the files that are empty, unreadable or not UTF-8.
    ///
    /// # Errors
    ///
    /// As [`TextData::open`], if no file is readable.
    pub fn open_skipping_bad(path: &Path, tokenizer: Option<Tokenizer>) -> Result<Self, Error> {
        let options = TextOptions {
            tokenizer,
            skip_bad: true,
            ..TextOptions::default()
        };
        Self::open_split(path, &options, SplitMode::New)
    }

    /// As [`TextData::open`], with the split that `mode` specifies.
    ///
    /// # Errors
    ///
    /// As [`TextData::open`], or if the text does not match the split to resume.
    pub fn open_split(path: &Path, options: &TextOptions, mode: SplitMode) -> Result<Self, Error> {
        let (documents, tokenizer, errors) = scan_corpus(path, options, mode.rules())?;
        check_parts(&documents, mode)?;
        let mut selection = documents.select(mode)?;
        selection.assignment.check_validation(path, "characters")?;
        selection.index_training_text()?;
        let (mut training, mut validation) = (selection.training, selection.validation);
        if selection.token_boundary.is_some() {
            training.append(&mut validation);
        }
        let (all, training_count) = encode_spans(&documents, &tokenizer, [&training, &validation])?;
        let boundary = selection.token_boundary.unwrap_or(training_count);
        let (train, val) = all.split_at(boundary.min(all.len()));
        Ok(Self {
            tokenizer,
            all,
            train,
            val,
            held_out: !documents.has_validation(),
            skipped: errors.into_iter().map(Problem::skipped).collect(),
            split: Arc::new(selection.assignment.split),
            summary: selection.assignment.summary,
            layout: documents.describe_split(),
        })
    }
}

/// Returns the readable files at `path`, their tokenizer, and the errors of the skipped files.
fn scan_corpus<'a>(
    path: &'a Path,
    options: &'a TextOptions,
    rules: LayoutRules,
) -> Result<(Documents<'a>, Tokenizer, Vec<Error>), Error> {
    let mut corpus = Corpus::find(path, options.val_data.as_deref(), rules)?;
    let mut alphabet = Alphabet::default();
    if !options.skip_bad {
        // An unused test file need not be readable.
        corpus.files = corpus.split().concat();
    }
    let needs_alphabet = options.tokenizer.is_none().then_some(&mut alphabet);
    let (documents, mut errors) = scan_files(corpus, needs_alphabet);
    if !errors.is_empty() && (!options.skip_bad || documents.files.is_empty()) {
        return Err(errors.swap_remove(0));
    }
    let tokenizer = (options.tokenizer.clone()).unwrap_or_else(|| alphabet.tokenizer());
    Ok((documents, tokenizer, errors))
}

/// Fails if there are no training files, or none of the validation files that were asked for.
fn check_parts(documents: &Documents, mode: SplitMode) -> Result<(), Error> {
    if let Some(val_data) = documents.val_data.filter(|_| !documents.has_validation()) {
        return Err(Error::layout(val_data, "--val-data has no readable text"));
    }
    let is_evaluation = matches!(mode, SplitMode::Evaluate(_));
    if documents.training_count == 0 && documents.has_validation() && !is_evaluation {
        let problem = "no training text: all files are for validation or testing. Pass the \
                       training text as --data, and the validation text as --val-data";
        return Err(Error::layout(documents.data_path, problem));
    }
    Ok(())
}

/// Reads the files of `corpus`, and adds the characters of those that are used to `alphabet`.
/// Also returns the errors of the unreadable ones.
fn scan_files<'a>(
    mut corpus: Corpus<'a>,
    mut alphabet: Option<&mut Alphabet>,
) -> (Documents<'a>, Vec<Error>) {
    let (mut scanned, mut errors) = (HashMap::new(), Vec::new());
    let (file_count, rules) = (corpus.files.len(), corpus.rules);
    corpus.files.retain(|file| {
        let inspect = |text: &str| alphabet.iter_mut().for_each(|alphabet| alphabet.add(text));
        let document = Document::scan(file, rules, inspect).map_err(|error| errors.push(error));
        document.is_ok_and(|document| scanned.insert(file.clone(), document).is_none())
    });
    let parts = corpus.split();
    let used = parts
        .iter()
        .flatten()
        .filter_map(|file| scanned.remove(file));
    let documents = Documents {
        data_path: corpus.data_path,
        val_data: corpus.val_data,
        rules,
        files: used.collect(),
        training_count: parts[0].len(),
    };
    let Some(alphabet) = alphabet else {
        return (documents, errors);
    };
    if documents.files.len() < file_count {
        // It holds characters of files that are not used.
        *alphabet = Alphabet::default();
        let rescan =
            |file: &Document| Document::scan(&file.path, rules, |text| alphabet.add(text)).err();
        errors.extend(documents.files.iter().filter_map(rescan));
    }
    if rules == LayoutRules::Current
        && (alphabet.remove(DOCUMENT_BOUNDARY) || parts.iter().any(|files| files.len() > 1))
    {
        alphabet.add("\n");
    }
    (documents, errors)
}

/// Tokenizes each of the two `parts` as one text, with a separator between its documents. Returns
/// all tokens, and the first part's count.
fn encode_spans(
    documents: &Documents,
    tokenizer: &Tokenizer,
    parts: [&[Span]; 2],
) -> Result<(Tokens, usize), Error> {
    let separator = (documents.rules == LayoutRules::Current).then(|| tokenizer.find_separator());
    let mut output = TokenFile::new(tokenizer.len())?;
    let mut counts = [0; 2];
    for (spans, count) in parts.into_iter().zip(&mut counts) {
        let mut write = |ids: Result<Vec<u32>, Error>, file: &Path| {
            let ids = ids.map_err(|error| Error::layout(file, error))?;
            *count += ids.len();
            output.write(&ids)
        };
        let mut pieces = Pieces::new(tokenizer, pieces::BYTES);
        for (index, spans) in group_by_document(spans).enumerate() {
            let mut prefix = separator.filter(|_| index > 0);
            read_spans(spans, |text, file| match separator {
                Some(separator) => {
                    let text = text.replace(DOCUMENT_BOUNDARY, separator);
                    write(
                        pieces.push(&[prefix.take().unwrap_or(""), &text].concat()),
                        file,
                    )
                }
                None => write(pieces.push(text), file),
            })?;
        }
        write(pieces.finish(), documents.data_path)?;
    }
    Ok((output.map(documents.data_path)?, counts[0]))
}
