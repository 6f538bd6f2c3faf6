//! Downloading one file. A file becomes a blob in the cache only after its size and hash have been checked.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{ModelCache, size_of_file};
use super::client::{HubClient, RequestKind, Retries, RetryPolicy};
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
    /// The file's URL, relative to the endpoint.
    path: String,
    /// The name of the file's blob. On the hub it is the file's hash, but a mirror may use something else.
    pub etag: String,
    pub size: Option<u64>,
}

impl<'a> RemoteFile<'a> {
    /// Asks the hub for the file's ETag and size.
    pub fn describe(
        client: &'a HubClient,
        name: &'a str,
        path: String,
        retry_policy: RetryPolicy,
    ) -> Result<Self, RequestFailure> {
        let reply = Retries::new(retry_policy).run(|| client.send(RequestKind::Head, &path, &quoted(name)))?;
        let etag = header(&reply.headers, "etag").unwrap_or_default();
        let etag = etag.strip_prefix("W/").unwrap_or(etag).trim_matches('"').to_owned();
        // The ETag becomes a file name in the cache, so it must be safe as one.
        let is_plain = |c: char| c.is_ascii_graphic() && !"/\\".contains(c);
        if !(1..=128).contains(&etag.len()) || etag.starts_with('.') || !etag.chars().all(is_plain) {
            let problem = format!("the hub gave no usable ETag for {}; check HF_ENDPOINT and any proxy", quoted(name));
            return Err(RequestFailure::Malformed(problem));
        }
        let size = ["x-linked-size", "content-length"].into_iter().find_map(|name| header(&reply.headers, name));
        Ok(Self { client, name, path, etag, size: size.and_then(|size| size.parse().ok()) })
    }

    /// Whether a file exists at `path` and has the size that the hub reported, if it reported one.
    pub fn has_expected_size(&self, path: &Path) -> bool {
        size_of_file(path).is_some_and(|actual| self.size.is_none_or(|size| size == actual))
    }

    /// Downloads the start of a safetensors file, up to the end of its header.
    pub fn safetensors_header(&self) -> Result<Vec<u8>, RequestFailure> {
        let read_prefix = |len: u64| {
            let len = len.min(self.size.unwrap_or(len));
            Retries::new(RetryPolicy::Always).run(|| match len {
                0 => Ok(Vec::new()),
                _ => match self.client.send(RequestKind::First(len), &self.path, &quoted(self.name))?.bytes(len)? {
                    bytes if (bytes.len() as u64) < len => Err(self.truncated(bytes.len() as u64, len)),
                    bytes => Ok(bytes),
                },
            })
        };
        let start = read_prefix(8)?;
        match start.first_chunk().map(|length| u64::from_le_bytes(*length)) {
            Some(length) if length <= MAX_HEADER_BYTES => read_prefix(8 + length),
            // The length is invalid. The header parser will report that.
            _ => Ok(start),
        }
    }

    /// Adds the file to the snapshot of `commit`, downloading it first unless the cache has its blob.
    pub fn fetch(
        &self,
        cache: &ModelCache,
        commit: &str,
        report: Option<&DownloadProgress>,
    ) -> Result<(), RequestFailure> {
        let (lock, blob) = (cache.lock(&self.etag, self.name)?, cache.blob(&self.etag));
        if !self.has_expected_size(&blob) {
            // The name differs from Python's names for partial files, so Python never resumes ours without checking it.
            let writer_name = if lock.is_some() { "axtree".into() } else { format!("axtree-{}", std::process::id()) };
            let mut partial = PartialDownload::open(cache.blob(&format!("{}.{writer_name}.incomplete", self.etag)))?;
            let outcome = self.download(&mut partial, report).and_then(|()| partial.rename(&blob));
            let may_resume = lock.is_some() && self.has_hash() && partial.len >= WORTH_RESUMING;
            if outcome.as_ref().is_err_and(|failure| !(may_resume && failure.allows_cache_fallback())) {
                let _ = fs::remove_file(&partial.path);
            }
            outcome?;
        }
        Ok(cache.link(commit, self.name, &self.etag)?)
    }

