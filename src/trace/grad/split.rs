//! Splitting a function and its VJP into two programs, for when the cotangents arrive only after the forward pass.

use super::cotangents::{pack, unpack};
use super::loops::is_cheap;
use super::reverse::pull_back;
use crate::error::Result;
use crate::ir::Graph;
use crate::trace::control::{traced, types_of};
use crate::trace::stack::{ReplayValues, fused};
use crate::trace::value::NamedArray;

/// The backward pass of a graph whose forward pass has already run.
#[derive(Clone)]
pub(crate) struct Backward {
    /// Maps the cotangents of the float outputs, followed by the residuals, to the cotangents of the inputs.
    graph: Graph,
    residuals: Vec<NamedArray>,
}

impl Backward {
    /// Runs `graph`. Returns its outputs, and the backward pass for its first `differentiated` inputs.
    pub fn record(graph: &Graph, inputs: &[NamedArray], differentiated: usize) -> Result<(Vec<NamedArray>, Self)> {
        let wanted: Vec<bool> = inputs[..differentiated].iter().map(|input| input.ty.dtype().is_float()).collect();
        let floats: Vec<bool> = graph.output_types().map(|ty| ty.dtype().is_float()).collect();
        let seed_types = graph.output_types().filter(|ty| ty.dtype().is_float());
        let joint = traced(types_of(inputs).chain(seed_types), |mut inputs| {
            let seeds = unpack(inputs.split_off(graph.inputs.len()), &floats);
            let (outputs, cotangents) = pull_back(graph, &inputs, &wanted, seeds)?;
            Ok([outputs, pack(&cotangents, &inputs, &vec![true; differentiated])?].concat())
        })?
        .graph;

        let (operands, seeds) = joint.inputs.split_at(inputs.len());
        let (outputs, cotangents) = joint.outputs.split_at(floats.len());
        let (needs_seeds, mut saved) = (joint.downstream_of(seeds), operands.to_vec());
        let (early, full) = joint.split_effects(&needs_seeds);
        let mut backward = Graph { outputs: cotangents.into(), ..full };
        backward.equations.retain(|equation| {
            let in_backward = equation.reads(&needs_seeds) || equation.args.is_empty() || is_cheap(&equation.primitive);
            saved.extend(equation.results.clone().filter(|_| !in_backward));
            in_backward
        });
        let needed = backward.prune();
        saved.retain(|&var| needed[var]);
        backward.inputs = [seeds, &saved].concat();
        let mut forward = Graph { inputs: operands.into(), outputs: [outputs, &saved].concat(), ..early };
        forward.prune();

        let mut outputs = fused(|| ReplayValues::call(&forward, inputs))?;
        let residuals = outputs.split_off(floats.len());
        Ok((outputs, Self { graph: backward, residuals }))
    }

    /// Computes the cotangents of the inputs from those of the outputs. Cotangents of non-float outputs are ignored.
    pub fn call(&self, cotangents: &[NamedArray]) -> Result<Vec<NamedArray>> {
        fused(|| {
            let floats = cotangents.iter().filter(|cotangent| cotangent.ty.dtype().is_float());
            let in_order =
                floats.zip(&self.graph.inputs).map(|(seed, &var)| seed.expanded(self.graph.types[var].axes()));
            ReplayValues::call(&self.graph, in_order.collect::<Result<Vec<_>>>()?.iter().chain(&self.residuals))
        })
    }
}
