//! `axtree diff`.

use std::path::PathBuf;

use axtree::{Result, checkpoint};
use serde_json::{Value, json};

use crate::inspect::tensor_json;
use crate::{source, terminal};

const EXAMPLES: &str = "\
The exit code is 0 whether or not they differ.

Examples:
  axtree diff distilbert/distilgpt2 ./padded
  axtree diff old.safetensors new.safetensors --json";

/// Show which axes, tensors and settings differ between two checkpoints
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(help = source::HELP)]
    a: PathBuf,
    /// Another
    b: PathBuf,
    /// Print JSON, with every tensor that differs
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let found = checkpoint::diff(source::fetch(&arguments.a)?, source::fetch(&arguments.b)?)?;
    if !arguments.json {
        return terminal::print(found);
    }
    let parsed = |text: &Option<String>| text.as_deref().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let axes = found.axes.iter().map(|axis| json!({ "name": axis.name, "a": axis.a, "b": axis.b }));
    let tensors = found.tensors.iter().map(|tensor| {
        json!({ "a": tensor_json(&tensor.a), "b": tensor_json(&tensor.b), "shared_identical": tensor.shared_identical })
    });
    let settings = found
        .settings
        .iter()
        .map(|own| json!({ "file": own.file, "key": own.key, "a": parsed(&own.old), "b": parsed(&own.new) }));
    terminal::print_json(&json!({
        "identical": found.is_empty(),
        "shared_identical": found.shared_identical(),
        "axes": axes.collect::<Value>(),
        "tensors": tensors.collect::<Value>(),
        "identical_tensors": found.identical_tensors,
        "only_in_a": found.only_in_a,
        "only_in_b": found.only_in_b,
        "settings": settings.collect::<Value>(),
        "files": found.files,
    }))
}
