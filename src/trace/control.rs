//! Tracing closures into subgraphs, and building the control-flow primitives from them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::stack::{Closure, Trace, apply};
use super::value::NamedArray;
use crate::axis::Type;
use crate::error::Result;
use crate::ir::{Attend, Control, CustomVjp, Graph, ListOperation, Primitive, RematPolicy, Scan, ScanSettings, While};
use crate::origin::Origin;

/// Calls `f` on tracers of these types, and returns the graph that it records.
pub(crate) fn traced<'a>(
    inputs: impl IntoIterator<Item = &'a Type>,
    f: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Closure> {
    let trace = Trace::begin()?;
    let outputs = f(inputs.into_iter().map(|ty| trace.input(ty.clone())).collect())?;
    trace.finish(&outputs)
}

pub(crate) fn types_of(arrays: &[NamedArray]) -> impl Iterator<Item = &Type> {
    arrays.iter().map(NamedArray::ty)
}

/// Broadcasts and transposes each array to the axes of the corresponding type.
fn shaped_as<'a>(arrays: &[NamedArray], types: impl IntoIterator<Item = &'a Type>) -> Result<Vec<NamedArray>> {
    arrays.iter().zip(types).map(|(array, ty)| array.expanded(ty.axes())).collect()
}

/// Gives several closures the same signature. Returns their graphs, and the distinct arrays that any of them captured.
/// Every graph takes all those arrays as its last inputs.
fn share_captures(closures: Vec<Closure>) -> (Vec<Arc<Graph>>, Vec<NamedArray>) {
    let (mut shared, mut position_by_identity) = (Vec::new(), FxHashMap::default());
    let mut position_of = |array: &NamedArray| {
        let next = shared.len();
        let position = array.identity().map_or(next, |identity| *position_by_identity.entry(identity).or_insert(next));
        shared.extend((position == next).then(|| array.clone()));
        position
    };
    let positions: Vec<Vec<usize>> =
        closures.iter().map(|closure| closure.captured.iter().map(&mut position_of).collect()).collect();
    let with_shared_inputs = |(Closure { mut graph, captured }, positions): (Closure, Vec<usize>)| {
        let vars = graph.inputs.split_off(graph.inputs.len() - captured.len());
        let mut vars: FxHashMap<usize, usize> = positions.into_iter().zip(vars).collect();
        for (position, array) in shared.iter().enumerate() {
            match vars.remove(&position) {
                Some(var) => graph.inputs.push(var),
                None => _ = graph.add_input(array.ty.clone()),
            }
        }
        Arc::new(graph)
    };
    (closures.into_iter().zip(positions).map(with_shared_inputs).collect(), shared)
}

/// Applies a control-flow primitive to the concatenation of `args`, unless it has neither results nor effects.
fn apply_control(control: Control, args: &[&[NamedArray]]) -> Result<Vec<NamedArray>> {
    let primitive = Primitive::Control(control);
    if primitive.result_types(&[])?.is_empty() && !primitive.has_effects() {
        return Ok(Vec::new());
    }
    Ok(apply(primitive, &args.iter().copied().flatten().collect::<Vec<_>>())?.into_vec())
}

/// The carries and the other outputs of a scan, or of one of its iterations.
pub(crate) type Scanned = (Vec<NamedArray>, Vec<NamedArray>);

/// Traces `body` once, on the carries and one slice of each array in `sliced`, and runs it along an axis.
///
/// The carries that `body` returns are broadcast to the axes of `init`.
pub(crate) fn scan(
    over: ScanSettings,
    init: &[NamedArray],
    sliced: &[NamedArray],
    body: impl FnOnce(Vec<NamedArray>, Vec<NamedArray>) -> Result<Scanned>,
) -> Result<Scanned> {
    let slice_types = sliced.iter().map(|x| x.ty.unstacked(over.axis.name)).collect::<Result<Vec<_>>>()?;
    let Closure { graph, captured } = traced(types_of(init).chain(&slice_types), |mut carries| {
        let slices = carries.split_off(init.len());
        let (next, outputs) = body(carries, slices)?;
        Ok([shaped_as(&next, types_of(init))?, outputs].concat())
    })?;
    let scan = Scan { body: Arc::new(graph), over, carries: init.len(), sliced: sliced.len() };
    let mut results = apply_control(Control::Scan(scan), &[init, sliced, &captured])?;
    let outputs = results.split_off(init.len());
    Ok((results, outputs))
}

