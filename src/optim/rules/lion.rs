//! Lion.

use crate::axis::Axis;
use crate::error::Result;
use crate::optim::choices::Common;
use crate::optim::rule::{Described, Rule, RuleProperties, Step, blended, check_decay};
use crate::optim::settings::built_in;
use crate::trace::NamedArray;

/// Lion, which moves each entry by the learning rate, against the sign of a blend of its gradient and its one moment.
/// It wants a rate 3 to 10 times lower than Adam's.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lion {
    common: Common,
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
        Self { common: Common::new(learning_rate), rule: LionRule { beta1: 0.9, beta2: 0.99 } }
    }

    /// The moment's share in the blend, and how much of it each step keeps.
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
        let direction = blended(&moments[0], step.grad, self.beta1)?.sign()?;
        moments[0] = blended(&moments[0], step.grad, self.beta2)?;
        Ok(direction)
    }
}

impl RuleProperties for LionRule {
    fn describe(&self) -> Described {
        vec![("rule", "Lion".into()), ("beta1", self.beta1.to_string()), ("beta2", self.beta2.to_string())]
    }

    fn check(&self) -> Result<()> {
        check_decay("beta1", self.beta1).and_then(|()| check_decay("beta2", self.beta2))
    }

    fn is_elementwise(&self) -> bool {
        true
    }
}
