//! The linear algebra primitives and their shape rules.

use smallvec::{SmallVec, smallvec};
use strum::{IntoStaticStr, VariantNames};

use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// An operation on an f32 or f64 matrix `a`, which is the first operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Linalg {
    /// The lower triangular factor of a symmetric `a`.
    Cholesky,
    /// Takes `(a, b)` and returns the `x` with `a x = b`, for a triangular `a`. Both `b` and `x` have the row axis of
    /// `a`, and not its column axis.
    Solve(Triangle),
    /// Returns `(q, r)` for an `a` that has at least as many rows as columns. `r` is square.
    Qr,
    /// Returns the eigenvalues and eigenvectors of a symmetric `a`, in ascending order along the column axis.
    Eigh,
}

/// The half of a square matrix that a triangular operation reads. Both halves include the diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Triangle {
    /// The entries on and below the diagonal.
    Lower,
    /// The entries on and above the diagonal.
    Upper,
}

impl Triangle {
    pub(crate) fn transposed(self) -> Self {
        match self {
            Self::Lower => Self::Upper,
            Self::Upper => Self::Lower,
        }
    }
}

/// The names of an array's row and column axes. All its other axes are batch axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    pub rows: Name,
    pub columns: Name,
}

impl Matrix {
    /// The row and column axes of `ty`.
    pub fn axes(self, ty: &Type) -> Result<(Axis, Axis)> {
        ensure!(
            self.rows != self.columns,
            Axis,
            "the rows and the columns are both `{}`; name two different axes",
            self.rows
        );
        Ok((ty.axis(self.rows.as_str())?, ty.axis(self.columns.as_str())?))
    }

    pub fn check_square(self, ty: &Type) -> Result<()> {
        let (rows, columns) = self.axes(ty)?;
        ensure!(rows.size == columns.size, Axis, "expected a square matrix, but {ty} has {rows} and {columns}");
        Ok(())
    }

    /// Checks that `b` is a valid right-hand side for a linear system with the coefficient matrix `a`.
    pub fn check_right_side(self, a: &Type, b: &Type) -> Result<()> {
        let (rows, columns) = self.axes(a)?;
        ensure!(a.dtype() == b.dtype(), DType, "{a} and {b} differ in dtype; cast one of them to match the other");
        ensure!(b.axes().contains(&rows), Axis, "the right-hand side {b} must have {rows}, the row axis of {a}");
        ensure!(
            !b.has(columns.name),
            Axis,
            "the right-hand side {b} has the column axis `{}`, which is reserved for the solution; `rename` that axis",
            columns.name
        );
        for axis in a.axes().iter().filter(|axis| b.has(axis.name)) {
            ensure!(b.axes().contains(axis), Axis, "{a} and {b} disagree about the size of `{}`", axis.name);
        }
        Ok(())
    }
}

impl Linalg {
    pub(super) fn result_types(self, matrix: Matrix, args: &[&Type]) -> Result<SmallVec<[Type; 1]>> {
        let a = args[0];
        let (rows, columns) = matrix.axes(args[0])?;
        ensure!(matches!(a.dtype(), DType::F32 | DType::F64), DType, "expected f32 or f64, found {a}");
        if self != Self::Qr {
            matrix.check_square(a)?;
        }
        Ok(match self {
            Self::Cholesky => smallvec![a.clone()],
            Self::Solve(_) => {
                let b = args[1];
                matrix.check_right_side(a, b)?;
                let batch = a.axes().iter().filter(|axis| **axis != columns && !b.has(axis.name));
                smallvec![Type::new(batch.chain(b.axes()).copied(), a.dtype())?]
            }
            Self::Qr => {
                ensure!(
                    rows.size >= columns.size,
                    Axis,
                    "expected a square or tall matrix, but {a} has fewer rows ({rows}) than columns ({columns})"
                );
                smallvec![a.clone(), a.resized(rows.name.sized(columns.size))?]
            }
            Self::Eigh => smallvec![a.unstacked(rows.name)?, a.clone()],
        })
    }
}
