//! What `axtree doctor` shows.

use std::env::consts::{ARCH, OS};
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::{Device, to_device};
use crate::error::{Result, ensure};
use crate::runtime::{Attempt, Hardware, attempts, cpu_facts, plugin_cache, runtime, staging_or_reason};
use crate::trace::NamedArray;
use crate::tree::human_bytes;

/// The CPU's features that XLA's code gains most from.
const NOTABLE: [&str; 12] =
    ["sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve", "sve2"];

/// The hardware, the plugins that were tried, the devices and the caches, and whether a small
/// program gives the right answer on each device.
pub struct Report(SystemFacts);

#[derive(Serialize)]
struct SystemFacts {
    version: &'static str,
    system: String,
    cpu: Cpu,
    hardware: Hardware,
    attempts: Vec<Attempt>,
    plugin: Option<PluginFacts>,
    devices: Vec<DeviceFacts>,
    /// How large arrays reach an accelerator.
    transfers: Option<String>,
    plugin_cache: Option<Folder>,
    executable_cache: Option<Folder>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Cpu {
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

#[derive(Serialize)]
struct Folder {
    path: String,
    entries: usize,
    bytes: u64,
}

impl Folder {
    fn at(path: &Path) -> Self {
        fn entries(path: &Path) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
            std::fs::read_dir(path).into_iter().flatten().flatten()
        }
        fn bytes(path: &Path) -> u64 {
            let size = |entry: std::fs::DirEntry| match entry.metadata() {
                Ok(found) if found.is_dir() => bytes(&entry.path()),
                found => found.map_or(0, |found| found.len()),
            };
            entries(path).map(size).sum()
        }
        let shown = entries(path).filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
        Self { path: path.display().to_string(), entries: shown.count(), bytes: bytes(path) }
    }
}

fn compute_on(device: Device) -> Result<()> {
    let x = to_device(&NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("i", 3)])?, device)?;
    let sum = x.square()?.sum("i")?.item::<f32>()?;
    ensure!(sum == 14.0, Xla, "1 + 4 + 9 came out as {sum}");
    Ok(())
}

fn transfers() -> Result<String> {
    let way = |reason| format!("without DMA-mapped buffers: {reason}");
    Ok(staging_or_reason()?.map_or_else(way, |_| "through DMA-mapped buffers".into()))
}

impl Report {
    /// Starts XLA if it has not started, and looks. A failure is part of the report.
    pub fn gather() -> Self {
        let (started, error) = runtime().map_or_else(|error| (None, Some(error)), |runtime| (Some(runtime), None));
        let devices = started.and_then(|_| Device::all().ok()).unwrap_or_default();
        let error =
            error.or_else(|| devices.iter().find_map(|&device| Some(compute_on(device).err()?.context(device))));
        let facts = cpu_facts();
        let fact = |names: &[&str]| facts.iter().find(|fact| names.contains(&&*fact.0)).map_or("", |fact| &fact.1);
        let has = |feature: &&str| fact(&["flags", "Features"]).split(' ').any(|flag| flag == *feature);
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
            cpu: Cpu {
                model: fact(&["model name", "CPU part"]).into(),
                threads: std::thread::available_parallelism().map_or(1, usize::from),
                features: NOTABLE.into_iter().filter(has).collect(),
            },
            hardware: Hardware::detect(),
            attempts: attempts(),
            plugin,
            devices: devices
                .iter()
                .map(|device| DeviceFacts { name: device.to_string(), kind: device.kind() })
                .collect(),
            transfers: started.filter(|runtime| !runtime.client.is_cpu()).and_then(|_| transfers().ok()),
            plugin_cache: plugin_cache().ok().as_deref().map(Folder::at),
            executable_cache: started.and_then(|runtime| runtime.executables.folder()).map(Folder::at),
            error: error.map(|error| error.to_string()),
        })
    }

    /// Why XLA did not start or the program failed, if so.
    pub fn error(&self) -> Option<&str> {
        self.0.error.as_deref()
    }

    /// The report as a JSON object. Later versions may add keys.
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
        self.0
            .devices
            .iter()
            .try_for_each(|device| row("device", &format_args!("{} ({})", device.name, device.kind)))?;
        self.0.transfers.iter().try_for_each(|way| row("transfers", way))?;
        for (what, folder) in [("plugins", &self.0.plugin_cache), ("executables", &self.0.executable_cache)] {
            match folder {
                Some(Folder { path, entries, bytes }) => {
                    row("cache", &format_args!("{what}: {entries} in {path}, {}", human_bytes(*bytes)))?;
                }
                None => row("cache", &format_args!("{what}: not in use"))?,
            }
        }
        write!(
            f,
            "{:12}{}",
            "check",
            if self.0.error.is_some() { "failed" } else { "a small program ran on each device" }
        )
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
