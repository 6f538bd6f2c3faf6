//! The mapping from a graph's inputs and outputs to the arguments and results that XLA sees.

use rustc_hash::FxHashMap;

use crate::axis::Type;
use crate::ir::{Graph, Primitive};

/// A graph that is pruned to what XLA must compute, and the way to recover its original outputs.
pub(super) struct Interface {
    /// The pruned graph. Its outputs are XLA's results: the distinct values that need computing.
    pub graph: Graph,
    /// For each variable, whether a result depends on it.
    pub live: Vec<bool>,
    /// The donated inputs, as pairs of an input and the output that may reuse its buffer.
    pub donations: Vec<(usize, usize)>,
    /// The source and type of each output of the original graph.
    pub outputs: Vec<(OutputSource, Type)>,
}

/// Where an output of the original graph comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputSource {
    /// An input that is returned unchanged or only renamed. It bypasses XLA, so it is not copied.
    Input(usize),
    Result(usize),
}

impl Interface {
    pub fn new(mut graph: Graph, donations: &[(usize, usize)]) -> Self {
        let outputs = forward_inputs(&mut graph);
        let live = graph.prune();
        Self { graph, live, donations: donations.to_vec(), outputs }
    }
}

/// Reduces the graph's outputs to the distinct values that need computing, and returns the source of each original
/// output.
fn forward_inputs(graph: &mut Graph) -> Vec<(OutputSource, Type)> {
    // For each variable, the earliest variable that has the same elements.
    let mut underlying: Vec<usize> = (0..graph.types.len()).collect();
    for equation in &graph.equations {
        if matches!(equation.primitive, Primitive::Rename(_) | Primitive::StopGradient) {
            underlying[equation.results.start] = underlying[equation.args[0]];
        }
    }
    let mut sources: FxHashMap<usize, OutputSource> =
        graph.inputs.iter().enumerate().map(|(input, &var)| (var, OutputSource::Input(input))).collect();
    let mut results = Vec::new();
    let locate = |&var: &usize| {
        let source = *sources.entry(underlying[var]).or_insert_with(|| {
            results.push(underlying[var]);
            OutputSource::Result(results.len() - 1)
        });
        (source, graph.types[var].clone())
    };
    let outputs = graph.outputs.iter().map(locate).collect();
    graph.outputs = results;
    outputs
}
