//! The static part of an optimizer: the group of each leaf and layer, and the moments that each leaf needs.
//!
//! A plan holds axis names but no sizes, so it stays valid after a resize.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::config::{GroupConfig, LayerRange, RecipeConfig, StepTuning, or_none};
use super::rule::AnyRule;
use super::state_trees::{FloatLeaf, float_leaves};
use crate::axis::{Axis, Name};
use crate::error::{Error, Result, ensure, err, list, warn};
use crate::nn::Linear;
use crate::trace::NamedArray;
use crate::tree::{Path, Tree, find_nodes};

/// An optimizer's configuration, resolved against the parameters that it was initialized with.
#[derive(PartialEq)]
pub(super) struct UpdatePlan {
    /// The main group comes last.
    pub groups: Vec<GroupPlan>,
    /// One for each float leaf of the parameters, in tree order.
    pub leaves: Vec<LeafPlan>,
    pub recipe: RecipeConfig,
}

/// The part of a [`GroupConfig`] that is still needed after its filters have been evaluated.
#[derive(PartialEq)]
pub(super) struct GroupPlan {
    pub name: Option<String>,
    pub rule: AnyRule,
    pub tuning: StepTuning,
    pub layers: Option<LayerRange>,
}

/// How one float leaf is updated.
#[derive(PartialEq)]
pub(super) struct LeafPlan {
    /// The names of the leaf's axes, sorted.
    pub axis_names: Vec<&'static str>,
    /// The groups that the leaf's layers belong to, in order of priority. The last gets all remaining layers.
    pub memberships: Vec<Membership>,
    /// The distinct rules of those groups. Groups with equal rules share one entry, and so share their moments.
    pub rules: Vec<LeafRule>,
}

/// Says that a leaf, or some of its layers, belongs to a group.
#[derive(PartialEq)]
pub(super) struct Membership {
    /// An index into [`UpdatePlan::groups`].
    pub group: usize,
    /// An index into [`LeafPlan::rules`].
    pub rule: usize,
    /// Whether the group applies weight decay to this leaf.
    pub decays: bool,
}

/// A rule that updates a leaf.
#[derive(PartialEq)]
pub(super) struct LeafRule {
    pub rule: AnyRule,
    /// Which of the leaf's moments belong to this rule.
    pub moments: Range<usize>,
}

/// The axes of each moment of one leaf.
pub(super) type MomentAxes = Vec<Vec<Axis>>;

/// The layer axes of the stacks around the leaf at `path`. An axis that the leaf lacks is left out.
pub(super) fn stack_axes_of(path: &Path, leaf: &NamedArray) -> Vec<Axis> {
    path.stack_axes().filter_map(|stack| leaf.ty().find(stack.name())).collect()
}

pub(super) fn sorted_axis_names(leaf: &NamedArray) -> Vec<&'static str> {
    let mut names: Vec<_> = leaf.axes().iter().map(Axis::name).collect();
    names.sort_unstable();
    names
}

/// Adds the name of `group` to an error, unless it is the main group.
fn in_group(error: Error, group: &GroupConfig) -> Error {
    match &group.name {
        Some(name) => error.context(format_args!("the group `{name}`")),
        None => error,
    }
}

/// Checks the settings of each group, and that the groups have distinct names.
fn check_groups(groups: &[GroupConfig]) -> Result<()> {
    for (index, group) in groups.iter().enumerate() {
        group.check().map_err(|error| in_group(error, group))?;
        let Some(name) = &group.name else { continue };
        ensure!(
            !name.is_empty(),
            InvalidArgument,
            "a group's name cannot be empty, because checkpoints store its learning rate under that name"
        );
        let is_new = groups[..index].iter().all(|earlier| earlier.name != group.name);
        ensure!(is_new, InvalidArgument, "two groups are called `{name}`; give each group a different name");
    }
    Ok(())
}

