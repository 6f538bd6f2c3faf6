//! Converting ragged arrays back to vectors, offsets and padded arrays.

use super::checks::first_violation;
use super::take::masked_rows;
use super::{MISSING, Masked, Ragged, USE_MAP_HINT, with_error_label};
use crate::axis::Axis;
use crate::dtype::{DType, Element};
use crate::error::{Result, bail, ensure};
use crate::host::try_vec;
use crate::ir::{Binary, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, iota};
use crate::tree::Tree;

impl Ragged<NamedArray> {
    /// Waits until the lists are computed, and copies them to the host. A missing list becomes an empty vector. If the
    /// elements have axes themselves, each list is flattened in row-major order. See the example of [`Ragged`].
    ///
    /// For lists of records, first use [`map`](Self::map) to select one field.
    ///
    /// # Errors
    /// The same as for [`NamedArray::to_vec`].
    #[track_caller]
    pub fn to_vecs<E: Element>(&self) -> Result<Vec<Vec<E>>> {
        with_error_label("to_vecs", || {
            let elements = self.capacity()?.elements;
            let width: usize = self.content.ty().without(&[elements.name]).map(|axis| axis.size).product();
            let values = self.content.led_by(elements)?.to_vec::<E>()?;
            let bounds = self.read::<i32>(&self.starts)?.into_iter().zip(self.read::<i32>(&self.stops)?);
            let list = |(index, (start, stop)): (usize, (i32, i32))| {
                if (start, stop) == (MISSING, MISSING) {
                    return Ok(Vec::new());
                }
                let rows = usize::try_from(start).ok().zip(usize::try_from(stop).ok());
                let Some(list_values) = rows.and_then(|(start, stop)| values.get(start * width..stop * width)) else {
                    bail!(
                        Structure,
                        "list {index} is {start}..{stop}, which is out of range for {elements}; {USE_MAP_HINT}"
                    );
                };
                let mut list = try_vec(list_values.len())?;
                list.extend_from_slice(list_values);
                Ok(list)
            };
            bounds.enumerate().map(list).collect()
        })
    }
}

impl Ragged<Masked<NamedArray>> {
    /// Like [`to_vecs`](Ragged::to_vecs), with `None` for each missing element. See the example of
    /// [`take_elements`](Ragged::take_elements).
    #[track_caller]
    pub fn to_options<E: Element>(&self) -> Result<Vec<Vec<Option<E>>>> {
        let _origin = Origin::enter_caller();
        let Masked { values, present } = &self.content;
        let present = self.with_content(present.expanded(values.axes())?).to_vecs::<bool>()?;
        let lists = self.with_content(values.clone()).to_vecs::<E>()?.into_iter().zip(present);
        let mask_list = |(values, present): (Vec<E>, Vec<bool>)| {
            values.into_iter().zip(present).map(|(value, is_present)| is_present.then_some(value)).collect()
        };
        Ok(lists.map(mask_list).collect())
    }
}

impl<T: Tree + Clone> Ragged<T> {
    /// Copies an array that has one value for each list, such as [`sizes`](Self::sizes) or [`sum`](Self::sum), to the
    /// host, and leaves out the unused slots. If the array has more axes, the result is row-major with the list axis
    /// first. See the example of [`Ragged`].
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if `per_list` lacks the list axis at its capacity.
    /// - The errors of [`NamedArray::to_vec`].
    #[track_caller]
    pub fn read<E: Element>(&self, per_list: &NamedArray) -> Result<Vec<E>> {
        with_error_label("read", || {
            let (lists, len) = (self.capacity()?.lists, self.len()?);
            ensure!(per_list.axes().contains(&lists), Axis, "{} lacks the axis of the lists, {lists}", per_list.ty());
            let mut values = per_list.led_by(lists)?.to_vec()?;
            values.truncate(values.len() / lists.size.max(1) * len);
            Ok(values)
        })
    }

    /// Returns the i32 offsets, which start at 0, and the content of the [`packed`](Self::packed) lists. The offsets of
    /// unused slots repeat the last offset, and the rows after that offset belong to no list.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, -2, 3], vec![4]])?.filter(|x| x.gt(0))?;
    /// let (offsets, content) = lists.to_offsets()?;
    /// assert_eq!(offsets.to_vec::<i32>()?[..4], [0, 2, 3, 3]);
    /// assert_eq!(content.to_vec::<i32>()?[..3], [1, 3, 4]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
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

    /// Converts the lists to rectangular arrays along the list axis and `width`, padded with zeros, and a mask of the
    /// real elements.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![3]])?;
    /// let padded = lists.to_padded(("position", 2))?;
    /// assert_eq!(lists.read::<i32>(&padded.values)?, [1, 2, 3, 0]);
    /// assert_eq!(lists.read::<bool>(&padded.present)?, [true, true, true, false]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a list is longer than `width`. Inside
    ///   [`jit`](crate::jit) such a list is truncated instead.
    /// - [`Axis`](crate::ErrorKind::Axis) if `width` has the name of the list axis, or of an axis that the elements
    ///   have.
    #[track_caller]
    pub fn to_padded(&self, width: impl Into<Axis>) -> Result<Masked<T>> {
        let _origin = Origin::enter_caller();
        let width = width.into();
        let padded = self.compute("to_padded", |capacity| {
            // The new axis has the name of the element axis until the gather is done, so that the gather cannot match
            // it with another axis of the content.
            let position_axis = capacity.elements.name.sized(width.size);
            let position = iota(position_axis, DType::I32)?.expanded(&[capacity.lists, position_axis])?;
            let (rows, present) = (position.binary(Binary::Add, &self.starts)?, position.lt(self.sizes())?);
            let padded = masked_rows(&self.content, capacity.elements, &rows, &present)?;
            crate::tree::tree_map(&padded, |leaf| leaf.renamed(&[(position_axis.name, width.name)]))
        })?;
        let too_long = first_violation(|| {
            let sizes = self.sizes()?;
            let is_longest = sizes.eq(sizes.reduce(Reduction::Max, &[self.list]))?;
            Ok(((sizes.gt(width.size)? & is_longest)?, [iota(sizes.axes()[0], DType::I32)?, sizes]))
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
