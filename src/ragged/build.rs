//! Building ragged arrays from vectors, offsets, bounds and padded arrays.

use super::capacity::{capacity_for, padded_to, rounded_capacity};
use super::checks::{concrete_values, integer_vector, positions};
use super::{MISSING, Ragged, element_axis, prefix_mask, with_error_label};
use crate::axis::{Axis, Name, Type};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::host::try_vec;
use crate::ir::Binary;
use crate::runtime::Storage;
use crate::trace::{NamedArray, iota};
use crate::transform::fused_tree;
use crate::tree::{Tree, common_axis, leaves, tree_map};

/// A size that [`capacity_for`] has accepted, as an i32 scalar. It is passed to programs as an argument, because a
/// constant would cause a compilation for each value.
pub(super) fn size_scalar(size: usize) -> NamedArray {
    NamedArray::scalar(size as i32)
}

impl Ragged<NamedArray> {
    /// Copies nested vectors to the device. The axes are called `list` and `element`. See the example of [`Ragged`].
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there are more than 1,879,048,192 lists or elements.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if they do not fit in memory.
    #[track_caller]
    pub fn from_vecs<E: Element>(vectors: &[impl AsRef<[E]>]) -> Result<Self> {
        with_error_label("from_vecs", || {
            let total = vectors.iter().fold(0usize, |total, list| total.saturating_add(list.as_ref().len()));
            let (lists, elements) =
                (capacity_for(Name::new("list"), vectors.len())?, capacity_for(Name::new("element"), total)?);
            let (mut starts, mut stops) = (try_vec(lists.size)?, try_vec(lists.size)?);
            let ty = Type::new([elements], E::DTYPE)?;
            let storage = Storage::filled(&ty, |out| {
                let mut end = 0;
                for list in vectors {
                    let bytes: &[u8] = bytemuck::cast_slice(list.as_ref());
                    out[end..][..bytes.len()].copy_from_slice(bytes);
                    starts.push((end / size_of::<E>()) as i32);
                    end += bytes.len();
                    stops.push((end / size_of::<E>()) as i32);
                }
                out[end..].fill(0);
                Ok(())
            })?;
            let bounds = |mut bounds: Vec<i32>| {
                bounds.resize(lists.size, MISSING);
                NamedArray::from_slice(&bounds, [lists])
            };
            let (len, starts, stops) = (size_scalar(vectors.len()), bounds(starts)?, bounds(stops)?);
            let content = NamedArray::from_storage(ty, storage);
            Ok(Self { list: lists.name, element: elements.name, len, starts, stops, content })
        })
    }
}

impl<T: Tree + Clone> Ragged<T> {
    /// Builds lists from offsets: list `i` holds the rows `offsets[i]..offsets[i + 1]` of `content` along `axis`.
    ///
    /// The offsets may have any integer dtype. They need not start at 0 or reach the end of the content. The list axis
    /// gets the name of their axis.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let offsets = NamedArray::from_slice(&[1u32, 3, 3, 4], [("event", 4)])?;
    /// let energy = NamedArray::from_slice(&[9, 1, 2, 3, 9], [("hit", 5)])?;
    /// let events = Ragged::from_offsets(&offsets, &energy, "hit")?;
    /// assert_eq!(events.to_vecs::<i32>()?, [vec![1, 2], vec![], vec![3]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there are no offsets, or an offset is out of range
    ///   or less than the one before it.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `offsets` has exactly one axis, and every leaf of `content` has `axis`
    ///   and lacks the axis of the offsets.
    /// - [`DType`](crate::ErrorKind::DType) if the offsets are not integers.
    #[track_caller]
    pub fn from_offsets(offsets: &NamedArray, content: &T, axis: &str) -> Result<Self> {
        with_error_label("from_offsets", || {
            let list_axis = integer_vector("offsets", offsets)?;
            ensure!(
                list_axis.size > 0,
                InvalidArgument,
                "there are no offsets; n lists need n + 1 offsets, so pass a single offset for zero lists"
            );
            let rows = element_axis(content, axis, list_axis.name)?;
            let mut previous = 0;
            for (index, offset) in concrete_values(offsets)?.enumerate() {
                let is_in_range = (0..=rows.size as i128).contains(&offset);
                ensure!(is_in_range, InvalidArgument, "offset {index} is {offset}, which is out of range for {rows}");
                ensure!(
                    offset >= previous,
                    InvalidArgument,
                    "offset {index} is {offset}, but the one before is {previous}; offsets must not decrease"
                );
                previous = offset;
            }
            let lists = capacity_for(list_axis.name, list_axis.size - 1)?;
            let offsets = padded_to(offsets, lists.name.sized(lists.size + 1), 0)?;
            Self::from_bounds(list_axis.size - 1, content, rows, || {
                Ok([offsets.sliced(lists, 0)?, offsets.sliced(lists, 1)?])
            })
        })
    }

