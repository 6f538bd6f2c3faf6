//! Scatters: writing to the positions that an index array selects.

use super::operand::Operand;
use super::operation;
use crate::axis::{Axis, AxisList};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Compare, ScatterMode};
use crate::origin::Origin;
use crate::trace::{NamedArray, constant, iota};

impl NamedArray {
    /// Returns this array with `updates` added at the indices `index` along `axis`, like JAX's
    /// `x.at[index].add(updates)`.
    ///
    /// `updates` is broadcast to the axes that [`take`](Self::take) would return for this index. Updates with the same
    /// index add up, and those whose index is negative or out of range are dropped.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[25, 25, 25], [("slot", 3)])?;
    /// let index = NamedArray::from_slice(&[2, 0, 2, 7], [("write", 4)])?;
    /// let updates = NamedArray::from_slice(&[10, 20, 30, 40], [("write", 4)])?;
    /// assert_eq!(x.scatter_add("slot", &index, &updates)?.to_vec::<i32>()?, [45, 25, 65]);
    /// assert_eq!(x.scatter_set("slot", &index, &updates)?.to_vec::<i32>()?, [20, 25, 30]);
    /// assert_eq!(x.scatter_min("slot", &index, &updates)?.to_vec::<i32>()?, [20, 25, 10]);
    /// assert_eq!(x.scatter_max("slot", &index, &updates)?.to_vec::<i32>()?, [25, 25, 30]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis, it and `index` disagree about the size of a
    ///   shared axis, or `updates` cannot be broadcast.
    /// - [`DType`](crate::ErrorKind::DType) if `index` does not hold integers, or `updates` does not fit this array's
    ///   dtype.
    #[track_caller]
    pub fn scatter_add(&self, axis: &str, index: &Self, updates: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.scatter_by("scatter_add", ScatterMode::Add, axis, index, updates)
    }

    /// Like [`scatter_add`](Self::scatter_add), which has an example, but replaces the entries. If an index repeats,
    /// the last update in the row-major order of `index` wins on every platform, and only that update gets the
    /// gradient.
    #[track_caller]
    pub fn scatter_set(&self, axis: &str, index: &Self, updates: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.scatter_by("scatter_set", ScatterMode::Set, axis, index, updates)
    }

    /// Like [`scatter_add`](Self::scatter_add), which has an example, but keeps the minimum of an entry and its
    /// updates, or NaN if any of them is NaN. Values that tie share the gradient equally.
    #[track_caller]
    pub fn scatter_min(&self, axis: &str, index: &Self, updates: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.scatter_by("scatter_min", ScatterMode::Min, axis, index, updates)
    }

    /// Like [`scatter_min`](Self::scatter_min), but keeps the maximum. See the example of
    /// [`scatter_add`](Self::scatter_add).
    #[track_caller]
    pub fn scatter_max(&self, axis: &str, index: &Self, updates: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.scatter_by("scatter_max", ScatterMode::Max, axis, index, updates)
    }

    /// The shared implementation of the four scatters. `name` labels any error.
    fn scatter_by(
        &self,
        name: &'static str,
        mode: ScatterMode,
        axis: &str,
        index: &Self,
        updates: impl Operand,
    ) -> Result<Self> {
        let updates = updates.resolve()?;
        operation(name, || {
            let axis = self.axis(axis)?;
            let mut positions = index.as_checked_positions(axis, 1)?;
            if mode == ScatterMode::Set {
                positions = self.without_overwritten(axis, &positions)?;
            }
            self.scatter(axis.name, mode, &positions, &updates.into_array(self.dtype())?)
        })
    }

    /// Replaces by -1 each of `positions` that a later write would overwrite, so that the scatter drops it. XLA does
    /// not specify which of several writes to one position wins, and a GPU may even mix them.
    fn without_overwritten(&self, axis: Axis, positions: &Self) -> Result<Self> {
        let is_batch_axis = |index_axis: &Axis| index_axis.name != axis.name && self.ty().has(index_axis.name);
        let (mut table_axes, write_axes): (AxisList, AxisList) =
            positions.axes().iter().copied().partition(is_batch_axis);
        let count: usize = write_axes.iter().map(Axis::size).product();
        if count <= 1 || axis.size == 0 {
            return Ok(positions.clone());
        }
        let dtype = if i32::try_from(count).is_ok() { DType::I32 } else { DType::I64 };
        // Number the writes, and build a table of the highest number that reaches each position.
        let write_numbers = iota(axis.name.sized(count), dtype)?.reshaped(&[axis.name], &write_axes)?;
        table_axes.push(axis);
        let zeros = constant(dtype, 0)?.expanded(&table_axes)?;
        let last_write = zeros.scatter(axis.name, ScatterMode::Max, positions, &write_numbers)?;
        let is_last = last_write.gather(axis.name, positions)?.compare(Compare::Eq, &write_numbers)?;
        is_last.expanded(positions.axes())?.select(positions, &positions.constant(-1)?)
    }
}
