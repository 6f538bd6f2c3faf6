//! Renaming, reordering, joining and splitting axes.

use super::{Operand, operation};
use crate::axis::{Axes, Axis, AxisList, Name, Names};
use crate::error::{Result, bail, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate};

impl NamedArray {
    /// Renames one axis. Nothing is copied.
    #[track_caller]
    pub fn rename(&self, old: &str, new: &str) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.rename_all(&[(old, new)])
    }

    /// Renames several axes at once, from old to new, so that two can swap names.
    #[track_caller]
    pub fn rename_all(&self, pairs: &[(&str, &str)]) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let pairs: Vec<_> = pairs.iter().map(|(old, new)| (Name::new(old), Name::new(new))).collect();
        self.renamed(&pairs).map_err(|error| error.during("rename"))
    }

    /// Puts the axes in `order`, which names all of them. Only the layout in memory changes.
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

    /// Repeats the array along those of `axes` that it lacks, which go in front.
    #[track_caller]
    pub fn broadcast(&self, axes: impl Axes) -> Result<Self> {
        operation("broadcast", || {
            let mut all = axes.into_list();
            all.retain(|axis| !self.axes().contains(axis));
            all.extend_from_slice(self.axes());
            self.expanded(&all)
        })
    }

    /// Merges `axes`, slowest first, into one called `into`, where the earliest of them was.
    #[track_caller]
    pub fn flatten_axes(&self, axes: impl Names, into: &str) -> Result<Self> {
        operation("flatten_axes", || {
            let names = self.ty().select(&axes)?;
            let size = self.axes().iter().filter(|axis| names.contains(&axis.name)).map(Axis::size).product();
            self.reshaped(&names, &[Axis::new(into, size)])
        })
    }

    /// Splits `axis` into several, slowest first.
    #[track_caller]
    pub fn unflatten_axis(&self, axis: &str, into: impl Axes) -> Result<Self> {
        operation("unflatten_axis", || self.reshaped(&[self.axis(axis)?.name], &into.into_list()))
    }

    /// Joins arrays end to end along `axis`. Their other axes must be the same.
    #[track_caller]
    pub fn concatenate<'a>(axis: &str, parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let parts: Vec<&Self> = parts.into_iter().collect();
        operation("concatenate", || {
            ensure!(!parts.is_empty(), InvalidArgument, "there are no arrays to join; pass at least one");
            concatenate(Name::new(axis), &parts)
        })
    }

    /// Joins arrays of the same axes along a new first axis called `axis`.
    #[track_caller]
    pub fn stack<'a>(axis: &str, parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let parts: Vec<&Self> = parts.into_iter().collect();
        operation("stack", || {
            let slices = parts.iter().map(|part| part.reshaped(&[], &[Axis::new(axis, 1)]));
            Self::concatenate(axis, &slices.collect::<Result<Vec<_>>>()?)
        })
    }

    /// Lengthens `axis` with `before` and `after` entries of `value`.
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

    /// Lengthens `axis` with `before` copies of its first entry and `after` copies of its last.
    #[track_caller]
    pub fn pad_edge(&self, axis: &str, before: usize, after: usize) -> Result<Self> {
        operation("pad_edge", || self.continued(axis, before, after, Self::repeated_end))
    }

    /// Lengthens `axis` with its mirror images in its first and last entries, which are not repeated.
    /// A margin that is longer than the axis goes on reflecting, as in NumPy.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3], [("time", 3)])?;
    /// assert_eq!(x.pad_reflect("time", 1, 4)?.to_vec::<i32>()?, [2, 1, 2, 3, 2, 1, 2, 3]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn pad_reflect(&self, axis: &str, before: usize, after: usize) -> Result<Self> {
        operation("pad_reflect", || self.continued(axis, before, after, Self::reflected_end))
    }

    /// Pads with `beyond`, which gives some number of entries that follow the end of an axis.
    fn continued(
        &self,
        axis: &str,
        before: usize,
        after: usize,
        beyond: fn(&Self, Axis, usize) -> Result<Self>,
    ) -> Result<Self> {
        let axis = self.axis(axis)?;
        if (before, after) == (0, 0) {
            return Ok(self.clone());
        }
        ensure!(axis.size > 0, Axis, "axis `{}` of {self:?} is empty, so it has no entries to pad with", axis.name);
        self.ty().resized(axis.name.sized(axis.size.saturating_add(before).saturating_add(after)))?;
        let head = beyond(&self.reversed(axis.name)?, axis, before)?.reversed(axis.name)?;
        concatenate(axis.name, &[&head, self, &beyond(self, axis, after)?])
    }

    fn repeated_end(&self, axis: Axis, count: usize) -> Result<Self> {
        let last = self.sliced(axis.name.sized(1), axis.size - 1)?.reshaped(&[axis.name], &[])?;
        last.expanded(self.ty().resized(axis.name.sized(count))?.axes())
    }

    fn reflected_end(&self, axis: Axis, count: usize) -> Result<Self> {
        let (name, inner) = (axis.name, axis.size - 1);
        if inner == 0 {
            return self.repeated_end(axis, count);
        }
        if count <= inner {
            return self.sliced(name.sized(count), inner - count)?.reversed(name);
        }
        let period = concatenate(name, &[&self.reflected_end(axis, inner)?, &self.sliced(name.sized(inner), 1)?])?;
        let laps = Name::fresh(|name| self.ty().has(name)).sized(count.div_ceil(2 * inner));
        let tiled = period.led_by(laps)?.reshaped(&[laps.name, name], &[name.sized(laps.size * 2 * inner)])?;
        tiled.sliced(name.sized(count), 0)?.expanded(self.ty().resized(name.sized(count))?.axes())
    }

    /// Moves the entries `shift` places along `axis`; those that fall off one end enter at the other.
    #[track_caller]
    pub fn roll(&self, axis: &str, shift: isize) -> Result<Self> {
        operation("roll", || {
            let size = self.axis(axis)?.size;
            let cut = size - shift.rem_euclid(size.max(1) as isize) as usize;
            Self::concatenate(axis, [&self.slice(axis, cut..)?, &self.slice(axis, ..cut)?])
        })
    }

    /// Reverses `axis`.
    #[track_caller]
    pub fn flip(&self, axis: &str) -> Result<Self> {
        operation("flip", || self.reversed(self.axis(axis)?.name))
    }
}
