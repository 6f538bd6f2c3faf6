//! The choices that are made before XLA starts.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::settings;
use crate::error::{Error, Result, ensure, err};
use crate::job::{Job, member};
use crate::pjrt::OptionValue;

/// A kind of hardware that XLA has a plugin for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Platform {
    /// The host's processors.
    Cpu,
    /// NVIDIA's GPUs.
    Cuda,
    /// Google's TPUs.
    Tpu,
}

impl Platform {
    pub(super) const ALL: [Self; 3] = [Self::Cuda, Self::Tpu, Self::Cpu];
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Tpu => "tpu",
        })
    }
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|platform| name.eq_ignore_ascii_case(&platform.to_string()));
        known.ok_or_else(|| err!(InvalidArgument, "no platform `{name}`; there are cpu, cuda and tpu"))
    }
}

/// Which XLA to use, and how. What is not set here is read from the `AXTREE_*` variables.
///
/// ```
/// use axtree::devices::{Config, Device, Platform};
///
/// Config::new().platform(Platform::Cpu).cpu_devices(2).apply()?;
/// assert_eq!(Device::all()?.len(), 2);
/// assert!(Config::new().cpu_devices(4).apply().is_err());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a configuration does nothing until it is applied"]
pub struct Config {
    pub(super) plugin: Option<PathBuf>,
    pub(super) platform: Option<Platform>,
    pub(super) folders: Vec<PathBuf>,
    pub(super) fallback: Option<bool>,
    cpu_devices: Option<usize>,
    gpu_memory_fraction: Option<f32>,
    pub(super) job: Option<Job>,
    /// This host's share of its machine's GPUs, once it has joined a job. `None` is all of them.
    pub(super) gpus: Option<Vec<i64>>,
}

impl Config {
    /// No choices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads this PJRT plugin, and tries nothing else.
    pub fn plugin(mut self, library: impl Into<PathBuf>) -> Self {
        self.plugin = Some(library.into());
        self
    }

    /// Uses this platform, and no other, whatever hardware is seen.
    pub fn platform(mut self, platform: Platform) -> Self {
        self.platform = Some(platform);
        self
    }

    /// Adds a folder to those that are searched first. It holds a plugin's library, or its unpacked wheel.
    pub fn search_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// Whether to go on with the CPU, after a warning, beside a GPU or TPU that can't be used. The
    /// default is to.
    pub fn fallback(mut self, allowed: bool) -> Self {
        self.fallback = Some(allowed);
        self
    }

    /// Presents the CPU as this many devices, to try sharding on. The default is one.
    pub fn cpu_devices(mut self, count: usize) -> Self {
        self.cpu_devices = Some(count);
        self
    }

    /// Takes this share of each GPU's memory at the start, and never more. By default memory is
    /// taken as it is needed.
    pub fn gpu_memory_fraction(mut self, fraction: f32) -> Self {
        self.gpu_memory_fraction = Some(fraction);
        self
    }

    /// Makes this process one host of `job`, so that a [`Mesh`](super::Mesh) spans the devices of all. If there are
    /// other hosts, [`apply`](Self::apply) waits for them and starts XLA.
    pub fn join(mut self, job: Job) -> Self {
        self.job = Some(job);
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        // Each device has threads of its own.
        const MOST_CPU_DEVICES: usize = 256;
        let count = self.cpu_device_count();
        let fits = (1..=MOST_CPU_DEVICES).contains(&count);
        ensure!(fits, InvalidArgument, "the number of CPU devices must be from 1 to {MOST_CPU_DEVICES}, not {count}");
        let fraction = self.gpu_memory_fraction.unwrap_or(1.0);
        let fits = fraction > 0.0 && fraction <= 1.0;
        ensure!(fits, InvalidArgument, "the fraction of GPU memory must be above 0 and at most 1, not {fraction}");
        Ok(())
    }

    pub(super) fn with_environment(&self) -> Result<Self> {
        let config = Self {
            plugin: self.plugin.clone().or_else(settings::plugin),
            platform: self.platform.or(settings::parsed("AXTREE_PLATFORM", "cpu, cuda or tpu")?),
            folders: [self.folders.clone(), settings::plugin_folders()].concat(),
            fallback: self.fallback.or(settings::flag("AXTREE_FALLBACK")),
            cpu_devices: self.cpu_devices.or(settings::parsed("AXTREE_CPU_DEVICES", "a whole number")?),
            gpu_memory_fraction: self
                .gpu_memory_fraction
                .or(settings::parsed("AXTREE_GPU_MEMORY_FRACTION", "a number")?),
            ..self.clone()
        };
        config.check().map(|()| config)
    }

    pub(super) fn cpu_device_count(&self) -> usize {
        self.cpu_devices.unwrap_or(1)
    }

    pub(super) fn client_settings(&self, platform: Platform) -> Vec<(&'static str, OptionValue)> {
        match platform {
            Platform::Cpu => vec![("cpu_device_count", OptionValue::Integer(self.cpu_device_count() as i64))],
            Platform::Cuda => vec![
                ("preallocate", OptionValue::Flag(self.gpu_memory_fraction.is_some())),
                // XLA's own limit is three quarters. The rest here is for cuBLAS, cuDNN and NCCL.
                ("memory_fraction", OptionValue::Float(self.gpu_memory_fraction.unwrap_or(0.9))),
            ],
            Platform::Tpu => Vec::new(),
        }
    }

    /// What a client needs besides, if this process has joined a job. A TPU finds its own place in its slice.
    pub(super) fn job_settings(&self, platform: Option<Platform>) -> Vec<(&'static str, OptionValue)> {
        let Some(member) = member().filter(|_| platform != Some(Platform::Tpu)) else { return Vec::new() };
        let place = [("node_id", member.rank()), ("num_nodes", member.hosts())];
        let gpus = self.gpus.clone().filter(|_| platform == Some(Platform::Cuda));
        let place = place.into_iter().map(|(name, value)| (name, OptionValue::Integer(value as i64)));
        place.chain(gpus.map(|gpus| ("visible_devices", OptionValue::Integers(gpus)))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_memory_is_taken_up_front_only_on_request() {
        let takes = |config: Config| {
            config.client_settings(Platform::Cuda).iter().find_map(|setting| match setting {
                ("preallocate", OptionValue::Flag(flag)) => Some(*flag),
                _ => None,
            })
        };
        assert_eq!(takes(Config::new()), Some(false));
        assert_eq!(takes(Config::new().gpu_memory_fraction(0.5)), Some(true));
    }
}
