//! The cache of compiled executables on disk.
//!
//! XLA loads corrupted machine code, or code for another CPU, without an error. So the folder is private to the user,
//! each file has a checksum, and a file's name is a hash of everything that affected its compilation.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::hardware::cpu_facts;
use super::settings;
use crate::error::{Error, Result, warn};
use crate::pjrt::Client;

/// The digest of a program's text, flags and devices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ProgramId(pub(super) [u8; 32]);

impl ProgramId {
    pub fn of(text: &str, flags: &[(&str, &str)], devices: &[usize]) -> Self {
        Self(Sha256::new().chain_update(format!("{devices:?}{flags:?}")).chain_update(text).finalize().into())
    }
}

/// Shows the first 64 bits, which are enough to distinguish the programs of one job.
impl std::fmt::Display for ProgramId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0[..8].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

const MAX_CACHE_BYTES: u64 = 1 << 30;
const WRITES_BETWEEN_PRUNINGS: usize = 256;

pub(super) struct DiskCache {
    folder: PathBuf,
    /// A description of the plugin, its flags and the hardware. It is part of every key.
    environment: String,
    writes: AtomicUsize,
}

/// The cache file of one executable, which may not exist yet.
pub(super) struct CacheFile<'a> {
    cache: &'a DiskCache,
    key: [u8; 32],
}

impl DiskCache {
    /// Opens the user's cache. Returns `None` if it is turned off or cannot be trusted.
    pub fn open(client: &Client, library: &Path) -> Option<Self> {
        if !settings::disk_cache() {
            return None;
        }
        let folder = settings::cache_folder().ok()?.join("executables");
        if !make_private(&folder) {
            warn(format_args!(
                "compiled programs are not cached, because {} cannot be created or is not private to this user; set \
                 AXTREE_CACHE_DIR to a folder of your own, or set AXTREE_DISK_CACHE=0",
                folder.display()
            ));
            return None;
        }
        let file = fs::metadata(library).ok()?;
        let plugin = (library, file.len(), file.modified().ok(), &client.platform, &client.version);
        let flags = ["XLA_FLAGS", "LIBTPU_INIT_ARGS"].map(std::env::var_os);
        let devices: Vec<_> = client.devices.iter().map(|device| &device.kind).collect();
        let cpu = Some(cpu_facts()).filter(|facts| !facts.is_empty())?;
        let mut environment = format!("{plugin:?} {flags:?} {devices:?} {cpu:?} {:?}", detected_cpu_features());
        if !client.remote_devices.is_empty() {
            // Hosts may share the folder, and code compiled for one host of one job may not suit another.
            environment += &format!(" {} {:?}", client.devices[0].process, client.remote_devices);
        }
        Some(Self { folder, environment, writes: AtomicUsize::new(0) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The file for a program that is compiled with these options.
    pub fn entry(&self, program: ProgramId, options: &[u8]) -> CacheFile<'_> {
        let key = Sha256::new().chain_update(program.0).chain_update(Sha256::digest(options));
        CacheFile { cache: self, key: key.chain_update(&self.environment).finalize().into() }
    }

    /// Removes the least recently used files until at most `max_bytes` remain.
    fn prune(&self, max_bytes: u64) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let describe = |file: fs::DirEntry| {
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), file.path()))
        };
        let mut files: Vec<_> = files.filter_map(describe).collect();
        files.sort_unstable();
        let mut total = 0;
        for (_, len, path) in files.into_iter().rev() {
            total += len;
            if total > max_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }
}

