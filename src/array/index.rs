//! Reading and writing parts of an array.

use std::ops::{Range, RangeBounds};

use super::operand::{Operand, Resolved};
use super::operation;
use crate::axis::{Axis, AxisList, Name, NameList, Type, half_open};
use crate::dtype::{DType, Number};
use crate::error::{Result, bail, ensure};
use crate::ir::{Binary, Compare};
use crate::origin::Origin;
use crate::trace::{NamedArray, iota};

impl NamedArray {
    /// The entries of `axis` in `range`. The axis keeps its name, and gets the length of the range.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[10, 11, 12, 13, 14], [("time", 5)])?;
    /// assert_eq!(x.slice("time", 1..3)?.to_vec::<i32>()?, [11, 12]);
    /// assert_eq!(x.strided_slice("time", .., 2)?.to_vec::<i32>()?, [10, 12, 14]);
    ///
    /// // The start is clamped from 4 to 3, so that a window of 2 fits.
    /// let start = NamedArray::scalar(4);
    /// assert_eq!(x.dynamic_slice([(("time", 2), &start)])?.to_vec::<i32>()?, [13, 14]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is reversed or ends past the axis. Unlike in
    ///   Python, it is not cut to fit.
    #[track_caller]
    pub fn slice(&self, axis: &str, range: impl RangeBounds<usize>) -> Result<Self> {
        operation("slice", || self.checked_slice(axis, range, 1))
    }

    /// Every `step`th entry of `axis` in `range`, beginning with the first. To step backwards, [`flip`](Self::flip) the
    /// array first. See the example of [`slice`](Self::slice).
    ///
    /// # Errors
    /// The same as for [`slice`](Self::slice). A `step` of 0 is an error too.
    #[track_caller]
    pub fn strided_slice(&self, axis: &str, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        operation("strided_slice", || self.checked_slice(axis, range, step))
    }

    /// The shared implementation of `slice` and `strided_slice`.
    fn checked_slice(&self, axis: &str, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        let axis = self.axis(axis)?;
        let Range { start, end } = half_open(range, axis.size);
        ensure!(start <= end && end <= axis.size, InvalidArgument, "{start}..{end} is out of range for {axis}");
        ensure!(step > 0, InvalidArgument, "the step must be at least 1, but is 0");
        self.strided(axis.name.sized((end - start).div_ceil(step)), start, step)
    }

    /// Converts this integer array to a signed dtype that is wide enough to index all of `axis`.
    pub(crate) fn as_positions(&self, axis: Axis) -> Result<Self> {
        ensure!(self.dtype().is_integer(), DType, "indices must be integers, not {self:?}; cast them first");
        let fits_i32 = self.dtype().integer_range().1 <= i32::MAX.into() && i32::try_from(axis.size).is_ok();
        // A u64 above `i64::MAX` would become negative, and would then be clamped to the wrong end of the axis.
        let capped = if self.dtype() == DType::U64 { self.with(Binary::Min, i64::MAX)? } else { self.clone() };
        capped.convert(if fits_i32 { DType::I32 } else { DType::I64 })
    }

    /// Like [`Self::as_positions`], for indices that each start a window of `len` entries. If index checks are on, it
    /// also checks at run time that every window fits into `axis`.
    pub(super) fn as_checked_positions(&self, axis: Axis, len: usize) -> Result<Self> {
        let positions = self.as_positions(axis)?;
        positions.check_in_range(axis, len).map(|()| positions)
    }

