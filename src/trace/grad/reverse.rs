//! Reverse mode (VJP): a graph is replayed into the open trace, and then walked backwards.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cotangents::{Cotangents, accumulate, carries_gradient, or_zeros, pack, present, unpack};
use super::loops::ScanResiduals;
use super::{linalg, rules};
use crate::error::{Result, bail, ensure};
use crate::ir::{Control, CustomVjp, Graph, Primitive, RematPolicy, Scan};
use crate::origin::Origin;
use crate::trace::build::barrier;
use crate::trace::control::switch;
use crate::trace::stack::{ReplayValues, apply};
use crate::trace::value::NamedArray;

/// Saved values of a graph's variables, which need not be recomputed.
type KnownValues = FxHashMap<usize, NamedArray>;

/// The values that an equation's forward pass saves for its backward pass, besides its operands and results.
enum Residuals {
    Scan(Box<ScanResiduals>),
    /// The variables and values of the products inside a remat with [`RematPolicy::KeepProducts`].
    Products(Vec<(usize, NamedArray)>),
}

/// The VJP of `graph`. Returns its outputs, and the cotangents of the `wanted` inputs, given the cotangents `seeds` of
/// the outputs.
pub(crate) fn pull_back(
    graph: &Graph,
    inputs: &[NamedArray],
    wanted: &[bool],
    seeds: Cotangents,
) -> Result<(Vec<NamedArray>, Cotangents)> {
    pull_back_with_known(graph, inputs, wanted, seeds, &KnownValues::default())
}

/// Like [`pull_back`], but the forward pass skips the equations whose results are `known`.
fn pull_back_with_known(
    graph: &Graph,
    inputs: &[NamedArray],
    wanted: &[bool],
    seeds: Cotangents,
    known: &KnownValues,
) -> Result<(Vec<NamedArray>, Cotangents)> {
    let active = graph.reached(wanted, &carries_gradient);
    let active_among = |vars: &[usize]| vars.iter().map(|&var| active[var]).collect::<Vec<_>>();
    let mut saved = FxHashMap::default();
    let values = ReplayValues::replay(graph, inputs, |equation, args| {
        if equation.results.clone().any(|var| known.contains_key(&var)) {
            return Ok(equation.results.clone().map(|var| known[&var].clone()).collect());
        }
        let is_active = active[equation.results.clone()].contains(&true);
        let (results, residuals) = match equation.primitive.control().filter(|_| is_active) {
            Some(Control::Scan(scan)) => {
                let (results, residuals) = ScanResiduals::record(scan, args, &active_among(&equation.args), pull_back)?;
                (results, Residuals::Scan(Box::new(residuals)))
            }
            Some(Control::Remat(body, RematPolicy::KeepProducts)) => {
                let body_values = ReplayValues::evaluate(body, args.iter().copied())?;
                let products = body.equations.iter().filter(|inner| inner.primitive.is_product());
                let product_vars = products.flat_map(|product| product.results.clone());
                let product_values = product_vars.map(|var| (var, body_values.by_var[var].clone())).collect();
                (body_values.of(&body.outputs), Residuals::Products(product_values))
            }
            _ => return apply(equation.primitive.clone(), args),
        };
        saved.insert(equation.results.start, residuals);
        Ok(results.into())
    })?;

    // The backward pass. `sums` accumulates the cotangent of each variable.
    let mut sums: Cotangents = vec![None; graph.types.len()];
    let add = |sums: &mut Cotangents, vars: &[usize], terms: Cotangents| {
        for (&var, term) in vars.iter().zip(terms) {
            if let Some(term) = term.filter(|_| active[var]) {
                accumulate(&mut sums[var], &term, &graph.types[var])?;
            }
        }
        Result::<()>::Ok(())
    };
    add(&mut sums, &graph.outputs, seeds)?;
    for equation in graph.equations.iter().rev() {
        let cotangents: Cotangents = equation.results.clone().map(|var| sums[var].take()).collect();
        if cotangents.iter().all(Option::is_none) {
            continue;
        }
        let operation = equation.origin.operation.or(Some(equation.primitive.member()));
        let _origin = Origin { operation, is_backward: true, ..equation.origin }.enter();
        let (args, wanted) = (values.of(&equation.args), active_among(&equation.args));
        let terms = match saved.remove(&equation.results.start) {
            Some(Residuals::Scan(residuals)) => residuals.backward_pass(cotangents)?,
            Some(Residuals::Products(products)) => {
                remat_vjp(&equation.primitive.subgraphs()[0], &args, &wanted, cotangents, products)?
            }
            None => {
                equation_vjp(&equation.primitive, &args, &wanted, &values.by_var[equation.results.clone()], cotangents)?
            }
        };
        add(&mut sums, &equation.args, terms)?;
    }
    Ok((values.of(&graph.outputs), graph.inputs.iter().map(|&var| sums[var].take()).collect()))
}

