//! Many named arrays in one allocation: [`Arena`] for recurrent and streaming models, and
//! [`pack`] for any tree.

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
use layout::{Hub, OrderedLayout, TimeAndBatch};

/// Named arrays that share one device allocation for each dtype, as a [`Layout`] arranges them.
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
/// Every change is made in place, inside [`jit`](crate::jit) and outside it, unless a clone still
/// holds the memory, or the dtype is bf16 and the device a CPU. What was read before never changes.
/// If a call fails, nothing has changed.
///
/// The leaves are the allocations, under the names of their dtypes, and an empty array, `sizes`.
#[derive(Clone, Debug, Tree)]
pub struct Arena {
    #[tree(static)]
    plan: Arc<OrderedLayout>,
    /// Its shape holds the time and batch sizes. As statics they would be left out of a
    /// checkpoint, which would then be read with the wrong ones.
    sizes: NamedArray,
    buffers: ArenaBuffers,
}

/// Not `time` and `batch`: resizing or mapping those in a larger tree would not move the entries.
const SIZES: [&str; 2] = ["arena_time", "arena_batch"];

fn marker(sizes: TimeAndBatch) -> Result<NamedArray> {
    let axes = [(SIZES[0], sizes.time), (SIZES[1], sizes.batch), ("none", 0)];
    NamedArray::from_slice::<f32>(&[], axes)
}

impl Arena {
    /// An arena of zeros, for `time` steps of `batch` sequences.
    #[track_caller]
    pub fn new(layout: &Layout, time: usize, batch: usize) -> Result<Self> {
        named("new", || {
            let (plan, sizes) = (Arc::new(layout.plan()), TimeAndBatch { time, batch });
            let mut buffers = ArenaBuffers::default();
            for dtype in plan.dtypes() {
                buffers.insert(dtype, NamedArray::zeros([flat(plan.total(dtype, sizes)?)], dtype)?);
            }
            Ok(Self { plan, sizes: marker(sizes)?, buffers })
        })
    }

    /// The number of steps, context aside.
    pub fn time(&self) -> usize {
        self.sizes.ty().find(SIZES[0]).map_or(0, |axis| axis.size)
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.sizes.ty().find(SIZES[1]).map_or(0, |axis| axis.size)
    }

    /// How many elements the allocation of `dtype` has room for.
    pub fn capacity(&self, dtype: DType) -> usize {
        self.buffers.get(dtype).map_or(0, NamedArray::size)
    }

    /// The paths of all entries, subtree by subtree.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.plan.entries.iter().map(|entry| entry.path.as_str())
    }

    /// Changes the time and batch sizes. The fixed forward entries keep their values, without
    /// leaving the device, and all else becomes zero. If the sizes are the same, nothing happens.
    ///
    /// Memory is allocated only when the new total exceeds the [`capacity`](Self::capacity).
    #[track_caller]
    pub fn resize(&mut self, time: usize, batch: usize) -> Result<()> {
        named("resize", || update(self, |arena| arena.set_sizes(TimeAndBatch { time, batch })))
    }

    fn set_sizes(&mut self, sizes: TimeAndBatch) -> Result<()> {
        if self.checked_sizes()? == sizes {
            return Ok(());
        }
        let (marker, mut patches, mut grown) = (marker(sizes)?, Vec::new(), Vec::new());
        for dtype in self.plan.dtypes() {
            let (buffer, total) = (self.buffers.get(dtype)?, self.plan.total(dtype, sizes)?);
            let kept = self.plan.hub(dtype, Hub::PARAMETERS, sizes).end;
            if total <= buffer.size() {
                patches.push(Patch::zeros(dtype, kept..buffer.size()));
                continue;
            }
            let rest = Type::new([flat(total - kept)], buffer.dtype())?;
            let longer = || concatenate(flat(0).name, &[&buffer.sliced(flat(kept), 0)?, &NamedArray::cleared(&rest)?]);
            grown.push((dtype, fused(longer)?));
        }
        self.buffers.patch(patches)?;
        grown.into_iter().for_each(|(dtype, buffer)| self.buffers.insert(dtype, buffer));
        self.sizes = marker;
        Ok(())
    }

    /// Sets all backward-only entries to zero, their context included.
    #[track_caller]
    pub fn clear_backward(&mut self) -> Result<()> {
        named("clear_backward", || self.clear(|hub| hub.backward))
    }

    fn clear(&mut self, chosen: impl Fn(Hub) -> bool) -> Result<()> {
        let (sizes, mut patches) = (self.checked_sizes()?, Vec::new());
        for dtype in self.plan.dtypes() {
            let hubs = Hub::ALL.into_iter().filter(|&hub| chosen(hub)).map(|hub| self.plan.hub(dtype, hub, sizes));
            patches.extend(buffers::joined(hubs).into_iter().map(|range| Patch::zeros(dtype, range)));
        }
        self.buffers.patch(patches)
    }

    /// Checks the shapes, which any tree function may have changed.
    fn checked_sizes(&self) -> Result<TimeAndBatch> {
        let [time, batch] = SIZES.map(|name| self.sizes.axis(name).map_err(|error| error.at("sizes")));
        let sizes = TimeAndBatch { time: time?.size, batch: batch?.size };
        for dtype in self.plan.dtypes() {
            let (size, total) = (self.buffers.get(dtype)?.size(), self.plan.total(dtype, sizes)?);
            ensure!(size >= total, Structure, "the {dtype} entries have {total} elements, but their buffer has {size}");
        }
        Ok(sizes)
    }
}

#[track_caller]
fn named<R>(name: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let _origin = Origin::enter_caller();
    work().map_err(|error| error.context(format_args!("Arena::{name}")))
}
