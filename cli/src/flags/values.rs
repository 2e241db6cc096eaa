//! Parsers for the values of flags.

use clap::builder::RangedU64ValueParser;

/// Of an image or a patch.
pub(super) const LARGEST_SIDE: usize = 8192;
pub(super) const MOST_SAMPLES: usize = 65_535;

#[derive(Clone, Copy)]
pub(super) enum BatchSize {
    Auto,
    Samples(usize),
}

pub(super) fn batch_size(text: &str) -> Result<BatchSize, String> {
    match text.parse() {
        Ok(samples @ 1..=MOST_SAMPLES) => Ok(BatchSize::Samples(samples)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(BatchSize::Auto),
        _ => Err(format!(
            "expected auto, or a number from 1 to {MOST_SAMPLES}"
        )),
    }
}

pub fn non_negative(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|x: &f64| x.is_finite() && *x >= 0.0);
    number.ok_or("expected a number of zero or more")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    let number = non_negative(text).ok().filter(|&x| x < 1.0);
    number.ok_or("expected a number from 0 to below 1")
}

pub(super) fn positive(text: &str) -> Result<f64, &'static str> {
    non_negative(text)
        .ok()
        .filter(|&x| x > 0.0)
        .ok_or("expected a number above zero")
}

pub fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}
