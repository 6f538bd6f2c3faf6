//! An optimizer's state, and its step through a tree.

use std::fmt;

use super::clip::{check_max_norm, clip_factor};
use super::common::Common;
use super::rule::Rule;
use crate::Tree;
use crate::array::{Operand, Resolved};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err};
use crate::origin::Origin;
use crate::resize::GrowsWithZeros;
use crate::trace::{NamedArray, fused};
use crate::transform::fused_tree;
use crate::tree::{
    Likeness, Path, check_alike, check_depth, leaves, leaves_mut, may_replace, tree_leaves, tree_leaves_with_paths,
};

/// An optimizer at work: its settings, its step count, its learning rate and its moments.
///
/// It is a tree, so it goes through [`jit`](crate::jit), and is saved and loaded, like the model.
/// The moments have the parameters' paths and axes, under `moments.0` and `moments.1`, in at least
/// f32. [`resize_axis`](crate::resize_axis) grows them with zeros whatever its fill, so resize the
/// model and the optimizer in one call:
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
    learning_rate: NamedArray,
    moments: Vec<GrowsWithZeros>,
    #[tree(static)]
    rule: Rule,
    /// The rate for each float leaf.
    #[tree(static)]
    weight_decay: Vec<f64>,
    #[tree(static)]
    clip_norm: Option<f64>,
}

fn check_rate(name: &str, rate: f64) -> Result<f64> {
    ensure!(
        (rate as f32).is_finite() && rate >= 0.0,
        InvalidArgument,
        "{name} must be finite and at least 0, not {rate}"
    );
    Ok(rate)
}

impl Optimizer {
    pub(super) fn new(rule: Rule, settings: &Common, params: &dyn Tree) -> Result<Self> {
        rule.check()?;
        settings.clip_norm.map(check_max_norm).transpose()?;
        let learning_rate = NamedArray::scalar(check_rate("the learning rate", settings.learning_rate)? as f32);
        let decay = check_rate("the weight decay", settings.weight_decay)?;
        let floats = floats(params)?;
        ensure!(!floats.is_empty(), Structure, "the parameters have no float leaf, so there is nothing to train");
        let weight_decay = floats.iter().map(|(path, leaf)| if (settings.decays)(path, leaf) { decay } else { 0.0 });
        let zeros = |_| {
            let mut moment = dyn_clone::clone_box(params);
            leaves_mut(&mut *moment, |_, leaf| {
                *leaf = match leaf.dtype() {
                    dtype if !dtype.is_float() => NamedArray::hole(leaf.ty().clone()),
                    dtype if leaf.is_placeholder() => leaf.cast(dtype.accumulator())?,
                    dtype => fused(|| NamedArray::zeros(leaf.axes(), dtype.accumulator())?.spread_like(leaf))?,
                };
                Ok(())
            })?;
            Ok(GrowsWithZeros(moment))
        };
        Ok(Self {
            steps: NamedArray::scalar(0),
            learning_rate,
            moments: (0..rule.moments()).map(zeros).collect::<Result<_>>()?,
            rule,
            weight_decay: weight_decay.collect(),
            clip_norm: settings.clip_norm,
        })
    }

    /// The number of updates so far, as an i32 scalar.
    pub fn steps(&self) -> &NamedArray {
        &self.steps
    }

    /// The learning rate, as an f32 scalar.
    pub fn learning_rate(&self) -> &NamedArray {
        &self.learning_rate
    }

    /// Sets the learning rate to a number or a float scalar. It is a leaf, so nothing compiles again.
    /// A schedule can be computed on the host, or inside [`jit`](crate::jit) from [`steps`](Self::steps).
    #[track_caller]
    pub fn set_learning_rate(&mut self, rate: impl Operand) -> Result<()> {
        let _origin = Origin::enter_caller();
        let rate = match rate.resolve()? {
            Resolved::Number(rate, _) => NamedArray::scalar(check_rate("the learning rate", rate.to_f64())? as f32),
            Resolved::Array(rate) => {
                ensure!(rate.axes().is_empty(), Axis, "the learning rate must be a scalar, not {rate:?}");
                ensure!(rate.dtype().is_float(), DType, "the learning rate must be a float, not {rate:?}");
                rate.cast(DType::F32)?
            }
        };
        if may_replace(&self.learning_rate, &rate).map_err(|error| error.context("Optimizer::set_learning_rate"))? {
            self.learning_rate = rate;
        }
        Ok(())
    }

