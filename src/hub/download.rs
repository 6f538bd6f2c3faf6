//! Downloading one file. Nothing becomes a blob of the cache before its size and hash are checked.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{Cache, size_of_file};
use super::client::{Ask, HubClient, Patience, Retries};
use super::failure::{RequestFailure, header};
use super::id::is_hexadecimal;
use super::options::DownloadProgress;
use crate::error::Error;
use crate::store::header::MAX_HEADER_BYTES;
use crate::store::output::check_room;
use crate::store::text::quoted;

const BUFFER_BYTES: usize = 256 << 10;
/// An interrupted download of at least this size is kept, for the next run to resume.
const WORTH_RESUMING: u64 = 16 << 20;

/// A file of a commit, as the hub describes it.
pub(super) struct RemoteFile<'a> {
    client: &'a HubClient,
    name: &'a str,
    /// Its URL below the endpoint.
    path: String,
    /// The name of its blob. On the hub that is its hash; a mirror may choose otherwise.
    pub etag: String,
    pub size: Option<u64>,
}

impl<'a> RemoteFile<'a> {
    pub fn describe(
        client: &'a HubClient,
        name: &'a str,
        path: String,
        patience: Patience,
    ) -> Result<Self, RequestFailure> {
        let reply = Retries::new(patience).run(|| client.send(Ask::Head, &path, &quoted(name)))?;
        let etag = header(&reply.headers, "etag").unwrap_or_default();
        let etag = etag.strip_prefix("W/").unwrap_or(etag).trim_matches('"').to_owned();
        let is_plain = |c: char| c.is_ascii_graphic() && !"/\\".contains(c);
        if !(1..=128).contains(&etag.len()) || etag.starts_with('.') || !etag.chars().all(is_plain) {
            let problem = format!("the hub gave no usable ETag for {}; check HF_ENDPOINT and any proxy", quoted(name));
            return Err(RequestFailure::Malformed(problem));
        }
        let size = ["x-linked-size", "content-length"].into_iter().find_map(|name| header(&reply.headers, name));
        Ok(Self { client, name, path, etag, size: size.and_then(|size| size.parse().ok()) })
    }

    /// Whether the file at `path` has this file's size.
    pub fn fits(&self, path: &Path) -> bool {
        size_of_file(path).is_some_and(|found| self.size.is_none_or(|size| size == found))
    }

    /// The start of a safetensors file, up to the end of its header.
    pub fn safetensors_header(&self) -> Result<Vec<u8>, RequestFailure> {
        let first = |len: u64| {
            let len = len.min(self.size.unwrap_or(len));
            Retries::new(Patience::Retry).run(|| match len {
                0 => Ok(Vec::new()),
                _ => match self.client.send(Ask::First(len), &self.path, &quoted(self.name))?.bytes(len)? {
                    bytes if (bytes.len() as u64) < len => Err(self.cut_short(bytes.len() as u64, len)),
                    bytes => Ok(bytes),
                },
            })
        };
        let start = first(8)?;
        match start.first_chunk().map(|length| u64::from_le_bytes(*length)) {
            Some(length) if length <= MAX_HEADER_BYTES => first(8 + length),
            // The reader of headers says what is wrong with it.
            _ => Ok(start),
        }
    }

    /// Puts the file into the snapshot of `commit`, and downloads it if the cache has no such blob.
    pub fn fetch(&self, cache: &Cache, commit: &str, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        let (lock, blob) = (cache.lock(&self.etag, self.name)?, cache.blob(&self.etag));
        if !self.fits(&blob) {
            // Python has names of its own for unfinished files, so it never resumes one of ours unchecked.
            let writer = if lock.is_some() { "axtree".into() } else { format!("axtree-{}", std::process::id()) };
            let mut partial = Partial::open(cache.blob(&format!("{}.{writer}.incomplete", self.etag)))?;
            let outcome = self.download(&mut partial, report).and_then(|()| partial.rename(&blob));
            let may_resume = lock.is_some() && self.has_hash() && partial.len >= WORTH_RESUMING;
            if outcome.as_ref().is_err_and(|failure| !(may_resume && failure.allows_cached_model())) {
                let _ = fs::remove_file(&partial.path);
            }
            outcome?;
        }
        Ok(cache.link(commit, self.name, &self.etag)?)
    }

    fn has_hash(&self) -> bool {
        is_hexadecimal(&self.etag) && [40, 64].contains(&self.etag.len())
    }