    /// Builds lists from their bounds: list `i` holds the rows `starts[i]..stops[i]` of `content` along `axis`. The
    /// lists may overlap, leave gaps, and come in any order.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let starts = NamedArray::from_slice(&[1, 0], [("window", 2)])?;
    /// let stops = NamedArray::from_slice(&[3, 2], [("window", 2)])?;
    /// let tokens = NamedArray::from_slice(&[7, 8, 9], [("position", 3)])?;
    /// let windows = Ragged::from_starts_stops(&starts, &stops, &tokens, "position")?;
    /// assert_eq!(windows.to_vecs::<i32>()?, [[8, 9], [7, 8]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a list starts after its stop, or is out of range.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `starts` and `stops` have the same single axis, and every leaf of
    ///   `content` has `axis` and lacks the axis of the bounds.
    /// - [`DType`](crate::ErrorKind::DType) if the bounds are not integers.
    #[track_caller]
    pub fn from_starts_stops(starts: &NamedArray, stops: &NamedArray, content: &T, axis: &str) -> Result<Self> {
        with_error_label("from_starts_stops", || {
            let list_axis = integer_vector("starts", starts)?;
            let same_axis = integer_vector("stops", stops)? == list_axis;
            ensure!(
                same_axis,
                Axis,
                "the starts are {}, but the stops are {}; both must have the same axis",
                starts.ty(),
                stops.ty()
            );
            let rows = element_axis(content, axis, list_axis.name)?;
            for (index, (start, stop)) in concrete_values(starts)?.zip(concrete_values(stops)?).enumerate() {
                ensure!(start <= stop, InvalidArgument, "list {index} starts at {start}, after its stop at {stop}");
                let is_in_range = start >= 0 && stop <= rows.size as i128;
                ensure!(
                    is_in_range,
                    InvalidArgument,
                    "list {index} is {start}..{stop}, which is out of range for {rows}"
                );
            }
            let lists = capacity_for(list_axis.name, list_axis.size)?;
            let bounds = [padded_to(starts, lists, 0)?, padded_to(stops, lists, 0)?];
            Self::from_bounds(list_axis.size, content, rows, || Ok(bounds))
        })
    }

    /// Builds lists from a padded batch: list `i` holds the first `lengths[i]` entries along `axis` of row `i` of
    /// `padded`.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let padded = NamedArray::from_slice(&[1, 2, 3, 0], [("batch", 2), ("position", 2)])?;
    /// let lengths = NamedArray::from_slice(&[2, 1], [("batch", 2)])?;
    /// assert_eq!(Ragged::from_padded(&padded, &lengths, "position")?.to_vecs::<i32>()?, [vec![1, 2], vec![3]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a length is negative or larger than `axis`.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `lengths` has exactly one axis, other than `axis`, and every leaf of
    ///   `padded` has both axes.
    /// - [`DType`](crate::ErrorKind::DType) if the lengths are not integers.
    #[track_caller]
    pub fn from_padded(padded: &T, lengths: &NamedArray, axis: &str) -> Result<Self> {
        with_error_label("from_padded", || {
            let (list_axis, width) = (integer_vector("lengths", lengths)?, common_axis(padded, axis)?);
            ensure!(list_axis.name != width.name, Axis, "the lengths must be along the lists, not along `{axis}`");
            leaves(padded, |_, leaf| {
                let fits = leaf.axes().contains(&list_axis) && leaf.axes().contains(&width);
                ensure!(fits, Axis, "{} must have {width} and the axis of the lengths, {list_axis}", leaf.ty());
                Ok(())
            })?;
            for (index, length) in concrete_values(lengths)?.enumerate() {
                let fits = (0..=width.size as i128).contains(&length);
                ensure!(fits, InvalidArgument, "length {index} is {length}, which is out of range for {width}");
            }
            let (lists, stride) =
                (capacity_for(list_axis.name, list_axis.size)?, width.name.sized(rounded_capacity(width.size)));
            let elements = width.name.sized(lists.size.saturating_mul(stride.size));
            capacity_for(elements.name, elements.size)?;
            let padded = tree_map(padded, |leaf| padded_to(&padded_to(leaf, stride, 0)?, lists, 0))?;
            let lengths = padded_to(lengths, lists, 0)?;
            fused_tree(|| {
                let content = tree_map(&padded, |leaf| leaf.reshaped(&[lists.name, stride.name], &[elements]))?;
                let (starts, lengths) =
                    (iota(lists, DType::I32)?.with(Binary::Mul, stride.size)?, positions(&lengths)?);
                let is_valid = lengths.le(size_scalar(width.size))?;
                let stops = is_valid.select(&(&starts + lengths)?, &starts.constant(MISSING)?)?;
                Self::with_valid_bounds(list_axis.size, content, elements, &starts, &stops)
            })
        })
    }

    /// Builds `len` lists over `content`. `bounds` returns their starts and stops, of any integer dtype and already
    /// padded to the capacity of the list axis.
    fn from_bounds(
        len: usize,
        content: &T,
        rows: Axis,
        bounds: impl FnOnce() -> Result<[NamedArray; 2]>,
    ) -> Result<Self> {
        let elements = capacity_for(rows.name, rows.size)?;
        let content = tree_map(content, |leaf| padded_to(leaf, elements, 0))?;
        fused_tree(|| {
            let [starts, stops] = bounds()?;
            Self::with_valid_bounds(len, content, rows, &positions(&starts)?, &positions(&stops)?)
        })
    }

    /// Builds `len` lists from i32 bounds. Traced bounds could not be checked on the host, so a list that is not within
    /// `rows` is marked as missing.
    fn with_valid_bounds(len: usize, content: T, rows: Axis, starts: &NamedArray, stops: &NamedArray) -> Result<Self> {
        let (lists, len) = (starts.axes()[0], size_scalar(len));
        let is_valid = ((starts.ge(starts.constant(0))? & starts.le(stops))? & stops.le(size_scalar(rows.size)))?;
        let present = (is_valid & prefix_mask(lists, &len))?;
        Self { list: lists.name, element: rows.name, len, starts: starts.clone(), stops: stops.clone(), content }
            .with_bounds(&present, starts, stops)
    }
}
