//! Whether an installed plugin still has the bytes that were installed.
//!
//! Each wheel lists its files' hashes in a `RECORD`. Hashing a plugin takes longer than loading it, so a
//! stamp notes the library's size and time when it was last found whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::package::Package;
use crate::pjrt::Elf;

const STAMP: &str = ".axtree-checked.json";

#[derive(Serialize, Deserialize)]
struct ChecksumRecord {
    sha256: String,
    version: FileVersion,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct FileVersion {
    size: u64,
    modified: (i64, i64),
}

impl FileVersion {
    fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|file| Self { size: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}

/// A folder into which a package's wheels were unpacked.
pub(super) struct Installation<'a> {
    pub folder: &'a Path,
    pub package: Package,
}

impl Installation<'_> {
    pub fn library(&self) -> PathBuf {
        self.folder.join(self.package.library())
    }

    /// Says what is wrong with the library. It is read only if it has changed since the last check.
    pub fn check_library(&self) -> Result<(), String> {
        if self.stamp().is_some_and(|stamp| Some(stamp.version) == FileVersion::of(&self.library())) {
            return Ok(());
        }
        self.hash_library(self.recorded_hashes().remove(&self.package.library()))
    }

    /// Reads every file, and says what is wrong with the first that is damaged or missing.
    pub fn check_all(&self) -> Result<(), String> {
        let mut recorded = self.recorded_hashes();
        self.hash_library(recorded.remove(&self.package.library()))?;
        recorded.iter().try_for_each(|(name, hashes)| self.compare(name, hashes).map(drop))
    }

    fn hash_library(&self, recorded: Option<Vec<String>>) -> Result<(), String> {
        let (name, version) = (self.package.library(), FileVersion::of(&self.library()));
        let stamp = self.stamp();
        match Elf::open(&self.library()) {
            Some(elf) if elf.is_cut_short() => return Err(format!("{} is cut short", name.display())),
            None if cfg!(target_os = "linux") => return Err(format!("{} is not a library", name.display())),
            _ => {}
        }
        // With no `RECORD`, later checks compare the library with what the first one saw.
        let expected = recorded.unwrap_or_else(|| stamp.into_iter().map(|stamp| stamp.sha256).collect());
        let sha256 = self.compare(&name, &expected)?;
        // In a folder that cannot be written, the library is simply read again next time.
        if let Some(version) = version {
            let (stamp, path) =
                (serde_json::json!(ChecksumRecord { sha256, version }).to_string(), self.folder.join(STAMP));
            if !fs::read_to_string(&path).is_ok_and(|known| known == stamp) {
                let _ = fs::write(path, stamp);
            }
        }
        Ok(())
    }

    /// The hash of a file, if it is one of `expected` or none is expected.
    fn compare(&self, name: &Path, expected: &[String]) -> Result<String, String> {
        match sha256(&self.folder.join(name)) {
            Ok(found) if expected.is_empty() || expected.contains(&found) => Ok(found),
            Ok(_) => Err(format!("{} has changed since it was installed", name.display())),
            Err(cause) => Err(format!("{} cannot be read: {cause}", name.display())),
        }
    }

    fn stamp(&self) -> Option<ChecksumRecord> {
        serde_json::from_slice(&fs::read(self.folder.join(STAMP)).ok()?).ok()
    }

    /// The hashes that the wheels give for each file. Two wheels may both have a file.
    fn recorded_hashes(&self) -> BTreeMap<PathBuf, Vec<String>> {
        let entries = fs::read_dir(self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let wheels = entries.filter(|path| path.extension().is_some_and(|extension| extension == "dist-info"));
        let mut hashes = BTreeMap::<_, Vec<_>>::new();
        for record in wheels.filter_map(|wheel| fs::read_to_string(wheel.join("RECORD")).ok()) {
            for (name, rest) in record.lines().filter_map(|line| line.split_once(",sha256=")) {
                // Scripts and data lie elsewhere than pip records them, and no plugin uses them.
                if let Some((hash, _size)) = rest.split_once(',').filter(|_| !name.starts_with(['.', '/', '"'])) {
                    hashes.entry(name.into()).or_default().push(hash.to_owned());
                }
            }
        }
        hashes
    }
}

/// A file's SHA-256, written as in a `RECORD`.
fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 256 << 10]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(hash.finalize()))
}
