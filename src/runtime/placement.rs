//! Where an array lies: on which grid of devices, and which block of it each one holds.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Mutex, PoisonError};

use smallvec::SmallVec;

use super::device::Device;
use super::region::Region;
use crate::axis::{Axis, Name, Type};
use crate::error::{Error, Result, ensure, err, list};

/// A value that is stored once for the process, and is copied and compared as a pointer.
pub(crate) struct Interned<T: 'static>(&'static T);

impl<T: PartialEq> Interned<T> {
    fn among(known: &Mutex<Vec<&'static T>>, value: T) -> Self {
        let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
        let found = known.iter().copied().find(|&known| *known == value);
        Self(found.unwrap_or_else(|| *known.push_mut(Box::leak(Box::new(value)))))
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

/// Devices in row-major order along named axes. A device alone has no axes.
pub(crate) type DeviceGrid = Interned<GridData>;

#[derive(PartialEq)]
pub(crate) struct GridData {
    pub axes: Vec<Axis>,
    /// Positions in the list of the client's devices, or of the target's.
    pub devices: Vec<usize>,
    /// The name of the target, if the devices are those of one.
    pub target: Option<String>,
    /// Those of the devices that are this host's, each after its index among all.
    here: Vec<(usize, usize)>,
}

/// The axes of a grid that an axis of an array is divided over, slowest first.
pub(crate) type Split = SmallVec<[usize; 2]>;

impl DeviceGrid {
    pub fn new(axes: Vec<Axis>, devices: Vec<usize>, target: Option<String>) -> Self {
        static GRIDS: Mutex<Vec<&GridData>> = Mutex::new(Vec::new());
        let is_here = |&(_, device): &(usize, usize)| target.is_none() && Device(device).is_here();
        let here = devices.iter().copied().enumerate().filter(is_here).collect();
        Self::among(&GRIDS, GridData { axes, devices, target, here })
    }

    pub fn positions(self) -> &'static [usize] {
        &self.0.devices
    }

    /// The devices, if they are here to hold arrays.
    pub fn present(self) -> Result<&'static [usize]> {
        ensure!(self.target.is_none(), Device, "{self:?} is not here; only shapes can be sharded over it");
        Ok(self.positions())
    }

