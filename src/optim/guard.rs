//! Skipping non-finite gradients, and dynamic loss scaling.

use super::config::RecipeConfig;
use crate::Tree;
use crate::dtype::DType;
use crate::error::Result;
use crate::trace::NamedArray;

/// The largest scale whose reciprocal is a normal f32. XLA divides by multiplying with the reciprocal, and flushes
/// subnormal numbers to zero.
const MAX_LOSS_SCALE: f32 = 1.0 / f32::MIN_POSITIVE;

/// The state for skipping non-finite gradients. The field names, here and in [`LossScale`], are tensor names in
/// checkpoints.
#[derive(Clone, Tree)]
pub(super) struct FiniteGuard {
    /// The number of gradients that were skipped, as an i32 scalar.
    pub skipped: NamedArray,
    pub loss: Option<LossScale>,
}

/// The state of dynamic loss scaling.
#[derive(Clone, Tree)]
pub(super) struct LossScale {
    pub scale: NamedArray,
    /// The number of consecutive finite gradients since the scale last changed.
    streak: NamedArray,
    #[tree(static)]
    growth_interval: usize,
}

impl FiniteGuard {
    /// Returns the initial state, or `None` if the recipe does not skip non-finite gradients.
    pub fn new(recipe: &RecipeConfig) -> Option<Self> {
        let loss = recipe.loss_scale.map(|scaling| LossScale {
            scale: NamedArray::scalar((scaling.initial as f32).min(MAX_LOSS_SCALE)),
            streak: NamedArray::scalar(0),
            growth_interval: scaling.growth_interval,
        });
        recipe.skips_non_finite.then(|| Self { skipped: NamedArray::scalar(0), loss })
    }

    /// Divides `grads` by the loss scale, and returns whether all of them are finite. Also updates the count of skipped
    /// gradients and the loss scale.
    pub fn unscale_and_check(&mut self, grads: &mut [NamedArray]) -> Result<NamedArray> {
        let mut is_finite = NamedArray::scalar(true);
        for grad in grads {
            if let Some(loss) = &self.loss {
                *grad = (&*grad / loss.scale.cast(grad.dtype()))?;
            }
            is_finite = (is_finite & grad.is_finite()?.all(..))?;
        }
        self.skipped = (&self.skipped + (!&is_finite)?.cast(DType::I32))?;
        if let Some(LossScale { scale, streak, growth_interval }) = &mut self.loss {
            let new_streak = is_finite.where_(&*streak + 1, 0)?;
            let (grows, old_scale) = (new_streak.ge(*growth_interval)?, scale.cast(DType::F32)?);
            let new_scale = is_finite.where_(grows.where_(&old_scale * 2.0, &old_scale), &old_scale * 0.5)?;
            *scale = new_scale.clip(1.0, MAX_LOSS_SCALE)?.cast(scale.dtype())?;
            *streak = grows.where_(0, new_streak)?;
        }
        Ok(is_finite)
    }
}