    fn download(&self, partial: &mut Partial, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        // Without a hash, nothing would show that what an earlier run left is wrong.
        if !self.has_hash() || self.size.is_none_or(|size| partial.len > size) {
            partial.clear()?;
        }
        check_room(&partial.path, self.size.unwrap_or(0).saturating_sub(partial.len))?;
        let mut attempt = || {
            let outcome = self.receive_all(partial, report).and_then(|()| self.check_hash(partial));
            if matches!(outcome, Err(RequestFailure::Damaged(_))) {
                partial.clear()?;
            }
            outcome
        };
        match attempt() {
            // Once may be an accident on the way. Twice is what the server has.
            Err(RequestFailure::Damaged(_)) => attempt(),
            outcome => outcome,
        }
    }

    /// Downloads to the end of the file, and resumes after interruptions for as long as it gets further.
    fn receive_all(&self, partial: &mut Partial, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        let (mut retries, mut furthest) = (Retries::new(Patience::Retry), partial.len);
        // A proxy may answer HEAD with a length of 0 for any file, so an empty one is asked for too.
        while Some(partial.len) != self.size || partial.len == 0 {
            let Err(failure) = self.receive(partial, report) else { break };
            if matches!(failure, RequestFailure::Damaged(_) | RequestFailure::Local(_)) {
                return Err(failure);
            }
            if partial.len > furthest {
                (retries, furthest) = (Retries::new(Patience::Retry), partial.len);
            }
            retries.wait_after(failure)?;
        }
        Ok(())
    }

    /// Makes one request for the rest of the file.
    fn receive(&self, partial: &mut Partial, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        let name = quoted(self.name);
        let mut reply = self.client.send(Ask::From(partial.len), &self.path, &name)?;
        match reply.start() {
            Some(0) => partial.clear()?,
            Some(start) if start == partial.len => {}
            _ => {
                return Err(RequestFailure::Damaged(format!("the hub sent another part of {name} than was asked for")));
            }
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            report.inspect(|report| report(self.name, partial.len, self.size.unwrap_or(partial.len)));
            let count = reply.read(&mut buffer)?;
            match self.size {
                Some(size) if partial.len + count as u64 > size => {
                    return Err(RequestFailure::Damaged(format!("the hub sent more than the {size} bytes of {name}")));
                }
                Some(size) if count == 0 && partial.len < size => return Err(self.cut_short(partial.len, size)),
                _ if count == 0 => return Ok(()),
                _ => partial.append(&buffer[..count])?,
            }
        }
    }

    fn cut_short(&self, received: u64, expected: u64) -> RequestFailure {
        RequestFailure::Interrupted(format!(
            "the hub sent only {received} of {expected} bytes of {}",
            quoted(self.name)
        ))
    }

    /// Checks what is on the disk. A large file's ETag is its SHA-256, and a small one's is git's SHA-1
    /// of it or, on some mirrors, its plain SHA-1.
    fn check_hash(&self, partial: &mut Partial) -> Result<(), RequestFailure> {
        if !self.has_hash() {
            return Ok(());
        }
        let expected = self.etag.to_lowercase();
        let found = match expected.len() {
            64 => partial.digest(Context::new(&SHA256), "")?,
            _ => partial.digest(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), &format!("blob {}\0", partial.len))?,
        };
        if found == expected
            || (expected.len() == 40 && partial.digest(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), "")? == expected)
        {
            return Ok(());
        }
        Err(RequestFailure::Damaged(format!(
            "{} arrived with the hash {found}, and should have {expected}; it was not cached. Try again, and check any \
             proxy or mirror",
            quoted(self.name)
        )))
    }
}

/// A download in progress.
struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
}

impl Partial {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            Ok((file.metadata()?.len(), file))
        };
        let (len, file) = open().map_err(|cause| Error::io("write", &path, cause))?;
        Ok(Self { path, file, len })
    }

    fn failure(&self, cause: io::Error) -> RequestFailure {
        Error::io("write", &self.path, cause).into()
    }

    fn clear(&mut self) -> Result<(), RequestFailure> {
        self.len = 0;
        self.file.set_len(0).map_err(|cause| self.failure(cause))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), RequestFailure> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|cause| self.failure(cause))
    }

    /// The hash of `prefix` and the file, in hexadecimal.
    fn digest(&mut self, mut hash: Context, prefix: &str) -> Result<String, RequestFailure> {
        let (mut buffer, failed) = (vec![0; BUFFER_BYTES], |cause| Error::io("read", &self.path, cause));
        hash.update(prefix.as_bytes());
        self.file.rewind().map_err(failed)?;
        while let count @ 1.. = self.file.read(&mut buffer).map_err(failed)? {
            hash.update(&buffer[..count]);
        }
        Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn rename(&self, blob: &Path) -> Result<(), RequestFailure> {
        self.file.sync_all().and_then(|()| fs::rename(&self.path, blob)).map_err(|cause| self.failure(cause))
    }
}
