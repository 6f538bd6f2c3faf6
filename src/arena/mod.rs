//! Many named arrays in one allocation: [`Arena`] for recurrent and streaming models, and [`pack`] for any tree.

mod access;
mod buffers;
mod context;
mod layout;
mod pack;

pub use context::Context;
pub use layout::{Kind, Layout};
pub use pack::{Packed, pack};

use std::sync::Arc;

use crate::Tree;
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, fused};
use crate::tree::update;
use buffers::{ArenaBuffers, Patch, flat};
use layout::{ArenaRegion, OrderedLayout, TimeAndBatch};

/// Named arrays that share one device buffer for each dtype, arranged by a [`Layout`].
///
/// ```
/// use axtree::arena::{Arena, Kind, Layout};
/// use axtree::prelude::*;
///
/// let hidden = NamedArray::placeholder([("hidden", 2)], DType::F32)?;
/// let layout = Layout::new().add("bias", Kind::fixed(), &hidden)?.add("state", Kind::time(1), &hidden)?;
/// let mut arena = Arena::new(&layout, 5, 3)?;
/// arena.write("bias", &NamedArray::from_slice(&[1.0f32, 2.0], [("hidden", 2)])?)?;
/// arena.resize(4, 2)?;
/// assert_eq!(arena.read("bias")?.to_vec::<f32>()?, [1.0, 2.0]);
/// assert_eq!(format!("{:?}", arena.read("state")?), "f32[time=4, batch=2, hidden=2]");
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// Every change is made in place, both inside and outside [`jit`](crate::jit). The exceptions are a buffer that a clone
/// of the arena still shares, and bf16 on the CPU. An array that was read earlier never changes. If a call fails, the
/// arena is unchanged.
///
/// As a tree, an arena has one leaf for each buffer, named after its dtype, and an empty array called `sizes`.
#[derive(Clone, Debug, Tree)]
pub struct Arena {
    #[tree(static)]
    plan: Arc<OrderedLayout>,
    /// An empty array whose shape records the time and batch sizes. A checkpoint does not store static fields, so if
    /// the sizes were static it would be loaded with the wrong ones.
    sizes: NamedArray,
    buffers: ArenaBuffers,
}

/// The axes of [`Arena::sizes`]. They are not called `time` and `batch`, because resizing or mapping those axes in an
/// enclosing tree would change the sizes without moving the entries.
const SIZE_AXES: [&str; 2] = ["arena_time", "arena_batch"];

/// The empty array that records `sizes` in its shape.
fn sizes_marker(sizes: TimeAndBatch) -> Result<NamedArray> {
    let axes = [(SIZE_AXES[0], sizes.time), (SIZE_AXES[1], sizes.batch), ("none", 0)];
    NamedArray::from_slice::<f32>(&[], axes)
}

impl Arena {
    /// An arena filled with zeros, for `time` steps of `batch` sequences. See the example of [`Arena`].
    ///
    /// # Errors
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the buffers do not fit on the device.
    #[track_caller]
    pub fn new(layout: &Layout, time: usize, batch: usize) -> Result<Self> {
        with_error_label("new", || {
            let (plan, sizes) = (Arc::new(layout.plan()), TimeAndBatch { time, batch });
            let mut buffers = ArenaBuffers::default();
            for dtype in plan.dtypes() {
                buffers.insert(dtype, NamedArray::zeros([flat(plan.total(dtype, sizes)?)], dtype)?);
            }
            Ok(Self { plan, sizes: sizes_marker(sizes)?, buffers })
        })
    }

    /// The number of time steps, not counting context rows.
    pub fn time(&self) -> usize {
        self.sizes.ty().find(SIZE_AXES[0]).map_or(0, |axis| axis.size)
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.sizes.ty().find(SIZE_AXES[1]).map_or(0, |axis| axis.size)
    }

    /// The number of elements that the buffer for `dtype` can hold, or 0 if there is no such buffer.
    pub fn capacity(&self, dtype: DType) -> usize {
        self.buffers.get(dtype).map_or(0, NamedArray::size)
    }

