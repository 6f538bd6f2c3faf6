//! How the inputs and outputs of a graph relate to the arguments and results that XLA sees.

use rustc_hash::FxHashMap;

use crate::axis::Type;
use crate::ir::{Graph, Primitive};

pub(super) struct Interface {
    /// Its outputs are the results: the distinct values that need computing.
    pub graph: Graph,
    /// For each variable, whether a result needs it.
    pub live: Vec<bool>,
    /// The inputs whose memory may be reused, each with the output that replaces it.
    pub donations: Vec<(usize, usize)>,
    pub outputs: Vec<(OutputSource, Type)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputSource {
    /// An input as it is, or renamed: XLA never sees it, so it is not copied.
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

/// Leaves as the graph's outputs only the distinct values that need computing, and tells where
/// each of the original outputs comes from.
fn forward_inputs(graph: &mut Graph) -> Vec<(OutputSource, Type)> {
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
