//! [`Optimizer`]: the optimizer state, and the update of a tree of parameters.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::accumulate::GradientAccumulator;
use super::config::{GroupConfig, RecipeConfig, check_rate};
use super::descent::Descent;
use super::guard::FiniteGuard;
use super::plan::{SharedPlan, UpdatePlan, sorted_axis_names};
use super::rule::{bias_corrected, moving_average, steps_per_entry};
use super::state_trees::{FloatLeaf, check_state_fits, cloned_leaves, float_leaves, replace_float_leaves, zero_state};
use crate::Tree;
use crate::array::{Operand, Resolved};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, ensure, err, list};
use crate::origin::Origin;
use crate::runtime::Placement;
use crate::trace::NamedArray;
use crate::transform::{fused_tree, while_loop};
use crate::tree::{
    Age, GrowsWithZeros, LeafMatch, check_depth, copy_of, fill, leaves, matching_leaves, may_replace, tree_leaves,
};

/// The state of an optimizer: its step count, learning rates and moments, together with its static settings. Create one
/// with the `init` method of [`Adam`](super::Adam), a [`Recipe`](super::Recipe), or any other settings.
///
/// An optimizer is a tree, so it is passed through [`jit`](crate::jit), saved and loaded like the model. The moments
/// are at least f32, and have the paths of the parameters under `moments.0`, `moments.1` and so on.
///
/// [`resize_axis`](crate::resize_axis) fills the new entries of the moments with zeros, whatever fill it is given, and
/// those entries get their own bias correction. Resize the model and the optimizer in one call:
///
/// ```
/// # use axtree::{optim::Adam, prelude::*};
/// let mut table = NamedArray::zeros([("vocab", 1)], DType::F32)?;
/// let mut optimizer = Adam::new(1.0).init(&table)?;
/// let gradient = |table: &NamedArray| grad(table, |table| table.sum(..));
///
/// // With a constant gradient, each step of Adam has the size of the learning rate.
/// let grads = gradient(&table)?;
/// optimizer.update(&mut table, &grads)?;
///
/// let (mut table, mut optimizer) = resize_axis(&(table, optimizer), "vocab", 2, Fill::zeros())?;
/// optimizer.set_learning_rate(10.0)?;
/// let grads = gradient(&table)?;
/// optimizer.update(&mut table, &grads)?;
/// assert_eq!(table.round()?.to_vec::<f32>()?, [-11.0, -10.0]);
/// assert_eq!(optimizer.steps().item::<i32>()?, 2);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Tree)]
pub struct Optimizer {
    // The field names are tensor names in checkpoints. `resize_axis` also relies on `steps` and `moments` coming before
    // `ages`.
    steps: NamedArray,
    /// The learning rate of the main group.
    learning_rate: NamedArray,
    /// Entry `n` holds the `n`-th moment of every parameter that has one.
    moments: Vec<GrowsWithZeros>,
    /// The learning rates of the other groups, by name.
    group_rates: BTreeMap<String, NamedArray>,
    /// The per-entry step counts for each axis of the moments and of the moving average.
    ages: BTreeMap<&'static str, Age>,
    accumulated: Option<GradientAccumulator>,
    average: Option<GrowsWithZeros>,
    guard: Option<FiniteGuard>,
    #[tree(static)]
    plan: SharedPlan,
}

impl Optimizer {
    /// Creates the initial state. The main group must be the last of `groups`.
    pub(super) fn new(groups: &[GroupConfig], recipe: &RecipeConfig, params: &dyn Tree) -> Result<Self> {
        Self::build(groups, recipe, params).map_err(|error| error.context("optimizer"))
    }