/// Computes the cotangents of an equation's `wanted` operands from those of its results. A cotangent may have different
/// axes than its operand, which [`accumulate`] corrects.
pub(super) fn equation_vjp(
    primitive: &Primitive,
    args: &[NamedArray],
    wanted: &[bool],
    results: &[NamedArray],
    cotangents: Cotangents,
) -> Result<Cotangents> {
    match primitive.control() {
        Some(Control::Scan(scan)) => {
            let scan = Scan { body: scan.body.silenced(), ..*scan };
            ScanResiduals::record(&scan, &args.iter().collect::<Vec<_>>(), wanted, pull_back)?
                .1
                .backward_pass(cotangents)
        }
        Some(Control::While(_)) => bail!(
            InvalidArgument,
            "a `while_loop` has no reverse-mode gradient, because the number of iterations to save residuals for is \
             unknown; use `scan` with a fixed number of iterations, or use `jvp`, `custom_vjp` or `stop_gradient`"
        ),
        Some(Control::Switch(branches)) => switch_vjp(branches, args, wanted, cotangents),
        Some(Control::Remat(body, _)) => remat_vjp(body, args, wanted, cotangents, Vec::new()),
        // The first derivative uses a `CustomVjp` that wraps this primitive, so only higher derivatives get here.
        Some(Control::Attention(_, portable) | Control::Lists(_, portable)) => {
            Ok(pull_back(&portable.silenced(), args, wanted, cotangents)?.1)
        }
        Some(Control::CustomVjp(custom)) => custom_rule_vjp(custom, args, wanted, results, cotangents),
        None if let Primitive::Linalg(op, matrix) = primitive => {
            linalg::cotangents(*op, *matrix, args, results, cotangents)
        }
        None => {
            let cotangents = cotangents.into_iter().zip(results).map(|(cotangent, result)| or_zeros(cotangent, result));
            let cotangents = cotangents.collect::<Result<Vec<_>>>()?;
            let term = |(index, &wanted): (usize, &bool)| {
                if wanted { rules::cotangent(primitive, args, index, results, &cotangents) } else { Ok(None) }
            };
            wanted.iter().enumerate().map(term).collect()
        }
    }
}

/// Rematerializes `body`, except for the `saved` values, and differentiates it.
///
/// The barrier makes the recomputation depend on the cotangents. Without it, XLA would merge the recomputation with the
/// forward pass.
fn remat_vjp(
    body: &Arc<Graph>,
    args: &[NamedArray],
    wanted: &[bool],
    cotangents: Cotangents,
    saved: Vec<(usize, NamedArray)>,
) -> Result<Cotangents> {
    let (saved_vars, saved): (Vec<_>, Vec<_>) = saved.into_iter().unzip();
    let mut inputs = barrier(&args.iter().chain(&saved).chain(cotangents.iter().flatten()).collect::<Vec<_>>())?;
    let seeds = unpack(inputs.split_off(args.len() + saved.len()), &present(&cotangents));
    let known = saved_vars.into_iter().zip(inputs.split_off(args.len())).collect();
    Ok(pull_back_with_known(&body.silenced(), &inputs, wanted, seeds, &known)?.1)
}

/// Differentiates only the branch that was taken, so the other branches cannot contribute a NaN.
///
/// The branch's forward pass is recomputed. Otherwise, every branch would have to allocate the residuals of all
/// branches.
fn switch_vjp(
    branches: &[Arc<Graph>],
    args: &[NamedArray],
    wanted: &[bool],
    cotangents: Cotangents,
) -> Result<Cotangents> {
    let operands = &args[1..];
    let terms = switch(&args[0], branches.len(), |branch| {
        let (_, terms) = pull_back(&branches[branch].silenced(), operands, &wanted[1..], cotangents.clone())?;
        pack(&terms, operands, &wanted[1..])
    })?;
    Ok(unpack(terms, wanted))
}

/// Applies the user's backward pass of a `custom_vjp`.
fn custom_rule_vjp(
    custom: &CustomVjp,
    args: &[NamedArray],
    wanted: &[bool],
    results: &[NamedArray],
    mut cotangents: Cotangents,
) -> Result<Cotangents> {
    let [forward, backward] = &custom.graphs;
    let (outputs, residuals) = results.split_at(custom.outputs);
    // The residuals have cotangents only in a higher derivative. Those are pulled back through the forward graph.
    let output_cotangents: Cotangents = cotangents[..custom.outputs].iter_mut().map(Option::take).collect();
    let mut terms = match cotangents.iter().any(Option::is_some) {
        true => pull_back(&forward.silenced(), args, wanted, cotangents)?.1,
        false => vec![None; args.len()],
    };
    if output_cotangents.iter().all(Option::is_none) {
        return Ok(terms);
    }
    let captured: Vec<bool> =
        wanted.iter().enumerate().map(|(index, &wanted)| wanted && index >= custom.inputs).collect();
    ensure!(
        !forward.reached_outputs(&captured, &carries_gradient)[..custom.outputs].contains(&true),
        InvalidArgument,
        "custom_vjp: the function captures an array that is being differentiated, but the backward rule returns no \
         cotangent for captured arrays; pass the array in the first argument, or apply `stop_gradient` to it"
    );
    let seeds = pack(&output_cotangents, outputs, &vec![true; outputs.len()])?;
    let inputs: Vec<&NamedArray> = residuals.iter().chain(&seeds).chain(&args[custom.inputs..]).collect();
    // Wrapped in a single equation, all the rule's effects depend on the cotangents. That keeps them in the backward
    // half when a scan's joint graph is split.
    let input_cotangents = match backward.has_effects() {
        true => {
            apply(Primitive::Control(Control::Remat(backward.clone(), RematPolicy::KeepNothing)), &inputs)?.into_vec()
        }
        false => ReplayValues::call(backward, inputs)?,
    };
    for (index, term) in input_cotangents.iter().enumerate().filter(|(index, _)| wanted[*index]) {
        accumulate(&mut terms[index], term, &args[index].ty)?;
    }
    Ok(terms)
}
