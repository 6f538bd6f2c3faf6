//! Verifying that an installed plugin has not changed since it was installed.
//!
//! Each wheel lists the hashes of its files in a `RECORD`. Hashing a plugin takes longer than loading it, so we record
//! the library's size and modification time at its last successful check, and hash it again only if they change.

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

const CHECKSUM_RECORD: &str = ".axtree-checked.json";

/// The library's hash and version at its last successful check.
#[derive(Serialize, Deserialize)]
struct ChecksumRecord {
    sha256: String,
    version: FileVersion,
}

/// A file's size, and its modification time in seconds and nanoseconds.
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

    /// Verifies the library, or describes the damage. The library is read only if it has changed since the last check.
    pub fn check_library(&self) -> Result<(), String> {
        if self.checksum_record().is_some_and(|record| Some(record.version) == FileVersion::of(&self.library())) {
            return Ok(());
        }
        self.hash_library(self.recorded_hashes().remove(&self.package.library()))
    }

    /// Verifies every file, or describes the first one that is damaged or missing.
    pub fn check_all(&self) -> Result<(), String> {
        let mut recorded = self.recorded_hashes();
        self.hash_library(recorded.remove(&self.package.library()))?;
        recorded.iter().try_for_each(|(name, hashes)| self.verify_file(name, hashes).map(drop))
    }

    /// Verifies the library against the hashes from its `RECORD`, and records the result.
    fn hash_library(&self, recorded: Option<Vec<String>>) -> Result<(), String> {
        let (name, version) = (self.package.library(), FileVersion::of(&self.library()));
        let previous = self.checksum_record();
        match Elf::open(&self.library()) {
            Some(elf) if elf.is_truncated() => return Err(format!("{} is truncated", name.display())),
            None if cfg!(target_os = "linux") => return Err(format!("{} is not a library", name.display())),
            _ => {}
        }
        // Without a `RECORD`, later checks compare the library with the hash that the first check found.
        let expected = recorded.unwrap_or_else(|| previous.into_iter().map(|record| record.sha256).collect());
        let sha256 = self.verify_file(&name, &expected)?;
        // If the folder is read-only, the library is simply hashed again next time.
        if let Some(version) = version {
            let text = serde_json::json!(ChecksumRecord { sha256, version }).to_string();
            let path = self.folder.join(CHECKSUM_RECORD);
            if !fs::read_to_string(&path).is_ok_and(|existing| existing == text) {
                let _ = fs::write(path, text);
            }
        }
        Ok(())
    }

    /// Hashes a file, and returns the hash if it is among `expected` or `expected` is empty.
    fn verify_file(&self, name: &Path, expected: &[String]) -> Result<String, String> {
        match sha256(&self.folder.join(name)) {
            Ok(actual) if expected.is_empty() || expected.contains(&actual) => Ok(actual),
            Ok(_) => Err(format!("{} has changed since it was installed", name.display())),
            Err(cause) => Err(format!("{} cannot be read: {cause}", name.display())),
        }
    }

    fn checksum_record(&self) -> Option<ChecksumRecord> {
        serde_json::from_slice(&fs::read(self.folder.join(CHECKSUM_RECORD)).ok()?).ok()
    }

    /// The hashes that the wheels' `RECORD`s list for each file. There can be several, since two wheels may contain the
    /// same file.
    fn recorded_hashes(&self) -> BTreeMap<PathBuf, Vec<String>> {
        let entries = fs::read_dir(self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let wheels = entries.filter(|path| path.extension().is_some_and(|extension| extension == "dist-info"));
        let mut hashes = BTreeMap::<_, Vec<_>>::new();
        for record in wheels.filter_map(|wheel| fs::read_to_string(wheel.join("RECORD")).ok()) {
            for (name, hash_and_size) in record.lines().filter_map(|line| line.split_once(",sha256=")) {
                // Scripts and data files are not at the paths that pip records, and no plugin uses them.
                if let Some((hash, _size)) =
                    hash_and_size.split_once(',').filter(|_| !name.starts_with(['.', '/', '"']))
                {
                    hashes.entry(name.into()).or_default().push(hash.to_owned());
                }
            }
        }
        hashes
    }
}

/// A file's SHA-256, in the URL-safe Base64 that a `RECORD` uses.
fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 256 << 10]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(hash.finalize()))
}