impl CacheFile<'_> {
    fn path(&self) -> PathBuf {
        self.cache.folder.join(self.key.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    }

    /// The checksum covers the key too, so that a file that was renamed or copied to another key is rejected.
    fn checksum(&self, payload: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.key).chain_update(payload).finalize().into()
    }

    /// The serialized executable, if the file exists and is intact. Reading marks it as recently used.
    pub fn read(&self) -> Option<Vec<u8>> {
        let path = self.path();
        let mut payload = fs::read(&path).ok()?;
        let checksum = payload.split_off(payload.len().checked_sub(32)?);
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        (checksum == self.checksum(&payload)).then_some(payload)
    }

    /// Writes the file atomically, and prunes the cache from time to time.
    pub fn write(&self, payload: &[u8]) -> Result<()> {
        if self.cache.writes.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_BETWEEN_PRUNINGS) {
            self.cache.prune(MAX_CACHE_BYTES);
        }
        let path = self.path();
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.cache.folder)?;
            file.write_all(payload)?;
            file.write_all(&self.checksum(payload))?;
            file.persist(&path).map(drop).map_err(|error| error.error)
        };
        write().map_err(|cause| Error::io("write", &path, cause))
    }
}

/// The CPU features that this process can use. Under an emulator such as valgrind, they are fewer than the kernel
/// lists.
fn detected_cpu_features() -> Vec<bool> {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! detected {
            ($($feature:tt)*) => { vec![$(is_x86_feature_detected!($feature)),*] };
        }
        detected!("avx" "avx2" "fma" "f16c" "bmi2" "adx" "sha" "gfni" "vaes" "avxvnni" "avx512f" "avx512bf16")
    }
    #[cfg(not(target_arch = "x86_64"))]
    Vec::new()
}

/// Creates `folder` if necessary, and returns whether only this user can access it.
#[cfg(unix)]
fn make_private(folder: &Path) -> bool {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};
    let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    fs::metadata(folder)
        .is_ok_and(|metadata| metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0)
}

#[cfg(not(unix))]
fn make_private(_: &Path) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(folder: &Path, environment: &str) -> DiskCache {
        DiskCache { folder: folder.into(), environment: environment.into(), writes: AtomicUsize::new(0) }
    }

    #[test]
    fn any_flipped_bit_or_lost_tail_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(folder.path(), "");
        let entry = cache.entry(ProgramId::of("a", &[], &[0]), b"");
        entry.write(b"code").unwrap();
        assert_eq!(entry.read().unwrap(), b"code");
        let intact = fs::read(entry.path()).unwrap();
        for bit in 0..intact.len() * 8 {
            let mut damaged = intact.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            fs::write(entry.path(), damaged).unwrap();
            assert_eq!(entry.read(), None);
            fs::write(entry.path(), &intact[..bit / 8]).unwrap();
            assert_eq!(entry.read(), None);
        }
    }

    #[test]
    fn another_program_option_or_machine_is_a_miss_even_under_its_own_name() {
        let folder = tempfile::tempdir().unwrap();
        let (here, there) = (cache(folder.path(), "avx512"), cache(folder.path(), "avx2"));
        let (a, b) = (ProgramId::of("a", &[], &[0]), ProgramId::of("b", &[], &[0]));
        let stored = here.entry(a, b"1");
        stored.write(b"code").unwrap();
        for other in [here.entry(b, b"1"), here.entry(a, b"2"), there.entry(a, b"1")] {
            assert_ne!(other.path(), stored.path());
            fs::copy(stored.path(), other.path()).unwrap();
            assert_eq!(other.read(), None);
        }
    }

    #[test]
    fn pruning_keeps_what_was_read_last() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(folder.path(), "");
        let [used, unused] = ["a", "b"].map(|text| cache.entry(ProgramId::of(text, &[], &[0]), b""));
        for entry in [&used, &unused] {
            entry.write(&[0; 100]).unwrap();
            File::open(entry.path()).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        used.read().unwrap();
        cache.prune(200);
        assert!(used.path().exists() && !unused.path().exists());
    }

    #[cfg(unix)]
    #[test]
    fn a_folder_that_others_can_write_is_not_trusted() {
        use std::os::unix::fs::PermissionsExt;
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("executables");
        assert!(make_private(&folder));
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(!make_private(&folder));
    }
}
