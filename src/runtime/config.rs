//! The configuration that is chosen before XLA starts.

use std::path::PathBuf;
use std::str::FromStr;

use super::settings;
use crate::error::{Error, Result, ensure, err};
use crate::job::{Job, member};
use crate::pjrt::OptionValue;

/// A kind of hardware that XLA has a plugin for. It displays as, and parses from, `cpu`, `cuda` or `tpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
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

impl FromStr for Platform {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let matching = Self::ALL.into_iter().find(|platform| name.eq_ignore_ascii_case(&platform.to_string()));
        matching.ok_or_else(|| err!(InvalidArgument, "unknown platform `{name}`; expected cpu, cuda or tpu"))
    }
}

/// The choice of XLA's plugin and its settings. Whatever is not set here is read from the `AXTREE_*` environment
/// variables.
///
/// ```
/// use axtree::devices::{Config, Device, Platform};
///
/// Config::new().platform(Platform::Cpu).cpu_devices(2).apply()?;
/// assert_eq!(Device::all()?.len(), 2);
/// // Listing the devices has started XLA, so the configuration can no longer change.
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
    /// The GPUs of its machine that this host uses, once it has joined a job. `None` means all of them.
    pub(super) gpus: Option<Vec<i64>>,
}

impl Config {
    /// A configuration with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads the PJRT plugin at this path, and tries no other.
    pub fn plugin(mut self, library: impl Into<PathBuf>) -> Self {
        self.plugin = Some(library.into());
        self
    }

    /// Uses this platform and no other, regardless of the hardware that is detected.
    pub fn platform(mut self, platform: Platform) -> Self {
        self.platform = Some(platform);
        self
    }

    /// Adds a folder to search before the default places. It can hold a plugin's library, or its unpacked wheel.
    pub fn search_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// Sets whether to fall back to the CPU, with a warning, when the machine has a GPU or TPU that cannot be used. The
    /// default is `true`.
    pub fn fallback(mut self, allowed: bool) -> Self {
        self.fallback = Some(allowed);
        self
    }

    /// Presents the CPU as `count` devices, from 1 to 256, to try out sharding. The default is 1. See the example of
    /// [`Config`].
    pub fn cpu_devices(mut self, count: usize) -> Self {
        self.cpu_devices = Some(count);
        self
    }

    /// Preallocates this fraction of each GPU's memory at startup, and never uses more. By default, memory is allocated
    /// as needed, up to a fraction of 0.9.
    pub fn gpu_memory_fraction(mut self, fraction: f32) -> Self {
        self.gpu_memory_fraction = Some(fraction);
        self
    }

    /// Makes this process one host of `job`, so that a [`Mesh`](super::Mesh) can span the devices of all hosts. If
    /// there are other hosts, [`apply`](Self::apply) waits for them and starts XLA. See the example of [`Job`].
    pub fn join(mut self, job: Job) -> Self {
        self.job = Some(job);
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        // Each device has threads of its own.
        const MAX_CPU_DEVICES: usize = 256;
        let count = self.cpu_device_count();
        let is_in_range = (1..=MAX_CPU_DEVICES).contains(&count);
        ensure!(
            is_in_range,
            InvalidArgument,
            "the number of CPU devices must be from 1 to {MAX_CPU_DEVICES}, not {count}"
        );
        let fraction = self.gpu_memory_fraction.unwrap_or(1.0);
        let is_in_range = fraction > 0.0 && fraction <= 1.0;
        ensure!(
            is_in_range,
            InvalidArgument,
            "the fraction of GPU memory must be above 0 and at most 1, not {fraction}"
        );
        Ok(())
    }

    /// This configuration, with every unset choice read from the environment.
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

    /// The options with which to create a PJRT client for `platform`.
    pub(super) fn client_settings(&self, platform: Platform) -> Vec<(&'static str, OptionValue)> {
        match platform {
            Platform::Cpu => vec![("cpu_device_count", OptionValue::Integer(self.cpu_device_count() as i64))],
            Platform::Cuda => vec![
                ("preallocate", OptionValue::Flag(self.gpu_memory_fraction.is_some())),
                // XLA's default is 0.75. The remaining tenth is left for cuBLAS, cuDNN and NCCL.
                ("memory_fraction", OptionValue::Float(self.gpu_memory_fraction.unwrap_or(0.9))),
            ],
            Platform::Tpu => Vec::new(),
        }
    }

    /// The additional client options for a process that has joined a job. A TPU needs none: it discovers its position
    /// in its slice.
    pub(super) fn job_settings(&self, platform: Option<Platform>) -> Vec<(&'static str, OptionValue)> {
        let Some(member) = member().filter(|_| platform != Some(Platform::Tpu)) else { return Vec::new() };
        let mut options = vec![
            ("node_id", OptionValue::Integer(member.rank() as i64)),
            ("num_nodes", OptionValue::Integer(member.hosts() as i64)),
        ];
        if let Some(gpus) = self.gpus.as_ref().filter(|_| platform == Some(Platform::Cuda)) {
            options.push(("visible_devices", OptionValue::Integers(gpus.clone())));
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_memory_is_taken_up_front_only_on_request() {
        let preallocates = |config: Config| {
            config.client_settings(Platform::Cuda).iter().find_map(|setting| match setting {
                ("preallocate", OptionValue::Flag(flag)) => Some(*flag),
                _ => None,
            })
        };
        assert_eq!(preallocates(Config::new()), Some(false));
        assert_eq!(preallocates(Config::new().gpu_memory_fraction(0.5)), Some(true));
    }
}