    /// Gathers entries along `axis`, as in an embedding lookup.
    ///
    /// If `index` is a number, the result is that one entry, without the axis. If `index` is an array of integers, its
    /// axes replace `axis`; any of them that this array also has are matched by name, as in `take_along_axis`. An entry
    /// of the index array that is out of range, or negative, gives NaN for floats and zero for other dtypes.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let table = NamedArray::from_slice(&[10, 11, 20, 21], [("vocab", 2), ("embed", 2)])?;
    /// let ids = NamedArray::from_slice(&[1, 1, 0], [("position", 3)])?;
    /// assert_eq!(table.take("vocab", &ids)?.to_vec::<i32>()?, [20, 21, 20, 21, 10, 11]);
    /// assert_eq!(table.take("embed", 0)?.to_vec::<i32>()?, [10, 20]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis, or it and `index` disagree about the size of a
    ///   shared axis.
    /// - [`DType`](crate::ErrorKind::DType) if `index` is not an integer.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `index` is a number that is out of range.
    #[track_caller]
    pub fn take(&self, axis: &str, index: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let index = index.resolve()?;
        operation("take", || {
            let axis = self.axis(axis)?;
            let index = match index {
                Resolved::Array(index) => index.as_checked_positions(axis, 1)?,
                number => {
                    let start = resolve_start(number, axis, 1)?;
                    return self.window(&[axis.name.sized(1)], &[&start])?.reshaped(&[axis.name], &[]);
                }
            };
            let fill = match self.dtype().is_float() {
                true => self.constant(f64::NAN)?,
                false => Self::cleared(&Type::scalar(self.dtype()))?,
            };
            let picked = match axis.size {
                0 => fill.expanded(self.ty().resized(axis.name.sized(1))?.axes())?.gather(axis.name, &index)?,
                _ => self.gather(axis.name, &index)?,
            };
            let in_range = (index.ge(index.constant(0))? & index.lt(index.constant(axis.size)))?;
            in_range.expanded(picked.axes())?.select(&picked, &fill)
        })
    }

    /// Slices a window whose start may be computed on the device, like `lax.dynamic_slice`. Each item of `window` is an
    /// axis with the size of the window, and the start along that axis. See the example of [`slice`](Self::slice).
    ///
    /// A start that is an array is clamped so that the window fits. A start with axes, such as `i32[batch]`, gives each
    /// row a different window. Its axes are matched by name, and those that this array lacks come first in the result.
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if an axis of the window is missing, repeated or larger than in this array,
    ///   or if a start varies along an axis of the window or disagrees with this array about a size.
    /// - [`DType`](crate::ErrorKind::DType) if a start is not an integer.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a start is a number at which the window does not
    ///   fit.
    #[track_caller]
    pub fn dynamic_slice<A: Into<Axis>, S: Operand>(&self, window: impl IntoIterator<Item = (A, S)>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let window = window.into_iter().map(|(axis, start)| Ok((axis.into(), start.resolve()?)));
        let window = window.collect::<Result<Vec<_>>>()?;
        operation("dynamic_slice", || {
            let (window_axes, starts) = self.resolve_window(window)?;
            self.window(&window_axes, &starts.iter().collect::<Vec<_>>())
        })
    }

