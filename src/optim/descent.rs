//! The arithmetic of one optimizer step for all groups, on flat lists of arrays.

use super::clip::clip_factor;
use super::plan::{LeafPlan, Membership, UpdatePlan, stack_axes_of};
use super::rule::{AnyRule, Step};
use super::state_trees::FloatLeaf;
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::stacked::through_stacks;
use crate::trace::NamedArray;

/// The inputs of one optimizer step that are the same for all leaves.
pub(super) struct Descent<'a> {
    pub plan: &'a UpdatePlan,
    /// The learning rate of each group, multiplied by its schedule.
    pub rates: Vec<NamedArray>,
    /// The number of this step, followed by the per-entry step counts of each axis that has grown.
    pub counts: Vec<NamedArray>,
}

/// The groups that one float leaf belongs to. In a stack, different layers of the leaf can be in different groups.
struct LeafGroups<'a> {
    plan: &'a UpdatePlan,
    leaf: &'a LeafPlan,
    stack_axes: Vec<Axis>,
}

impl Descent<'_> {
    /// Takes the step, and returns the new parameters. `moments` holds the moments of each leaf, and is updated.
    pub fn run(
        &self,
        params: &[FloatLeaf],
        grads: Vec<NamedArray>,
        moments: &mut [Vec<NamedArray>],
    ) -> Result<Vec<NamedArray>> {
        let mut leaves = Vec::with_capacity(params.len());
        for (leaf, (path, param)) in self.plan.leaves.iter().zip(params) {
            leaves.push(LeafGroups { plan: self.plan, leaf, stack_axes: stack_axes_of(path, param) });
        }
        let grads = self.clipped(&leaves, grads)?;
        let step_leaf = |(index, (path, param)): (usize, &FloatLeaf)| {
            self.step_leaf(&leaves[index], param, &grads[index], &mut moments[index]).map_err(|error| error.at(path))
        };
        params.iter().enumerate().map(step_leaf).collect()
    }

    /// Clips all gradients together by the recipe's limit, and then each group's gradients by that group's limit.
    fn clipped(&self, leaves: &[LeafGroups], mut grads: Vec<NamedArray>) -> Result<Vec<NamedArray>> {
        if let Some(max_norm) = self.plan.recipe.clip_norm {
            let factor = clip_factor(&grads, max_norm)?;
            grads = grads.iter().map(|grad| grad * factor.cast(grad.dtype())).collect::<Result<_>>()?;
        }
        for (group_index, group) in self.plan.groups.iter().enumerate() {
            let Some(max_norm) = group.tuning.clip_norm else { continue };
            let in_group = |membership: &Membership| membership.group == group_index;
            let members = (0..grads.len()).filter(|&index| leaves[index].leaf.memberships.iter().any(in_group));
            // Layers that belong to other groups count as zeros in the norm, and are not scaled.
            let group_grad =
                |index: usize| leaves[index].select_layers(in_group, &grads[index], || grads[index].constant(0));
            let factor = clip_factor(&members.clone().map(group_grad).collect::<Result<Vec<_>>>()?, max_norm)?;
            for index in members {
                let grad = &grads[index];
                let scaled = (grad * factor.cast(grad.dtype()))?;
                grads[index] = leaves[index].select_layers(in_group, &scaled, || Ok(grad.clone()))?;
            }
        }
        Ok(grads)
    }

    /// Updates the moments of one leaf, and returns its new value.
    fn step_leaf(
        &self,
        groups: &LeafGroups,
        param: &NamedArray,
        grad: &NamedArray,
        moments: &mut [NamedArray],
    ) -> Result<NamedArray> {
        let dtype = moments.first().unwrap_or(param).dtype().accumulator();
        let (grad, wide_param) = (grad.cast(dtype)?, param.cast(dtype)?);
        let memberships = &groups.leaf.memberships;

        // Each rule runs on all layers, and its results are kept only in the layers that use it.
        let mut direction = grad.clone();
        for (rule_index, leaf_rule) in groups.leaf.rules.iter().enumerate() {
            let moments = &mut moments[leaf_rule.moments.clone()];
            let uses_rule = |membership: &Membership| membership.rule == rule_index;
            let mut results = self.apply_rule(&leaf_rule.rule, &groups.stack_axes, [&grad, &wide_param], moments)?;
            direction = groups.select_layers(uses_rule, &results.remove(0), || Ok(direction.clone()))?;
            for (moment, updated) in moments.iter_mut().zip(results) {
                let updated = groups.select_layers(uses_rule, &updated.cast(moment.dtype())?, || Ok(moment.clone()))?;
                *moment = updated.expanded(moment.axes())?;
            }
        }
        if memberships.iter().any(|membership| membership.decays) {
            let weight_decay = |membership: &Membership| {
                let decay =
                    if membership.decays { self.plan.groups[membership.group].tuning.weight_decay } else { 0.0 };
                wide_param.constant(decay)
            };
            direction = (direction + &wide_param * groups.per_layer(weight_decay))?;
        }
        let rate = groups.per_layer(|membership| self.rates[membership.group].cast(dtype))?;
        // A group with a learning rate of 0 must stay frozen, but 0 times a non-finite direction would be NaN.
        if memberships.iter().any(|membership| self.plan.groups[membership.group].name.is_some()) {
            direction = rate.eq(0)?.where_(wide_param.constant(0), direction)?;
        }
        (wide_param - direction * rate)?.cast(param.dtype())?.expanded(param.axes())
    }

    /// Applies `rule` to every layer of a leaf. Returns the direction, followed by the new moments.
    fn apply_rule(
        &self,
        rule: &AnyRule,
        stack_axes: &[Axis],
        [grad, param]: [&NamedArray; 2],
        moments: &[NamedArray],
    ) -> Result<Vec<NamedArray>> {
        // `through_stacks` maps over one flat list: the gradient, the parameter, the moments, and the counts.
        let mut arrays = vec![grad.clone(), param.clone()];
        for moment in moments {
            arrays.push(moment.cast(grad.dtype())?);
        }
        arrays.extend(self.counts.iter().cloned());
        let mut for_one_layer = |arrays: Vec<NamedArray>| {
            let (old_moments, counts) = arrays[2..].split_at(moments.len());
            let step = Step { grad: &arrays[0], param: &arrays[1], counts };
            let mut results = old_moments.to_vec();
            let direction = rule.direction(&step, &mut results)?;
            check_rule_result("the direction", &direction, step.grad)?;
            for (new_moment, old_moment) in results.iter().zip(old_moments) {
                check_rule_result("a moment", new_moment, old_moment)?;
            }
            results.insert(0, direction);
            Ok(results)
        };
        through_stacks(if rule.is_elementwise() { &[] } else { stack_axes }, arrays, &mut for_one_layer)
    }
}

