//! Compiling for devices that are not here.

use std::fmt;

use super::config::Platform;
use super::mesh::Mesh;
use super::nvidia::with_toolkit;
use super::search::Search;
use super::startup::config;
use crate::axis::Axes;
use crate::error::{Result, bail, err};
use crate::pjrt::{OptionValue, Statistics, Topology, compile_options};

/// What XLA's GPU compiler would ask of the device. The figures are from OpenXLA's description of it.
const H100: &str = r#"
    gpu_device_info {
        threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
    }
    platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100 80GB HBM3"
"#;

const H100_MEMORY: u64 = 84_942_979_072;
/// No job has more, and the compiler describes each one.
const MOST_GPUS: usize = 1 << 17;

/// The GiB of one device that libtpu's compiler lets a program use, as it states them when it refuses one. It takes
/// each of a v4 chip's two cores for a device.
const TPU_MEMORY: [(&str, f64); 7] =
    [("v2", 7.48), ("v3", 15.48), ("v4", 15.25), ("v5e", 15.75), ("v5p", 95.73), ("v6e", 31.24), ("tpu7x", 94.74)];

/// XLA's name for `hosts x gpus`, which are all on one network.
fn gpu_topology(shape: &str) -> Option<&'static str> {
    let (hosts, gpus) = shape.split_once('x')?;
    let (hosts, gpus) = (hosts.parse::<usize>().ok()?, gpus.parse::<usize>().ok()?);
    (1..=MOST_GPUS).contains(&hosts.checked_mul(gpus)?).then(|| &*format!("1x{hosts}x{gpus}").leak())
}

/// A TPU slice or GPUs to compile for, which need not be here: see
/// [`Lowered::compile_for`](crate::Lowered::compile_for).
pub struct Target {
    name: String,
    pub(crate) platform: Platform,
    topology: Topology,
}

impl Target {
    /// The target `cuda:h100`; or hosts with several each, as in `cuda:h100:4x8`; or `tpu:` and one of libtpu's
    /// topologies, as in `tpu:v5e:2x2`.
    ///
    /// It loads the platform's plugin, which [`Platform::install_compiler`] installs.
    pub fn new(name: &str) -> Result<Self> {
        let gpus =
            if name == "cuda:h100" { Some("1x1x1") } else { name.strip_prefix("cuda:h100:").and_then(gpu_topology) };
        let (platform, topology, settings) = match (name.strip_prefix("tpu:"), gpus) {
            (Some(topology), _) if topology.contains(':') => (Platform::Tpu, topology, Vec::new()),
            (_, Some(gpus)) => (
                Platform::Cuda,
                "gpu",
                vec![("topology", OptionValue::Text(gpus)), ("target_config", OptionValue::Text(H100))],
            ),
            _ => bail!(
                InvalidArgument,
                "no target `{name}`; write `cuda:h100`, or `cuda:h100:4x8` for 4 hosts with 8 each, or a TPU slice such \
                 as `tpu:v5e:2x2`"
            ),
        };
        let plugin = Search::new(&config()?).compiler(platform)?;
        let topology = Topology::new(plugin, topology, &settings);
        Ok(Self {
            topology: topology.map_err(|error| error.context(format_args!("target `{name}`")))?,
            name: name.into(),
            platform,
        })
    }

    /// The number of its devices.
    pub fn device_count(&self) -> usize {
        self.topology.devices.len()
    }

    /// The bytes of memory that a program can use on each device, if axtree knows this kind of device.
    pub fn device_memory(&self) -> Option<u64> {
        if self.platform == Platform::Cuda {
            return Some(H100_MEMORY);
        }
        let generation = self.name.split(':').nth(1)?;
        TPU_MEMORY
            .iter()
            .find(|known| known.0 == generation)
            .map(|(_, gibibytes)| (gibibytes * f64::from(1 << 30)) as u64)
    }

    /// A mesh of its first devices, in the order that [`Mesh::new`] would give them. Only shapes can be sharded over it.
    pub fn mesh(&self, axes: impl Axes) -> Result<Mesh> {
        Mesh::of_first(axes, &self.topology.devices.iter().collect::<Vec<_>>(), Some(self.name.clone()), "")
    }

    pub(crate) fn compile(&self, text: &str, flags: &[(&str, &str)], devices: &[usize]) -> Result<Vec<u8>> {
        self.topology.compile(text, &self.options(flags, devices)?)
    }

    pub(crate) fn statistics(&self, text: &str, flags: &[(&str, &str)], devices: &[usize]) -> Result<Statistics> {
        self.topology.statistics(text, &self.options(flags, devices)?, devices.len())
    }

    fn options(&self, flags: &[(&str, &str)], devices: &[usize]) -> Result<Vec<u8>> {
        let id = |&device: &usize| {
            let (name, count) = (&self.name, self.device_count());
            let id = self.topology.devices.get(device).map(|device| device.id);
            id.ok_or_else(|| err!(Device, "the program needs device {device}, and {name} has only {count}"))
        };
        let ids = devices.iter().map(id).collect::<Result<Vec<_>>>()?;
        Ok(compile_options(&with_toolkit(&self.platform.to_string(), flags), &ids))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
