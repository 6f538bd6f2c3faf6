//! Lowering of the product of a bf16 matrix and a few vectors to our CPU kernel.

use super::writer::{StoredMatrix, Value, Writer};
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::pjrt::Kernel;
use crate::runtime::kernels::{MatvecAlongColumns, MatvecAlongRows};

/// With more vectors than this, it is faster to convert the matrix once and use XLA's kernel.
pub(super) const MAX_VECTORS: usize = 32;
/// A smaller matrix is faster when XLA fuses its product with the surrounding operations.
pub(super) const MIN_WEIGHTS: usize = 1 << 14;
/// A shorter inner axis does not fill the kernel's vector registers.
pub(super) const MIN_INNER_SIZE: usize = 32;

impl Writer {
    /// Multiplies `vectors`, laid out as `[count, inner]`, by a matrix.
    ///
    /// If `along_rows` is true, the matrix is `[outputs, inner]` and the result is `[outputs, count]`. Otherwise, the
    /// matrix is `[inner, outputs]` and the result is `[count, outputs]`.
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
