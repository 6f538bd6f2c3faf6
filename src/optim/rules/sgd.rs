//! Stochastic gradient descent.

use crate::axis::Axis;
use crate::error::Result;
use crate::optim::config::CommonConfig;
use crate::optim::rule::{Rule, RuleProperties, SettingList, Step, check_decay};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// Stochastic gradient descent, with optional momentum.
///
/// ```
/// # use axtree::{optim::Sgd, prelude::*};
/// // The weight after two steps from zero, each with a gradient of 1.
/// let after_two_steps = |sgd: Sgd| {
///     let mut weight = NamedArray::scalar(0.0f32);
///     let mut optimizer = sgd.init(&weight)?;
///     (0..2).try_for_each(|_| optimizer.update(&mut weight, &NamedArray::scalar(1.0f32)))?;
///     weight.item::<f32>()
/// };
/// assert_eq!(after_two_steps(Sgd::new(1.0))?, -1.0 - 1.0);
/// assert_eq!(after_two_steps(Sgd::new(1.0).momentum(0.5))?, -1.0 - 1.5);
/// assert_eq!(after_two_steps(Sgd::new(1.0).momentum(0.5).nesterov())?, -1.5 - 1.75);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    common: CommonConfig,
    rule: SgdRule,
}

#[derive(Clone, Debug, PartialEq)]
struct SgdRule {
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// Plain gradient descent, with no momentum and therefore no moments.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: CommonConfig::new(learning_rate), rule: SgdRule { momentum: 0.0, nesterov: false } }
    }

    /// Adds momentum. Each step sets `velocity = momentum * velocity + gradient`, and uses the velocity as its
    /// direction. See the example of [`Sgd`].
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Uses Nesterov momentum: the direction is `gradient + momentum * velocity`. See the example of [`Sgd`].
    pub fn nesterov(mut self) -> Self {
        self.rule.nesterov = true;
        self
    }
}

built_in!(Sgd);

impl Rule for SgdRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec(); usize::from(self.momentum > 0.0)]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        let [velocity] = moments else { return Ok(step.grad.clone()) };
        *velocity = ((&*velocity * self.momentum)? + step.grad)?;
        if self.nesterov { step.grad + &*velocity * self.momentum } else { Ok(velocity.clone()) }
    }
}

impl RuleProperties for SgdRule {
    fn describe(&self) -> SettingList {
        vec![("rule", "Sgd".into()), ("momentum", self.momentum.to_string()), ("nesterov", self.nesterov.to_string())]
    }

    fn check(&self) -> Result<()> {
        check_decay("momentum", self.momentum)
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
