//! Making the config state the new sizes.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value};

use super::ResizeReport;
use super::axes::{Plan, Plans};
use super::sides::Sides;
use crate::axis_map::AxisRule;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};
use crate::folder::CONFIG;
use crate::store::json::{JsonFile, whole};
use crate::store::text::quoted;

const LABEL_NAMES: &str = "id2label";
const LABEL_IDS: &str = "label2id";
const MAX_LABELS: usize = 1 << 19;

type Sizes = BTreeMap<String, usize>;

pub(super) fn update(
    model: &Model,
    plans: &Plans,
    cycles: impl Fn(&str) -> bool,
    sides: &mut Sides,
    report: &mut ResizeReport,
) -> Result<()> {
    let Some(config) = &model.config else { return Ok(()) };
    let mut sizes: Sizes = model.sizes.clone();
    sizes.extend(plans.iter().map(|(name, plan)| (name.clone(), plan.sizes().1)));
    let mut values: Vec<(String, Value)> = Vec::new();
    for (name, rule) in &model.map.axes {
        let Some(&size) = sizes.get(name) else { continue };
        let plan = plans.get(name);
        check_multiple(name, rule, &sizes, plans)?;
        match (key_to_write(model, name, rule, &sizes, plan.is_some())?, plan) {
            (Some(LABEL_NAMES), Some(plan)) => values.extend(label_tables(config, plan)?),
            (Some(key), _) => values.push((key.into(), size.into())),
            (None, _) => {}
        }
        let Some(plan) = plan else { continue };
        let following = rule.also.iter().filter(|key| model.stated(key) == Some(plan.sizes().0));
        values.extend(following.map(|key| (key.clone(), size.into())));
        if model.tensors.iter().any(|tensor| tensor.stacks.iter().any(|stack| stack.name() == name)) {
            values.extend(layer_lists(config.get(&[]).unwrap_or_default(), rule, plan, cycles(name)));
        }
    }
    for (key, value) in values {
        sides.edit(CONFIG, &key.split('.').collect::<Vec<_>>(), report, |_| Some(value))?;
    }

    let scaling =
        ["rope_scaling", "rope_parameters"].into_iter().flat_map(|table| ["rope_type", "type"].map(|key| [table, key]));
    let mut kinds = scaling.filter_map(|keys| config.get::<String>(&keys));
    if let Some(kind) = kinds
        .find(|kind| !["default", "linear", "llama3"].contains(&kind.as_str()))
        .filter(|_| plans.contains_key("position"))
    {
        report.warnings.push(format!(
            "rotary scaling of the type {} depends on the length, so this may change the model's outputs",
            quoted(kind)
        ));
    }
    Ok(())
}

fn check_multiple(name: &str, rule: &AxisRule, sizes: &Sizes, plans: &Plans) -> Result<()> {
    let Some((other, &unit)) = rule.multiple_of.as_ref().and_then(|other| sizes.get_key_value(other)) else {
        return Ok(());
    };
    let untouched = !plans.contains_key(name) && !plans.contains_key(other);
    ensure!(
        untouched || sizes[name].is_multiple_of(unit),
        InvalidArgument,
        "the config cannot express this: {name}={} must be a multiple of {other}={unit}",
        sizes[name]
    );
    Ok(())
}

/// The key that must state the axis's size, unless the config gives that size as it is.
fn key_to_write<'a>(
    model: &Model,
    name: &str,
    rule: &'a AxisRule,
    sizes: &Sizes,
    changes: bool,
) -> Result<Option<&'a str>> {
    let key = rule.config.as_deref();
    let is_stated = key.is_some_and(|key| model.stated(key).is_some());
    let Some(default) = rule.default.as_ref().filter(|_| !is_stated) else { return Ok(key.filter(|_| changes)) };
    let implied = |sizes: &Sizes| default.value(|term| model.term(term, sizes));
    let untouched = !changes && implied(sizes) == implied(&model.sizes);
    // A stack that is not stored, as the decoder of an encoder alone, has no size to keep.
    if untouched || implied(sizes) == Some(sizes[name]) || model.size(name)?.is_none() {
        return Ok(None);
    }
    if key.is_none() {
        let terms = crate::error::list(default.terms().filter_map(|term| Some(format!("{term}={}", sizes.get(term)?))));
        bail!(
            InvalidArgument,
            "the config cannot express this: it takes {name} to be {default}, which with {terms} is not the {} that the \
             tensors have; resize those axes together",
            sizes[name]
        );
    }
    Ok(key)
}