    fn build(groups: &[GroupConfig], recipe: &RecipeConfig, params: &dyn Tree) -> Result<Self> {
        let (plan, moment_axes) = UpdatePlan::new(groups, recipe, params)?;
        let floats = float_leaves(params)?;
        let moment = |index: usize| zero_state(params, moment_axes.iter().map(|axes| axes.get(index).cloned()));
        let moment_count = moment_axes.iter().map(Vec::len).max().unwrap_or(0);
        let moments: Vec<_> = (0..moment_count).map(moment).collect::<Result<_>>()?;
        let like_params = || zero_state(params, floats.iter().map(|(_, leaf)| Some(leaf.axes().to_vec())));
        let average = recipe.average.map(|_| like_params()).transpose()?;
        let sum = recipe.accumulation_count().map(|_| like_params()).transpose()?;

        let mut ages = BTreeMap::new();
        for &axis in [tree_leaves(&moments)?, tree_leaves(&average)?].concat().iter().flat_map(|leaf| leaf.axes()) {
            let age = ages.entry(axis.name()).or_insert(Age::Uniform(axis));
            if age.axis(axis.name()) != Some(axis) {
                *age = Age::Ambiguous(axis);
            }
        }
        let rate = |group: &GroupConfig| NamedArray::scalar(group.common.learning_rate as f32);
        Ok(Self {
            steps: NamedArray::scalar(0),
            learning_rate: rate(&groups[groups.len() - 1]),
            moments,
            group_rates: groups.iter().filter_map(|group| Some((group.name.clone()?, rate(group)))).collect(),
            ages,
            accumulated: sum.map(|sum| GradientAccumulator { count: NamedArray::scalar(0), sum }),
            average,
            guard: FiniteGuard::new(recipe),
            plan: SharedPlan(Arc::new(plan)),
        })
    }

    /// The number of steps taken so far, as an i32 scalar. A call of [`update`](Self::update) that only accumulates its
    /// gradient, or skips it, does not count.
    pub fn steps(&self) -> &NamedArray {
        &self.steps
    }

    /// The learning rate, as an f32 scalar, before it is multiplied by any schedule. In a [`Recipe`](super::Recipe),
    /// this is the rate of the main rule: see [`group_rate`](Self::group_rate) for the groups.
    pub fn learning_rate(&self) -> &NamedArray {
        &self.learning_rate
    }

    /// Sets the learning rate to a number or a float scalar. The rate is a leaf, so changing it causes no
    /// recompilation. A [`Schedule`](super::Schedule) still multiplies it. See the example of [`Optimizer`].
    ///
    /// # Errors
    ///
    /// Fails if `rate` is a negative or non-finite number, or an array that is not a float scalar.
    #[track_caller]
    pub fn set_learning_rate(&mut self, rate: impl Operand) -> Result<()> {
        let _origin = Origin::enter_caller();
        set_rate(&mut self.learning_rate, rate.resolve()?, "Optimizer::set_learning_rate")
    }

    /// Like [`learning_rate`](Self::learning_rate), for the group called `name`. See the example of
    /// [`Group`](super::Group).
    #[track_caller]
    pub fn group_rate(&self, name: &str) -> Result<&NamedArray> {
        let _origin = Origin::enter_caller();
        self.group_rates.get(name).ok_or_else(|| unknown_group(&self.plan, name))
    }

    /// Like [`set_learning_rate`](Self::set_learning_rate), for the group called `name`. See the example of
    /// [`Group`](super::Group).
    ///
    /// # Errors
    ///
    /// Fails if there is no such group, or for the same reasons as [`set_learning_rate`](Self::set_learning_rate).
    #[track_caller]
    pub fn set_group_rate(&mut self, name: &str, rate: impl Operand) -> Result<()> {
        let _origin = Origin::enter_caller();
        let current = self.group_rates.get_mut(name).ok_or_else(|| unknown_group(&self.plan, name))?;
        set_rate(current, rate.resolve()?, "Optimizer::set_group_rate")
    }

    /// The factor to multiply the loss by, as an f32 scalar. It is 1 unless
    /// [`Recipe::loss_scaling`](super::Recipe::loss_scaling) is used. See the example of [`Recipe`](super::Recipe).
    pub fn loss_scale(&self) -> NamedArray {
        let loss = self.guard.as_ref().and_then(|guard| guard.loss.as_ref());
        loss.map_or(NamedArray::scalar(1.0f32), |loss| loss.scale.clone())
    }

