//! Meshes of devices, and the mapping of axis names onto a mesh.

use std::fmt;

use super::device::Device;
use super::mesh_order::arranged;
use super::placement::{Constraint, DeviceGrid, Split};
use super::startup::runtime;
use crate::axis::{Axes, Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err, list};
use crate::job::member;
use crate::pjrt::{Client, DeviceDescription};

/// Devices arranged along named axes, such as `data=4, model=2`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mesh(DeviceGrid);

impl Mesh {
    /// A mesh of the first devices, as many as `axes` take. In a [`Job`](crate::devices::Job) it takes equally many
    /// from each host.
    ///
    /// The last axis gets the devices that are nearest to each other, so it should be the one that communicates most.
    /// It stays inside a host if it fits there, and on a TPU each axis follows a ring of neighbouring chips.
    pub fn new(axes: impl Axes) -> Result<Self> {
        let client = runtime()?.client;
        if let Some(member) = member() {
            return Self::of_hosts(axes, member.hosts(), client);
        }
        let mend = if client.is_cpu() { "; AXTREE_CPU_DEVICES or `Config::cpu_devices` gives more" } else { "" };
        Self::of_first(axes, &client.devices.iter().map(|device| &**device).collect::<Vec<_>>(), None, mend)
    }

    fn of_hosts(axes: impl Axes, hosts: usize, client: &Client) -> Result<Self> {
        let ((axes, size), all) = (checked(axes)?, Device::of_all_hosts()?);
        let of_each = all.chunk_by(|a, b| a.host() == b.host()).flat_map(|own| own.iter().take(size / hosts));
        let devices: Vec<Device> = if size == all.len() { all } else { of_each.copied().collect() };
        ensure!(
            devices.len() == size,
            Device,
            "the mesh [{}] takes {size} devices, which cannot come equally from {hosts} hosts with {} in all; \
             `Mesh::with_devices` and `Device::all` make a mesh of this host's alone",
            list(&axes),
            client.devices.len() + client.others.len()
        );
        let described: Vec<_> = devices.iter().map(|device| client.description(device.0)).collect();
        let order = arranged(&axes.iter().map(Axis::size).collect::<Vec<_>>(), &described);
        Ok(Self(DeviceGrid::new(axes, order.into_iter().map(|index| devices[index].0).collect(), None)))
    }

    /// A mesh of exactly `devices`, in row-major order. They must all be this host's, or include some of every host's.
    pub fn with_devices(axes: impl Axes, devices: &[Device]) -> Result<Self> {
        let (axes, size) = checked(axes)?;
        ensure!(
            size == devices.len(),
            Device,
            "the mesh [{}] takes {size} devices, not {}",
            list(&axes),
            devices.len()
        );
        for (index, device) in devices.iter().enumerate() {
            ensure!(!devices[..index].contains(device), Device, "{device} would be in the mesh twice");
        }
        let hosts = member().filter(|_| !devices.iter().all(Device::is_here)).map_or(0, |member| member.hosts());
        if let Some(rank) = (0..hosts).find(|&rank| devices.iter().all(|device| device.host() != rank)) {
            bail!(Device, "the mesh has no device of host {rank}; a mesh must lie on this host alone, or on all hosts");
        }
        Ok(Self(DeviceGrid::new(axes, devices.iter().map(|device| device.0).collect(), None)))
    }

    pub(super) fn of_first(
        axes: impl Axes,
        devices: &[&DeviceDescription],
        target: Option<String>,
        mend: &str,
    ) -> Result<Self> {
        let ((axes, size), available) = (checked(axes)?, devices.len());
        ensure!(size <= available, Device, "the mesh [{}] takes {size} devices of {available}{mend}", list(&axes));
        let order = arranged(&axes.iter().map(Axis::size).collect::<Vec<_>>(), &devices[..size]);
        Ok(Self(DeviceGrid::new(axes, order, target)))
    }

    /// The axes, slowest first.
    pub fn axes(&self) -> &[Axis] {
        &self.0.axes
    }

    /// The devices, in row-major order. There are none in the mesh of a [`Target`](super::Target).
    pub fn devices(&self) -> Vec<Device> {
        self.0.present().unwrap_or_default().iter().map(|&device| Device(device)).collect()
    }

    /// The number of devices.
    pub fn size(&self) -> usize {
        self.0.devices.len()
    }
}

fn checked(axes: impl Axes) -> Result<(Vec<Axis>, usize)> {
    let shape = Type::new(axes.into_list(), DType::U8).map_err(|error| error.context("mesh"))?;
    ensure!(shape.len() > 0, Axis, "the mesh [{}] has no devices", list(shape.axes()));
    Ok((shape.axes().to_vec(), shape.len()))
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A [`Mesh`], and which axes of arrays are split along which of its axes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sharding {
    grid: DeviceGrid,
    rules: Vec<(Name, usize)>,
}

impl Sharding {
    /// Each pair of `mapping` names an axis of arrays, and an axis of the mesh to split it along.
    ///
    /// Axes with no pair are whole on every device. An axis with several is split along all of them.
    /// If an array has two axes that ask for one mesh axis, the earlier pair gets it: with
    /// `[("batch", "data"), ("embed", "data")]`, activations are split by batch and weights by embed.
    pub fn new<'a>(mesh: &Mesh, mapping: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let rule = |(name, along): (&str, &str)| {
            let axis = mesh.axes().iter().position(|axis| axis.name() == along);
            let axis = axis.ok_or_else(|| err!(Axis, "no axis `{along}` in the mesh [{}]", list(mesh.axes())))?;
            Ok((Name::new(name), axis))
        };
        Ok(Self { grid: mesh.0, rules: mapping.into_iter().map(rule).collect::<Result<_>>()? })
    }

    /// The mesh.
    pub fn mesh(&self) -> Mesh {
        Mesh(self.grid)
    }

    pub(crate) fn constraint(&self, ty: &Type) -> Constraint {
        let mut splits: Vec<(Name, Split)> = ty.names().map(|name| (name, Split::new())).collect();
        for &(name, axis) in &self.rules {
            let free = self.grid.axes[axis].size > 1 && splits.iter().all(|(_, split)| !split.contains(&axis));
            if let Some(dim) = ty.position(name).filter(|_| free) {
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
