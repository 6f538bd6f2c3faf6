//! Parsers for lists of an axis's entries, on the command line and in files.

use std::collections::BTreeMap;
use std::ops::Range;

use axtree::checkpoint::Change;
use serde_json::Value;

/// The indices of some entries of an axis, in order.
type EntryRanges = Vec<Range<usize>>;

/// Parses a number of digits, which may be grouped by underscores.
pub fn parse_number(text: &str) -> Result<usize, String> {
    let digits = text.trim().replace('_', "");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("`{}` is not a whole number", text.escape_debug()));
    }
    // The end of a range is one more than its last entry, and must not overflow.
    digits.parse().ok().filter(|&number| number < usize::MAX).ok_or_else(|| format!("{digits} is too large"))
}

/// Parses `4`, or `4-7`, which includes both 4 and 7.
fn parse_range(text: &str) -> Result<Range<usize>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (parse_number(first)?, parse_number(last)?);
    if first > last {
        return Err(format!("the range {first}-{last} runs backwards; put the smaller number first"));
    }
    Ok(first..last + 1)
}

/// Parses `0,2,4-7`.
pub fn parse_list(text: &str) -> Result<EntryRanges, String> {
    text.split(',').map(parse_range).collect()
}

/// Reads a file of entries to keep: either one list for all layers, or a list for each layer.
pub fn read_file(path: &str) -> Result<Change, String> {
    let text = std::fs::read_to_string(path).map_err(|cause| format!("cannot read {path}: {cause}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let is_json = text.trim_start().starts_with(['[', '{']);
    match if is_json { parse_json(text) } else { parse_lines(text) } {
        Ok(Change::Keep(ranges)) if ranges.is_empty() => Err(format!("{path} lists no entries; expected at least one")),
        result => result.map_err(|cause| format!("{path}: {cause}")),
    }
}

/// Parses an array of numbers, an array with one such array for each layer, or an object whose keys are layer numbers.
fn parse_json(text: &str) -> Result<Change, String> {
    let mut by_layer = BTreeMap::new();
    match serde_json::from_str(text).map_err(|cause| cause.to_string())? {
        Value::Object(lists) => {
            for (layer, list) in &lists {
                by_layer.insert(parse_number(layer)?, json_list(list)?);
            }
        }
        Value::Array(lists) if lists.iter().any(Value::is_array) => {
            // A layer that does not have the axis has `null` in place of a list.
            for (layer, list) in lists.iter().enumerate().filter(|(_, list)| !list.is_null()) {
                by_layer.insert(layer, json_list(list)?);
            }
        }
        list => return json_list(&list).map(Change::Keep),
    }
    Ok(Change::KeepPerLayer(by_layer))
}

fn json_list(list: &Value) -> Result<EntryRanges, String> {
    let items = list.as_array().ok_or_else(|| format!("expected a list of numbers, found {list}"))?;
    items.iter().map(|item| parse_number(&item.to_string()).map(|entry| entry..entry + 1)).collect()
}

/// Parses numbers and ranges that are separated by commas, spaces or line breaks. A line that begins with `LAYER:` is
/// the list for that layer, and `#` begins a comment.
fn parse_lines(text: &str) -> Result<Change, String> {
    let parse_items = |list: &str| -> Result<EntryRanges, String> {
        let items = list.split(|character: char| character == ',' || character.is_whitespace());
        items.filter(|item| !item.is_empty()).map(parse_range).collect()
    };
    let (mut for_all_layers, mut by_layer) = (EntryRanges::new(), BTreeMap::new());
    let mut add_line = |line: &str| {
        if let Some((layer, list)) = line.split_once(':') {
            let layer = parse_number(layer)?;
            if by_layer.insert(layer, parse_items(list)?).is_some() {
                return Err(format!("layer {layer} already has a list; give each layer one line"));
            }
        } else {
            for_all_layers.extend(parse_items(line)?);
        }
        if !for_all_layers.is_empty() && !by_layer.is_empty() {
            return Err("only some lines begin with a layer number and `:`; either every line must, or none".into());
        }
        Ok(())
    };
    for (line_number, line) in (1..).zip(text.lines()) {
        let without_comment = line.split('#').next().unwrap_or_default();
        add_line(without_comment).map_err(|cause| format!("line {line_number}: {cause}"))?;
    }
    Ok(if by_layer.is_empty() { Change::Keep(for_all_layers) } else { Change::KeepPerLayer(by_layer) })
}
