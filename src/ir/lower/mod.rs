//! Lowering graphs to StableHLO text. Only this module knows the positions of axes.
//!
//! The text holds no axis names, so programs that differ only in them share an executable.

mod indexing;
mod loops;
mod rules;
mod writer;

use super::primitive::Graph;
use crate::axis::Type;
use crate::error::list;
use writer::{Value, Writer, tensor};

/// An argument of the program's entry function.
pub(super) struct Parameter {
    /// The graph's variable, if the program reads this argument.
    pub var: Option<usize>,
    pub ty: Type,
    /// The result that takes over its memory.
    pub alias: Option<usize>,
}

pub(super) fn lower(graph: &Graph, parameters: &[Parameter]) -> String {
    let mut writer = Writer::default();
    let mut inputs = Vec::new();
    let declare = |parameter: &Parameter| {
        let value = writer.fresh(parameter.ty.axes(), parameter.ty.dtype());
        let alias = parameter.alias.map(|result| format!(" {{tf.aliasing_output = {result} : i32}}"));
        let declaration = format!("{value}: {}{}", tensor(&value), alias.unwrap_or_default());
        inputs.extend(parameter.var.map(|var| (var, value)));
        declaration
    };
    let declarations = list(parameters.iter().map(declare));
    let outputs = writer.graph(graph, inputs);
    writer.terminate("func.return", &outputs);
    let results = list(outputs.iter().map(tensor));
    format!("module @axtree {{\nfunc.func @main({declarations}) -> ({results}) {{\n{}}}\n}}\n", writer.text)
}

impl Writer {
    /// Writes the steps of `graph`, given the values of its input variables.
    fn graph(&mut self, graph: &Graph, inputs: impl IntoIterator<Item = (usize, Value)>) -> Vec<Value> {
        let mut values = vec![Value::unset(); graph.types.len()];
        inputs.into_iter().for_each(|(var, value)| values[var] = value);
        for step in &graph.steps {
            let args: Vec<&Value> = step.args.iter().map(|&var| &values[var]).collect();
            let results = self.step(&step.primitive, &args, &graph.types[step.results.clone()]);
            step.results.clone().zip(results).for_each(|(var, value)| values[var] = value);
        }
        graph.outputs.iter().map(|&var| values[var].clone()).collect()
    }

    /// Writes `graph` in line.
    fn call(&mut self, graph: &Graph, args: impl IntoIterator<Item = Value>) -> Vec<Value> {
        self.graph(graph, graph.inputs.iter().copied().zip(args))
    }
}
