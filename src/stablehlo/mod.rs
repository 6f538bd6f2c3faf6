//! Lowers a graph to StableHLO text and compile flags. This is the only module that deals with the positions of axes.
//!
//! [`lower`] passes each equation to its lowering rule (`rules.rs`), which appends operations to a `Writer`
//! (`writer.rs`). Values keep their axis names during lowering, and `Writer::align` inserts the transposes and
//! broadcasts that line them up. Files that end in `_cpu` or `_cuda` hold faster lowerings for one platform. Many rules
//! also work around bugs in XLA, which `docs/design.md` lists.
//!
//! The text contains no axis names, so programs that differ only in those names share an executable.

mod attention;
mod attention_cpu;
mod attention_cuda;
mod backend;
mod control;
mod convolution;
mod convolution_cpu;
mod custom_call;
mod dot;
mod elementwise;
mod float8;
mod indexing;
mod linalg;
mod lists_cpu;
mod location;
mod loops;
mod matvec_cpu;
mod patches_cpu;
mod pooling;
mod reduce;
mod rules;
mod sharding;
mod stacks_cpu;
mod stored;
mod writer;

use crate::axis::Type;
use crate::error::list;
use crate::ir::{Equation, Graph};
use crate::pjrt::TUPLED_ARGUMENTS;
use crate::runtime::{Constraint, Placement};
pub(crate) use backend::{Backend, Compiler, Flag};
pub(crate) use location::without_locations;
use writer::{Value, Writer, tensor};

/// A TPU limits the number of arguments. Above this threshold, which is the one that JAX uses, they are passed as one
/// tuple.
const MAX_TPU_ARGUMENTS: usize = 2000;

/// An argument of the program's entry function.
pub(crate) struct Parameter {
    /// The graph's variable, if the program reads this argument.
    pub var: Option<usize>,
    pub ty: Type,
    /// If the argument is donated, the result that reuses its buffer.
    pub alias: Option<usize>,
    pub placement: Option<Placement>,
}

/// A lowered program, and the flags that it must be compiled with.
pub(crate) struct Module {
    pub text: String,
    pub flags: Vec<Flag>,
    /// Whether the program calls a fused kernel that the compiler may reject.
    pub may_be_refused: bool,
}

/// Lowers `graph` to a module whose entry function takes `parameters`.
///
/// `results` has the placement of each output, where `None` means replicated. `shardings` has the mesh, and the known
/// sharding of each axis name.
pub(crate) fn lower(
    graph: &Graph,
    parameters: &[Parameter],
    results: &[Option<Placement>],
    shardings: Option<Constraint>,
    compiler: Compiler,
) -> Module {
    let shardings = shardings.filter(|shardings| shardings.grid.devices.len() > 1);
    let grid = shardings.as_ref().map(|shardings| shardings.grid);
    let typed = |value: &Value, alias: Option<usize>, placement: Option<Placement>| {
        let alias = alias.map(|result| format!("tf.aliasing_output = {result} : i32"));
        let sharding = grid.map(|_| format!("sdy.sharding = {}", sharding::placed(value, placement)));
        match list(alias.into_iter().chain(sharding)) {
            none if none.is_empty() => tensor(value),
            attributes => format!("{} {{{attributes}}}", tensor(value)),
        }
    };
    let mut writer = Writer::new(compiler, shardings);
    if compiler.backend == Backend::Tpu && parameters.len() > MAX_TPU_ARGUMENTS {
        writer.flags.push(TUPLED_ARGUMENTS);
    }
    let mut inputs = Vec::new();
    let declare = |parameter: &Parameter| {
        let value = writer.fresh(parameter.ty.axes(), parameter.ty.dtype());
        let declaration = format!("{value}: {}", typed(&value, parameter.alias, parameter.placement));
        inputs.extend(parameter.var.map(|var| (var, value)));
        declaration
    };
    let declarations = list(parameters.iter().map(declare));
    let outputs = writer.graph(graph, inputs);
    writer.terminate("func.return", &outputs);
    let results = list(outputs.iter().zip(results).map(|(value, &placement)| typed(value, None, placement)));
    let mesh = grid.map(sharding::mesh).unwrap_or_default();
    let text =
        format!("module @axtree {{\n{mesh}func.func @main({declarations}) -> ({results}) {{\n{}}}\n}}\n", writer.text);
    Module { text, flags: writer.flags, may_be_refused: writer.may_be_refused }
}

impl Writer {
    /// Lowers the equations of `graph`, given the values of its input variables.
    fn graph(&mut self, graph: &Graph, inputs: impl IntoIterator<Item = (usize, Value)>) -> Vec<Value> {
        self.graph_with(graph, inputs, |_, _, _| None)
    }

    /// Like [`Self::graph`], but `custom_rule` may override the lowering of an equation by returning its results.
    fn graph_with(
        &mut self,
        graph: &Graph,
        inputs: impl IntoIterator<Item = (usize, Value)>,
        mut custom_rule: impl FnMut(&mut Self, &Equation, &[&Value]) -> Option<Vec<Value>>,
    ) -> Vec<Value> {
        let mut values = vec![Value::unset(); graph.types.len()];
        inputs.into_iter().for_each(|(var, value)| values[var] = value);
        let outer = self.origin;
        for equation in &graph.equations {
            self.origin = equation.origin;
            let args: Vec<&Value> = equation.args.iter().map(|&var| &values[var]).collect();
            let results = custom_rule(self, equation, &args).unwrap_or_else(|| {
                self.lower_equation(&equation.primitive, &args, &graph.types[equation.results.clone()])
            });
            equation.results.clone().zip(results).for_each(|(var, value)| values[var] = value);
        }
        self.origin = outer;
        graph.outputs.iter().map(|&var| values[var].clone()).collect()
    }

    /// Lowers `graph` inline, with `args` as its inputs.
    fn call(&mut self, graph: &Graph, args: impl IntoIterator<Item = Value>) -> Vec<Value> {
        self.graph(graph, graph.inputs.iter().copied().zip(args))
    }
}
