//! The cross-entropy loss.

use crate::array::operation;
use crate::axis::{Axis, Type};
use crate::effects::current_checks;
use crate::error::{Result, ensure};
use crate::ir::Binary;
use crate::origin::{Checks, Origin};
use crate::trace::NamedArray;

/// Computes the cross-entropy between `softmax(logits)` along `axis` and `targets`. The result has one loss for each
/// entry of the other axes, in at least f32.
///
/// `targets` are either integer class ids, without `axis`, or float probabilities, with `axis`. A class id that is out
/// of range gives NaN. To ignore padding, replace its losses with [`where_`](NamedArray::where_), which also keeps the
/// NaN out of the gradient:
///
/// ```
/// # use axtree::{nn, prelude::*};
/// let logits = NamedArray::zeros([("position", 3), ("vocab", 2)], DType::F32)?;
/// let targets = NamedArray::from_slice(&[1, 0, -100], [("position", 3)])?;
/// let counted = targets.ge(0)?;
/// let total = counted.where_(nn::cross_entropy(&logits, "vocab", &targets), 0.0)?.sum(..)?;
/// let loss = (total / counted.cast(DType::F32)?.sum(..))?;
/// assert!((loss.item::<f32>()? - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` are not floats or lack `axis`, or if `targets` have neither of the two forms or have an axis that
/// `logits` lack.
#[track_caller]
pub fn cross_entropy(logits: &NamedArray, axis: &str, targets: &NamedArray) -> Result<NamedArray> {
    operation("cross_entropy", || {
        ensure!(logits.dtype().is_float(), DType, "the logits must be floats, not {logits:?}");
        let (classes, wide) = (logits.axis(axis)?, logits.cast(logits.dtype().accumulator())?);
        check_targets(logits.ty(), classes, targets)?;
        if targets.dtype().is_float() {
            // A class with a logit of -inf and a target probability of 0 must add 0 to the loss, and not inf * 0 = NaN.
            let targets = targets.cast(wide.dtype())?;
            let costs = (-wide.log_softmax(axis)?)?;
            let is_ruled_out = (costs.eq(f64::INFINITY)? & targets.eq(0))?;
            return (is_ruled_out.where_(0, costs)? * targets)?.sum(axis);
        }
        // `check_targets` has checked the class ids. The index check of `take` would also reject padding.
        let checks = if current_checks()?.floats() { Checks::Floats } else { Checks::Off };
        let _index_checks_off = Origin { checks: Some(checks), ..Origin::current() }.enter();
        wide.logsumexp(axis)? - wide.take(axis, targets)
    })
}

/// Checks that `targets` are class ids or probabilities for logits of the type `logits`. If index checks are on, it
/// also adds a run-time check that no id is too large.
pub(super) fn check_targets(logits: &Type, classes: Axis, targets: &NamedArray) -> Result<()> {
    ensure!(
        logits.includes(targets.ty()) && targets.ty().has(classes.name) == targets.dtype().is_float(),
        Axis,
        "the targets {targets:?} do not fit the logits {logits}; pass integer class ids without the axis \
         `{}`, or float probabilities with {classes}, and use no axis that the logits lack",
        classes.name
    );
    // Negative ids pass the check, because they are the usual marker for padding.
    if targets.dtype().is_integer() && current_checks()?.indices() {
        targets.as_positions(classes)?.with(Binary::Max, 0)?.check_in_range(classes, 1)?;
    }
    Ok(())
}