impl UpdatePlan {
    /// Assigns the float leaves of `params` to `groups`. Returns the plan, and the axes of each leaf's moments.
    pub fn new(groups: &[GroupConfig], recipe: &RecipeConfig, params: &dyn Tree) -> Result<(Self, Vec<MomentAxes>)> {
        recipe.check()?;
        check_groups(groups)?;
        let (floats, linears) = (float_leaves(params)?, find_nodes::<Linear>(params)?);
        ensure!(!floats.is_empty(), Structure, "the parameters have no float leaf, so there is nothing to train");
        let plan_leaf = |(path, leaf): &FloatLeaf| {
            let linear = linears.iter().find(|(_, linear)| std::ptr::eq(&linear.weight, *leaf));
            let linear_inputs: Option<Vec<Name>> =
                linear.map(|(_, linear)| linear.inputs().iter().map(|axis| axis.name).collect());
            LeafPlan::new(groups, path, leaf, linear_inputs.as_deref()).map_err(|error| error.at(path))
        };
        let (leaves, moments): (Vec<_>, Vec<_>) = floats.iter().map(plan_leaf).collect::<Result<_>>()?;
        let plan_group =
            |GroupConfig { name, rule, common, layers, .. }| GroupPlan { name, rule, tuning: common.tuning, layers };
        let plan = Self { groups: groups.iter().cloned().map(plan_group).collect(), leaves, recipe: recipe.clone() };
        let some_paths = || {
            let paths = list(floats.iter().take(8).map(|(path, _)| format!("`{path}`")));
            if floats.len() > 8 { paths + " and more" } else { paths }
        };
        for (index, group) in groups.iter().enumerate() {
            if group.name.is_some() && plan.members_of(index).next().is_none() {
                let in_stack = group.layers.as_ref().map(|layers| format!(" in a `Stacked` along `{}`", layers.axis));
                let in_stack = in_stack.unwrap_or_default();
                let error = err!(
                    Structure,
                    "it selects no parameters: either no float leaf{in_stack} matches it, or earlier groups have taken \
                     all that do; check its `only` and `layers`, and the order of the groups. The paths are {}",
                    some_paths()
                );
                return Err(in_group(error, group));
            }
            let has_members = plan.members_of(index).next().is_some();
            if has_members && group.common.tuning.weight_decay != 0.0 && !plan.members_of(index).any(|leaf| leaf.decays)
            {
                warn(format_args!(
                    "`decay_only` selects no leaf, so `weight_decay` has no effect; the paths are {}",
                    some_paths()
                ));
            }
        }
        Ok((plan, moments))
    }

    /// One item for each leaf that belongs, at least in part, to the group with this index.
    fn members_of(&self, group: usize) -> impl Iterator<Item = &Membership> {
        self.leaves.iter().flat_map(|leaf| &leaf.memberships).filter(move |membership| membership.group == group)
    }

    /// The items of `params` that have a moment with this index. Items beyond the planned leaves are included, so that
    /// the caller reports them as a mismatch.
    pub fn with_moment<'a, T>(&'a self, moment: usize, params: &'a [T]) -> impl Iterator<Item = &'a T> {
        let has_moment = move |index: usize| self.leaves.get(index).is_none_or(|leaf| moment < leaf.moment_count());
        params.iter().enumerate().filter(move |(index, _)| has_moment(*index)).map(|(_, param)| param)
    }

