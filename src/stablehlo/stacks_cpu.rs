//! The large per-step outputs of a loop on the CPU, such as the gradient of stacked weights.
//!
//! XLA would fill the stack with zeros, in fresh small pages, and then copy each step into it on one core.

use super::writer::{Value, Writer};
use crate::axis::Type;
use crate::dtype::DType;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{BlankStack, WriteEntry};

/// A smaller step is better fused with what makes it.
const MIN_ELEMENTS: usize = 1 << 18;

impl Writer {
    /// Whether the kernels take a stack whose first axis is the loop's.
    pub(super) fn has_stack_kernels(&self, stack: &Type) -> bool {
        let iterations = stack.axes()[0].size;
        self.fuses
            && self.is_one_cpu()
            && stack.dtype() == DType::F32
            && stack.len() / iterations.max(1) >= MIN_ELEMENTS
    }

    /// A stack with arbitrary contents, for a loop that writes all of it.
    pub(super) fn blank_stack(&mut self, ty: &Type) -> Value {
        let stack = self.fresh(ty.axes(), ty.dtype());
        // XLA would merge equal calls, and then copy the result for each use.
        let unique = self.settings(&[stack.id]);
        self.call_kernel(BlankStack::NAME, &[unique], std::slice::from_ref(&stack));
        stack
    }

    pub(super) fn write_entry(&mut self, stack: &Value, position: &Value, entry: &Value) -> Value {
        let position = self.convert(position, DType::I64);
        self.call_kernel_in_place(WriteEntry::NAME, &[stack.clone(), position, entry.clone()])
    }
}
