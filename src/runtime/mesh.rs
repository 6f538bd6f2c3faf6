//! Device meshes, and shardings, which map the names of array axes to the axes of a mesh.

use std::fmt;

use super::device::Device;
use super::mesh_order::device_order;
use super::placement::{Constraint, DeviceGrid, Split};
use super::startup::runtime;
use crate::axis::{Axes, Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err, list};
use crate::job::member;
use crate::pjrt::{Client, DeviceDescription};

/// A grid of devices with named axes, such as `data=4, model=2`. It is the counterpart of `jax.sharding.Mesh`.
///
/// ```
/// use axtree::devices::{Config, Device, Mesh, Platform};
///
/// Config::new().platform(Platform::Cpu).cpu_devices(4).apply()?;
/// let devices = Device::all()?;
/// let mesh = Mesh::new([("data", 2), ("model", 2)])?;
/// assert_eq!((mesh.size(), mesh.axes()[1].name()), (4, "model"));
/// assert_eq!(mesh.devices(), devices);
///
/// let chosen = [devices[3], devices[1]];
/// assert_eq!(Mesh::with_devices([("data", 2)], &chosen)?.devices(), chosen);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mesh(DeviceGrid);

impl Mesh {
    /// A mesh of the first devices, as many as the product of the axis sizes. In a [`Job`](crate::devices::Job), it
    /// takes the same number of devices from each host. See the example of [`Mesh`].
    ///
    /// The last axis gets the devices that are closest to each other, so it should be the axis that communicates most.
    /// It stays within one host if it fits. On a TPU, each axis follows a ring of neighbouring chips.
    ///
    /// # Errors
    /// - An axis name is repeated, or an axis has size 0.
    /// - There are too few devices, or the hosts of a job cannot each supply the same number.
    /// - XLA cannot start: see [`Device::all`].
    pub fn new(axes: impl Axes) -> Result<Self> {
        let client = runtime()?.client;
        if let Some(member) = member() {
            return Self::across_hosts(axes, member.hosts(), client);
        }
        let advice = if client.is_cpu() { "; for more, set AXTREE_CPU_DEVICES or `Config::cpu_devices`" } else { "" };
        Self::of_first_devices(axes, &client.devices.iter().map(|device| &**device).collect::<Vec<_>>(), None, advice)
    }

    fn across_hosts(axes: impl Axes, hosts: usize, client: &Client) -> Result<Self> {
        let ((axes, size), all) = (validated_axes(axes)?, Device::of_all_hosts()?);
        let equal_shares =
            all.chunk_by(|a, b| a.host() == b.host()).flat_map(|host_devices| host_devices.iter().take(size / hosts));
        let devices: Vec<Device> = if size == all.len() { all } else { equal_shares.copied().collect() };
        ensure!(
            devices.len() == size,
            Device,
            "the mesh [{}] needs {size} devices, which cannot come equally from {hosts} hosts that have {} in total; \
             for a mesh of this host's devices only, use `Mesh::with_devices` and `Device::all`",
            list(&axes),
            client.devices.len() + client.remote_devices.len()
        );
        let descriptions: Vec<_> = devices.iter().map(|device| client.description(device.0)).collect();
        let order = device_order(&axes.iter().map(Axis::size).collect::<Vec<_>>(), &descriptions);
        Ok(Self(DeviceGrid::new(axes, order.into_iter().map(|index| devices[index].0).collect(), None)))
    }

    /// A mesh of exactly `devices`, in row-major order. See the example of [`Mesh`].
    ///
    /// # Errors
    /// - An axis name is repeated, or an axis has size 0.
    /// - The number of devices is not the product of the axis sizes, or a device is listed twice.
    /// - Some devices belong to other hosts, but not every host has a device in the mesh.
    pub fn with_devices(axes: impl Axes, devices: &[Device]) -> Result<Self> {
        let (axes, size) = validated_axes(axes)?;
        ensure!(
            size == devices.len(),
            Device,
            "the mesh [{}] needs {size} devices, but was given {}",
            list(&axes),
            devices.len()
        );
        for (index, device) in devices.iter().enumerate() {
            ensure!(
                !devices[..index].contains(device),
                Device,
                "{device} is listed twice; the devices of a mesh must be distinct"
            );
        }
        let hosts = member().filter(|_| !devices.iter().all(Device::is_local)).map_or(0, |member| member.hosts());
        if let Some(rank) = (0..hosts).find(|&rank| devices.iter().all(|device| device.host() != rank)) {
            bail!(
                Device,
                "the mesh has no device of host {rank}; a mesh must have either only this host's devices, or devices \
                 of every host"
            );
        }
        Ok(Self(DeviceGrid::new(axes, devices.iter().map(|device| device.0).collect(), None)))
    }

