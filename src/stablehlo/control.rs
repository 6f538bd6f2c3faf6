//! Lowering of the control-flow primitives.

use super::backend::Backend;
use super::writer::{Value, Writer};
use crate::axis::Type;
use crate::ir::{Control, Graph, While};

impl Writer {
    pub(super) fn control(&mut self, control: &Control, args: &[&Value], types: &[Type]) -> Vec<Value> {
        let call =
            |writer: &mut Self, graph: &Graph, args: &[&Value]| writer.call(graph, args.iter().copied().cloned());
        match control {
            Control::Scan(scan) => self.scan(scan, args, types),
            Control::Remat(body, _) => call(self, body, args),
            Control::CustomVjp(custom) => call(self, custom.forward(), args),
            Control::Attention(attend, portable) => {
                let operands = attend.operands(args);
                let fused = match self.backend {
                    _ if !self.fuses || types[0].len() == 0 => None,
                    Backend::Cpu => self.attention_kernel(attend, &operands, types),
                    Backend::Cuda => self.cudnn_attention(attend, &operands, types),
                    Backend::Tpu | Backend::Portable => None,
                };
                fused.unwrap_or_else(|| call(self, portable, args))
            }
            Control::Lists(operation, portable) => {
                self.lists_kernel(*operation, args, types).unwrap_or_else(|| call(self, portable, args))
            }
            Control::While(While { graphs, carries }) => {
                let (state, constants) = args.split_at(*carries);
                let [condition, body] = graphs.each_ref().map(|graph| {
                    self.region(state, |writer, state| {
                        writer.call(graph, state.iter().chain(constants.iter().copied()).cloned())
                    })
                });
                self.with_results(types, "while", state, &format!("({condition}, {body})"))
            }
            Control::Switch(branches) => {
                let regions: Vec<String> = branches
                    .iter()
                    .map(|branch| self.region(&[], |writer, _| call(writer, branch, &args[1..])))
                    .collect();
                self.with_results(types, "case", &args[..1], &format!("({})", regions.join(", ")))
            }
        }
    }

    /// Emits an operation whose results have `types`.
    fn with_results(&mut self, types: &[Type], name: &str, args: &[&Value], detail: &str) -> Vec<Value> {
        let results: Vec<Value> = types.iter().map(|ty| self.fresh(ty.axes(), ty.dtype())).collect();
        self.define(&results, name, args, detail);
        results
    }
}
