//! CPU kernels for the large stacked outputs of a scan, such as the gradient of stacked weights.
//!
//! XLA would fill the stack with zeros in freshly allocated small pages, and then copy each slice into it on a single
//! core.

use super::writer::{Value, Writer};
use crate::axis::Type;
use crate::dtype::DType;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{BlankStack, WriteEntry};

/// A smaller slice is faster when XLA fuses its write with its producer.
const MIN_ELEMENTS: usize = 1 << 18;

impl Writer {
    /// Whether to use the kernels for this stack, whose first axis is the scanned one.
    pub(super) fn has_stack_kernels(&self, stack: &Type) -> bool {
        let iterations = stack.axes()[0].size;
        self.fuses
            && self.is_one_cpu()
            && stack.dtype() == DType::F32
            && stack.len() / iterations.max(1) >= MIN_ELEMENTS
    }

    /// An uninitialized stack, for a loop that overwrites all of it.
    pub(super) fn blank_stack(&mut self, ty: &Type) -> Value {
        let stack = self.fresh(ty.axes(), ty.dtype());
        // A unique operand keeps XLA from merging identical calls, and then copying the result for each use.
        let unique = self.settings(&[stack.id]);
        self.call_kernel(BlankStack::NAME, &[unique], std::slice::from_ref(&stack));
        stack
    }

    /// Overwrites the slice of `stack` at `position`, in place.
    pub(super) fn write_entry(&mut self, stack: &Value, position: &Value, entry: &Value) -> Value {
        let position = self.convert(position, DType::I64);
        self.call_kernel_in_place(WriteEntry::NAME, &[stack.clone(), position, entry.clone()])
    }
}
