//! The arithmetic of each optimizer, as in Optax.

use crate::error::{Result, ensure};
use crate::trace::NamedArray;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    Sgd { momentum: f64, nesterov: bool },
    Adam { beta1: f64, beta2: f64, eps: f64 },
}

impl Rule {
    pub fn check(self) -> Result<()> {
        let decay = |name: &str, value: f64| {
            ensure!((0.0..1.0).contains(&value), InvalidArgument, "{name} must be at least 0 and below 1, not {value}");
            Ok(())
        };
        match self {
            Self::Sgd { momentum, .. } => decay("momentum", momentum),
            Self::Adam { beta1, beta2, eps } => {
                // With no eps, an entry whose gradient is zero would become 0 / 0. XLA flushes subnormals to zero.
                let is_kept = eps > 0.0 && (eps as f32).is_normal();
                ensure!(is_kept, InvalidArgument, "eps must be a positive, normal f32, not {eps:?}");
                decay("beta1", beta1).and_then(|()| decay("beta2", beta2))
            }
        }
    }

    pub fn settings(self) -> Vec<(&'static str, String)> {
        match self {
            Self::Sgd { momentum, nesterov } => {
                vec![("momentum", momentum.to_string()), ("nesterov", nesterov.to_string())]
            }
            Self::Adam { beta1, beta2, eps } => {
                vec![("beta1", beta1.to_string()), ("beta2", beta2.to_string()), ("eps", format!("{eps:e}"))]
            }
        }
    }

    /// How many moments it keeps for each parameter.
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd { momentum, .. } => usize::from(momentum > 0.0),
            Self::Adam { .. } => 2,
        }
    }

    /// What all parameters share in the update that is number `step`, from 1: Adam's bias corrections.
    pub fn corrections(self, step: &NamedArray) -> Result<Vec<NamedArray>> {
        // 1 - βⁿ, in a form that keeps its digits when β is near 1.
        let correction = |beta: f64| -1.0 / (step * beta.ln())?.expm1()?;
        match self {
            Self::Sgd { .. } => Ok(Vec::new()),
            Self::Adam { beta1, beta2, .. } => Ok(vec![correction(beta1)?, correction(beta2)?]),
        }
    }

    /// Brings one parameter's `moments` up to date, and gives the direction to step against.
    pub fn direction(
        self,
        grad: NamedArray,
        moments: &mut [&mut NamedArray],
        corrections: &[NamedArray],
    ) -> Result<NamedArray> {
        match (self, moments) {
            (Self::Sgd { momentum, nesterov }, [velocity]) => {
                **velocity = ((&**velocity * momentum)? + &grad)?;
                if nesterov { grad + &**velocity * momentum } else { Ok(velocity.clone()) }
            }
            (Self::Adam { beta1, beta2, eps }, [mean, square]) => {
                **mean = ((&**mean * beta1)? + &grad * (1.0 - beta1))?;
                **square = ((&**square * beta2)? + grad.square()? * (1.0 - beta2))?;
                let corrected = |moment: &NamedArray, index: usize| moment * corrections[index].cast(moment.dtype());
                corrected(mean, 0)? / (corrected(square, 1)?.sqrt()? + eps)
            }
            _ => Ok(grad),
        }
    }
}
