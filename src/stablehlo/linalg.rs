//! Lowering of linear algebra. XLA expands these operations into loops itself, so no platform needs LAPACK.
//!
//! Every matrix here has its row and column axes last, and uses the same two names for them, whatever their sizes.

use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::DType;
use crate::ir::{Linalg, Matrix, Precision, Product, Triangle};

/// The largest rotation angle that is used to refine eigenvectors. Its fourth power is below the precision of an f64.
const MAX_ANGLE: f64 = 1e-4;

/// The axes of a batch of matrices in the order that XLA needs: `batch`, then `rows`, then `columns`.
fn matrix_axes(batch: &[Axis], rows: Axis, columns: Axis) -> AxisList {
    batch.iter().copied().chain([rows, columns]).collect()
}

/// The inverse of [`matrix_axes`]: the batch, row and column axes of `x`.
fn split_matrix_axes(x: &Value) -> (&[Axis], Axis, Axis) {
    let (batch, matrix) = x.axes.split_at(x.axes.len() - 2);
    (batch, matrix[0], matrix[1])
}

impl Writer {
    pub(super) fn linalg(&mut self, op: Linalg, matrix: Matrix, args: &[&Value], types: &[Type]) -> Vec<Value> {
        let (a, names) = (args[0], [matrix.rows, matrix.columns]);
        let batch: AxisList = a.axes.iter().copied().filter(|axis| !names.contains(&axis.name)).collect();
        let [rows, columns] = names.map(|name| a.axes[a.position(name)]);
        let a = self.align(a, &matrix_axes(&batch, rows, columns));
        let results = match op {
            Linalg::Cholesky => {
                // XLA leaves the entries above the diagonal unspecified, so they are zeroed.
                let factor = self.like("cholesky", &[&a], "{lower = true}");
                vec![self.keep_triangle(&factor, "GE")]
            }
            Linalg::Solve(triangle) => vec![self.solve(&a, triangle, args[1])],
            Linalg::Qr => self.qr(&a),
            Linalg::Eigh => self.eigh(&a),
        };
        results.iter().zip(types).map(|(result, ty)| self.align(result, ty.axes())).collect()
    }

    /// A triangular solve. The axes of `b` that `a` lacks are merged into the columns of one right-hand side, so `a` is
    /// not broadcast along them.
    fn solve(&mut self, a: &Value, triangle: Triangle, b: &Value) -> Value {
        let (batch, rows, columns) = split_matrix_axes(a);
        let right_sides: AxisList = b.axes.iter().copied().filter(|axis| !a.has(axis.name)).collect();
        let axes = [batch, &[rows], &right_sides].concat();
        let b = self.align(b, &axes);
        let b = self
            .reshape(&b, &matrix_axes(batch, rows, columns.name.sized(right_sides.iter().map(Axis::size).product())));
        let x = self.solve_for_columns(a, triangle, &b);
        self.reshape(&x, &axes)
    }

    fn solve_for_columns(&mut self, a: &Value, triangle: Triangle, b: &Value) -> Value {
        let detail = format!(
            "{{left_side = true, lower = {}, unit_diagonal = false, transpose_a = #stablehlo<transpose NO_TRANSPOSE>}}",
            triangle == Triangle::Lower
        );
        self.op("triangular_solve", &[a, b], &detail, &b.axes, b.dtype)
    }

    /// XLA's `Qr` returns `R` with the Householder vectors `Y` packed below its diagonal, and their scale factors `τ`.
    ///
    /// XLA's routine for multiplying those reflections starts from a square matrix, which takes 10 GB for 50,000 rows.
    /// So `Q` is computed here, as the first columns of `I − Y T Yᵀ`.
    /// In that formula, `T = (I + diag(τ) U)⁻¹ diag(τ)`, and `U` is the strict upper triangle of `Yᵀ Y`.
    fn qr(&mut self, a: &Value) -> Vec<Value> {
        let (_, rows, columns) = split_matrix_axes(a);
        let [packed, taus] = self.expanded_by_xla("Qr", "", a);
        let r = self.slice(&packed, rows.name.sized(columns.size), 0);
        let r = self.keep_triangle(&r, "LE");

        let y = self.with_unit_diagonal(&packed, "GT");
        let y_transposed = self.transposed(&y);
        let taus = self.along_rows(&taus, &y_transposed);
        let weighted = self.like("multiply", &[&taus, &y_transposed], "");
        let overlaps = self.matrix_multiply(&weighted, &y);
        let coefficients = self.with_unit_diagonal(&overlaps, "LT");
        let right_side = self.slice(&weighted, columns, 0);
        let weights = self.solve_for_columns(&coefficients, Triangle::Upper, &right_side);
        let identity = self.identity_like(a);
        let reflected = self.matrix_multiply(&y, &weights);
        vec![self.like("subtract", &[&identity, &reflected], ""), r]
    }

    fn eigh(&mut self, a: &Value) -> Vec<Value> {
        // The Jacobi method stops when the off-diagonal norm is `tolerance` times the total, after about ten sweeps. In
        // f64 it may never get there: see `refine_eigenvectors`.
        let (max_sweeps, tolerance) = if a.dtype == DType::F64 { (30, 1e-15) } else { (100, 1e-6) };
        let (reads_lower, sorts) = (1, 1);
        let config = format!("{reads_lower},{sorts},{max_sweeps},{tolerance:e}");
        let [vectors, values] = self.expanded_by_xla("Eigh", &config, a);
        let vectors = if a.dtype == DType::F64 { self.refine_eigenvectors(a, &values, &vectors) } else { vectors };
        vec![values, vectors]
    }

