//! Which group takes each leaf and each layer, and which moments that needs. It holds no size, so it outlives a resize.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::choices::{GroupChoices, LayerRange, Overall, Tuning, or_none};
use super::rule::AnyRule;
use super::tables::{Float, floats};
use crate::axis::{Axis, Name};
use crate::error::{Error, Result, ensure, err};
use crate::nn::Linear;
use crate::trace::NamedArray;
use crate::tree::{Path, Tree, find_nodes};

#[derive(PartialEq)]
pub(super) struct UpdatePlan {
    /// The main group is the last.
    pub groups: Vec<GroupPlan>,
    /// One for each float leaf.
    pub leaves: Vec<LeafPlan>,
    pub overall: Overall,
}

#[derive(PartialEq)]
pub(super) struct GroupPlan {
    pub name: Option<String>,
    pub rule: AnyRule,
    pub tuning: Tuning,
    pub layers: Option<LayerRange>,
}

#[derive(PartialEq)]
pub(super) struct LeafPlan {
    /// The names of its axes, sorted.
    pub names: Vec<&'static str>,
    /// The groups that share its layers, in their order. The last takes all that the others leave.
    pub takers: Vec<Taker>,
    /// Their distinct rules, each with the numbers of its moments. Groups with equal rules share both.
    pub rules: Vec<(AnyRule, Range<usize>)>,
}

#[derive(PartialEq)]
pub(super) struct Taker {
    pub group: usize,
    /// Its place among the leaf's rules.
    pub rule: usize,
    pub decays: bool,
}

/// The axes of each moment of one leaf.
pub(super) type MomentAxes = Vec<Vec<Axis>>;

/// The axes of the stacks that a leaf lies in, if it has them.
pub(super) fn stacks_of(path: &Path, leaf: &NamedArray) -> Vec<Axis> {
    path.stack_axes().filter_map(|stack| leaf.ty().find(stack.name())).collect()
}

pub(super) fn sorted_names(leaf: &NamedArray) -> Vec<&'static str> {
    let mut names: Vec<_> = leaf.axes().iter().map(Axis::name).collect();
    names.sort_unstable();
    names
}

fn in_group(error: Error, group: &GroupChoices) -> Error {
    match &group.name {
        Some(name) => error.context(format_args!("the group `{name}`")),
        None => error,
    }
}

impl UpdatePlan {
    pub fn new(groups: &[GroupChoices], overall: &Overall, params: &dyn Tree) -> Result<(Self, Vec<MomentAxes>)> {
        overall.check()?;
        for (index, group) in groups.iter().enumerate() {
            group.check().map_err(|error| in_group(error, group))?;
            let Some(name) = &group.name else { continue };
            ensure!(!name.is_empty(), InvalidArgument, "a group's name cannot be empty");
            let is_new = groups[..index].iter().all(|earlier| earlier.name != group.name);
            ensure!(is_new, InvalidArgument, "two groups are called `{name}`");
        }
        let (floats, linears) = (floats(params)?, find_nodes::<Linear>(params)?);
        ensure!(!floats.is_empty(), Structure, "the parameters have no float leaf, so there is nothing to train");
        let plan_leaf = |float: &Float| {
            let linear = linears.iter().find(|(_, linear)| std::ptr::eq(&linear.weight, float.1));
            let inputs: Option<Vec<Name>> =
                linear.map(|(_, linear)| linear.inputs().iter().map(|axis| axis.name).collect());
            LeafPlan::new(groups, float, inputs.as_deref()).map_err(|error| error.at(&float.0))
        };
        let (leaves, moments): (Vec<_>, Vec<_>) = floats.iter().map(plan_leaf).collect::<Result<_>>()?;
        let kept =
            |GroupChoices { name, rule, common, layers, .. }| GroupPlan { name, rule, tuning: common.tuning, layers };
        let plan = Self { groups: groups.iter().cloned().map(kept).collect(), leaves, overall: overall.clone() };
        for (index, group) in groups.iter().enumerate().filter(|(_, group)| group.name.is_some()) {
            if plan.takers_of(index).next().is_none() {
                let which = group.layers.as_ref().map(|layers| format!(" in a `Stacked` along `{}`", layers.axis));
                let which = which.unwrap_or_default();
                let error =
                    err!(Structure, "it takes nothing: no float leaf{which} fits it, or earlier groups take all");
                return Err(in_group(error, group));
            }
        }
        Ok((plan, moments))
    }

    fn takers_of(&self, group: usize) -> impl Iterator<Item = &Taker> {
        self.leaves.iter().flat_map(|leaf| &leaf.takers).filter(move |taker| taker.group == group)
    }

