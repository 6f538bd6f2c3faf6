//! Updates the number of experts that each token is routed to (top-k).

use super::revision::ConfigRevision;
use crate::axis_map::Role;
use crate::error::{Remedy, Result, ensure, err};
use crate::folder::config::ConfigScope;
use crate::store::json::whole;
use crate::store::text::quoted;
use crate::surgery::impact::Impact;

/// The config keys under which different model types store top-k.
const KEYS: [&str; 8] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "num_selected_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
];

/// Writes the requested top-k, and checks that enough experts remain for it.
pub(super) fn update_top_k(revision: &mut ConfigRevision) -> Result<()> {
    let (model, wanted) = (revision.model, revision.request.top_k);
    let axis = model.map.main_axis(Role::Expert);
    if wanted.is_none() && !revision.plans.changes(axis) {
        return Ok(());
    }
    let scope = model.map.axis(axis).map(|rule| rule.scope()).unwrap_or_default();
    let stated = KEYS
        .iter()
        .map(|key| scope.key(key))
        .filter_map(|key| Some((whole(model.formula_inputs().setting(&key)?)?, key)));
    let stated: Vec<(usize, String)> = stated.collect();
    let (Some((old, key)), Some(&experts)) = (stated.first(), revision.sizes.get(axis)) else {
        ensure!(
            wanted.is_none(),
            InvalidArgument,
            "cannot set the number of experts per token: the config does not state a number of experts together with \
             a key such as `{}`; is this a mixture-of-experts model?",
            KEYS[0]
        );
        return Ok(());
    };
    // A router with `n_group` scores each group by its two best experts.
    let groups = model.formula_inputs().setting(&scope.key("n_group")).and_then(whole).unwrap_or(0);
    ensure!(
        experts / 2 >= groups || model.sizes.get(axis).is_none_or(|&before| before / 2 < groups),
        InvalidArgument,
        "only {experts} experts would remain, but the router needs two for each of its {groups} groups (`n_group`); \
         keep at least {} experts",
        groups.saturating_mul(2)
    );
    let Some(new) = wanted else {
        if experts < *old && revision.plans.changes(axis) {
            let error = err!(
                InvalidArgument,
                "only {experts} experts would remain, but each token is routed to {old} of them ({})",
                quoted(ConfigScope::of(key).1)
            );
            return Err(error.with_remedy(Remedy::TopK));
        }
        return Ok(());
    };
    ensure!(
        (1..=experts).contains(&new),
        InvalidArgument,
        "cannot route each token to {new} experts: the number must be from 1 to {experts}"
    );
    if new != *old {
        stated.iter().filter(|(value, _)| value == old).for_each(|(_, key)| revision.set(key, new.into()));
        revision.impacts.push(Impact::unknown(format!(
            "routing each token to {new} experts instead of {old} can change the model's outputs"
        )));
    }
    Ok(())
}