    /// The number of non-finite gradients that were [skipped](super::Recipe::skip_non_finite), as an i32 scalar.
    pub fn skipped(&self) -> NamedArray {
        self.guard.as_ref().map_or(NamedArray::scalar(0), |guard| guard.skipped.clone())
    }

    /// Returns a copy of `params` in which each float leaf is replaced by its [moving average](super::Recipe::average),
    /// in the leaf's dtype. The average is bias-corrected, and an entry that has had no step yet keeps its value from
    /// `params`. See the example of [`Recipe`](super::Recipe).
    ///
    /// # Errors
    ///
    /// Fails if the optimizer keeps no average, or if `params` do not have the paths and sizes of the optimizer state.
    #[track_caller]
    pub fn averaged<T: Tree>(&self, params: &T) -> Result<T> {
        let _origin = Origin::enter_caller();
        let averaged = || {
            let Some((state_tree, decay)) = self.average.as_ref().zip(self.plan.recipe.average) else {
                bail!(
                    InvalidArgument,
                    "this optimizer keeps no moving average of the weights; create it with `Recipe::average`"
                );
            };
            let (floats, counts) = (float_leaves(params)?, self.counts());
            self.check_fits(&floats)?;
            let mean = |((_, param), average): (&FloatLeaf, NamedArray)| {
                let average = average.cast(average.dtype().accumulator())?;
                let count = steps_per_entry(&counts, &average, average.dtype())?;
                let mean = bias_corrected(&average, decay, &count.maximum(1)?)?.cast(param.dtype())?;
                count.gt(0)?.where_(mean, *param)?.expanded(param.axes())
            };
            fused_tree(|| floats.iter().zip(cloned_leaves(state_tree)?).map(mean).collect::<Result<Vec<_>>>())
        };
        let mut copy = copy_of(params)?;
        replace_float_leaves(&mut copy, averaged().map_err(|error| error.context("Optimizer::averaged"))?)?;
        Ok(copy)
    }

    /// Updates `params` with one optimizer step for the gradients `grads`. With a [`Recipe`](super::Recipe), the call
    /// may instead only accumulate the gradients, or skip them. Leaves that are not floats are left unchanged, and
    /// every leaf keeps its dtype. See the example of [`Optimizer`].
    ///
    /// Inside [`jit`](crate::jit), pass the parameters and the optimizer as `&mut` arguments. Their buffers are then
    /// donated, and the update happens in place.
    ///
    /// # Errors
    ///
    /// If the call fails, neither `params` nor the optimizer has changed. It fails if:
    ///
    /// - `grads` do not have the structure and axes of `params`, or the gradient of a float leaf is not a float;
    /// - `params` do not have the paths and axes of the optimizer state, as when only the model was resized;
    /// - a custom [`Rule`](super::Rule) fails, or computes an array with the wrong axes or dtype;
    /// - it is called inside a traced function on state that was captured from outside that function.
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

    /// Computes the next optimizer state and the next parameters, without changing the current ones.
    fn updated(&self, params: &dyn Tree, grads: &dyn Tree) -> Result<(Self, Box<dyn Tree>)> {
        let (floats, mut grads) = (float_leaves(params)?, float_grads(params, grads)?);
        self.check_fits(&floats)?;
        let mut next = self.clone();
        let mut should_step = next.guard.as_mut().map(|guard| guard.unscale_and_check(&mut grads)).transpose()?;
        if let (Some(accumulated), Some(required)) = (&mut next.accumulated, self.plan.recipe.accumulation_count()) {
            accumulated.add(&grads, should_step.as_ref())?;
            should_step = Some(accumulated.count.ge(required)?);
        }
        let (next, values) = match should_step {
            Some(should_step) => next.step_if(should_step, &floats, &grads)?,
            None => next.step(&floats, grads).map(|values| (next, values))?,
        };
        let mut updated = dyn_clone::clone_box(params);
        replace_float_leaves(&mut *updated, values)?;
        Ok((next, updated))
    }

