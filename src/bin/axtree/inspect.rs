//! `axtree inspect`.

use std::path::PathBuf;

use axtree::checkpoint::TensorSummary;
use axtree::{Axis, Result, hub};
use serde_json::{Value, json};

use crate::{source, terminal};

const EXAMPLES: &str = "\
Examples:
  axtree inspect distilbert/distilgpt2
  axtree inspect model.safetensors --json
  axtree inspect ./model --draft-map > map.toml";

/// Show a checkpoint's axes and tensors, from its headers alone
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "SRC", help = source::HELP)]
    source: PathBuf,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
    /// Name the axes by this axis map: a TOML file, or a built-in model type
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    /// Print a draft of an axis map for the checkpoint
    #[arg(long, conflicts_with = "json")]
    draft_map: bool,
}

pub fn tensor_json(tensor: &TensorSummary) -> Value {
    let axes: Vec<Vec<&str>> = tensor.axes.iter().map(|axes| axes.iter().map(Axis::name).collect()).collect();
    json!({ "name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape, "axes": axes, "bytes": tensor.bytes })
}

pub fn run(arguments: Arguments) -> Result<()> {
    let map = arguments.map.as_deref().map(source::map).transpose()?;
    let summary = hub::inspect(&arguments.source, map.as_ref())?;
    if arguments.draft_map {
        return terminal::print(summary.draft_map());
    }
    if !arguments.json {
        return terminal::print(summary);
    }
    terminal::print_json(&json!({
        "model_type": summary.model_type,
        "named_by": summary.named_by,
        "axes": summary.axes.iter().map(|axis| json!({ "name": axis.name(), "size": axis.size() })).collect::<Value>(),
        "roles": summary.axes.iter().filter_map(|axis| Some((axis.name(), summary.role(axis.name())?))).collect::<Value>(),
        "files": summary.files,
        "tensors": summary.tensors.iter().map(tensor_json).collect::<Value>(),
    }))
}