    /// This host's devices, each after its index in the grid. An array has one buffer for each, in this order.
    pub fn here(self) -> Result<&'static [(usize, usize)]> {
        self.present().map(|_| &self.0.here[..])
    }

    /// Whether some of the devices are those of other hosts of the job.
    pub fn spans_hosts(self) -> bool {
        self.target.is_none() && self.0.here.len() < self.devices.len()
    }

    pub fn ways(self, split: &[usize]) -> usize {
        split.iter().map(|&axis| self.axes[axis].size).product()
    }

    /// The position along `axis` of the device at `index`.
    fn coordinate(self, index: usize, axis: usize) -> usize {
        index / self.axes[axis + 1..].iter().map(Axis::size).product::<usize>() % self.axes[axis].size
    }

    /// Which block the device at `index` holds of an axis with this `split`.
    pub fn block(self, split: &[usize], index: usize) -> usize {
        split.iter().fold(0, |block, &axis| block * self.axes[axis].size + self.coordinate(index, axis))
    }

    /// The error for two arrays that should lie together. `None` is the first device.
    pub fn mixed(self, ty: &Type, other: (&Type, Option<Self>)) -> Error {
        let place = other.1.map_or_else(|| Device(0).to_string(), |grid| format!("{grid:?}"));
        let mend = "move one of them with `devices::to_device` or `devices::shard`";
        err!(Device, "{ty} is on {self:?}, but {} is on {place}; {mend}", other.0)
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

/// A grid, and the split of each dimension of an array. It knows no names of the array's.
pub(crate) type Placement = Interned<PlacementData>;

#[derive(PartialEq)]
pub(crate) struct PlacementData {
    pub grid: DeviceGrid,
    /// Dimensions past the end are not split.
    splits: Vec<Split>,
}

impl Device {
    pub(crate) fn placement(self) -> Option<Placement> {
        let grid = || DeviceGrid::new(Vec::new(), vec![self.0], None);
        (self.0 != 0).then(|| Placement::whole(grid()))
    }
}

impl Placement {
    pub fn spread(grid: DeviceGrid, mut splits: Vec<Split>) -> Self {
        static PLACEMENTS: Mutex<Vec<&PlacementData>> = Mutex::new(Vec::new());
        while splits.pop_if(|split| split.is_empty()).is_some() {}
        Self::among(&PLACEMENTS, PlacementData { grid, splits })
    }

    /// All of the array on every device.
    pub fn whole(grid: DeviceGrid) -> Self {
        Self::spread(grid, Vec::new())
    }

    /// The array cut along `dim` into one block for each device, in their order.
    pub fn slabs(grid: DeviceGrid, dim: usize) -> Self {
        let mut splits = vec![Split::new(); dim];
        splits.push((0..grid.axes.len()).filter(|&axis| grid.axes[axis].size > 1).collect());
        Self::spread(grid, splits)
    }

    pub fn devices(placement: Option<Self>) -> Result<&'static [usize]> {
        placement.map_or(Ok(&[0]), |placement| placement.grid.present())
    }

    pub fn split(self, dim: usize) -> &'static [usize] {
        self.0.splits.get(dim).map_or(&[], |split| split)
    }

    /// The number of distinct blocks.
    pub fn shards(self) -> usize {
        self.splits.iter().map(|split| self.grid.ways(split)).product()
    }

    /// The type of one device's block of a `ty`.
    pub fn share(self, ty: &Type) -> Result<Type> {
        let share = |(dim, axis): (usize, &Axis)| axis.name.sized(axis.size / self.grid.ways(self.split(dim)));
        Type::new(ty.axes().iter().enumerate().map(share), ty.dtype())
    }

    /// Which of the distinct blocks the device at `index` holds.
    pub fn block(self, index: usize) -> usize {
        self.splits.iter().fold(0, |block, split| block * self.grid.ways(split) + self.grid.block(split, index))
    }

    /// Where to read each distinct block of a `ty`: the number of a buffer, and the index of its device in the grid.
    pub fn blocks_here(self, ty: &Type) -> Result<Vec<(usize, usize)>> {
        let mut blocks = vec![None; self.shards()];
        for (buffer, &(index, _)) in self.grid.here()?.iter().enumerate() {
            blocks[self.block(index)].get_or_insert((buffer, index));
        }
        let blocks: Vec<_> = blocks.into_iter().flatten().collect();
        ensure!(
            blocks.len() == self.shards(),
            Device,
            "{ty} is spread over several hosts, and this one holds {} of its {} shards; call `devices::gather` on \
             every host, and read what that returns",
            blocks.len(),
            self.shards()
        );
        Ok(blocks)
    }

    /// The elements of a `ty` that the device at `index` holds.
    pub fn region(self, ty: &Type, index: usize) -> Region {
        let range = |(dim, axis): (usize, &Axis)| {
            let (size, block) = (axis.size / self.grid.ways(self.split(dim)), self.grid.block(self.split(dim), index));
            block * size..(block + 1) * size
        };
        Region { ranges: ty.axes().iter().enumerate().map(range).collect() }
    }

    /// The block of the device at `index`, as runs of the bytes of a row-major `ty`: their one
    /// length, and their offsets in order.
    pub fn runs(self, ty: &Type, index: usize) -> (usize, impl Iterator<Item = usize>) {
        self.region(ty, index).runs(ty)
    }
}

/// A placement by axis name. An axis that it does not name, such as that of a `vmap` around it,
/// may lie in any way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Constraint {
    pub grid: DeviceGrid,
    pub splits: Vec<(Name, Split)>,
}

impl Constraint {
    /// How a `ty` at `placement` lies.
    pub fn of(ty: &Type, placement: Placement) -> Self {
        let splits = ty.names().enumerate().map(|(dim, name)| (name, placement.split(dim).into())).collect();
        Self { grid: placement.grid, splits }
    }

    pub fn split(&self, name: Name) -> Option<&Split> {
        self.splits.iter().find(|known| known.0 == name).map(|known| &known.1)
    }

    pub fn check(&self, ty: &Type) -> Result<()> {
        for axis in ty.axes() {
            let Some(split) = self.split(axis.name) else { continue };
            let ways = self.grid.ways(split);
            ensure!(
                axis.size.is_multiple_of(ways),
                Axis,
                "{axis} of {ty} does not divide among the {ways} devices along `{}`; pad it to {}, as with \
                 `resize_axis`",
                list(split.iter().map(|&axis| self.grid.axes[axis].name)),
                axis.size.next_multiple_of(ways)
            );
        }
        Ok(())
    }

    pub fn placement(&self, ty: &Type) -> Result<Placement> {
        self.check(ty)?;
        let split = |name| self.split(name).filter(|_| ty.len() > 0).cloned().unwrap_or_default();
        Ok(Placement::spread(self.grid, ty.names().map(split).collect()))
    }
}
