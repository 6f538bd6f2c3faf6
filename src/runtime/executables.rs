//! The bounded cache of loaded executables. It owns all of them, so its capacity bounds the whole process.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::disk_cache::{DiskCache, ProgramId};
use super::nvidia::with_toolkit;
use crate::error::Result;
use crate::job::member;
use crate::pjrt::{Client, Executable, compile_options};

type LoadedExecutables = LruCache<ProgramId, Arc<Executable>, FxBuildHasher>;

pub(crate) struct Executables {
    client: &'static Client,
    disk: Option<DiskCache>,
    loaded: Mutex<LoadedExecutables>,
    /// Locks chosen by a program's digest. Threads that need the same program compile it once, and threads that need
    /// different programs rarely wait for each other.
    compiling: [Mutex<()>; 32],
}

impl Executables {
    pub(super) fn new(client: &'static Client, disk: Option<DiskCache>, capacity: NonZeroUsize) -> Self {
        // Unlike `LruCache::new`, `resize` sets the capacity without allocating for it.
        let mut loaded = LruCache::unbounded_with_hasher(FxBuildHasher);
        loaded.resize(capacity);
        Self { client, disk, loaded: Mutex::new(loaded), compiling: Default::default() }
    }

    /// The folder of the disk cache, if it is in use.
    pub fn folder(&self) -> Option<&std::path::Path> {
        self.disk.as_ref().map(DiskCache::folder)
    }

    fn loaded(&self) -> MutexGuard<'_, LoadedExecutables> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The executable for the StableHLO `text` on `devices`, whose digest is `id`. It comes from memory, or else from
    /// disk, or else is compiled now.
    pub fn get(&self, id: ProgramId, text: &str, flags: &[(&str, &str)], devices: &[usize]) -> Result<Arc<Executable>> {
        if let Some(executable) = self.loaded().get(&id) {
            return Ok(executable.clone());
        }
        let _compiling = self.compiling[usize::from(id.0[0]) % self.compiling.len()].lock();
        if let Some(executable) = self.loaded().get(&id) {
            return Ok(executable.clone());
        }
        let ids: Vec<i64> = devices.iter().map(|&device| self.client.description(device).id).collect();
        let mut flags = with_toolkit(&self.client.platform, flags);
        if let Some(member) = member() {
            member.check()?;
            // By default, XLA divides autotuning among the hosts. They would then wait in the compiler for a host that
            // does not compile at all, because it found the program in its cache.
            flags.extend((self.client.platform != "tpu").then_some(("xla_gpu_shard_autotuning", "false")));
        }
        let options = compile_options(&flags, &ids);
        let entry = self.disk.as_ref().map(|disk| disk.entry(id, &options));
        let from_disk = entry.as_ref().and_then(|entry| Executable::deserialize(self.client, &entry.read()?).ok());
        let executable = Arc::new(match from_disk {
            Some(executable) => executable,
            None => {
                let started = std::time::Instant::now();
                let executable = Executable::compile(self.client, text, &options)?;
                tracing::debug!(elapsed = ?started.elapsed(), bytes = text.len(), "compiled a program");
                if let Some(entry) = entry
                    && let Err(error) = executable.serialize().and_then(|bytes| entry.write(&bytes))
                {
                    tracing::debug!(%error, "the executable was not cached on disk");
                }
                executable
            }
        });
        // Unloading may wait for the device, so it happens after the lock is released.
        let evicted = self.loaded().push(id, executable.clone());
        drop(evicted);
        Ok(executable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_executable_is_unloaded() {
        let cache = Executables::new(crate::runtime::runtime().unwrap().client, None, 2.try_into().unwrap());
        let get = |size: usize| {
            let ty = format!("tensor<{size}xf32>");
            let text = format!("func.func @main(%x: {ty}) -> {ty} {{ return %x : {ty} }}");
            Arc::downgrade(&cache.get(ProgramId::of(&text, &[], &[0]), &text, &[], &[0]).unwrap())
        };
        let (first, second) = (get(1), get(2));
        assert!(get(1).ptr_eq(&first));
        get(3);
        assert!(first.upgrade().is_some() && second.upgrade().is_none());
    }
}