/// Both tables of labels. Entries that are kept keep their order and their spelling.
fn label_tables(config: &JsonFile, plan: &Plan) -> Result<[(String, Value); 2]> {
    ensure!(plan.new_len() <= MAX_LABELS, InvalidArgument, "a config can list {MAX_LABELS} labels at most");
    let [old_names, old_ids] = [LABEL_NAMES, LABEL_IDS].map(|key| config.get::<Map<_, _>>(&[key]).unwrap_or_default());
    ensure!(
        (0..old_names.len()).all(|id| old_names.contains_key(&id.to_string())),
        Checkpoint,
        "the keys of `{LABEL_NAMES}` in {CONFIG} are not the numbers from 0, so they name no rows"
    );
    let default = |id: usize| Value::from(format!("LABEL_{id}"));
    let spelling = |label: &Value| label.as_str().map_or_else(|| label.to_string(), String::from);
    let mut labels: Vec<Value> =
        plan.sources().map(|id| old_names.get(&id.to_string()).cloned().unwrap_or_else(|| default(id))).collect();
    let moved: HashMap<usize, usize> = plan.sources().zip(0..).collect();
    let renumbered = |(label, id): (String, Value)| Some((label, Value::from(*moved.get(&whole(&id)?)?)));
    let mut ids: Map<String, Value> = old_ids.into_iter().filter_map(renumbered).collect();

    // A kept label may have been renumbered, and have a new one's usual name.
    let taken: HashSet<String> = labels.iter().map(spelling).chain(ids.keys().cloned()).collect();
    let fresh = (labels.len()..).map(default).filter(|label| !taken.contains(&spelling(label)));
    labels.extend(fresh.take(plan.added));
    let listed: HashSet<usize> = ids.values().filter_map(whole).collect();
    ids.extend(
        labels
            .iter()
            .enumerate()
            .filter(|own| !listed.contains(&own.0))
            .map(|(id, label)| (spelling(label), id.into())),
    );
    let order = old_names.keys().filter_map(|id| id.parse().ok()).chain(0..labels.len());
    let names: Map<String, Value> =
        order.filter_map(|id: usize| Some((id.to_string(), labels.get(id)?.clone()))).collect();
    Ok([(LABEL_NAMES.into(), names.into()), (LABEL_IDS.into(), ids.into())])
}

/// The lists that have one item for each layer, with the items of the layers' models.
fn layer_lists(config: Map<String, Value>, rule: &AxisRule, plan: &Plan, cycles: bool) -> Vec<(String, Value)> {
    let models = plan.models(cycles);
    let moved = |items: &[Value]| models.iter().map(|&old| items[old].clone()).collect::<Vec<_>>();
    let mut lists = Vec::new();
    for (key, value) in &config {
        // Lists such as `mlp_only_layers` hold numbers of layers, and only by chance one for each.
        let is_per_layer = rule.lists.contains_key(key) || key == "layer_types" || key.ends_with("_per_layer");
        if let Some(items) = value.as_array().filter(|items| is_per_layer && items.len() == plan.old) {
            lists.push((key.clone(), moved(items).into()));
        }
    }
    for (key, pattern) in
        rule.lists.iter().filter(|(key, pattern)| config.get(*key).is_none_or(Value::is_null) && !pattern.is_empty())
    {
        let implied =
            |count| pattern.iter().cycle().take(count).map(|item| item.as_str().into()).collect::<Vec<Value>>();
        let items = moved(&implied(plan.old));
        if items != implied(items.len()) {
            lists.push((key.clone(), items.into()));
        }
    }
    lists
}
