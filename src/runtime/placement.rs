//! Where an array is placed: on which grid of devices, and which block of the array each device holds.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Mutex, PoisonError};

use smallvec::SmallVec;

use super::device::Device;
use super::region::Region;
use crate::axis::{Axis, Name, Type};
use crate::error::{Error, Result, ensure, err, list};

/// A value that is stored once for the life of the process, so that it can be copied and compared as a pointer.
pub(crate) struct Interned<T: 'static>(&'static T);

impl<T: PartialEq> Interned<T> {
    fn intern(table: &Mutex<Vec<&'static T>>, value: T) -> Self {
        let mut table = table.lock().unwrap_or_else(PoisonError::into_inner);
        let existing = table.iter().copied().find(|&entry| *entry == value);
        Self(existing.unwrap_or_else(|| *table.push_mut(Box::leak(Box::new(value)))))
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Interned<T> {}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl<T> Deref for Interned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

/// The internal form of a mesh: devices in row-major order along named axes. A single device is a grid with no axes.
pub(crate) type DeviceGrid = Interned<GridData>;

#[derive(PartialEq)]
pub(crate) struct GridData {
    pub axes: Vec<Axis>,
    /// Indices into the client's devices or, if there is a target, into the target's devices.
    pub devices: Vec<usize>,
    /// The name of the compile-only target that the devices belong to, if any.
    pub target: Option<String>,
    /// The devices that belong to this host.
    local_devices: Vec<LocalDevice>,
}

/// A device of a grid that belongs to this host.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LocalDevice {
    /// The device's row-major position in the grid.
    pub index: usize,
    /// The device's index among the client's devices.
    pub device: usize,
}

/// The grid axes that one array axis is sharded over, outermost first. It is empty if the array axis is not sharded.
pub(crate) type Split = SmallVec<[usize; 2]>;

impl DeviceGrid {
    pub fn new(axes: Vec<Axis>, devices: Vec<usize>, target: Option<String>) -> Self {
        static GRIDS: Mutex<Vec<&GridData>> = Mutex::new(Vec::new());
        let all_devices = devices.iter().enumerate().map(|(index, &device)| LocalDevice { index, device });
        let local_devices = all_devices.filter(|entry| target.is_none() && Device(entry.device).is_local()).collect();
        Self::intern(&GRIDS, GridData { axes, devices, target, local_devices })
    }

    /// The grid's devices, which may be those of a compile-only target.
    pub fn device_indices(self) -> &'static [usize] {
        &self.0.devices
    }

    /// The grid's devices, or an error if they belong to a compile-only target and so cannot hold arrays.
    pub fn attached_devices(self) -> Result<&'static [usize]> {
        ensure!(
            self.target.is_none(),
            Device,
            "{self:?} is compile-only and cannot hold values; only placeholders can be sharded over it"
        );
        Ok(self.device_indices())
    }

    /// This host's devices in the grid. An array has one buffer for each of them, in this order.
    pub fn local_devices(self) -> Result<&'static [LocalDevice]> {
        self.attached_devices().map(|_| &self.0.local_devices[..])
    }

    /// Whether some of the devices belong to other hosts of the job.
    pub fn spans_hosts(self) -> bool {
        self.target.is_none() && self.local_devices.len() < self.devices.len()
    }

    /// The number of blocks that `split` divides an array axis into.
    pub fn block_count(self, split: &[usize]) -> usize {
        split.iter().map(|&axis| self.axes[axis].size).product()
    }

    /// The coordinate along the grid's `axis` of the device at `index`.
    fn coordinate(self, index: usize, axis: usize) -> usize {
        index / self.axes[axis + 1..].iter().map(Axis::size).product::<usize>() % self.axes[axis].size
    }

    /// Which block of an array axis with this `split` the device at `index` holds.
    pub fn block(self, split: &[usize], index: usize) -> usize {
        split.iter().fold(0, |block, &axis| block * self.axes[axis].size + self.coordinate(index, axis))
    }

    /// The error for an array of type `ty` on this grid that is combined with an array on another grid. A grid of
    /// `None` means the first device.
    pub fn mismatch_error(self, ty: &Type, (other_ty, other_grid): (&Type, Option<Self>)) -> Error {
        let other_place = other_grid.map_or_else(|| Device(0).to_string(), |grid| format!("{grid:?}"));
        let advice = "move one of them with `devices::to_device` or `devices::shard`";
        err!(Device, "{ty} is on {self:?}, but {other_ty} is on {other_place}; {advice}")
    }
}

impl fmt::Debug for DeviceGrid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = match &self.target {
            Some(target) => target.clone(),
            None if self.spans_hosts() => "all hosts".into(),
            None => list(self.devices.iter().map(|&device| Device(device))),
        };
        if self.axes.is_empty() {
            f.write_str(&devices)
        } else {
            write!(f, "the mesh [{}] of {devices}", list(&self.axes))
        }
    }
}

/// A grid, and how each dimension of an array is sharded over it. It refers to dimensions by position, not by name.
///
/// Throughout the crate, an `Option<Placement>` of `None` means unsharded on the first device.
pub(crate) type Placement = Interned<PlacementData>;

#[derive(PartialEq)]
pub(crate) struct PlacementData {
    pub grid: DeviceGrid,
    /// One for each dimension. Dimensions past the end are not sharded.
    splits: Vec<Split>,
}

impl Device {
    /// The placement of an unsharded array on this device.
    pub(crate) fn placement(self) -> Option<Placement> {
        let grid = || DeviceGrid::new(Vec::new(), vec![self.0], None);
        (self.0 != 0).then(|| Placement::replicated(grid()))
    }
}

