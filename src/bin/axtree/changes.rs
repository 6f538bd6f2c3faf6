//! Parsers for the arguments that change an axis.

use axtree::checkpoint::Change;

use crate::entries::{self, parse_number};

/// A parsed argument of the form `NAME=VALUE`: the name of an axis, and the change to make to it.
#[derive(Clone, Debug, PartialEq)]
pub struct AxisArgument {
    pub name: String,
    pub change: Change,
}

/// Splits `NAME=VALUE`. The error shows `example`.
fn split_name_and_value<'a>(text: &'a str, example: &str) -> Result<(String, &'a str), String> {
    match text.rsplit_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim().into(), value.trim())),
        _ => Err(format!("expected the name of an axis, `=` and a value, as in {example}")),
    }
}

fn parse_positive(text: &str) -> Result<usize, String> {
    match parse_number(text)? {
        0 => Err("expected a number of at least 1, found 0".into()),
        number => Ok(number),
    }
}

/// Parses `NAME=SIZE`, `NAME=+N` or `NAME=-N`.
pub fn parse_size(text: &str) -> Result<AxisArgument, String> {
    let (name, value) = split_name_and_value(text, "vocab=50304 or vocab=+3")?;
    let change = if let Some(count) = value.strip_prefix('+') {
        Change::Grow(parse_number(count)?)
    } else if let Some(count) = value.strip_prefix('-') {
        Change::Shrink(parse_number(count)?)
    } else {
        Change::To(parse_positive(value)?)
    };
    Ok(AxisArgument { name, change })
}

/// Parses `NAME=N`.
pub fn parse_multiple(text: &str) -> Result<AxisArgument, String> {
    let (name, value) = split_name_and_value(text, "vocab=64")?;
    Ok(AxisArgument { name, change: Change::MultipleOf(parse_positive(value)?) })
}

/// Parses `NAME=0,2,4-7`, or `NAME=@FILE` and the list in that file.
pub fn parse_keep(text: &str) -> Result<AxisArgument, String> {
    // The path may contain `=` too, so this form is split at the first `=@`.
    if let Some((name, path)) = text.split_once("=@").filter(|(name, _)| !name.trim().is_empty()) {
        return Ok(AxisArgument { name: name.trim().into(), change: entries::read_file(path)? });
    }
    let (name, value) = split_name_and_value(text, "layer=0,2,4-7 or vocab=@ids.txt")?;
    let hint = match name.as_str() {
        _ if std::path::Path::new(value).is_file() => "; to read the list from a file, put `@` before its name",
        "label" => "; to give labels by name, use --keep-labels",
        _ => "",
    };
    let ranges = entries::parse_list(value).map_err(|message| message + hint)?;
    Ok(AxisArgument { name, change: Change::Keep(ranges) })
}

/// Parses `NAME=9,19`.
pub fn parse_insert(text: &str) -> Result<AxisArgument, String> {
    let (name, value) = split_name_and_value(text, "layer=9,19")?;
    Ok(AxisArgument { name, change: Change::Insert(entries::parse_list(value)?) })
}
