//! Devices, sharding by axis name, and the choice of XLA's plugin.
//!
//! With one device you need nothing from this module: the best plugin is found on first use. To use several devices,
//! [`shard`] the input trees. Every operation and transform then runs on the whole mesh, and XLA inserts the
//! collectives. A mesh can span the processes of a [`Job`].
//!
//! ```
//! use axtree::devices::{Config, Mesh, Platform, Sharding, shard};
//! use axtree::prelude::*;
//!
//! Config::new().platform(Platform::Cpu).cpu_devices(4).apply()?;
//! let by_batch = Sharding::new(&Mesh::new([("data", 4)])?, [("batch", "data")])?;
//! let x = shard(&NamedArray::arange(("batch", 8), DType::F32)?, &by_batch)?;
//! assert_eq!(x.square()?.shard_axes()?, [Axis::new("batch", 2)]);
//! assert_eq!(x.sum("batch")?.item::<f32>()?, 28.0);
//! # Ok::<(), axtree::Error>(())
//! ```

mod hosts;
mod report;

use std::collections::BTreeMap;

pub use hosts::{barrier, gather, host_count, host_rank, shard_parts};
pub use report::Report;

use crate::axis::Axis;
use crate::error::{Result, ensure};
pub use crate::job::Job;
use crate::origin::Origin;
pub use crate::pjrt::Collective;
use crate::runtime::Placement;
pub use crate::runtime::{Config, Device, Mesh, Platform, Sharding, Target};
use crate::trace::{NamedArray, is_tracing};
use crate::tree::{Tree, leaves, tree_map};

/// A copy of `tree` with every leaf unsharded on `device`. Leaves that are already there are not copied.
///
/// ```
/// use axtree::devices::{Config, Device, Platform, bytes_per_device, to_device};
/// use axtree::prelude::*;
///
/// Config::new().platform(Platform::Cpu).cpu_devices(2).apply()?;
/// let second = Device::all()?[1];
/// assert_eq!((second.platform(), second.index(), second.host()), ("cpu", 1, 0));
///
/// let x = to_device(&NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("i", 3)])?, second)?;
/// assert_eq!(x.devices(), [second]);
/// assert_eq!(bytes_per_device(&x)?[&second], 3 * 4);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - It is called inside a traced function, or `device` belongs to another host.
/// - A leaf is sharded across hosts, which needs [`gather`], or does not fit in the device's memory.
#[track_caller]
pub fn to_device<T: Tree>(tree: &T, device: Device) -> Result<T> {
    let _origin = Origin::enter_caller();
    ensure!(
        !is_tracing(),
        Device,
        "to_device: cannot be called inside a traced function, which runs on the devices of its arguments; move the \
         arguments instead"
    );
    ensure!(
        device.is_local(),
        Device,
        "to_device: {device} is not a local device; choose one of `Device::all`, or shard over a mesh of all hosts"
    );
    tree_map(tree, |leaf| leaf.moved(device.placement())).map_err(|error| error.context("to_device"))
}

/// A copy of `tree` with every leaf sharded over a mesh. See the example of [`Sharding`].
///
/// Inside [`jit`](crate::jit) it is a constraint, like `jax.lax.with_sharding_constraint`: the values have this
/// sharding at this point of the program. On placeholders it records the sharding that their values should have, for
/// [`checkpoint::load`](crate::checkpoint::load) and [`Lowered::compile_for`](crate::Lowered::compile_for).
///
/// On a mesh of several hosts, each host takes its shards from its local copy of a leaf, so the copies must be equal.
/// To supply different data on each host, use [`shard_parts`].
///
/// # Errors
/// - The size of an axis is not divisible by the number of devices that it is sharded over.
/// - The mesh is that of a [`Target`], and a leaf has values.
/// - A shard does not fit in its device's memory.
#[track_caller]
pub fn shard<T: Tree>(tree: &T, sharding: &Sharding) -> Result<T> {
    let _origin = Origin::enter_caller();
    let constraint = |leaf: &NamedArray| sharding.constraint(leaf.ty());
    leaves(tree, |_, leaf| constraint(leaf).check(leaf.ty()))
        .and_then(|()| tree_map(tree, |leaf| leaf.sharded(constraint(leaf))))
        .map_err(|error| error.context("shard"))
}

/// The bytes of memory that the leaves of `tree` occupy on each of this host's devices, as XLA reports them.
///
/// Leaves that share memory are counted once, and devices that hold nothing are omitted. See the example of
/// [`to_device`].
#[track_caller]
pub fn bytes_per_device(tree: &dyn Tree) -> Result<BTreeMap<Device, usize>> {
    let _origin = Origin::enter_caller();
    let (mut bytes, mut seen) = (BTreeMap::new(), rustc_hash::FxHashSet::default());
    leaves(tree, |_, leaf| {
        let Some(storage) = leaf.storage().filter(|&storage| seen.insert(std::ptr::from_ref(storage))) else {
            return Ok(());
        };
        for (device, buffer) in leaf.devices().into_iter().filter(Device::is_local).zip(&storage.buffers) {
            *bytes.entry(device).or_default() += buffer.size_on_device()?;
        }
        Ok(())
    })?;
    Ok(bytes)
}

impl NamedArray {
    /// The devices that hold the array, in the order of its mesh. The list is empty for a placeholder, a tracer, or a
    /// [`scalar`](Self::scalar), which stays on the host until it is used. See the example of [`to_device`].
    pub fn devices(&self) -> Vec<Device> {
        let devices = self.storage().and_then(|storage| Placement::devices(storage.placement).ok());
        devices.unwrap_or_default().iter().map(|&device| Device(device)).collect()
    }

    /// The axes of the shard that one device holds. For an unsharded array they are the array's axes. A tracer also
    /// reports its full axes, since XLA has yet to choose its sharding. See the example of [`Sharding`].
    #[track_caller]
    pub fn shard_axes(&self) -> Result<Vec<Axis>> {
        let _origin = Origin::enter_caller();
        let shard = self.placement().map(|placement| placement.shard_type(self.ty())).transpose()?;
        Ok(shard.as_ref().unwrap_or(self.ty()).axes().to_vec())
    }
}
