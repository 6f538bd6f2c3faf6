//! Counting what is written, and stopping on request.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::request::ProgressCallback;
use crate::error::{Error, Result};
use crate::store::span::Span;

/// How much is written between two looks at whether to stop.
pub(super) const CHUNK: u64 = 8 << 20;

/// All writing goes through here, to be counted and to be stopped.
pub(super) struct Meter<'a> {
    done: AtomicU64,
    total: u64,
    failed: AtomicBool,
    report: Option<&'a ProgressCallback>,
}

impl<'a> Meter<'a> {
    pub fn new(total: u64, report: Option<&'a ProgressCallback>) -> Self {
        Self { done: 0.into(), total, failed: false.into(), report }
    }

    /// Stops all other writing, and says whether that had happened already.
    pub fn stop(&self) -> bool {
        self.failed.swap(true, Ordering::Relaxed)
    }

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
        // The disk then works while we do, and little is left for the final sync.
        if part.len() >= CHUNK / 8 {
            part.start_flush();
        }
        self.advance(part.len())
    }
}
