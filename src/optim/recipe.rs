//! Parameter groups, and the recipe that combines them with accumulation, averaging and loss scaling.

use std::ops::RangeBounds;

use super::config::{GroupConfig, LayerRange, LeafFilter, LossScaling, RecipeConfig};
use super::settings::Settings;
use super::state::Optimizer;
use crate::axis::{Name, half_open};
use crate::error::Result;
use crate::origin::Origin;
use crate::trace::NamedArray;
use crate::tree::{Path, Tree};

/// A parameter group: a selection of the parameters, with its own rule and learning rate. Add it to a [`Recipe`].
///
/// ```
/// use axtree::optim::{Group, Recipe, Sgd};
/// use axtree::prelude::*;
///
/// let ones = NamedArray::ones([("layer", 3)], DType::F32)?;
/// let mut model = (Stacked::new(("layer", 3), ones)?, NamedArray::scalar(1.0f32));
/// let mut optimizer = Recipe::new(Sgd::new(0.5))
///     .group(Group::new("frozen", Sgd::new(0.0)).layers("layer", ..2))
///     .group(Group::new("head", Sgd::new(0.125)).only(|path, _| path.starts_with("1")))
///     .init(&model)?;
///
/// optimizer.set_group_rate("head", 0.25)?;
/// assert_eq!(optimizer.group_rate("head")?.item::<f32>()?, 0.25);
///
/// let grads = model.clone();
/// optimizer.update(&mut model, &grads)?;
/// assert_eq!(model.0.stacked().to_vec::<f32>()?, [1.0, 1.0, 0.5]);
/// assert_eq!(model.1.item::<f32>()?, 0.75);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Group(GroupConfig);

impl Group {
    /// Creates a group that selects every leaf, until [`only`](Self::only) or [`layers`](Self::layers) narrows it.
    /// `name` identifies the group in checkpoints and error messages.
    pub fn new(name: &str, settings: impl Into<Settings>) -> Self {
        Self(settings.into().into_group(Some(name.into())))
    }

    /// Selects only the leaves for which `filter` returns true. The filter runs once, in [`Recipe::init`]. See the
    /// example of [`Group`].
    pub fn only(mut self, filter: impl Fn(&Path, &NamedArray) -> bool + Send + Sync + 'static) -> Self {
        self.0.filter = LeafFilter::new(filter);
        self
    }

    /// Selects only the leaves inside a [`Stacked`](crate::Stacked) along `axis`, and only their layers in `range`. A
    /// range with no end also includes the layers that a later resize adds. See the example of [`Group`].
    pub fn layers(mut self, axis: &str, range: impl RangeBounds<usize>) -> Self {
        self.0.layers = Some(LayerRange { axis: Name::new(axis), range: half_open(range, usize::MAX) });
        self
    }
}

/// The settings of an optimizer that has several parameter [`Group`]s, or that uses gradient accumulation, a moving
/// average of the weights, or loss scaling.
///
/// The order of the builder calls does not affect the order of the work. A gradient is unscaled, checked for non-finite
/// values, accumulated and clipped. Then each group takes its step, and finally the moving average is updated.
///
/// ```
/// use axtree::optim::{Recipe, Sgd};
/// use axtree::prelude::*;
///
/// let mut weight = NamedArray::scalar(0.0f32);
/// let recipe = Recipe::new(Sgd::new(1.0)).accumulate(2).average(0.5).loss_scaling(8.0, 2000);
/// let mut optimizer = recipe.init(&weight)?;
///
/// // The infinite gradient is skipped and halves the loss scale. The others make two steps, of 3 and 6.
/// for slope in [f32::INFINITY, 2.0, 4.0, 5.0, 7.0] {
///     let grads = grad(&weight, |weight| (weight * slope)? * optimizer.loss_scale())?;
///     optimizer.update(&mut weight, &grads)?;
/// }
/// assert_eq!((optimizer.skipped().item::<i32>()?, optimizer.loss_scale().item::<f32>()?), (1, 4.0));
/// assert_eq!((optimizer.steps().item::<i32>()?, weight.item::<f32>()?), (2, -9.0));
///
/// // The weight was -3 and then -9, and the later value counts twice as much.
/// assert!((optimizer.averaged(&weight)?.item::<f32>()? + 7.0).abs() < 1e-5);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Recipe {
    /// The main group comes last.
    groups: Vec<GroupConfig>,
    config: RecipeConfig,
}

impl Recipe {
    /// Creates a recipe that uses the settings `main` for every parameter that no group selects.
    pub fn new(main: impl Into<Settings>) -> Self {
        Self { groups: vec![main.into().into_group(None)], config: RecipeConfig::default() }
    }

    /// Adds a parameter group. Each leaf, or each layer of a stacked leaf, belongs to the first group that selects it.
    /// See the example of [`Group`].
    pub fn group(mut self, group: Group) -> Self {
        self.groups.insert(self.groups.len() - 1, group.0);
        self
    }

    /// Clips the gradients of all groups together, as [`clip_by_global_norm`](super::clip_by_global_norm) does.
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.config.clip_norm = Some(max_norm);
        self
    }

    /// Accumulates gradients: every `count` calls of [`Optimizer::update`] make one step, with the mean of their
    /// gradients. See the example of [`Recipe`].
    pub fn accumulate(mut self, count: usize) -> Self {
        self.config.accumulate = Some(count);
        self
    }

    /// Keeps an exponential moving average (EMA) of the weights, which [`Optimizer::averaged`] returns. After each
    /// step, the average becomes `decay * average + (1 - decay) * weights`. See the example of [`Recipe`].
    #[doc(alias = "ema")]
    pub fn average(mut self, decay: f64) -> Self {
        self.config.average = Some(decay);
        self
    }

    /// Skips an update if any of its gradients has a NaN or an infinity. [`Optimizer::skipped`] counts those updates.
    /// See the example of [`Recipe`].
    pub fn skip_non_finite(mut self) -> Self {
        self.config.skips_non_finite = true;
        self
    }

    /// Turns on dynamic loss scaling, which keeps small gradients from underflowing in f16. Multiply your loss by
    /// [`Optimizer::loss_scale`], and [`Optimizer::update`] divides the gradients by it. See the example of [`Recipe`].
    ///
    /// The scale starts at `initial`. A non-finite gradient is [skipped](Self::skip_non_finite) and halves the scale,
    /// but never below 1. After `growth_interval` consecutive finite gradients, the scale doubles. PyTorch's defaults
    /// are 65,536 and 2,000.
    pub fn loss_scaling(mut self, initial: f64, growth_interval: usize) -> Self {
        self.config.loss_scale = Some(LossScaling { initial, growth_interval });
        self.skip_non_finite()
    }

    /// Creates an optimizer for the float leaves of `params`. Its moments start at zero. See the example of [`Recipe`].
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of range, if a group's name is empty or used twice, if a group selects no parameters,
    /// if `params` have no float leaf, or if [`Muon`](super::Muon) cannot tell the inputs of a leaf from its outputs.
    #[track_caller]
    pub fn init(&self, params: &dyn Tree) -> Result<Optimizer> {
        let _origin = Origin::enter_caller();
        Optimizer::new(&self.groups, &self.config, params)
    }
}
