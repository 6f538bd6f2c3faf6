//! Turning lists back into vectors, offsets and padded arrays.

use super::checks::first_fault;
use super::take::masked_rows;
use super::{MEND, MISSING, Masked, Ragged, named};
use crate::axis::Axis;
use crate::dtype::{DType, Element};
use crate::error::{Result, bail, ensure, err};
use crate::host::try_vec;
use crate::ir::{Binary, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, iota};
use crate::tree::Tree;

impl Ragged<NamedArray> {
    /// Waits for the lists, and copies them to the host. A missing list is empty. If the elements
    /// have axes of their own, each list is flat and row-major.
    ///
    /// For lists of records, [`map`](Self::map) to one field first.
    #[track_caller]
    pub fn to_vecs<E: Element>(&self) -> Result<Vec<Vec<E>>> {
        named("to_vecs", || {
            let elements = self.capacity()?.elements;
            let width: usize = self.content.ty().without(&[elements.name]).map(|axis| axis.size).product();
            let values = self.content.led_by(elements)?.to_vec::<E>()?;
            let bounds = self.read::<i32>(&self.starts)?.into_iter().zip(self.read::<i32>(&self.stops)?);
            let list = |(index, (start, stop)): (usize, (i32, i32))| {
                if (start, stop) == (MISSING, MISSING) {
                    return Ok(Vec::new());
                }
                let range = usize::try_from(start).ok().zip(usize::try_from(stop).ok());
                let found =
                    range.and_then(|(start, stop)| values.get(start * width..stop * width)).ok_or_else(|| {
                        err!(Structure, "list {index} is {start}..{stop}, which is out of range for {elements}; {MEND}")
                    })?;
                let mut list = try_vec(found.len())?;
                list.extend_from_slice(found);
                Ok(list)
            };
            bounds.enumerate().map(list).collect()
        })
    }
}

impl Ragged<Masked<NamedArray>> {
    /// As [`to_vecs`](Ragged::to_vecs), with `None` for each missing element.
    #[track_caller]
    pub fn to_options<E: Element>(&self) -> Result<Vec<Vec<Option<E>>>> {
        let _origin = Origin::enter_caller();
        let Masked { values, present } = &self.content;
        let present = self.with_content(present.expanded(values.axes())?).to_vecs::<bool>()?;
        let lists = self.with_content(values.clone()).to_vecs::<E>()?.into_iter().zip(present);
        Ok(lists
            .map(|(values, present)| values.into_iter().zip(present).map(|(x, is)| is.then_some(x)).collect())
            .collect())
    }
}

impl<T: Tree + Clone> Ragged<T> {
    /// Copies to the host an array with a value for each list, such as [`sizes`](Self::sizes) or
    /// [`sum`](Self::sum), without the spare slots. With more axes, it is row-major with the lists first.
    #[track_caller]
    pub fn read<E: Element>(&self, per_list: &NamedArray) -> Result<Vec<E>> {
        named("read", || {
            let (lists, len) = (self.capacity()?.lists, self.len()?);
            ensure!(per_list.axes().contains(&lists), Axis, "{} lacks the axis of the lists, {lists}", per_list.ty());
            let mut values = per_list.led_by(lists)?.to_vec()?;
            values.truncate(values.len() / lists.size.max(1) * len);
            Ok(values)
        })
    }

    /// The i32 offsets, from 0, and the content of the [`packed`](Self::packed) lists. The offsets
    /// of the spare slots repeat the last, and the rows after it belong to no list.
    #[track_caller]
    pub fn to_offsets(&self) -> Result<(NamedArray, T)> {
        let _origin = Origin::enter_caller();
        let packed = self.packed()?;
        packed.compute("to_offsets", |capacity| {
            let (name, ends) = (capacity.lists.name, packed.sizes()?.cumulative_sum(capacity.lists.name, false)?);
            let offsets = concatenate(name, &[&ends.constant(0)?.expanded(&[name.sized(1)])?, &ends])?;
            Ok((offsets, packed.content.clone()))
        })
    }

    /// The lists as rectangular arrays, along the list axis and `width`, padded with zeros.
    ///
    /// A list that is longer than `width` is an error; inside [`jit`](crate::jit) it is cut.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![3]])?;
    /// let padded = lists.to_padded(("position", 2))?;
    /// assert_eq!(lists.read::<i32>(&padded.values)?, [1, 2, 3, 0]);
    /// assert_eq!(lists.read::<bool>(&padded.present)?, [true, true, true, false]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn to_padded(&self, width: impl Into<Axis>) -> Result<Masked<T>> {
        let _origin = Origin::enter_caller();
        let width = width.into();
        let padded = self.compute("to_padded", |capacity| {
            // Under the content's own name for it, the new axis cannot be matched with another.
            let along = capacity.elements.name.sized(width.size);
            let place = iota(along, DType::I32)?.expanded(&[capacity.lists, along])?;
            let (rows, present) = (place.binary(Binary::Add, &self.starts)?, place.lt(self.sizes())?);
            let padded = masked_rows(&self.content, capacity.elements, &rows, &present)?;
            crate::tree::tree_map(&padded, |leaf| leaf.renamed(&[(along.name, width.name)]))
        })?;
        let too_long = first_fault(|| {
            let sizes = self.sizes()?;
            let longest = sizes.eq(sizes.reduce(Reduction::Max, &[self.list]))?;
            Ok(((sizes.gt(width.size)? & longest)?, [iota(sizes.axes()[0], DType::I32)?, sizes]))
        })?;
        if let Some([list, size]) = too_long {
            bail!(
                InvalidArgument,
                "Ragged::to_padded: list {list} has {size} elements, too many for {width}; use a larger width"
            );
        }
        Ok(padded)
    }
}
