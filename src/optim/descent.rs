//! One step of all groups, on flat lists of arrays.

use super::clip::clip_factor;
use super::plan::{LeafPlan, Taker, UpdatePlan, stacks_of};
use super::rule::{AnyRule, Step};
use super::tables::Float;
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::stacked::through_stacks;
use crate::trace::NamedArray;

/// What the leaves share in one step.
pub(super) struct Descent<'a> {
    pub plan: &'a UpdatePlan,
    /// The learning rate of each group, after its schedule.
    pub rates: Vec<NamedArray>,
    /// The number of this step, and then the counts along each axis that has grown.
    pub counts: Vec<NamedArray>,
}

/// One float leaf, with the groups that share it.
struct Shared<'a> {
    plan: &'a UpdatePlan,
    leaf: &'a LeafPlan,
    stacks: Vec<Axis>,
}

impl Descent<'_> {
    /// The new parameters. `moments` has those of each leaf, and they are brought up to date.
    pub fn take(
        &self,
        params: &[Float],
        grads: Vec<NamedArray>,
        moments: &mut [Vec<NamedArray>],
    ) -> Result<Vec<NamedArray>> {
        let share =
            |(leaf, (path, param)): (_, &Float)| Shared { plan: self.plan, leaf, stacks: stacks_of(path, param) };
        let leaves: Vec<Shared> = self.plan.leaves.iter().zip(params).map(share).collect();
        let grads = self.clipped(&leaves, grads)?;
        let step = |(index, (path, param)): (usize, &Float)| {
            self.step(&leaves[index], param, &grads[index], &mut moments[index]).map_err(|error| error.at(path))
        };
        params.iter().enumerate().map(step).collect()
    }

    fn clipped(&self, leaves: &[Shared], mut grads: Vec<NamedArray>) -> Result<Vec<NamedArray>> {
        if let Some(max_norm) = self.plan.overall.clip_norm {
            let factor = clip_factor(&grads, max_norm)?;
            grads = grads.iter().map(|grad| grad * factor.cast(grad.dtype())).collect::<Result<_>>()?;
        }
        for (group, max_norm) in self.plan.groups.iter().map(|group| group.tuning.clip_norm).enumerate() {
            let Some(max_norm) = max_norm else { continue };
            let is_own = |taker: &Taker| taker.group == group;
            let members = (0..grads.len()).filter(|&index| leaves[index].leaf.takers.iter().any(is_own));
            let own_part = |index: usize| leaves[index].where_taken(is_own, &grads[index], || grads[index].constant(0));
            let factor = clip_factor(&members.clone().map(own_part).collect::<Result<Vec<_>>>()?, max_norm)?;
            for index in members {
                let grad = &grads[index];
                grads[index] =
                    leaves[index].where_taken(is_own, &(grad * factor.cast(grad.dtype()))?, || Ok(grad.clone()))?;
            }
        }
        Ok(grads)
    }

    fn step(
        &self,
        shared: &Shared,
        param: &NamedArray,
        grad: &NamedArray,
        moments: &mut [NamedArray],
    ) -> Result<NamedArray> {
        let dtype = moments.first().unwrap_or(param).dtype().accumulator();
        let (grad, wide) = (grad.cast(dtype)?, param.cast(dtype)?);
        let mut direction = grad.clone();
        for (place, (rule, numbers)) in shared.leaf.rules.iter().enumerate() {
            let (moments, is_own) = (&mut moments[numbers.clone()], |taker: &Taker| taker.rule == place);
            let mut results = self.apply(rule, &shared.stacks, [&grad, &wide], moments)?;
            direction = shared.where_taken(is_own, &results.remove(0), || Ok(direction.clone()))?;
            for (moment, new) in moments.iter_mut().zip(results) {
                let new = shared.where_taken(is_own, &new.cast(moment.dtype())?, || Ok(moment.clone()))?;
                *moment = new.expanded(moment.axes())?;
            }
        }
        if shared.leaf.takers.iter().any(|taker| taker.decays) {
            let decay =
                |taker: &Taker| if taker.decays { self.plan.groups[taker.group].tuning.weight_decay } else { 0.0 };
            direction = (direction + &wide * shared.by_layer(|taker| wide.constant(decay(taker))))?;
        }
        let rate = shared.by_layer(|taker| self.rates[taker.group].cast(dtype))?;
        // A group at a rate of 0 is frozen, but 0 times a direction that is not finite would be NaN.
        if shared.leaf.takers.iter().any(|taker| self.plan.groups[taker.group].name.is_some()) {
            direction = rate.eq(0)?.where_(wide.constant(0), direction)?;
        }
        (wide - direction * rate)?.cast(param.dtype())?.expanded(param.axes())
    }

    /// The direction that `rule` gives for all layers, and then their new moments.
    fn apply(
        &self,
        rule: &AnyRule,
        stacks: &[Axis],
        [grad, param]: [&NamedArray; 2],
        moments: &[NamedArray],
    ) -> Result<Vec<NamedArray>> {
        let mut arrays = vec![grad.clone(), param.clone()];
        for moment in moments {
            arrays.push(moment.cast(grad.dtype())?);
        }
        arrays.extend(self.counts.iter().cloned());
        let mut for_one_layer = |arrays: Vec<NamedArray>| {
            let (old, counts) = arrays[2..].split_at(moments.len());
            let (step, mut new) = (Step { grad: &arrays[0], param: &arrays[1], counts }, old.to_vec());
            let direction = rule.direction(&step, &mut new)?;
            check_like("the direction", &direction, step.grad)?;
            new.iter().zip(old).try_for_each(|(new, old)| check_like("a moment", new, old))?;
            new.insert(0, direction);
            Ok(new)
        };
        through_stacks(if rule.is_elementwise() { &[] } else { stacks }, arrays, &mut for_one_layer)
    }
}

