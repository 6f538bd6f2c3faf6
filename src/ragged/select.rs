//! Keeping some elements or some lists, and closing the gaps that this leaves.

use super::capacity::{SMALL, lengthened, room_for};
use super::ranks::{Ranks, Runs, running_sum};
use super::take::masked_rows;
use super::{Capacity, MISSING, Ragged, first, named, zero};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::ir::{ListOperation, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused, is_tracing, on_lists};
use crate::transform::vmap_along;
use crate::tree::{Tree, tree_map};

impl<T: Tree + Clone> Ragged<T> {
    /// The same lists, each with only the elements that `predicate` accepts. It sees one element,
    /// gives one boolean, and is traced once.
    #[track_caller]
    pub fn filter(&self, predicate: impl FnOnce(&T) -> Result<NamedArray>) -> Result<Self> {
        self.compute("filter", |Capacity { elements, .. }| {
            let kept = Ranks::of(&vmap_along(elements, &self.content, |element| {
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
            // The gather runs faster, and the scatter compiles faster.
            let moved = self.with_content(match elements.size > SMALL {
                true => {
                    masked_rows(&self.content, elements, &kept.positions()?, &first(elements, &kept.total)?)?.values
                }
                false => tree_map(&self.content, |leaf| kept.compact(leaf, &zero(leaf)?))?,
            });
            moved.with_bounds(&self.present()?, &kept.before(&self.starts)?, &kept.before(&self.stops)?)
        })
    }

    /// The lists whose flag is true. `mask` has a boolean for each list, or for each slot of the
    /// list axis. The content is shared, not copied.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![], vec![3]])?;
    /// assert_eq!(lists.select(&lists.sizes()?.gt(0)?)?.to_vecs::<i32>()?, [vec![1, 2], vec![3]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn select(&self, mask: &NamedArray) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let mask = named("select", || self.mask_for_slots(mask))?;
        self.compute("select", |Capacity { lists, .. }| {
            let operands = [(&mask & first(lists, &self.len))?, self.starts.clone(), self.stops.clone()];
            let kept = on_lists(ListOperation::Select, &operands, |operands| {
                let (kept, missing) = (Ranks::of(&operands[0])?, operands[1].constant(MISSING)?);
                Ok(vec![kept.compact(&operands[1], &missing)?, kept.compact(&operands[2], &missing)?, kept.total])
            })?;
            Ok(Self { starts: kept[0].clone(), stops: kept[1].clone(), len: kept[2].clone(), ..self.clone() })
        })
    }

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
        lengthened(mask, lists, 0)
    }

    /// The same lists, with their elements back to back from the first row of a new content.
    ///
    /// Its capacity is made to fit. Inside [`jit`](crate::jit) it stays, and if lists overlap, those
    /// that no longer fit are missing: make room [`with_capacity`](Self::with_capacity) first.
    #[track_caller]
    pub fn packed(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let elements = named("packed", || self.room_when_packed())?;
        self.compute("packed", |_| Ok(self.packed_into(elements)?.0))
    }

    pub(super) fn room_when_packed(&self) -> Result<Axis> {
        let elements = self.capacity()?.elements;
        if is_tracing() || self.starts.is_placeholder() {
            return Ok(elements);
        }
        let total = fused(|| self.sizes()?.convert(DType::I64)?.reduce(Reduction::Sum, &[self.list]))?;
        room_for(elements.name, usize::try_from(total.item::<i64>()?).unwrap_or(0))
    }

    /// The packed lists, and the runs of rows that they are.
    pub(super) fn packed_into(&self, elements: Axis) -> Result<(Self, Runs)> {
        let sizes = self.sizes()?;
        // Lists that overlap can add up to more than an i32 holds.
        let stops = running_sum(&sizes, elements.size + 1)?;
        let (starts, present) = ((&stops - &sizes)?, (self.present()? & stops.le(stops.constant(elements.size)))?);
        let runs = Runs::new(elements, &starts, &(sizes.gt(zero(&sizes)?)? & &present)?)?;
        let total = stops.sliced(self.list.sized(1), stops.size().saturating_sub(1))?.reshaped(&[self.list], &[])?;
        let rows = masked_rows(&self.content, elements, &runs.sources(&self.starts)?, &first(elements, &total)?)?;
        Ok((self.with_content(rows.values).with_bounds(&present, &starts, &stops)?, runs))
    }
}
