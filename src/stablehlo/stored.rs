//! Tracking which buffer already holds a value's elements, so that our kernels can read them without a copy.
//!
//! To pass one layer to a kernel, XLA would copy it out of its stack. It would also convert a whole bf16 array to f32
//! just to slice or reshape it. So the writer remembers the array that each value came from.

use super::writer::{StoredMatrix, Value, Writer};
use crate::dtype::DType;

impl Writer {
    /// The bf16 or f32 array that holds the elements of `x` in the same order, if there is one.
    pub(super) fn stored(&self, x: &Value) -> Option<StoredMatrix> {
        let itself =
            || matches!(x.dtype, DType::BF16 | DType::F32).then(|| StoredMatrix { array: x.clone(), index: None });
        self.stored.get(&x.id).cloned().or_else(itself)
    }

    /// Records that `result` has the same values as `x`, in the same order.
    pub(super) fn note_same_elements(&mut self, result: &Value, x: &Value) {
        if let Some(stored) = self.stored(x) {
            self.stored.insert(result.id, stored);
        }
    }

    /// Records that `entry` is the slice of `stack` at `index` along its first axis.
    pub(super) fn note_entry(&mut self, entry: &Value, stack: &Value, index: &Value) {
        if let Some(StoredMatrix { array, index: None }) = self.stored(stack) {
            self.stored.insert(entry.id, StoredMatrix { array, index: Some(index.clone()) });
        }
    }

    /// The two operands through which a kernel finds the elements: the array, and an i32 index along its first axis.
    pub(super) fn array_and_index(&mut self, stored: &StoredMatrix) -> [Value; 2] {
        let index = match &stored.index {
            Some(index) => self.convert(index, DType::I32),
            None => self.constant(DType::I32, 0),
        };
        [stored.array.clone(), index]
    }
}
