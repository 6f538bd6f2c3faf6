//! The devices of this process, and of the other hosts in its job.

use std::fmt;

use super::startup::{runtime, started};
use crate::error::Result;

/// One CPU, GPU or TPU device. It displays as `cpu:0` or `cuda:3`, or as `cuda:3 of host 1` if it belongs to another
/// host. See the example of [`to_device`](crate::devices::to_device).
// Local devices are numbered first, so on every host, number 0 is that host's first device.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Device(pub(crate) usize);

impl Device {
    /// The devices of this process, like `jax.local_devices()`. There is at least one, and new arrays are placed on the
    /// first. This starts XLA if necessary.
    ///
    /// # Errors
    /// - No plugin can be found, installed or loaded. The error lists every attempt.
    /// - An `AXTREE_*` environment variable has an invalid value.
    pub fn all() -> Result<Vec<Self>> {
        Ok((0..runtime()?.client.devices.len()).map(Self).collect())
    }

    /// The devices of all hosts of the [`Job`](crate::devices::Job), like `jax.devices()`. They are ordered by rank, in
    /// the same order on every host. It fails as [`all`](Self::all) does.
    pub fn of_all_hosts() -> Result<Vec<Self>> {
        let runtime = runtime()?;
        let mut devices: Vec<Self> = (0..runtime.ranks.len()).map(Self).collect();
        if !runtime.client.remote_devices.is_empty() {
            devices.sort_by_key(|device| (device.host(), runtime.client.description(device.0).id));
        }
        Ok(devices)
    }

    /// The device's position in [`Device::all`] on the host that it belongs to.
    pub fn index(&self) -> usize {
        let Some(runtime) = started().filter(|_| !self.is_local()) else { return self.0 };
        runtime.ranks[..self.0].iter().filter(|&&rank| rank == self.host()).count()
    }

    /// The rank of the host that the device belongs to.
    pub fn host(&self) -> usize {
        started().map_or(0, |runtime| runtime.ranks[self.0])
    }

    /// Whether the device belongs to this process.
    pub(crate) fn is_local(&self) -> bool {
        started().is_none_or(|runtime| self.0 < runtime.client.devices.len())
    }

    /// XLA's name for the device's platform, such as `cpu`, `cuda` or `tpu`.
    pub fn platform(&self) -> &'static str {
        started().map_or("device", |runtime| &runtime.client.platform)
    }

    /// The device's model, such as `NVIDIA H100 80GB HBM3`.
    pub fn kind(&self) -> &'static str {
        started().map_or("", |runtime| &runtime.client.description(self.0).kind)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.platform(), self.index())?;
        if self.is_local() { Ok(()) } else { write!(f, " of host {}", self.host()) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
