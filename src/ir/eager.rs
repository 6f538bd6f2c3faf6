//! Running a graph at once, through a cache of the programs of recent graphs.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::placing::Hints;
use super::primitive::Graph;
use super::program::Program;
use super::value::{Data, NamedArray};
use crate::error::Result;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

static PROGRAMS: LazyLock<Mutex<LruCache<Graph, Arc<Program>, FxBuildHasher>>> =
    LazyLock::new(|| Mutex::new(LruCache::with_hasher(CAPACITY, FxBuildHasher)));

/// Runs `graph`. If an input is a shape alone, so are the results.
pub(super) fn run<R: FromIterator<NamedArray>>(graph: Graph, inputs: &[&NamedArray]) -> Result<R> {
    if let Some(input) = inputs.iter().find(|input| matches!(input.data, Data::Traced { .. } | Data::Hole)) {
        return Err(input.no_values());
    }
    if inputs.iter().any(|input| input.is_placeholder()) {
        let hints = Hints::gather(&graph, &inputs.iter().map(|input| input.placement()).collect::<Vec<_>>())?;
        let shape = |&var: &usize| {
            let ty = graph.types[var].clone();
            NamedArray { data: Data::Placeholder(hints.as_ref().map(|hints| hints.place(var, &ty, &ty, None))), ty }
        };
        return Ok(graph.outputs.iter().map(shape).collect());
    }
    let programs = || PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    let known = programs().get(&graph).cloned();
    let program = match known {
        Some(program) => program,
        None => {
            let program = Arc::new(Program::new(graph.clone(), &[]));
            programs().put(graph, program.clone());
            program
        }
    };
    program.run(inputs)
}
