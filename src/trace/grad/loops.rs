//! The VJP of a scan: a forward scan that saves residuals, and a reversed scan that consumes them.
//!
//! One iteration and its VJP are traced together as a joint graph. That graph is then split into the part that depends
//! on the cotangents and the part that does not, as in JAX's partial evaluation. Values that are cheap to recompute are
//! not saved.

use super::cotangents::{Cotangents, PullBack, carries_gradient, or_zeros};
use crate::axis::{Axis, Name};
use crate::error::Result;
use crate::ir::{Binary, Graph, Primitive, Scan, ScanSettings, Unary};
use crate::trace::control::scan;
use crate::trace::stack::{ReplayValues, Trace};
use crate::trace::value::NamedArray;

/// Everything that the backward scan needs from the forward scan.
pub(super) struct ScanResiduals {
    /// One backward iteration. It maps the seeds, the `scanned` slices and the constants to the operands' cotangents.
    backward: Graph,
    /// The scan's settings with a private axis name, because a residual may itself have an axis with the user's name.
    over: ScanSettings,
    public_axis: Axis,
    carries: usize,
    sliced: usize,
    /// The indices of the operands and results that are differentiated.
    active_args: Vec<usize>,
    active_results: Vec<usize>,
    args: Vec<NamedArray>,
    results: Vec<NamedArray>,
    /// The scanned inputs, followed by the stacked residuals.
    scanned: Vec<NamedArray>,
}

fn marked_indices(marks: impl IntoIterator<Item = bool>) -> Vec<usize> {
    marks.into_iter().enumerate().filter_map(|(index, marked)| marked.then_some(index)).collect()
}

fn renamed(arrays: &[NamedArray], old: Axis, new: Axis) -> Result<Vec<NamedArray>> {
    arrays.iter().map(|array| array.renamed(&[(old.name, new.name)])).collect()
}

impl ScanResiduals {
    /// Runs the forward scan, and saves the residuals that are needed for the cotangents of the `active` operands.
    pub fn record(
        scan_op: &Scan,
        args: &[&NamedArray],
        active: &[bool],
        pull_back: PullBack,
    ) -> Result<(Vec<NamedArray>, Self)> {
        let body = &*scan_op.body;
        let carries = scan_op.carries;
        let sliced = scan_op.sliced;
        let active = scan_op.fixed_point(active, &carries_gradient);
        let reached = body.reached(&active, &carries_gradient);
        let active_args = marked_indices(active.iter().copied());
        let outputs = body.outputs.iter().enumerate();
        let active_results =
            marked_indices(outputs.map(|(index, &var)| if index < carries { active[index] } else { reached[var] }));

        // Trace one iteration together with its VJP.
        let trace = Trace::begin()?;
        let inputs: Vec<_> = body.inputs.iter().map(|&var| trace.input(body.types[var].clone())).collect();
        let mut seeds = vec![None; body.outputs.len()];
        for &index in &active_results {
            seeds[index] = Some(trace.input(body.types[body.outputs[index]].clone()));
        }
        let (mut outputs, mut cotangents) = pull_back(body, &inputs, &active, seeds)?;
        for &index in &active_args {
            outputs.push(or_zeros(cotangents[index].take(), &inputs[index])?);
        }
        let joint = trace.finish(&outputs)?.graph;
        let (forward, backward) = split_joint(&joint, scan_op);

        // Run the forward half as a scan, which stacks the residuals.
        let public_axis = scan_op.over.axis;
        let over = ScanSettings {
            axis: Name::fresh(|name| name == public_axis.name || joint.mentions(name)).sized(public_axis.size),
            ..scan_op.over
        };
        let args: Vec<NamedArray> = args.iter().copied().cloned().collect();
        let mut scanned = renamed(&args[carries..][..sliced], public_axis, over.axis)?;
        let (mut results, mut stacks) = scan(over, &args[..carries], &scanned, |state, slices| {
            let mut next = ReplayValues::call(&forward, state.iter().chain(&slices).chain(&args[carries + sliced..]))?;
            let outputs = next.split_off(carries);
            Ok((next, outputs))
        })?;
        scanned.extend(stacks.split_off(body.outputs.len() - carries));
        results.extend(renamed(&stacks, over.axis, public_axis)?);
        let residuals =
            Self { backward, over, public_axis, carries, sliced, active_args, active_results, args, results, scanned };
        Ok((residuals.results.clone(), residuals))
    }

