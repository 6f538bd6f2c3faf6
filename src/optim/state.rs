//! An optimizer's state, and its step through a tree.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::accumulate::Accumulated;
use super::choices::{GroupChoices, Overall, check_rate};
use super::descent::Descent;
use super::guard::FiniteGuard;
use super::plan::{SharedPlan, UpdatePlan, sorted_names};
use super::rule::{blended, debiased, least_count};
use super::tables::{Float, arrays, check_fits, floats, replace_floats, zeros};
use crate::Tree;
use crate::array::{Operand, Resolved};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, ensure, err, list};
use crate::origin::Origin;
use crate::resize::{Age, GrowsWithZeros};
use crate::runtime::Placement;
use crate::trace::NamedArray;
use crate::transform::{fused_tree, while_loop};
use crate::tree::{Likeness, check_alike, check_depth, copy_of, fill, leaves, may_replace, tree_leaves};

/// An optimizer at work: its settings, its step count, its learning rates and its moments.
///
/// It is a tree, so it goes through [`jit`](crate::jit), and is saved and loaded, like the model.
/// The moments have the parameters' paths, under `moments.0`, `moments.1` and so on, in at least
/// f32. [`resize_axis`](crate::resize_axis) grows them with zeros whatever its fill, and the new
/// entries get their own bias correction, so resize the model and the optimizer in one call:
///
/// ```
/// # use axtree::{optim::Adam, prelude::*};
/// let table = NamedArray::ones([("vocab", 2)], DType::F32)?;
/// let optimizer = Adam::new(1e-3).init(&table)?;
/// let (mut table, mut optimizer) = resize_axis(&(table, optimizer), "vocab", 3, Fill::mean())?;
/// let grads = grad(&table, |table| table.sum(..))?;
/// optimizer.update(&mut table, &grads)?;
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Tree)]
pub struct Optimizer {
    steps: NamedArray,
    /// The main group's.
    learning_rate: NamedArray,
    moments: Vec<GrowsWithZeros>,
    group_rates: BTreeMap<String, NamedArray>,
    /// For each axis of the moments and of the average.
    ages: BTreeMap<&'static str, Age>,
    accumulated: Option<Accumulated>,
    average: Option<GrowsWithZeros>,
    guard: Option<FiniteGuard>,
    #[tree(static)]
    plan: SharedPlan,
}

impl Optimizer {
    /// The last of `groups` is the main one.
    pub(super) fn new(groups: &[GroupChoices], overall: &Overall, params: &dyn Tree) -> Result<Self> {
        Self::build(groups, overall, params).map_err(|error| error.context("optimizer"))
    }

    fn build(groups: &[GroupChoices], overall: &Overall, params: &dyn Tree) -> Result<Self> {
        let ((plan, moment_axes), floats) = (UpdatePlan::new(groups, overall, params)?, floats(params)?);
        let moment = |number: usize| zeros(params, moment_axes.iter().map(|axes| axes.get(number).cloned()));
        let moments: Vec<_> =
            (0..moment_axes.iter().map(Vec::len).max().unwrap_or(0)).map(moment).collect::<Result<_>>()?;
        let like_params = || zeros(params, floats.iter().map(|(_, leaf)| Some(leaf.axes().to_vec())));
        let average = overall.average.map(|_| like_params()).transpose()?;
        let sum = overall.accumulates().map(|_| like_params()).transpose()?;

        let mut ages = BTreeMap::new();
        for &axis in [tree_leaves(&moments)?, tree_leaves(&average)?].concat().iter().flat_map(|leaf| leaf.axes()) {
            let age = ages.entry(axis.name()).or_insert(Age::Uniform(axis));
            if age.axis(axis.name()) != Some(axis) {
                *age = Age::Ambiguous(axis);
            }
        }
        let rate = |group: &GroupChoices| NamedArray::scalar(group.common.learning_rate as f32);
        Ok(Self {
            steps: NamedArray::scalar(0),
            learning_rate: rate(&groups[groups.len() - 1]),
            moments,
            group_rates: groups.iter().filter_map(|group| Some((group.name.clone()?, rate(group)))).collect(),
            ages,
            accumulated: sum.map(|sum| Accumulated { count: NamedArray::scalar(0), sum }),
            average,
            guard: FiniteGuard::new(overall),
            plan: SharedPlan(Arc::new(plan)),
        })
    }

