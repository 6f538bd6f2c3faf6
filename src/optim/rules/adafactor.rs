//! Adafactor.

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::optim::config::CommonConfig;
use crate::optim::rule::{Rule, RuleProperties, SettingList, Step};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// A constant that is added to each squared gradient, to avoid a division by zero.
const EPS: f64 = 1e-30;
/// The lower bound on a parameter's root mean square, so that a parameter of all zeros can still move.
const MIN_PARAM_SCALE: f64 = 1e-3;

/// The Adafactor optimizer. It saves memory by factoring the second moment of a large matrix into one vector for the
/// rows and one for the columns.
///
/// The two longest axes of a leaf are the ones that are factored. The direction is clipped by its root mean square, and
/// then multiplied by the root mean square of the parameter. The learning rate is therefore relative to the size of the
/// parameter, and 0.01 is a usual value.
///
/// ```
/// # use axtree::{optim::Adafactor, prelude::*};
/// let axes = [("row", 2), ("column", 3)];
/// let mut matrix = NamedArray::full(axes, DType::F32, 100.0)?;
/// let mut optimizer = Adafactor::new(0.01).min_size_to_factor(2).init(&matrix)?;
///
/// // The state is two scalars (the step count and the learning rate), and one vector for each axis.
/// assert_eq!(tree_leaves(&optimizer)?.iter().map(|leaf| leaf.size()).collect::<Vec<_>>(), [1, 1, 2, 3]);
///
/// // The step is 1% of the parameter, whatever the size of the gradient.
/// optimizer.update(&mut matrix, &NamedArray::full(axes, DType::F32, 7.0)?)?;
/// assert_eq!(matrix.round()?.to_vec::<f32>()?, [99.0; 6]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Adafactor {
    common: CommonConfig,
    rule: AdafactorRule,
}

#[derive(Clone, Debug, PartialEq)]
struct AdafactorRule {
    min_size_to_factor: usize,
    decay_exponent: f64,
    clip_rms: f64,
    scales_by_param: bool,
}

impl Adafactor {
    /// Adafactor with the defaults of Optax. Each of the other methods states its default.
    pub fn new(learning_rate: f64) -> Self {
        let rule = AdafactorRule { min_size_to_factor: 128, decay_exponent: 0.8, clip_rms: 1.0, scales_by_param: true };
        Self { common: CommonConfig::new(learning_rate), rule }
    }

    /// Factors only the leaves that have two axes of at least `size` entries. The default is 128. `init` decides which
    /// leaves are factored, and a later resize does not change that. See the example of [`Adafactor`].
    pub fn min_size_to_factor(mut self, size: usize) -> Self {
        self.rule.min_size_to_factor = size;
        self
    }

    /// Sets how fast the second moment forgets: at step `n`, its decay rate is `1 - n^(-exponent)`. The default is 0.8.
    pub fn decay_exponent(mut self, exponent: f64) -> Self {
        self.rule.decay_exponent = exponent;
        self
    }

    /// Sets the largest root mean square that the direction of a leaf may have. The default is 1, and infinity turns
    /// this clipping off.
    pub fn clip_rms(mut self, threshold: f64) -> Self {
        self.rule.clip_rms = threshold;
        self
    }

    /// Does not multiply the direction by the root mean square of the parameter, so the learning rate is absolute.
    pub fn without_parameter_scale(mut self) -> Self {
        self.rule.scales_by_param = false;
        self
    }
}

built_in!(Adafactor);

fn root_mean_square(x: &NamedArray) -> Result<NamedArray> {
    x.square()?.mean(..)?.sqrt()
}

/// The names of the axes that `full` has and `reduced` lacks.
fn reduced_axes(full: &NamedArray, reduced: &NamedArray) -> Vec<&'static str> {
    full.axes().iter().map(Axis::name).filter(|name| !reduced.has_axis(name)).collect()
}

impl Rule for AdafactorRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        let mut by_size: Vec<usize> = (0..param.len()).collect();
        by_size.sort_by_key(|&index| param[index].size);
        let without = |index: usize| [&param[..index], &param[index + 1..]].concat();
        match by_size[..] {
            // Order the two factors by axis position and not by size. A saved state then also fits a template in which
            // the other axis is the longer one.
            [.., second, longest] if param[second].size >= self.min_size_to_factor => {
                vec![without(second.max(longest)), without(second.min(longest))]
            }
            _ => vec![param.to_vec()],
        }
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        let square = (step.grad.square()? + EPS)?;
        for moment in moments.iter_mut() {
            let new_weight = step.count(moment)?.pow(-self.decay_exponent)?;
            *moment =
                ((&*moment * (1.0 - &new_weight))? + square.mean(&reduced_axes(&square, moment)[..])? * new_weight)?;
        }
        let mut direction = match &*moments {
            [rows, columns] => {
                let normalized_rows = (rows / rows.mean(&reduced_axes(rows, columns)[..]))?;
                ((step.grad * normalized_rows.maximum(f32::MIN_POSITIVE)?.rsqrt())? * columns.rsqrt())?
            }
            _ => (step.grad * moments[0].rsqrt())?,
        };
        if self.clip_rms.is_finite() {
            direction = (&direction / (root_mean_square(&direction)? / self.clip_rms)?.maximum(1.0))?;
        }
        if self.scales_by_param {
            direction * root_mean_square(step.param)?.maximum(MIN_PARAM_SCALE)
        } else {
            Ok(direction)
        }
    }
}

impl RuleProperties for AdafactorRule {
    fn describe(&self) -> SettingList {
        vec![
            ("rule", "Adafactor".into()),
            ("decay_exponent", self.decay_exponent.to_string()),
            ("clip_rms", self.clip_rms.to_string()),
            ("without_parameter_scale", (!self.scales_by_param).to_string()),
        ]
    }

    fn check(&self) -> Result<()> {
        let Self { decay_exponent, clip_rms, .. } = *self;
        ensure!(
            decay_exponent > 0.0 && decay_exponent <= 1.0,
            InvalidArgument,
            "decay_exponent must be above 0 and at most 1, not {decay_exponent}"
        );
        ensure!(clip_rms > 0.0, InvalidArgument, "clip_rms must be positive, not {clip_rms}");
        Ok(())
    }
}
