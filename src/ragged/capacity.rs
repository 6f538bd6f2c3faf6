//! Rounding sizes up to capacities, so that data of many sizes needs only a few compiled programs.

use super::{MISSING, Ragged, named};
use crate::axis::{Axis, Name};
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::runtime::Storage;
use crate::trace::{NamedArray, concatenate, constant, fused, is_tracing};
use crate::tree::{Tree, tree_map};

/// The largest capacity whose indices fit an i32.
const MOST: usize = 7 << 28;
const LEAST: usize = 32;
/// Up to this size, unused capacity costs less than a compilation, so capacities are whole powers of two.
pub(super) const SMALL: usize = 1 << 14;

/// Rounds `size` up to a power of two if it is small. Larger sizes are rounded to one of four equal steps between
/// consecutive powers of two.
pub(super) fn rounded(size: usize) -> usize {
    if size <= SMALL { size.next_power_of_two() } else { size.next_multiple_of(1 << (size.ilog2() - 2)) }
}

/// Keeps XLA from fusing `array` into the loops that use it, if it is large enough to repay the longer compilation.
pub(super) fn apart(array: NamedArray) -> Result<NamedArray> {
    if array.size() > SMALL / 32 { array.materialized() } else { Ok(array) }
}

/// An axis called `name` whose size is the capacity for `size` lists or elements.
pub(super) fn room_for(name: Name, size: usize) -> Result<Axis> {
    ensure!(size <= MOST, InvalidArgument, "`{name}` would have {size} entries; the limit is {MOST}");
    Ok(name.sized(rounded(size.max(LEAST))))
}

/// Pads `array` at the end to the size of `axis`, with the integer `fill`. A `fill` of 0 means zero bits, which works
/// for every dtype.
///
/// Outside a trace the bytes are copied through the host, because XLA would compile a program for each input size. A
/// sharded array is padded on its devices, and stays sharded.
pub(super) fn lengthened(array: &NamedArray, axis: Axis, fill: i32) -> Result<NamedArray> {
    let (old, ty) = (array.axis(axis.name())?, array.ty().resized(axis)?);
    if old == axis {
        return Ok(array.clone());
    }
    let placement = array.placement();
    if is_tracing() || array.is_placeholder() || placement.is_some_and(|placement| placement.shards() > 1) {
        let margin = ty.resized(axis.name.sized(axis.size - old.size))?;
        return fused(|| {
            let margin = match fill {
                0 => NamedArray::cleared(&margin)?,
                _ => constant(ty.dtype(), fill)?.expanded(margin.axes())?,
            };
            concatenate(axis.name, &[array, &margin])
        });
    }
    let (bytes, width) = (array.read()?, ty.dtype().size());
    let bits = if fill == 0 { 0 } else { Number::from(fill).bits(ty.dtype())? };
    let row = width * ty.axes().iter().rev().take_while(|own| **own != axis).map(Axis::size).product::<usize>();
    let (kept, margin) = (old.size * row, bits.to_le_bytes()[..width].repeat((axis.size - old.size) * row / width));
    let storage = Storage::filled(&ty, |out| {
        for (index, block) in out.chunks_exact_mut((axis.size * row).max(1)).enumerate() {
            block[..kept].copy_from_slice(&bytes[index * kept..][..kept]);
            block[kept..].copy_from_slice(&margin);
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
        named("with_capacity", || {
            let old = self.capacity()?;
            let grown = |axis: Axis, size| if size <= axis.size { Ok(axis) } else { room_for(axis.name, size) };
            let (lists, elements) = (grown(old.lists, lists)?, grown(old.elements, elements)?);
            Ok(Self {
                starts: lengthened(&self.starts, lists, MISSING)?,
                stops: lengthened(&self.stops, lists, MISSING)?,
                content: tree_map(&self.content, |leaf| lengthened(leaf, elements, 0))?,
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
        for size in (SMALL..MOST).step_by(99_991).chain([MOST]) {
            assert!((size..=(size + size / 4).min(MOST)).contains(&rounded(size)), "{size}");
        }
    }

    #[test]
    fn sizes_up_to_a_million_have_34_capacities() {
        let mut capacities: Vec<usize> = (0..=1_000_000).map(|size| rounded(size.max(LEAST))).collect();
        capacities.dedup();
        // Ten powers of two up to 2^14, and four steps in each of the six doublings to 2^20.
        assert_eq!(capacities.len(), 10 + 4 * 6);
    }
}
