//! The part of the page that needs the run's weights and its data.

use std::path::Path;

use anyhow::{Result, anyhow};
use burn::tensor::Device;
use maud::{Html, html};
use rand::{SeedableRng, rngs::ChaCha8Rng, seq::index};
use serde_json::Value;
use smolder_datasets::Problem;
use smolder_zoo::Model;

use super::{Flags, classes, masks, samples};
use crate::output::{Skipped, note};
use crate::pictures;
use crate::validation::Source;
use crate::weights::Trained;

#[derive(Default)]
pub struct Findings {
    pub section: Html,
    /// For `--json`.
    pub figures: Value,
    /// What is missing from the section, or is not as a reader would assume.
    pub notes: Vec<String>,
}

impl Findings {
    pub fn new(section: Html, figures: Value, problems: Vec<Problem>) -> Self {
        let mut skipped = Skipped::default();
        skipped.list(problems);
        let files = skipped.files();
        let notes = files.first().map(|first| {
            format!(
                "Left out: {} file(s) that cannot be read, such as {first}",
                files.len()
            )
        });
        Self {
            section,
            figures,
            notes: notes.into_iter().collect(),
        }
    }

    fn lacking(mut self, reason: String) -> Self {
        note(&reason);
        self.notes.push(reason);
        self
    }
}

pub fn examine(flags: &Flags, trained: &Trained, data: Option<&Path>) -> Result<Findings> {
    (flags.layout).check_model(trained.entry, data.unwrap_or(&flags.run))?;
    let mut findings = match trained.load(&Device::flex()) {
        Ok(model) => with_model(flags, trained, &model, data)?,
        // A live run has no weights before its first save.
        Err(error) => {
            Findings::default().lacking(format!("The weights cannot be loaded: {error:#}"))
        }
    };
    findings.section = html! {
        section {
            h2 { "Predictions" }
            @for text in &findings.notes { p.note { (text) } }
            (findings.section)
        }
    };
    Ok(findings)
}

fn with_model(
    flags: &Flags,
    trained: &Trained,
    model: &Model,
    data: Option<&Path>,
) -> Result<Findings> {
    let without_data = |error: anyhow::Error| {
        if flags.layout.val_data.is_some() || flags.layout.masks.is_some() {
            return Err(error);
        }
        if flags.data.is_some() {
            return Err(error.context("--data"));
        }
        let findings = match model {
            Model::Gpt(model) => samples::examine(trained, model, None)?,
            _ => Findings::default(),
        };
        Ok(findings.lacking(format!(
            "The run's data cannot be used ({error:#}). Name its place with --data."
        )))
    };
    let source = match data {
        Some(path) if path.exists() || pictures::is_built_in(path) => {
            match Source::new(&flags.run, trained, path, &flags.layout, true) {
                Ok(source) => source,
                Err(error) => return without_data(error),
            }
        }
        Some(path) => return without_data(anyhow!("{} does not exist", path.display())),
        None => return without_data(anyhow!("run.json does not name it")),
    };
    // The outer result is the data's. A failure of the device is no reason for half a page.
    let examined = match model {
        Model::Classifier(model) => source
            .open_images()
            .map(|data| classes::examine(flags, trained, model.clone(), data)),
        Model::UNet2d(model) => source
            .open_cases()
            .map(|data| masks::examine::<4, 3>(flags, trained, model.clone(), data)),
        Model::UNet3d(model) => source
            .open_cases()
            .map(|data| masks::examine::<5, 4>(flags, trained, model.clone(), data)),
        Model::Gpt(model) => source
            .open_text()
            .map(|data| samples::examine(trained, model, Some(data))),
    };
    let mut findings = match examined {
        Ok(findings) => findings?,
        Err(error) => return without_data(error),
    };
    if let Some(path) = data.filter(|_| source.has_new_samples()) {
        let (path, counts) = (path.display(), source.describe_counts());
        (findings.notes).push(format!("{path} is not exactly the run's data: {counts}."));
    }
    Ok(findings)
}

/// Up to `most` indices, in order. A fixed stride could fall in step with the classes.
pub fn choose(count: usize, most: usize) -> Vec<usize> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut chosen = index::sample(&mut random, count, most.min(count)).into_vec();
    chosen.sort_unstable();
    chosen
}
