//! Adafactor.

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::optim::choices::Common;
use crate::optim::rule::{Described, Rule, RuleProperties, Step};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// What is added to each squared gradient.
const EPS: f64 = 1e-30;
/// The least root mean square that a parameter is taken to have, so that one of zeros can move.
const LEAST_SCALE: f64 = 1e-3;

/// Adafactor, which keeps a large matrix's second moment as one vector for its rows and one for its columns.
///
/// The two longest axes of a leaf are factored. The direction's root mean square is clipped, and then multiplied by the
/// parameter's, so the learning rate is relative: 0.01 is usual.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adafactor {
    common: Common,
    rule: AdafactorRule,
}

#[derive(Clone, Debug, PartialEq)]
struct AdafactorRule {
    min_size: usize,
    decay_exponent: f64,
    clip_rms: f64,
    is_relative: bool,
}

impl Adafactor {
    /// Adafactor with Optax's choices, which the other methods give.
    pub fn new(learning_rate: f64) -> Self {
        let rule = AdafactorRule { min_size: 128, decay_exponent: 0.8, clip_rms: 1.0, is_relative: true };
        Self { common: Common::new(learning_rate), rule }
    }

    /// Factors only leaves with two axes of at least `size` entries, in place of 128. It is decided in `init`, and a
    /// resize does not change it.
    pub fn min_size_to_factor(mut self, size: usize) -> Self {
        self.rule.min_size = size;
        self
    }

    /// Step `n` replaces `n` to the power of `-exponent` of the second moment. It is 0.8 by default.
    pub fn decay_exponent(mut self, exponent: f64) -> Self {
        self.rule.decay_exponent = exponent;
        self
    }

    /// The greatest root mean square of a leaf's direction, in place of 1. Infinity turns clipping off.
    pub fn clip_rms(mut self, threshold: f64) -> Self {
        self.rule.clip_rms = threshold;
        self
    }

    /// Does not multiply the direction by the parameter's root mean square.
    pub fn without_parameter_scale(mut self) -> Self {
        self.rule.is_relative = false;
        self
    }
}

built_in!(Adafactor);

fn root_mean_square(x: &NamedArray) -> Result<NamedArray> {
    x.square()?.mean(..)?.sqrt()
}

/// The names of the axes of `whole` that `part` lacks.
fn lacking(whole: &NamedArray, part: &NamedArray) -> Vec<&'static str> {
    whole.axes().iter().map(Axis::name).filter(|name| !part.has_axis(name)).collect()
}

impl Rule for AdafactorRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        let mut by_size: Vec<usize> = (0..param.len()).collect();
        by_size.sort_by_key(|&place| param[place].size);
        let without = |place: usize| [&param[..place], &param[place + 1..]].concat();
        match by_size[..] {
            // In the order of the axes, so that a saved state fits a template in which the other one is longer.
            [.., second, longest] if param[second].size >= self.min_size => {
                vec![without(second.max(longest)), without(second.min(longest))]
            }
            _ => vec![param.to_vec()],
        }
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        let square = (step.grad.square()? + EPS)?;
        for moment in moments.iter_mut() {
            let share = step.count(moment)?.pow(-self.decay_exponent)?;
            *moment = ((&*moment * (1.0 - &share))? + square.mean(&lacking(&square, moment)[..])? * share)?;
        }
        let mut direction = match &*moments {
            [rows, columns] => {
                let relative = (rows / rows.mean(&lacking(rows, columns)[..]))?;
                ((step.grad * relative.maximum(f32::MIN_POSITIVE)?.rsqrt())? * columns.rsqrt())?
            }
            _ => (step.grad * moments[0].rsqrt())?,
        };
        if self.clip_rms.is_finite() {
            direction = (&direction / (root_mean_square(&direction)? / self.clip_rms)?.maximum(1.0))?;
        }
        if self.is_relative { direction * root_mean_square(step.param)?.maximum(LEAST_SCALE) } else { Ok(direction) }
    }
}

impl RuleProperties for AdafactorRule {
    fn describe(&self) -> Described {
        vec![
            ("rule", "Adafactor".into()),
            ("decay_exponent", self.decay_exponent.to_string()),
            ("clip_rms", self.clip_rms.to_string()),
            ("without_parameter_scale", (!self.is_relative).to_string()),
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