    /// Runs the backward scan, which computes the cotangents of the operands from those of the results.
    pub fn backward_pass(self, mut cotangents: Cotangents) -> Result<Cotangents> {
        let seed = |&index: &usize| or_zeros(cotangents[index].take(), &self.results[index]);
        let mut state = self.active_results.iter().map(seed).collect::<Result<Vec<_>>>()?;
        let first_constant = self.carries + self.sliced;
        // The active operands are in order: carries, then scanned inputs, then constants.
        let carries_end = self.active_args.partition_point(|&index| index < self.carries);
        let scanned_end = self.active_args.partition_point(|&index| index < first_constant);
        let mut scanned = renamed(&state.split_off(carries_end), self.public_axis, self.over.axis)?;
        scanned.extend(self.scanned);
        // A constant's cotangent is a sum over all iterations, so it becomes a carry too.
        for &index in &self.active_args[scanned_end..] {
            state.push(NamedArray::cleared(&self.args[index].ty)?);
        }
        let over = ScanSettings { reverse: !self.over.reverse, ..self.over };
        let (mut state, stacks) = scan(over, &state, &scanned, |state, slices| {
            let inputs = state[..carries_end].iter().chain(&slices).chain(&self.args[first_constant..]);
            let mut next = ReplayValues::call(&self.backward, inputs)?;
            let outputs = next.drain(carries_end..scanned_end).collect();
            for (term, sum) in next.iter_mut().zip(&state).skip(carries_end) {
                *term = sum.binary(Binary::Add, term)?;
            }
            Ok((next, outputs))
        })?;
        state.splice(carries_end..carries_end, renamed(&stacks, over.axis, self.public_axis)?);
        let mut terms = vec![None; self.args.len()];
        self.active_args.iter().zip(state).for_each(|(&index, term)| terms[index] = Some(term));
        Ok(terms)
    }
}

/// Splits the joint graph of one iteration into its forward and backward halves.
///
/// The forward half returns the residuals after its ordinary outputs. The backward half takes the seeds, the scanned
/// inputs, the residuals and the constants.
fn split_joint(joint: &Graph, scan_op: &Scan) -> (Graph, Graph) {
    let (operands, seeds) = joint.inputs.split_at(scan_op.body.inputs.len());
    let (varying, constants) = operands.split_at(scan_op.carries + scan_op.sliced);
    let (carries, sliced) = varying.split_at(scan_op.carries);
    let (results, cotangents) = joint.outputs.split_at(scan_op.body.outputs.len());
    let needs_seeds = joint.downstream_of(seeds);
    let varies = joint.downstream_of(varying);

    let (early, full) = joint.split_effects(&needs_seeds);
    let mut backward = Graph { outputs: cotangents.into(), ..full };
    let mut residuals = carries.to_vec();
    backward.equations.retain(|equation| {
        let in_backward = equation.reads(&needs_seeds) || !equation.reads(&varies) || is_cheap(&equation.primitive);
        residuals.extend(equation.results.clone().filter(|_| !in_backward));
        in_backward
    });
    let needed = backward.prune();
    residuals.retain(|&var| needed[var]);
    backward.inputs = [seeds, sliced, &residuals, constants].concat();

    let mut forward = Graph { inputs: operands.into(), outputs: [results, &residuals].concat(), ..early };
    forward.prune();
    (forward, backward)
}

/// Whether recomputing the primitive, fused into its consumer, is cheaper than saving and loading its result.
pub(super) fn is_cheap(primitive: &Primitive) -> bool {
    match primitive {
        Primitive::Unary(op) => matches!(op, Unary::Neg | Unary::Abs | Unary::Sign | Unary::Not),
        Primitive::Binary(op) => !matches!(op, Binary::Pow | Binary::Atan2),
        Primitive::Compare(_)
        | Primitive::Select
        | Primitive::Convert(_)
        | Primitive::Bitcast(_)
        | Primitive::Broadcast(_)
        | Primitive::Rename(_)
        | Primitive::Reshape { .. }
        | Primitive::Slice { .. }
        | Primitive::Pad(..)
        | Primitive::StopGradient => true,
        _ => false,
    }
}
