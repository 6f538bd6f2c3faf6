//! Reverse-mode gradients: a graph is replayed, and then walked backwards, in the open trace.
//!
//! The backward steps are ordinary primitives, so every transform applies to them again.

mod loops;
mod rules;

use rustc_hash::FxHashMap;

use super::build::barrier;
use super::stack::{Values, apply};
use super::value::NamedArray;
use crate::axis::{NameList, Type};
use crate::error::Result;
use crate::ir::{Binary, Control, Graph, Primitive, Reduction};
use loops::Tape;

/// A cotangent for each of some values; `None` is zero.
type Cotangents = Vec<Option<NamedArray>>;

fn carries_gradient(primitive: &Primitive, ty: &Type) -> bool {
    ty.dtype().is_float() && *primitive != Primitive::StopGradient
}

fn or_zeros(cotangent: Option<NamedArray>, like: &NamedArray) -> Result<NamedArray> {
    cotangent.map_or_else(|| NamedArray::cleared(&like.ty), Ok)
}

/// The outputs of `graph` and, given their cotangents, those of the inputs that are `wanted`.
pub(crate) fn pull_back(
    graph: &Graph,
    inputs: &[NamedArray],
    wanted: &[bool],
    seeds: Cotangents,
) -> Result<(Vec<NamedArray>, Cotangents)> {
    let active = graph.reached(wanted, &carries_gradient);
    let active_among = |vars: &[usize]| vars.iter().map(|&var| active[var]).collect::<Vec<_>>();
    let mut tapes = FxHashMap::default();
    let values = Values::replay(graph, inputs, |step, args| match &step.primitive {
        Primitive::Control(Control::Scan(scan)) if active[step.results.clone()].contains(&true) => {
            let (results, tape) = Tape::record(scan, args, &active_among(&step.args))?;
            tapes.insert(step.results.start, tape);
            Ok(results.into())
        }
        primitive => apply(primitive.clone(), args),
    })?;

    let mut sums: Cotangents = vec![None; graph.types.len()];
    let add = |sums: &mut Cotangents, vars: &[usize], terms: Cotangents| {
        for (&var, term) in vars.iter().zip(terms) {
            let Some(term) = term.filter(|_| active[var]) else { continue };
            let term = conform(&term, &graph.types[var])?;
            sums[var] = Some(sums[var].take().map_or(Ok(term.clone()), |sum| sum.binary(Binary::Add, &term))?);
        }
        Ok(())
    };
    add(&mut sums, &graph.outputs, seeds)?;
    for step in graph.steps.iter().rev() {
        let cotangents: Cotangents = step.results.clone().map(|var| sums[var].take()).collect();
        if cotangents.iter().all(Option::is_none) {
            continue;
        }
        let (args, wanted) = (values.of(&step.args), active_among(&step.args));
        let terms = match (&step.primitive, tapes.remove(&step.results.start)) {
            (_, Some(tape)) => tape.rewind(cotangents)?,
            (Primitive::Control(Control::Remat(body)), _) => recomputed(body, &args, &wanted, cotangents)?,
            (primitive, _) => {
                let results = &values.0[step.results.clone()];
                let cotangents =
                    cotangents.into_iter().zip(results).map(|(cotangent, result)| or_zeros(cotangent, result));
                let cotangents = cotangents.collect::<Result<Vec<_>>>()?;
                let term = |(index, wanted)| {
                    if wanted { rules::cotangent(primitive, &args, index, results, &cotangents) } else { Ok(None) }
                };
                wanted.into_iter().enumerate().map(term).collect::<Result<_>>()?
            }
        };
        add(&mut sums, &step.args, terms)?;
    }
    Ok((values.of(&graph.outputs), graph.inputs.iter().map(|&var| sums[var].take()).collect()))
}

/// Undoes broadcasting and reordering, so that no rule has to: sums over the axes that `ty` lacks,
/// and spreads along those that `cotangent` lacks.
fn conform(cotangent: &NamedArray, ty: &Type) -> Result<NamedArray> {
    let extra: NameList = cotangent.ty.names().filter(|&name| !ty.has(name)).collect();
    cotangent.reduce(Reduction::Sum, &extra)?.expanded(ty.axes())
}

/// The barrier ties the second computation to the cotangents, or XLA would merge it with the first.
fn recomputed(body: &Graph, args: &[NamedArray], wanted: &[bool], cotangents: Cotangents) -> Result<Cotangents> {
    let mut inputs = barrier(&args.iter().chain(cotangents.iter().flatten()).collect::<Vec<_>>())?;
    let mut tied = inputs.split_off(args.len()).into_iter();
    let seeds = cotangents.iter().map(|cotangent| cotangent.as_ref().and_then(|_| tied.next())).collect();
    Ok(pull_back(body, &inputs, wanted, seeds)?.1)
}
