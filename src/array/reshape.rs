//! Renaming, reordering, merging and splitting axes; and joining, padding and reversing arrays along them.

use super::{Operand, operation};
use crate::axis::{Axes, Axis, AxisList, Name, Names};
use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate};

impl NamedArray {
    /// Renames the axis `old` to `new`. No data is copied.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3, 4], [("i", 2), ("j", 2)])?;
    /// assert_eq!(x.rename("i", "row")?.to_string(), "i32[row=2, j=2] [[1, 2], [3, 4]]");
    /// assert_eq!(x.rename_all(&[("i", "j"), ("j", "i")])?.to_string(), "i32[j=2, i=2] [[1, 2], [3, 4]]");
    /// assert_eq!(x.rearrange(["j", "i"])?.to_string(), "i32[j=2, i=2] [[1, 3], [2, 4]]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no axis `old`, or if `new` is empty or is already the name
    ///   of another axis.
    #[track_caller]
    pub fn rename(&self, old: &str, new: &str) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.rename_all(&[(old, new)])
    }

    /// Renames several axes at once, so two axes can swap names. Each pair is `(old, new)`. See
    /// [`rename`](Self::rename) for an example and the errors.
    #[track_caller]
    pub fn rename_all(&self, pairs: &[(&str, &str)]) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let pairs: Vec<_> = pairs.iter().map(|(old, new)| (Name::new(old), Name::new(new))).collect();
        self.renamed(&pairs).map_err(|error| error.during("rename"))
    }

    /// Transposes the array so that its axes are in `order`. This changes only the layout in memory, since operations
    /// find axes by name. See the example of [`rename`](Self::rename).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) unless `order` names every axis of this array exactly once.
    #[track_caller]
    pub fn rearrange(&self, order: impl Names) -> Result<Self> {
        operation("rearrange", || {
            let order = self.ty().select(&order)?;
            if let Some(axis) = self.ty().without(&order).next() {
                bail!(Axis, "the order leaves out `{}` of {}; it must name every axis", axis.name, self.ty());
            }
            self.expanded(&order.iter().map(|name| self.axis(name.as_str())).collect::<Result<AxisList>>()?)
        })
    }

    /// Repeats the array along those of `axes` that it does not have yet. The new axes come first.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2], [("embed", 2)])?;
    /// assert_eq!(x.broadcast([("batch", 2)])?.to_string(), "i32[batch=2, embed=2] [[1, 2], [1, 2]]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a new axis is repeated, or the array has one of `axes` with another size.
    ///   An axis of size 1 is not stretched.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the result does not fit on the device.
    #[track_caller]
    pub fn broadcast(&self, axes: impl Axes) -> Result<Self> {
        operation("broadcast", || {
            let mut result_axes = axes.into_list();
            result_axes.retain(|axis| !self.axes().contains(axis));
            result_axes.extend_from_slice(self.axes());
            self.expanded(&result_axes)
        })
    }

    /// Merges `axes` into one axis called `into`, with the last of `axes` varying fastest. The new axis takes the place
    /// of whichever merged axis came first in this array.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[0, 1, 2, 3], [("embed", 4)])?;
    /// let heads = x.unflatten_axis("embed", [("head", 2), ("head_dim", 2)])?;
    /// assert_eq!(heads.to_string(), "i32[head=2, head_dim=2] [[0, 1], [2, 3]]");
    /// assert_eq!(heads.flatten_axes(["head_dim", "head"], "embed")?.to_vec::<i32>()?, [0, 2, 1, 3]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a name in `axes` is missing or repeated, or `into` is the name of a
    ///   remaining axis.
    #[track_caller]
    pub fn flatten_axes(&self, axes: impl Names, into: &str) -> Result<Self> {
        operation("flatten_axes", || {
            let names = self.ty().select(&axes)?;
            let size = self.axes().iter().filter(|axis| names.contains(&axis.name)).map(Axis::size).product();
            self.reshaped(&names, &[Axis::new(into, size)])
        })
    }

    /// Splits `axis` into the axes `into`, with the last of them varying fastest. See the example of
    /// [`flatten_axes`](Self::flatten_axes).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis, the sizes of `into` do not multiply to its
    ///   size, or a new name is already in use.
    #[track_caller]
    pub fn unflatten_axis(&self, axis: &str, into: impl Axes) -> Result<Self> {
        operation("unflatten_axis", || self.reshaped(&[self.axis(axis)?.name], &into.into_list()))
    }

    /// Joins arrays end to end along an existing `axis`.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let a = NamedArray::from_slice(&[1, 2], [("time", 2)])?;
    /// let b = NamedArray::from_slice(&[3, 4], [("time", 2)])?;
    /// assert_eq!(NamedArray::concatenate("time", [&a, &b])?.to_string(), "i32[time=4] [1, 2, 3, 4]");
    /// assert_eq!(NamedArray::stack("batch", [&a, &b])?.to_string(), "i32[batch=2, time=2] [[1, 2], [3, 4]]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if an array lacks `axis`, or the arrays differ in their other axes. The order
    ///   of those axes may differ.
    /// - [`DType`](crate::ErrorKind::DType) if the arrays differ in dtype.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `parts` is empty.
    #[track_caller]
    pub fn concatenate<'a>(axis: &str, parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let parts: Vec<&Self> = parts.into_iter().collect();
        operation("concatenate", || {
            ensure!(!parts.is_empty(), InvalidArgument, "there are no arrays to join; pass at least one");
            concatenate(Name::new(axis), &parts)
        })
    }

    /// Stacks arrays along a new first axis called `axis`. See the example of [`concatenate`](Self::concatenate).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the arrays differ in their axes, or already have one called `axis`.
    /// - [`DType`](crate::ErrorKind::DType) if the arrays differ in dtype.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `parts` is empty.
    #[track_caller]
    pub fn stack<'a>(axis: &str, parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let parts: Vec<&Self> = parts.into_iter().collect();
        operation("stack", || {
            let slices = parts.iter().map(|part| part.reshaped(&[], &[Axis::new(axis, 1)]));
            Self::concatenate(axis, &slices.collect::<Result<Vec<_>>>()?)
        })
    }

    /// Pads `axis` with `value`: `before` entries at the start and `after` entries at the end. `value` is a number, or
    /// an array that is broadcast to the padding.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3], [("time", 3)])?;
    /// assert_eq!(x.pad("time", 1, 2, 0)?.to_vec::<i32>()?, [0, 1, 2, 3, 0, 0]);
    /// assert_eq!(x.pad_edge("time", 1, 2)?.to_vec::<i32>()?, [1, 1, 2, 3, 3, 3]);
    /// assert_eq!(x.pad_reflect("time", 1, 4)?.to_vec::<i32>()?, [2, 1, 2, 3, 2, 1, 2, 3]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the array has no such axis, or `value` cannot be broadcast to the padding.
    /// - [`DType`](crate::ErrorKind::DType) if `value` does not fit this array's dtype.
    #[track_caller]
    pub fn pad(&self, axis: &str, before: usize, after: usize, value: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let value = value.resolve()?;
        operation("pad", || {
            let (name, value) = (self.axis(axis)?.name, value.into_array(self.dtype())?);
            let margin = |size| value.expanded(self.ty().resized(name.sized(size))?.axes());
            concatenate(name, &[&margin(before)?, self, &margin(after)?])
        })
    }

    /// Pads `axis` with `before` copies of its first entry and `after` copies of its last. See the example of
    /// [`pad`](Self::pad).
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if the axis is missing, or is empty and any padding is requested.
    #[track_caller]
    pub fn pad_edge(&self, axis: &str, before: usize, after: usize) -> Result<Self> {
        operation("pad_edge", || self.pad_with(axis, before, after, Self::repeated_end))
    }

    /// Pads `axis` by reflecting it about its first and last entries, which are not repeated. Padding that is longer
    /// than the axis keeps reflecting back and forth, as in NumPy. See the example of [`pad`](Self::pad).
    ///
    /// # Errors
    /// The same as for [`pad_edge`](Self::pad_edge).
    #[track_caller]
    pub fn pad_reflect(&self, axis: &str, before: usize, after: usize) -> Result<Self> {
        operation("pad_reflect", || self.pad_with(axis, before, after, Self::reflected_end))
    }

    /// Pads both ends of `axis`. `extension` returns a given number of entries to append after the end of an axis; the
    /// padding before the start comes from applying it to the reversed array.
    fn pad_with(
        &self,
        axis: &str,
        before: usize,
        after: usize,
        extension: fn(&Self, Axis, usize) -> Result<Self>,
    ) -> Result<Self> {
        let axis = self.axis(axis)?;
        if (before, after) == (0, 0) {
            return Ok(self.clone());
        }
        ensure!(axis.size > 0, Axis, "axis `{}` of {self:?} is empty, so it has no entries to pad with", axis.name);
        // Rejects a result that would be too large, before any part of it is built.
        self.ty().resized(axis.name.sized(axis.size.saturating_add(before).saturating_add(after)))?;
        let head = extension(&self.reversed(axis.name)?, axis, before)?.reversed(axis.name)?;
        concatenate(axis.name, &[&head, self, &extension(self, axis, after)?])
    }

    /// `count` copies of the last entry along `axis`.
    fn repeated_end(&self, axis: Axis, count: usize) -> Result<Self> {
        let last = self.sliced(axis.name.sized(1), axis.size - 1)?.reshaped(&[axis.name], &[])?;
        last.expanded(self.ty().resized(axis.name.sized(count))?.axes())
    }

    /// The `count` entries that follow the end of `axis` when it is reflected about its last entry.
    fn reflected_end(&self, axis: Axis, count: usize) -> Result<Self> {
        let (name, half_period) = (axis.name, axis.size - 1);
        if half_period == 0 {
            return self.repeated_end(axis, count);
        }
        if count <= half_period {
            return self.sliced(name.sized(count), half_period - count)?.reversed(name);
        }
        // Longer padding repeats one period: the axis backwards, and then forwards again.
        let (backwards, forwards) = (self.reflected_end(axis, half_period)?, self.sliced(name.sized(half_period), 1)?);
        let period = concatenate(name, &[&backwards, &forwards])?;
        let repeats = Name::fresh(|name| self.ty().has(name)).sized(count.div_ceil(2 * half_period));
        let tiled =
            period.led_by(repeats)?.reshaped(&[repeats.name, name], &[name.sized(repeats.size * 2 * half_period)])?;
        tiled.sliced(name.sized(count), 0)?.expanded(self.ty().resized(name.sized(count))?.axes())
    }

    /// Shifts the entries by `shift` places toward the end of `axis`, wrapping around. A negative `shift` moves them
    /// toward the start.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3, 4], [("time", 4)])?;
    /// assert_eq!(x.roll("time", 1)?.to_vec::<i32>()?, [4, 1, 2, 3]);
    /// assert_eq!(x.flip("time")?.to_vec::<i32>()?, [4, 3, 2, 1]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn roll(&self, axis: &str, shift: isize) -> Result<Self> {
        operation("roll", || {
            let size = self.axis(axis)?.size;
            let cut = size - shift.rem_euclid(size.max(1) as isize) as usize;
            Self::concatenate(axis, [&self.slice(axis, cut..)?, &self.slice(axis, ..cut)?])
        })
    }

    /// Reverses the order of the entries along `axis`. See the example of [`roll`](Self::roll).
    #[track_caller]
    pub fn flip(&self, axis: &str) -> Result<Self> {
        operation("flip", || self.reversed(self.axis(axis)?.name))
    }
}
