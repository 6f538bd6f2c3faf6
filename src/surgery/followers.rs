//! Plans the axes that a request does not name, but that must change together with the axes that it does name.

use std::collections::BTreeMap;

use super::groups::Groups;
use super::plan::AxisPlan;
use crate::axis_map::Role;
use crate::axis_map::model::Model;
use crate::error::{Result, ensure, err};
use crate::store::text::quoted;

/// A plan, with the name of its axis.
pub(super) struct NamedPlan {
    pub name: String,
    pub plan: AxisPlan,
}

/// The plans so far, in the order in which the report lists them.
pub(super) type PlanList = Vec<NamedPlan>;

/// The index of an axis in `plans`.
pub(super) fn find(plans: &PlanList, name: &str) -> Option<usize> {
    plans.iter().position(|planned| planned.name == name)
}

/// Copies the plan of `leader` to `name`, if the two axes have the same size and `name` has no plan yet.
fn follow(model: &Model, plans: &mut PlanList, name: &str, leader: Option<&str>) -> Result<()> {
    let Some(leader) = leader.and_then(|leader| find(plans, leader)).filter(|_| find(plans, name).is_none()) else {
        return Ok(());
    };
    let plan = plans[leader].plan.clone();
    plans.extend((model.size(name)? == Some(plan.sizes().0)).then(|| NamedPlan { name: name.into(), plan }));
    Ok(())
}

/// Adds the axes that the map declares with `follows`.
pub(super) fn add_followers(model: &Model, plans: &mut PlanList) -> Result<()> {
    model.map.axes.iter().try_for_each(|(name, rule)| follow(model, plans, name, rule.follows.as_deref()))
}

/// Adds the axes that the map declares with `same_as`.
pub(super) fn add_aliases(model: &Model, plans: &mut PlanList) -> Result<()> {
    model.map.axes.iter().try_for_each(|(name, rule)| follow(model, plans, name, rule.same_as.as_deref()))
}

/// Adds heads when the width grows, for models whose head size is always the width divided by the number of heads.
pub(super) fn add_heads(model: &Model, plans: &mut PlanList) -> Result<()> {
    for (size_of_head, _) in &model.map.axes {
        let Some((width, head)) = model.map.fills_width(size_of_head) else { continue };
        let Some(plan) = find(plans, &width).map(|index| &plans[index].plan).filter(|plan| widens(model, &width, plan))
        else {
            continue;
        };
        let (Some(size), Some(heads), None) = (model.size(size_of_head)?, model.size(&head)?, find(plans, &head))
        else {
            continue;
        };
        let new = plan.new_len();
        ensure!(
            new.is_multiple_of(size),
            InvalidArgument,
            "the config cannot express this resize: {} is divided among the attention heads, and each is {size} wide, \
             so it must be a multiple of {size}, such as {}",
            quoted(&width),
            new.next_multiple_of(size.max(1))
        );
        plans.push(NamedPlan { name: head, plan: AxisPlan::to(heads, new / size) });
    }
    Ok(())
}

/// Adds the plan for the KV heads, and adjusts the plan for the attention heads to fit their groups.
pub(super) fn add_groups(model: &Model, plans: &mut PlanList) -> Result<()> {
    for (name, rule) in &model.map.axes {
        let (Some(index), Some(shared)) = (find(plans, name), &rule.groups) else { continue };
        ensure!(
            find(plans, shared).is_none(),
            InvalidArgument,
            "`{shared}` and `{name}` cannot be resized in the same run, because changing `{name}` can also change \
             `{shared}`; resize one of them at a time"
        );
        let Some(groups) = Groups::of(model, name)? else { continue };
        let (heads, of_groups) = split_each(&groups, &plans[index].plan, shared)?;
        plans[index].plan = heads;
        plans.extend(of_groups.map(|plan| NamedPlan { name: shared.clone(), plan }));
    }
    Ok(())
}

/// As [`Groups::split`], for a plan that may differ by block.
fn split_each(groups: &Groups, plan: &AxisPlan, shared: &str) -> Result<(AxisPlan, Option<AxisPlan>)> {
    let Some(by_block) = &plan.by_block else { return groups.split(plan) };
    let (mut of_heads, mut of_groups, mut first) = (BTreeMap::new(), BTreeMap::new(), None);
    for (block, plan) in by_block.iter() {
        let layer = block.iter().map(|(stack, layer)| format!("{stack} {layer}")).collect::<Vec<_>>().join(", ");
        let (heads, kept) = groups.split(plan).map_err(|error| error.context(&layer))?;
        let kept = kept.unwrap_or_else(|| AxisPlan::to(groups.count, groups.count));
        let (first_layer, count) = first.get_or_insert_with(|| (layer.clone(), kept.new_len()));
        ensure!(
            kept.new_len() == *count,
            InvalidArgument,
            "the heads kept in {first_layer} need {count} of `{shared}`, and those kept in {layer} need {}, but the \
             config has one number for all layers; keep the same number of groups in each",
            kept.new_len()
        );
        of_heads.insert(block.clone(), heads);
        of_groups.insert(block.clone(), kept);
    }
    let heads = AxisPlan::by_block(of_heads)
        .ok_or_else(|| err!(InvalidArgument, "cannot select heads by layer: no layer has heads"))?;
    Ok((heads, AxisPlan::by_block(of_groups).filter(AxisPlan::changes)))
}

/// Whether `axis` is the width of a residual stream, and `plan` only appends entries to it.
pub(super) fn widens(model: &Model, axis: &str, plan: &AxisPlan) -> bool {
    model.map.role(axis) == Some(Role::Embed) && plan.only_grows() && plan.added > 0
}
