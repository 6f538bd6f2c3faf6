//! A graph made ready to launch, wherever its inputs lie.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::placing::constraints;
use super::plan::Plan;
use super::primitive::{Graph, Primitive};
use super::value::{Data, NamedArray};
use crate::axis::Type;
use crate::error::Result;
use crate::runtime::{Placement, runtime};

/// How many placements of its inputs one program remembers.
const MOST_PLANS: usize = 32;

type Placements = Vec<Option<Placement>>;

pub(crate) struct Program {
    /// Its outputs are the results: the distinct values that need computing.
    pub(super) graph: Graph,
    pub(super) live: Vec<bool>,
    /// The inputs whose memory may be reused, each with the output that replaces it.
    pub(super) donations: Vec<(usize, usize)>,
    pub(super) outputs: Vec<(Source, Type)>,
    constrained: bool,
    /// The plan for the first device, where nearly all programs run.
    home: OnceLock<Plan>,
    placed: Mutex<Vec<(Placements, Arc<Plan>)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// An input as it is, or renamed: XLA never sees it, so it is not copied.
    Input(usize),
    Result(usize),
}

impl Program {
    pub fn new(mut graph: Graph, donations: &[(usize, usize)]) -> Self {
        let outputs = forward_inputs(&mut graph);
        let live = graph.prune();
        let (constrained, donations) = (!constraints(&graph).is_empty(), donations.to_vec());
        Self { graph, live, donations, outputs, constrained, home: OnceLock::new(), placed: Mutex::default() }
    }

    /// The StableHLO for inputs that lie so, for any platform, and the devices that it runs on. It
    /// needs no plugin.
    pub fn stablehlo(&self, inputs: &[Option<Placement>]) -> Result<(String, &'static [usize])> {
        let plan = Plan::new(self, inputs, false)?;
        let devices = plan.devices();
        Ok((plan.text, devices))
    }

    /// Launches the program. If that succeeds, the donated inputs that nothing else holds are
    /// consumed, and the caller must replace them.
    pub fn run<R: FromIterator<NamedArray>>(&self, inputs: &[&NamedArray]) -> Result<R> {
        if let Some(escaped) = inputs.iter().find(|input| matches!(input.data, Data::Traced { .. })) {
            return Err(escaped.no_values());
        }
        let results = if self.graph.outputs.is_empty() {
            SmallVec::new()
        } else if self.constrained || inputs.iter().any(|input| input.placement().is_some()) {
            self.plan_for(inputs)?.launch(inputs)?
        } else {
            self.home()?.launch(inputs)?
        };
        let output = |(source, ty): &(Source, Type)| {
            let data = match *source {
                Source::Input(input) => inputs[input].data.clone(),
                Source::Result(result) => Data::Device(results[result].clone()),
            };
            NamedArray { ty: ty.clone(), data }
        };
        Ok(self.outputs.iter().map(output).collect())
    }

    fn home(&self) -> Result<&Plan> {
        if let Some(plan) = self.home.get() {
            return Ok(plan);
        }
        let plan = Plan::new(self, &vec![None; self.graph.inputs.len()], runtime()?.client.is_cpu())?;
        Ok(self.home.get_or_init(|| plan))
    }

    fn plan_for(&self, inputs: &[&NamedArray]) -> Result<Arc<Plan>> {
        let placements: Placements = inputs.iter().map(|input| input.placement()).collect();
        let mut known = self.placed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, plan)) = known.iter().find(|known| known.0 == placements) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(Plan::new(self, &placements, false)?);
        known.truncate(MOST_PLANS - 1);
        known.insert(0, (placements, plan.clone()));
        Ok(plan)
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
        let program = Program::new(trace.finish([&negated]).unwrap().graph, &[]);
        let error = program.run::<Vec<_>>(&[&NamedArray::from_bits(DType::I32, 1)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DType);
    }
}
