//! Writes the new axis sizes to the config.

use serde_json::Value;

use super::labels::write_labels;
use super::revision::ConfigRevision;
use crate::axis_map::AxisRule;
use crate::axis_map::formula::Formula;
use crate::error::{Result, bail, ensure, list};

/// Writes the size of each axis that changes, unless the config leaves that size to a default formula.
pub(super) fn write_stated(revision: &mut ConfigRevision) -> Result<()> {
    let model = revision.model;
    for (name, rule) in &model.map.axes {
        check_multiple(revision, name, rule)?;
        let Some(plan) = revision.plans.get(name) else { continue };
        let (old, new) = plan.sizes();
        let stated = rule.config.iter().filter(|key| model.settings.stated(key).is_some());
        let absent =
            rule.config.first().filter(|_| model.stated_key(rule).is_none() && model.default_formula(rule).is_none());
        for key in stated.chain(absent) {
            if !write_labels(revision, key, plan)? {
                write(revision, key, old, new);
            }
        }
        for key in rule.also.iter().filter(|key| model.settings.size(key) == Some(old)) {
            write(revision, key, old, new);
        }
    }
    Ok(())
}

/// Writes one size. A list with a size for each layer stays a list.
fn write(revision: &mut ConfigRevision, key: &str, old: usize, new: usize) {
    match revision.config.get(key) {
        Some(Value::Array(per_layer)) => revision.set(key, vec![new; per_layer.len()].into()),
        _ => revision.set_over(key, Some(&old.into()), new.into()),
    }
}

/// Checks the axis's `multiple_of` rule, if either of the two axes changes.
fn check_multiple(revision: &ConfigRevision, name: &str, rule: &AxisRule) -> Result<()> {
    let other = rule.multiple_of.as_ref().and_then(|other| revision.sizes.get_key_value(other));
    let (Some(&size), Some((other, &unit))) = (revision.sizes.get(name), other) else { return Ok(()) };
    let untouched = !revision.plans.changes(name) && !revision.plans.changes(other);
    ensure!(
        untouched || size.is_multiple_of(unit),
        InvalidArgument,
        "the config cannot express this resize: {name}={size} must be a multiple of {other}={unit}"
    );
    Ok(())
}

/// Writes out each size that the config omits, if its default formula would now give the wrong value.
pub(super) fn write_implied(revision: &mut ConfigRevision) -> Result<()> {
    let model = revision.model;
    for (name, rule) in &model.map.axes {
        let (Some(&size), Some(default)) = (revision.sizes.get(name), model.default_formula(rule)) else { continue };
        let implied = revision.after().size(default);
        let untouched = !revision.plans.changes(name) && implied == revision.before().size(default);
        // Skip an axis that no tensor has, such as the decoder's layers in an encoder-only checkpoint.
        if untouched || implied == Some(size) || model.size(name)?.is_none() {
            continue;
        }
        let Some(key) = rule.config.first() else {
            bail!(
                InvalidArgument,
                "the config cannot express this resize: {name} is always computed as {default}, but with {} that is \
                 not {size}, the size in the tensors; resize those axes together",
                terms(revision, default)
            );
        };
        model.check_key(name)?;
        write(revision, key, model.sizes.get(name).copied().unwrap_or(size), size);
    }
    Ok(())
}

/// Lists the value of each name in a formula after the resize, for an error message.
fn terms(revision: &ConfigRevision, formula: &Formula) -> String {
    let term = |name: &str| {
        let axis = formula.namespace.axis(name);
        let setting = || Some(format!("{name}={}", revision.after().setting(&formula.namespace.scope.key(name))?));
        revision.sizes.get(&axis).map(|size| format!("{axis}={size}")).or_else(setting)
    };
    list(formula.names().into_iter().filter_map(term))
}
