//! A U-Net's masks beside the true ones.

use anyhow::{Result, ensure};
use maud::{Html, html};
use serde_json::json;
use smolder_datasets::{Case, Dataset, Dice, SegmentationData};
use smolder_training::Segmentation;
use smolder_zoo::UNet;

use super::Flags;
use super::page::{file_name, key, part_of, picture};
use super::slice::{Slice, colour};
use super::task::{Findings, choose};
use crate::flags::naming_the_flag;
use crate::weights::Trained;

const MOST_CASES: usize = 24;
const CASES_SHOWN: usize = 6;

pub fn examine<const D: usize, const L: usize>(
    flags: &Flags,
    trained: &Trained,
    model: UNet<D>,
    data: SegmentationData,
) -> Result<Findings> {
    let run = &trained.description;
    let window = run.sliding_window(flags.inference.batch_size(run.batch_size)?);
    let task = Segmentation::<_, D, L> {
        forward: UNet::forward,
    };
    let mut step = flags.inference.step(model, task)?;
    let (mut dice, mut cards) = (Dice::new(run.classes.len()), Vec::new());
    for index in choose(data.val.len(), flags.samples.unwrap_or(MOST_CASES)) {
        let case = data.val.get(index)?;
        let prediction = window.predict(&mut step, &case).map_err(naming_the_flag)?;
        let (predicted, truth) = (
            &prediction.classes,
            case.input_classes().unwrap_or_default(),
        );
        let mut own = Dice::new(run.classes.len());
        own.add(predicted, truth);
        dice.add(predicted, truth);
        cards.push((own.mean(), card(&case, truth, predicted, own.mean())?));
    }
    let samples = cards.len();
    ensure!(samples > 0, "--data: no case can be read");
    // A case with no foreground in either mask has no Dice, and is right.
    cards.sort_by(|a, b| a.0.unwrap_or(1.0).total_cmp(&b.0.unwrap_or(1.0)));
    let shown = samples.min(CASES_SHOWN);
    let section = html! {
        p {
            "On " (part_of(samples, data.val.len())) " validation cases the saved weights reach a Dice of "
            b { (decimal(dice.mean())) } "."
        }
        table.list {
            tr { th { "Class" } th.number { "Dice" } }
            @for (class, (name, dice)) in run.classes.iter().zip(dice.per_class()).enumerate().skip(1) {
                @let [red, green, blue] = colour(class as u8);
                tr { td { (key(&format!("rgb({red},{green},{blue})"), name)) } td.number { (decimal(dice)) } }
            }
        }
        h3 { "Cases from the worst to the best" }
        .pair {
            @for place in 0..shown { (cards[place * (samples - 1) / (shown - 1).max(1)].1) }
        }
    };
    let figures = json!({ "samples": samples, "dice": dice.mean() });
    Ok(Findings::new(section, figures, data.skipped))
}

fn card(case: &Case, truth: &[u8], predicted: &[u8], dice: Option<f64>) -> Result<Html> {
    let slice = Slice::fullest(case, truth, predicted);
    Ok(html! {
        figure.case {
            figcaption {
                b { "Dice " (decimal(dice)) } " " (file_name(case.file()))
                @if let &[depth, _, _] = case.input_shape() {
                    span.muted { " axial slice " (slice.number + 1) " of " (depth) }
                }
            }
            @for (name, mask) in [("image", None), ("true", Some(truth)), ("predicted", Some(predicted))] {
                div { (picture(&slice.draw(mask), name)?) small { (name) } }
            }
        }
    })
}

fn decimal(dice: Option<f64>) -> String {
    dice.map_or("–".into(), |dice| format!("{dice:.3}"))
}
