//! Triangular solves and matrix decompositions, by axis name.
//!
//! Each function takes the names of the row axis and the column axis, and is batched over all other axes. All of them
//! are differentiable. Floats of fewer than 32 bits are computed in f32, and rounded at the end.
//!
//! ```
//! use axtree::linalg::{self, Triangle};
//! use axtree::prelude::*;
//!
//! // Solves `a x = b` for a positive definite `a`.
//! let a = NamedArray::from_slice(&[4.0f32, 2.0, 2.0, 5.0], [("i", 2), ("j", 2)])?;
//! let b = NamedArray::from_slice(&[8.0f32, 12.0], [("i", 2)])?;
//! let l = linalg::cholesky(&a, "i", "j")?;
//! let y = linalg::solve_triangular(&l, "i", "j", Triangle::Lower, &b)?;
//! // With its axes named the other way round, `l` is its own transpose.
//! let x = linalg::solve_triangular(&l, "j", "i", Triangle::Upper, &y)?;
//! assert_eq!(x.to_string(), "f32[i=2] [1.0, 2.0]");
//! # Ok::<(), axtree::Error>(())
//! ```

use crate::array::operation;
use crate::axis::Name;
use crate::error::{Result, ensure};
pub use crate::ir::Triangle;
use crate::ir::{Binary, Linalg, Matrix, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, fused};

/// Checks that `a` is a batch of float matrices. Returns its matrix axes, and `a` converted to at least f32.
fn widened(a: &NamedArray, rows: &str, columns: &str) -> Result<(Matrix, NamedArray)> {
    ensure!(a.dtype().is_float(), DType, "expected floats, found {a:?}; cast it first");
    let matrix = Matrix { rows: Name::new(rows), columns: Name::new(columns) };
    matrix.axes(a.ty())?;
    Ok((matrix, a.convert(a.dtype().accumulator())?))
}

/// Returns `(a + aᵀ) / 2`, which also makes the gradient symmetric.
fn symmetric(matrix: Matrix, a: &NamedArray) -> Result<NamedArray> {
    matrix.check_square(a.ty())?;
    let half = a.with(Binary::Mul, 0.5)?;
    half.binary(Binary::Add, &matrix.transpose(&half)?)
}

/// The divisor that brings the largest magnitude in each matrix to about 1, or NaN if an entry is not finite.
///
/// XLA sums the squares of the entries, which overflows for entries of 1e20 and underflows for 1e-25. The scale cancels
/// out, so it needs no gradient.
fn scale(matrix: Matrix, a: &NamedArray) -> Result<NamedArray> {
    let max_magnitude = a.detached()?.abs()?.reduce(Reduction::Max, &[matrix.rows, matrix.columns])?;
    let scale = max_magnitude.le(max_magnitude.constant(0)?)?.select(&a.constant(1)?, &max_magnitude)?;
    scale.is_finite()?.select(&scale, &a.constant(f64::NAN)?)
}

/// Solves a triangular system: returns the `x` for which `a.dot(&x, columns)` equals `b`. Only the given `triangle` of
/// the square matrix `a` is read. See the example of [the module](self).
///
/// `b` has the axis `rows`, and `x` has the axis `columns` in its place. Each other axis of `b` is matched by name if
/// `a` has it too, and otherwise indexes further right-hand sides. Axes that only `a` has come first in `x`. A zero on
/// the diagonal gives infinities or NaN. To solve with the transpose of `a`, swap the two names and use the other
/// triangle.
///
/// # Errors
/// - [`Axis`](crate::ErrorKind::Axis) if `rows` and `columns` are not two axes of `a` with the same size, `b` lacks
///   `rows` or has `columns`, or `a` and `b` disagree about a size.
/// - [`DType`](crate::ErrorKind::DType) unless `a` and `b` are floats of the same dtype.
#[track_caller]
pub fn solve_triangular(
    a: &NamedArray,
    rows: &str,
    columns: &str,
    triangle: Triangle,
    b: &NamedArray,
) -> Result<NamedArray> {
    operation("linalg::solve_triangular", || {
        let (matrix, upcast) = widened(a, rows, columns)?;
        matrix.check_square(a.ty())?;
        matrix.check_right_side(a.ty(), b.ty())?;
        let x = matrix.apply(Linalg::Solve(triangle), &[&upcast, &b.convert(upcast.dtype())?])?.remove(0);
        x.renamed(&[(matrix.rows, matrix.columns)])?.convert(a.dtype())
    })
}

/// The Cholesky factor of `a`: the lower triangular `l` with `l lᵀ = a`. It has the axes of `a`. See the example of
/// [the module](self).
///
/// As in JAX, `a` is first averaged with its transpose, and the factor is NaN if `a` is not positive definite.
///
/// # Errors
/// - [`Axis`](crate::ErrorKind::Axis) if `rows` and `columns` are not two axes of `a` with the same size.
/// - [`DType`](crate::ErrorKind::DType) if `a` does not hold floats.
#[track_caller]
pub fn cholesky(a: &NamedArray, rows: &str, columns: &str) -> Result<NamedArray> {
    operation("linalg::cholesky", || {
        let (matrix, upcast) = widened(a, rows, columns)?;
        matrix.apply(Linalg::Cholesky, &[&symmetric(matrix, &upcast)?])?[0].convert(a.dtype())
    })
}

