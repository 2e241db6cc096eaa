//! What a language model writes.

use anyhow::Result;
use maud::html;
use serde_json::json;
use smolder_datasets::{Dataset, TextData, Tokenizer};
use smolder_training::Sampler;
use smolder_zoo::Gpt;

use super::task::Findings;
use crate::weights::Trained;

const SAMPLES: usize = 3;
const TEMPERATURE: f32 = 0.8;

/// Without data, the model starts from a line break.
pub fn examine(trained: &Trained, model: &Gpt, data: Option<TextData>) -> Result<Findings> {
    let tokenizer = trained.tokenizer()?;
    let (given, added) = if tokenizer.is_by_character() {
        (80, 320)
    } else {
        (20, 80)
    };
    let mut samples = Vec::new();
    for number in 0..SAMPLES {
        let passage = data.as_ref().map(|TextData { val, .. }| {
            let start = number * val.len() / SAMPLES;
            val.ids(start..start + given + added).collect::<Vec<_>>()
        });
        let mut prompt = passage.unwrap_or_else(|| tokenizer.encode("\n").unwrap_or_default());
        if prompt.is_empty() {
            prompt.push(0);
        }
        let real = prompt.split_off(given.min(prompt.len().div_ceil(2)));
        let mut sampler = Sampler::new(TEMPERATURE, None, number as u64);
        let written: Vec<_> = model
            .generate(&prompt, |logits| sampler.draw(logits))
            .take(added)
            .collect();
        samples.push([
            tokenizer.decode(&prompt)?,
            sequel(&tokenizer, &prompt, &written)?,
            sequel(&tokenizer, &prompt, &real)?,
        ]);
    }
    let section = html! {
        p { "The saved weights go on from a " mark { "prompt" } ", at a temperature of " (TEMPERATURE) "." }
        @for [prompt, written, real] in &samples {
            .pair {
                @for (name, text) in [("The model", written), ("The validation text", real)] {
                    @if !text.is_empty() {
                        figure { figcaption.muted { (name) } pre { mark { (prompt) } (text) } }
                    }
                }
            }
        }
    };
    let texts: Vec<_> = samples
        .iter()
        .map(|[prompt, text, _]| json!({ "prompt": prompt, "text": text }))
        .collect();
    let skipped = data.map(|data| data.skipped).unwrap_or_default();
    Ok(Findings::new(section, json!({ "texts": texts }), skipped))
}

/// Some tokenizers decode a token differently at the start of a text.
fn sequel(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32]) -> Result<String> {
    let whole = tokenizer.decode(&[prompt, tokens].concat())?;
    Ok(match whole.strip_prefix(&tokenizer.decode(prompt)?) {
        Some(rest) => rest.to_owned(),
        None => tokenizer.decode(tokens)?,
    })
}
