//! Printing the object of `--json`, and the parts of it that several subcommands share. `docs/json.md` lists the keys.

use std::io;

use axtree::Axis;
use axtree::checkpoint::{Impact, TensorSummary};
use serde_json::{Value, json};

use crate::{logged, terminal};

/// Prints `report`, which is an object, after adding the warnings that the library has logged to its `warnings`.
pub fn print(mut report: Value) -> io::Result<()> {
    let mut warnings: Vec<Value> = logged::take_warnings().iter().map(|message| warning(message, None)).collect();
    if let Value::Array(report_warnings) = report["warnings"].take() {
        warnings.extend(report_warnings);
    }
    report["warnings"] = warnings.into();

    // serde_json escapes only the control characters of ASCII, and a terminal acts on the others too.
    let mut text = String::new();
    for character in format!("{report:#}").chars() {
        if character.is_control() && character != '\n' {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    terminal::print(text)
}

/// The keys of the object `first`, followed by those of the object `second`.
pub fn merge(mut first: Value, second: Value) -> Value {
    if let (Value::Object(keys), Value::Object(more_keys)) = (&mut first, second) {
        keys.extend(more_keys);
    }
    first
}

/// A warning. Only those about the model's outputs have an `impact`.
pub fn warning(message: &str, impact: Option<&Impact>) -> Value {
    json!({
        "message": message,
        "severity": impact.map(|impact| impact.severity.to_string()),
        "certainty": impact.map(|impact| impact.certainty.to_string()),
    })
}

pub fn tensor(tensor: &TensorSummary) -> Value {
    let axes: Vec<Vec<&str>> = tensor.axes.iter().map(|axes| axes.iter().map(Axis::name).collect()).collect();
    json!({ "name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape, "axes": axes, "bytes": tensor.bytes })
}

/// The value of a config field, given its JSON text, or `null` if the field is absent. Python also writes `NaN` and
/// `Infinity`, which are not valid JSON, so such a text is kept as a string.
pub fn setting_value(text: Option<&str>) -> Value {
    text.map_or(Value::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| text.into()))
}
