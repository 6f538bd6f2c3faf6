//! Comparing two stored tensors where they overlap.

use crate::axis_map::SizedFactor;
use crate::axis_map::inspect::TensorSummary;
use crate::error::Result;
use crate::store::header::StoredTensor;
use crate::store::span::Span;

const READ_AHEAD: u64 = 1 << 20;

/// A buffered reader for increasing offsets, which makes few system calls however small the reads are.
struct ReadAhead<'a> {
    span: &'a Span,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> ReadAhead<'a> {
    fn new(span: &'a Span) -> Self {
        Self { span, start: 0, bytes: Vec::new() }
    }

    fn get(&mut self, offset: u64, len: u64) -> Result<&[u8]> {
        if offset + len > self.start + self.bytes.len() as u64 {
            self.bytes.resize(READ_AHEAD.min(self.span.len() - offset) as usize, 0);
            self.span.read_at(offset, &mut self.bytes)?;
            self.start = offset;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..len as usize])
    }
}

/// Compares two spans at increasing offsets.
struct SpanComparer<'a> {
    readers: [ReadAhead<'a>; 2],
    /// The size of an element in bytes.
    element_bytes: u64,
}

impl<'a> SpanComparer<'a> {
    fn new(spans: [&'a Span; 2], element_bytes: u64) -> Self {
        Self { readers: spans.map(ReadAhead::new), element_bytes }
    }

    /// Whether the `len` elements at these `offsets` are equal.
    fn same_run(&mut self, offsets: [u64; 2], len: u64) -> Result<bool> {
        let [reader_a, reader_b] = &mut self.readers;
        let [start_a, start_b] = offsets.map(|offset| offset * self.element_bytes);
        let len = len * self.element_bytes;
        for done in (0..len).step_by(READ_AHEAD as usize) {
            let piece = READ_AHEAD.min(len - done);
            if reader_a.get(start_a + done, piece)? != reader_b.get(start_b + done, piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether two row-major blocks that begin at `offsets` agree at every index that both have. `a` and `b` are their
    /// factors, which correspond one to one.
    fn same_overlap(&mut self, [a, b]: [&[SizedFactor]; 2], mut offsets: [u64; 2]) -> Result<bool> {
        let (Some((first_a, rest_a)), Some((first_b, rest_b))) = (a.split_first(), b.split_first()) else {
            return self.same_run(offsets, 1);
        };
        let strides = [rest_a, rest_b].map(|rest| SizedFactor::product(rest) as u64);
        if let (SizedFactor::Sum(terms_a), SizedFactor::Sum(terms_b)) = (first_a, first_b) {
            for (term_a, term_b) in terms_a.iter().zip(terms_b) {
                if !self.same_overlap([&[term_a, rest_a].concat(), &[term_b, rest_b].concat()], offsets)? {
                    return Ok(false);
                }
                offsets[0] += SizedFactor::product(term_a) as u64 * strides[0];
                offsets[1] += SizedFactor::product(term_b) as u64 * strides[1];
            }
            return Ok(true);
        }
        let shared = first_a.size().min(first_b.size()) as u64;
        // If the remaining factors are equal, the overlap is one contiguous run.
        if rest_a == rest_b || strides.contains(&0) {
            return self.same_run(offsets, shared * strides[0].min(strides[1]));
        }
        for index in 0..shared {
            if !self.same_overlap([rest_a, rest_b], [0, 1].map(|side| offsets[side] + index * strides[side]))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether two spans have the same length and the same bytes.
pub(super) fn same_bytes(a: &Span, b: &Span) -> Result<bool> {
    Ok(a.len() == b.len() && SpanComparer::new([a, b], 1).same_run([0, 0], a.len())?)
}

/// Whether two tensors agree at every index that both have. A fused dimension, such as `head*head_dim`, is compared
/// factor by factor.
pub(super) fn same_where_both(a: (&TensorSummary, &StoredTensor), b: (&TensorSummary, &StoredTensor)) -> Result<bool> {
    let ((a, a_stored), (b, b_stored)) = (a, b);
    let (bits, spans) = (a_stored.entry.dtype.bitsize(), [&a_stored.data, &b_stored.data]);
    if a.dtype != b.dtype || a.shape.len() != b.shape.len() || (a.shape != b.shape && bits < 8) {
        return Ok(false);
    }
    if a.shape == b.shape {
        return same_bytes(spans[0], spans[1]);
    }
    let spelling = |factors: &[SizedFactor]| SizedFactor::spell(factors, "*", &|axis| axis.name().into());
    let (mut factors_a, mut factors_b) = (Vec::new(), Vec::new());
    for (dim_a, dim_b) in a.dims.iter().zip(&b.dims) {
        let corresponds = spelling(dim_a) == spelling(dim_b);
        for (factors, dim) in [(&mut factors_a, dim_a), (&mut factors_b, dim_b)] {
            factors.extend(if corresponds {
                dim.clone()
            } else {
                vec![SizedFactor::Unnamed(SizedFactor::product(dim))]
            });
        }
    }
    SpanComparer::new(spans, bits as u64 / 8).same_overlap([&factors_a, &factors_b], [0, 0])
}