    /// Takes a step if the traced boolean `should_step` is true. Returns the optimizer state and the values of
    /// `params`, which are unchanged otherwise.
    ///
    /// This is a `while_loop` that runs once or not at all, because XLA updates the state of a loop in place. With
    /// `cond`, it would copy the whole state.
    fn step_if(
        self,
        should_step: NamedArray,
        params: &[FloatLeaf],
        grads: &[NamedArray],
    ) -> Result<(Self, Vec<NamedArray>)> {
        let values: Vec<NamedArray> = params.iter().map(|(_, leaf)| (*leaf).clone()).collect();
        let loop_body = |(state, values, should_step): &(Self, Vec<NamedArray>, NamedArray)| {
            let mut state = state.clone();
            let grads = match &mut state.accumulated {
                Some(accumulated) => accumulated.take_mean()?,
                // Inside the loop this factor is always 1. It stops XLA from hoisting work on the gradients out of the
                // loop, which would materialize the results in memory.
                None => grads.iter().map(|grad| grad * should_step.cast(grad.dtype())).collect::<Result<_>>()?,
            };
            let params: Vec<FloatLeaf> = params.iter().map(|(path, _)| path.clone()).zip(values).collect();
            state.step(&params, grads).map(|values| (state, values, NamedArray::scalar(false)))
        };
        let (state, values, _) =
            while_loop(&(self, values, should_step), |(_, _, should_step)| Ok(should_step.clone()), loop_body)?;
        Ok((state, values))
    }

    /// Takes one step: updates the optimizer state, and returns the new values of `params`.
    fn step(&mut self, params: &[FloatLeaf], grads: Vec<NamedArray>) -> Result<Vec<NamedArray>> {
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

        let mut moments = self.moments_by_leaf()?;
        let values = Descent { plan: &self.plan, rates, counts: self.counts() }.run(params, grads, &mut moments)?;
        for (index, state_tree) in self.moments.iter_mut().enumerate() {
            fill(state_tree, &mut moments.iter().filter_map(|leaf_moments| leaf_moments.get(index).cloned()))?;
        }

        if let (Some(state_tree), Some(decay)) = (&mut self.average, self.plan.recipe.average) {
            let blend = |(average, value): (&NamedArray, &NamedArray)| {
                moving_average(average, &value.cast(average.dtype())?, decay)?.expanded(average.axes())
            };
            let averages = cloned_leaves(state_tree)?.iter().zip(&values).map(blend).collect::<Result<Vec<_>>>()?;
            fill(state_tree, &mut averages.into_iter())?;
        }
        Ok(values)
    }

    /// Regroups the moments, which are stored as one tree for each moment, into one list for each float leaf.
    fn moments_by_leaf(&self) -> Result<Vec<Vec<NamedArray>>> {
        let mut by_moment = Vec::with_capacity(self.moments.len());
        for state_tree in &self.moments {
            by_moment.push(cloned_leaves(state_tree)?.into_iter());
        }
        let mut next_moments = |count: usize| by_moment[..count].iter_mut().filter_map(Iterator::next).collect();
        Ok(self.plan.leaves.iter().map(|leaf| next_moments(leaf.moment_count())).collect())
    }

    /// The step count, followed by the per-entry step counts of each axis that has grown.
    fn counts(&self) -> Vec<NamedArray> {
        [&self.steps].into_iter().chain(self.ages.values().filter_map(Age::counts)).cloned().collect()
    }

