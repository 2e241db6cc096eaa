//! `smolder plan`

use anyhow::Result;
use burn::module::Module;
use serde_json::json;
use smolder_layers::memory::mib;
use smolder_training::{Budget, Step, Task};

use crate::flags::{advice, format_flag, known_budget, naming_the_flag};
use crate::output::{Output, rounded};
use crate::workload::{Job, Workload, WorkloadFlags};

/// Say whether a run fits in memory, where its bytes go, and the largest batch that fits
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder plan --model resnet50 --batch-size 64 --memory 2GiB")]
pub struct Flags {
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags) -> Result<()> {
    flags.workload.run(flags)
}

impl Job for &Flags {
    const NEEDS_WEIGHTS: bool = false;

    fn run<M: Module, T: Task<M>>(self, mut step: Step<M, T>, workload: &Workload) -> Result<()> {
        let budget = known_budget(&mut step)?;
        let batch = [workload.shapes(workload.batch_size)];
        let evaluated = workload.evaluation_shapes();
        let (plan, least) = step
            .forecast(budget, &batch, &evaluated)
            .map_err(naming_the_flag)?;
        let largest =
            step.largest_batch_with(budget, &batch[0], &evaluated, workload.setup.most_samples)?;
        let largest = largest.max(if plan.fits { workload.batch_size } else { 0 });
        let remedies = (!plan.fits)
            .then(|| step.remedies_with(budget, &batch[0], &evaluated))
            .transpose()?;
        let host = Budget(plan.host);
        let host_budget = step.config().host_memory.filter(|&budget| host > budget);
        let advice = match (remedies, host_budget) {
            (Some(remedies), _) => advice(least, remedies),
            (None, Some(_)) => vec![format_flag("host-memory", host)],
            (None, None) => Vec::new(),
        };

        let parts = [
            ("weights", plan.weights),
            ("optimizer", plan.optimizer),
            ("gradients", plan.gradients),
            ("activations", plan.activations),
            ("workspace", plan.workspace),
            ("loader", plan.loader),
            ("slack", plan.slack),
        ];
        let breakdown = parts
            .iter()
            .map(|&(name, bytes)| (name.to_owned(), json!(mib(bytes))));
        let result = json!({
            "fits": advice.is_empty(),
            "budget_mib": mib(budget.0),
            "batch_size": workload.batch_size,
            "peak_mib": mib(plan.peak()),
            "host_mib": mib(plan.host),
            "min_mib": least.0.div_ceil(1 << 20),
            "max_batch_size": largest,
            "breakdown": breakdown.collect::<serde_json::Map<_, _>>(),
            "recompute": plan.recompute.to_string(),
            "blocks": plan.blocks,
            "recompute_cost": rounded(plan.cost, 3),
            "would_fit": advice,
        });
        let verdict = match (plan.fits, host_budget) {
            (false, _) => format!("does not fit in {budget}"),
            (true, Some(host_budget)) => format!("does not fit in {host_budget} of host memory"),
            (true, None) => format!("fits in {budget}"),
        };
        let parts = parts
            .map(|(name, bytes)| format!("  {name:13}{:.1} MiB\n", mib(bytes)))
            .concat();
        let recomputing = match plan.cost {
            0.0 => format!("none of {} blocks", plan.blocks),
            cost => format!(
                "{} of {} blocks, for about {:.0}% more time",
                plan.recompute,
                plan.blocks,
                100.0 * cost
            ),
        };
        let advice = advice
            .iter()
            .map(|flags| format!("\nfits with      {flags}"));
        let text = format!(
            "{workload}: {verdict}\n\
             peak           {:.1} MiB\n{parts}\
             host memory    {:.1} MiB\n\
             recomputing    {recomputing}\n\
             least budget   {}\n\
             largest batch  {largest}{}",
            mib(plan.peak()),
            mib(plan.host),
            least,
            advice.collect::<String>(),
        );
        self.output.print(&result, text)
    }
}
