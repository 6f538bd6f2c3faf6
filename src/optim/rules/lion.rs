//! Lion.

use crate::axis::Axis;
use crate::error::Result;
use crate::optim::config::CommonConfig;
use crate::optim::rule::{Rule, RuleProperties, SettingList, Step, check_decay, moving_average};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// The Lion optimizer. It keeps one moment, and its direction is the sign of an interpolation between that moment and
/// the gradient. Use a learning rate 3 to 10 times lower than for Adam.
///
/// ```
/// # use axtree::{optim::Lion, prelude::*};
/// let mut weights = NamedArray::zeros([("embed", 2)], DType::F32)?;
/// let mut optimizer = Lion::new(0.25).init(&weights)?;
/// optimizer.update(&mut weights, &NamedArray::from_slice(&[100.0f32, -0.01], [("embed", 2)])?)?;
/// assert_eq!(weights.to_vec::<f32>()?, [-0.25, 0.25]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lion {
    common: CommonConfig,
    rule: LionRule,
}

#[derive(Clone, Debug, PartialEq)]
struct LionRule {
    beta1: f64,
    beta2: f64,
}

impl Lion {
    /// Lion with betas of 0.9 and 0.99, and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: CommonConfig::new(learning_rate), rule: LionRule { beta1: 0.9, beta2: 0.99 } }
    }

    /// Sets the betas. The direction is the sign of `beta1 * moment + (1 - beta1) * gradient`, and `beta2` is the decay
    /// rate of the moment.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { rule: LionRule { beta1, beta2 }, ..self }
    }
}

built_in!(Lion);

impl Rule for LionRule {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec()]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        let direction = moving_average(&moments[0], step.grad, self.beta1)?.sign()?;
        moments[0] = moving_average(&moments[0], step.grad, self.beta2)?;
        Ok(direction)
    }
}

impl RuleProperties for LionRule {
    fn describe(&self) -> SettingList {
        vec![("rule", "Lion".into()), ("beta1", self.beta1.to_string()), ("beta2", self.beta2.to_string())]
    }

    fn check(&self) -> Result<()> {
        check_decay("beta1", self.beta1).and_then(|()| check_decay("beta2", self.beta2))
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
