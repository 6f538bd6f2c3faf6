//! `axtree doctor`.

mod samples;

use std::time::Instant;

use axtree::devices::{Report, Target};
use axtree::{Error, Result};
use serde_json::json;

use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  axtree doctor\n  axtree doctor --compile-for tpu:v5e:2x2")]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Compile sample programs for devices that need not be here: cuda:h100, or a TPU slice
    #[arg(long, value_name = "TARGET")]
    compile_for: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if let Some(name) = &arguments.compile_for {
        return compile_for(name, arguments.json);
    }
    let report = Report::gather();
    terminal::print(if arguments.json { report.to_json() } else { report.to_string() })?;
    report.error().map_or(Ok(()), |error| Err(Error::other(error)))
}

fn compile_for(name: &str, json: bool) -> Result<()> {
    let target = Target::new(name)?;
    let mut programs = Vec::new();
    for (program, lowered) in samples::lowered(&target)? {
        let started = Instant::now();
        let compiled = lowered.compile_for(&target).map_err(|error| Error::other(format!("{program}: {error}")))?;
        let (bytes, seconds) = (compiled.len(), started.elapsed().as_secs_f64());
        programs.push(json!({ "name": program, "bytes": bytes, "seconds": seconds }));
        if !json {
            terminal::print(format_args!("{program:24}{bytes:>10} bytes in {seconds:.1} s"))?;
        }
    }
    let devices = target.device_count();
    terminal::print(match json {
        true => format!("{:#}", json!({ "target": name, "devices": devices, "programs": programs })),
        false => format!("compiled for {name}; nothing was run"),
    })
}
