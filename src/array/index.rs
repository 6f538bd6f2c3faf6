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
    /// The entries of `axis` in `range`.
    #[track_caller]
    pub fn slice(&self, axis: &str, range: impl RangeBounds<usize>) -> Result<Self> {
        operation("slice", || self.entries(axis, range, 1))
    }

    /// Every `step`th entry of `axis` in `range`, from its start. To go backwards, [`flip`](Self::flip) first.
    #[track_caller]
    pub fn strided_slice(&self, axis: &str, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        operation("strided_slice", || self.entries(axis, range, step))
    }

    fn entries(&self, axis: &str, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        let axis = self.axis(axis)?;
        let Range { start, end } = half_open(range, axis.size);
        ensure!(start <= end && end <= axis.size, InvalidArgument, "{start}..{end} is out of range for {axis}");
        ensure!(step > 0, InvalidArgument, "the step must be at least 1, but is 0");
        self.strided(axis.name.sized((end - start).div_ceil(step)), start, step)
    }

    /// This integer array in a signed type that can count all of `axis`.
    pub(crate) fn as_positions(&self, axis: Axis) -> Result<Self> {
        ensure!(self.dtype().is_integer(), DType, "indices must be integers, not {self:?}; cast them first");
        let narrow = self.dtype().integer_range().1 <= i32::MAX.into() && i32::try_from(axis.size).is_ok();
        // The upper half of u64 would turn negative, and be clamped to the wrong end.
        let signed = if self.dtype() == DType::U64 { self.with(Binary::Min, i64::MAX)? } else { self.clone() };
        signed.convert(if narrow { DType::I32 } else { DType::I64 })
    }

    /// As [`Self::as_positions`], for the starts of `len` entries, which must fit if indices are checked.
    pub(super) fn as_checked_positions(&self, axis: Axis, len: usize) -> Result<Self> {
        let positions = self.as_positions(axis)?;
        positions.check_in_range(axis, len).map(|()| positions)
    }

    /// Picks entries along `axis`.
    ///
    /// A host `index` removes the axis, and is an error if it is out of range. An integer array
    /// puts its own axes in the axis's place, and is matched by name on those that this array has
    /// too. Its entries that are out of range, negative ones included, give NaN for floats and
    /// zero otherwise.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let table = NamedArray::from_slice(&[10, 11, 20, 21], [("vocab", 2), ("embed", 2)])?;
    /// let ids = NamedArray::from_slice(&[1, 1, 0], [("position", 3)])?;
    /// assert_eq!(table.take("vocab", &ids)?.to_vec::<i32>()?, [20, 21, 20, 21, 10, 11]);
    /// assert_eq!(table.take("embed", 0)?.to_vec::<i32>()?, [10, 20]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn take(&self, axis: &str, index: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let index = index.resolve()?;
        operation("take", || {
            let axis = self.axis(axis)?;
            let index = match index {
                Resolved::Array(index) => index.as_checked_positions(axis, 1)?,
                host => {
                    let start = start_of(host, axis, 1)?;
                    return self.window(&[axis.name.sized(1)], &[&start])?.reshaped(&[axis.name], &[]);
                }
            };
            let missing = match self.dtype().is_float() {
                true => self.constant(f64::NAN)?,
                false => Self::cleared(&Type::scalar(self.dtype()))?,
            };
            let picked = match axis.size {
                0 => missing.expanded(self.ty().resized(axis.name.sized(1))?.axes())?.gather(axis.name, &index)?,
                _ => self.gather(axis.name, &index)?,
            };
            let inside = (index.ge(index.constant(0))? & index.lt(index.constant(axis.size)))?;
            inside.expanded(picked.axes())?.select(&picked, &missing)
        })
    }

    /// A window whose starts may be computed: each pair is the window's axis and its start.
    ///
    /// A start that is an array is clamped so that the window fits; a host number must fit. A start
    /// with axes, such as `i32[batch]`, gives each row its own window. They are matched by name, and
    /// those that this array lacks go first.
    #[track_caller]
    pub fn dynamic_slice<A: Into<Axis>, S: Operand>(&self, window: impl IntoIterator<Item = (A, S)>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let window = window.into_iter().map(|(axis, start)| Ok((axis.into(), start.resolve()?)));
        let window = window.collect::<Result<Vec<_>>>()?;
        operation("dynamic_slice", || {
            let (parts, starts) = self.place(window)?;
            self.window(&parts, &starts.iter().collect::<Vec<_>>())
        })
    }

    /// A copy with `update` written at the given start of each named axis. Along other axes the
    /// update covers everything, and is broadcast if it lacks them. Inside [`jit`](crate::jit), on
    /// a `&mut` argument, nothing is copied.
    ///
    /// A start that is an array is clamped so that the update fits; a host number must fit. A start
    /// may have any of this array's other axes, which gives each row its own.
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
            // An update that lacks a named axis is one entry of it.
            let lacking: AxisList =
                starts.iter().filter(|(name, _)| !update.ty().has(*name)).map(|(name, _)| name.sized(1)).collect();
            let update = if lacking.is_empty() { update.clone() } else { update.reshaped(&[], &lacking)? };
            let window = starts.into_iter().map(|(name, start)| Ok((update.axis(name.as_str())?, start)));
            let (parts, starts) = self.place(window.collect::<Result<_>>()?)?;
            let names: NameList = parts.iter().map(|part| part.name).collect();
            self.with_window(&names, &update, &starts.iter().collect::<Vec<_>>())
        })
    }

    fn place(&self, window: Vec<(Axis, Resolved)>) -> Result<(AxisList, Vec<Self>)> {
        let names = self.ty().select(&&window.iter().map(|(part, _)| part.name()).collect::<Vec<_>>()[..])?;
        let placed = |(part, start): (Axis, Resolved)| {
            let start = start_of(start, self.axis(part.name())?, part.size)?;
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
            Ok((part, start))
        };
        window.into_iter().map(placed).collect()
    }

    /// Adds a last `axis` that is 1 at each of these integers and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(&self, axis: impl Into<Axis>, dtype: DType) -> Result<Self> {
        operation("one_hot", || {
            let axis = axis.into();
            let positions = self.as_positions(axis)?.expanded(&[self.axes(), &[axis]].concat())?;
            positions.compare(Compare::Eq, &iota(axis, positions.dtype())?)?.convert(dtype)
        })
    }
}

/// The start of `len` entries of `axis`. A host number is checked, and stays an argument.
fn start_of(start: Resolved, axis: Axis, len: usize) -> Result<NamedArray> {
    match start {
        Resolved::Array(start) => start.as_checked_positions(axis, len),
        Resolved::Number(Number::Integer(first), _) => {
            let fits = first >= 0 && first + len as i128 <= axis.size as i128;
            let wanted = if len == 1 { format!("index {first}") } else { format!("{first}..{}", first + len as i128) };
            ensure!(fits, InvalidArgument, "{wanted} is out of range for {axis}");
            start.into_array(if i32::try_from(axis.size).is_ok() { DType::I32 } else { DType::I64 })
        }
        Resolved::Number(number, _) => bail!(DType, "an index must be an integer, not {number}"),
    }
}
