//! Where the elements of a value already lie, so that a kernel of ours can read them there.
//!
//! XLA would copy a layer out of its stack for the kernel, and would convert a whole bf16 array to f32 to slice or
//! reshape it. So the writer keeps track of the array that each value came from.

use super::writer::{StoredMatrix, Value, Writer};
use crate::dtype::DType;

impl Writer {
    /// Where the elements of `x` lie as bf16 or f32, in the same order, if they do.
    pub(super) fn stored(&self, x: &Value) -> Option<StoredMatrix> {
        let itself =
            || matches!(x.dtype, DType::BF16 | DType::F32).then(|| StoredMatrix { array: x.clone(), index: None });
        self.stored.get(&x.id).cloned().or_else(itself)
    }

    /// Notes that `result` has the values of `x`, in the same order.
    pub(super) fn note_same_elements(&mut self, result: &Value, x: &Value) {
        if let Some(stored) = self.stored(x) {
            self.stored.insert(result.id, stored);
        }
    }

    /// Notes that `entry` is that of `stack` at `index`, along its first axis.
    pub(super) fn note_entry(&mut self, entry: &Value, stack: &Value, index: &Value) {
        if let Some(StoredMatrix { array, index: None }) = self.stored(stack) {
            self.stored.insert(entry.id, StoredMatrix { array, index: Some(index.clone()) });
        }
    }

    /// The array and the i32 index by which a kernel finds the elements.
    pub(super) fn array_and_index(&mut self, stored: &StoredMatrix) -> [Value; 2] {
        let index = match &stored.index {
            Some(index) => self.convert(index, DType::I32),
            None => self.constant(DType::I32, 0),
        };
        [stored.array.clone(), index]
    }
}
