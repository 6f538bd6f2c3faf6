//! Rounding sizes up to capacities, so that data of many sizes needs only a few compiled programs.

use super::{MISSING, Ragged, with_error_label};
use crate::axis::{Axis, Name};
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::runtime::Storage;
use crate::trace::{NamedArray, concatenate, constant, fused, is_tracing};
use crate::tree::{Tree, tree_map};

/// The largest capacity whose indices fit an i32.
const MAX_CAPACITY: usize = 7 << 28;
const MIN_CAPACITY: usize = 32;
/// Up to this size, unused capacity costs less than a compilation, so capacities are whole powers of two.
pub(super) const SMALL_CAPACITY: usize = 1 << 14;

/// Rounds `size` up to a power of two if it is small. Larger sizes are rounded to one of four equal steps between
/// consecutive powers of two.
pub(super) fn rounded_capacity(size: usize) -> usize {
    if size <= SMALL_CAPACITY { size.next_power_of_two() } else { size.next_multiple_of(1 << (size.ilog2() - 2)) }
}

/// Keeps XLA from fusing `array` into the loops that use it, if it is large enough to repay the longer compilation.
pub(super) fn materialize_if_large(array: NamedArray) -> Result<NamedArray> {
    if array.size() > SMALL_CAPACITY / 32 { array.materialized() } else { Ok(array) }
}

/// An axis called `name` whose size is the capacity for `size` lists or elements.
pub(super) fn capacity_for(name: Name, size: usize) -> Result<Axis> {
    ensure!(size <= MAX_CAPACITY, InvalidArgument, "`{name}` would have {size} entries; the limit is {MAX_CAPACITY}");
    Ok(name.sized(rounded_capacity(size.max(MIN_CAPACITY))))
}

/// Pads `array` at the end to the size of `axis`, with the integer `fill`. A `fill` of 0 means zero bits, which works
/// for every dtype.
///
/// Outside a trace the bytes are copied through the host, because XLA would compile a program for each input size. A
/// sharded array is padded on its devices, and stays sharded.
pub(super) fn padded_to(array: &NamedArray, axis: Axis, fill: i32) -> Result<NamedArray> {
    let (old, ty) = (array.axis(axis.name())?, array.ty().resized(axis)?);
    if old == axis {
        return Ok(array.clone());
    }
    let placement = array.placement();
    if is_tracing() || array.is_placeholder() || placement.is_some_and(|placement| placement.shards() > 1) {
        let padding = ty.resized(axis.name.sized(axis.size - old.size))?;
        return fused(|| {
            let padding = match fill {
                0 => NamedArray::cleared(&padding)?,
                _ => constant(ty.dtype(), fill)?.expanded(padding.axes())?,
            };
            concatenate(axis.name, &[array, &padding])
        });
    }
    let (bytes, width) = (array.read()?, ty.dtype().size());
    let bits = if fill == 0 { 0 } else { Number::from(fill).bits(ty.dtype())? };
    let later_axes = ty.axes().iter().rev().take_while(|later| **later != axis);
    let row_bytes = width * later_axes.map(Axis::size).product::<usize>();
    let kept_bytes = old.size * row_bytes;
    let padding = bits.to_le_bytes()[..width].repeat((axis.size - old.size) * row_bytes / width);
    let storage = Storage::filled(&ty, |out| {
        for (index, block) in out.chunks_exact_mut((axis.size * row_bytes).max(1)).enumerate() {
            block[..kept_bytes].copy_from_slice(&bytes[index * kept_bytes..][..kept_bytes]);
            block[kept_bytes..].copy_from_slice(&padding);
        }
        Ok(())
    })?;
    NamedArray::from_storage(ty, storage).moved(placement)
}

impl<T: Tree + Clone> Ragged<T> {
    /// The same lists, with capacity for at least this many lists and elements. If every batch is given the capacity of
    /// the largest, they all share one compiled program.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[[1, 2]])?.with_capacity(100, 1000)?;
    /// assert_eq!((lists.list_axis()?.size(), lists.element_axis()?.size()), (128, 1024));
    /// assert_eq!(lists.len()?, 1);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if either number exceeds 1,879,048,192.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the padded arrays do not fit in memory.
    #[track_caller]
    pub fn with_capacity(&self, lists: usize, elements: usize) -> Result<Self> {
        with_error_label("with_capacity", || {
            let old = self.capacity()?;
            let grown = |axis: Axis, size| if size <= axis.size { Ok(axis) } else { capacity_for(axis.name, size) };
            let (lists, elements) = (grown(old.lists, lists)?, grown(old.elements, elements)?);
            Ok(Self {
                starts: padded_to(&self.starts, lists, MISSING)?,
                stops: padded_to(&self.stops, lists, MISSING)?,
                content: tree_map(&self.content, |leaf| padded_to(leaf, elements, 0))?,
                ..self.clone()
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_capacity_wastes_at_most_a_quarter() {
        for size in (SMALL_CAPACITY..MAX_CAPACITY).step_by(99_991).chain([MAX_CAPACITY]) {
            assert!((size..=(size + size / 4).min(MAX_CAPACITY)).contains(&rounded_capacity(size)), "{size}");
        }
    }

    #[test]
    fn sizes_up_to_a_million_have_34_capacities() {
        let mut capacities: Vec<usize> = (0..=1_000_000).map(|size| rounded_capacity(size.max(MIN_CAPACITY))).collect();
        capacities.dedup();
        // Ten powers of two up to 2^14, and four steps in each of the six doublings to 2^20.
        assert_eq!(capacities.len(), 10 + 4 * 6);
    }
}
