//! Extracts the `text` field of each record of a JSON Lines or JSON file.

use std::path::Path;

use serde_json::{Deserializer, Value};

use super::DOCUMENT_BOUNDARY;
use crate::Error;
use crate::walk::is_named;

pub(super) fn is_json(file: &Path) -> bool {
    let extension = Path::new(file.extension().unwrap_or_default());
    is_named(extension, &["jsonl", "ndjson", "json"])
}

/// What Python's `json` module writes for the floats that JSON lacks.
const NON_FINITE_LITERALS: [&str; 2] = ["NaN", "Infinity"];

/// Replaces each of [`NON_FINITE_LITERALS`] outside the strings of `json` with a zero. Padding
/// keeps the columns of error messages correct.
fn replace_non_finite_literals(json: &mut String) {
    if !NON_FINITE_LITERALS
        .iter()
        .any(|literal| json.contains(literal))
    {
        return;
    }
    let (mut index, mut is_in_string) = (0, false);
    while let Some(rest @ [byte, ..]) = json.as_bytes().get(index..) {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => index += 1,
            _ if is_in_string => {}
            _ => {
                let mut literals = NON_FINITE_LITERALS.iter();
                if let Some(literal) = literals.find(|l| rest.starts_with(l.as_bytes())) {
                    let width = literal.len();
                    json.replace_range(index..index + width, &format!("{:<width$}", 0));
                }
            }
        }
        index += 1;
    }
}

/// Parses a file's text as it arrives in blocks.
#[derive(Default)]
pub(super) struct RecordParser {
    /// The text after the last complete record.
    pending: String,
    /// The number of lines before `pending`.
    line_count: usize,
    /// The length of `pending` at which to parse again, so that a long record takes linear time.
    retry_length: usize,
    has_text: bool,
}

impl RecordParser {
    /// Returns the texts of the records that `block` completes, with [`DOCUMENT_BOUNDARY`] between
    /// the records of the file. `None` ends the file.
    pub(super) fn push(&mut self, block: Option<&str>, file: &Path) -> Result<String, Error> {
        let mut output = String::new();
        self.pending += block.unwrap_or_default();
        if block.is_some() && self.pending.len() < self.retry_length {
            return Ok(output);
        }
        replace_non_finite_literals(&mut self.pending);
        let count_lines = |text: &str| text.bytes().filter(|&byte| byte == b'\n').count();
        let mut values = Deserializer::from_str(&self.pending).into_iter::<Value>();
        while let Some(value) = values.next() {
            let describe = |line: usize, problem: String| {
                Error::decode(file, format!("line {}: {problem}", self.line_count + line))
            };
            let records = match value {
                Ok(Value::Array(records)) => records,
                Ok(record) => vec![record],
                Err(error) if error.is_eof() && block.is_some() => break,
                // The block may end inside a non-finite literal.
                Err(error) if block.is_some() && error.line() > count_lines(&self.pending) => break,
                Err(error) => {
                    let problem = format!("invalid JSON in column {}", error.column());
                    return Err(describe(error.line(), problem));
                }
            };
            for record in records {
                let Some(text) = record["text"].as_str() else {
                    let line = 1 + count_lines(&self.pending[..values.byte_offset()]);
                    let keys =
                        Vec::from_iter(record.as_object().into_iter().flat_map(|o| o.keys()));
                    let problem =
                        format!("expected a string field `text`, got the fields {keys:?}");
                    return Err(describe(line, problem));
                };
                let text = text.replace(DOCUMENT_BOUNDARY, "");
                if !text.is_empty() {
                    output.extend(self.has_text.then_some(DOCUMENT_BOUNDARY));
                    output += &super::corpus::normalize_line_ends(&text);
                    self.has_text = true;
                }
            }
        }
        let parsed_length = values.byte_offset();
        self.line_count += count_lines(&self.pending[..parsed_length]);
        self.pending.drain(..parsed_length);
        self.retry_length = 2 * self.pending.len();
        if block.is_none() && !self.has_text {
            return Err(Error::decode(file, "the `text` of every record is empty"));
        }
        Ok(output)
    }
}
