//! Reports the progress of writing, and stops it on request.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::request::ProgressCallback;
use crate::error::{Error, Result};
use crate::store::span::Span;

/// The most bytes that are written between two checks for cancellation.
pub(super) const CHUNK: u64 = 8 << 20;

/// Counts the bytes written. Every write goes through it, so it is also where a resize is cancelled.
pub(super) struct ProgressMeter<'a> {
    done: AtomicU64,
    total: u64,
    failed: AtomicBool,
    report: Option<&'a ProgressCallback>,
}

impl<'a> ProgressMeter<'a> {
    pub fn new(total: u64, report: Option<&'a ProgressCallback>) -> Self {
        Self { done: 0.into(), total, failed: false.into(), report }
    }

    /// Makes all further writes fail, and returns whether they had been stopped already.
    pub fn stop(&self) -> bool {
        self.failed.swap(true, Ordering::Relaxed)
    }

    /// Counts `bytes` as written, and calls the progress callback. With 0, this only checks for cancellation.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        if self.failed.load(Ordering::Relaxed) {
            return Err(Error::other("stopped"));
        }
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.report.map_or(Ok(()), |report| report(done.min(self.total), self.total))
    }

    pub fn write(&self, to: &Span, offset: u64, bytes: &[u8]) -> Result<()> {
        to.write_at(offset, bytes)?;
        self.wrote(&to.part(offset, bytes.len() as u64))
    }

    pub fn copy(&self, from: &Span, to: &Span) -> Result<()> {
        for start in (0..from.len()).step_by(CHUNK as usize) {
            let len = CHUNK.min(from.len() - start);
            from.part(start, len).copy_to(&to.part(start, len))?;
            self.wrote(&to.part(start, len))?;
        }
        Ok(())
    }

    fn wrote(&self, part: &Span) -> Result<()> {
        // Start flushing now, so that the disk works in parallel and the final sync is short.
        if part.len() >= CHUNK / 8 {
            part.start_flush();
        }
        self.advance(part.len())
    }
}
