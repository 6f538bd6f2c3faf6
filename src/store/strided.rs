//! Reading a strided (non-contiguous) tensor as if it were stored in row-major order.

use super::header::TensorHeader;
use super::span::Span;
use crate::error::{Result, bail};

/// A range of the source is fetched in one read if it has at most `SMALL_READ` bytes, or if it has at most `LARGE_READ`
/// bytes and at least a quarter of them are needed.
const SMALL_READ: usize = 4 << 10;
const LARGE_READ: usize = 4 << 20;

/// One dimension, with its strides in the source and in the result, in bytes.
#[derive(Clone, Copy)]
struct StridedDimension {
    size: usize,
    source_stride: usize,
    target_stride: usize,
}

/// A non-contiguous tensor in a storage.
struct StridedView {
    source: Span,
    element_bytes: usize,
    dimensions: Vec<StridedDimension>,
}

/// The row-major bytes of the tensor `entry`, which starts at `offset` in `storage`. As in PyTorch, `offset` and
/// `strides` are counted in elements.
pub(crate) fn view(storage: &Span, entry: &TensorHeader, offset: usize, strides: &[usize]) -> Result<Span> {
    let (element_bytes, shape) = (entry.dtype.bitsize().div_ceil(8), &entry.shape);
    let extents = shape.iter().zip(strides).map(|(&size, &stride)| size.saturating_sub(1).saturating_mul(stride));
    let end = extents.fold(offset.saturating_add(1), usize::saturating_add).saturating_mul(element_bytes) as u64;
    let len = match entry.bytes().filter(|_| shape.len() == strides.len()) {
        Some(0) => return Ok(storage.part(0, 0)),
        Some(len) if end <= storage.len() => len,
        _ => bail!(
            Checkpoint,
            "{}{shape:?} with strides {strides:?} and storage offset {offset} does not fit its storage of {} bytes",
            entry.dtype,
            storage.len()
        ),
    };
    let (mut dimensions, mut target_stride) = (Vec::new(), element_bytes);
    for (&size, &stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1) {
        dimensions.insert(0, StridedDimension { size, source_stride: stride * element_bytes, target_stride });
        target_stride *= size;
    }
    let start = (offset * element_bytes) as u64;
    let source = storage.part(start, end - start);
    if dimensions.iter().all(|dimension| dimension.source_stride == dimension.target_stride) {
        return Ok(source);
    }
    let view = StridedView { source, element_bytes, dimensions };
    Ok(Span::computed(storage, &entry.name, len, move |offset, out| view.read(offset as usize, out)))
}

impl StridedView {
    /// Fills `out` from byte `offset` of the row-major tensor. The range may start or end inside an element.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let start = offset - offset % self.element_bytes;
        let len = (offset + out.len()).next_multiple_of(self.element_bytes) - start;
        if len == out.len() {
            return self.read_range(&self.dimensions, 0, start, out);
        }
        let mut aligned = vec![0; len];
        self.read_range(&self.dimensions, 0, start, &mut aligned)?;
        out.copy_from_slice(&aligned[offset - start..][..out.len()]);
        Ok(())
    }

    /// Reads whole elements of the sub-tensor that has these `dimensions` and begins at byte `from` of the source. The
    /// read starts at row-major byte `start`. It covers some complete slices of the outermost dimension, and possibly a
    /// partial slice before and after them.
    fn read_range(
        &self,
        dimensions: &[StridedDimension],
        from: usize,
        mut start: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        let Some((outer, inner)) = dimensions.split_first() else { return self.gather(&mut [], from, out) };
        while !out.is_empty() {
            let slice_bytes = outer.target_stride;
            let (from, within) = (from + start / slice_bytes * outer.source_stride, start % slice_bytes);
            let full_slices = if within == 0 { out.len() / slice_bytes } else { 0 };
            let len = if full_slices > 0 { full_slices * slice_bytes } else { out.len().min(slice_bytes - within) };
            let (part, rest) = out.split_at_mut(len);
            match full_slices {
                0 => self.read_range(inner, from, within, part)?,
                size => self.gather(&mut [&[StridedDimension { size, ..*outer }], inner].concat(), from, part)?,
            }
            (start, out) = (start + len, rest);
        }
        Ok(())
    }

    /// Reads a box of elements. The box is halved along its largest source stride until one read can fetch it
    /// efficiently.
    fn gather(&self, dimensions: &mut [StridedDimension], from: usize, out: &mut [u8]) -> Result<()> {
        let reach = |dimension: &StridedDimension| (dimension.size - 1) * dimension.source_stride;
        let extent = dimensions.iter().map(reach).sum::<usize>() + self.element_bytes;
        let needed = dimensions.iter().map(|dimension| dimension.size).product::<usize>() * self.element_bytes;
        let fits_one_read = extent <= SMALL_READ || extent <= LARGE_READ.min(4 * needed);
        let splittable = (0..dimensions.len()).filter(|&index| dimensions[index].size > 1);
        let widest = splittable.max_by_key(|&index| dimensions[index].source_stride);
        let Some(index) = widest.filter(|_| !fits_one_read) else {
            let bytes = self.source.part(from as u64, extent as u64).read()?;
            scatter(dimensions, self.element_bytes, &bytes, out);
            return Ok(());
        };
        let (original, half) = (dimensions[index], dimensions[index].size / 2);
        for (first, size) in [(0, half), (half, original.size - half)] {
            dimensions[index].size = size;
            self.gather(dimensions, from + first * original.source_stride, &mut out[first * original.target_stride..])?;
        }
        dimensions[index] = original;
        Ok(())
    }
}

/// Copies a box of elements from source strides to target strides. Each element is `run` contiguous bytes.
fn scatter(dimensions: &[StridedDimension], run: usize, from: &[u8], to: &mut [u8]) {
    match dimensions {
        [] => to[..run].copy_from_slice(&from[..run]),
        [outer @ .., last] if last.size == 1 || (last.source_stride, last.target_stride) == (run, run) => {
            scatter(outer, run * last.size, from, to);
        }
        [only] => {
            for index in 0..only.size {
                to[index * only.target_stride..][..run].copy_from_slice(&from[index * only.source_stride..][..run]);
            }
        }
        [first, inner @ ..] => {
            for index in 0..first.size {
                scatter(inner, run, &from[index * first.source_stride..], &mut to[index * first.target_stride..]);
            }
        }
    }
}
