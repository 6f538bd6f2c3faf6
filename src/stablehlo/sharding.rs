//! Shardings in the syntax of Shardy, XLA's partitioner. The axes of a mesh go by position too.

use super::writer::{Value, Writer};
use crate::axis::Name;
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
    /// Has each device hold all of the `chosen` axes, and leaves the others to the partitioner.
    pub(super) fn whole_along(&mut self, x: &Value, chosen: impl Fn(Name) -> bool) -> Value {
        if !self.partitioned {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| chosen(name).then_some(&[][..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }

    pub(super) fn constrain(&mut self, x: &Value, constraint: &Constraint) -> Value {
        if constraint.grid.devices.len() == 1 {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| constraint.split(name).map(|split| &split[..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }
}