/// The reduced QR decomposition `(q, r)`, for which `q.dot(&r, inner)` equals `a`.
///
/// The new axis `inner` has the size of the smaller of `rows` and `columns`. `q` has it in place of `columns`, and its
/// columns are orthonormal. `r` has it in place of `rows`, and is upper triangular. As in JAX, the diagonal of `r` may
/// be negative, and the gradient is defined only if that diagonal has no zero.
///
/// ```
/// # use axtree::{linalg, prelude::*};
/// let a = random::normal(&Key::new(0), [("sample", 5), ("feature", 3)], DType::F32)?;
/// let (q, r) = linalg::qr(&a, "sample", "feature", "basis")?;
/// assert_eq!(format!("{q:?} {r:?}"), "f32[sample=5, basis=3] f32[basis=3, feature=3]");
/// axtree::assert_close(&q.dot(&r, "basis")?, &a, Default::default());
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - [`Axis`](crate::ErrorKind::Axis) if `rows` and `columns` are not two axes of `a`, or `a` already has an axis
///   called `inner`.
/// - [`DType`](crate::ErrorKind::DType) if `a` does not hold floats.
#[track_caller]
pub fn qr(a: &NamedArray, rows: &str, columns: &str, inner: &str) -> Result<(NamedArray, NamedArray)> {
    let _origin = Origin::enter_operation("linalg::qr");
    let factors = fused(|| {
        let (matrix, upcast) = widened(a, rows, columns)?;
        ensure!(!a.has_axis(inner), Axis, "{a:?} already has an axis `{inner}`; choose a new name for the inner axis");
        let ((rows, columns), inner) = (matrix.axes(a.ty())?, Name::new(inner));
        // For a wide matrix, the leading square block determines `q`.
        let leading = upcast.sliced(columns.name.sized(rows.size.min(columns.size)), 0)?;
        let scale = scale(matrix, &leading)?;
        let factors = matrix.apply(Linalg::Qr, &[&leading.binary(Binary::Div, &scale)?])?;
        let (q, mut r) = (&factors[0], factors[1].binary(Binary::Mul, &scale)?);
        if columns.size > rows.size {
            let trailing = upcast.sliced(columns.name.sized(columns.size - rows.size), rows.size)?;
            r = concatenate(columns.name, &[&r, &matrix.transpose_times(q, &trailing)?])?;
        }
        Ok([
            q.renamed(&[(columns.name, inner)])?.convert(a.dtype())?,
            r.renamed(&[(rows.name, inner)])?.convert(a.dtype())?,
        ])
    });
    factors.map(Into::into).map_err(|error| error.during("linalg::qr"))
}

/// The eigenvalues of a symmetric matrix in ascending order, and its unit eigenvectors.
///
/// The eigenvalues have all axes of `a` except `rows`. The eigenvectors have all axes of `a`: entry `k` along `columns`
/// is the eigenvector of eigenvalue `k`, with an arbitrary sign. As in JAX, `a` is first averaged with its transpose.
///
/// A gradient through the eigenvectors needs distinct eigenvalues; a gradient through only the eigenvalues does not. In
/// f64, eigenvalues within 0.01% of each other, and their eigenvectors, are accurate only to about 1e-8.
///
/// ```
/// # use axtree::{linalg, prelude::*};
/// let a = NamedArray::from_slice(&[2.0f32, 1.0, 1.0, 2.0], [("i", 2), ("j", 2)])?;
/// let (values, vectors) = linalg::eigh(&a, "i", "j")?;
/// assert_eq!(values.round()?.to_string(), "f32[j=2] [1.0, 3.0]");
/// assert_eq!(vectors.axes(), a.axes());
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// The same as for [`cholesky`].
#[track_caller]
pub fn eigh(a: &NamedArray, rows: &str, columns: &str) -> Result<(NamedArray, NamedArray)> {
    let _origin = Origin::enter_operation("linalg::eigh");
    let eigenpairs = fused(|| {
        let (matrix, upcast) = widened(a, rows, columns)?;
        let upcast = symmetric(matrix, &upcast)?;
        let scale = scale(matrix, &upcast)?;
        let eigenpairs = matrix.apply(Linalg::Eigh, &[&upcast.binary(Binary::Div, &scale)?])?;
        let values = eigenpairs[0].binary(Binary::Mul, &scale)?;
        // XLA does not iterate on a matrix that contains a NaN, and would return the identity as its eigenvectors.
        let vectors = scale.is_nan()?.select(&scale, &eigenpairs[1])?;
        Ok([values.convert(a.dtype())?, vectors.convert(a.dtype())?])
    });
    eigenpairs.map(Into::into).map_err(|error| error.during("linalg::eigh"))
}
