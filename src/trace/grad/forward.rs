//! Forward mode (JVP): a graph is replayed with a tangent next to each primal.
//!
//! An equation's VJP rule is a linear map from the cotangents of its results to those of its operands. Applying reverse
//! mode to that map transposes it, which gives the map from operand tangents to result tangents. So only the
//! control-flow primitives need JVP rules of their own.

use std::sync::Arc;

use super::cotangents::{Cotangents, accumulate, carries_gradient, pack, present, unpack};
use super::reverse::{equation_vjp, pull_back};
use crate::error::Result;
use crate::ir::{Control, Graph, Primitive, Scan, While};
use crate::trace::control::{remat, scan, switch, traced, while_loop};
use crate::trace::stack::{Closure, ReplayValues, apply};
use crate::trace::value::NamedArray;

type Tangents = Cotangents;

/// The JVP of `graph`: its outputs and their tangents. Inputs beyond the end of `tangents` have zero tangents.
pub(crate) fn push_forward(
    graph: &Graph,
    inputs: &[NamedArray],
    tangents: &[Option<NamedArray>],
) -> Result<(Vec<NamedArray>, Tangents)> {
    let mut tangent_of: Tangents = vec![None; graph.types.len()];
    graph.inputs.iter().zip(tangents).for_each(|(&var, tangent)| tangent_of[var] = tangent.clone());
    let values = ReplayValues::replay(graph, inputs, |equation, args| {
        let tangents: Tangents = equation.args.iter().map(|&var| tangent_of[var].clone()).collect();
        let is_differentiable =
            graph.types[equation.results.clone()].iter().any(|ty| carries_gradient(&equation.primitive, ty));
        if !is_differentiable || tangents.iter().all(Option::is_none) {
            return apply(equation.primitive.clone(), args);
        }
        let (results, tangents) =
            equation_jvp(&equation.primitive, &args.iter().copied().cloned().collect::<Vec<_>>(), &tangents)?;
        equation.results.clone().zip(tangents).for_each(|(var, tangent)| tangent_of[var] = tangent);
        Ok(results.into())
    })?;
    Ok((values.of(&graph.outputs), graph.outputs.iter().map(|&var| tangent_of[var].clone()).collect()))
}

/// The results of one equation, and their tangents.
fn equation_jvp(
    primitive: &Primitive,
    args: &[NamedArray],
    tangents: &[Option<NamedArray>],
) -> Result<(Vec<NamedArray>, Tangents)> {
    let results = || Ok(apply(primitive.clone(), &args.iter().collect::<Vec<_>>())?.into_vec());
    let Some(control) = primitive.control() else {
        let results = results()?;
        let tangents = transposed_vjp(primitive, args, tangents, &results, results.len())?;
        return Ok((results, tangents));
    };
    // The results that need a tangent, so that all branches and all iterations have the same signature.
    let marks = control.reached_results(&present(tangents), &carries_gradient);
    let mut packed = match control {
        Control::Scan(loop_op) => return scan_jvp(loop_op, args, tangents, &marks),
        Control::While(loop_op) => while_jvp(loop_op, args, tangents, &marks)?,
        Control::Switch(branches) => switch(&args[0], branches.len(), |branch| {
            with_tangents(&branches[branch], &args[1..], &tangents[1..], &marks)
        })?,
        Control::Remat(body, policy) => remat(*policy, || with_tangents(body, args, tangents, &marks))?,
        Control::Attention(_, portable) | Control::Lists(_, portable) => {
            return Ok((results()?, push_forward(&portable.silenced(), args, tangents)?.1));
        }
        Control::CustomVjp(custom) => {
            let results: Vec<NamedArray> = results()?;
            let mut result_tangents = transposed_vjp(primitive, args, tangents, &results, custom.outputs)?;
            // The residuals, which only the backward pass uses, get their tangents from the forward graph.
            result_tangents
                .extend(push_forward(&custom.forward().silenced(), args, tangents)?.1.drain(custom.outputs..));
            return Ok((results, result_tangents));
        }
    };
    let tangents = unpack(packed.split_off(marks.len()), &marks);
    Ok((packed, tangents))
}