    /// Returns this array with `update` written into it, like `lax.dynamic_update_slice`. Each item of `starts` names
    /// an axis and the index at which the update starts along it. Along all other axes the update covers the whole
    /// array, and it is broadcast along those that it lacks. Inside [`jit`](crate::jit), a `&mut` argument is updated
    /// in place.
    ///
    /// A start that is an array is clamped so that the update fits. A start may have any of this array's other axes,
    /// which gives each row a different start.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let cache = NamedArray::zeros([("batch", 2), ("position", 3)], DType::I32)?;
    /// let lengths = NamedArray::from_slice(&[0, 2], [("batch", 2)])?;
    /// let tokens = NamedArray::from_slice(&[7, 9], [("batch", 2)])?;
    /// let cache = cache.update_slice([("position", &lengths)], &tokens)?;
    /// assert_eq!(cache.to_vec::<i32>()?, [7, 0, 0, 0, 0, 9]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a named axis is missing or repeated, `update` does not fit into this
    ///   array, or a start varies along a named axis or along one that this array lacks.
    /// - [`DType`](crate::ErrorKind::DType) if `update` has another dtype, or a start is not an integer.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a start is a number at which the update does not
    ///   fit.
    #[track_caller]
    pub fn update_slice<'a, S: Operand>(
        &self,
        starts: impl IntoIterator<Item = (&'a str, S)>,
        update: &Self,
    ) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let starts = starts.into_iter().map(|(name, start)| Ok((Name::new(name), start.resolve()?)));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        operation("update_slice", || {
            // If the update lacks a named axis, it covers a single entry of that axis.
            let named_axes = starts.iter().map(|(name, _)| *name);
            let unit_axes: AxisList =
                named_axes.filter(|&name| !update.ty().has(name)).map(|name| name.sized(1)).collect();
            let update = if unit_axes.is_empty() { update.clone() } else { update.reshaped(&[], &unit_axes)? };
            let window = starts.into_iter().map(|(name, start)| Ok((update.axis(name.as_str())?, start)));
            let (window_axes, starts) = self.resolve_window(window.collect::<Result<_>>()?)?;
            let names: NameList = window_axes.iter().map(|axis| axis.name).collect();
            self.with_window(&names, &update, &starts.iter().collect::<Vec<_>>())
        })
    }

    /// Checks a window against this array. Returns the window's axes, and its starts as arrays.
    fn resolve_window(&self, window: Vec<(Axis, Resolved)>) -> Result<(AxisList, Vec<Self>)> {
        let window_names: Vec<&str> = window.iter().map(|(window_axis, _)| window_axis.name()).collect();
        let names = self.ty().select(&window_names.as_slice())?;
        let resolve = |(window_axis, start): (Axis, Resolved)| {
            let start = resolve_start(start, self.axis(window_axis.name())?, window_axis.size)?;
            for axis in start.axes() {
                let name = axis.name;
                ensure!(
                    !names.contains(&name),
                    Axis,
                    "the start {start:?} varies along `{name}`, an axis of the window; a start may vary only along \
                     other axes"
                );
                let agrees = !self.ty().has(name) || self.axes().contains(axis);
                ensure!(agrees, Axis, "{self:?} and the start {start:?} disagree about the size of `{name}`");
            }
            Ok((window_axis, start))
        };
        window.into_iter().map(resolve).collect()
    }

    /// One-hot encodes these integers along a new last `axis`. An integer that is out of range gives all zeros.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let labels = NamedArray::from_slice(&[2, 0], [("batch", 2)])?;
    /// assert_eq!(labels.one_hot(("class", 3), DType::I32)?.to_vec::<i32>()?, [0, 0, 1, 1, 0, 0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if this array does not hold integers.
    /// - [`Axis`](crate::ErrorKind::Axis) if it already has an axis with the name of `axis`.
    #[track_caller]
    pub fn one_hot(&self, axis: impl Into<Axis>, dtype: DType) -> Result<Self> {
        operation("one_hot", || {
            let axis = axis.into();
            let positions = self.as_positions(axis)?.expanded(&[self.axes(), &[axis]].concat())?;
            positions.compare(Compare::Eq, &iota(axis, positions.dtype())?)?.convert(dtype)
        })
    }
}

/// The start of a window of `len` entries along `axis`, as an array. A number is checked here. It is then passed to the
/// program as an argument, so that each new value does not cause a compilation.
fn resolve_start(start: Resolved, axis: Axis, len: usize) -> Result<NamedArray> {
    match start {
        Resolved::Array(start) => start.as_checked_positions(axis, len),
        Resolved::Number(Number::Integer(first), _) => {
            let fits = first >= 0 && first + len as i128 <= axis.size as i128;
            let requested =
                if len == 1 { format!("index {first}") } else { format!("{first}..{}", first + len as i128) };
            ensure!(fits, InvalidArgument, "{requested} is out of range for {axis}");
            start.into_array(if i32::try_from(axis.size).is_ok() { DType::I32 } else { DType::I64 })
        }
        Resolved::Number(number, _) => bail!(DType, "an index must be an integer, not {number}"),
    }
}
