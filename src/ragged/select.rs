//! Keeping some elements or some lists, and closing the gaps that this leaves.

use super::capacity::{lengthened, room_for};
use super::ranks::Ranks;
use super::{Capacity, Ragged, first, named};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::ir::{NamedArray, Reduction, fused, iota, is_tracing};
use crate::transform::vmap_along;
use crate::tree::{Tree, tree_map};

impl<T: Tree + Clone> Ragged<T> {
    /// The same lists, each with only the elements that `predicate` accepts. It sees one element,
    /// gives one boolean, and is traced once.
    pub fn filter(&self, predicate: impl FnOnce(&T) -> Result<NamedArray>) -> Result<Self> {
        self.compute("filter", |capacity| {
            let kept = Ranks::of(&vmap_along(capacity.elements, &self.content, |element| {
                let flag = predicate(element)?;
                ensure!(flag.dtype() == DType::Bool, DType, "the predicate must give a bool, not {}", flag.ty());
                ensure!(flag.axes().is_empty(), Axis, "the predicate must give one flag, not {}", flag.ty());
                Ok(flag)
            })?)?;
            let destinations = kept.destinations()?;
            let moved = self.with_content(tree_map(&self.content, |leaf| destinations.apply(leaf))?);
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
    pub fn select(&self, mask: &NamedArray) -> Result<Self> {
        let mask = named("select", || self.mask_for_slots(mask))?;
        self.compute("select", |Capacity { lists, .. }| {
            let kept = Ranks::of(&(&mask & first(lists, &self.len))?)?;
            let destinations = kept.destinations()?;
            let (starts, stops) = (destinations.apply(&self.starts)?, destinations.apply(&self.stops)?);
            Self { len: kept.total.clone(), ..self.clone() }.with_bounds(&first(lists, &kept.total)?, &starts, &stops)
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
            ensure!(size == len, Axis, "the mask is {ty}, but there are {len} lists");
        }
        ensure!(size <= lists.size, Axis, "the mask is {ty}, but there is only room for {lists}");
        lengthened(mask, lists, 0)
    }

    /// The same lists, with their elements back to back from the first row of a new content.
    ///
    /// Its capacity is made to fit. Inside [`jit`](crate::jit) it stays, and if lists overlap, those
    /// that no longer fit are missing: make room [`with_capacity`](Self::with_capacity) first.
    pub fn packed(&self) -> Result<Self> {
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

    /// The packed lists, and the list that each of their rows belongs to.
    pub(super) fn packed_into(&self, elements: Axis) -> Result<(Self, Owners)> {
        let sizes = self.sizes()?;
        // Lists that overlap can add up to more than an i32 holds.
        let ends = sizes.convert(DType::I64)?.cumulative_sum(self.list, false)?;
        let present = (self.present()? & ends.le(ends.constant(elements.size)))?;
        let stops = ends.convert(DType::I32)?;
        let starts = (&stops - &sizes)?;

        let filled = (sizes.gt(sizes.constant(0))? & &present)?;
        let runs = Ranks::at(elements, &starts, &filled)?.running()?;
        let owners = Owners { runs: (&runs - runs.constant(1))?, filled: Ranks::of(&filled)?.destinations()? };
        let rows = (iota(elements, DType::I32)? + owners.spread(&(&self.starts - &starts)?))?;
        let content = tree_map(&self.content, |leaf| leaf.gather(self.element, &rows))?;
        Ok((self.with_content(content).with_bounds(&present, &starts, &stops)?, owners))
    }
}

/// Which list each row of packed lists belongs to.
pub(super) struct Owners {
    /// For each row, its list's place among those that are not empty.
    runs: NamedArray,
    /// Moves those lists to the front.
    filled: super::ranks::Destinations,
}

impl Owners {
    /// Repeats each list's value for its rows.
    pub fn spread(&self, per_list: &NamedArray) -> Result<NamedArray> {
        self.filled.apply(per_list)?.gather(per_list.axes()[0].name, &self.runs)
    }
}