    /// The number of steps so far, as an i32 scalar. An update that only accumulates, or is skipped, is none.
    pub fn steps(&self) -> &NamedArray {
        &self.steps
    }

    /// The learning rate, as an f32 scalar, before any schedule. Each [`Group`](super::Group) has its own.
    pub fn learning_rate(&self) -> &NamedArray {
        &self.learning_rate
    }

    /// Sets the learning rate to a number or a float scalar. It is a leaf, so nothing compiles again.
    /// A [`Schedule`](super::Schedule) multiplies it.
    #[track_caller]
    pub fn set_learning_rate(&mut self, rate: impl Operand) -> Result<()> {
        let _origin = Origin::enter_caller();
        set_rate(&mut self.learning_rate, rate.resolve()?, "Optimizer::set_learning_rate")
    }

    /// As [`learning_rate`](Self::learning_rate), for the [`Group`](super::Group) called `name`.
    #[track_caller]
    pub fn group_rate(&self, name: &str) -> Result<&NamedArray> {
        let _origin = Origin::enter_caller();
        self.group_rates.get(name).ok_or_else(|| no_group(&self.plan, name))
    }

    /// As [`set_learning_rate`](Self::set_learning_rate), for the [`Group`](super::Group) called `name`.
    #[track_caller]
    pub fn set_group_rate(&mut self, name: &str, rate: impl Operand) -> Result<()> {
        let _origin = Origin::enter_caller();
        let own = self.group_rates.get_mut(name).ok_or_else(|| no_group(&self.plan, name))?;
        set_rate(own, rate.resolve()?, "Optimizer::set_group_rate")
    }

    /// What to multiply the loss by, as an f32 scalar. Without [`Recipe::loss_scaling`](super::Recipe::loss_scaling) it
    /// is 1.
    pub fn loss_scale(&self) -> NamedArray {
        let loss = self.guard.as_ref().and_then(|guard| guard.loss.as_ref());
        loss.map_or(NamedArray::scalar(1.0f32), |loss| loss.scale.clone())
    }

    /// How many gradients were [skipped](super::Recipe::skip_non_finite), as an i32 scalar.
    pub fn skipped(&self) -> NamedArray {
        self.guard.as_ref().map_or(NamedArray::scalar(0), |guard| guard.skipped.clone())
    }

    /// A copy of `params` with the [average](super::Recipe::average) of each float leaf, in that leaf's dtype. The
    /// average has no bias towards its start, and an entry that has had no step yet keeps its value.
    #[track_caller]
    pub fn averaged<T: Tree>(&self, params: &T) -> Result<T> {
        let _origin = Origin::enter_caller();
        let averaged = || {
            let Some((table, decay)) = self.average.as_ref().zip(self.plan.overall.average) else {
                bail!(InvalidArgument, "this optimizer keeps no average; ask for one with `Recipe::average`");
            };
            let (floats, counts) = (floats(params)?, self.counts());
            self.check_fits(&floats)?;
            let mean = |((_, param), average): (&Float, NamedArray)| {
                let average = average.cast(average.dtype().accumulator())?;
                let count = least_count(&counts, &average, average.dtype())?;
                let mean = debiased(&average, decay, &count.maximum(1)?)?.cast(param.dtype())?;
                count.gt(0)?.where_(mean, *param)?.expanded(param.axes())
            };
            fused_tree(|| floats.iter().zip(arrays(table)?).map(mean).collect::<Result<Vec<_>>>())
        };
        let mut copy = copy_of(params)?;
        replace_floats(&mut copy, averaged().map_err(|error| error.context("Optimizer::averaged"))?)?;
        Ok(copy)
    }

    /// Takes one step against `grads`, unless they are only accumulated or are skipped. Leaves that are not floats stay
    /// as they are, and all keep their dtypes. If it fails, nothing has changed.
    ///
    /// Inside [`jit`](crate::jit), with both as `&mut` arguments, the memory of the parameters and
    /// moments is reused.
    #[track_caller]
    pub fn update<T: Tree>(&mut self, params: &mut T, grads: &T) -> Result<()> {
        let _origin = Origin::enter_caller();
        check_depth(params)?;
        let stepped = fused_tree(|| self.updated(params, grads));
        let (next, mut updated) = stepped.map_err(|error| error.context("Optimizer::update"))?;
        let replaces =
            |old: &dyn Tree, new: &dyn Tree| may_replace(old, new).map_err(|error| error.context("Optimizer::update"));
        let (replaces_state, replaces_params) = (replaces(self, &next)?, replaces(params, &*updated)?);
        if replaces_state {
            *self = next;
        }
        if replaces_params {
            params.swap_node(&mut *updated);
        }
        Ok(())
    }

