//! Axis maps in format 2. Most bring their own map, so that they show the format and not a built-in map.

mod components;
mod dimensions;
mod frozen;
mod language;
mod settings;

use axtree::checkpoint::AxisMap;
use serde_json::Value;

use super::fixture::{Folder, counting};

#[track_caller]
fn map(text: &str) -> AxisMap {
    format!("format = 2\n{text}").parse().unwrap()
}

/// A map for [`stack`], with more tables.
#[track_caller]
fn stack_map(more: &str) -> AxisMap {
    let layer = r#"{ config = "depth", fill = "last", keeps_outputs = true }"#;
    map(&format!("axes.layer = {layer}\ntensors.\"h.{{layer}}.w\" = [\"1\"]\n{more}"))
}

/// As many layers as the config's `depth`, each of which holds its number.
fn stack(config: Value) -> Folder {
    let layers = 0..config["depth"].as_u64().unwrap() as usize;
    Folder::new(config, &layers.map(|layer| counting(&format!("h.{layer}.w"), &[1], layer)).collect::<Vec<_>>())
}

/// The layer of a [`stack`] that each layer of `output` came from.
fn origins(output: &Folder) -> Vec<usize> {
    output.tensors().values().map(|tensor| tensor.floats()[0] as usize).collect()
}
