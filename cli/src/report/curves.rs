//! The loss, the scores and the learning rate, step by step.

use maud::{Html, html};

use super::chart::{self, Axis, at, short};
use super::metrics::{Metrics, Series};
use super::page::{count, key};

/// About as many as a chart has pixels across.
const COLUMNS: usize = 400;
/// More would hide their line.
const MOST_DOTS: usize = 40;
const TRAINING: &str = "var(--blue)";
const SPREAD: &str = "var(--pale)";
const VALIDATION: &str = "var(--orange)";

pub fn section(metrics: &Metrics) -> Html {
    let x = Axis::linear(0.0, metrics.step.max(1) as f64, short);
    let percent = |share: f64| format!("{}%", short(100.0 * share));
    html! {
        section {
            h2 { "Curves" }
            @if metrics.damaged > 0 {
                p.note { "Left out: " (count(metrics.damaged)) " damaged line(s) of metrics.jsonl." }
            }
            @if metrics.is_missing {
                p.note { "The run has no metrics.jsonl, and so no curves." }
            } @else if metrics.loss.is_empty() {
                p.note { "No step has been logged yet." }
            } @else {
                (losses(&x, metrics))
            }
            .pair {
                (single("Validation accuracy", &x, &metrics.val_accuracy, percent, VALIDATION))
                (single("Validation Dice", &x, &metrics.val_dice, short, VALIDATION))
                (single("Learning rate", &x, &metrics.lr, rate, TRAINING))
            }
        }
    }
}

/// One notation along the whole axis.
fn rate(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        _ => format!("{value:.2e}")
            .replace(".00e", "e")
            .replace("0e", "e"),
    }
}

fn losses(x: &Axis, metrics: &Metrics) -> Html {
    let (low, high) = range(metrics.loss.iter().chain(&metrics.val_loss));
    // On a linear scale the first steps would flatten all the rest.
    let (title, y) = match low > 0.0 && high > 30.0 * low {
        true => ("Loss by step, log scale", Axis::logarithmic(low, high)),
        false => ("Loss by step", Axis::around(low, high, short)),
    };
    let legend = html! {
        (key(SPREAD, "each step")) (key(TRAINING, "smoothed")) (key(VALIDATION, "validation"))
    };
    let marks = html! {
        (chart::line(x, &y, &thinned(&metrics.loss), SPREAD))
        (chart::line(x, &y, &smoothed(&metrics.loss), TRAINING))
        (dotted(x, &y, &metrics.val_loss, VALIDATION))
    };
    chart::frame(title, legend, Some(x), &y, marks)
}

fn single(title: &str, x: &Axis, series: &Series, label: fn(f64) -> String, colour: &str) -> Html {
    if series.is_empty() {
        return html! {};
    }
    let (low, high) = range(series.iter());
    let y = Axis::around(low, high, label);
    chart::frame(title, html! {}, Some(x), &y, dotted(x, &y, series, colour))
}

fn dotted(x: &Axis, y: &Axis, series: &Series, colour: &str) -> Html {
    html! {
        (chart::line(x, y, &thinned(series), colour))
        @for &(step, value) in series.iter().filter(|_| series.len() <= MOST_DOTS) {
            circle cx=(at(x.place(step))) cy=(at(100.0 - y.place(value))) r="3.5" style={ "fill:" (colour) } {
                title { "step " (step) ": " (short(value)) }
            }
        }
    }
}

fn range<'a>(points: impl Iterator<Item = &'a (f64, f64)>) -> (f64, f64) {
    points.fold((f64::MAX, f64::MIN), |(low, high), point| {
        (low.min(point.1), high.max(point.1))
    })
}

/// The lowest and the highest point of each column, so that no spike is lost.
fn thinned(series: &[(f64, f64)]) -> Series {
    let columns = series.chunks(series.len().div_ceil(COLUMNS).max(1));
    let extremes = columns.flat_map(|column| {
        let (low, high) = range(column.iter());
        let [low, high] = [low, high].map(|value| column.iter().position(|point| point.1 == value));
        [low.min(high), low.max(high)]
            .into_iter()
            .flatten()
            .map(move |place| column[place])
    });
    let mut points: Series = extremes.collect();
    points.dedup();
    points
}

/// Means over a fiftieth of the run. They are centred, since a trailing mean lags behind the loss.
fn smoothed(series: &[(f64, f64)]) -> Series {
    let centres = (0..series.len()).step_by(series.len().div_ceil(COLUMNS).max(1));
    let mean = |centre: usize| {
        let reach = (series.len() / 100).max(2).min(centre);
        let window = &series[centre - reach..series.len().min(centre + reach + 1)];
        let sum: f64 = window.iter().map(|point| point.1).sum();
        (series[centre].0, sum / window.len() as f64)
    };
    centres.map(mean).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_a_spike_and_smoothing_removes_noise() {
        let mut series: Series = (0..100_000)
            .map(|step| (f64::from(step), f64::from(step % 2)))
            .collect();
        assert!(
            smoothed(&series)[1..]
                .iter()
                .all(|point| (point.1 - 0.5).abs() < 0.01)
        );
        series[54_321].1 = 9.0;
        let points = thinned(&series);
        assert!(
            points.len() <= 2 * COLUMNS && points.is_sorted() && points.contains(&series[54_321])
        );
    }
}
