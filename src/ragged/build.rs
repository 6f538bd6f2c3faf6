//! Building ragged arrays from vectors, offsets, bounds and padded arrays.

use super::capacity::{lengthened, room_for, rounded};
use super::checks::{integer_vector, positions, visible};
use super::{MISSING, Ragged, element_axis, first, named};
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
pub(super) fn count(size: usize) -> NamedArray {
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
        named("from_vecs", || {
            let total = vectors.iter().fold(0usize, |total, list| total.saturating_add(list.as_ref().len()));
            let (lists, elements) =
                (room_for(Name::new("list"), vectors.len())?, room_for(Name::new("element"), total)?);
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
            let (len, starts, stops) = (count(vectors.len()), bounds(starts)?, bounds(stops)?);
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
        named("from_offsets", || {
            let along = integer_vector("offsets", offsets)?;
            ensure!(
                along.size > 0,
                InvalidArgument,
                "there are no offsets; n lists need n + 1 offsets, so pass a single offset for zero lists"
            );
            let rows = element_axis(content, axis, along.name)?;
            let mut previous = 0;
            for (index, offset) in visible(offsets)?.enumerate() {
                let inside = (0..=rows.size as i128).contains(&offset);
                ensure!(inside, InvalidArgument, "offset {index} is {offset}, which is out of range for {rows}");
                ensure!(
                    offset >= previous,
                    InvalidArgument,
                    "offset {index} is {offset}, but the one before is {previous}; offsets must not decrease"
                );
                previous = offset;
            }
            let lists = room_for(along.name, along.size - 1)?;
            let offsets = lengthened(offsets, lists.name.sized(lists.size + 1), 0)?;
            Self::from_bounds(along.size - 1, content, rows, || {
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
        named("from_starts_stops", || {
            let along = integer_vector("starts", starts)?;
            let alike = integer_vector("stops", stops)? == along;
            ensure!(
                alike,
                Axis,
                "the starts are {}, but the stops are {}; both must have the same axis",
                starts.ty(),
                stops.ty()
            );
            let rows = element_axis(content, axis, along.name)?;
            for (index, (start, stop)) in visible(starts)?.zip(visible(stops)?).enumerate() {
                ensure!(start <= stop, InvalidArgument, "list {index} starts at {start}, after its stop at {stop}");
                let inside = start >= 0 && stop <= rows.size as i128;
                ensure!(inside, InvalidArgument, "list {index} is {start}..{stop}, which is out of range for {rows}");
            }
            let lists = room_for(along.name, along.size)?;
            let bounds = [lengthened(starts, lists, 0)?, lengthened(stops, lists, 0)?];
            Self::from_bounds(along.size, content, rows, || Ok(bounds))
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
        named("from_padded", || {
            let (along, width) = (integer_vector("lengths", lengths)?, common_axis(padded, axis)?);
            ensure!(along.name != width.name, Axis, "the lengths must be along the lists, not along `{axis}`");
            leaves(padded, |_, leaf| {
                let fits = leaf.axes().contains(&along) && leaf.axes().contains(&width);
                ensure!(fits, Axis, "{} must have {width} and the axis of the lengths, {along}", leaf.ty());
                Ok(())
            })?;
            for (index, length) in visible(lengths)?.enumerate() {
                let fits = (0..=width.size as i128).contains(&length);
                ensure!(fits, InvalidArgument, "length {index} is {length}, which is out of range for {width}");
            }
            let (lists, stride) = (room_for(along.name, along.size)?, width.name.sized(rounded(width.size)));
            let elements = width.name.sized(lists.size.saturating_mul(stride.size));
            room_for(elements.name, elements.size)?;
            let padded = tree_map(padded, |leaf| lengthened(&lengthened(leaf, stride, 0)?, lists, 0))?;
            let lengths = lengthened(lengths, lists, 0)?;
            fused_tree(|| {
                let content = tree_map(&padded, |leaf| leaf.reshaped(&[lists.name, stride.name], &[elements]))?;
                let (starts, lengths) =
                    (iota(lists, DType::I32)?.with(Binary::Mul, stride.size)?, positions(&lengths)?);
                let sound = lengths.le(count(width.size))?;
                let stops = sound.select(&(&starts + lengths)?, &starts.constant(MISSING)?)?;
                Self::bounded(along.size, content, elements, &starts, &stops)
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
        let elements = room_for(rows.name, rows.size)?;
        let content = tree_map(content, |leaf| lengthened(leaf, elements, 0))?;
        fused_tree(|| {
            let [starts, stops] = bounds()?;
            Self::bounded(len, content, rows, &positions(&starts)?, &positions(&stops)?)
        })
    }

    /// Builds `len` lists from i32 bounds. Traced bounds could not be checked on the host, so a list that is not within
    /// `rows` is marked as missing.
    fn bounded(len: usize, content: T, rows: Axis, starts: &NamedArray, stops: &NamedArray) -> Result<Self> {
        let (lists, len) = (starts.axes()[0], count(len));
        let sound = ((starts.ge(starts.constant(0))? & starts.le(stops))? & stops.le(count(rows.size)))?;
        let present = (sound & first(lists, &len))?;
        Self { list: lists.name, element: rows.name, len, starts: starts.clone(), stops: stops.clone(), content }
            .with_bounds(&present, starts, stops)
    }
}