    fn updated(&self, params: &dyn Tree, grads: &dyn Tree) -> Result<(Self, Box<dyn Tree>)> {
        let (floats, mut grads) = (floats(params)?, float_grads(params, grads)?);
        self.check_fits(&floats)?;
        let mut next = self.clone();
        let mut is_due = next.guard.as_mut().map(|guard| guard.inspect(&mut grads)).transpose()?;
        if let (Some(accumulated), Some(wanted)) = (&mut next.accumulated, self.plan.overall.accumulates()) {
            accumulated.add(&grads, is_due.as_ref())?;
            is_due = Some(accumulated.count.ge(wanted)?);
        }
        let (next, values) = match is_due {
            Some(is_due) => next.step_if(is_due, &floats, &grads)?,
            None => next.step(&floats, grads).map(|values| (next, values))?,
        };
        let mut updated = dyn_clone::clone_box(params);
        replace_floats(&mut *updated, values)?;
        Ok((next, updated))
    }

    /// The state and the values of `params` after a step, if one is due, and otherwise as they are.
    ///
    /// It is a loop of one pass or none, because XLA updates a loop's state in place. For `cond` it copies all of it.
    fn step_if(self, is_due: NamedArray, params: &[Float], grads: &[NamedArray]) -> Result<(Self, Vec<NamedArray>)> {
        let values: Vec<NamedArray> = params.iter().map(|(_, leaf)| (*leaf).clone()).collect();
        let pass = |(state, values, is_due): &(Self, Vec<NamedArray>, NamedArray)| {
            let mut state = state.clone();
            let grads = match &mut state.accumulated {
                Some(accumulated) => accumulated.take_mean()?,
                // The factor is 1. It keeps XLA from moving work on the gradients out of the loop, and into memory.
                None => grads.iter().map(|grad| grad * is_due.cast(grad.dtype())).collect::<Result<_>>()?,
            };
            let params: Vec<Float> = params.iter().map(|(path, _)| path.clone()).zip(values).collect();
            state.step(&params, grads).map(|values| (state, values, NamedArray::scalar(false)))
        };
        let (state, values, _) = while_loop(&(self, values, is_due), |(_, _, is_due)| Ok(is_due.clone()), pass)?;
        Ok((state, values))
    }

    /// Brings the state up to date, and gives the new values of `params`.
    fn step(&mut self, params: &[Float], grads: Vec<NamedArray>) -> Result<Vec<NamedArray>> {
        let mut rates = Vec::new();
        for group in &self.plan.groups {
            let rate = group.name.as_ref().map_or(&self.learning_rate, |name| &self.group_rates[name]);
            rates.push(match &group.tuning.schedule {
                Some(schedule) => (rate.cast(DType::F32)? * schedule.at(&self.steps))?,
                None => rate.clone(),
            });
        }
        for age in self.ages.values_mut() {
            if let Some(counts) = age.counts() {
                *age = Age::counted((counts.broadcast(self.steps.axes())?.minimum(&self.steps)? + 1)?);
            }
        }
        self.steps = (&self.steps + 1)?;

        let mut columns =
            self.moments.iter().map(|table| Ok(arrays(table)?.into_iter())).collect::<Result<Vec<_>>>()?;
        let mut row = |count: usize| columns[..count].iter_mut().filter_map(Iterator::next).collect::<Vec<_>>();
        let mut moments: Vec<_> = self.plan.leaves.iter().map(|leaf| row(leaf.moment_count())).collect();
        let values = Descent { plan: &self.plan, rates, counts: self.counts() }.take(params, grads, &mut moments)?;
        for (number, table) in self.moments.iter_mut().enumerate() {
            fill(table, &mut moments.iter().filter_map(|row| row.get(number).cloned()))?;
        }

        if let (Some(table), Some(decay)) = (&mut self.average, self.plan.overall.average) {
            let blend = |(average, value): (&NamedArray, &NamedArray)| {
                blended(average, &value.cast(average.dtype())?, decay)?.expanded(average.axes())
            };
            let averages = arrays(table)?.iter().zip(&values).map(blend).collect::<Result<Vec<_>>>()?;
            fill(table, &mut averages.into_iter())?;
        }
        Ok(values)
    }

