//! Making lists from vectors, offsets, bounds and padded arrays.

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

/// A size that [`room_for`] has accepted, as an argument: a constant would compile for each value.
pub(super) fn count(size: usize) -> NamedArray {
    NamedArray::scalar(size as i32)
}

impl Ragged<NamedArray> {
    /// Copies nested vectors to the device. The axes are called `list` and `element`.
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
    /// List `i` holds the rows of `content` along `axis` from `offsets[i]` up to `offsets[i + 1]`.
    ///
    /// The offsets are integers of any type that never decrease, and need not start at 0 or reach
    /// the end. Their axis gives its name to that of the lists.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let offsets = NamedArray::from_slice(&[1u32, 3, 3, 4], [("event", 4)])?;
    /// let energy = NamedArray::from_slice(&[9, 1, 2, 3, 9], [("hit", 5)])?;
    /// let events = Ragged::from_offsets(&offsets, &energy, "hit")?;
    /// assert_eq!(events.to_vecs::<i32>()?, [vec![1, 2], vec![], vec![3]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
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

    /// List `i` holds the rows of `content` along `axis` from `starts[i]` up to `stops[i]`. The
    /// lists may overlap, leave gaps, and come in any order.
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

    /// List `i` holds the first `lengths[i]` entries along `axis` of row `i` of `padded`, whose
    /// leaves have both `axis` and the axis of `lengths`.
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

    /// `bounds` gives starts and stops of any integer type, at the capacity of the lists.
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

    /// Bounds that were traced are still unchecked, so a list that is not within `rows` is missing.
    fn bounded(len: usize, content: T, rows: Axis, starts: &NamedArray, stops: &NamedArray) -> Result<Self> {
        let (lists, len) = (starts.axes()[0], count(len));
        let sound = ((starts.ge(starts.constant(0))? & starts.le(stops))? & stops.le(count(rows.size)))?;
        let present = (sound & first(lists, &len))?;
        Self { list: lists.name, element: rows.name, len, starts: starts.clone(), stops: stops.clone(), content }
            .with_bounds(&present, starts, stops)
    }
}
