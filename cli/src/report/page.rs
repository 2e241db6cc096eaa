//! The document, and the pieces that its sections share.

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use image::{ImageFormat, RgbImage};
use maud::{Html, html};

const OPENING: &str = r#"<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><meta name="generator" content="smolder">"#;
/// A second guard beside the escaping: the browser runs no script and fetches nothing.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";

pub fn is_report(path: &Path) -> bool {
    let mut prefix = [0; OPENING.len()];
    let mut read_prefix = || File::open(path)?.read_exact(&mut prefix);
    path.is_file() && read_prefix().is_ok() && prefix == OPENING.as_bytes()
}

pub fn document(name: &str, body: Html) -> String {
    let head = html! {
        meta http-equiv="Content-Security-Policy" content=(POLICY);
        meta name="viewport" content="width=device-width, initial-scale=1";
        title { (name) " · Smolder" }
        style { (Html::from_already_escaped_const(include_str!("style.css"))) }
    };
    format!(
        "{OPENING}{}</head><body><main>{}</main></body></html>\n",
        head.into_string(),
        body.into_string()
    )
}

pub fn picture(image: &RgbImage, description: &str) -> Result<Html> {
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png)?;
    let encoded = BASE64_STANDARD.encode(png.into_inner());
    Ok(html! { img alt=(description) src={ "data:image/png;base64," (encoded) }; })
}

pub fn file_name(file: &Path) -> Html {
    let name = file.file_name().unwrap_or_default();
    html! { bdi title=(file.display()) { (name.display()) } }
}

/// An entry of a legend.
pub fn key(colour: &str, name: &str) -> Html {
    html! { span.key { i style={ "background:" (colour) } {} bdi { (name) } } }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// With commas between the thousands.
pub fn count(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// Says whether a bound has cut the work short.
pub fn part_of(part: usize, whole: usize) -> String {
    match part == whole {
        true => count(whole),
        false => format!("{} of the {}", count(part), count(whole)),
    }
}
