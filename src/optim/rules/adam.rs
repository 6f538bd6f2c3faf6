//! Adam and AdamW.

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::optim::config::CommonConfig;
use crate::optim::rule::{Rule, RuleProperties, SettingList, Step, bias_corrected, check_decay, moving_average};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// The Adam optimizer. With [`weight_decay`](Self::weight_decay), it is AdamW. See the example of
/// [`Optimizer`](crate::optim::Optimizer).
#[doc(alias = "AdamW")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Adam {
    common: CommonConfig,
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
    const DEFAULT: Self = Self { beta1: 0.9, beta2: 0.999, eps: 1e-8, nesterov: false };
    /// Adam with Nesterov momentum (NAdam), which Muon uses for leaves that are not matrices.
    pub const NESTEROV: Self = Self { nesterov: true, ..Self::DEFAULT };
}

impl Adam {
    /// Adam with the usual defaults: betas of 0.9 and 0.999, an eps of 1e-8, and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: CommonConfig::new(learning_rate), rule: AdamRule::DEFAULT }
    }

    /// Sets the decay rates of the first and the second moment. Each must be at least 0 and below 1.
    pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
        (self.rule.beta1, self.rule.beta2) = (beta1, beta2);
        self
    }

    /// Sets the constant that is added to the square root of the second moment, to avoid a division by zero.
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = eps;
        self
    }
}

built_in!(Adam);

/// Nesterov's look-ahead: the bias-corrected moving `mean` of the gradients, as it would be after one more step with
/// the current gradient.
pub(super) fn nesterov_mean(mean: &NamedArray, decay: f64, step: &Step) -> Result<NamedArray> {
    let count = step.count(mean)?;
    moving_average(&bias_corrected(mean, decay, &(&count + 1.0)?)?, &bias_corrected(step.grad, decay, &count)?, decay)
}

impl Rule for AdamRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec(); 2]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        moments[0] = moving_average(&moments[0], step.grad, self.beta1)?;
        moments[1] = moving_average(&moments[1], &step.grad.square()?, self.beta2)?;
        let count = step.count(step.grad)?;
        let mean = match self.nesterov {
            true => nesterov_mean(&moments[0], self.beta1, step)?,
            false => bias_corrected(&moments[0], self.beta1, &count)?,
        };
        mean / (bias_corrected(&moments[1], self.beta2, &count)?.sqrt()? + self.eps)
    }
}

impl RuleProperties for AdamRule {
    fn describe(&self) -> SettingList {
        let Self { beta1, beta2, eps, .. } = self;
        vec![
            ("rule", "Adam".into()),
            ("beta1", beta1.to_string()),
            ("beta2", beta2.to_string()),
            ("eps", format!("{eps:e}")),
        ]
    }

    fn check(&self) -> Result<()> {
        // With an eps of zero, an entry whose gradient is zero would become 0 / 0. A subnormal eps is no better,
        // because XLA flushes it to zero.
        let is_usable = self.eps > 0.0 && (self.eps as f32).is_normal();
        ensure!(
            is_usable,
            InvalidArgument,
            "eps must be positive and in the normal range of f32 (at least 1.2e-38), not {:?}",
            self.eps
        );
        check_decay("beta1", self.beta1).and_then(|()| check_decay("beta2", self.beta2))
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
