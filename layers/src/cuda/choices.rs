//! Remembers on disk which engine was fastest. Losing the file only costs the time to measure.

use std::io::Write;
use std::path::PathBuf;

use super::libraries;
use crate::device::cache;

/// A rank in a library's list only holds for one card and one version of each library.
fn file(card: &str) -> Option<PathBuf> {
    let found = libraries::found();
    let [cudnn, cublas] = [found.cudnn, found.cublas].map(Option::unwrap_or_default);
    let card = card.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let name = format!(
        "engines-{}-{card}-{cudnn}-{cublas}.jsonl",
        env!("CARGO_PKG_VERSION")
    );
    Some(cache::folder()?.join(name))
}

pub(super) fn recall(card: &str, key: &str) -> Option<[usize; 2]> {
    let text = std::fs::read_to_string(file(card)?).ok()?;
    let lines = text.lines().filter(|line| line.contains(key));
    let mut entries = lines.filter_map(|line| serde_json::from_str::<(String, _)>(line).ok());
    entries.rfind(|entry| entry.0 == key).map(|entry| entry.1)
}

pub(super) fn remember(card: &str, key: &str, choice: [usize; 2]) {
    let append = || {
        let file = file(card)?;
        std::fs::create_dir_all(file.parent()?).ok()?;
        let line = serde_json::to_string(&(key, choice)).ok()? + "\n";
        let opened = std::fs::File::options()
            .create(true)
            .append(true)
            .open(file);
        opened.ok()?.write_all(line.as_bytes()).ok()
    };
    append();
}
