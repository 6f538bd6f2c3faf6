//! A bf16 matrix times a few vectors on the CPU, by our own kernel.

use super::writer::{StoredMatrix, Value, Writer};
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{MatvecAlongColumns, MatvecAlongRows};

/// With more vectors, converting the matrix once for XLA's own kernel pays.
pub(super) const MAX_VECTORS: usize = 32;
/// A smaller matrix is better fused with what surrounds it.
pub(super) const MIN_WEIGHTS: usize = 1 << 14;
/// Shorter sums do not fill the kernel's vector registers.
pub(super) const MIN_INNER_SIZE: usize = 32;

impl Writer {
    /// The product of `vectors`, which lie as `[count, inner]`, with a matrix. It lies as `[outputs, count]` if the
    /// matrix lies as `[outputs, inner]`, and otherwise as `[count, outputs]`.
    pub(super) fn matvec(
        &mut self,
        matrix: &StoredMatrix,
        vectors: &Value,
        sizes: [usize; 3],
        along_rows: bool,
    ) -> Value {
        let [count, inner, outputs] = sizes;
        let axes =
            |rows, columns| -> [Axis; 2] { [Name::new("rows").sized(rows), Name::new("columns").sized(columns)] };
        let vectors = self.convert(vectors, DType::F32);
        let vectors = self.reshape(&vectors, &axes(count, inner));
        let [array, index] = self.array_and_index(matrix);
        let (name, axes) = match along_rows {
            true => (MatvecAlongRows::NAME, axes(outputs, count)),
            false => (MatvecAlongColumns::NAME, axes(count, outputs)),
        };
        let result = self.fresh(&axes, DType::F32);
        self.call_kernel(name, &[array, index, vectors], std::slice::from_ref(&result));
        result
    }
}
