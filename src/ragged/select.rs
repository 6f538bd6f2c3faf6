//! Filtering elements, selecting lists, and packing the content to remove gaps.

use super::capacity::{SMALL_CAPACITY, capacity_for, padded_to};
use super::ranks::{FlagRanks, Runs, running_sum};
use super::take::masked_rows;
use super::{Capacity, MISSING, Ragged, prefix_mask, with_error_label, zero};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::ir::{ListOperation, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused, is_tracing, on_lists};
use crate::transform::vmap_along;
use crate::tree::{Tree, tree_map};

impl<T: Tree + Clone> Ragged<T> {
    /// Keeps only the elements for which `predicate` is true, in every list. As under `vmap`, `predicate` receives one
    /// element and is traced once. See the example of [`Ragged`].
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `predicate` does not return a boolean.
    /// - [`Axis`](crate::ErrorKind::Axis) if its result is not a scalar.
    /// - Any error that `predicate` returns.
    #[track_caller]
    pub fn filter(&self, predicate: impl FnOnce(&T) -> Result<NamedArray>) -> Result<Self> {
        self.compute("filter", |Capacity { elements, .. }| {
            let kept = FlagRanks::of(&vmap_along(elements, &self.content, |element| {
                let flag = predicate(element)?;
                ensure!(flag.dtype() == DType::Bool, DType, "the predicate must return a bool, not {}", flag.ty());
                ensure!(
                    flag.axes().is_empty(),
                    Axis,
                    "the predicate must return a scalar, not {}; reduce it with `any` or `all`",
                    flag.ty()
                );
                Ok(flag)
            })?)?;
            // A gather runs faster, so it is used for large contents. A scatter compiles faster.
            let moved = self.with_content(match elements.size > SMALL_CAPACITY {
                true => {
                    masked_rows(&self.content, elements, &kept.positions()?, &prefix_mask(elements, &kept.total)?)?
                        .values
                }
                false => tree_map(&self.content, |leaf| kept.compact(leaf, &zero(leaf)?))?,
            });
            moved.with_bounds(&self.present()?, &kept.before(&self.starts)?, &kept.before(&self.stops)?)
        })
    }

    /// Keeps only the lists whose entry of `mask` is true. `mask` has one boolean for each list, or for each slot of
    /// the list axis. The content is shared, not copied.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![], vec![3]])?;
    /// assert_eq!(lists.select(&lists.sizes()?.gt(0)?)?.to_vecs::<i32>()?, [vec![1, 2], vec![3]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `mask` is not boolean.
    /// - [`Axis`](crate::ErrorKind::Axis) if `mask` has any axis but the list axis, or its size is neither the number
    ///   of lists nor the capacity. Inside [`jit`](crate::jit) a shorter mask drops the remaining lists instead.
    #[track_caller]
    pub fn select(&self, mask: &NamedArray) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let mask = with_error_label("select", || self.mask_for_slots(mask))?;
        self.compute("select", |Capacity { lists, .. }| {
            let operands = [(&mask & prefix_mask(lists, &self.len))?, self.starts.clone(), self.stops.clone()];
            let kept = on_lists(ListOperation::Select, &operands, |operands| {
                let (kept, missing) = (FlagRanks::of(&operands[0])?, operands[1].constant(MISSING)?);
                Ok(vec![kept.compact(&operands[1], &missing)?, kept.compact(&operands[2], &missing)?, kept.total])
            })?;
            Ok(Self { starts: kept[0].clone(), stops: kept[1].clone(), len: kept[2].clone(), ..self.clone() })
        })
    }

    /// Validates `mask`, and pads it with false to the capacity of the list axis.
    fn mask_for_slots(&self, mask: &NamedArray) -> Result<NamedArray> {
        let (lists, ty) = (self.capacity()?.lists, mask.ty());
        ensure!(mask.dtype() == DType::Bool, DType, "the mask must be booleans, not {ty}");
        let size = match mask.axes() {
            [axis] if axis.name == lists.name => axis.size,
            _ => bail!(Axis, "the mask must have the one axis `{}`, not {ty}", lists.name),
        };
        if size != lists.size && !is_tracing() && !self.len.is_placeholder() {
            let len = self.len()?;
            ensure!(size == len, Axis, "the mask is {ty}, but there are {len} lists; it needs one entry for each list");
        }
        ensure!(size <= lists.size, Axis, "the mask is {ty}, but there is only room for {lists}");
        padded_to(mask, lists, 0)
    }

    /// The same lists, with their elements copied to a new content without gaps, starting at row 0. See the example of
    /// [`to_offsets`](Self::to_offsets).
    ///
    /// The capacity of the new content is chosen to fit the elements. Inside [`jit`](crate::jit) the capacity cannot
    /// change, so if lists overlap, those that no longer fit become missing. Call
    /// [`with_capacity`](Self::with_capacity) first to avoid that.
    #[track_caller]
    pub fn packed(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let elements = with_error_label("packed", || self.packed_capacity())?;
        self.compute("packed", |_| Ok(self.packed_into(elements)?.0))
    }

    /// The element axis that the packed lists need. Inside a trace it is the current element axis.
    pub(super) fn packed_capacity(&self) -> Result<Axis> {
        let elements = self.capacity()?.elements;
        if is_tracing() || self.starts.is_placeholder() {
            return Ok(elements);
        }
        let total = fused(|| self.sizes()?.convert(DType::I64)?.reduce(Reduction::Sum, &[self.list]))?;
        capacity_for(elements.name, usize::try_from(total.item::<i64>()?).unwrap_or(0))
    }

    /// Packs the lists into a content along `elements`. Also returns the run of rows that each list occupies there.
    pub(super) fn packed_into(&self, elements: Axis) -> Result<(Self, Runs)> {
        let sizes = self.sizes()?;
        // The sum saturates, because the sizes of overlapping lists can add up to more than an i32 holds.
        let stops = running_sum(&sizes, elements.size + 1)?;
        let starts = (&stops - &sizes)?;
        let present = (self.present()? & stops.le(stops.constant(elements.size)))?;
        let has_rows = (sizes.gt(zero(&sizes)?)? & &present)?;
        let runs = Runs::new(elements, &starts, &has_rows)?;
        let total = stops.sliced(self.list.sized(1), stops.size().saturating_sub(1))?.reshaped(&[self.list], &[])?;
        let rows = masked_rows(&self.content, elements, &runs.sources(&self.starts)?, &prefix_mask(elements, &total)?)?;
        Ok((self.with_content(rows.values).with_bounds(&present, &starts, &stops)?, runs))
    }
}
