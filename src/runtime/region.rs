//! A rectangular block of an array's elements: a shard, or a piece that is transferred at once.

use std::ops::Range;

use smallvec::SmallVec;

use crate::axis::{Axis, Type};

/// A range of indices along each axis. The region's elements are in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Region {
    pub ranges: SmallVec<[Range<usize>; 4]>,
}

impl Region {
    pub fn whole(ty: &Type) -> Self {
        Self { ranges: ty.axes().iter().map(|axis| 0..axis.size).collect() }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }

    /// Divides the region into pieces of at most `max_elements` elements, in row-major order.
    pub fn pieces(&self, max_elements: usize) -> Vec<Self> {
        let first_long_dim = self.ranges.iter().position(|range| range.len() > 1).filter(|_| self.len() > max_elements);
        let Some(dim) = first_long_dim else { return vec![self.clone()] };
        let range = &self.ranges[dim];
        let entries = (max_elements / (self.len() / range.len())).max(1);
        let pieces_from = |start: usize| {
            let mut part = self.clone();
            part.ranges[dim] = start..range.end.min(start + entries);
            part.pieces(max_elements)
        };
        range.clone().step_by(entries).flat_map(pieces_from).collect()
    }

    /// The region as contiguous runs of bytes within a row-major array of type `ty`. Returns the length, which is the
    /// same for all runs, and their offsets in order.
    pub fn runs(&self, ty: &Type) -> (usize, impl Iterator<Item = usize> + use<>) {
        let (mut len, mut first, mut stride) = (ty.dtype().size(), 0, ty.dtype().size());
        // For each axis that a run does not span, the region's size and the array's stride, innermost first.
        let mut outer_dims = SmallVec::<[(usize, usize); 4]>::new();
        for (range, size) in self.ranges.iter().zip(ty.axes().iter().map(Axis::size)).rev() {
            match len == stride {
                true => len *= range.len(),
                false => outer_dims.push((range.len(), stride)),
            }
            first += range.start * stride;
            stride *= size;
        }
        let count = outer_dims.iter().map(|(size, _)| size).product();
        let offset = move |run: usize| {
            let advance = |(offset, remainder), &(size, stride): &(usize, usize)| {
                (offset + remainder % size * stride, remainder / size)
            };
            outer_dims.iter().fold((first, run), advance).0
        };
        (len, (0..count).map(offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;

    #[test]
    fn the_runs_of_the_pieces_are_the_regions_elements_in_order() {
        let ty = Type::new([Axis::new("a", 3), Axis::new("b", 4), Axis::new("c", 5)], DType::I16).unwrap();
        for ranges in [[0..3, 0..4, 0..5], [1..3, 0..4, 0..5], [0..3, 2..4, 0..5], [1..3, 1..2, 1..4]] {
            let is_inside = |offset: &usize| {
                [offset / 40, offset / 10 % 4, offset / 2 % 5].iter().zip(&ranges).all(|(i, r)| r.contains(i))
            };
            let expected: Vec<usize> = (0..ty.bytes()).filter(is_inside).collect();
            for max_elements in [1, 2, 5, 7, 20, 45, 60] {
                let pieces = Region { ranges: ranges.iter().cloned().collect() }.pieces(max_elements);
                let bytes = pieces
                    .iter()
                    .map(|piece| piece.runs(&ty))
                    .flat_map(|(len, offset)| offset.flat_map(move |offset| offset..offset + len));
                assert_eq!(bytes.collect::<Vec<_>>(), expected);
                assert!(pieces.iter().all(|piece| piece.len() <= max_elements));
            }
        }
    }
}
