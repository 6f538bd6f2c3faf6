//! Clipping a window to one region of its leaf, such as a shard.

use std::ops::Range;

use super::window::{Window, WindowDimension};
use crate::axis::Type;
use crate::runtime::Region;

impl Window {
    /// The elements of this window that are inside a `region` of a leaf of type `ty`. They are returned as windows
    /// whose leaf offsets and strides are relative to the region.
    pub fn within(&self, ty: &Type, region: &Region) -> Vec<Self> {
        let mut parts = Vec::from_iter((self.len() > 0).then(|| Self { stored: self.stored, ..Self::default() }));
        let (mut stride, mut region_stride) = (ty.len(), region.len());
        for (axis, range) in ty.axes().iter().zip(&region.ranges) {
            if parts.is_empty() {
                break;
            }
            let outer_stride = stride;
            (stride, region_stride) = (stride / axis.size, region_stride / range.len());
            // The stored factors of this axis, slowest first, with leaf strides counted in entries of the axis.
            let strides_in_axis = stride..outer_stride;
            let is_in_axis =
                |dimension: &&WindowDimension| dimension.size > 1 && strides_in_axis.contains(&dimension.leaf);
            let of_axis = self.dimensions.iter().filter(is_in_axis);
            let mut factors: Vec<_> =
                of_axis.map(|dimension| WindowDimension { leaf: dimension.leaf / stride, ..*dimension }).collect();
            factors.sort_by_key(|factor| std::cmp::Reverse(factor.leaf));

            let first = self.leaf / stride % axis.size;
            let end = first + factors.iter().map(|factor| factor.size).product::<usize>();
            let overlap = range.start.max(first) - first..range.end.min(end).saturating_sub(first);
            let extended = |part: &Self, segment: &Self| {
                let dimensions = segment
                    .dimensions
                    .iter()
                    .map(|dimension| WindowDimension { leaf: dimension.leaf * region_stride, ..*dimension });
                Self {
                    stored: part.stored + segment.stored,
                    leaf: part.leaf + (first + segment.leaf - range.start) * region_stride,
                    dimensions: part.dimensions.iter().copied().chain(dimensions).collect(),
                }
            };
            let segments = segments(&factors, overlap);
            parts = parts.iter().flat_map(|part| segments.iter().map(move |segment| extended(part, segment))).collect();
        }
        parts
    }
}

/// Covers a range of `entries` of an axis, which is the product of `factors`, with as few windows as possible. For
/// example, a range that begins and ends inside a head becomes a partial head, some complete heads, and another partial
/// head.
fn segments(factors: &[WindowDimension], entries: Range<usize>) -> Vec<Window> {
    let (mut windows, mut position) = (Vec::new(), entries.start);
    while position < entries.end {
        let index = |factor: &WindowDimension| position / factor.leaf % factor.size;
        let slowest = factors
            .iter()
            .position(|factor| position.is_multiple_of(factor.leaf) && position + factor.leaf <= entries.end);
        let mut dimensions = factors[slowest.unwrap_or(0)..].to_vec();
        if let Some(outer) = dimensions.first_mut() {
            outer.size = (outer.size - index(outer)).min((entries.end - position) / outer.leaf);
        }
        let stored = factors.iter().map(|factor| index(factor) * factor.stored).sum();
        let window = Window { stored, leaf: position, dimensions };
        position += window.len();
        windows.push(window);
    }
    windows
}
