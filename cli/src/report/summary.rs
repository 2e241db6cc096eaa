//! What a run is, and where it has got to.

use std::path::Path;

use maud::{Html, html};
use serde_json::Value;

use super::memory::mib;
use super::metrics::{Metrics, Series};
use super::page::{count, percent};
use crate::weights::Trained;

/// A run that a Rust program wrote has no `trained` model.
pub fn header(
    name: &str,
    trained: Option<&Trained>,
    data: Option<&Path>,
    metrics: &Metrics,
) -> Html {
    let decimal = |value: f64| format!("{value:.3}");
    let mut position = format!("epoch {}", count(metrics.epoch));
    position
        .extend(trained.map(|trained| format!(", batch size {}", trained.description.batch_size)));
    let peak = metrics
        .peak_mib
        .iter()
        .map(|point| point.1)
        .reduce(f64::max);
    html! {
        header {
            h1 { (name) }
            p.muted {
                @if let Some(trained) = trained { (trained.entry.name) " · " (trained.entry.task.to_string()) }
                @if let Some(data) = data { " · " bdi { (data.display()) } }
            }
            dl.tiles {
                (score("Validation accuracy", &metrics.val_accuracy, f64::max, percent))
                (score("Validation Dice", &metrics.val_dice, f64::max, decimal))
                (score("Validation loss", &metrics.val_loss, f64::min, decimal))
                (tile("Steps", &count(metrics.step), &position))
                @if let Some(peak) = peak { (tile("Peak memory", &mib(peak), "with evaluation")) }
            }
        }
    }
}

/// The latest value, and the best.
fn score(
    name: &str,
    series: &Series,
    better: fn(f64, f64) -> f64,
    show: fn(f64) -> String,
) -> Html {
    let best = series.iter().map(|point| point.1).reduce(better);
    let best = series.iter().rfind(|point| Some(point.1) == best);
    let (Some(last), Some(&(step, best))) = (series.last(), best) else {
        return html! {};
    };
    let remark = format!("best {} at step {}", show(best), count(step as usize));
    tile(name, &show(last.1), &remark)
}

fn tile(name: &str, figure: &str, remark: &str) -> Html {
    html! { div { dt { (name) } dd { b { (figure) } small { (remark) } } } }
}

/// All of `run.json` that the page does not show elsewhere.
pub fn settings(settings: &Value) -> Html {
    let all = settings.as_object().into_iter().flatten();
    let rest = all.filter(|(name, _)| {
        !["classes", "labels", "memory", "spot_checks"].contains(&name.as_str())
    });
    html! {
        details {
            summary { "Settings" }
            table.list.settings { @for (name, value) in rest { (rows(name, value)) } }
        }
    }
}

fn rows(name: &str, value: &Value) -> Html {
    html! {
        @match value {
            Value::Null => {}
            Value::Object(parts) => {
                @for (part, value) in parts { (rows(&format!("{name}.{part}"), value)) }
            }
            Value::String(text) => { tr { td { (name) } td { (text) } } }
            other => { tr { td { (name) } td { (other.to_string()) } } }
        }
    }
}