    /// A mesh of the first of `devices`, which belong to `target` if it is given. `advice` ends the error if there are
    /// too few.
    pub(super) fn of_first_devices(
        axes: impl Axes,
        devices: &[&DeviceDescription],
        target: Option<String>,
        advice: &str,
    ) -> Result<Self> {
        let ((axes, size), available) = (validated_axes(axes)?, devices.len());
        ensure!(
            size <= available,
            Device,
            "the mesh [{}] needs {size} devices, but can use only {available}{advice}",
            list(&axes)
        );
        let order = device_order(&axes.iter().map(Axis::size).collect::<Vec<_>>(), &devices[..size]);
        Ok(Self(DeviceGrid::new(axes, order, target)))
    }

    /// The mesh's axes, outermost first.
    pub fn axes(&self) -> &[Axis] {
        &self.0.axes
    }

    /// The mesh's devices in row-major order, which shows the order that [`new`](Self::new) chose. The list is empty
    /// for the mesh of a [`Target`](super::Target).
    pub fn devices(&self) -> Vec<Device> {
        self.0.attached_devices().unwrap_or_default().iter().map(|&device| Device(device)).collect()
    }

    /// The number of devices.
    pub fn size(&self) -> usize {
        self.0.devices.len()
    }
}

/// The axes of a mesh, and its number of devices.
fn validated_axes(axes: impl Axes) -> Result<(Vec<Axis>, usize)> {
    let shape = Type::new(axes.into_list(), DType::U8).map_err(|error| error.context("mesh"))?;
    ensure!(
        shape.len() > 0,
        Axis,
        "the mesh [{}] has no devices; every axis needs a size of at least 1",
        list(shape.axes())
    );
    Ok((shape.axes().to_vec(), shape.len()))
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A [`Mesh`], with rules that say which array axes are sharded over which mesh axes. The rules match axes by name, so
/// one sharding serves every leaf of a tree.
///
/// ```
/// use axtree::devices::{Config, Mesh, Platform, Sharding, shard};
/// use axtree::prelude::*;
///
/// Config::new().platform(Platform::Cpu).cpu_devices(2).apply()?;
/// let sharding = Sharding::new(&Mesh::new([("data", 2)])?, [("batch", "data"), ("embed", "data")])?;
///
/// // Both axes of `x` map to `data`, and the earlier rule wins.
/// let x = shard(&NamedArray::placeholder([("batch", 8), ("embed", 4)], DType::F32)?, &sharding)?;
/// assert_eq!(x.shard_axes()?, [Axis::new("batch", 4), Axis::new("embed", 4)]);
/// // No rule names `mlp`, so it is not sharded.
/// let weights = shard(&NamedArray::placeholder([("embed", 4), ("mlp", 6)], DType::F32)?, &sharding)?;
/// assert_eq!(weights.shard_axes()?, [Axis::new("embed", 2), Axis::new("mlp", 6)]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sharding {
    grid: DeviceGrid,
    /// The name of an array axis and the position of a mesh axis, in order of precedence.
    rules: Vec<(Name, usize)>,
}

impl Sharding {
    /// Each pair in `mapping` names an array axis, and the mesh axis to shard it over. It is an error if the mesh has
    /// no such axis. See the example of [`Sharding`].
    ///
    /// An array axis that is in no pair is not sharded, and one that is in several pairs is sharded over all their mesh
    /// axes. If two axes of one array map to the same mesh axis, the earlier pair wins: with `[("batch", "data"),
    /// ("embed", "data")]`, activations are sharded by batch and weights by embed.
    pub fn new<'a>(mesh: &Mesh, mapping: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let rule = |(name, mesh_axis): (&str, &str)| {
            let axis = mesh.axes().iter().position(|axis| axis.name() == mesh_axis);
            let axis = axis.ok_or_else(|| err!(Axis, "no axis `{mesh_axis}` in the mesh [{}]", list(mesh.axes())))?;
            Ok((Name::new(name), axis))
        };
        Ok(Self { grid: mesh.0, rules: mapping.into_iter().map(rule).collect::<Result<_>>()? })
    }

    /// The mesh that this sharding refers to.
    pub fn mesh(&self) -> Mesh {
        Mesh(self.grid)
    }

    /// Applies the rules to an array of type `ty`.
    pub(crate) fn constraint(&self, ty: &Type) -> Constraint {
        let mut splits: Vec<(Name, Split)> = ty.names().map(|name| (name, Split::new())).collect();
        for &(name, axis) in &self.rules {
            let is_free = self.grid.axes[axis].size > 1 && splits.iter().all(|(_, split)| !split.contains(&axis));
            if let Some(dim) = ty.position(name).filter(|_| is_free) {
                splits[dim].1.push(axis);
            }
        }
        Constraint { grid: self.grid, splits }
    }
}

impl fmt::Debug for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.rules.iter().map(|&(name, axis)| format!("{name} along {}", self.grid.axes[axis].name));
        write!(f, "[{}] on {:?}", list(rules), self.grid)
    }
}
