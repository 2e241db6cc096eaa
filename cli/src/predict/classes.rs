//! Prints the likeliest classes of each picture.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor, activation::softmax};
use serde::Serialize;
use serde_json::json;
use smolder_datasets::image_files;
use smolder_training::Error;
use smolder_zoo::{Classifier, hub};

use super::{Flags, Results};
use crate::output::note;
use crate::pictures;
use crate::weights::Trained;

const TOP: usize = 5;

#[derive(Serialize)]
struct Guess {
    index: usize,
    label: String,
    probability: f32,
}

pub(super) fn run(
    flags: &Flags,
    trained: &Trained,
    model: Classifier,
    files: &[PathBuf],
    results: &mut Results,
) -> Result<()> {
    ensure!(
        flags.out.is_none(),
        "--out takes masks, and {} is a classifier",
        trained.entry.name
    );
    let (images, names, mut tops) = (
        image_files(files.to_vec()).with_skip_bad(true),
        class_names(trained),
        Vec::new(),
    );
    let indices = pictures::classify(&flags.inference, trained, model, &images, |mut outputs| {
        let logits = Tensor::<2>::from_data(outputs.remove(0).convert::<f32>(), &Device::flex());
        if logits.clone().is_inf().any().into_scalar::<bool>() {
            return Err(Error::NotANumber);
        }
        let rows = softmax(logits, 1).iter_dim(0);
        tops.extend(rows.map(|row| likeliest(row.into_data().iter(), &names)));
        Ok(())
    })?;

    results.problems.extend(images.skipped());
    for (index, top) in indices.into_iter().zip(tops) {
        let file = files[index].display().to_string();
        let guesses = top
            .iter()
            .map(|guess| format!("{:7.1}%  {}", 100.0 * guess.probability, guess.label));
        let value = json!({ "file": file, "top": top });
        results.push(value, [file].into_iter().chain(guesses));
    }
    Ok(())
}

fn class_names(trained: &Trained) -> Vec<String> {
    let (entry, run) = (trained.entry, &trained.description);
    match run.classes.is_empty()
        && entry.repository.is_some()
        && run.sizes.classes == entry.sizes.classes
    {
        false => run.classes.clone(),
        true => hub::imagenet_classes().unwrap_or_else(|error| {
            note(format_args!(
                "classes go by number, since their names are missing: {error}"
            ));
            Vec::new()
        }),
    }
}

fn likeliest(probabilities: impl Iterator<Item = f32>, names: &[String]) -> Vec<Guess> {
    let mut ranked: Vec<_> = probabilities.enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let guess = |(index, probability): (usize, f32)| Guess {
        index,
        label: names
            .get(index)
            .cloned()
            .unwrap_or_else(|| index.to_string()),
        probability,
    };
    ranked.into_iter().take(TOP).map(guess).collect()
}
