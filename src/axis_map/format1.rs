//! Translates an axis map from format 1 to format 2.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::{Table, Value};

use super::axis_rule::Role;
use super::entry::read;
use super::formula::syntax::{is_name, spelled};
use crate::error::{Result, bail, ensure};
use crate::folder::config::ConfigScope;
use crate::store::text::quoted;

const TOP_KEYS: [&str; 6] = ["extends", "prefixes", "aliases", "defaults", "axes", "tensors"];
const AXIS_KEYS: [&str; 13] = [
    "config",
    "also",
    "default",
    "reserved",
    "same_as",
    "follows",
    "groups",
    "multiple_of",
    "lists",
    "fill",
    "keeps_outputs",
    "config_only",
    "fixed",
];

/// Rejects keys that format 1 does not have, so that a format 1 map also works in releases that know only that format.
fn check_keys(table: &Table, known: &[&str]) -> Result<()> {
    match table.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => {
            bail!(Checkpoint, "format 1 has no key {}; check its spelling, or write `format = 2`", quoted(key))
        }
        None => Ok(()),
    }
}

/// Converts `table` to format 2. In format 1, an axis replaces an inherited one entirely; the caller handles that.
pub(super) fn translate(mut table: Table) -> Result<Table> {
    check_keys(&table, &TOP_KEYS)?;
    let mut settings = Table::new();
    for (name, axis) in table.get_mut("axes").and_then(Value::as_table_mut).into_iter().flatten() {
        let Some(axis) = axis.as_table_mut() else {
            bail!(Checkpoint, "the axis {} must be a table, such as `{{ config = \"vocab_size\" }}`", quoted(name))
        };
        translate_axis(name, axis, &mut settings)
            .map_err(|error| error.context(format_args!("axis {}", quoted(name))))?;
    }
    for (_, tensor) in table.get_mut("tensors").and_then(Value::as_table_mut).into_iter().flatten() {
        let dims = if tensor.is_array() { Some(tensor) } else { tensor.get_mut("axes") };
        for dim in dims.and_then(Value::as_array_mut).into_iter().flatten() {
            let factors = dim.as_str().map(|text| text.split('*').map(term).collect::<Option<Vec<_>>>());
            if let Some(factors) = factors.flatten() {
                *dim = factors.join(" * ").into();
            }
        }
    }
    table.insert("settings".into(), settings.into());
    Ok(table)
}

/// Rewrites a number or a name for format 2. Format 1 has no keywords, so a name such as `in` gains backticks.
fn term(text: &str) -> Option<String> {
    let text = text.trim();
    text.parse::<usize>().map(|number| number.to_string()).ok().or_else(|| is_name(text).then(|| spelled(text)))
}

/// Converts one axis in place, and moves its `lists` into `settings`.
fn translate_axis(name: &str, axis: &mut Table, settings: &mut Table) -> Result<()> {
    #[derive(Deserialize)]
    struct Format1AxisFields {
        config: Option<String>,
        #[serde(default)]
        config_only: bool,
        #[serde(default)]
        lists: BTreeMap<String, Vec<String>>,
        #[serde(flatten)]
        _others: BTreeMap<String, IgnoredAny>,
    }
    check_keys(axis, &AXIS_KEYS)?;
    let fields: Format1AxisFields = read(axis.clone().into())?;
    for key in ["default", "reserved"] {
        let Some(Value::String(text)) = axis.get_mut(key) else { continue };
        let formula = match text.find(['+', '-', '*', '/']) {
            Some(operator) => term(&text[..operator])
                .zip(term(&text[operator + 1..]))
                .map(|(a, b)| format!("{a} {} {b}", &text[operator..=operator])),
            None => term(text),
        };
        ensure!(
            formula.is_some(),
            Checkpoint,
            "{} is not a number, a name, or one operation on two such as `4 * embed`; longer formulas need `format = \
             2`",
            quoted(&text)
        );
        *text = formula.unwrap_or_default();
    }
    if fields.config_only || Role::named(name).is_some_and(Role::is_table) {
        axis.insert("keeps_outputs".into(), true.into());
    }

    axis.remove("lists");
    let scope = fields.config.as_deref().map(|key| ConfigScope::of(key).0).unwrap_or_default();
    for (key, pattern) in fields.lists {
        let mut list = Table::from_iter([("per".to_owned(), name.into())]);
        if !pattern.is_empty() {
            let items = pattern.iter().map(|item| format!("'{}'", item.replace('\\', "\\\\").replace('\'', "\\'")));
            list.insert("default".into(), format!("[{}][i % {}]", crate::error::list(items), pattern.len()).into());
        }
        // A list is in the same config object as its axis's key, unless only the top level has it.
        let beside = scope.key(&key);
        if beside != key && !key.contains('.') {
            let only_on_top = format!("{} and not {}", spelled(&key), spelled(&beside));
            let mut nested = list.clone();
            nested.insert("when".into(), format!("not ({only_on_top})").into());
            settings.insert(beside, nested.into());
            list.insert("when".into(), only_on_top.into());
        }
        settings.insert(key, list.into());
    }
    Ok(())
}
