//! Stochastic gradient descent.

use crate::axis::Axis;
use crate::error::Result;
use crate::optim::choices::Common;
use crate::optim::rule::{Described, Rule, RuleProperties, Step, check_decay};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// Stochastic gradient descent, with momentum if it is asked for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    common: Common,
    rule: SgdRule,
}

#[derive(Clone, Debug, PartialEq)]
struct SgdRule {
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// Plain descent, which keeps no moments.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: Common::new(learning_rate), rule: SgdRule { momentum: 0.0, nesterov: false } }
    }

    /// Steps along `velocity = momentum * velocity + gradient`.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Steps along `gradient + momentum * velocity` instead.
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
    fn describe(&self) -> Described {
        vec![("rule", "Sgd".into()), ("momentum", self.momentum.to_string()), ("nesterov", self.nesterov.to_string())]
    }

    fn check(&self) -> Result<()> {
        check_decay("momentum", self.momentum)
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
