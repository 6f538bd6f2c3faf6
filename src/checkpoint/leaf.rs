//! Reading and writing leaves at byte ranges of files.

use std::fmt::Display;
use std::ops::Range;

use crate::axis::Type;
use crate::error::{Result, ensure};
use crate::host::are_values;
use crate::runtime::{Placement, Region, Storage, UploadSource};
use crate::store::span::Span;
use crate::store::text::shown;
use crate::trace::NamedArray;

/// When a shard consists of short runs, they are copied out of reads of this size, to avoid a system call for each.
const READ_AHEAD: usize = 64 << 10;

/// The byte ranges of files that, concatenated, hold a leaf in row-major order.
pub(crate) struct LeafSpans {
    spans: Vec<Span>,
    /// The offset in the leaf at which each span ends.
    ends: Vec<usize>,
}

impl LeafSpans {
    pub fn new(spans: Vec<Span>) -> Self {
        let mut end = 0;
        let ends = spans.iter().map(|span| {
            end += span.len() as usize;
            end
        });
        Self { ends: ends.collect(), spans }
    }

    /// Locates `len` bytes at `offset` of the leaf. For each span that holds some of them, it returns the span, the
    /// offset in that span, and the range of the requested bytes that it holds.
    fn locate(&self, offset: usize, len: usize) -> impl Iterator<Item = (&Span, u64, Range<usize>)> {
        let first = self.ends.partition_point(|&end| end <= offset);
        self.spans[first..].iter().zip(&self.ends[first..]).map_while(move |(span, &end)| {
            let start = end - span.len() as usize;
            let overlap = start.max(offset)..end.min(offset + len);
            (start < offset + len)
                .then(|| (span, (overlap.start - start) as u64, overlap.start - offset..overlap.end - offset))
        })
    }

    pub fn write(&self, leaf: &NamedArray) -> Result<()> {
        leaf.stream(&|offset, bytes| self.write_at(offset, bytes))
    }

    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.locate(offset, bytes.len())
            .try_for_each(|(span, span_offset, range)| span.write_at(span_offset, &bytes[range]))
    }

    fn read_at(&self, ty: &Type, offset: usize, out: &mut [u8]) -> Result<()> {
        self.locate(offset, out.len()).try_for_each(|(span, span_offset, range)| {
            let bytes = &mut out[range];
            span.read_at(span_offset, bytes)?;
            ensure!(
                are_values(bytes, ty.dtype()),
                Checkpoint,
                "{} holds a bool that is neither 0 nor 1, so the file is damaged",
                shown(span.path())
            );
            Ok(())
        })
    }

    /// Fills `out` with a `region` of the leaf, whose type is `ty`.
    fn read(&self, ty: &Type, region: &Region, out: &mut [u8]) -> Result<()> {
        let (run_bytes, offsets) = region.runs(ty);
        let is_one_run = run_bytes == region.len() * ty.dtype().size();
        let (mut buffer_start, mut buffer) = (0, Vec::new());
        out.chunks_mut(run_bytes).zip(offsets).try_for_each(|(run, offset)| {
            if run_bytes > READ_AHEAD / 16 || is_one_run {
                return self.read_at(ty, offset, run);
            }
            if offset + run_bytes > buffer_start + buffer.len() {
                buffer_start = offset;
                buffer.resize(READ_AHEAD.min(ty.bytes() - offset), 0);
                self.read_at(ty, buffer_start, &mut buffer)?;
            }
            run.copy_from_slice(&buffer[offset - buffer_start..][..run_bytes]);
            Ok(())
        })
    }
}

/// Leaves whose values have not been read yet. They are all read in one batch, so that many small leaves keep the
/// threads as busy as one large leaf does.
#[derive(Default)]
pub(crate) struct UnreadLeaves<'a> {
    leaves: Vec<&'a mut NamedArray>,
    sources: Vec<UploadSource<'a>>,
}

impl<'a> UnreadLeaves<'a> {
    /// Schedules `leaf` to be replaced by an array of type `ty` at `placement`. `read` supplies any region of the
    /// array, and works best on multiples of `grain` elements. Errors name `path`.
    pub fn add(
        &mut self,
        leaf: &'a mut NamedArray,
        path: impl Display,
        ty: &Type,
        placement: Option<Placement>,
        grain: usize,
        read: impl Fn(&Region, &mut [u8]) -> Result<()> + Sync + 'a,
    ) {
        let path = path.to_string();
        let read = move |region: &Region, out: &mut [u8]| read(region, out).map_err(|error| error.at(&path));
        self.leaves.push(leaf);
        self.sources.push(UploadSource::new(ty, placement, read).with_read_unit(grain));
    }

    /// Like [`add`](Self::add), for a leaf that is stored in exactly its final layout and dtype. A scalar without a
    /// placement stays on the host, and is read immediately.
    pub fn add_stored(
        &mut self,
        leaf: &'a mut NamedArray,
        path: impl Display,
        ty: &Type,
        placement: Option<Placement>,
        spans: LeafSpans,
    ) -> Result<()> {
        if ty.axes().is_empty() && placement.is_none() {
            let mut bytes = vec![0; ty.bytes()];
            spans.read_at(ty, 0, &mut bytes)?;
            *leaf = NamedArray::uploaded(ty.clone(), &bytes)?;
        } else {
            let leaf_type = ty.clone();
            self.add(leaf, path, ty, placement, 0, move |region, out| spans.read(&leaf_type, region, out));
        }
        Ok(())
    }

    /// Reads the values directly into the arrays' buffers, shard by shard, and waits until they are on the devices.
    pub fn read(self) -> Result<()> {
        let stored = Storage::uploaded(&self.sources)?;
        for ((leaf, source), storage) in self.leaves.into_iter().zip(&self.sources).zip(stored) {
            storage.wait()?;
            *leaf = NamedArray::from_storage(source.ty.clone(), storage);
        }
        Ok(())
    }
}