    /// Improves the eigenvectors `v` to f64 precision.
    ///
    /// Whatever the dtype, XLA skips rotations that are too small to matter in f32, so `Vᵀ A V` keeps off-diagonal
    /// entries of about 1e-8. This applies all those rotations at once, to first order, and then restores
    /// orthonormality with one step of Newton's method.
    fn refine_eigenvectors(&mut self, a: &Value, values: &Value, v: &Value) -> Value {
        let (v_transposed, images) = (self.transposed(v), self.matrix_multiply(a, v));
        let projected = self.matrix_multiply(&v_transposed, &images);
        // Mirror the upper triangle. Otherwise, rounding would give the two triangles angles that do not match.
        let projected_transposed = self.transposed(&projected);
        let upper = self.triangle_mask(a, "LT");
        let projected = self.select(&upper, &projected, &projected_transposed, &a.axes);
        let of_column = self.align(values, &a.axes);
        let of_row = self.along_rows(values, a);
        let gaps = self.like("subtract", &[&of_column, &of_row], "");
        let angles = self.like("divide", &[&projected, &gaps], "");
        // A first-order update is not accurate for the large angles between nearly equal eigenvalues, so skip those.
        let sizes = self.like("abs", &[&angles], "");
        let limit = self.filled(a, MAX_ANGLE.to_bits());
        let is_small = self.compare("LT", &sizes, &limit);
        let zeros = self.filled(a, 0);
        let angles = self.select(&is_small, &angles, &zeros, &a.axes);
        let rotations = self.matrix_multiply(v, &angles);
        let v = self.like("add", &[v, &rotations], "");

        let v_transposed = self.transposed(&v);
        let overlaps = self.matrix_multiply(&v_transposed, &v);
        let cubed = self.matrix_multiply(&v, &overlaps);
        let half = self.filled(a, 0.5f64.to_bits());
        let error = self.like("subtract", &[&v, &cubed], "");
        let correction = self.like("multiply", &[&half, &error], "");
        self.like("add", &[&v, &correction], "")
    }

    /// Emits a custom call that XLA expands itself. It returns a matrix shaped like `a`, and one number for each
    /// column.
    fn expanded_by_xla(&mut self, target: &str, config: &str, a: &Value) -> [Value; 2] {
        let (batch, _, columns) = split_matrix_axes(a);
        let results = [self.fresh(&a.axes, a.dtype), self.fresh(&[batch, &[columns]].concat(), a.dtype)];
        let detail = format!("{{call_target_name = \"{target}\", backend_config = \"{config}\"}}");
        self.define(&results, "custom_call", &[a], &detail);
        results
    }

    fn matrix_multiply(&mut self, a: &Value, b: &Value) -> Value {
        let (batch, rows, inner) = split_matrix_axes(a);
        let (_, _, columns) = split_matrix_axes(b);
        let inner = Name::fresh(|name| a.has(name)).sized(inner.size);
        let left = a.relabeled(&matrix_axes(batch, rows, inner), a.dtype);
        let right = b.relabeled(&matrix_axes(batch, inner, columns), b.dtype);
        let product = Product { summed: [inner.name][..].into(), dtype: a.dtype, precision: Precision::Full };
        let axes = matrix_axes(batch, rows, columns);
        let sums = self.dot(&left, &right, &product, &axes);
        self.align(&sums, &axes)
    }

    fn transposed(&mut self, x: &Value) -> Value {
        let (batch, rows, columns) = split_matrix_axes(x);
        let (rows, columns) = (rows.name.sized(columns.size), columns.name.sized(rows.size));
        self.align(&x.relabeled(&matrix_axes(batch, columns, rows), x.dtype), &matrix_axes(batch, rows, columns))
    }

    /// A matrix shaped like `like`, in which row `i` is filled with `numbers[i]`.
    fn along_rows(&mut self, numbers: &Value, like: &Value) -> Value {
        self.align(&numbers.relabeled(&like.axes[..like.axes.len() - 1], numbers.dtype), &like.axes)
    }

    fn identity_like(&mut self, like: &Value) -> Value {
        let diagonal = self.triangle_mask(like, "EQ");
        self.convert(&diagonal, like.dtype)
    }

    /// A mask of the entries of `x` whose row index compares to their column index in this `direction`, such as `"GE"`.
    fn triangle_mask(&mut self, x: &Value, direction: &str) -> Value {
        let [row, column] = [2, 1].map(|from_end| {
            let detail = format!("{{iota_dimension = {} : i64}}", x.axes.len() - from_end);
            self.op("iota", &[], &detail, &x.axes, DType::I32)
        });
        self.compare(direction, &row, &column)
    }

    /// Zeroes the entries of `x` outside [`Self::triangle_mask`].
    fn keep_triangle(&mut self, x: &Value, direction: &str) -> Value {
        let (kept, zeros) = (self.triangle_mask(x, direction), self.filled(x, 0));
        self.select(&kept, x, &zeros, &x.axes)
    }

    /// The strict upper or lower triangle of `x`, with ones on the diagonal.
    fn with_unit_diagonal(&mut self, x: &Value, direction: &str) -> Value {
        let triangle = self.keep_triangle(x, direction);
        let identity = self.identity_like(x);
        self.like("add", &[&triangle, &identity], "")
    }
}
