//! Comparing the entries that two stored tensors both have.

use crate::axis_map::SizedFactor;
use crate::axis_map::inspect::TensorSummary;
use crate::error::Result;
use crate::store::header::StoredTensor;
use crate::store::span::Span;

const WINDOW: u64 = 1 << 20;

/// Reads a span at rising offsets, with few calls however small the pieces are.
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
            self.bytes.resize(WINDOW.min(self.span.len() - offset) as usize, 0);
            self.span.read_at(offset, &mut self.bytes)?;
            self.start = offset;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..len as usize])
    }
}

/// Two spans that are compared at rising offsets.
struct Pair<'a> {
    windows: [ReadAhead<'a>; 2],
    /// The size of an element.
    bytes: u64,
}

impl<'a> Pair<'a> {
    fn new(spans: [&'a Span; 2], bytes: u64) -> Self {
        Self { windows: spans.map(ReadAhead::new), bytes }
    }

    /// Whether the `len` elements at these `offsets` are equal.
    fn same_run(&mut self, offsets: [u64; 2], len: u64) -> Result<bool> {
        let ([a, b], [in_a, in_b], len) = (&mut self.windows, offsets.map(|at| at * self.bytes), len * self.bytes);
        for done in (0..len).step_by(WINDOW as usize) {
            let piece = WINDOW.min(len - done);
            if a.get(in_a + done, piece)? != b.get(in_b + done, piece)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether two products that begin at `offsets` agree at every index that both have. Their factors correspond.
    fn same_shared(&mut self, [a, b]: [&[SizedFactor]; 2], mut offsets: [u64; 2]) -> Result<bool> {
        let (Some((first_a, rest_a)), Some((first_b, rest_b))) = (a.split_first(), b.split_first()) else {
            return self.same_run(offsets, 1);
        };
        let strides = [rest_a, rest_b].map(|rest| SizedFactor::product(rest) as u64);
        if let (SizedFactor::Sum(terms_a), SizedFactor::Sum(terms_b)) = (first_a, first_b) {
            for (term_a, term_b) in terms_a.iter().zip(terms_b) {
                if !self.same_shared([&[term_a, rest_a].concat(), &[term_b, rest_b].concat()], offsets)? {
                    return Ok(false);
                }
                offsets[0] += SizedFactor::product(term_a) as u64 * strides[0];
                offsets[1] += SizedFactor::product(term_b) as u64 * strides[1];
            }
            return Ok(true);
        }
        let shared = first_a.size().min(first_b.size()) as u64;
        // From the last factor that differs on, the shared entries lie together.
        if rest_a == rest_b || strides.contains(&0) {
            return self.same_run(offsets, shared * strides[0].min(strides[1]));
        }
        for index in 0..shared {
            if !self.same_shared([rest_a, rest_b], [0, 1].map(|side| offsets[side] + index * strides[side]))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub(super) fn same_bytes(a: &Span, b: &Span) -> Result<bool> {
    Ok(a.len() == b.len() && Pair::new([a, b], 1).same_run([0, 0], a.len())?)
}

/// Whether two tensors agree at every index that both have. Fused dimensions are taken apart.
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
    Pair::new(spans, bits as u64 / 8).same_shared([&factors_a, &factors_b], [0, 0])
}
