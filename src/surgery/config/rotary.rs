//! Keeps rope frequencies unchanged when the scaling depends on the number of positions.

use serde_json::Value;

use super::revision::ConfigRevision;
use crate::axis_map::Role;
use crate::folder::config::ConfigScope;
use crate::store::text::quoted;

pub(super) const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// Writes the old length as `original_max_position_embeddings` where the scaling would otherwise default to the new
/// length. Warns if the scaling still depends on the length after that.
pub(super) fn keep_frequencies(revision: &mut ConfigRevision) {
    let model = revision.model;
    for (axis, rule) in model.map.axes.iter().filter(|(_, rule)| rule.role == Some(Role::Position)) {
        let Some(plan) = revision.plans.get(axis) else { continue };
        for table in ["rope_scaling", "rope_parameters"].map(|name| rule.scope().inner(name)) {
            // There may be one nested table of parameters for each layer type.
            let inner = model.settings.object(&table).into_iter().flatten().filter(|(_, value)| value.is_object());
            for scaling in inner.map(|(name, _)| table.inner(name)).chain([table.clone()]) {
                let has_outer_length =
                    scaling == table && revision.before().setting(&rule.scope().key(ORIGINAL_LENGTH)).is_some();
                pin_original_length(revision, &scaling, plan.sizes().0, has_outer_length);
            }
        }
    }
}

/// Handles one table of rope parameters. `has_outer_length` means that the original length is already set next to it.
fn pin_original_length(
    revision: &mut ConfigRevision,
    scaling: &ConfigScope,
    old_length: usize,
    has_outer_length: bool,
) {
    let stated = |key: &str| revision.model.settings.stated(&scaling.key(key));
    let Some(kind) = stated("rope_type").or_else(|| stated("type")).and_then(Value::as_str) else { return };
    let (has_original_length, depends_on_length) = match kind {
        "default" | "linear" | "mrope" | "axial" | "proportional" => (false, false),
        "llama3" => (true, false),
        // If `factor` is absent, transformers uses the ratio of the maximum length to the original length.
        "yarn" => (true, stated("factor").is_none()),
        "longrope" | "su" => (true, stated("factor").or_else(|| stated("attention_factor")).is_none()),
        _ => (false, true),
    };
    if has_original_length && !has_outer_length && stated(ORIGINAL_LENGTH).is_none() {
        revision.set(&scaling.key(ORIGINAL_LENGTH), old_length.into());
    }
    let warning = format!(
        "rope scaling of type {} depends on the maximum length, so changing that length may change the model's outputs",
        quoted(kind)
    );
    if depends_on_length && !revision.warnings.contains(&warning) {
        revision.warnings.push(warning);
    }
}
