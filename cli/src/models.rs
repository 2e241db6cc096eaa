//! `smolder models`

use anyhow::Result;
use serde_json::{Value, json};

use crate::output::Output;

/// List the zoo
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder models --json")]
pub struct Flags {
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags) -> Result<()> {
    let mut table = format!("{:24}{:16}{:>11}  pretrained", "name", "task", "parameters");
    let mut list = Vec::new();
    for entry in smolder_zoo::entries() {
        let (name, task, parameters) = (entry.name, entry.task, entry.parameters());
        let weights = entry.repository.unwrap_or("no");
        table += &format!("\n{name:24}{task:16}{parameters:>11}  {weights}");
        list.push(json!({
            "name": name,
            "task": task,
            "parameters": parameters,
            "pretrained": entry.repository.is_some(),
            "repository": entry.repository,
        }));
    }
    flags.output.print(&Value::Array(list), table)
}