    /// The paths of all entries, with the entries of each subtree next to each other.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.plan.entries.iter().map(|entry| entry.path.as_str())
    }

    /// Changes the time and batch sizes. Entries of [`Kind::fixed`] that are not backward entries keep their values and
    /// stay on the device. All other entries become zero. If the sizes are unchanged, this does nothing. See the
    /// example of [`Arena`].
    ///
    /// Memory is allocated only if the new total size exceeds the [`capacity`](Self::capacity).
    ///
    /// # Errors
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the larger buffers do not fit on the device.
    /// - [`Structure`](crate::ErrorKind::Structure) if a tree function has changed the shape of a buffer.
    #[track_caller]
    pub fn resize(&mut self, time: usize, batch: usize) -> Result<()> {
        with_error_label("resize", || update(self, |arena| arena.set_sizes(TimeAndBatch { time, batch })))
    }

    fn set_sizes(&mut self, sizes: TimeAndBatch) -> Result<()> {
        if self.checked_sizes()? == sizes {
            return Ok(());
        }
        let (marker, mut patches, mut grown) = (sizes_marker(sizes)?, Vec::new(), Vec::new());
        for dtype in self.plan.dtypes() {
            let (buffer, total) = (self.buffers.get(dtype)?, self.plan.total(dtype, sizes)?);
            let parameters_end = self.plan.region(dtype, ArenaRegion::PARAMETERS, sizes).end;
            if total <= buffer.size() {
                patches.push(Patch::zeros(dtype, parameters_end..buffer.size()));
                continue;
            }
            let added = Type::new([flat(total - parameters_end)], buffer.dtype())?;
            let grow = || {
                concatenate(flat(0).name, &[&buffer.sliced(flat(parameters_end), 0)?, &NamedArray::cleared(&added)?])
            };
            grown.push((dtype, fused(grow)?));
        }
        self.buffers.patch(patches)?;
        grown.into_iter().for_each(|(dtype, buffer)| self.buffers.insert(dtype, buffer));
        self.sizes = marker;
        Ok(())
    }

    /// Sets all entries of a [backward](Kind::backward) kind to zero, including their context rows. See the example of
    /// [`read`](Self::read).
    #[track_caller]
    pub fn clear_backward(&mut self) -> Result<()> {
        with_error_label("clear_backward", || self.clear(|region| region.backward))
    }

    /// Zeroes the regions that `chosen` accepts, in every buffer.
    fn clear(&mut self, chosen: impl Fn(ArenaRegion) -> bool) -> Result<()> {
        let (sizes, mut patches) = (self.checked_sizes()?, Vec::new());
        for dtype in self.plan.dtypes() {
            let regions = ArenaRegion::ALL
                .into_iter()
                .filter(|&region| chosen(region))
                .map(|region| self.plan.region(dtype, region, sizes));
            patches.extend(buffers::merge_adjacent(regions).into_iter().map(|range| Patch::zeros(dtype, range)));
        }
        self.buffers.patch(patches)
    }

    /// The time and batch sizes. This also validates the shapes of the leaves, which any tree function may have
    /// changed.
    fn checked_sizes(&self) -> Result<TimeAndBatch> {
        let [time, batch] = SIZE_AXES.map(|name| self.sizes.axis(name).map_err(|error| error.at("sizes")));
        let sizes = TimeAndBatch { time: time?.size, batch: batch?.size };
        for dtype in self.plan.dtypes() {
            let (size, total) = (self.buffers.get(dtype)?.size(), self.plan.total(dtype, sizes)?);
            ensure!(size >= total, Structure, "the {dtype} entries have {total} elements, but their buffer has {size}");
        }
        Ok(sizes)
    }
}

/// Runs `work`, and labels any error with the method's `name` and the caller's line.
#[track_caller]
fn with_error_label<R>(name: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    work().map_err(|error| error.context(format_args!("Arena::{name}")))
}
