//! The report that `axtree doctor` prints.

use std::env::consts::{ARCH, OS};
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::{Device, to_device};
use crate::error::{Result, ensure};
use crate::runtime::{Attempt, Hardware, attempts, cpu_facts, plugin_cache, runtime, staging_or_reason};
use crate::trace::NamedArray;
use crate::tree::human_bytes;

/// The CPU features that most affect the speed of XLA's code.
const NOTABLE_FEATURES: [&str; 12] =
    ["sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve", "sve2"];

/// A diagnostic report: the hardware, the plugins that were tried, the devices, the caches, and whether a small program
/// gives the right answer on each device. It displays as the table of `axtree doctor`.
///
/// ```
/// let report = axtree::devices::Report::gather();
/// assert_eq!(report.error(), None);
/// let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
/// assert_eq!(json["devices"].as_array().unwrap().len(), axtree::devices::Device::all()?.len());
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Report(SystemFacts);

/// The contents of a [`Report`]. The field names here and below are the keys of its JSON.
#[derive(Serialize)]
struct SystemFacts {
    version: &'static str,
    system: String,
    cpu: CpuFacts,
    hardware: Hardware,
    attempts: Vec<Attempt>,
    plugin: Option<PluginFacts>,
    devices: Vec<DeviceFacts>,
    /// How large arrays are transferred to an accelerator.
    transfers: Option<String>,
    plugin_cache: Option<FolderFacts>,
    executable_cache: Option<FolderFacts>,
    error: Option<String>,
}

#[derive(Serialize)]
struct CpuFacts {
    model: String,
    threads: usize,
    features: Vec<&'static str>,
}

#[derive(Serialize)]
struct PluginFacts {
    library: String,
    platform: String,
    version: String,
    api_version: String,
}

#[derive(Serialize)]
struct DeviceFacts {
    name: String,
    kind: &'static str,
}

/// A cache folder, with the number of its visible entries and its total size.
#[derive(Serialize)]
struct FolderFacts {
    path: String,
    entries: usize,
    bytes: u64,
}

impl FolderFacts {
    fn at(path: &Path) -> Self {
        fn entries(path: &Path) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
            std::fs::read_dir(path).into_iter().flatten().flatten()
        }
        fn bytes(path: &Path) -> u64 {
            let size = |entry: std::fs::DirEntry| match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => bytes(&entry.path()),
                metadata => metadata.map_or(0, |metadata| metadata.len()),
            };
            entries(path).map(size).sum()
        }
        let visible = entries(path).filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
        Self { path: path.display().to_string(), entries: visible.count(), bytes: bytes(path) }
    }
}

/// Runs a small program on `device`, and checks its result.
fn check_device(device: Device) -> Result<()> {
    let x = to_device(&NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("i", 3)])?, device)?;
    let sum = x.square()?.sum("i")?.item::<f32>()?;
    ensure!(sum == 14.0, Xla, "a test program computed 1 + 4 + 9 as {sum}, but 14 was expected");
    Ok(())
}

fn transfers() -> Result<String> {
    let route = |reason| format!("without DMA-mapped buffers: {reason}");
    Ok(staging_or_reason()?.map_or_else(route, |_| "through DMA-mapped buffers".into()))
}

impl Report {
    /// Starts XLA if necessary, and collects the report. A failure is recorded in [`error`](Self::error). See the
    /// example of [`Report`].
    pub fn gather() -> Self {
        let (started, error) = match runtime() {
            Ok(runtime) => (Some(runtime), None),
            Err(error) => (None, Some(error)),
        };
        let devices = started.and_then(|_| Device::all().ok()).unwrap_or_default();
        let device_error = |&device: &Device| check_device(device).err().map(|error| error.context(device));
        let error = error.or_else(|| devices.iter().find_map(device_error));
        let facts = cpu_facts();
        let fact = |names: &[&str]| {
            facts.iter().find(|(name, _)| names.contains(&name.as_str())).map_or("", |(_, value)| value)
        };
        let has_feature = |feature: &&str| fact(&["flags", "Features"]).split(' ').any(|flag| flag == *feature);
        let plugin = started.map(|runtime| {
            let (major, minor) = runtime.client.api_version();
            PluginFacts {
                library: runtime.library.display().to_string(),
                platform: runtime.client.platform.clone(),
                version: runtime.client.version.clone(),
                api_version: format!("{major}.{minor}"),
            }
        });
        Self(SystemFacts {
            version: env!("CARGO_PKG_VERSION"),
            system: format!("{OS} {ARCH}"),
            cpu: CpuFacts {
                model: fact(&["model name", "CPU part"]).into(),
                threads: std::thread::available_parallelism().map_or(1, usize::from),
                features: NOTABLE_FEATURES.into_iter().filter(has_feature).collect(),
            },
            hardware: Hardware::detect(),
            attempts: attempts(),
            plugin,
            devices: devices
                .iter()
                .map(|device| DeviceFacts { name: device.to_string(), kind: device.kind() })
                .collect(),
            transfers: started.filter(|runtime| !runtime.client.is_cpu()).and_then(|_| transfers().ok()),
            plugin_cache: plugin_cache().ok().as_deref().map(FolderFacts::at),
            executable_cache: started.and_then(|runtime| runtime.executables.folder()).map(FolderFacts::at),
            error: error.map(|error| error.to_string()),
        })
    }

    /// Why XLA did not start or the test program failed, or `None` if both worked.
    pub fn error(&self) -> Option<&str> {
        self.0.error.as_deref()
    }

    /// The report as a JSON object. Later versions may add keys. See the example of [`Report`].
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&self.0).unwrap_or_default()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SystemFacts { cpu, hardware, .. } = &self.0;
        let mut row = |label: &str, text: &dyn fmt::Display| writeln!(f, "{label:12}{text}");
        row("axtree", &format_args!("{} on {}", self.0.version, self.0.system))?;
        row("cpu", &format_args!("{}, {} threads: {}", cpu.model, cpu.threads, cpu.features.join(" ")))?;
        let driver = hardware.gpu_driver.map(|major| format!(", driver {major}")).unwrap_or_default();
        row("gpu", &format_args!("{}{driver}", if hardware.gpu { "present" } else { "none" }))?;
        row("tpu", &if hardware.tpu { "present" } else { "none" })?;
        self.0.attempts.iter().try_for_each(|attempt| row("attempt", attempt))?;
        if let Some(PluginFacts { platform, version, api_version, .. }) = &self.0.plugin {
            let version = version.replace('\n', ", ");
            row("plugin", &format_args!("{platform} ({version}), PJRT C API {api_version}"))?;
        }
        for device in &self.0.devices {
            row("device", &format_args!("{} ({})", device.name, device.kind))?;
        }
        self.0.transfers.iter().try_for_each(|route| row("transfers", route))?;
        for (contents, folder) in [("plugins", &self.0.plugin_cache), ("executables", &self.0.executable_cache)] {
            match folder {
                Some(FolderFacts { path, entries, bytes }) => {
                    row("cache", &format_args!("{contents}: {entries} in {path}, {}", human_bytes(*bytes)))?;
                }
                None => row("cache", &format_args!("{contents}: not in use"))?,
            }
        }
        let outcome = if self.0.error.is_some() { "failed" } else { "a small program ran on each device" };
        write!(f, "{:12}{outcome}", "check")
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