    /// Checks that `params` have the paths, sizes and axis names that the optimizer state was created for.
    fn check_fits(&self, params: &[FloatLeaf]) -> Result<()> {
        for (index, state_tree) in self.moments.iter().enumerate() {
            check_state_fits(state_tree, self.plan.with_moment(index, params))?;
        }
        let other_state = [self.average.as_ref(), self.accumulated.as_ref().map(|accumulated| &accumulated.sum)];
        other_state.iter().flatten().try_for_each(|state_tree| check_state_fits(state_tree, params.iter()))?;
        let (expected, actual) = (self.plan.leaves.len(), params.len());
        ensure!(
            expected == actual,
            Structure,
            "the optimizer was initialized for {expected} float leaves, but the parameters have {actual}; \
             initialize it with the parameters that it updates"
        );
        let mut first_moments = self.moments.first().map(cloned_leaves).transpose()?.unwrap_or_default().into_iter();
        for (leaf, (path, param)) in self.plan.leaves.iter().zip(params) {
            let has_state = leaf.moment_count() > 0 || other_state.iter().any(Option::is_some);
            // An elementwise rule ignores axis names, so `vmap` may add or remove an axis, provided that it does so for
            // both the parameter and its moments.
            let moment = if leaf.moment_count() > 0 { first_moments.next() } else { None };
            let moments_follow_param = leaf.rules.iter().all(|leaf_rule| leaf_rule.rule.is_elementwise())
                && moment.is_some_and(|moment| moment.ty().same_axes(param.ty()));
            if has_state && !moments_follow_param && leaf.axis_names != sorted_axis_names(param) {
                let names = list(&leaf.axis_names);
                let error = err!(
                    Axis,
                    "the parameter is {param:?}, but the optimizer was initialized for the axes [{names}]; keep the \
                     axis names, or initialize a new optimizer"
                );
                return Err(error.at(path));
            }
        }
        Ok(())
    }

    /// The static settings as text, each named after the method that sets it. Checkpoints record them.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        self.plan.describe()
    }

    /// The per-entry step counts of each axis, with the name of the axis.
    pub(crate) fn ages_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut Age)> {
        self.ages.iter_mut().map(|(name, age)| (*name, age))
    }

    /// The placement that replicates an array on the devices of the optimizer state, or `None` if the state is on the
    /// default device.
    pub(crate) fn replicated_placement(&self) -> Result<Option<Placement>> {
        Ok(tree_leaves(self)?
            .iter()
            .find_map(|leaf| leaf.placement())
            .map(|placement| Placement::replicated(placement.grid)))
    }
}

/// Checks that `grads` match `params`, and returns the gradient of each float leaf, cast to at least f32.
fn float_grads(params: &dyn Tree, grads: &dyn Tree) -> Result<Vec<NamedArray>> {
    let mut all_grads = matching_leaves(&[params, grads], LeafMatch::Axes)?.swap_remove(1).into_iter();
    let mut floats = Vec::new();
    leaves(params, |_, param| {
        let Some(grad) = all_grads.next().filter(|_| param.dtype().is_float()) else { return Ok(()) };
        ensure!(
            grad.dtype().is_float(),
            DType,
            "the gradient of the float parameter {param:?} must be floats too, but it is {grad:?}"
        );
        grad.cast(grad.dtype().accumulator()).map(|grad| floats.push(grad))
    })?;
    Ok(floats)
}

/// Checks a new learning rate, and stores it in `current`. `operation` is the public method, for error messages.
fn set_rate(current: &mut NamedArray, rate: Resolved, operation: &str) -> Result<()> {
    let rate = match rate {
        Resolved::Number(rate, _) => NamedArray::scalar(check_rate("the learning rate", rate.to_f64())? as f32),
        Resolved::Array(rate) => {
            ensure!(rate.axes().is_empty(), Axis, "the learning rate must be a scalar, not {rate:?}");
            ensure!(rate.dtype().is_float(), DType, "the learning rate must be a float, not {rate:?}");
            rate.cast(DType::F32)?
        }
    };
    if may_replace(current, &rate).map_err(|error| error.context(operation))? {
        *current = rate;
    }
    Ok(())
}

fn unknown_group(plan: &UpdatePlan, name: &str) -> Error {
    let names = list(plan.groups.iter().filter_map(|group| group.name.as_ref()).map(|name| format!("`{name}`")));
    err!(
        InvalidArgument,
        "there is no parameter group called `{name}`; the optimizer has {}",
        if names.is_empty() { "none" } else { &names }
    )
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Optimizer {:?}", self.plan)
    }
}
