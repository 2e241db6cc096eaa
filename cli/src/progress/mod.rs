//! A run's progress: a bar or a dashboard on a terminal, and plain lines anywhere.

mod dashboard;
mod pace;

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use smolder_training::{Event, Interrupter};

use crate::output::note;
use dashboard::Dashboard;
pub use dashboard::check_terminal;
use pace::Pace;

/// Between two drawings. A step in between costs a look at the clock and a few sums.
const REDRAW: Duration = Duration::from_millis(200);
/// Without a terminal, a long epoch reports this often.
const QUIET: Duration = Duration::from_secs(30);
/// Between two questions about memory, each of which waits for the device's thread.
const REMEASURE: Duration = Duration::from_secs(5);
/// Two lines, so that a narrow terminal shows every figure. The cursor returns to the start of the
/// second: at its end, the `^C` that a terminal echoes would wrap, and the first line would never be
/// cleared. indicatif then pads with one space, for which the second line leaves room.
const BAR: &str = "{wide_bar} {pos}/{len}  {prefix}\n {wide_msg}\r";

/// What is known of a run before its first step.
pub struct Outlook {
    pub steps: usize,
    /// The steps that were done before, on a resume.
    pub first_step: usize,
    pub steps_per_epoch: usize,
    pub samples_per_step: usize,
    pub budget_mib: Option<f64>,
    pub start: Instant,
    pub tui: bool,
    /// Set when the user quits the dashboard.
    pub interrupter: Interrupter,
}

impl Outlook {
    fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch)
    }

    fn memory(&self, peak_mib: f64) -> String {
        match self.budget_mib {
            Some(budget) => format!("{peak_mib:.0}/{budget:.0} MiB"),
            None => format!("{peak_mib:.0} MiB"),
        }
    }
}

/// The figures of one drawing.
struct Reading {
    step: usize,
    epoch: usize,
    /// The mean since the last drawing.
    loss: f64,
    lr: f64,
    samples_per_second: Option<f64>,
    peak_mib: f64,
}

#[derive(Default)]
struct Mean(f64, usize);

impl Mean {
    fn add(&mut self, value: f32) {
        *self = Self(self.0 + f64::from(value), self.1 + 1);
    }

    /// Also starts anew.
    fn take(&mut self) -> Option<f64> {
        let Self(sum, count) = std::mem::take(self);
        (count > 0).then(|| sum / count as f64)
    }
}

pub struct Progress {
    outlook: Outlook,
    bar: ProgressBar,
    dashboard: Option<Dashboard>,
    pace: Pace,
    next_drawing: Instant,
    next_measurement: Instant,
    peak_mib: f64,
    recent_loss: Mean,
    epoch_loss: Mean,
}

/// The bar for a run of so many `steps`, hidden under a `dashboard`. It is not drawn yet.
pub fn bar(steps: usize, dashboard: bool) -> Result<ProgressBar> {
    let bar = match crate::ranks::current().leads() && !dashboard {
        true => ProgressBar::new(steps as u64),
        false => ProgressBar::hidden(),
    };
    Ok(bar.with_style(ProgressStyle::with_template(BAR)?))
}

impl Progress {
    pub fn new(bar: ProgressBar, mut outlook: Outlook) -> Self {
        // Data without a batch is the trainer's to refuse.
        outlook.steps_per_epoch = outlook.steps_per_epoch.max(1);
        Self {
            bar,
            dashboard: outlook.tui.then(|| Dashboard::open(&outlook)),
            pace: Pace::default(),
            next_drawing: outlook.start,
            next_measurement: outlook.start,
            peak_mib: 0.0,
            recent_loss: Mean::default(),
            epoch_loss: Mean::default(),
            outlook,
        }
    }

