//! `axtree diff`.

use std::path::PathBuf;

use axtree::checkpoint::{self, Difference};
use serde_json::{Value, json};

use crate::failure::CommandResult;
use crate::terminal::{self, ReportFormat};
use crate::{json, source};

const AFTER_HELP: &str = "\
The exit code is 0 whether or not the checkpoints differ.

Examples:
  axtree diff distilbert/distilgpt2 ./padded
  axtree diff old.safetensors new.safetensors --json";

/// Show which axes, tensors and config fields differ between two checkpoints
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct DiffArguments {
    #[arg(help = source::HELP)]
    a: PathBuf,
    /// The checkpoint to compare it with, in any of the same forms
    b: PathBuf,
}

pub fn run(arguments: &DiffArguments, format: ReportFormat) -> CommandResult {
    let difference = checkpoint::diff(source::fetch(&arguments.a)?, source::fetch(&arguments.b)?)?;
    match format {
        ReportFormat::Text => terminal::print(difference)?,
        ReportFormat::Json => json::print(difference_json(&difference))?,
    }
    Ok(())
}

fn difference_json(difference: &Difference) -> Value {
    let axes = difference.axes.iter().map(|axis| json!({ "name": axis.name, "a": axis.a, "b": axis.b }));
    let tensors = difference.tensors.iter().map(|tensor| {
        json!({ "a": json::tensor(&tensor.a), "b": json::tensor(&tensor.b), "shared_identical": tensor.shared_identical })
    });
    let settings = difference.settings.iter().map(|setting| {
        let [a, b] = [&setting.old, &setting.new].map(|text| json::setting_value(text.as_deref()));
        json!({ "file": setting.file, "key": setting.key, "a": a, "b": b })
    });
    json!({
        "identical": difference.is_empty(),
        "shared_identical": difference.shared_identical(),
        "axes": axes.collect::<Value>(),
        "tensors": tensors.collect::<Value>(),
        "identical_tensors": difference.identical_tensors,
        "only_in_a": difference.only_in_a,
        "only_in_b": difference.only_in_b,
        "settings": settings.collect::<Value>(),
        "files": difference.files,
    })
}
