//! The VJP rules of linear algebra. A bar, as in `x̄`, denotes a cotangent.
//!
//! The rules for a symmetric operand are correct up to a skew-symmetric term. That term cancels in the gradient of the
//! symmetrization that produced the operand.

use super::cotangents::{Cotangents, or_zeros};
use crate::axis::NameList;
use crate::error::Result;
use crate::ir::Binary::{Add, Div, Mul, Sub};
use crate::ir::{Compare, Linalg, Matrix, Triangle, Unary};
use crate::trace::matrix::exact_product;
use crate::trace::value::NamedArray;

/// Computes the cotangents of the operands from the cotangents of the `results`.
pub(super) fn cotangents(
    op: Linalg,
    matrix: Matrix,
    args: &[NamedArray],
    results: &[NamedArray],
    mut cotangents: Cotangents,
) -> Result<Cotangents> {
    let first = or_zeros(cotangents[0].take(), &results[0])?;
    let terms = match op {
        Linalg::Cholesky => vec![cholesky(matrix, &results[0], &first)?],
        Linalg::Solve(triangle) => solve(matrix, triangle, &args[0], &results[0], &first)?.into(),
        Linalg::Qr => {
            vec![qr(matrix, &results[0], &results[1], &first, &or_zeros(cotangents[1].take(), &results[1])?)?]
        }
        Linalg::Eigh => vec![eigh(matrix, &results[0], &results[1], &first, cotangents[1].as_ref())?],
    };
    Ok(terms.into_iter().map(Some).collect())
}

/// `Ā = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹`, where `Φ` keeps the lower triangle and halves the diagonal. Returns the transpose of `Ā`.
fn cholesky(matrix: Matrix, l: &NamedArray, l_bar: &NamedArray) -> Result<NamedArray> {
    let lower = matrix.triangle(&matrix.transpose_times(l, l_bar)?, Triangle::Lower)?;
    let phi = matrix.positions(l, Compare::Eq)?.select(&lower.with(Mul, 0.5)?, &lower)?;
    let upper = matrix.transpose(l)?;
    matrix.solve(&upper, Triangle::Upper, &matrix.transpose(&matrix.solve(&upper, Triangle::Upper, &phi)?)?)
}

/// `b̄ = A⁻ᵀ x̄`, and `Ā` is the triangle of `−b̄ xᵀ`.
fn solve(
    matrix: Matrix,
    triangle: Triangle,
    a: &NamedArray,
    x: &NamedArray,
    x_bar: &NamedArray,
) -> Result<[NamedArray; 2]> {
    let b_bar = matrix.apply(Linalg::Solve(triangle.transposed()), &[&matrix.transpose(a)?, x_bar])?.remove(0);
    let right_sides: NameList = x.ty.names().filter(|&name| !a.ty.has(name)).collect();
    let outer = exact_product(&b_bar, &x.renamed(&[(matrix.rows, matrix.columns)])?, &right_sides)?;
    Ok([matrix.triangle(&outer.unary(Unary::Neg)?, triangle)?, b_bar])
}

/// `Ā = (Q̄ + Q S) R⁻ᵀ`, where `S` is the symmetric matrix with the lower triangle of `R R̄ᵀ − Q̄ᵀ Q`.
fn qr(matrix: Matrix, q: &NamedArray, r: &NamedArray, q_bar: &NamedArray, r_bar: &NamedArray) -> Result<NamedArray> {
    let lower = matrix.multiply(r, &matrix.transpose(r_bar)?)?.binary(Sub, &matrix.transpose_times(q_bar, q)?)?;
    let symmetric = matrix.positions(r, Compare::Ge)?.select(&lower, &matrix.transpose(&lower)?)?;
    let sum = q_bar.binary(Add, &matrix.multiply(q, &symmetric)?)?;
    matrix.transpose(&matrix.solve(r, Triangle::Upper, &matrix.transpose(&sum)?)?)
}

/// `Ā = V M Vᵀ`, where `M` has `w̄` on its diagonal, and `(Vᵀ V̄)ᵢⱼ / (wⱼ − wᵢ)` elsewhere.
///
/// Without a `V̄` there is no division, so the gradient of the eigenvalues alone is finite even when they repeat.
fn eigh(
    matrix: Matrix,
    w: &NamedArray,
    v: &NamedArray,
    w_bar: &NamedArray,
    v_bar: Option<&NamedArray>,
) -> Result<NamedArray> {
    let left = match v_bar {
        None => v.binary(Mul, w_bar)?,
        Some(v_bar) => {
            let diagonal = matrix.positions(v, Compare::Eq)?;
            let gaps = w.binary(Sub, &w.renamed(&[(matrix.columns, matrix.rows)])?)?;
            let off_diagonal =
                matrix.transpose_times(v, v_bar)?.binary(Div, &diagonal.select(&w.constant(1)?, &gaps)?)?;
            matrix.multiply(v, &diagonal.select(w_bar, &off_diagonal)?)?
        }
    };
    matrix.multiply(&left, &matrix.transpose(v)?)
}
