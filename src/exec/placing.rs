//! Choosing the shardings of a program's results.
//!
//! Shardy propagates shardings to the intermediate values. The results' shardings are chosen here, by axis name, so
//! that they are known without compiling, and are the same on every platform and version of XLA.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::axis::{Name, Type};
use crate::error::Result;
use crate::ir::{Graph, Primitive};
use crate::runtime::{Constraint, DeviceGrid, Placement, Split};

/// All sharding constraints in `graph` and its subgraphs, each with the type of the value that it constrains.
pub(super) fn constraints(graph: &Graph) -> Vec<(&Type, &Constraint)> {
    let mut constraints = Vec::new();
    graph.for_each_equation(&mut |graph, equation| {
        if let Primitive::Shard(constraint) = &equation.primitive {
            constraints.push((&graph.types[equation.results.start], &**constraint));
        }
    });
    constraints
}

/// The evidence about how axes are sharded, collected from a graph's inputs and sharding constraints.
pub(super) struct ShardingHints {
    pub grid: DeviceGrid,
    /// The type of one array on the grid, for error messages.
    pub first_sharded: Type,
    /// The shardings of the inputs, followed by the constraints in the graph.
    examples: Vec<Constraint>,
    /// The axis renamings in the graph, as `(new, old)`.
    renames: Vec<(Name, Name)>,
    /// The constraints on variables of the top-level graph.
    constrained: FxHashMap<usize, Arc<Constraint>>,
}

impl ShardingHints {
    /// Collects the hints. Returns `None` if the whole graph runs on the first device.
    pub fn gather(graph: &Graph, inputs: &[Option<Placement>]) -> Result<Option<Self>> {
        let placed =
            graph.inputs.iter().zip(inputs).filter_map(|(&var, &placement)| {
                Some((&graph.types[var], Constraint::of(&graph.types[var], placement?)))
            });
        let inside = constraints(graph).into_iter().map(|(ty, constraint)| (ty, constraint.clone()));
        let (types, examples): (Vec<_>, Vec<_>) = placed.chain(inside).unzip();
        let Some(grid) = examples.first().map(|first| first.grid) else { return Ok(None) };
        if let Some(mismatch) = examples.iter().position(|example| example.grid != grid) {
            return Err(grid.mismatch_error(types[0], (types[mismatch], Some(examples[mismatch].grid))));
        }
        let (mut renames, mut constrained) = (Vec::new(), FxHashMap::default());
        graph.for_each_equation(&mut |_, equation| {
            if let Primitive::Rename(pairs) = &equation.primitive {
                renames.extend(pairs.iter().filter(|(old, _)| !old.is_private()).map(|&(old, new)| (new, old)));
            }
        });
        for equation in &graph.equations {
            if let Primitive::Shard(constraint) = &equation.primitive {
                constrained.insert(equation.results.start, constraint.clone());
            }
        }
        Ok(Some(Self { grid, first_sharded: types[0].clone(), examples, renames, constrained }))
    }

    /// The known shardings of all axes. A renamed axis inherits that of its old name. Lookups use the first match.
    pub fn axis_shardings(&self) -> Constraint {
        let known = self.examples.iter().flat_map(|example| &example.splits).filter(|(_, split)| !split.is_empty());
        let renamed = self.renames.iter().filter_map(|&(new, old)| {
            let (_, split) = known.clone().find(|(name, _)| *name == old)?;
            Some((new, split.clone()))
        });
        Constraint { grid: self.grid, splits: known.clone().cloned().chain(renamed).collect() }
    }

    /// Chooses the placement of the result `var`. It is computed with the type `ty`, and returned with the type
    /// `output`, which differs only in axis names. `replaces` is the placement of the donated input that it replaces,
    /// if any.
    ///
    /// The first of these that exists decides: a constraint on `var`, the replaced input, or the most sharded example
    /// that has the same axis names. Any axis that is still undecided is then sharded like another axis of the same
    /// name, if its size allows that and the mesh axes are unused.
    pub fn place(&self, var: usize, ty: &Type, output: &Type, replaces: Option<Placement>) -> Placement {
        if ty.len() == 0 {
            return Placement::replicated(self.grid);
        }
        let best_example = || {
            let has_same_axes = |example: &&Constraint| {
                example.splits.len() == output.axes().len() && output.names().all(|name| example.split(name).is_some())
            };
            let mesh_axis_count =
                |example: &&Constraint| example.splits.iter().map(|(_, split)| split.len()).sum::<usize>();
            self.examples.iter().rev().filter(has_same_axes).max_by_key(mesh_axis_count)
        };
        let mut splits: Vec<Option<Split>> = match (self.constrained.get(&var), replaces) {
            (Some(constraint), _) => ty.names().map(|name| constraint.split(name).cloned()).collect(),
            (None, Some(placement)) => return placement,
            (None, None) => {
                let best_example = best_example();
                output.names().map(|name| best_example?.split(name).cloned()).collect()
            }
        };
        for (dim, axis) in output.axes().iter().enumerate() {
            let divides = |split: &&Split| axis.size.is_multiple_of(self.grid.block_count(split));
            if splits[dim].as_ref().filter(divides).is_some() {
                continue;
            }
            splits[dim] = None;
            let names = [axis.name, ty.axes()[dim].name];
            let former_names = self.renames.iter().filter(|(new, _)| names.contains(new)).map(|&(_, old)| old);
            let is_unused =
                |split: &&Split| !splits.iter().flatten().flatten().any(|mesh_axis| split.contains(mesh_axis));
            let public_names = names.into_iter().chain(former_names).filter(|name| !name.is_private());
            let mut candidates =
                public_names.flat_map(|name| self.examples.iter().filter_map(move |example| example.split(name)));
            splits[dim] = candidates.find(|split| !split.is_empty() && divides(split) && is_unused(split)).cloned();
        }
        Placement::sharded(self.grid, splits.into_iter().map(Option::unwrap_or_default).collect())
    }
}

/// The placement that each output of `graph` would have if it ran on inputs with these placements.
pub(crate) fn output_placements(graph: &Graph, inputs: &[Option<Placement>]) -> Result<Vec<Option<Placement>>> {
    let hints = ShardingHints::gather(graph, inputs)?;
    let place = |&var: &usize| Some(hints.as_ref()?.place(var, &graph.types[var], &graph.types[var], None));
    Ok(graph.outputs.iter().map(place).collect())
}
