//! A bf16 matrix times a few vectors on the CPU, by our own kernel.
//!
//! XLA would first convert the whole matrix to f32, and does so for a slice or a reshape of it too. So the kernel
//! is given the array that the matrix came from, which the writer keeps track of.

use super::writer::{Stored, Value, Writer};
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{MatvecAlongColumns, MatvecAlongRows};

/// With more vectors, converting the matrix once for XLA's own kernel pays.
pub(super) const MOST_VECTORS: usize = 32;
/// A smaller matrix is better fused with what surrounds it.
pub(super) const FEWEST_WEIGHTS: usize = 1 << 14;
/// Shorter sums do not fill the kernel's vector registers.
pub(super) const SHORTEST_SUM: usize = 32;

impl Writer {
    /// Where the elements of `x` lie as bf16, in the same order, if they do.
    pub(super) fn stored(&self, x: &Value) -> Option<Stored> {
        let itself = || (x.dtype == DType::BF16).then(|| Stored { array: x.clone(), index: None });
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
        if let Some(Stored { array, index: None }) = self.stored(stack) {
            self.stored.insert(entry.id, Stored { array, index: Some(index.clone()) });
        }
    }

    /// The product of `vectors`, which lie as `[count, inner]`, with a matrix. It lies as `[outputs, count]` if the
    /// matrix lies as `[outputs, inner]`, and otherwise as `[count, outputs]`.
    pub(super) fn matvec(&mut self, matrix: &Stored, vectors: &Value, sizes: [usize; 3], along_rows: bool) -> Value {
        let [count, inner, outputs] = sizes;
        let axes =
            |rows, columns| -> [Axis; 2] { [Name::new("rows").sized(rows), Name::new("columns").sized(columns)] };
        let vectors = self.convert(vectors, DType::F32);
        let vectors = self.reshape(&vectors, &axes(count, inner));
        let index = match &matrix.index {
            Some(index) => self.convert(index, DType::I32),
            None => self.constant(DType::I32, 0),
        };
        let (name, axes) = match along_rows {
            true => (MatvecAlongRows::NAME, axes(outputs, count)),
            false => (MatvecAlongColumns::NAME, axes(count, outputs)),
        };
        let result = self.fresh(&axes, DType::F32);
        self.call_kernel(name, &[matrix.array.clone(), index, vectors], std::slice::from_ref(&result));
        result
    }
}
