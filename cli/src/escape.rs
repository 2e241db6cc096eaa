//! Escapes the characters with which a file or class name could control a terminal, or forge a line
//! of output.

use std::fmt::{self, Display};

use clap::builder::StyledStr;
use clap::error::ContextValue;

/// Control characters, line separators, and Unicode's `Bidi_Control` characters.
fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

fn escape_with(text: impl Display, escape: impl Fn(char) -> String) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        match needs_escape(character) {
            true => escaped += &escape(character),
            false => escaped.push(character),
        }
    }
    escaped
}

/// `text` as one line, with escapes such as `\n` and `\u{1b}`. Backslashes stay as they are, so
/// Windows paths are readable, and escaping twice changes nothing.
pub fn escape_line(text: impl Display) -> String {
    escape_with(text, |character| character.escape_default().to_string())
}

/// As [`escape_line`], but newlines and tabs are kept.
pub fn escape_text(text: impl Display) -> String {
    escape_with(text, |character| match character {
        '\n' | '\t' => character.to_string(),
        _ => escape_line(character),
    })
}

/// `value` as compact JSON. `serde_json` itself escapes only the characters below U+0020.
pub fn escape_json(value: &serde_json::Value) -> String {
    escape_with(value, |character| format!("\\u{:04x}", character as u32))
}

/// An error message of several lines. In any other error, a newline is escaped.
#[derive(Debug)]
pub struct Lines(pub Vec<String>);

impl Lines {
    /// The lines of a `message` that holds no names.
    pub fn split(message: &str) -> Self {
        Self(message.lines().map(str::to_owned).collect())
    }
}

impl Display for Lines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(escape_line).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Lines {}

/// The message of `error` and of its causes, escaped.
pub fn escape_error(error: &anyhow::Error) -> Lines {
    let messages = error.chain().map(|cause| match cause.is::<Lines>() {
        true => cause.to_string(),
        false => escape_line(cause),
    });
    Lines::split(&messages.collect::<Vec<_>>().join(": "))
}

/// The plain text of a usage error with the arguments that it quotes escaped, or `None` if none of
/// them needs that.
pub fn escape_usage_error(usage: &clap::Error) -> Option<String> {
    let original = usage.render().ansi().to_string();
    let mut text = original.clone();
    for (_, value) in usage.context() {
        if let ContextValue::String(argument) = value {
            text = text.replace(argument, &escape_line(argument));
        }
    }
    (text != original).then(|| escape_text(StyledStr::from(text)))
}
