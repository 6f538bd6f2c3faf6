//! Updates `id2label` and `label2id`, the tables that name a classifier's labels.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::revision::ConfigRevision;
use crate::axis_map::Role;
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, LABEL_NAMES};
use crate::store::json::whole;
use crate::surgery::plan::AxisPlan;

const LABEL_IDS: &str = "label2id";
const MAX_LABELS: usize = 1 << 19;

/// If `key` is `id2label`, writes both tables and returns true. Otherwise does nothing and returns false.
pub(super) fn write_labels(revision: &mut ConfigRevision, key: &str, plan: &AxisPlan) -> Result<bool> {
    let (scope, LABEL_NAMES) = ConfigScope::of(key) else { return Ok(false) };
    let old =
        [LABEL_NAMES, LABEL_IDS].map(|key| revision.config.object(&scope.inner(key)).cloned().unwrap_or_default());
    let added = if plan.main_role == Some(Role::Label) { &revision.request.added_labels[..] } else { &[] };
    for (key, table) in [LABEL_NAMES, LABEL_IDS].into_iter().zip(label_tables(old, plan, added)?) {
        revision.set(&scope.key(key), table);
    }
    Ok(true)
}

/// Returns the new `id2label` and `label2id`. Kept labels keep their order and spelling. New labels take the `added`
/// names first, and then names such as `LABEL_3`.
fn label_tables(
    [old_names, old_ids]: [Map<String, Value>; 2],
    plan: &AxisPlan,
    added: &[String],
) -> Result<[Value; 2]> {
    ensure!(
        plan.new_len() <= MAX_LABELS,
        InvalidArgument,
        "there would be too many labels: a config can list {MAX_LABELS} at most"
    );
    ensure!(
        (0..old_names.len()).all(|id| old_names.contains_key(&id.to_string())),
        Checkpoint,
        "the keys of `{LABEL_NAMES}` in {CONFIG} must be consecutive numbers from 0, one for each row of the \
         classifier, but they are not; fix them first"
    );
    let default = |id: usize| Value::from(format!("LABEL_{id}"));
    let spelling = |label: &Value| label.as_str().map_or_else(|| label.to_string(), String::from);
    let mut labels: Vec<Value> =
        plan.sources().map(|id| old_names.get(&id.to_string()).cloned().unwrap_or_else(|| default(id))).collect();
    let moved: HashMap<usize, usize> = plan.sources().zip(0..).collect();
    let renumbered = |(label, id): (String, Value)| Some((label, Value::from(*moved.get(&whole(&id)?)?)));
    let mut ids: Map<String, Value> = old_ids.into_iter().filter_map(renumbered).collect();
    labels.extend(added.iter().map(|name| Value::from(name.as_str())));

    // Skip default names that are taken: a kept label may be called `LABEL_3` and now have another id.
    let taken: HashSet<String> = labels.iter().map(spelling).chain(ids.keys().cloned()).collect();
    let fresh = (labels.len()..).map(default).filter(|label| !taken.contains(&spelling(label)));
    labels.extend(fresh.take(plan.added.saturating_sub(added.len())));
    let listed: HashSet<usize> = ids.values().filter_map(whole).collect();
    let unlisted = labels.iter().enumerate().filter(|(id, _)| !listed.contains(id));
    ids.extend(unlisted.map(|(id, label)| (spelling(label), id.into())));
    let order = old_names.keys().filter_map(|id| id.parse().ok()).chain(0..labels.len());
    let names: Map<String, Value> =
        order.filter_map(|id: usize| Some((id.to_string(), labels.get(id)?.clone()))).collect();
    Ok([names.into(), ids.into()])
}
