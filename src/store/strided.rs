//! Tensors whose elements lie in another order than row by row, read as if they did.

use super::header::TensorHeader;
use super::span::Span;
use crate::error::{Result, bail};

/// A stretch of the source is read at once if it has no more bytes than the first, or no more than the second and a
/// good share of them is wanted.
const SMALL_READ: usize = 4 << 10;
const LARGE_READ: usize = 4 << 20;

/// One dimension, with its strides in the source and in the result, in bytes.
#[derive(Clone, Copy)]
struct StridedDimension {
    size: usize,
    from: usize,
    to: usize,
}

struct View {
    source: Span,
    element: usize,
    dimensions: Vec<StridedDimension>,
}

/// The bytes of `entry`, whose first element is number `offset` of `storage`. The `strides` count elements too.
pub(crate) fn view(storage: &Span, entry: &TensorHeader, offset: usize, strides: &[usize]) -> Result<Span> {
    let (element, shape) = (entry.dtype.bitsize().div_ceil(8), &entry.shape);
    let steps = shape.iter().zip(strides).map(|(&size, &stride)| size.saturating_sub(1).saturating_mul(stride));
    let end = steps.fold(offset.saturating_add(1), usize::saturating_add).saturating_mul(element) as u64;
    let len = match entry.bytes().filter(|_| shape.len() == strides.len()) {
        Some(0) => return Ok(storage.part(0, 0)),
        Some(len) if end <= storage.len() => len,
        _ => bail!(
            Checkpoint,
            "{}{shape:?} with the strides {strides:?}, from element {offset} on, does not fit its storage of {} bytes",
            entry.dtype,
            storage.len()
        ),
    };
    let (mut dimensions, mut to) = (Vec::new(), element);
    for (&size, &stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1) {
        dimensions.insert(0, StridedDimension { size, from: stride * element, to });
        to *= size;
    }
    let start = (offset * element) as u64;
    let source = storage.part(start, end - start);
    if dimensions.iter().all(|dimension| dimension.from == dimension.to) {
        return Ok(source);
    }
    let view = View { source, element, dimensions };
    Ok(Span::computed(storage, &entry.name, len, move |offset, out| view.read(offset as usize, out)))
}

impl View {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let start = offset - offset % self.element;
        let len = (offset + out.len()).next_multiple_of(self.element) - start;
        if len == out.len() {
            return self.read_range(&self.dimensions, 0, start, out);
        }
        let mut whole = vec![0; len];
        self.read_range(&self.dimensions, 0, start, &mut whole)?;
        out.copy_from_slice(&whole[offset - start..][..out.len()]);
        Ok(())
    }

    /// Reads whole elements, from byte `start` on, of the slice that has `dimensions` and begins at byte `from` of the
    /// source. That range is some whole inner slices, with a part of one before and after them.
    fn read_range(
        &self,
        dimensions: &[StridedDimension],
        from: usize,
        mut start: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        let Some((outer, inner)) = dimensions.split_first() else { return self.gather(&mut [], from, out) };
        while !out.is_empty() {
            let (from, within) = (from + start / outer.to * outer.from, start % outer.to);
            let whole = if within == 0 { out.len() / outer.to } else { 0 };
            let len = if whole > 0 { whole * outer.to } else { out.len().min(outer.to - within) };
            let (part, rest) = out.split_at_mut(len);
            match whole {
                0 => self.read_range(inner, from, within, part)?,
                size => self.gather(&mut [&[StridedDimension { size, ..*outer }], inner].concat(), from, part)?,
            }
            (start, out) = (start + len, rest);
        }
        Ok(())
    }

    /// Reads a box of elements, which is halved along its longest stride until it is worth one read.
    fn gather(&self, dimensions: &mut [StridedDimension], from: usize, out: &mut [u8]) -> Result<()> {
        let extent = dimensions.iter().map(|own| (own.size - 1) * own.from).sum::<usize>() + self.element;
        let wanted = dimensions.iter().map(|own| own.size).product::<usize>() * self.element;
        let is_worth_it = extent <= SMALL_READ || extent <= LARGE_READ.min(4 * wanted);
        let longest = (0..dimensions.len()).filter(|&at| dimensions[at].size > 1).max_by_key(|&at| dimensions[at].from);
        let Some(at) = longest.filter(|_| !is_worth_it) else {
            let bytes = self.source.part(from as u64, extent as u64).read()?;
            scatter(dimensions, self.element, &bytes, out);
            return Ok(());
        };
        let (whole, half) = (dimensions[at], dimensions[at].size / 2);
        for (first, size) in [(0, half), (half, whole.size - half)] {
            dimensions[at].size = size;
            self.gather(dimensions, from + first * whole.from, &mut out[first * whole.to..])?;
        }
        dimensions[at] = whole;
        Ok(())
    }
}

/// Moves a box whose elements are runs of `run` bytes.
fn scatter(dimensions: &[StridedDimension], run: usize, from: &[u8], to: &mut [u8]) {
    match dimensions {
        [] => to[..run].copy_from_slice(&from[..run]),
        [outer @ .., last] if last.size == 1 || (last.from, last.to) == (run, run) => {
            scatter(outer, run * last.size, from, to);
        }
        [only] => {
            (0..only.size).for_each(|at| to[at * only.to..][..run].copy_from_slice(&from[at * only.from..][..run]))
        }
        [first, inner @ ..] => {
            (0..first.size).for_each(|at| scatter(inner, run, &from[at * first.from..], &mut to[at * first.to..]));
        }
    }
}