fn check_like(what: &str, found: &NamedArray, expected: &NamedArray) -> Result<()> {
    let (found, expected) = (found.ty(), expected.ty());
    ensure!(found.same_axes(expected), Axis, "the rule gave {found} as {what}, which must be {expected}");
    ensure!(found.dtype() == expected.dtype(), DType, "the rule gave {found} as {what}, which must be {expected}");
    Ok(())
}

impl Shared<'_> {
    /// For each layer, the scalar that `value` gives for its group. With one group, it is that scalar.
    fn by_layer(&self, value: impl Fn(&Taker) -> Result<NamedArray>) -> Result<NamedArray> {
        let last = self.leaf.takers.len() - 1;
        let mut values = value(&self.leaf.takers[last])?;
        for taker in self.leaf.takers[..last].iter().rev() {
            let Some(layers) = &self.plan.groups[taker.group].layers else { continue };
            let Some(&axis) = self.stacks.iter().find(|stack| stack.name == layers.axis) else {
                bail!(Structure, "the optimizer was made for a leaf in a stack along `{}`", layers.axis);
            };
            let layer = NamedArray::arange(axis, DType::I32)?.broadcast(&self.stacks[..])?;
            let is_taken = (layer.ge(layers.range.start.min(axis.size))? & layer.lt(layers.range.end.min(axis.size)))?;
            values = is_taken.where_(value(taker), values)?;
        }
        Ok(values)
    }

    /// `taken` in the layers whose group `is_own` accepts, and `otherwise` in the rest.
    fn where_taken(
        &self,
        is_own: impl Fn(&Taker) -> bool,
        taken: &NamedArray,
        otherwise: impl FnOnce() -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        if self.leaf.takers.iter().all(&is_own) {
            return Ok(taken.clone());
        }
        self.by_layer(|taker| Ok(NamedArray::scalar(is_own(taker))))?.where_(taken, otherwise())
    }
}
