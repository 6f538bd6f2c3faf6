//! Comparing the entries that two stored tensors both have.

use crate::axis::Axis;
use crate::axis_map::inspect::TensorSummary;
use crate::axis_map::pattern::all_layers;
use crate::error::Result;
use crate::store::header::Stored;
use crate::store::span::Span;

const WINDOW: u64 = 1 << 20;

/// Reads a span at rising offsets, with few calls however small the pieces are.
struct Window<'a> {
    span: &'a Span,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(span: &'a Span) -> Self {
        Self { span, start: 0, bytes: Vec::new() }
    }

    fn get(&mut self, offset: u64, len: u64) -> Result<&[u8]> {
        if offset + len > self.start + self.bytes.len() as u64 {
            self.bytes.resize(WINDOW.min(self.span.len() - offset) as usize, 0);
            self.span.read_at(offset, &mut self.bytes)?;
            self.start = offset;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..len as usize])
    }
}

/// Whether the `len` bytes at each pair of `offsets` are equal.
fn same_runs(a: &Span, b: &Span, offsets: impl Iterator<Item = [u64; 2]>, len: u64) -> Result<bool> {
    let (mut a, mut b) = (Window::new(a), Window::new(b));
    for [in_a, in_b] in offsets {
        for done in (0..len).step_by(WINDOW as usize) {
            let piece = WINDOW.min(len - done);
            if a.get(in_a + done, piece)? != b.get(in_b + done, piece)? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

pub(super) fn same_bytes(a: &Span, b: &Span) -> Result<bool> {
    Ok(a.len() == b.len() && same_runs(a, b, [[0, 0]].into_iter(), a.len())?)
}

/// Whether two tensors agree at every index that both have. Fused dimensions are taken apart.
pub(super) fn same_where_both(a: (&TensorSummary, &Stored), b: (&TensorSummary, &Stored)) -> Result<bool> {
    let ((a, a_stored), (b, b_stored)) = (a, b);
    let (bits, spans) = (a_stored.entry.dtype.bitsize(), [&a_stored.data, &b_stored.data]);
    if a.dtype != b.dtype || a.shape.len() != b.shape.len() || (a.shape != b.shape && bits < 8) {
        return Ok(false);
    }
    if a.shape == b.shape {
        return same_bytes(spans[0], spans[1]);
    }
    let mut sizes: Vec<[usize; 2]> = Vec::new();
    for dim in 0..a.shape.len() {
        let is_whole = |own: &TensorSummary| own.axes[dim].iter().map(Axis::size).product::<usize>() == own.shape[dim];
        match a.axes[dim].iter().map(Axis::name).eq(b.axes[dim].iter().map(Axis::name)) && is_whole(a) && is_whole(b) {
            true => sizes.extend(a.axes[dim].iter().zip(&b.axes[dim]).map(|(a, b)| [a.size, b.size])),
            false => sizes.push([a.shape[dim], b.shape[dim]]),
        }
    }
    // From the last dimension that differs on, the shared entries lie together.
    let last = sizes.iter().rposition(|[a, b]| a != b).unwrap_or(0);
    let shared: Vec<usize> = sizes.iter().map(|&[a, b]| a.min(b)).collect();
    let offset = |index: &[usize], side: usize| {
        let at = |dim: usize| index.get(dim).copied().unwrap_or(0);
        (sizes.iter().enumerate().fold(0, |offset, (dim, size)| offset * size[side] + at(dim)) * bits / 8) as u64
    };
    let len = (shared[last..].iter().product::<usize>() * bits / 8) as u64;
    let offsets = all_layers(&shared[..last]).map(|index| [offset(&index, 0), offset(&index, 1)]);
    Ok(len == 0 || same_runs(spans[0], spans[1], offsets, len)?)
}
