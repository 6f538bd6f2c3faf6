//! A graph made ready to launch: its text, and where each argument and result comes from.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::lower::{Parameter, lower};
use super::primitive::{Graph, Primitive};
use super::value::{Data, NamedArray};
use crate::axis::Type;
use crate::error::{Result, ensure};
use crate::runtime::{ProgramId, Storage, runtime};

pub(crate) struct Program {
    text: String,
    id: ProgramId,
    arguments: Vec<Argument>,
    /// On the CPU, each large result is written into memory of ours, donated after the arguments.
    scratch: Vec<Type>,
    outputs: Vec<(Source, Type)>,
}

struct Argument {
    input: usize,
    ty: Type,
    donated: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// An input as it is, or renamed: XLA never sees it, so it is not copied.
    Input(usize),
    Result(usize),
}

impl Program {
    /// `donations` lists the inputs whose memory may be reused, each with the output that replaces it.
    pub fn new(graph: Graph, donations: &[(usize, usize)]) -> Result<Self> {
        Self::build(graph, donations, &|ty| Ok(Storage::is_large(ty) && runtime()?.client.is_cpu()))
    }

    /// The StableHLO of `graph`, for any platform. It needs no plugin.
    pub fn stablehlo(graph: Graph, donations: &[(usize, usize)]) -> Result<String> {
        Ok(Self::build(graph, donations, &|_| Ok(false))?.text)
    }

    fn build(
        mut graph: Graph,
        donations: &[(usize, usize)],
        wants_scratch: &dyn Fn(&Type) -> Result<bool>,
    ) -> Result<Self> {
        let outputs = forward_inputs(&mut graph);
        let live = graph.prune();
        let results: Vec<&Type> = graph.outputs.iter().map(|&var| &graph.types[var]).collect();

        let mut aliases = vec![None; graph.inputs.len()];
        let mut taken = vec![false; results.len()];
        let mut forwarded = vec![false; graph.inputs.len()];
        for (source, _) in &outputs {
            if let Source::Input(input) = *source {
                forwarded[input] = true;
            }
        }
        for &(input, output) in donations {
            let ty = &graph.types[graph.inputs[input]];
            if let Source::Result(result) = outputs[output].0
                && (ty.dtype(), ty.dims()) == (results[result].dtype(), results[result].dims())
                && !forwarded[input]
                && !taken[result]
            {
                (aliases[input], taken[result]) = (Some(result), true);
            }
        }

        let (mut arguments, mut parameters, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
        for (input, (&var, alias)) in graph.inputs.iter().zip(aliases).enumerate() {
            if live[var] || alias.is_some() {
                let ty = graph.types[var].clone();
                parameters.push(Parameter { var: Some(var), ty: ty.clone(), alias });
                arguments.push(Argument { input, ty, donated: alias.is_some() });
            }
        }
        for (result, &ty) in results.iter().enumerate() {
            if !taken[result] && wants_scratch(ty)? {
                parameters.push(Parameter { var: None, ty: ty.clone(), alias: Some(result) });
                scratch.push(ty.clone());
            }
        }
        let text = lower(&graph, &parameters);
        Ok(Self { id: ProgramId::of(&text), text, arguments, scratch, outputs })
    }

    /// Launches the program. If that succeeds, the donated inputs that nothing else holds are
    /// consumed, and the caller must replace them.
    pub fn run<R: FromIterator<NamedArray>>(&self, inputs: &[&NamedArray]) -> Result<R> {
        if let Some(escaped) = inputs.iter().find(|input| matches!(input.data, Data::Traced { .. })) {
            return Err(escaped.no_values());
        }
        let computes = self.outputs.iter().any(|(source, _)| matches!(source, Source::Result(_)));
        let results = if computes { self.launch(inputs)? } else { SmallVec::new() };
        let output = |(source, ty): &(Source, Type)| {
            let data = match *source {
                Source::Input(input) => inputs[input].data.clone(),
                Source::Result(result) => Data::Device(results[result].clone()),
            };
            NamedArray { ty: ty.clone(), data }
        };
        Ok(self.outputs.iter().map(output).collect())
    }

    fn launch(&self, inputs: &[&NamedArray]) -> Result<SmallVec<[Arc<Storage>; 2]>> {
        let mut scalars = SmallVec::<[Arc<Storage>; 2]>::new();
        let mut kept = SmallVec::<[i64; 4]>::new();
        for (index, argument) in self.arguments.iter().enumerate() {
            let input = inputs[argument.input];
            // XLA would accept any buffer of the right byte size.
            ensure!(input.ty == argument.ty, DType, "a program for {} was given {}", argument.ty, input.ty);
            let shared = match &input.data {
                Data::Device(storage) => Arc::strong_count(storage) > 1,
                Data::Scalar(bits) => {
                    scalars.push(Storage::scalar(&input.ty, *bits)?);
                    true
                }
                _ => return Err(input.no_values()),
            };
            if argument.donated && shared {
                kept.push(index as i64);
            }
        }
        let executable = runtime()?.executables.get(self.id, &self.text)?;
        let scratch = self.scratch.iter().map(|ty| Storage::filled(ty, |_| Ok(()))).collect::<Result<Vec<_>>>()?;
        let mut scalars = scalars.iter();
        let arguments = self.arguments.iter().filter_map(|argument| match &inputs[argument.input].data {
            Data::Device(storage) => Some(&**storage),
            _ => scalars.next().map(|scalar| &**scalar),
        });
        let results = executable.execute(arguments.chain(&scratch).map(|storage| &storage.buffer), &kept)?;
        Ok(results.into_iter().map(|buffer| Arc::new(Storage { buffer })).collect())
    }
}

/// Leaves as the graph's outputs only the distinct values that need computing, and tells where
/// each of the original outputs comes from.
fn forward_inputs(graph: &mut Graph) -> Vec<(Source, Type)> {
    let mut origins: Vec<usize> = (0..graph.types.len()).collect();
    for step in &graph.steps {
        if matches!(step.primitive, Primitive::Rename(_) | Primitive::StopGradient) {
            origins[step.results.start] = origins[step.args[0]];
        }
    }
    let mut sources: FxHashMap<usize, Source> =
        graph.inputs.iter().enumerate().map(|(input, &var)| (var, Source::Input(input))).collect();
    let mut results = Vec::new();
    let locate = |&var: &usize| {
        let source = *sources.entry(origins[var]).or_insert_with(|| {
            results.push(origins[var]);
            Source::Result(results.len() - 1)
        });
        (source, graph.types[var].clone())
    };
    let outputs = graph.outputs.iter().map(locate).collect();
    graph.outputs = results;
    outputs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::error::ErrorKind;
    use crate::ir::{Trace, Unary};

    #[test]
    fn an_argument_of_the_right_size_and_the_wrong_dtype_is_refused() {
        let trace = Trace::begin();
        let negated = trace.input(Type::scalar(DType::F32)).unary(Unary::Neg).unwrap();
        let program = Program::new(trace.finish([&negated]).unwrap().graph, &[]).unwrap();
        let error = program.run::<Vec<_>>(&[&NamedArray::from_bits(DType::I32, 1)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DType);
    }
}
