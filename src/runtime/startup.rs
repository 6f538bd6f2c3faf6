//! Starting XLA, which happens once in a process.

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use super::attempt::Attempt;
use super::config::Config;
use super::disk_cache::DiskCache;
use super::executables::Executables;
use super::search::{FoundPlugin, Search};
use super::{joining, kernels, settings};
use crate::error::{Result, ensure, warn};
use crate::pjrt::Client;

/// The loaded plugin, and the state that belongs to it.
pub(crate) struct Runtime {
    pub client: &'static Client,
    /// The path of the plugin's library.
    pub library: PathBuf,
    pub executables: Executables,
    /// Whether programs may call fused kernels: cuDNN's, or ours on the CPU.
    pub fuses: bool,
    /// The rank of each device's host.
    pub ranks: Vec<usize>,
}

/// The configuration for the next start, and the plugins that the last start tried.
#[derive(Default)]
struct Startup {
    config: Config,
    attempts: Vec<Attempt>,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

fn startup() -> MutexGuard<'static, Startup> {
    static STARTUP: LazyLock<Mutex<Startup>> = LazyLock::new(Mutex::default);
    STARTUP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The runtime, which starts on first use. A failure is not cached, so the caller can fix the cause and try again.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    started().map_or_else(start, Ok)
}

/// The runtime, if it has started already.
pub(super) fn started() -> Option<&'static Runtime> {
    RUNTIME.get()
}

#[cold]
fn start() -> Result<&'static Runtime> {
    let mut startup = startup();
    if let Some(runtime) = started() {
        return Ok(runtime);
    }
    let (mut config, capacity) = (startup.config.with_environment()?, settings::max_executables()?);
    joining::join(&mut config)?;
    let mut search = Search::new(&config);
    let search_result = search.client();
    startup.attempts = search.attempts;
    let (FoundPlugin { library, client, warning }, ranks) = joining::finish_joining(search_result)?;
    if let Some(warning) = warning {
        warn(warning);
    }
    #[cfg(target_os = "linux")]
    if client.is_cpu() && !crate::pjrt::use_huge_pages_for_temporaries(&library) {
        tracing::debug!("XLA's temporary buffers will not use huge pages");
    }
    let executables = Executables::new(client, DiskCache::open(client, &library), capacity);
    let register =
        || kernels::register(client).inspect_err(|error| tracing::debug!(%error, "using no fused kernels")).is_ok();
    let fuses = settings::fused_kernels() && (!client.is_cpu() || register());
    Ok(RUNTIME.get_or_init(|| Runtime { client, library, executables, fuses, ranks }))
}

impl Config {
    /// Makes this the configuration of the process. Call it before XLA starts, which happens when the first array is
    /// placed on a device or the devices are listed. See the example of [`Config`].
    ///
    /// # Errors
    /// - XLA has already started.
    /// - The number of CPU devices, the fraction of GPU memory, or a setting of the job is invalid.
    /// - In a job of several hosts, a host does not join in time or cannot start XLA.
    pub fn apply(self) -> Result<()> {
        self.check()?;
        let has_other_hosts = self.job.as_ref().map(|job| job.settings()).transpose()?.flatten().is_some();
        let mut startup = startup();
        ensure!(
            started().is_none(),
            InvalidArgument,
            "cannot apply a `Config`: XLA has already started; apply it before creating any array or listing the \
             devices"
        );
        startup.config = self;
        drop(startup);
        // The other hosts are waiting for this one, so join now and not when the first array is created.
        if has_other_hosts { runtime().map(drop) } else { Ok(()) }
    }
}

/// The applied configuration, completed from the environment.
pub(super) fn config() -> Result<Config> {
    startup().config.with_environment()
}

/// The plugins that the last start tried.
pub(crate) fn attempts() -> Vec<Attempt> {
    startup().attempts.clone()
}
