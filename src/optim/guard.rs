//! Skipping gradients that are not finite, and scaling the loss so that few are.

use super::choices::Overall;
use crate::Tree;
use crate::dtype::DType;
use crate::error::Result;
use crate::trace::NamedArray;

/// The greatest scale whose inverse is a normal f32. XLA divides by multiplying, and flushes the others to zero.
const GREATEST_SCALE: f32 = 1.0 / f32::MIN_POSITIVE;

#[derive(Clone, Tree)]
pub(super) struct FiniteGuard {
    pub skipped: NamedArray,
    pub loss: Option<LossScale>,
}

#[derive(Clone, Tree)]
pub(super) struct LossScale {
    pub scale: NamedArray,
    /// How many finite gradients have come in a row since the scale last changed.
    streak: NamedArray,
    #[tree(static)]
    growth_interval: usize,
}

impl FiniteGuard {
    pub fn new(overall: &Overall) -> Option<Self> {
        let loss = overall.loss_scale.map(|scaling| LossScale {
            scale: NamedArray::scalar((scaling.initial as f32).min(GREATEST_SCALE)),
            streak: NamedArray::scalar(0),
            growth_interval: scaling.growth_interval,
        });
        overall.skips.then(|| Self { skipped: NamedArray::scalar(0), loss })
    }

    /// Takes the loss scale out of `grads`, and says whether they are all finite.
    pub fn inspect(&mut self, grads: &mut [NamedArray]) -> Result<NamedArray> {
        let mut is_finite = NamedArray::scalar(true);
        for grad in grads {
            if let Some(loss) = &self.loss {
                *grad = (&*grad / loss.scale.cast(grad.dtype()))?;
            }
            is_finite = (is_finite & grad.is_finite()?.all(..))?;
        }
        self.skipped = (&self.skipped + (!&is_finite)?.cast(DType::I32))?;
        if let Some(LossScale { scale, streak, growth_interval }) = &mut self.loss {
            let longer = is_finite.where_(&*streak + 1, 0)?;
            let (grows, wide) = (longer.ge(*growth_interval)?, scale.cast(DType::F32)?);
            let changed = is_finite.where_(grows.where_(&wide * 2.0, &wide), &wide * 0.5)?;
            *scale = changed.clip(1.0, GREATEST_SCALE)?.cast(scale.dtype())?;
            *streak = grows.where_(0, longer)?;
        }
        Ok(is_finite)
    }
}