/// The tangents of an equation's first `count` results, computed by transposing its VJP rule.
fn transposed_vjp(
    primitive: &Primitive,
    args: &[NamedArray],
    tangents: &[Option<NamedArray>],
    results: &[NamedArray],
    count: usize,
) -> Result<Tangents> {
    let wanted = present(tangents);
    let has_tangent: Vec<bool> =
        results.iter().enumerate().map(|(index, result)| index < count && result.ty.dtype().is_float()).collect();
    // The rule is linear, so it can be differentiated at any point. These zeros end up as dead code.
    let zeros = pack(&vec![None; results.len()], results, &has_tangent)?;
    let Closure { graph, captured } = traced(zeros.iter().map(NamedArray::ty), |cotangents| {
        let terms = equation_vjp(primitive, args, &wanted, results, unpack(cotangents, &has_tangent))?;
        let mut conformed = vec![None; args.len()];
        for ((sum, term), arg) in conformed.iter_mut().zip(terms).zip(args) {
            term.map_or(Ok(()), |term| accumulate(sum, &term, &arg.ty))?;
        }
        pack(&conformed, args, &wanted)
    })?;
    let (linear, seeds) = (vec![true; zeros.len()], tangents.iter().flatten().cloned().map(Some).collect());
    let mut tangents =
        pull_back(&Arc::new(graph).silenced(), &[zeros, captured].concat(), &linear, seeds)?.1.into_iter();
    Ok(has_tangent[..count].iter().map(|&is_float| if is_float { tangents.next().flatten() } else { None }).collect())
}

/// The outputs of `graph`, followed by the tangents of the marked outputs.
fn with_tangents(
    graph: &Graph,
    inputs: &[NamedArray],
    tangents: &[Option<NamedArray>],
    marks: &[bool],
) -> Result<Vec<NamedArray>> {
    let (outputs, tangents) = push_forward(graph, inputs, tangents)?;
    let tangents = pack(&tangents, &outputs, marks)?;
    Ok([outputs, tangents].concat())
}

/// The JVP of a while loop: the final carries, followed by the tangents of the marked carries.
fn while_jvp(
    loop_op: &While,
    args: &[NamedArray],
    tangents: &[Option<NamedArray>],
    marks: &[bool],
) -> Result<Vec<NamedArray>> {
    let [condition, body] = &loop_op.graphs;
    let carries = loop_op.carries;
    let (init, constants) = args.split_at(carries);
    while_loop(
        &[init, &pack(tangents, init, marks)?].concat(),
        |state| Ok(ReplayValues::call(condition, state[..carries].iter().chain(constants))?.remove(0)),
        |mut state| {
            let carry_tangents = unpack(state.split_off(carries), marks);
            with_tangents(
                body,
                &[&state[..], constants].concat(),
                &[&carry_tangents[..], &tangents[carries..]].concat(),
                marks,
            )
        },
    )
}

/// The JVP of a scan: a single scan over both the primals and the tangents.
fn scan_jvp(
    loop_op: &Scan,
    args: &[NamedArray],
    tangents: &[Option<NamedArray>],
    marks: &[bool],
) -> Result<(Vec<NamedArray>, Tangents)> {
    let carries = loop_op.carries;
    let first_constant = loop_op.carries + loop_op.sliced;
    let init = &args[..carries];
    let sliced = &args[carries..first_constant];
    let constants = &args[first_constant..];
    let (carry_marks, output_marks) = marks.split_at(carries);
    let sliced_marks = present(&tangents[carries..first_constant]);
    let init = [init, &pack(tangents, init, carry_marks)?].concat();
    let scanned = [sliced, &pack(&tangents[carries..], sliced, &sliced_marks)?].concat();
    let (mut last, mut stacks) = scan(loop_op.over, &init, &scanned, |mut state, mut slices| {
        let carry_tangents = unpack(state.split_off(carries), carry_marks);
        let slice_tangents = unpack(slices.split_off(sliced.len()), &sliced_marks);
        let inputs = [&state[..], &slices, constants].concat();
        let (outputs, tangents) = push_forward(
            &loop_op.body,
            &inputs,
            &[&carry_tangents[..], &slice_tangents, &tangents[first_constant..]].concat(),
        )?;
        let (next, outputs) = outputs.split_at(carries);
        Ok((
            [next, &pack(&tangents, next, carry_marks)?].concat(),
            [outputs, &pack(&tangents[carries..], outputs, output_marks)?].concat(),
        ))
    })?;
    let tangents =
        [unpack(last.split_off(carries), carry_marks), unpack(stacks.split_off(output_marks.len()), output_marks)]
            .concat();
    Ok(([last, stacks].concat(), tangents))
}
