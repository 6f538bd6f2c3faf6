//! Lowering of operations on ragged lists to our CPU kernels.

use super::writer::{Value, Writer};
use crate::axis::Type;
use crate::dtype::DType;
use crate::ir::ListOperation;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{SelectLists, SumLists};

impl Writer {
    /// Lowers the operation to a kernel. Returns `None` if no kernel supports this target or these operands.
    pub(super) fn lists_kernel(
        &mut self,
        operation: ListOperation,
        args: &[&Value],
        types: &[Type],
    ) -> Option<Vec<Value>> {
        if !self.fuses || !self.is_one_cpu() || args.iter().any(|arg| arg.axes.len() != 1) {
            return None;
        }
        let (name, first) = match (operation, args[0].dtype) {
            (ListOperation::Select, _) => (SelectLists::NAME, self.convert(args[0], DType::U8)),
            (ListOperation::Sum, DType::F32 | DType::F64 | DType::I32 | DType::I64) => {
                (SumLists::NAME, args[0].clone())
            }
            (ListOperation::Sum, _) => return None,
        };
        let results: Vec<Value> = types.iter().map(|ty| self.fresh(ty.axes(), ty.dtype())).collect();
        self.call_kernel(name, &[first, args[1].clone(), args[2].clone()], &results);
        Some(results)
    }
}