/// Checks that an array that a rule computed has the axes and the dtype of `expected`.
fn check_rule_result(what: &str, result: &NamedArray, expected: &NamedArray) -> Result<()> {
    let (found, expected) = (result.ty(), expected.ty());
    ensure!(found.same_axes(expected), Axis, "`Rule::direction` computed {found} as {what}, but it must be {expected}");
    ensure!(
        found.dtype() == expected.dtype(),
        DType,
        "`Rule::direction` computed {found} as {what}, but it must be {expected}"
    );
    Ok(())
}

impl LeafGroups<'_> {
    /// Returns an array that holds, for each layer, the scalar that `value` returns for the layer's group. If the leaf
    /// is in only one group, the result is that scalar.
    fn per_layer(&self, value: impl Fn(&Membership) -> Result<NamedArray>) -> Result<NamedArray> {
        let memberships = &self.leaf.memberships;
        let last = memberships.len() - 1;
        let mut values = value(&memberships[last])?;
        // Go backwards, so that an earlier group overrides a later one where their ranges overlap.
        for membership in memberships[..last].iter().rev() {
            let Some(layers) = &self.plan.groups[membership.group].layers else { continue };
            let Some(&axis) = self.stack_axes.iter().find(|stack| stack.name == layers.axis) else {
                bail!(
                    Structure,
                    "this leaf was in a `Stacked` along `{}` when the optimizer was initialized, and is not now; pass \
                     parameters with the same structure",
                    layers.axis
                );
            };
            let layer = NamedArray::arange(axis, DType::I32)?.broadcast(&self.stack_axes[..])?;
            let (start, end) = (layers.range.start.min(axis.size), layers.range.end.min(axis.size));
            let is_in_range = (layer.ge(start)? & layer.lt(end))?;
            values = is_in_range.where_(value(membership), values)?;
        }
        Ok(values)
    }

    /// Returns `selected` in the layers whose group `is_selected` accepts, and `otherwise` in all other layers.
    fn select_layers(
        &self,
        is_selected: impl Fn(&Membership) -> bool,
        selected: &NamedArray,
        otherwise: impl FnOnce() -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        if self.leaf.memberships.iter().all(&is_selected) {
            return Ok(selected.clone());
        }
        self.per_layer(|membership| Ok(NamedArray::scalar(is_selected(membership))))?.where_(selected, otherwise())
    }
}
