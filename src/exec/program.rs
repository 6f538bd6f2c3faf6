//! A graph that is ready to launch on inputs with any placement.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use lru::LruCache;
use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};

use super::array::Array;
use super::interface::{Interface, OutputSource};
use super::placing::constraints;
use super::plan::LaunchPlan;
use crate::axis::Type;
use crate::error::Result;
use crate::ir::{Graph, Primitive};
use crate::pjrt::Statistics;
use crate::runtime::{Placement, Storage, runtime};
use crate::stablehlo::{Backend, Compiler, Module};

/// How many launch plans one program caches, one for each placement of its inputs.
const MAX_PLANS: usize = 32;
/// The capacity of the cache behind [`Program::cached`].
const MAX_CACHED_PROGRAMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

type Placements = Vec<Option<Placement>>;

/// A graph, with the launch plans that have been built for it so far.
pub(crate) struct Program {
    interface: Interface,
    has_constraints: bool,
    /// The plan for the first device, where nearly all programs run.
    first_device_plan: OnceLock<LaunchPlan>,
    /// The plans for other placements, newest first.
    placed_plans: Mutex<Vec<(Placements, Arc<LaunchPlan>)>>,
}

impl Program {
    /// `donations` lists the donated inputs, as pairs of an input and the output that may reuse its buffer.
    pub fn new(graph: Graph, donations: &[(usize, usize)]) -> Self {
        let interface = Interface::new(graph, donations);
        let has_constraints = !constraints(&interface.graph).is_empty();
        Self { interface, has_constraints, first_device_plan: OnceLock::new(), placed_plans: Mutex::default() }
    }

    /// The program for `graph` without donations, from an LRU cache that is keyed by the graph.
    pub fn cached(graph: Graph) -> Arc<Self> {
        static PROGRAMS: LazyLock<Mutex<LruCache<Graph, Arc<Program>, FxBuildHasher>>> =
            LazyLock::new(|| Mutex::new(LruCache::with_hasher(MAX_CACHED_PROGRAMS, FxBuildHasher)));
        let programs = || PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = programs().get(&graph) {
            return program.clone();
        }
        let program = Arc::new(Self::new(graph.clone(), &[]));
        programs().put(graph, program.clone());
        program
    }

    /// The StableHLO for inputs with these placements, and the devices that it runs on. No plugin is needed.
    pub fn lower(&self, inputs: &[Option<Placement>], compiler: Compiler) -> Result<(Module, &'static [usize])> {
        let plan = LaunchPlan::new(&self.interface, inputs, compiler)?;
        let devices = plan.devices();
        Ok((plan.code.module, devices))
    }

    pub fn statistics(&self, inputs: &[Option<Placement>]) -> Result<Statistics> {
        self.plan_for(inputs.to_vec())?.statistics()
    }

    pub fn graph(&self) -> &Graph {
        &self.interface.graph
    }

    /// Launches the program. On success, each donated input whose buffers have no other owner is consumed, and the
    /// caller must replace it.
    pub fn run<A: Array, R: FromIterator<A>>(&self, inputs: &[&A]) -> Result<R> {
        let results = if self.interface.graph.outputs.is_empty() {
            SmallVec::new()
        } else if self.has_constraints || inputs.iter().any(|input| input.placement().is_some()) {
            launch(&*self.plan_for(inputs.iter().map(|input| input.placement()).collect())?, inputs)?
        } else {
            launch(self.first_device_plan()?, inputs)?
        };
        let output = |(source, ty): &(OutputSource, Type)| match *source {
            OutputSource::Input(input) => inputs[input].relabeled(ty.clone()),
            OutputSource::Result(result) => A::stored(ty.clone(), results[result].clone()),
        };
        Ok(self.interface.outputs.iter().map(output).collect())
    }

    /// Lowers the first device's plan for `compiler`, regardless of that device's real platform. This is for tests.
    pub fn write_for(&self, compiler: Compiler) -> Result<()> {
        let plan = LaunchPlan::new(&self.interface, &vec![None; self.interface.graph.inputs.len()], compiler)?;
        self.first_device_plan.get_or_init(|| plan);
        Ok(())
    }

    fn first_device_plan(&self) -> Result<&LaunchPlan> {
        if let Some(plan) = self.first_device_plan.get() {
            return Ok(plan);
        }
        let inputs = vec![None; self.interface.graph.inputs.len()];
        let plan = LaunchPlan::new(&self.interface, &inputs, compiler()?)?;
        Ok(self.first_device_plan.get_or_init(|| plan))
    }

    fn plan_for(&self, placements: Placements) -> Result<Arc<LaunchPlan>> {
        let mut plans = self.placed_plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, plan)) = plans.iter().find(|(planned, _)| *planned == placements) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(LaunchPlan::new(&self.interface, &placements, compiler()?)?);
        plans.truncate(MAX_PLANS - 1);
        plans.insert(0, (placements, plan.clone()));
        Ok(plan)
    }
}

/// The compiler of this process's devices.
fn compiler() -> Result<Compiler> {
    let runtime = runtime()?;
    Ok(Compiler { backend: Backend::of_platform(&runtime.client.platform), fuses: runtime.fuses })
}

/// Launches `plan`, after copying the inputs that [`LaunchPlan::inputs_to_copy`] lists.
fn launch<A: Array>(plan: &LaunchPlan, inputs: &[&A]) -> Result<SmallVec<[Arc<Storage>; 2]>> {
    let copies = plan.inputs_to_copy(inputs).map(|input| Ok((input, copy(inputs[input])?)));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    if copies.is_empty() {
        return plan.launch(inputs);
    }
    let mut inputs = inputs.to_vec();
    copies.iter().for_each(|(input, copy)| inputs[*input] = copy);
    plan.launch(&inputs)
}

/// Copies an array into a new buffer. The barrier keeps the input from simply being forwarded.
fn copy<A: Array>(array: &A) -> Result<A> {
    let mut graph = Graph::default();
    let input = graph.add_input(array.ty().clone());
    graph.outputs = graph.add_equation(Primitive::Barrier, smallvec![input], [array.ty().clone()]).collect();
    Ok(Program::cached(graph).run::<A, Vec<A>>(&[array])?.remove(0))
}
