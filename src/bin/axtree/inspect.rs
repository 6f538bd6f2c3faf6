//! `axtree inspect`.

use std::path::PathBuf;

use axtree::checkpoint::Summary;
use axtree::hub;
use serde_json::{Value, json};

use crate::failure::CommandResult;
use crate::terminal::{self, ReportFormat};
use crate::{json, source};

const AFTER_HELP: &str = "\
Examples:
  axtree inspect distilbert/distilgpt2
  axtree inspect model.safetensors --json
  axtree inspect ./model --draft-map > map.toml";

/// Show a checkpoint's axes and tensors, without reading its weights
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct InspectArguments {
    #[arg(value_name = "SRC", help = source::HELP)]
    source: PathBuf,
    #[arg(long, value_name = "FILE", help = source::MAP_HELP)]
    map: Option<PathBuf>,
    /// Print a draft of an axis map for the checkpoint
    #[arg(long)]
    draft_map: bool,
}

pub fn run(arguments: &InspectArguments, format: ReportFormat) -> CommandResult {
    let map = arguments.map.as_deref().map(source::read_map).transpose()?;
    let summary = hub::inspect(&arguments.source, map.as_ref())?;
    let draft_map = arguments.draft_map.then(|| summary.draft_map());
    match (format, draft_map) {
        (ReportFormat::Text, Some(draft_map)) => terminal::print(draft_map)?,
        (ReportFormat::Text, None) => terminal::print(summary)?,
        (ReportFormat::Json, draft_map) => json::print(summary_json(&summary, draft_map))?,
    }
    Ok(())
}

fn summary_json(summary: &Summary, draft_map: Option<String>) -> Value {
    let axes = summary.axes.iter().map(|axis| json!({ "name": axis.name(), "size": axis.size() }));
    let roles = summary.axes.iter().filter_map(|axis| Some((axis.name(), summary.role(axis.name())?)));
    json!({
        "model_type": summary.model_type,
        "named_by": summary.named_by,
        "axes": axes.collect::<Value>(),
        "roles": roles.collect::<Value>(),
        "files": summary.files,
        "tensors": summary.tensors.iter().map(json::tensor).collect::<Value>(),
        "draft_map": draft_map,
    })
}
