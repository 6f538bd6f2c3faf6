//! Matrix arithmetic for the linear algebra functions and their gradients.
//!
//! All matrices here use the same two names for their row and column axes, whatever their sizes.

use super::build::iota;
use super::stack::{Results, apply};
use super::value::NamedArray;
use crate::axis::Name;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Compare, Linalg, Matrix, Precision, Primitive, Product, Triangle};

/// An axis name that neither array uses.
fn unused_name(arrays: [&NamedArray; 2]) -> Name {
    Name::fresh(|name| arrays.iter().any(|array| array.ty.has(name)))
}

/// A dot product at full precision, regardless of `with_precision`, because an ill-conditioned matrix amplifies
/// rounding errors.
pub(super) fn exact_product(a: &NamedArray, b: &NamedArray, summed: &[Name]) -> Result<NamedArray> {
    a.product(b, Product { summed: summed.into(), dtype: a.ty.dtype(), precision: Precision::Full })
}

impl Matrix {
    pub(crate) fn apply(self, op: Linalg, args: &[&NamedArray]) -> Result<Results> {
        apply(Primitive::Linalg(op, self), args)
    }

    pub(crate) fn transpose(self, x: &NamedArray) -> Result<NamedArray> {
        x.renamed(&[(self.rows, self.columns), (self.columns, self.rows)])
    }

    pub(crate) fn multiply(self, a: &NamedArray, b: &NamedArray) -> Result<NamedArray> {
        let inner = unused_name([a, b]);
        exact_product(&a.renamed(&[(self.columns, inner)])?, &b.renamed(&[(self.rows, inner)])?, &[inner])
    }

    /// `aᵀ b`.
    pub(crate) fn transpose_times(self, a: &NamedArray, b: &NamedArray) -> Result<NamedArray> {
        self.multiply(&self.transpose(a)?, b)
    }

    /// `a⁻¹ b`, for a triangular `a` and a matrix `b`.
    pub(super) fn solve(self, a: &NamedArray, triangle: Triangle, b: &NamedArray) -> Result<NamedArray> {
        let right_sides = unused_name([a, b]);
        self.apply(Linalg::Solve(triangle), &[a, &b.renamed(&[(self.columns, right_sides)])?])?[0]
            .renamed(&[(right_sides, self.columns)])
    }

    /// A mask of the entries of `x` for which `row op column` is true of their indices.
    pub(super) fn positions(self, x: &NamedArray, op: Compare) -> Result<NamedArray> {
        let (rows, columns) = self.axes(&x.ty)?;
        iota(rows, DType::I32)?.compare(op, &iota(columns, DType::I32)?)
    }

    /// `x` with zeros outside `triangle`.
    pub(super) fn triangle(self, x: &NamedArray, triangle: Triangle) -> Result<NamedArray> {
        let inside = self.positions(x, if triangle == Triangle::Lower { Compare::Ge } else { Compare::Le })?;
        inside.select(x, &x.constant(0)?)
    }
}
