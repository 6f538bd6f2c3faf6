//! The process's XLA: its plugin, its device memory and its executables.

mod disk_cache;
mod executables;
mod install;
mod settings;
mod storage;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

pub(crate) use executables::ProgramId;
pub(crate) use storage::Storage;

use crate::error::Result;
use crate::pjrt::{Client, Plugin};
use disk_cache::DiskCache;
use executables::Executables;

pub(crate) struct Runtime {
    pub client: &'static Client,
    pub executables: Executables,
}

/// The runtime, started on first use. A failure is not remembered, so it can be mended and retried.
pub(crate) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let _starting = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let library = plugin_library()?;
    let client = Client::create(Plugin::load(&library)?)?;
    let executables = Executables::new(client, DiskCache::open(client, &library), settings::max_executables()?);
    Ok(RUNTIME.get_or_init(|| Runtime { client, executables }))
}

fn plugin_library() -> Result<PathBuf> {
    settings::plugin().map_or_else(install::cpu_plugin, Ok)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn declarations_match_the_header_in_the_cpu_wheel() {
        let include = super::install::cpu_plugin().unwrap().with_file_name("include");
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("check.c");
        std::fs::write(&source, crate::pjrt::header_check()).unwrap();
        let compiler = Command::new("cc").arg("-fsyntax-only").arg("-I").arg(include).arg(source).output().unwrap();
        assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
    }
}
