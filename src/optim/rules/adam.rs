//! Adam.

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::optim::choices::Common;
use crate::optim::rule::{Described, Rule, RuleProperties, Step, blended, check_decay, debiased};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// Adam. With a [`weight_decay`](Self::weight_decay), it is AdamW.
#[doc(alias = "AdamW")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Adam {
    common: Common,
    rule: AdamRule,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct AdamRule {
    beta1: f64,
    beta2: f64,
    eps: f64,
    nesterov: bool,
}

impl AdamRule {
    const USUAL: Self = Self { beta1: 0.9, beta2: 0.999, eps: 1e-8, nesterov: false };
    pub const NESTEROV: Self = Self { nesterov: true, ..Self::USUAL };
}

impl Adam {
    /// Adam with betas of 0.9 and 0.999, and an eps of 1e-8.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: Common::new(learning_rate), rule: AdamRule::USUAL }
    }

    /// How much of the first and of the second moment each step keeps.
    pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
        (self.rule.beta1, self.rule.beta2) = (beta1, beta2);
        self
    }

    /// What is added to the root of the second moment before dividing by it.
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = eps;
        self
    }
}

built_in!(Adam);

/// The unbiased `mean` of the gradients, as it would be after one more step with the same gradient.
pub(super) fn looking_ahead(mean: &NamedArray, decay: f64, step: &Step) -> Result<NamedArray> {
    let count = step.count(mean)?;
    blended(&debiased(mean, decay, &(&count + 1.0)?)?, &debiased(step.grad, decay, &count)?, decay)
}

impl Rule for AdamRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec(); 2]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        moments[0] = blended(&moments[0], step.grad, self.beta1)?;
        moments[1] = blended(&moments[1], &step.grad.square()?, self.beta2)?;
        let count = step.count(step.grad)?;
        let mean = match self.nesterov {
            true => looking_ahead(&moments[0], self.beta1, step)?,
            false => debiased(&moments[0], self.beta1, &count)?,
        };
        mean / (debiased(&moments[1], self.beta2, &count)?.sqrt()? + self.eps)
    }
}

impl RuleProperties for AdamRule {
    fn describe(&self) -> Described {
        let Self { beta1, beta2, eps, .. } = self;
        vec![
            ("rule", "Adam".into()),
            ("beta1", beta1.to_string()),
            ("beta2", beta2.to_string()),
            ("eps", format!("{eps:e}")),
        ]
    }

    fn check(&self) -> Result<()> {
        // With no eps, an entry whose gradient is zero would become 0 / 0. XLA flushes subnormals to zero.
        let is_kept = self.eps > 0.0 && (self.eps as f32).is_normal();
        ensure!(is_kept, InvalidArgument, "eps must be a positive, normal f32, not {:?}", self.eps);
        check_decay("beta1", self.beta1).and_then(|()| check_decay("beta2", self.beta2))
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
