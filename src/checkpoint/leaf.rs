//! Moving leaves from and to byte ranges of files.

use std::fmt::Display;
use std::ops::Range;

use crate::axis::Type;
use crate::error::{Result, ensure};
use crate::host::are_values;
use crate::runtime::{Placement, Region, Storage, UploadSource};
use crate::store::span::Span;
use crate::store::text::shown;
use crate::trace::NamedArray;

/// Short runs of a shard are taken from reads of this size, instead of costing a system call each.
const WINDOW: usize = 64 << 10;

/// The ranges of files that hold the row-major bytes of a leaf, one after another.
pub(crate) struct LeafSpans {
    spans: Vec<Span>,
    /// Where each ends in the leaf.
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

    /// Where the leaf's `len` bytes at `offset` lie: each span, the offset in it, and which of the bytes it has.
    fn locate(&self, offset: usize, len: usize) -> impl Iterator<Item = (&Span, u64, Range<usize>)> {
        let first = self.ends.partition_point(|&end| end <= offset);
        self.spans[first..].iter().zip(&self.ends[first..]).map_while(move |(span, &end)| {
            let start = end - span.len() as usize;
            let shared = start.max(offset)..end.min(offset + len);
            (start < offset + len)
                .then(|| (span, (shared.start - start) as u64, shared.start - offset..shared.end - offset))
        })
    }

    pub fn write(&self, leaf: &NamedArray) -> Result<()> {
        leaf.stream(&|offset, bytes| self.write_at(offset, bytes))
    }

    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.locate(offset, bytes.len()).try_for_each(|(span, at, range)| span.write_at(at, &bytes[range]))
    }

    fn read_at(&self, ty: &Type, offset: usize, out: &mut [u8]) -> Result<()> {
        self.locate(offset, out.len()).try_for_each(|(span, at, range)| {
            let own = &mut out[range];
            span.read_at(at, own)?;
            ensure!(
                are_values(own, ty.dtype()),
                Checkpoint,
                "{} holds a bool that is neither 0 nor 1",
                shown(span.path())
            );
            Ok(())
        })
    }

    /// Fills `out` with a `region` of the leaf, which is a `ty`.
    fn read(&self, ty: &Type, region: &Region, out: &mut [u8]) -> Result<()> {
        let ((len, offsets), is_one_run) = (region.runs(ty), |len| len == region.len() * ty.dtype().size());
        let (mut start, mut window) = (0, Vec::new());
        out.chunks_mut(len).zip(offsets).try_for_each(|(run, offset)| {
            if len > WINDOW / 16 || is_one_run(len) {
                return self.read_at(ty, offset, run);
            }
            if offset + len > start + window.len() {
                start = offset;
                window.resize(WINDOW.min(ty.bytes() - offset), 0);
                self.read_at(ty, start, &mut window)?;
            }
            run.copy_from_slice(&window[offset - start..][..len]);
            Ok(())
        })
    }
}

/// Leaves whose values are still in files. They are read together, so that many small ones keep the threads as busy as
/// a large one does.
#[derive(Default)]
pub(crate) struct UnreadLeaves<'a> {
    leaves: Vec<&'a mut NamedArray>,
    sources: Vec<UploadSource<'a>>,
}

impl<'a> UnreadLeaves<'a> {
    /// Has the `leaf` at `path` become a `ty` at `placement`, whose regions `read` gives, best `grain` elements at a time.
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
        self.sources.push(UploadSource::new(ty, placement, read).in_grains_of(grain));
    }

    /// As [`add`](Self::add), for a leaf that is stored as it is. A scalar stays on the host, and is read at once.
    pub fn add_stored(
        &mut self,
        leaf: &'a mut NamedArray,
        path: impl Display,
        ty: &Type,
        placement: Option<Placement>,
        parts: LeafSpans,
    ) -> Result<()> {
        if ty.axes().is_empty() && placement.is_none() {
            let mut bytes = vec![0; ty.bytes()];
            parts.read_at(ty, 0, &mut bytes)?;
            *leaf = NamedArray::uploaded(ty.clone(), &bytes)?;
        } else {
            let whole = ty.clone();
            self.add(leaf, path, ty, placement, 0, move |region, out| parts.read(&whole, region, out));
        }
        Ok(())
    }

    /// Reads the values straight into the arrays' memory, shard by shard, and waits until they are on the devices.
    pub fn read(self) -> Result<()> {
        let stored = Storage::uploaded(&self.sources)?;
        for ((leaf, source), storage) in self.leaves.into_iter().zip(&self.sources).zip(stored) {
            storage.wait()?;
            *leaf = NamedArray::from_storage(source.ty.clone(), storage);
        }
        Ok(())
    }
}
