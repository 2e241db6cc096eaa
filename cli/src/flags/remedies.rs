//! A step's errors, in terms of flags.

use anyhow::anyhow;
use smolder_training::{Budget, Error, Remedies};

use crate::escape::Lines;

const OVER_BUDGET: &str = "the run does not fit in";

/// Adds the flag that a step's error is about.
pub fn naming_the_flag(error: Error) -> anyhow::Error {
    match error {
        Error::NoSuchBlock { .. } => anyhow!(error).context("--recompute"),
        Error::OverBudget {
            budget,
            least,
            remedies,
        } => {
            let mut lines = vec![format!("{OVER_BUDGET} {budget}. Each of these does:")];
            lines.extend(
                advice(least, remedies)
                    .iter()
                    .map(|flags| format!("  {flags}")),
            );
            Lines(lines).into()
        }
        Error::OverHostBudget { needed, .. } => {
            anyhow!("{error}: use {}", format_flag("host-memory", needed))
        }
        other => other.into(),
    }
}

/// If `error` lists the flags that would make a run fit, appends those that `find_flags` returns.
pub fn add_remedy(error: &mut anyhow::Error, find_flags: impl FnOnce() -> Option<String>) {
    if let Some(Lines(lines)) = error.downcast_mut()
        && lines
            .first()
            .is_some_and(|line| line.starts_with(OVER_BUDGET))
    {
        lines.extend(find_flags().map(|flags| format!("  {flags}")));
    }
}

/// Returns `--NAME SIZE`, rounded up to MiB.
pub fn format_flag(name: &str, budget: Budget) -> String {
    format!("--{name} {}MiB", budget.0.div_ceil(1 << 20))
}

/// The flags that would make a run fit.
pub fn advice(least: Budget, remedies: Remedies) -> Vec<String> {
    let budgets = [
        ("memory", Some(least)),
        ("host-memory", remedies.host_memory),
    ];
    let budgets = budgets.map(|(name, budget)| Some(format_flag(name, budget?)));
    let all = [
        Some(budgets.into_iter().flatten().collect::<Vec<_>>().join(" ")),
        remedies
            .batch_size
            .map(|size| format!("--batch-size {size}")),
        remedies
            .accumulate
            .map(|(size, parts)| format!("--batch-size {size} --accumulate {parts}")),
        remedies.compact_state.then(|| "--compact-state".to_owned()),
        remedies
            .compact_batch_size
            .map(|size| format!("--batch-size {size} --compact-state")),
    ];
    all.into_iter().flatten().collect()
}