    /// Takes one step against `grads`. Leaves that are not floats stay as they are, and all keep
    /// their dtypes. If it fails, nothing has changed.
    ///
    /// Inside [`jit`](crate::jit), with both as `&mut` arguments, the memory of the parameters and
    /// moments is reused.
    #[track_caller]
    pub fn update<T: Tree>(&mut self, params: &mut T, grads: &T) -> Result<()> {
        let _origin = Origin::enter_caller();
        check_depth(params)?;
        let stepped = fused_tree(|| {
            let (mut next, mut params) = (self.clone(), dyn_clone::clone_box(params as &dyn Tree));
            next.step(&mut *params, grads)?;
            Ok((next, params))
        });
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

    /// The settings that the leaves do not hold, by the names of the methods that set them.
    pub(crate) fn settings(&self) -> Vec<(&'static str, String)> {
        let rate = self.weight_decay.iter().copied().fold(0.0, f64::max);
        let decayed = self.weight_decay.iter().filter(|&&rate| rate > 0.0).count();
        let mut settings = self.rule.settings();
        settings.push(("weight_decay", rate.to_string()));
        settings
            .extend((decayed > 0).then(|| ("decay_only", format!("{decayed} of {} leaves", self.weight_decay.len()))));
        settings.push(("clip_norm", self.clip_norm.map_or("none".into(), |norm| norm.to_string())));
        settings
    }

    fn step(&mut self, params: &mut dyn Tree, all_grads: &dyn Tree) -> Result<()> {
        check_alike(&[params, all_grads], Likeness::Axes)?;
        let grads = tree_leaves(all_grads)?;
        self.check_fits(&floats(params)?)?;
        let factor = self.clip_norm.map(|max_norm| clip_factor(all_grads, max_norm)).transpose()?;
        self.steps = (&self.steps + 1)?;
        let widest = if grads.iter().any(|grad| grad.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
        let corrections = self.rule.corrections(&self.steps.cast(widest)?)?;

        let mut columns = Vec::new();
        for moment in &mut self.moments {
            let mut column = Vec::new();
            leaves_mut(moment, |_, leaf| {
                column.push(leaf);
                Ok(())
            })?;
            columns.push(column.into_iter());
        }
        let (mut grads, mut decays) = (grads.into_iter(), self.weight_decay.iter());
        leaves_mut(params, |_, param| {
            let Some(grad) = grads.next().filter(|_| param.dtype().is_float()) else { return Ok(()) };
            ensure!(grad.dtype().is_float(), DType, "the gradient of {param:?} is {grad:?}");
            let mut moments: Vec<&mut NamedArray> = columns.iter_mut().filter_map(Iterator::next).collect();
            let dtype = moments.first().map_or(param.dtype().accumulator(), |moment| moment.dtype());
            let grad = factor.iter().try_fold(grad.cast(dtype)?, |grad, factor| grad * factor.cast(dtype))?;
            let (wide, mut direction) = (param.cast(dtype)?, self.rule.direction(grad, &mut moments, &corrections)?);
            if let Some(&decay) = decays.next().filter(|&&decay| decay > 0.0) {
                direction = (direction + &wide * decay)?;
            }
            *param = (wide - direction * self.learning_rate.cast(dtype))?.cast(param.dtype())?;
            Ok(())
        })
    }

    /// Only paths and axes are compared, so a model's static fields can change while it trains.
    fn check_fits(&self, params: &[(Path, &NamedArray)]) -> Result<()> {
        for moment in &self.moments {
            let mut params = params.iter();
            leaves(moment, |path, moment| match params.next() {
                Some((own, param)) if own.to_string() == path.to_string() => {
                    ensure!(
                        param.ty().same_axes(moment.ty()),
                        Axis,
                        "the parameter is {param:?} and its moment is {moment:?}; resize the model and the optimizer \
                         together"
                    );
                    Ok(())
                }
                Some((own, _)) => bail!(Structure, "the optimizer has this leaf where the parameters have {own:?}"),
                None => bail!(Structure, "the optimizer has this leaf, and the parameters do not"),
            })?;
            if let Some((path, _)) = params.next() {
                return Err(err!(Structure, "the optimizer has no moments for this leaf").at(path));
            }
        }
        let (known, given) = (self.weight_decay.len(), params.len());
        ensure!(known == given, Structure, "the optimizer was made for {known} float leaves, not {given}");
        Ok(())
    }
}

fn floats(tree: &dyn Tree) -> Result<Vec<(Path, &NamedArray)>> {
    let mut found = tree_leaves_with_paths(tree)?;
    found.retain(|(_, leaf)| leaf.dtype().is_float());
    Ok(found)
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("rule", &self.rule)
            .field("clip_norm", &self.clip_norm)
            .finish_non_exhaustive()
    }
}
