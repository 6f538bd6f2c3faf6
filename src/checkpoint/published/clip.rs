//! The part of a window that lies in one region of its leaf, such as a shard.

use std::ops::Range;

use super::window::{OverlapDimension, SharedElements};
use crate::axis::Type;
use crate::runtime::Region;

impl SharedElements {
    /// The elements of this window that are in a `region` of a leaf of the type `ty`, as windows on the region alone.
    pub fn within(&self, ty: &Type, region: &Region) -> Vec<Self> {
        let mut parts = Vec::from_iter((self.len() > 0).then(|| Self { stored: self.stored, ..Self::default() }));
        let (mut stride, mut region_stride) = (ty.len(), region.len());
        for (axis, range) in ty.axes().iter().zip(&region.ranges) {
            if parts.is_empty() {
                break;
            }
            let outer_stride = stride;
            (stride, region_stride) = (stride / axis.size, region_stride / range.len());
            // The stored factors of this axis, slowest first, with their distances counted in its entries.
            let of_axis =
                self.dimensions.iter().filter(|own| own.size > 1 && (stride..outer_stride).contains(&own.leaf));
            let mut factors: Vec<_> = of_axis.map(|own| OverlapDimension { leaf: own.leaf / stride, ..*own }).collect();
            factors.sort_by_key(|factor| std::cmp::Reverse(factor.leaf));

            let first = self.leaf / stride % axis.size;
            let end = first + factors.iter().map(|factor| factor.size).product::<usize>();
            let shared = range.start.max(first) - first..range.end.min(end).saturating_sub(first);
            let extended = |part: &Self, stretch: &Self| {
                let dimensions =
                    stretch.dimensions.iter().map(|own| OverlapDimension { leaf: own.leaf * region_stride, ..*own });
                Self {
                    stored: part.stored + stretch.stored,
                    leaf: part.leaf + (first + stretch.leaf - range.start) * region_stride,
                    dimensions: part.dimensions.iter().copied().chain(dimensions).collect(),
                }
            };
            let stretches = stretches(&factors, shared);
            parts =
                parts.iter().flat_map(|part| stretches.iter().map(move |stretch| extended(part, stretch))).collect();
        }
        parts
    }
}

/// Some `entries` of an axis that is the product of `factors`, as the fewest windows. A range that begins or ends inside
/// a head, say, is a part of a head, some whole heads, and a part of another.
fn stretches(factors: &[OverlapDimension], entries: Range<usize>) -> Vec<SharedElements> {
    let (mut windows, mut at) = (Vec::new(), entries.start);
    while at < entries.end {
        let index = |factor: &OverlapDimension| at / factor.leaf % factor.size;
        let slowest =
            factors.iter().position(|factor| at.is_multiple_of(factor.leaf) && at + factor.leaf <= entries.end);
        let mut dimensions = factors[slowest.unwrap_or(0)..].to_vec();
        if let Some(outer) = dimensions.first_mut() {
            outer.size = (outer.size - index(outer)).min((entries.end - at) / outer.leaf);
        }
        let stored = factors.iter().map(|factor| index(factor) * factor.stored).sum();
        let window = SharedElements { stored, leaf: at, dimensions };
        at += window.len();
        windows.push(window);
    }
    windows
}