/// Applies `body` to the carries for as long as `condition` returns a true scalar. The carries are broadcast as in
/// [`scan`].
pub(crate) fn while_loop(
    init: &[NamedArray],
    condition: impl FnOnce(Vec<NamedArray>) -> Result<NamedArray>,
    body: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let condition = traced(types_of(init), |carries| Ok(vec![condition(carries)?]))?;
    let body = traced(types_of(init), |carries| shaped_as(&body(carries)?, types_of(init)))?;
    let (graphs, constants) = share_captures(vec![condition, body]);
    let loop_op = While { graphs: [graphs[0].clone(), graphs[1].clone()], carries: init.len() };
    apply_control(Control::While(loop_op), &[init, &constants])
}

/// Runs the branch that `index` selects, which must be an i32 scalar less than `count`. The results of every branch are
/// broadcast to the axes of the first branch's results.
pub(crate) fn switch(
    index: &NamedArray,
    count: usize,
    mut branch: impl FnMut(usize) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let mut closures = vec![traced([], |_| branch(0))?];
    for number in 1..count {
        let closure = traced([], |_| shaped_as(&branch(number)?, closures[0].graph.output_types()))?;
        closures.push(closure);
    }
    let (branches, operands) = share_captures(closures);
    apply_control(Control::Switch(branches), &[std::slice::from_ref(index), &operands])
}

/// Runs `work`, and marks it to be rematerialized in the backward pass.
pub(crate) fn remat(policy: RematPolicy, work: impl FnOnce() -> Result<Vec<NamedArray>>) -> Result<Vec<NamedArray>> {
    let Closure { graph, captured } = traced([], |_| work())?;
    apply_control(Control::Remat(Arc::new(graph), policy), &[&captured])
}

/// The forward or backward pass of an attention. `portable` implements it for targets without a fused kernel.
pub(crate) fn attention(
    attend: Attend,
    operands: &[NamedArray],
    portable: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let Closure { graph, captured } = traced(types_of(operands), portable)?;
    apply_control(Control::Attention(attend, Arc::new(graph)), &[operands, &captured])
}

/// An operation on ragged lists. `portable` implements it for targets without a kernel.
pub(crate) fn on_lists(
    operation: ListOperation,
    operands: &[NamedArray],
    portable: impl FnOnce(Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<Vec<NamedArray>> {
    let Closure { graph, captured } = traced(types_of(operands), portable)?;
    apply_control(Control::Lists(operation, Arc::new(graph)), &[operands, &captured])
}

/// Returns the outputs and residuals of `forward`, with `backward` as its VJP rule. `backward` takes the residuals and
/// the cotangents of the outputs.
pub(crate) fn custom_vjp(
    inputs: &[NamedArray],
    forward: impl FnOnce(Vec<NamedArray>) -> Result<(Vec<NamedArray>, Vec<NamedArray>)>,
    backward: impl FnOnce(Vec<NamedArray>, Vec<NamedArray>) -> Result<Vec<NamedArray>>,
) -> Result<(Vec<NamedArray>, Vec<NamedArray>)> {
    let mut outputs = 0;
    let forward = traced(types_of(inputs), |inputs| {
        let (results, residuals) = forward(inputs)?;
        outputs = results.len();
        Ok([results, residuals].concat())
    })?;
    let types: Vec<&Type> = forward.graph.output_types().collect();
    let backward = traced([&types[outputs..], &types[..outputs]].concat(), |mut residuals| {
        let _origin = Origin { is_backward: true, ..Origin::current() }.enter();
        let cotangents = residuals.split_off(types.len() - outputs);
        shaped_as(&backward(residuals, cotangents)?, types_of(inputs))
    })?;
    let (graphs, constants) = share_captures(vec![forward, backward]);
    let custom = CustomVjp { graphs: [graphs[0].clone(), graphs[1].clone()], inputs: inputs.len(), outputs };
    let mut results = apply_control(Control::CustomVjp(custom), &[inputs, &constants])?;
    let residuals = results.split_off(outputs);
    Ok((results, residuals))
}
