//! `axtree models`.

use std::path::PathBuf;

use axtree::__private::{AxisOutline, Growth, Outline};
use axtree::checkpoint::AxisMap;
use serde_json::{Value, json};

use crate::failure::CommandResult;
use crate::terminal::{self, ReportFormat};
use crate::{json, source};

const AFTER_HELP: &str = "\
Examples:
  axtree models
  axtree models gemma2
  axtree models --json";

const LEGEND: &str = "\
Growing an axis leaves the model's outputs unchanged, unless the axis has one of these marks:
  *  the outputs change
  +  another axis must change with it
  ^  the outputs are unchanged only at whole multiples of the old size
`axtree models TYPE` also shows the axes that cannot be resized, and why.";

/// The columns of the Markdown table, after the model type.
const COLUMNS: [Growth; 5] = [
    Growth::KeepsOutputs,
    Growth::KeepsOutputsAtMultiples,
    Growth::ChangesOutputs,
    Growth::NeedsAnotherAxis,
    Growth::Refused,
];

/// List the model types that have an axis map, and the axes that each can resize
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct ModelsArguments {
    /// Show the details of one model type, or of the axis map in this TOML file
    #[arg(value_name = "TYPE")]
    model_type: Option<PathBuf>,
    /// Print a Markdown table
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

/// A model type, with what its axis map can resize.
struct ListedModel {
    name: String,
    outline: Outline,
}

pub fn run(arguments: &ModelsArguments, format: ReportFormat) -> CommandResult {
    let mut models = Vec::new();
    if let Some(name) = &arguments.model_type {
        models.push(ListedModel { name: name.display().to_string(), outline: source::read_map(name)?.outline()? });
    } else {
        for name in AxisMap::model_types()? {
            models.push(ListedModel { outline: AxisMap::builtin(&name)?.outline()?, name });
        }
    }

    if format == ReportFormat::Json {
        json::print(json!({ "models": models.iter().map(model_json).collect::<Value>() }))?;
    } else if arguments.markdown {
        terminal::print(markdown_table(&models))?;
    } else if arguments.model_type.is_some() {
        terminal::print(&models[0].outline)?;
    } else {
        terminal::print(listing(&models))?;
    }
    Ok(())
}

fn model_json(model: &ListedModel) -> Value {
    let axis_json = |axis: &AxisOutline| {
        let growth = match axis.growth {
            Growth::KeepsOutputs => "keeps_outputs",
            Growth::KeepsOutputsAtMultiples => "keeps_outputs_at_multiples",
            Growth::NeedsAnotherAxis => "needs_another_axis",
            Growth::Refused => "refused",
            _ => "changes_outputs",
        };
        json!({ "name": axis.name, "role": axis.role, "growth": growth, "reason": axis.reason })
    };
    json!({ "model_type": model.name, "axes": model.outline.axes.iter().map(axis_json).collect::<Value>() })
}

/// The name of `axis` with its mark from [`LEGEND`], or `None` if it cannot be resized.
fn marked_name(axis: &AxisOutline) -> Option<String> {
    let mark = match axis.growth {
        Growth::KeepsOutputs => "",
        Growth::NeedsAnotherAxis => "+",
        Growth::KeepsOutputsAtMultiples => "^",
        Growth::Refused => return None,
        _ => "*",
    };
    Some(format!("{}{mark}", axis.name))
}

/// A line for each model type, and then the legend.
fn listing(models: &[ListedModel]) -> String {
    let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0);
    let mut lines = String::new();
    for ListedModel { name, outline } in models {
        let axes: Vec<String> = outline.axes.iter().filter_map(marked_name).collect();
        lines += &format!("{name:width$}  {}\n", axes.join(" "));
    }
    format!("{lines}\n{LEGEND}")
}

/// The table of `docs/architectures.md`.
fn markdown_table(models: &[ListedModel]) -> String {
    let row = |first_cell: &str, cells: [String; 5]| format!("| {first_cell} | {} |", cells.join(" | "));
    let header = row("model type", COLUMNS.map(|growth| growth.to_string()));
    let mut rows = vec![header, "|---".repeat(1 + COLUMNS.len()) + "|"];
    for ListedModel { name, outline } in models {
        let axes_with = |growth| {
            let axes = outline.axes.iter().filter(|axis| axis.growth == growth);
            axes.map(|axis| axis.name.as_str()).collect::<Vec<_>>().join(", ")
        };
        rows.push(row(&format!("`{name}`"), COLUMNS.map(axes_with)));
    }
    rows.join("\n")
}
