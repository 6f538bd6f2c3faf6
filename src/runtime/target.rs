//! Ahead-of-time compilation for devices that this machine does not have.

use std::fmt;

use super::config::Platform;
use super::mesh::Mesh;
use super::nvidia::with_toolkit;
use super::search::Search;
use super::startup::config;
use crate::axis::Axes;
use crate::error::{Result, bail, err};
use crate::pjrt::{OptionValue, Statistics, Topology, compile_options};

/// The properties that XLA's GPU compiler would otherwise query from the device. The figures are from OpenXLA's
/// description of the H100.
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
/// A bound on the size of a target, since the compiler describes every GPU. No real job has more.
const MAX_GPUS: usize = 1 << 17;

/// For each TPU generation, the GiB on one device that libtpu's compiler lets a program use, as it reports when it
/// rejects a program. It treats each of a v4 chip's two cores as a device.
const TPU_MEMORY_GIB: [(&str, f64); 7] =
    [("v2", 7.48), ("v3", 15.48), ("v4", 15.25), ("v5e", 15.75), ("v5p", 95.73), ("v6e", 31.24), ("tpu7x", 94.74)];

/// Converts `HOSTSxGPUS` to XLA's name for that many hosts and GPUs on one network.
fn gpu_topology(shape: &str) -> Option<&'static str> {
    let (hosts, gpus) = shape.split_once('x')?;
    let (hosts, gpus) = (hosts.parse::<usize>().ok()?, gpus.parse::<usize>().ok()?);
    (1..=MAX_GPUS).contains(&hosts.checked_mul(gpus)?).then(|| &*format!("1x{hosts}x{gpus}").leak())
}

/// A TPU slice or a set of GPUs to compile for, which this machine does not need to have. Pass it to
/// [`Lowered::compile_for`](crate::Lowered::compile_for) or [`Lowered::cost_for`](crate::Lowered::cost_for).
///
/// ```no_run
/// use axtree::devices::{Platform, Sharding, Target, shard};
/// use axtree::prelude::*;
///
/// Platform::Cuda.install_compiler()?;
/// let target = Target::new("cuda:h100:4x8")?;
/// assert_eq!(target.device_count(), 32);
/// let sharding = Sharding::new(&target.mesh([("data", 32)])?, [("batch", "data")])?;
/// let x = shard(&NamedArray::placeholder([("batch", 1024)], DType::F32)?, &sharding)?;
/// let cost = jit(|x: &NamedArray| x.sum("batch")).lower(&x)?.cost_for(&target)?;
/// assert_eq!(cost.collectives[0].kind, "all-reduce");
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Target {
    name: String,
    pub(crate) platform: Platform,
    topology: Topology,
}

impl Target {
    /// The target with this name: See the example of [`Target`].
    ///
    /// - `cuda:h100` is one H100;
    /// - `cuda:h100:4x8` is 4 hosts with 8 H100s each;
    /// - `tpu:v5e:2x2`, or `tpu:` followed by any other of libtpu's topologies, is a TPU slice.
    ///
    /// This loads the platform's plugin, which [`Platform::install_compiler`] installs.
    ///
    /// # Errors
    /// - The name has none of these forms, or libtpu does not know the topology.
    /// - The plugin is not installed, or cannot be loaded.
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
                "unknown target `{name}`; expected `cuda:h100`, or `cuda:h100:4x8` for 4 hosts with 8 GPUs each, or a \
                 TPU slice such as `tpu:v5e:2x2`"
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

    /// The number of devices in the target, across all its hosts.
    pub fn device_count(&self) -> usize {
        self.topology.devices.len()
    }

    /// The bytes of memory that a program can use on each device, if axtree knows this kind of device.
    pub fn device_memory(&self) -> Option<u64> {
        if self.platform == Platform::Cuda {
            return Some(H100_MEMORY);
        }
        let generation = self.name.split(':').nth(1)?;
        let (_, gibibytes) = TPU_MEMORY_GIB.iter().find(|(name, _)| *name == generation)?;
        Some((gibibytes * f64::from(1 << 30)) as u64)
    }

    /// A mesh of the target's first devices, in the order that [`Mesh::new`] would give them. Only placeholders can be
    /// sharded over it. See the example of [`Target`].
    ///
    /// # Errors
    /// An axis name is repeated, an axis has size 0, or the target has too few devices.
    pub fn mesh(&self, axes: impl Axes) -> Result<Mesh> {
        Mesh::of_first_devices(axes, &self.topology.devices.iter().collect::<Vec<_>>(), Some(self.name.clone()), "")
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
            id.ok_or_else(|| {
                err!(Device, "the program uses the device with index {device}, but {name} has only {count}")
            })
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
