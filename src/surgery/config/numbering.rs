//! Updates config values that refer to entries of an axis by number, or that count them.

use serde_json::Value;

use super::revision::ConfigRevision;
use crate::axis_map::formula::{Formula, is_true};
use crate::axis_map::{FormulaInputs, Indexes, SettingKind, SettingRule};
use crate::error::{Result, bail, ensure};
use crate::store::json::whole;
use crate::store::text::{quoted, some};
use crate::surgery::plan::AxisPlan;

/// An axis's plan, with the old entry that each new position comes from.
struct Moves<'a> {
    plan: &'a AxisPlan,
    origins: Vec<usize>,
}

impl<'a> Moves<'a> {
    fn of(revision: &ConfigRevision<'a>, axis: &str) -> Result<Option<Self>> {
        revision.plans.get(axis).map(|plan| Ok(Self { plan, origins: plan.origins(axis)? })).transpose()
    }

    /// The new numbers of the old entry `number`: none if it is dropped, several if it is repeated. A negative number
    /// counts from the end, and stays negative.
    fn renumber(&self, number: i64, indexes: &Indexes) -> Vec<i64> {
        let (old, new) = (self.plan.sizes().0 as i64, self.plan.sizes().1 as i64);
        let (old_start, new_start) = if number < 0 { (-old, -new) } else { (indexes.from, indexes.from) };
        let entry = number - old_start;
        if !(0..old).contains(&entry) {
            // The number was out of range. Keep it out of range, so that it does not start to refer to a new entry.
            return vec![if entry >= old && entry < new { number + new - old } else { number }];
        }
        let places = (0..self.origins.len()).filter(|&position| self.origins[position] as i64 == entry);
        let places = places.filter(|&position| indexes.inherited || !self.plan.is_new(position));
        places
            .take(if indexes.inherited { usize::MAX } else { 1 })
            .map(|position| position as i64 + new_start)
            .collect()
    }
}

/// The value of a setting that the config omits. A default formula that uses `i` says whether entry `i` is listed.
fn implied(formula_inputs: FormulaInputs, default: &Formula, indexes: &Indexes) -> Option<Value> {
    if !default.names().contains(&"i") {
        return formula_inputs.value(default);
    }
    let listed = (0..*formula_inputs.sizes.get(&indexes.axes[0])?)
        .filter(|&entry| formula_inputs.value_at(default, entry).is_some_and(|value| is_true(&value)));
    Some(listed.map(|entry| entry as i64 + indexes.from).collect())
}

/// The new value of a setting that lists entries by number, or `None` if nothing needs to be written.
pub(super) fn renumbered(
    revision: &mut ConfigRevision,
    setting: &SettingRule,
    indexes: &Indexes,
) -> Result<Option<Value>> {
    let moves: Vec<Option<Moves>> = indexes.axes.iter().map(|axis| Moves::of(revision, axis)).collect::<Result<_>>()?;
    if moves.iter().all(Option::is_none) {
        return Ok(None);
    }
    let by_default = |formula_inputs| implied(formula_inputs, indexes.default.as_ref()?, indexes);
    let stated = revision.old_value(setting);
    let Some(old) = stated.cloned().or_else(|| by_default(revision.before())) else { return Ok(None) };
    let old_items = old.as_array().map_or(std::slice::from_ref(&old), Vec::as_slice);
    let (mut items, mut dropped) = (Vec::new(), Vec::new());
    for item in old_items {
        let successors = successors(item, &moves, indexes);
        dropped.extend(successors.is_empty().then(|| item.to_string()));
        items.extend(successors);
    }
    // A list that was sorted stays sorted, since it only says which entries are of one kind.
    if indexes.inherited && old_items.is_sorted_by_key(Value::as_i64) {
        items.sort_by_key(Value::as_i64);
    }
    let (key, axes) = (quoted(&setting.key), indexes.axes.iter().map(quoted).collect::<Vec<_>>().join(" and "));
    let dropped = some(dropped);
    if !dropped.is_empty() {
        let loss = format!("the config field {key} refers to {dropped} of {axes}, which this resize would drop");
        ensure!(
            !indexes.required && old.is_array(),
            InvalidArgument,
            "{loss}; keep those entries, or edit the field first"
        );
        if !indexes.inherited {
            revision.warnings.push(format!(
                "the config field {key} no longer lists {dropped}, because those entries of {axes} were dropped"
            ));
        }
    }
    let unwritten = stated.cloned().or_else(|| by_default(revision.after()));
    let new = if old.is_array() { Some(items.into()) } else { items.into_iter().next() };
    Ok(new.filter(|new| Some(new) != unwritten.as_ref()))
}

