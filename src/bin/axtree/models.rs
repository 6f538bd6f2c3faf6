//! `axtree models`.

use std::path::PathBuf;

use axtree::__private::{AxisOutline, Growth, Outline};
use axtree::Result;
use axtree::checkpoint::AxisMap;
use serde_json::{Value, json};

use crate::{source, terminal};

const EXAMPLES: &str = "\
Examples:
  axtree models
  axtree models gemma2
  axtree models --json";

const LEGEND: &str = "\
Growing an axis keeps the outputs, unless it is marked: * changes them, + needs another axis to change too,
^ keeps them only at whole multiples of its size.
`axtree models TYPE` also shows the axes that are refused, and why.";

const COLUMNS: [Growth; 5] = [
    Growth::KeepsOutputs,
    Growth::KeepsOutputsAtMultiples,
    Growth::ChangesOutputs,
    Growth::NeedsAnotherAxis,
    Growth::Refused,
];

/// List the model types that have an axis map, with their axes
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Show one in full: a model type, or an axis map's TOML file
    #[arg(value_name = "TYPE")]
    model_type: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a table in Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let outline = |name: String| Ok((name.clone(), AxisMap::builtin(&name)?.outline()?));
    let outlines: Vec<(String, Outline)> = match &arguments.model_type {
        Some(name) => vec![(name.display().to_string(), source::map(name)?.outline()?)],
        None => AxisMap::model_types()?.into_iter().map(outline).collect::<Result<_>>()?,
    };
    match (&outlines[..], arguments.model_type) {
        _ if arguments.json => terminal::print_json(&outlines.iter().map(model_json).collect()),
        _ if arguments.markdown => terminal::print(markdown(&outlines)),
        ([(_, only)], Some(_)) => terminal::print(only),
        _ => terminal::print(listing(&outlines)),
    }
}

fn model_json((name, outline): &(String, Outline)) -> Value {
    let axis = |axis: &AxisOutline| {
        let growth = match axis.growth {
            Growth::KeepsOutputs => "keeps_outputs",
            Growth::KeepsOutputsAtMultiples => "keeps_outputs_at_multiples",
            Growth::NeedsAnotherAxis => "needs_another_axis",
            Growth::Refused => "refused",
            _ => "changes_outputs",
        };
        json!({ "name": axis.name, "role": axis.role, "growth": growth, "reason": axis.reason })
    };
    json!({ "model_type": name, "axes": outline.axes.iter().map(axis).collect::<Value>() })
}

fn listing(outlines: &[(String, Outline)]) -> String {
    let marked = |axis: &AxisOutline| match axis.growth {
        Growth::KeepsOutputs => Some(axis.name.clone()),
        Growth::NeedsAnotherAxis => Some(format!("{}+", axis.name)),
        Growth::KeepsOutputsAtMultiples => Some(format!("{}^", axis.name)),
        Growth::Refused => None,
        _ => Some(format!("{}*", axis.name)),
    };
    let width = outlines.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    let line = |(name, outline): &(String, Outline)| {
        format!("{name:width$}  {}\n", outline.axes.iter().filter_map(marked).collect::<Vec<_>>().join(" "))
    };
    format!("{}\n{LEGEND}", outlines.iter().map(line).collect::<String>())
}

fn markdown(outlines: &[(String, Outline)]) -> String {
    let row = |first: String, cells: [String; 5]| format!("| {first} | {} |", cells.join(" | "));
    let of_model = |(name, outline): &(String, Outline)| {
        let names =
            |growth| outline.axes.iter().filter(move |axis| axis.growth == growth).map(|axis| axis.name.as_str());
        row(format!("`{name}`"), COLUMNS.map(|growth| names(growth).collect::<Vec<_>>().join(", ")))
    };
    let head = [row("model type".into(), COLUMNS.map(|growth| growth.to_string())), "|---".repeat(6) + "|"];
    head.into_iter().chain(outlines.iter().map(of_model)).collect::<Vec<_>>().join("\n")
}
