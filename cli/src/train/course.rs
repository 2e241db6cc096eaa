//! The memory through one step, as `run.json` holds it for a report.

use burn::module::Module;
use serde_json::{Value, json};
use smolder_layers::{backend::Phase, memory};
use smolder_training::{Moment, Step, Task};

pub(super) fn course<M: Module, T: Task<M>>(step: &Step<M, T>) -> Value {
    let budget = step.config().memory.map(|budget| memory::mib(budget.0));
    let Some(plan) = step.planned() else {
        return Value::Null;
    };
    let phases = plan.course.iter().map(|Moment { phase, bytes }| {
        let (name, pass) = match *phase {
            Phase::After(block) if block == plan.blocks => ("head and loss".to_owned(), "forward"),
            Phase::After(block) => (format!("before block {block}"), "forward"),
            Phase::Forward(block) => (format!("block {block}"), "forward"),
            Phase::Again(block) => (format!("block {block}"), "recompute"),
            Phase::Backward { block, .. } | Phase::Back(block) => {
                (format!("block {block}"), "backward")
            }
        };
        json!({ "name": name, "pass": pass, "peak_mib": memory::mib(*bytes) })
    });
    json!({ "fixed_mib": memory::mib(plan.weights + plan.optimizer), "budget_mib": budget, "phases": phases.collect::<Vec<_>>() })
}