    pub fn show(&mut self, event: &Event, peak_mib: impl FnOnce() -> f64) {
        // The last save may be long, and the user has asked for the terminal back.
        if self.outlook.interrupter.should_stop() {
            self.dashboard = None;
        }
        let now = Instant::now();
        match *event {
            Event::Step {
                step,
                epoch,
                loss,
                lr,
            } => {
                self.pace.step(now);
                self.recent_loss.add(loss);
                self.epoch_loss.add(loss);
                if now < self.next_drawing && !self.is_due_anyway(step) {
                    return;
                }
                if now >= self.next_measurement {
                    (self.peak_mib, self.next_measurement) = (peak_mib(), now + REMEASURE);
                }
                let samples = self.outlook.samples_per_step as f64;
                let reading = Reading {
                    step,
                    epoch,
                    loss: self.recent_loss.take().unwrap_or(loss.into()),
                    lr,
                    samples_per_second: self.pace.per_second().map(|steps| steps * samples),
                    peak_mib: self.peak_mib,
                };
                self.draw(&reading);
                self.next_drawing = now + if self.is_live() { REDRAW } else { QUIET };
            }
            Event::Evaluation { peak_mib, .. } => {
                self.peak_mib = peak_mib;
                if let Some(dashboard) = &mut self.dashboard {
                    dashboard.evaluation(event);
                }
                let loss = self.epoch_loss.take();
                let loss = loss.map(|loss| format!(", training loss {loss:.3}"));
                self.line(&format!("{event}{}", loss.unwrap_or_default()));
                self.pace.skip_to(now);
            }
        }
    }

    /// Lets `print` write [notes](note) above the bar. The dashboard keeps them until it closes.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    fn is_live(&self) -> bool {
        self.dashboard.is_some() || !self.bar.is_hidden()
    }

    /// What is drawn at the end of an epoch stays up throughout its evaluation.
    fn is_due_anyway(&self, step: usize) -> bool {
        let outlook = &self.outlook;
        (step == outlook.steps || step.is_multiple_of(outlook.steps_per_epoch)) && self.is_live()
    }

    fn draw(&mut self, reading: &Reading) {
        let (outlook, step) = (&self.outlook, reading.step);
        let speed = reading.samples_per_second;
        let figures = [
            Some(format!("loss {:.3}", reading.loss)),
            speed.map(|speed| format!("{} samples/s", pace::rounded(speed))),
            Some(outlook.memory(reading.peak_mib)),
        ];
        let mut figures: Vec<_> = figures.into_iter().flatten().collect();
        let left = self.pace.time_for(outlook.steps.saturating_sub(step));
        let left = left.map(|left| format!("{} left", pace::briefly(left)));
        if !self.bar.is_hidden() {
            let (epoch, epochs) = (reading.epoch, outlook.epochs());
            self.bar.set_position(step as u64);
            self.bar.set_prefix(left.clone().unwrap_or_default());
            self.bar
                .set_message(format!("epoch {epoch}/{epochs}  {}", figures.join("  ")));
        }
        if let Some(dashboard) = &mut self.dashboard {
            dashboard.step(reading, outlook);
        }
        if !self.is_live() || step == outlook.first_step + 1 {
            figures.extend(left);
            let (steps, figures) = (outlook.steps, figures.join(", "));
            self.line(&format!("step {step}/{steps}: {figures}"));
        }
    }

    fn line(&self, text: &str) {
        let seconds = self.outlook.start.elapsed().as_secs_f64();
        self.suspend(|| note(format_args!("[{seconds:6.1} s] {text}")));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_steps_asks_for_the_memory_once() {
        let mut progress = Progress::new(
            ProgressBar::hidden(),
            Outlook {
                steps: 20_000,
                first_step: 10_000,
                steps_per_epoch: 5_000,
                samples_per_step: 8,
                budget_mib: None,
                start: Instant::now(),
                tui: false,
                interrupter: Interrupter::new(),
            },
        );
        let mut questions = 0;
        for step in 10_001..=20_000 {
            let event = Event::Step {
                step,
                epoch: step.div_ceil(5_000),
                loss: 1.0,
                lr: 0.1,
            };
            progress.show(&event, || {
                questions += 1;
                1.0
            });
        }
        assert_eq!(questions, 1);
    }
}
