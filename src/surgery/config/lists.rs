//! Config values that have an item for each layer, or for each entry of another axis.

use serde_json::{Map, Value};

use super::revision::Revision;
use crate::axis_map::formula::{is_true, items};
use crate::axis_map::model::Model;
use crate::axis_map::{Role, SettingKind, SettingRule};
use crate::error::Result;
use crate::folder::config::ConfigScope;
use crate::store::text::quoted;

/// Moves the items of the lists that the config has.
pub(super) fn move_stated(revision: &mut Revision, settings: &[&SettingRule]) -> Result<()> {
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
            // A number or a flag holds for all entries alike.
            None if !old.is_array() => {}
            None => revision.warnings.push(format!(
                "{} has fewer items than {} had entries, and is left as it is; check it",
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

/// `old` with its first `count` items in the order of `origins`. Any further ones stay behind those.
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

/// The stack whose layers a list has an item each for, by its name, its place and its length, if the map is silent.
fn undeclared_stack<'a>(model: &'a Model, key: &str, len: usize) -> Option<&'a str> {
    let (scope, last) = ConfigScope::of(key);
    // Lists such as `mlp_only_layers` hold numbers of layers, and only by chance one for each.
    let is_per_layer = last.ends_with("layer_types") || last.ends_with("_per_layer") || model.map.is_size_key(key);
    if !is_per_layer || model.map.settings.iter().any(|setting| setting.file.is_none() && setting.key == key) {
        return None;
    }
    let stacks = model.map.axes.iter().filter(|(name, rule)| {
        let counts_layers = rule.role.map_or_else(|| model.is_stack(name), |role| role == Role::Layer);
        counts_layers && rule.same_as.is_none() && rule.scope() == scope && model.sizes.get(name) == Some(&len)
    });
    // Of two stacks in one scope, `decoder_layer_types` is that of the one which the word `decoder` is in.
    let is_telling = |word: &&str| !["layer", "layers", "per", "types"].contains(word);
    let shared_words = |name: &str, keys: &[String]| {
        let words = || keys.iter().map(|key| ConfigScope::of(key).1).chain([name]).flat_map(|name| name.split('_'));
        last.split('_').filter(is_telling).filter(|word| words().any(|other| other == *word)).count()
    };
    stacks.min_by_key(|(name, rule)| std::cmp::Reverse(shared_words(name, &rule.config))).map(|(name, _)| name.as_str())
}

/// Writes each list that the config left to a formula which no longer gives every entry its item.
pub(super) fn write_implied(revision: &mut Revision, settings: &[&SettingRule]) -> Result<()> {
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
                "the config has no {key} and implies none, so the entries of {axis} may change their kinds"
            ));
            continue;
        };
        if wanted
            .iter()
            .enumerate()
            .any(|(position, item)| revision.after().value_at(default, position).as_ref() != Some(item))
        {
            revision.set_setting(setting, wanted.into());
        }
    }
    Ok(())
}
