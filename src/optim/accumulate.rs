//! Gradient accumulation: several gradients are averaged into one optimizer step.

use super::state_trees::cloned_leaves;
use crate::Tree;
use crate::error::Result;
use crate::trace::NamedArray;
use crate::tree::{GrowsWithZeros, fill};

/// The gradients that have been accumulated since the last step. The field names are tensor names in checkpoints.
#[derive(Clone, Tree)]
pub(super) struct GradientAccumulator {
    /// The number of gradients in `sum`, as an i32 scalar.
    pub count: NamedArray,
    /// The sum of the gradients. While `count` is zero, this still holds the sum of the previous step, which is
    /// ignored. Clearing it when the step reads it would cost a copy.
    pub sum: GrowsWithZeros,
}

impl GradientAccumulator {
    /// Adds `grads` to the sum, unless `is_finite` is given and is false.
    pub fn add(&mut self, grads: &[NamedArray], is_finite: Option<&NamedArray>) -> Result<()> {
        let has_started = self.count.gt(0)?;
        let accumulate = |total: &NamedArray, term: &NamedArray| {
            let term = term.cast(total.dtype())?;
            let term = is_finite.map_or(Ok(term.clone()), |is_finite| is_finite.where_(&term, 0))?;
            (has_started.where_(total, 0)? + term)?.expanded(total.axes())
        };
        let sums = cloned_leaves(&self.sum)?
            .iter()
            .zip(grads)
            .map(|(sum, grad)| accumulate(sum, grad))
            .collect::<Result<Vec<_>>>()?;
        self.count = accumulate(&self.count, &NamedArray::scalar(1))?;
        fill(&mut self.sum, &mut sums.into_iter())
    }

    /// Returns the mean of the accumulated gradients, and resets the count.
    pub fn take_mean(&mut self) -> Result<Vec<NamedArray>> {
        let count = std::mem::replace(&mut self.count, NamedArray::scalar(0));
        cloned_leaves(&self.sum)?.iter().map(|sum| sum / count.cast(sum.dtype())).collect()
    }
}
