//! `axtree doctor --compile-for`: compiling the sample programs for a target, and showing what they cost.

use std::time::Instant;

use axtree::Cost;
use axtree::devices::Target;
use serde_json::{Value, json};

use super::samples;
use crate::failure::{CommandFailure, CommandResult};
use crate::json;
use crate::terminal::{self, ReportFormat};

pub fn run(target_name: &str, format: ReportFormat) -> CommandResult {
    let target = Target::new(target_name)?;
    let mut programs = Vec::new();
    for (name, lowered) in samples::lower_all(&target)? {
        let with_name = |error: axtree::Error| CommandFailure::from(error).context(name);
        let started = Instant::now();
        let cost = lowered.cost_for(&target).map_err(with_name)?;
        let seconds = started.elapsed().as_secs_f64();
        match format {
            ReportFormat::Text => {
                let table = cost.to_string().replace('\n', "\n  ");
                terminal::print(format_args!("{name}, compiled in {seconds:.1} s\n  {table}"))?;
            }
            ReportFormat::Json => {
                let bytes = lowered.compile_for(&target).map_err(with_name)?.len();
                programs.push(json!({ "name": name, "bytes": bytes, "seconds": seconds, "cost": cost_json(&cost) }));
            }
        }
    }
    match format {
        ReportFormat::Text => terminal::print(format_args!("compiled for {target_name}; nothing was run"))?,
        ReportFormat::Json => {
            json::print(json!({ "target": target_name, "devices": target.device_count(), "programs": programs }))?;
        }
    }
    Ok(())
}

fn cost_json(cost: &Cost) -> Value {
    let collectives = cost
        .collectives
        .iter()
        .map(|collective| json!({ "kind": collective.kind, "count": collective.count, "bytes": collective.bytes }));
    json!({
        "memory": cost.memory(),
        "argument_bytes": cost.argument_bytes,
        "result_bytes": cost.result_bytes,
        "temporary_bytes": cost.temporary_bytes,
        "code_bytes": cost.code_bytes,
        "flops": cost.flops,
        "collectives": collectives.collect::<Value>(),
    })
}