    /// The step count, and then the counts along each axis that has grown.
    fn counts(&self) -> Vec<NamedArray> {
        [&self.steps].into_iter().chain(self.ages.values().filter_map(Age::counts)).cloned().collect()
    }

    fn check_fits(&self, params: &[Float]) -> Result<()> {
        for (number, table) in self.moments.iter().enumerate() {
            check_fits(table, self.plan.with_moment(number, params))?;
        }
        let whole = [self.average.as_ref(), self.accumulated.as_ref().map(|accumulated| &accumulated.sum)];
        whole.iter().flatten().try_for_each(|table| check_fits(table, params.iter()))?;
        let (known, given) = (self.plan.leaves.len(), params.len());
        ensure!(known == given, Structure, "the optimizer was made for {known} float leaves, not {given}");
        let mut first_moments = self.moments.first().map(arrays).transpose()?.unwrap_or_default().into_iter();
        for (leaf, (path, param)) in self.plan.leaves.iter().zip(params) {
            let has_state = leaf.moment_count() > 0 || whole.iter().any(Option::is_some);
            // An elementwise rule minds no names, so `vmap` may add or remove an axis of a parameter and its moments.
            let moment = if leaf.moment_count() > 0 { first_moments.next() } else { None };
            let is_in_step = leaf.rules.iter().all(|(rule, _)| rule.is_elementwise())
                && moment.is_some_and(|moment| moment.ty().same_axes(param.ty()));
            if has_state && !is_in_step && leaf.names != sorted_names(param) {
                let names = list(&leaf.names);
                return Err(err!(
                    Axis,
                    "the parameter is {param:?}, and the optimizer was made for the axes [{names}]"
                )
                .at(path));
            }
        }
        Ok(())
    }

    /// The settings that the leaves do not hold, by the names of the methods that set them.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        self.plan.describe()
    }

    pub(crate) fn ages_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut Age)> {
        self.ages.iter_mut().map(|(name, age)| (*name, age))
    }

    /// A whole copy on each of the devices that the state lies on, unless that is the first device.
    pub(crate) fn whole_placement(&self) -> Result<Option<Placement>> {
        Ok(tree_leaves(self)?
            .iter()
            .find_map(|leaf| leaf.placement())
            .map(|placement| Placement::whole(placement.grid)))
    }
}

/// The gradient of each float leaf of `params`, in at least f32.
fn float_grads(params: &dyn Tree, grads: &dyn Tree) -> Result<Vec<NamedArray>> {
    let mut all = check_alike(&[params, grads], Likeness::Axes)?.swap_remove(1).into_iter();
    let mut floats = Vec::new();
    leaves(params, |_, param| {
        let Some(grad) = all.next().filter(|_| param.dtype().is_float()) else { return Ok(()) };
        ensure!(grad.dtype().is_float(), DType, "the gradient of {param:?} is {grad:?}");
        grad.cast(grad.dtype().accumulator()).map(|grad| floats.push(grad))
    })?;
    Ok(floats)
}

fn set_rate(place: &mut NamedArray, rate: Resolved, operation: &str) -> Result<()> {
    let rate = match rate {
        Resolved::Number(rate, _) => NamedArray::scalar(check_rate("the learning rate", rate.to_f64())? as f32),
        Resolved::Array(rate) => {
            ensure!(rate.axes().is_empty(), Axis, "the learning rate must be a scalar, not {rate:?}");
            ensure!(rate.dtype().is_float(), DType, "the learning rate must be a float, not {rate:?}");
            rate.cast(DType::F32)?
        }
    };
    if may_replace(place, &rate).map_err(|error| error.context(operation))? {
        *place = rate;
    }
    Ok(())
}

fn no_group(plan: &UpdatePlan, name: &str) -> Error {
    let names = list(plan.groups.iter().filter_map(|group| group.name.as_ref()).map(|name| format!("`{name}`")));
    err!(InvalidArgument, "no group `{name}`; the optimizer has {}", if names.is_empty() { "none" } else { &names })
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Optimizer {:?}", self.plan)
    }
}
