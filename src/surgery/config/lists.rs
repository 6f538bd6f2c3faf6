//! Updates config values that have one item for each layer, such as `layer_types`, or for each entry of another axis.

use serde_json::{Map, Value};

use super::revision::ConfigRevision;
use crate::axis_map::formula::{is_true, items};
use crate::axis_map::model::Model;
use crate::axis_map::{Role, SettingKind, SettingRule};
use crate::error::Result;
use crate::folder::config::ConfigScope;
use crate::store::text::quoted;

/// Reorders the items of the lists that are written in the config, so that each item moves with its entry.
pub(super) fn move_stated(revision: &mut ConfigRevision, settings: &[&SettingRule]) -> Result<()> {
    for setting in settings {
        let SettingKind::Per { axis, .. } = &setting.kind else { continue };
        let (Some(plan), Some(old)) =
            (revision.plans.get(axis), revision.old_value(setting).filter(|old| is_true(old)))
        else {
            continue;
        };
        match moved(old, plan.sizes().0, &plan.origins(axis)?) {
            Some(new) if new == *old => {}
            Some(new) => revision.set_setting(setting, new),
            // A single number or flag applies to every entry, so there is nothing to reorder.
            None if !old.is_array() => {}
            None => revision.warnings.push(format!(
                "the list {} has fewer items than {} had entries, so it was not updated; check it by hand",
                quoted(&setting.key),
                quoted(axis)
            )),
        }
    }
    let model = revision.model;
    for (key, old) in model.settings.values() {
        let Some(axis) = old.as_array().and_then(|items| undeclared_stack(model, &key, items.len())) else { continue };
        if let Some(plan) = revision.plans.get(axis) {
            moved(old, plan.sizes().0, &plan.origins(axis)?).into_iter().for_each(|new| revision.set(&key, new));
        }
    }
    Ok(())
}

/// Rebuilds the first `count` items of `old` by taking the item at each of `origins`. Further items stay at the end.
///
/// `old` is a list, a string with one character per entry, or an object keyed by entry number.
fn moved(old: &Value, count: usize, origins: &[usize]) -> Option<Value> {
    if let Value::Object(table) = old {
        let by_number: Vec<(usize, &Value)> =
            table.iter().map(|(key, item)| Some((key.parse().ok()?, item))).collect::<Option<_>>()?;
        let width = table.keys().map(String::len).min().unwrap_or(0);
        let entry = |(position, origin): (usize, &usize)| {
            by_number
                .iter()
                .find(|(number, _)| number == origin)
                .map(|(_, item)| (format!("{position:0width$}"), (*item).clone()))
        };
        return Some(origins.iter().enumerate().filter_map(entry).collect::<Map<_, _>>().into());
    }
    let items = items(old).filter(|items| items.len() >= count && (old.is_array() || items.len() == count))?;
    let new: Vec<&Value> = origins
        .iter()
        .map(|&origin| items.get(origin))
        .chain(items[count..].iter().map(Some))
        .collect::<Option<_>>()?;
    Some(match old {
        Value::String(_) => new.into_iter().filter_map(Value::as_str).collect::<String>().into(),
        _ => new.into_iter().cloned().collect(),
    })
}

/// For a list that the map does not declare, guesses which stack of layers it has one item per layer of. The guess uses
/// the list's key, the config object that holds it, and its length.
fn undeclared_stack<'a>(model: &'a Model, key: &str, len: usize) -> Option<&'a str> {
    let (scope, last) = ConfigScope::of(key);
    // The length alone is not enough: a list of layer numbers such as `mlp_only_layers` can match it by chance.
    let is_per_layer = last.ends_with("layer_types") || last.ends_with("_per_layer") || model.map.is_size_key(key);
    if !is_per_layer || model.map.settings.iter().any(|setting| setting.file.is_none() && setting.key == key) {
        return None;
    }
    let stacks = model.map.axes.iter().filter(|(name, rule)| {
        let counts_layers = rule.role.map_or_else(|| model.is_stack(name), |role| role == Role::Layer);
        counts_layers && rule.same_as.is_none() && rule.scope() == scope && model.sizes.get(name) == Some(&len)
    });
    // If two stacks fit, prefer the one that shares words with the key, such as `decoder` in `decoder_layer_types`.
    let is_distinctive = |word: &&str| !["layer", "layers", "per", "types"].contains(word);
    let shared_words = |name: &str, keys: &[String]| {
        let words = || keys.iter().map(|key| ConfigScope::of(key).1).chain([name]).flat_map(|name| name.split('_'));
        last.split('_').filter(is_distinctive).filter(|word| words().any(|other| other == *word)).count()
    };
    stacks.min_by_key(|(name, rule)| std::cmp::Reverse(shared_words(name, &rule.config))).map(|(name, _)| name.as_str())
}

/// Writes out each list that the config omits, if its default formula would now give some entry a different item.
pub(super) fn write_implied(revision: &mut ConfigRevision, settings: &[&SettingRule]) -> Result<()> {
    for setting in settings {
        let SettingKind::Per { axis, default: Some(default) } = &setting.kind else { continue };
        let Some(plan) = revision.plans.get(axis).filter(|_| !revision.old_value(setting).is_some_and(is_true)) else {
            continue;
        };
        let wanted: Option<Vec<Value>> =
            plan.origins(axis)?.into_iter().map(|origin| revision.before().value_at(default, origin)).collect();
        let Some(wanted) = wanted else {
            let (key, axis) = (quoted(&setting.key), quoted(axis));
            revision.warnings.push(format!(
                "the config has no {key}, and it cannot be derived from other fields, so the entries of {axis} may \
                 now be of different kinds; check them"
            ));
            continue;
        };
        let default_at = |position: usize| revision.after().value_at(default, position);
        if wanted.iter().enumerate().any(|(position, item)| default_at(position).as_ref() != Some(item)) {
            revision.set_setting(setting, wanted.into());
        }
    }
    Ok(())
}
