//! The process's XLA: its plugin, its devices, their memory, and its executables.

mod address_space;
mod config;
mod disk_cache;
mod environment;
mod executables;
mod hardware;
mod install;
mod integrity;
mod mesh;
mod package;
mod placement;
mod search;
mod settings;
mod storage;
mod target;

use std::io::Write;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

pub use config::{Config, Platform};
pub(crate) use executables::ProgramId;
pub(crate) use hardware::{Hardware, cpu_facts};
pub use mesh::{Device, Mesh, Sharding};
pub(crate) use placement::{Constraint, Grid, Placement, Split};
pub(crate) use search::Attempt;
pub(crate) use settings::plugin_cache;
pub(crate) use storage::Storage;
pub use target::Target;

use crate::error::{Result, ensure};
use crate::pjrt::Client;
use disk_cache::DiskCache;
use executables::Executables;
use search::{Found, Search};

pub(crate) struct Runtime {
    pub client: &'static Client,
    pub library: PathBuf,
    pub executables: Executables,
}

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

/// The runtime, started on first use. A failure is not remembered, so it can be mended and retried.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    started().map_or_else(start, Ok)
}

fn started() -> Option<&'static Runtime> {
    RUNTIME.get()
}

#[cold]
fn start() -> Result<&'static Runtime> {
    let mut startup = startup();
    if let Some(runtime) = started() {
        return Ok(runtime);
    }
    let (config, capacity) = (startup.config.with_environment()?, settings::max_executables()?);
    let mut search = Search::new(&config);
    let found = search.client();
    startup.attempts = search.attempts;
    let Found { library, client, warning } = found?;
    if let Some(warning) = warning {
        tracing::warn!("{warning}");
        let _ = writeln!(std::io::stderr(), "axtree: {warning}");
    }
    let executables = Executables::new(client, DiskCache::open(client, &library), capacity);
    Ok(RUNTIME.get_or_init(|| Runtime { client, library, executables }))
}

fn configure(config: Config) -> Result<()> {
    let mut startup = startup();
    ensure!(started().is_none(), InvalidArgument, "XLA has started already; apply a `Config` before any array is made");
    startup.config = config;
    Ok(())
}

fn config() -> Result<Config> {
    startup().config.with_environment()
}

/// The plugins that the last start tried.
pub(crate) fn attempts() -> Vec<Attempt> {
    startup().attempts.clone()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn declarations_match_the_header_in_the_cpu_wheel() {
        let include = super::Platform::Cpu.install().unwrap().with_file_name("include");
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("check.c");
        std::fs::write(&source, crate::pjrt::header_check()).unwrap();
        let compiler = Command::new("cc").arg("-fsyntax-only").arg("-I").arg(include).arg(source).output().unwrap();
        assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
    }
}