impl Placement {
    /// The array with each dimension sharded as `splits` says.
    pub fn sharded(grid: DeviceGrid, mut splits: Vec<Split>) -> Self {
        static PLACEMENTS: Mutex<Vec<&PlacementData>> = Mutex::new(Vec::new());
        while splits.pop_if(|split| split.is_empty()).is_some() {}
        Self::intern(&PLACEMENTS, PlacementData { grid, splits })
    }

    /// The array replicated on every device.
    pub fn replicated(grid: DeviceGrid) -> Self {
        Self::sharded(grid, Vec::new())
    }

    /// The array sharded along `dim` alone, into one block for each device, in the order of the devices.
    pub fn slabs(grid: DeviceGrid, dim: usize) -> Self {
        let mut splits = vec![Split::new(); dim];
        splits.push((0..grid.axes.len()).filter(|&axis| grid.axes[axis].size > 1).collect());
        Self::sharded(grid, splits)
    }

    /// The devices of all hosts that hold an array with this placement.
    pub fn devices(placement: Option<Self>) -> Result<&'static [usize]> {
        placement.map_or(Ok(&[0]), |placement| placement.grid.attached_devices())
    }

    /// This host's devices that hold an array with this placement, in the order of its buffers.
    pub fn local_devices(placement: Option<Self>) -> Result<&'static [LocalDevice]> {
        placement.map_or(Ok(&[LocalDevice { index: 0, device: 0 }]), |placement| placement.grid.local_devices())
    }

    /// How the dimension `dim` is sharded.
    pub fn split(self, dim: usize) -> &'static [usize] {
        self.0.splits.get(dim).map_or(&[], |split| split)
    }

    /// The number of distinct shards. Replicas of a shard count once.
    pub fn shards(self) -> usize {
        self.splits.iter().map(|split| self.grid.block_count(split)).product()
    }

    /// The type of one shard of an array of type `ty`.
    pub fn shard_type(self, ty: &Type) -> Result<Type> {
        let shard_axis =
            |(dim, axis): (usize, &Axis)| axis.name.sized(axis.size / self.grid.block_count(self.split(dim)));
        Type::new(ty.axes().iter().enumerate().map(shard_axis), ty.dtype())
    }

    /// Which of the distinct shards the device at `index` holds.
    pub fn block(self, index: usize) -> usize {
        self.splits.iter().fold(0, |block, split| block * self.grid.block_count(split) + self.grid.block(split, index))
    }

    /// For each distinct shard of an array of type `ty`, a local buffer that holds it, as the buffer's index and its
    /// device's position in the grid. It is an error if only other hosts hold some shard.
    pub fn local_shards(self, ty: &Type) -> Result<Vec<(usize, usize)>> {
        let mut blocks = vec![None; self.shards()];
        for (buffer, local) in self.grid.local_devices()?.iter().enumerate() {
            blocks[self.block(local.index)].get_or_insert((buffer, local.index));
        }
        let blocks: Vec<_> = blocks.into_iter().flatten().collect();
        ensure!(
            blocks.len() == self.shards(),
            Device,
            "cannot read {ty}: it is sharded across several hosts, and this host holds only {} of its {} shards; call \
             `devices::gather` on every host, and read the result",
            blocks.len(),
            self.shards()
        );
        Ok(blocks)
    }

    /// The elements of an array of type `ty` that the device at `index` holds.
    pub fn region(self, ty: &Type, index: usize) -> Region {
        let range = |(dim, axis): (usize, &Axis)| {
            let (size, block) =
                (axis.size / self.grid.block_count(self.split(dim)), self.grid.block(self.split(dim), index));
            block * size..(block + 1) * size
        };
        Region { ranges: ty.axes().iter().enumerate().map(range).collect() }
    }

    /// The shard of the device at `index`, as contiguous runs of the array's bytes. See [`Region::runs`].
    pub fn runs(self, ty: &Type, index: usize) -> (usize, impl Iterator<Item = usize>) {
        self.region(ty, index).runs(ty)
    }
}

/// A sharding constraint: a placement that refers to axes by name. An axis that it does not name, such as the axis of
/// an enclosing `vmap`, may be sharded in any way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Constraint {
    pub grid: DeviceGrid,
    pub splits: Vec<(Name, Split)>,
}

impl Constraint {
    /// The constraint that describes an array of type `ty` with this `placement`.
    pub fn of(ty: &Type, placement: Placement) -> Self {
        let splits = ty.names().enumerate().map(|(dim, name)| (name, placement.split(dim).into())).collect();
        Self { grid: placement.grid, splits }
    }

    /// How the axis `name` is sharded, or `None` if it is unconstrained.
    pub fn split(&self, name: Name) -> Option<&Split> {
        self.splits.iter().find(|(axis, _)| *axis == name).map(|(_, split)| split)
    }

    /// Checks that each sharded axis of `ty` is divisible by its number of blocks.
    pub fn check(&self, ty: &Type) -> Result<()> {
        for axis in ty.axes() {
            let Some(split) = self.split(axis.name) else { continue };
            let block_count = self.grid.block_count(split);
            ensure!(
                axis.size.is_multiple_of(block_count),
                Axis,
                "cannot shard {axis} of {ty}: its size is not divisible by the {block_count} devices along `{}`; \
                 pad it to {}, for example with `resize_axis`",
                list(split.iter().map(|&axis| self.grid.axes[axis].name)),
                axis.size.next_multiple_of(block_count)
            );
        }
        Ok(())
    }

    /// The placement of an array of type `ty` under this constraint. An empty array is replicated.
    pub fn placement(&self, ty: &Type) -> Result<Placement> {
        self.check(ty)?;
        let split = |name| self.split(name).filter(|_| ty.len() > 0).cloned().unwrap_or_default();
        Ok(Placement::sharded(self.grid, ty.names().map(split).collect()))
    }
}
