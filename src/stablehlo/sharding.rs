//! Sharding annotations for Shardy, XLA's partitioner. Mesh axes are named by position (`m0`, `m1`), so their names do
//! not affect the text.

use super::writer::{Value, Writer, tensor};
use crate::axis::{Axis, AxisList, Name};
use crate::error::list;
use crate::runtime::{Constraint, DeviceGrid, Placement, Split};

/// The declaration of the program's mesh.
pub(super) fn mesh(grid: DeviceGrid) -> String {
    let axes = grid.axes.iter().enumerate().map(|(index, axis)| format!("\"m{index}\"={}", axis.size));
    format!("sdy.mesh @mesh = <[{}]>\n", list(axes))
}

/// A sharding attribute, given the mesh axes of each dimension. `None` leaves a dimension open for the partitioner to
/// decide.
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

/// The sharding attribute of an argument or a result. Without a placement, the value is replicated.
pub(super) fn placed(value: &Value, placement: Option<Placement>) -> String {
    attribute((0..value.axes.len()).map(|dim| Some(placement.map_or(&[][..], |placement| placement.split(dim)))))
}

impl Writer {
    /// Constrains `x` to be replicated along the `chosen` axes, and leaves the other axes to the partitioner.
    pub(super) fn replicate_along(&mut self, x: &Value, chosen: impl Fn(Name) -> bool) -> Value {
        if !self.partitioned {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| chosen(name).then_some(&[][..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }

    /// The known shardings of `axes`, skipping any that does not divide its axis or would use a mesh axis a second
    /// time.
    pub(super) fn known_splits(&self, axes: &[Axis]) -> Vec<(Name, Split)> {
        let mut splits: Vec<(Name, Split)> = Vec::new();
        for (axis, shardings) in axes.iter().filter_map(|axis| Some((axis, self.shardings.as_ref()?))) {
            let is_unused =
                |split: &&Split| splits.iter().all(|(_, taken)| !taken.iter().any(|axis| split.contains(axis)));
            let split =
                shardings.split(axis.name).filter(|split| axis.size.is_multiple_of(shardings.grid.block_count(split)));
            splits.extend(split.filter(is_unused).map(|split| (axis.name, split.clone())));
        }
        splits
    }

    /// Runs `body` on each device's shard of `args`, like `jax.shard_map`. `splits` gives the sharding of each axis
    /// name.
    ///
    /// The partitioner cannot see into a custom call, and would otherwise replicate its operands. `body` receives the
    /// argument shards, and fresh values for the result shards. `like` gives the global types of the results.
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
        let Some(grid) = self.shardings.as_ref().map(|shardings| shardings.grid) else {
            let results = fresh(self, like);
            return body(self, args, results);
        };
        let split =
            |name: Name| splits.iter().find(|(sharded, _)| *sharded == name).map_or(&[][..], |(_, split)| split);
        let shard = |value: &Value| {
            let axes: AxisList =
                value.axes.iter().map(|axis| axis.name.sized(axis.size / grid.block_count(split(axis.name)))).collect();
            value.relabeled(&axes, value.dtype)
        };
        let [shards, result_shards] =
            [args, like].map(|values| fresh(self, &values.iter().map(shard).collect::<Vec<_>>()));
        let outer = std::mem::take(&mut self.text);
        let returned = body(self, &shards, result_shards);
        self.terminate("sdy.return", &returned);
        let inner = std::mem::replace(&mut self.text, outer);
        let results = fresh(self, like);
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

    /// Lowers a user's sharding constraint. Axes that it does not mention are left to the partitioner.
    pub(super) fn constrain(&mut self, x: &Value, constraint: &Constraint) -> Value {
        if constraint.grid.devices.len() == 1 {
            return x.clone();
        }
        let sharding = attribute(x.names().map(|name| constraint.split(name).map(|split| &split[..])));
        self.like("sdy.sharding_constraint", &[x], &format!("{{sharding = {sharding}}}"))
    }
}
