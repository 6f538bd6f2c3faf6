//! Choosing where a program's results go.
//!
//! Shardy lays out what lies inside a program. The results are placed here, by axis name, so that
//! they are known without compiling, and are the same on every platform and version of XLA.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::axis::{Name, Type};
use crate::error::Result;
use crate::ir::{Graph, Primitive};
use crate::runtime::{Constraint, DeviceGrid, Placement, Split};

/// All constraints in `graph`, each with the type that it is put on.
pub(super) fn constraints(graph: &Graph) -> Vec<(&Type, &Constraint)> {
    let mut constraints = Vec::new();
    graph.for_each_equation(&mut |graph, equation| {
        if let Primitive::Shard(constraint) = &equation.primitive {
            constraints.push((&graph.types[equation.results.start], &**constraint));
        }
    });
    constraints
}

/// What the inputs and constraints of a graph say about how axes are split.
pub(super) struct ShardingHints {
    pub grid: DeviceGrid,
    /// A type that lies on the grid, for messages.
    pub first_sharded: Type,
    /// Those of the inputs, then those inside.
    examples: Vec<Constraint>,
    /// From new names to old.
    renames: Vec<(Name, Name)>,
    constrained: FxHashMap<usize, Arc<Constraint>>,
}

impl ShardingHints {
    /// `None` if all of `graph` runs on the first device.
    pub fn gather(graph: &Graph, inputs: &[Option<Placement>]) -> Result<Option<Self>> {
        let placed =
            graph.inputs.iter().zip(inputs).filter_map(|(&var, &placement)| {
                Some((&graph.types[var], Constraint::of(&graph.types[var], placement?)))
            });
        let inside = constraints(graph).into_iter().map(|(ty, constraint)| (ty, constraint.clone()));
        let (types, examples): (Vec<_>, Vec<_>) = placed.chain(inside).unzip();
        let Some(grid) = examples.first().map(|first| first.grid) else { return Ok(None) };
        if let Some(mismatch) = examples.iter().position(|example| example.grid != grid) {
            return Err(grid.mixed(types[0], (types[mismatch], Some(examples[mismatch].grid))));
        }
        let (mut renames, mut constrained) = (Vec::new(), FxHashMap::default());
        graph.for_each_equation(&mut |_, equation| {
            if let Primitive::Rename(pairs) = &equation.primitive {
                renames.extend(pairs.iter().filter(|pair| !pair.0.is_private()).map(|&(old, new)| (new, old)));
            }
        });
        for equation in &graph.equations {
            if let Primitive::Shard(constraint) = &equation.primitive {
                constrained.insert(equation.results.start, constraint.clone());
            }
        }
        Ok(Some(Self { grid, first_sharded: types[0].clone(), examples, renames, constrained }))
    }

    /// The first split that each axis is known to have, under its own name or the one that it had before.
    pub fn spread(&self) -> Constraint {
        let known = self.examples.iter().flat_map(|example| &example.splits).filter(|(_, split)| !split.is_empty());
        let renamed = self
            .renames
            .iter()
            .filter_map(|&(new, old)| Some((new, known.clone().find(|split| split.0 == old)?.1.clone())));
        Constraint { grid: self.grid, splits: known.clone().cloned().chain(renamed).collect() }
    }

    /// Where the result `var` goes. It is computed as a `ty` and returned as an `output`, which is
    /// that renamed, and it may replace a donated input.
    ///
    /// A constraint on it comes first, then the input that it replaces, then the most divided example
    /// with its axes. What is still open is split as any axis of the same name is, if it can be.
    pub fn place(&self, var: usize, ty: &Type, output: &Type, replaces: Option<Placement>) -> Placement {
        if ty.len() == 0 {
            return Placement::whole(self.grid);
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
            let divides = |split: &&Split| axis.size.is_multiple_of(self.grid.ways(split));
            if splits[dim].as_ref().filter(divides).is_some() {
                continue;
            }
            splits[dim] = None;
            let own = [axis.name, ty.axes()[dim].name];
            let older = self.renames.iter().filter(|rename| own.contains(&rename.0)).map(|rename| rename.1);
            let is_free = |split: &&Split| !splits.iter().flatten().flatten().any(|axis| split.contains(axis));
            let known = own.into_iter().chain(older).filter(|name| !name.is_private());
            let mut known = known.flat_map(|name| self.examples.iter().filter_map(move |example| example.split(name)));
            splits[dim] = known.find(|split| !split.is_empty() && divides(split) && is_free(split)).cloned();
        }
        Placement::spread(self.grid, splits.into_iter().map(Option::unwrap_or_default).collect())
    }
}

/// Where each output of `graph` would lie, if it ran on inputs with these placements.
pub(crate) fn output_placements(graph: &Graph, inputs: &[Option<Placement>]) -> Result<Vec<Option<Placement>>> {
    let hints = ShardingHints::gather(graph, inputs)?;
    let place = |&var: &usize| Some(hints.as_ref()?.place(var, &graph.types[var], &graph.types[var], None));
    Ok(graph.outputs.iter().map(place).collect())
}