/// The items that replace `item`. An item is a number or, if the setting has several axes, a list with one number for
/// each axis.
fn successors(item: &Value, moves: &[Option<Moves>], indexes: &Indexes) -> Vec<Value> {
    let renumber = |value: &Value, moves: &Option<Moves>| match (value.as_i64(), moves) {
        (Some(number), Some(moves)) => moves.renumber(number, indexes).into_iter().map(Value::from).collect(),
        _ => vec![value.clone()],
    };
    match (item, moves) {
        (_, [only]) => renumber(item, only),
        (Value::Array(numbers), _) if numbers.len() == moves.len() => {
            let rows = numbers.iter().zip(moves).fold(vec![Vec::new()], |rows: Vec<Vec<Value>>, (number, moves)| {
                let choices = renumber(number, moves);
                rows.iter()
                    .flat_map(|row| choices.iter().map(|choice| [&row[..], std::slice::from_ref(choice)].concat()))
                    .collect()
            });
            rows.into_iter().map(Value::from).collect()
        }
        _ => vec![item.clone()],
    }
}

/// The new value of a setting that counts the first or last entries of `axis`, such as `first_k_dense_replace`. Returns
/// `None` if nothing needs to be written.
pub(super) fn recounted(
    revision: &ConfigRevision,
    setting: &SettingRule,
    axis: &str,
    from_end: bool,
    all: &[&SettingRule],
) -> Result<Option<Value>> {
    let (Some(moves), Some(count)) = (Moves::of(revision, axis)?, revision.old_value(setting).and_then(whole)) else {
        return Ok(None);
    };
    let (old, new) = moves.plan.sizes();
    let mut counted: Vec<bool> =
        moves.origins.iter().map(|&origin| if from_end { count >= old - origin } else { origin < count }).collect();
    if from_end {
        counted.reverse();
    }
    let at_end = counted.iter().take_while(|&&is_counted| is_counted).count();
    if !counted[at_end..].contains(&true) {
        return Ok((at_end != count.min(new)).then(|| at_end.into()));
    }
    let is_only_a_default = all.iter().any(
        |other| matches!(&other.kind, SettingKind::Per { default: Some(default), .. } if default.reads(&setting.key)),
    );
    if !is_only_a_default {
        bail!(
            InvalidArgument,
            "the config cannot express this resize: {} says that the {} {count} entries of {} are of a special kind, \
             but in the new order those would not all come {1}",
            quoted(&setting.key),
            if from_end { "last" } else { "first" },
            quoted(axis)
        );
    }
    Ok(None)
}

/// The new value of a setting that selects hidden states, such as `vision_feature_layer`, or `None` if it is unchanged.
/// As in transformers, state 0 is the input of the stack, and state `n` is the output of layer `n - 1`.
pub(super) fn same_hidden_states(
    revision: &ConfigRevision,
    setting: &SettingRule,
    axis: &str,
) -> Result<Option<Value>> {
    let (Some(moves), Some(old)) = (Moves::of(revision, axis)?, revision.old_value(setting)) else { return Ok(None) };
    let (old_states, new_states) = (moves.plan.sizes().0 as i64 + 1, moves.plan.sizes().1 as i64 + 1);
    let renumber = |value: &Value| {
        let Some(number) = value.as_i64().filter(|number| (-old_states..old_states).contains(number)) else {
            return value.clone();
        };
        let state = if number < 0 { number + old_states } else { number };
        // Select the output of the last kept layer that ran before this state. The final state stays the final state.
        let has_run = |&position: &usize| !moves.plan.is_new(position) && (moves.origins[position] as i64) < state;
        let state = match (0..moves.origins.len()).rfind(has_run) {
            _ if state == old_states - 1 => new_states - 1,
            last => last.map_or(0, |position| position as i64 + 1),
        };
        Value::from(if number < 0 { state - new_states } else { state })
    };
    let new = old.as_array().map_or_else(|| renumber(old), |items| items.iter().map(renumber).collect());
    Ok(Some(new).filter(|new| new != old))
}
