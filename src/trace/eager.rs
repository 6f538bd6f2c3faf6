//! Eager execution: running a graph immediately.

use super::value::{Data, NamedArray};
use crate::effects::{Watch, instrument, is_watched};
use crate::error::Result;
use crate::exec::{Program, output_placements};
use crate::ir::Graph;

/// Runs `graph`. If any input is a placeholder, nothing runs, and the results are placeholders too.
pub(super) fn run<R: FromIterator<NamedArray>>(graph: Graph, inputs: &[&NamedArray]) -> Result<R> {
    if let Some(input) = inputs.iter().find(|input| matches!(input.data, Data::Traced { .. } | Data::Hole)) {
        return Err(input.no_values());
    }
    if inputs.iter().any(|input| input.is_placeholder()) {
        let placements = output_placements(&graph, &inputs.iter().map(|input| input.placement()).collect::<Vec<_>>())?;
        let placeholder =
            |(&var, placement): (&usize, _)| NamedArray::new(graph.types[var].clone(), Data::Placeholder(placement));
        return Ok(graph.outputs.iter().zip(placements).map(placeholder).collect());
    }
    if is_watched(&graph)? {
        let (graph, watch) = instrument(graph, &|_| "an operand".into())?;
        return Ok(run_watched(&Program::cached(graph), &watch, inputs)?.into_iter().collect());
    }
    Program::cached(graph).run(inputs)
}

/// Runs an instrumented program and waits for it. Displays its prints, and returns its ordinary results or its first
/// failure.
pub(crate) fn run_watched(program: &Program, watch: &Watch, inputs: &[&NamedArray]) -> Result<Vec<NamedArray>> {
    let mut outputs: Vec<NamedArray> = run_program(program, inputs)?;
    let extra_outputs = outputs.split_off(watch.results);
    let needs_search = watch.report(extra_outputs.iter().map(NamedArray::read))?;
    drop(extra_outputs);
    if needs_search && let Some((graph, watch)) = watch.search()? {
        run_watched(&Program::cached(graph), &watch, inputs)?;
    }
    Ok(outputs)
}

/// Launches `program`. Fails if an input is a tracer that has escaped from its trace.
pub(crate) fn run_program<R: FromIterator<NamedArray>>(program: &Program, inputs: &[&NamedArray]) -> Result<R> {
    match inputs.iter().find(|input| matches!(input.data, Data::Traced { .. })) {
        Some(escaped) => Err(escaped.no_values()),
        None => program.run(inputs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::axis::Type;
    use crate::dtype::DType;
    use crate::error::ErrorKind;
    use crate::ir::Unary;
    use crate::trace::Trace;

    #[test]
    fn an_argument_of_the_right_size_and_the_wrong_dtype_is_refused() {
        let trace = Trace::begin().unwrap();
        let negated = trace.input(Type::scalar(DType::F32)).unary(Unary::Neg).unwrap();
        let program = Program::new(trace.finish([&negated]).unwrap().graph, &[]);
        let error = run_program::<Vec<_>>(&program, &[&NamedArray::from_bits(DType::I32, 1)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DType);
    }
}
