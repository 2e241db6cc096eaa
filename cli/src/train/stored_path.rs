//! Flag values in `run.json`, where a path that is not UTF-8 cannot be a JSON string.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

/// A string, or else an object with the lossy `text` and the platform's `native` code units.
pub(super) fn store_path(path: &OsStr) -> Value {
    match path.to_str() {
        Some(text) => text.into(),
        None => json!({ "text": path.to_string_lossy(), "native": path }),
    }
}

/// The inverse of [`store_path`]. On another platform only the lossy text is usable.
pub fn parse_stored_path(value: &Value) -> Option<PathBuf> {
    let native = OsString::deserialize(&value["native"]).ok();
    let text = || value.as_str().or(value["text"].as_str()).map(Into::into);
    native.or_else(text).map(PathBuf::from)
}
