//! Checks an axis map's invariants: values computed from the config that a resize must not change.
//!
//! An invariant with a value for each layer also defines the kinds of layer, such as dense or MoE.

use serde_json::Value;

use super::revision::ConfigRevision;
use crate::axis_map::Invariant;
use crate::error::{Result, ensure};
use crate::store::text::{quoted, some};
use crate::surgery::impact::Impact;
use crate::surgery::plan::{AxisPlan, Templates};

/// Returns new plans for the axes in which a new layer needs a different template.
///
/// A config can fix the kind of layer at each position, for example MoE in every second layer. A new layer must then be
/// copied from an old layer of that kind.
pub(super) fn match_templates_to_kinds(revision: &ConfigRevision) -> Result<Vec<(String, AxisPlan)>> {
    let mut plans = Vec::new();
    let has_new = |plan: &AxisPlan| (plan.added > 0 || !plan.inserted.is_empty()) && plan.parts == 1 && !plan.resampled;
    for (axis, plan) in revision.plans.iter().filter(|(_, plan)| has_new(plan)) {
        let is_kind = |invariant: &&Invariant| invariant.refuses && invariant.per.as_deref() == Some(axis);
        let mut kinds: Vec<&Invariant> = revision.model.map.invariants.iter().filter(is_kind).collect();
        if kinds.is_empty() {
            continue;
        }
        let origins = plan.origins(axis)?;
        let kept = &origins[..plan.kept_len()];
        let added = plan.inserted.iter().copied().chain(kept.len()..origins.len());
        let fits = |kind: &Invariant, origin: usize, position: usize| {
            revision.before().value_at(&kind.value, origin) == revision.after().value_at(&kind.value, position)
        };
        // Keep the kinds that some new layer gets wrong. The others come from per-layer lists, which are rewritten to
        // match whichever template is chosen.
        kinds.retain(|kind| added.clone().any(|position| !fits(kind, origins[position], position)));
        let template_for = |position: usize| {
            let (earlier, later) = kept.split_at(position.min(kept.len()));
            let mut candidates = [&origins[position]].into_iter().chain(earlier.iter().rev()).chain(later).copied();
            candidates
                .find(|&origin| kinds.iter().all(|kind| fits(kind, origin, position)))
                .unwrap_or(origins[position])
        };
        if !kinds.is_empty() {
            let sources = (0..kept.len())
                .map(|position| if plan.is_new(position) { template_for(position) } else { kept[position] });
            let templates = Templates::Listed((kept.len()..origins.len()).map(template_for).collect());
            let kept = AxisPlan::keeping_each(plan.old, sources).kept;
            plans.push((axis.to_owned(), AxisPlan { kept, templates, ..plan.clone() }));
        }
    }
    Ok(plans)
}

/// Fails or warns, as the map says, for each invariant whose value the resize changes.
pub(super) fn check(revision: &mut ConfigRevision) -> Result<()> {
    for invariant in &revision.model.map.invariants {
        let Some(change) = change(revision, invariant)? else { continue };
        let reason = &invariant.reason;
        ensure!(!invariant.refuses, InvalidArgument, "the config cannot express this resize: {reason}, and {change}");
        revision.impacts.push(Impact::unknown(format!("{reason}, and {change}, which changes the model's outputs")));
    }
    Ok(())
}

/// Describes how the resize changes an invariant's value, or returns `None` if the value stays the same.
fn change(revision: &ConfigRevision, Invariant { per, value, refuses, .. }: &Invariant) -> Result<Option<String>> {
    let (before, after) = (revision.before(), revision.after());
    let Some(axis) = per else {
        let shown = |value: Option<Value>| value.map_or("nothing".into(), |value| value.to_string());
        let (old, new) = (before.value(value), after.value(value));
        return Ok((old != new).then(|| format!("`{value}` would change from {} to {}", shown(old), shown(new))));
    };
    let Some(size) = revision.model.size(axis)? else { return Ok(None) };
    let unchanged = AxisPlan::to(size, size);
    let ends_in_norm = revision.model.tensors.iter().any(|tensor| tensor.rule.stays_last && tensor.rule.has(axis));
    for plan in revision.plans.get(axis).unwrap_or(&unchanged).with_blocks() {
        let moved = some(plan.origins(axis)?.into_iter().enumerate().filter_map(|(position, origin)| {
            let differs = before.value_at(value, origin) != after.value_at(value, position);
            match plan.is_new(position) {
                // An inserted post-norm layer takes over the final norm of the layer that it was copied from.
                true if ends_in_norm && !*refuses && position < plan.kept_len() => {
                    differs.then(|| format!("the final norm of {origin} at {position}"))
                }
                // A new layer has no outputs to preserve, but it must have the tensors that its position requires.
                true => (differs && *refuses)
                    .then(|| format!("a new one at {position}, for which no old one of the right kind exists")),
                false => differs.then(|| format!("{origin} at {position}")),
            }
        }));
        if !moved.is_empty() {
            return Ok(Some(format!(
                "that would change for these entries of {} (old number at new position): {moved}",
                quoted(axis)
            )));
        }
    }
    Ok(None)
}
