//! Choosing how a leaf is sharded while several hosts read it from a file or write it to one.

use crate::axis::Type;
use crate::runtime::Placement;

/// A shared disk is slow for contiguous runs that are shorter than this. For a leaf that is smaller still, it does not
/// matter.
const LONG_RUN: usize = 1 << 20;

/// A placement on the same mesh in which each device's shard of `ty` is a few long runs of the row-major bytes.
///
/// If a leaf is sharded along an inner axis, every row holds a short run from every device, so each host would touch
/// every page of the file. It is much faster for the devices to exchange those runs first.
pub(super) fn io_placement(ty: &Type, placement: Placement) -> Placement {
    let grid = placement.grid;
    let run_bytes = |placement: Placement| placement.runs(ty, 0).0;
    if !grid.spans_hosts() || ty.bytes() < LONG_RUN || run_bytes(placement) >= LONG_RUN {
        return placement;
    }
    let dim = ty.axes().iter().position(|axis| axis.size.is_multiple_of(grid.devices.len()));
    dim.map(|dim| Placement::slabs(grid, dim))
        .filter(|&slabs| run_bytes(slabs) > run_bytes(placement))
        .unwrap_or(placement)
}
