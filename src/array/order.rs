//! Sorting, `top_k`, `argmax` and `argmin`. In a sort, NaN counts as greater than every number.

use super::operation;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

impl NamedArray {
    /// The i32 index of the maximum along `axis`. If several elements tie, the first wins. If there is a NaN, the
    /// result is the index of the first NaN. See the example of [`sort`](Self::sort).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the axis is missing or empty.
    /// - [`DType`](crate::ErrorKind::DType) if the array holds random keys.
    #[track_caller]
    pub fn argmax(&self, axis: &str) -> Result<Self> {
        operation("argmax", || self.arg_extreme(self.axis(axis)?.name, true))
    }

    /// Like [`argmax`](Self::argmax), for the minimum. Here too, a NaN wins over every number.
    #[track_caller]
    pub fn argmin(&self, axis: &str) -> Result<Self> {
        operation("argmin", || self.arg_extreme(self.axis(axis)?.name, false))
    }

    /// The i32 indices that sort `axis` in ascending order. The sort is stable, and puts NaN last. See
    /// [`sort`](Self::sort) for an example and the errors.
    #[track_caller]
    pub fn argsort(&self, axis: &str) -> Result<Self> {
        operation("argsort", || self.sort_keys()?.sorting_order(self.axis(axis)?.name))
    }

    /// This array with every zero replaced by +0 and every NaN by the same NaN. Otherwise XLA's total order would put
    /// -0 before 0, and a NaN whose sign bit is set before every number.
    fn sort_keys(&self) -> Result<Self> {
        let keys = self.detached()?;
        if !self.dtype().is_float() {
            return Ok(keys);
        }
        let zero = keys.constant(0)?;
        let (is_nan, nan) = (keys.is_nan()?, keys.constant(f64::NAN)?);
        let without_negative_zero = keys.eq(&zero)?.select(&zero, &keys)?;
        is_nan.select(&nan, &without_negative_zero)
    }

    /// Gathers along `axis` with `positions` that have all of this array's axes, like `take_along_axis`.
    fn permuted(&self, axis: &str, positions: &Self) -> Result<Self> {
        match self.axis(axis)? {
            axis if axis.size == 0 => Ok(self.clone()),
            axis => self.gather(axis.name, positions)?.expanded(positions.axes()),
        }
    }

    /// Sorts along `axis` in ascending order, with NaN last.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[20, 30, 10], [("i", 3)])?;
    /// assert_eq!(x.sort("i")?.to_vec::<i32>()?, [10, 20, 30]);
    /// assert_eq!(x.argsort("i")?.to_vec::<i32>()?, [2, 0, 1]);
    /// assert_eq!(x.argmax("i")?.item::<i32>()?, 1);
    ///
    /// let (values, indices) = x.top_k("i", 2)?;
    /// assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i32>()?), (vec![30, 20], vec![1, 0]));
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis.
    /// - [`DType`](crate::ErrorKind::DType) if the array holds random keys.
    #[track_caller]
    pub fn sort(&self, axis: &str) -> Result<Self> {
        operation("sort", || self.permuted(axis, &self.argsort(axis)?))
    }

    /// The `k` largest elements along `axis` in descending order, and their i32 indices. If several elements tie, the
    /// one with the lower index comes first. See the example of [`sort`](Self::sort).
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `k` is larger than the axis.
    /// - The errors of [`sort`](Self::sort).
    #[track_caller]
    pub fn top_k(&self, axis: &str, k: usize) -> Result<(Self, Self)> {
        let _origin = Origin::enter_operation("top_k");
        let top = fused(|| {
            let full_axis = self.axis(axis)?;
            ensure!(
                k <= full_axis.size,
                InvalidArgument,
                "cannot take the top {k} of {full_axis}; k must be at most the size of the axis"
            );
            let positions = self.sort_keys()?.top_positions(full_axis.name.sized(k))?;
            Ok([self.permuted(axis, &positions)?, positions])
        });
        top.map(Into::into).map_err(|error| error.during("top_k"))
    }
}
