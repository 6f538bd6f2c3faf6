//! The cross-entropy of an output layer, computed one block of classes at a time.

use super::Embedding;
use super::loss::{check_targets, cross_entropy};
use crate::array::operation;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::RematPolicy;
use crate::trace::{NamedArray, iota};
use crate::transform::{LoopOptions, scan_with};

/// Computes the [`cross_entropy`] of the logits `hidden · table` without materializing all the logits, in either the
/// forward or the backward pass.
///
/// `block` gives the name of the table's class axis, and the largest number of classes to process at a time. The
/// product contracts the table's other axes, as [`Embedding::unembed`] does. `targets` and the result are the same as
/// for [`cross_entropy`].
///
/// The backward pass rematerializes each block of logits. If all classes fit in one block, this function is the
/// ordinary [`cross_entropy`], and nothing is rematerialized.
///
/// ```
/// # use axtree::{nn, prelude::*};
/// let hidden = NamedArray::ones([("position", 2), ("embed", 8)], DType::F32)?;
/// let table = NamedArray::zeros([("vocab", 1000), ("embed", 8)], DType::F32)?;
/// let targets = NamedArray::from_slice(&[7, 999], [("position", 2)])?;
/// let loss = nn::blocked_cross_entropy(&hidden, &table, ("vocab", 256), &targets)?.mean(..)?;
/// assert!((loss.item::<f32>()? - 1000f32.ln()).abs() < 1e-5);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// Fails if the block size is 0, if `hidden` and `table` are not floats of the same dtype, if `table` lacks the class
/// axis, or for any reason that [`Embedding::unembed`] or [`cross_entropy`] would.
#[track_caller]
pub fn blocked_cross_entropy(
    hidden: &NamedArray,
    table: &NamedArray,
    block: impl Into<Axis>,
    targets: &NamedArray,
) -> Result<NamedArray> {
    let block = block.into();
    operation("blocked_cross_entropy", || {
        let (classes, dtype) = (table.axis(block.name())?, hidden.dtype());
        ensure!(block.size > 0, InvalidArgument, "the block size must be at least one class, not {block}");
        ensure!(
            dtype.is_float() && table.dtype() == dtype,
            DType,
            "the hidden states {hidden:?} and the table {table:?} must be floats of the same dtype; `cast` one \
             of them"
        );
        if classes.size <= block.size {
            return cross_entropy(&logits(hidden, table, classes)?, classes.name(), targets);
        }
        // Only the type of these logits is used, so they are never computed. Tracing them makes errors show the shapes
        // that the caller passed, and not those of a block.
        let all_logits = logits(hidden, table, classes)?;
        check_targets(all_logits.ty(), classes, targets)?;
        let is_used = |name| [hidden, table].iter().any(|array| array.ty().has(name));
        let blocks = ClassBlocks::new(classes, block.size, Name::fresh(is_used));
        let loss_axes: AxisList = all_logits.ty().without(&[classes.name]).collect();
        blocks.losses(hidden, table, targets)?.expanded(&loss_axes)
    })
}

fn logits(hidden: &NamedArray, table: &NamedArray, classes: Axis) -> Result<NamedArray> {
    Embedding::new(table.clone(), classes.name())?.unembed(hidden)
}

/// A division of the classes into blocks, round-robin: class `i` goes to block `i % count`. If the class axis is
/// sharded, every device then holds a part of every block, so all devices work on each block.
struct ClassBlocks {
    classes: Axis,
    /// One entry for each block.
    count: Axis,
    /// The classes of one block, under the name of the class axis.
    block: Axis,
}

impl ClassBlocks {
    /// `name` is an unused name for the axis that counts the blocks.
    fn new(classes: Axis, max_block_size: usize, name: Name) -> Self {
        // Prefer a block count that divides the number of classes, so the table needs no padding. Among those, prefer
        // the one with the fewest factors of two, so the block size stays divisible by the number of devices.
        let min_count = classes.size.div_ceil(max_block_size);
        let divisors = (min_count..2 * min_count).filter(|&count| classes.size.is_multiple_of(count));
        let count = divisors.min_by_key(|count| count.trailing_zeros()).unwrap_or(min_count);
        Self { classes, count: name.sized(count), block: classes.name.sized(classes.size.div_ceil(count)) }
    }

    /// The number of classes to add so that all blocks are full.
    fn padding(&self) -> usize {
        self.count.size * self.block.size - self.classes.size
    }

    /// Pads the class axis of `x`, and splits it into `block` and `count`.
    fn split(&self, x: &NamedArray, pad_value: i32) -> Result<NamedArray> {
        x.pad(self.classes.name(), 0, self.padding(), pad_value)?
            .reshaped(&[self.classes.name], &[self.block, self.count])
    }

    /// Scans over the blocks, and combines their log-sum-exps and target logits into the losses.
    fn losses(&self, hidden: &NamedArray, table: &NamedArray, targets: &NamedArray) -> Result<NamedArray> {
        let (axis, wide) = (self.classes.name(), hidden.dtype().accumulator());
        let has_probabilities = targets.dtype().is_float();
        let targets = if has_probabilities { targets.cast(wide)? } else { targets.as_positions(self.classes)? };
        let id_dtype = if has_probabilities { DType::I32 } else { targets.dtype() };
        // Padded classes get the id -1.
        let ids = self.split(&iota(self.classes, id_dtype)?, -1)?;
        let inputs =
            [self.split(table, 0)?, ids, if has_probabilities { self.split(&targets, 0)? } else { targets.clone() }];
        // A scan accumulates the cotangent of a captured array in that array's dtype, so capture a wide copy.
        let wide_hidden = hidden.cast(wide)?;
        let step = |(): &(), [table, ids, targets]: &[NamedArray; 3]| {
            let logits = logits(&wide_hidden.cast(hidden.dtype())?, table, self.block)?.cast(wide)?;
            let target_logits = if has_probabilities {
                // As in `cross_entropy`, a logit of -inf with a target probability of 0 must add 0, and not NaN.
                let is_ruled_out = (logits.eq(f64::NEG_INFINITY)? & targets.eq(0))?;
                (is_ruled_out.where_(0, &logits)? * targets)?
            } else {
                is_target(ids, targets, logits.ty())?.where_(&logits, 0)?
            };
            let unpadded = if self.padding() > 0 { ids.ge(0)?.where_(&logits, f64::NEG_INFINITY)? } else { logits };
            Ok(((), [unpadded.logsumexp(axis)?, target_logits.sum(axis)?]))
        };
        let ((), [log_sums, target_logits]) =
            scan_with(self.count, &LoopOptions::new().remat(RematPolicy::KeepNothing), &(), &inputs, step)?;
        let (log_sum, target_logits) = (log_sums.logsumexp(self.count.name())?, target_logits.sum(self.count.name())?);
        if has_probabilities {
            return (log_sum * targets.sum(axis))? - target_logits;
        }
        let is_in_range = (targets.ge(0)? & targets.lt(targets.constant(self.classes.size)?))?;
        log_sum - is_in_range.where_(target_logits, f64::NAN)
    }
}

/// Marks the target class among a block's logits. XLA fuses this comparison into the sum that uses it, whereas a gather
/// would need a scatter in the backward pass.
fn is_target(ids: &NamedArray, targets: &NamedArray, logits: &Type) -> Result<NamedArray> {
    ids.expanded(logits.axes())?.eq(targets)
}
