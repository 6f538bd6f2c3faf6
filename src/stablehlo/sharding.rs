//! Shardings in the syntax of Shardy, XLA's partitioner. The axes of a mesh go by position too.

use super::writer::{Value, Writer, tensor};
use crate::axis::{Axis, AxisList, Name};
use crate::error::list;
use crate::runtime::{Constraint, DeviceGrid, Placement, Split};

pub(super) fn mesh(grid: DeviceGrid) -> String {
    let axes = grid.axes.iter().enumerate().map(|(index, axis)| format!("\"m{index}\"={}", axis.size));
    format!("sdy.mesh @mesh = <[{}]>\n", list(axes))
}

/// `None` leaves a dimension to the partitioner.
fn attribute<'a>(splits: impl Iterator<Item = Option<&'a [usize]>>) -> String {
    format!("#sdy.sharding{}", dimensions(splits))
}

fn dimensions<'a>(splits: impl Iterator<Item = Option<&'a [usize]>>) -> String {
    let dimension = |split: Option<&[usize]>| match split {
        Some(split) => format!("{{{}}}", list(split.iter().map(|axis| format!("\"m{axis}\"")))),
        None => "{?}".into(),
    };
    format!("<@mesh, [{}]>", list(splits.map(dimension)))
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

    /// The splits of those of `axes` that are known to be split, with no mesh axis used twice.
    pub(super) fn known_splits(&self, axes: &[Axis]) -> Vec<(Name, Split)> {
        let mut splits: Vec<(Name, Split)> = Vec::new();
        for (axis, spread) in axes.iter().filter_map(|axis| Some((axis, self.spread.as_ref()?))) {
            let is_unused =
                |split: &&Split| splits.iter().all(|(_, taken)| !taken.iter().any(|axis| split.contains(axis)));
            let split = spread.split(axis.name).filter(|split| axis.size.is_multiple_of(spread.grid.ways(split)));
            splits.extend(split.filter(is_unused).map(|split| (axis.name, split.clone())));
        }
        splits
    }

    /// Runs `body` on each device's share of `args`, split by name as `splits` says. The partitioner cannot
    /// look into a kernel, and would otherwise give it whole arrays on every device. `body` gets the
    /// arguments, and fresh values for its results, which are shares of arrays like `like`.
    pub(super) fn on_each_device(
        &mut self,
        splits: &[(Name, Split)],
        args: &[Value],
        like: &[Value],
        body: impl FnOnce(&mut Self, &[Value], Vec<Value>) -> Vec<Value>,
    ) -> Vec<Value> {
        let fresh = |writer: &mut Self, like: &[Value]| {
            like.iter().map(|value| writer.fresh(&value.axes, value.dtype)).collect::<Vec<_>>()
        };
        let Some(grid) = self.spread.as_ref().map(|spread| spread.grid) else {
            let results = fresh(self, like);
            return body(self, args, results);
        };
        let split = |name: Name| splits.iter().find(|split| split.0 == name).map_or(&[][..], |split| &split.1);
        let shard = |value: &Value| {
            let axes: AxisList =
                value.axes.iter().map(|axis| axis.name.sized(axis.size / grid.ways(split(axis.name)))).collect();
            value.relabeled(&axes, value.dtype)
        };
        let [shards, result_shards] =
            [args, like].map(|values| fresh(self, &values.iter().map(shard).collect::<Vec<_>>()));
        let outer = std::mem::take(&mut self.text);
        let returned = body(self, &shards, result_shards);
        self.terminate("sdy.return", &returned);
        let (inner, results) = (std::mem::replace(&mut self.text, outer), fresh(self, like));
        let shardings =
            |values: &[Value]| list(values.iter().map(|value| dimensions(value.names().map(|name| Some(split(name))))));
        let types = |values: &[Value]| list(values.iter().map(tensor));
        self.text += &format!(
            "  {} = sdy.manual_computation({}) in_shardings=[{}] out_shardings=[{}] manual_axes={{{}}} ({}) {{\n{inner}  }} : ({}) -> ({})\n",
            list(&results),
            list(args),
            shardings(args),
            shardings(like),
            list((0..grid.axes.len()).map(|axis| format!("\"m{axis}\""))),
            list(shards.iter().map(|shard| format!("{shard}: {}", tensor(shard)))),
            types(args),
            types(like),
        );
        results
    }

    pub(super) fn constrain(&mut self, x: &Value, constraint: &Constraint) -> Value {
        if constraint.grid.devices.len() == 1 {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| constraint.split(name).map(|split| &split[..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }
}
