//! How fast a run goes, and how long it will take.

use std::time::{Duration, Instant};

/// A step this many seconds ago counts 1/e as much towards the speed as the latest.
const MEMORY: f64 = 20.0;

/// Times the steps after the first, which also plans and compiles.
#[derive(Default)]
pub(super) struct Pace {
    /// The end of the first step, and the start of the next.
    span: Option<(Instant, Instant)>,
    steps: usize,
    recent_steps: f64,
    recent_seconds: f64,
}

impl Pace {
    pub fn step(&mut self, now: Instant) {
        if let Some((_, last)) = self.span {
            let seconds = (now - last).as_secs_f64();
            let kept = (-seconds / MEMORY).exp();
            self.steps += 1;
            self.recent_steps = kept * self.recent_steps + 1.0;
            self.recent_seconds = kept * self.recent_seconds + seconds;
        }
        self.span = Some((self.span.map_or(now, |(first, _)| first), now));
    }

    /// The time since the last step went to an evaluation, which delays the end but slows no step.
    pub fn skip_to(&mut self, now: Instant) {
        self.span = self.span.map(|(first, _)| (first, now));
    }

    pub fn per_second(&self) -> Option<f64> {
        (self.recent_seconds > 0.0).then(|| self.recent_steps / self.recent_seconds)
    }

    pub fn time_for(&self, steps: usize) -> Option<Duration> {
        let (first, last) = self.span?;
        let each = (last - first).as_secs_f64() / self.steps as f64;
        Duration::try_from_secs_f64(each * steps as f64).ok()
    }
}

pub(super) fn rounded(speed: f64) -> String {
    let decimals = usize::from(speed < 100.0) + usize::from(speed < 10.0);
    format!("{speed:.decimals$}")
}

/// In its two largest units.
pub(super) fn briefly(time: Duration) -> String {
    let (seconds, minutes, hours) = (time.as_secs(), time.as_secs() / 60, time.as_secs() / 3600);
    match (hours, minutes) {
        (24.., _) => format!("{}d {:02}h", hours / 24, hours % 24),
        (1.., _) => format!("{hours}h {:02}m", minutes % 60),
        (_, 1..) => format!("{minutes}m {:02}s", seconds % 60),
        _ => format!("{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_evaluation_counts_towards_the_time_left_but_not_the_speed() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        pace.step(at(100));
        assert_eq!((pace.per_second(), pace.time_for(10)), (None, None));
        pace.step(at(102));
        pace.skip_to(at(110));
        pace.step(at(112));
        assert!((pace.per_second().unwrap() - 0.5).abs() < 1e-9);
        assert_eq!(pace.time_for(10), Some(Duration::from_secs(60)));
    }

    #[test]
    fn times_have_two_units_at_most() {
        let times = [59, 61, 3_720, 90_000].map(|seconds| briefly(Duration::from_secs(seconds)));
        assert_eq!(times, ["59s", "1m 01s", "1h 02m", "1d 01h"]);
    }
}