    /// The static settings as text, each named after the method that sets it. A group's settings have its name as a
    /// prefix. Checkpoints store these names and values, so they must not change.
    pub fn describe(&self) -> Vec<(String, String)> {
        let mut described = Vec::new();
        for (index, GroupPlan { name, rule, tuning, layers }) in self.groups.iter().enumerate() {
            let members = self.members_of(index).count();
            let decayed = self.members_of(index).filter(|membership| membership.decays).count();
            let mut settings = rule.describe();
            settings.push(("weight_decay", (if decayed > 0 { tuning.weight_decay } else { 0.0 }).to_string()));
            if decayed > 0 {
                settings.push(("decay_only", format!("{decayed} of {members} leaves")));
            }
            settings.push(("clip_norm", or_none(tuning.clip_norm)));
            settings.push(("schedule", or_none(tuning.schedule.as_ref().map(|schedule| format!("{schedule:?}")))));
            if name.is_some() {
                let describe_range = |LayerRange { axis, range }: &LayerRange| match range.end {
                    usize::MAX => format!("{axis} {}..", range.start),
                    _ => format!("{axis} {range:?}"),
                };
                settings.push(("only", format!("{members} of {} leaves", self.leaves.len())));
                settings.push(("layers", layers.as_ref().map_or("all".into(), describe_range)));
            }
            let prefix = name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
            described.extend(settings.into_iter().map(|(setting, value)| (format!("{prefix}{setting}"), value)));
        }
        described.extend(self.recipe.describe().into_iter().map(|(setting, value)| (setting.into(), value)));
        described
    }
}

impl LeafPlan {
    /// Offers the leaf to each group in turn, until all its layers have a group. If the leaf is the weight of a
    /// `Linear`, `linear_inputs` are that layer's input axes.
    fn new(
        groups: &[GroupConfig],
        path: &Path,
        leaf: &NamedArray,
        linear_inputs: Option<&[Name]>,
    ) -> Result<(Self, MomentAxes)> {
        let stack_axes = stack_axes_of(path, leaf);
        let layer_axes: Vec<Axis> = leaf.axes().iter().copied().filter(|axis| !stack_axes.contains(axis)).collect();
        // A rule declares the moments of one layer. One that is shaped like the layer keeps the leaf's axis order.
        let for_all_layers = |moment: Vec<Axis>| {
            if moment == layer_axes { leaf.axes().to_vec() } else { [&stack_axes[..], &moment].concat() }
        };
        let mut plan = Self { axis_names: sorted_axis_names(leaf), memberships: Vec::new(), rules: Vec::new() };
        let (mut moments, mut assigned) = (Vec::new(), Vec::new());
        for (group_index, group) in groups.iter().enumerate() {
            let has_unassigned_layers = |layers: &LayerRange| {
                stack_axes.iter().any(|stack| stack.name == layers.axis)
                    && !is_covered(layers.axis, &layers.range, &assigned)
            };
            if !group.layers.as_ref().is_none_or(has_unassigned_layers) || !group.filter.accepts(path, leaf) {
                continue;
            }
            let specialized =
                group.rule.for_leaf(&layer_axes, linear_inputs).map_err(|error| in_group(error, group))?;
            let rule = specialized.unwrap_or_else(|| group.rule.clone());
            let rule_index = plan.rules.iter().position(|earlier| earlier.rule == rule).unwrap_or(plan.rules.len());
            if rule_index == plan.rules.len() {
                let first_moment = moments.len();
                moments.extend(rule.moments(&layer_axes).into_iter().map(for_all_layers));
                plan.rules.push(LeafRule { rule, moments: first_moment..moments.len() });
            }
            let decays = group.common.tuning.weight_decay > 0.0 && group.common.decay_filter.accepts(path, leaf);
            plan.memberships.push(Membership { group: group_index, rule: rule_index, decays });
            assigned.extend(&group.layers);
            if group.layers.as_ref().is_none_or(|layers| is_covered(layers.axis, &(0..usize::MAX), &assigned)) {
                break;
            }
        }
        Ok((plan, moments))
    }

    /// The number of moments of all the leaf's rules together.
    pub fn moment_count(&self) -> usize {
        self.rules.last().map_or(0, |rule| rule.moments.end)
    }
}

/// Whether every layer in `range` along `axis` is in one of the `assigned` ranges.
fn is_covered(axis: Name, range: &Range<usize>, assigned: &[&LayerRange]) -> bool {
    let mut next = range.start;
    while let Some(covering) = assigned.iter().find(|layers| layers.axis == axis && layers.range.contains(&next)) {
        next = covering.range.end;
    }
    next >= range.end
}

/// A plan as a static field of a tree. `jit` compares static fields on every call, and a plan is nearly always compared
/// with itself, so equality checks the pointer first.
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
