//! The cross-entropy of an output layer, one block of classes at a time.

use super::Embedding;
use super::loss::{check_targets, cross_entropy};
use crate::array::operation;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::RematPolicy;
use crate::trace::{NamedArray, iota};
use crate::transform::{LoopOptions, scan_with};

/// The [`cross_entropy`] of the logits `hidden · table`, without ever holding them all, in the gradient either.
///
/// `block` is the table's axis of classes, with the most of them to take at a time. The product sums over the
/// table's other axes, as [`Embedding::unembed`] does. `targets` and the result are as for [`cross_entropy`].
///
/// A gradient computes each block of logits a second time. If one block has room for all classes, this is the
/// plain form, which does not.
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
        ensure!(block.size > 0, InvalidArgument, "a block must have at least one class, not {block}");
        ensure!(
            dtype.is_float() && table.dtype() == dtype,
            DType,
            "the hidden states {hidden:?} and the table {table:?} must be floats of one dtype; `cast` one of them"
        );
        if classes.size <= block.size {
            return cross_entropy(&logits(hidden, table, classes)?, classes.name(), targets);
        }
        // Only its type is used, so that errors speak of the whole arrays.
        let whole = logits(hidden, table, classes)?;
        check_targets(whole.ty(), classes, targets)?;
        let is_taken = |name| [hidden, table].iter().any(|array| array.ty().has(name));
        let blocks = ClassBlocks::new(classes, block.size, Name::fresh(is_taken));
        let rows: AxisList = whole.ty().without(&[classes.name]).collect();
        blocks.losses(hidden, table, targets)?.expanded(&rows)
    })
}

fn logits(hidden: &NamedArray, table: &NamedArray, classes: Axis) -> Result<NamedArray> {
    Embedding::new(table.clone(), classes.name())?.unembed(hidden)
}

/// The classes, dealt out to blocks in turn. If devices share the classes, each then has a part of every block.
struct ClassBlocks {
    classes: Axis,
    count: Axis,
    block: Axis,
}

impl ClassBlocks {
    fn new(classes: Axis, most: usize, name: Name) -> Self {
        // A count that divides the classes saves padding the table. The fewer factors of two it takes, the more are
        // left for the devices.
        let fewest = classes.size.div_ceil(most);
        let divisors = (fewest..2 * fewest).filter(|&count| classes.size.is_multiple_of(count));
        let count = divisors.min_by_key(|count| count.trailing_zeros()).unwrap_or(fewest);
        Self { classes, count: name.sized(count), block: classes.name.sized(classes.size.div_ceil(count)) }
    }

    fn padding(&self) -> usize {
        self.count.size * self.block.size - self.classes.size
    }

    fn cut(&self, x: &NamedArray, filler: i32) -> Result<NamedArray> {
        x.pad(self.classes.name(), 0, self.padding(), filler)?.reshaped(&[self.classes.name], &[self.block, self.count])
    }

    fn losses(&self, hidden: &NamedArray, table: &NamedArray, targets: &NamedArray) -> Result<NamedArray> {
        let (axis, wide, is_soft) = (self.classes.name(), hidden.dtype().accumulator(), targets.dtype().is_float());
        let targets = if is_soft { targets.cast(wide)? } else { targets.as_positions(self.classes)? };
        let ids = self.cut(&iota(self.classes, if is_soft { DType::I32 } else { targets.dtype() })?, -1)?;
        let inputs = [self.cut(table, 0)?, ids, if is_soft { self.cut(&targets, 0)? } else { targets.clone() }];
        // The loop adds up the gradient of what it captures in that array's own dtype.
        let captured = hidden.cast(wide)?;
        let step = |(): &(), [table, ids, targets]: &[NamedArray; 3]| {
            let logits = logits(&captured.cast(hidden.dtype())?, table, self.block)?.cast(wide)?;
            let chosen = if is_soft {
                // As in `cross_entropy`, a class that the logits rule out costs nothing where its probability is zero.
                let is_free = (logits.eq(f64::NEG_INFINITY)? & targets.eq(0))?;
                (is_free.where_(0, &logits)? * targets)?
            } else {
                is_target(ids, targets, logits.ty())?.where_(&logits, 0)?
            };
            let real = if self.padding() > 0 { ids.ge(0)?.where_(&logits, f64::NEG_INFINITY)? } else { logits };
            Ok(((), [real.logsumexp(axis)?, chosen.sum(axis)?]))
        };
        let ((), [log_sums, chosen]) =
            scan_with(self.count, &LoopOptions::new().remat(RematPolicy::KeepNothing), &(), &inputs, step)?;
        let (log_sum, chosen) = (log_sums.logsumexp(self.count.name())?, chosen.sum(self.count.name())?);
        if is_soft {
            return (log_sum * targets.sum(axis))? - chosen;
        }
        let is_class = (targets.ge(0)? & targets.lt(targets.constant(self.classes.size)?))?;
        log_sum - is_class.where_(chosen, f64::NAN)
    }
}

/// A comparison fuses into the sum that uses it, where a gather would need a scatter for its gradient.
fn is_target(ids: &NamedArray, targets: &NamedArray, logits: &Type) -> Result<NamedArray> {
    ids.expanded(logits.axes())?.eq(targets)
}