    /// Whether the ETag looks like a SHA-1 or SHA-256 hash.
    fn has_hash(&self) -> bool {
        is_hexadecimal(&self.etag) && [40, 64].contains(&self.etag.len())
    }

    fn download(&self, partial: &mut PartialDownload, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        // Without a hash there is no way to verify the bytes that an earlier run left, so start again.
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
            // One corrupt download may be an accident in transit. A second one means that the server's copy is wrong.
            Err(RequestFailure::Damaged(_)) => attempt(),
            outcome => outcome,
        }
    }

    /// Downloads the rest of the file. It resumes after an interruption, and resets the retry count whenever it makes
    /// progress.
    fn receive_all(
        &self,
        partial: &mut PartialDownload,
        report: Option<&DownloadProgress>,
    ) -> Result<(), RequestFailure> {
        let (mut retries, mut furthest) = (Retries::new(RetryPolicy::Always), partial.len);
        // A proxy may answer HEAD with a length of 0 for every file, so even an empty file is requested.
        while Some(partial.len) != self.size || partial.len == 0 {
            let Err(failure) = self.receive(partial, report) else { break };
            if matches!(failure, RequestFailure::Damaged(_) | RequestFailure::Local(_)) {
                return Err(failure);
            }
            if partial.len > furthest {
                (retries, furthest) = (Retries::new(RetryPolicy::Always), partial.len);
            }
            retries.wait_after(failure)?;
        }
        Ok(())
    }

    /// Makes one request for the rest of the file.
    fn receive(&self, partial: &mut PartialDownload, report: Option<&DownloadProgress>) -> Result<(), RequestFailure> {
        let name = quoted(self.name);
        let mut reply = self.client.send(RequestKind::From(partial.len), &self.path, &name)?;
        match reply.start() {
            Some(0) => partial.clear()?,
            Some(start) if start == partial.len => {}
            _ => {
                return Err(RequestFailure::Damaged(format!(
                    "the hub sent a different byte range of {name} than was requested"
                )));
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
                Some(size) if count == 0 && partial.len < size => return Err(self.truncated(partial.len, size)),
                _ if count == 0 => return Ok(()),
                _ => partial.append(&buffer[..count])?,
            }
        }
    }

    fn truncated(&self, received: u64, expected: u64) -> RequestFailure {
        RequestFailure::Interrupted(format!(
            "the hub sent only {received} of {expected} bytes of {}",
            quoted(self.name)
        ))
    }

    /// Checks the file on disk against the ETag. A large file's ETag is its SHA-256. A small file's is its git blob
    /// SHA-1 or, on some mirrors, its plain SHA-1.
    fn check_hash(&self, partial: &mut PartialDownload) -> Result<(), RequestFailure> {
        if !self.has_hash() {
            return Ok(());
        }
        let expected = self.etag.to_lowercase();
        let actual = match expected.len() {
            64 => partial.digest(Context::new(&SHA256), "")?,
            _ => partial.digest(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), &format!("blob {}\0", partial.len))?,
        };
        if actual == expected
            || (expected.len() == 40 && partial.digest(Context::new(&SHA1_FOR_LEGACY_USE_ONLY), "")? == expected)
        {
            return Ok(());
        }
        Err(RequestFailure::Damaged(format!(
            "{} was downloaded with the hash {actual}, but {expected} was expected, so it was not cached. Try again, \
             and check any proxy or mirror",
            quoted(self.name)
        )))
    }
}

/// The file of a download in progress.
struct PartialDownload {
    path: PathBuf,
    file: File,
    len: u64,
}

impl PartialDownload {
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

    /// The hexadecimal hash of `prefix` followed by the file's contents.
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