    /// Those of `params` that have a moment of this number. Any that the plan does not know are among them.
    pub fn with_moment<'a, T>(&'a self, number: usize, params: &'a [T]) -> impl Iterator<Item = &'a T> {
        let has_it = move |index: usize| self.leaves.get(index).is_none_or(|leaf| number < leaf.moment_count());
        params.iter().enumerate().filter(move |(index, _)| has_it(*index)).map(|(_, param)| param)
    }

    /// The settings that no leaf holds, by the names of the methods that set them.
    pub fn describe(&self) -> Vec<(String, String)> {
        let mut all = Vec::new();
        for (index, GroupPlan { name, rule, tuning, layers }) in self.groups.iter().enumerate() {
            let (taken, decayed) =
                (self.takers_of(index).count(), self.takers_of(index).filter(|own| own.decays).count());
            let mut settings = rule.describe();
            settings.push(("weight_decay", (if decayed > 0 { tuning.weight_decay } else { 0.0 }).to_string()));
            settings.extend((decayed > 0).then(|| ("decay_only", format!("{decayed} of {taken} leaves"))));
            settings.push(("clip_norm", or_none(tuning.clip_norm)));
            settings.push(("schedule", or_none(tuning.schedule.as_ref().map(|schedule| format!("{schedule:?}")))));
            if name.is_some() {
                let shown = |LayerRange { axis, range }: &LayerRange| match range.end {
                    usize::MAX => format!("{axis} {}..", range.start),
                    _ => format!("{axis} {range:?}"),
                };
                settings.push(("only", format!("{taken} of {} leaves", self.leaves.len())));
                settings.push(("layers", layers.as_ref().map_or("all".into(), shown)));
            }
            let prefix = name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
            all.extend(settings.into_iter().map(|(setting, value)| (format!("{prefix}{setting}"), value)));
        }
        all.extend(self.overall.describe().into_iter().map(|(setting, value)| (setting.into(), value)));
        all
    }
}

impl LeafPlan {
    fn new(groups: &[GroupChoices], (path, leaf): &Float, inputs: Option<&[Name]>) -> Result<(Self, MomentAxes)> {
        let stacks = stacks_of(path, leaf);
        let layer: Vec<Axis> = leaf.axes().iter().copied().filter(|axis| !stacks.contains(axis)).collect();
        let mut plan = Self { names: sorted_names(leaf), takers: Vec::new(), rules: Vec::new() };
        let (mut moments, mut taken) = (Vec::new(), Vec::new());
        for (index, group) in groups.iter().enumerate() {
            let has_layers = |layers: &LayerRange| {
                stacks.iter().any(|stack| stack.name == layers.axis) && !is_covered(layers.axis, &layers.range, &taken)
            };
            if !group.layers.as_ref().is_none_or(has_layers) || !group.takes.accepts(path, leaf) {
                continue;
            }
            let rule = group.rule.for_leaf(&layer, inputs).map_err(|error| in_group(error, group))?;
            let rule = rule.unwrap_or_else(|| group.rule.clone());
            let place = plan.rules.iter().position(|(known, _)| *known == rule).unwrap_or(plan.rules.len());
            if place == plan.rules.len() {
                let whole =
                    |own: Vec<Axis>| if own == layer { leaf.axes().to_vec() } else { [&stacks[..], &own].concat() };
                let first = moments.len();
                moments.extend(rule.moments(&layer).into_iter().map(whole));
                plan.rules.push((rule, first..moments.len()));
            }
            let decays = group.common.tuning.weight_decay > 0.0 && group.common.decays.accepts(path, leaf);
            plan.takers.push(Taker { group: index, rule: place, decays });
            taken.extend(&group.layers);
            if group.layers.as_ref().is_none_or(|layers| is_covered(layers.axis, &(0..usize::MAX), &taken)) {
                break;
            }
        }
        Ok((plan, moments))
    }

    pub fn moment_count(&self) -> usize {
        self.rules.last().map_or(0, |(_, moments)| moments.end)
    }
}

/// Whether each of the layers in `range` along `axis` is in one of the `taken` ranges.
fn is_covered(axis: Name, range: &Range<usize>, taken: &[&LayerRange]) -> bool {
    let mut next = range.start;
    while let Some(holder) = taken.iter().find(|layers| layers.axis == axis && layers.range.contains(&next)) {
        next = holder.range.end;
    }
    next >= range.end
}

/// A plan as a static field. `jit` compares it on every call, and mostly with itself.
#[derive(Clone)]
pub(super) struct SharedPlan(pub Arc<UpdatePlan>);

impl Deref for SharedPlan {
    type Target = UpdatePlan;

    fn deref(&self) -> &UpdatePlan {
        &self.0
    }
}

impl PartialEq for SharedPlan {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl fmt::Debug for SharedPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = self.describe().into_iter().filter(|(_, value)| value != "none");
        f.debug_set()
            .entries(settings.map(|(name, value)| fmt::from_fn(move |f| write!(f, "{name} = {value}"))))
            .finish()
    }
}
