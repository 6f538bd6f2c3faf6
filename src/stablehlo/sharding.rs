//! Shardings in the syntax of Shardy, XLA's partitioner. The axes of a mesh go by position too.

use super::writer::{Value, Writer};
use crate::error::list;
use crate::runtime::{Constraint, Grid, Placement};

pub(super) fn mesh(grid: Grid) -> String {
    let axes = grid.axes.iter().enumerate().map(|(index, axis)| format!("\"m{index}\"={}", axis.size));
    format!("sdy.mesh @mesh = <[{}]>\n", list(axes))
}

/// `None` leaves a dimension to the partitioner.
fn attribute<'a>(splits: impl Iterator<Item = Option<&'a [usize]>>) -> String {
    let dimension = |split: Option<&[usize]>| match split {
        Some(split) => format!("{{{}}}", list(split.iter().map(|axis| format!("\"m{axis}\"")))),
        None => "{?}".into(),
    };
    format!("#sdy.sharding<@mesh, [{}]>", list(splits.map(dimension)))
}

pub(super) fn placed(value: &Value, placement: Option<Placement>) -> String {
    attribute((0..value.axes.len()).map(|dim| Some(placement.map_or(&[][..], |placement| placement.split(dim)))))
}

impl Writer {
    /// XLA clamps the start of a window so that it fits, but its partitioner does not, and then reads
    /// and writes the wrong entries.
    pub(super) fn clamp_for_partitioner(&mut self, start: Value, last: usize) -> Value {
        if !self.partitioned {
            return start;
        }
        let last = (last as i128).min(start.dtype.integer_range().1) as u64;
        let (first, last) = (self.constant(start.dtype, 0), self.constant(start.dtype, last));
        self.like("clamp", &[&first, &start, &last], "")
    }

    pub(super) fn constrain(&mut self, x: &Value, constraint: &Constraint) -> Value {
        if constraint.grid.devices.len() == 1 {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| constraint.split(name).map(|split| &split[..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }
}
