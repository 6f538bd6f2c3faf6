//! Lowering of dot products.
//!
//! A GPU or TPU gets a single `dot_general`, and chooses the layouts itself. The CPU plugin's speed varies by a factor
//! of two to ten with the form of the product. So large products on the CPU use our kernels, or, where those are
//! unavailable, are rewritten into the forms that the plugin runs fastest.

use super::backend::Backend;
use super::matvec_cpu::{MAX_VECTORS, MIN_INNER_SIZE, MIN_WEIGHTS};
use super::writer::{StoredMatrix, Value, Writer};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::ir::{Precision, Product, Reduction};
use crate::pjrt::Kernel;
use crate::runtime::kernels::Matmul;

/// Matrix products with fewer multiplications than this get no special lowering. For vector products, the threshold is
/// a sixteenth of this.
pub(super) const MIN_TERMS: usize = 1 << 20;
/// The plugin's kernel keeps a repacked copy of its right operand for as long as the executable lives, and reads all of
/// it for every few rows. A right operand with more elements than this is processed `BLOCK_ROWS` rows at a time.
const MAX_RIGHT_ELEMENTS: usize = 4 << 20;
const BLOCK_ROWS: usize = 256;

/// The number of elements in an array with these axes.
pub(super) fn count(axes: &[Axis]) -> usize {
    axes.iter().map(Axis::size).product()
}

/// A single axis with the total size of `axes`, named after the first of them.
fn merged(axes: &[Axis]) -> Axis {
    axes[0].name.sized(count(axes))
}

/// The axes of `x` that `other` lacks.
fn free_axes(x: &Value, other: &Value) -> AxisList {
    x.axes.iter().copied().filter(|axis| !other.has(axis.name)).collect()
}

/// Whether `axes` has the same memory order as `first` followed by `second`. Axes of size 1 are ignored.
pub(super) fn is_ordered_as(axes: &[Axis], first: &[Axis], second: &[Axis]) -> bool {
    let is_nontrivial = |axis: &&Axis| axis.size > 1;
    axes.iter().filter(is_nontrivial).eq(first.iter().chain(second).filter(is_nontrivial))
}

/// A full-precision f32 contraction over `inner`, for the pieces of a rewritten product.
fn f32_contraction(inner: Axis) -> Product {
    Product { summed: [inner.name][..].into(), dtype: DType::F32, precision: Precision::Full }
}

/// A product without batch axes, viewed as `[rows, inner] × [inner, columns]`.
struct Matrices<'a> {
    left: &'a Value,
    right: &'a Value,
    rows: AxisList,
    inner: AxisList,
    columns: AxisList,
}

impl<'a> Matrices<'a> {
    fn new(left: &'a Value, right: &'a Value) -> Self {
        let (larger, smaller) = if count(&left.axes) < count(&right.axes) { (right, left) } else { (left, right) };
        let inner = larger.axes.iter().copied().filter(|axis| smaller.has(axis.name)).collect();
        Self { left, right, rows: free_axes(left, right), inner, columns: free_axes(right, left) }
    }

    /// Estimates the cost of data movement with the plugin's kernel, in units of transposing one element. The kernel
    /// also repacks the right operand, which costs about half as much per element.
    fn overhead(&self, result_axes: &[Axis]) -> usize {
        let moved = |axes, first, second| if is_ordered_as(axes, first, second) { 0 } else { count(axes) };
        moved(&self.left.axes, &self.rows, &self.inner)
            + moved(&self.right.axes, &self.inner, &self.columns)
            + moved(result_axes, &self.rows, &self.columns)
            + count(&self.right.axes) / 2
    }

    /// The same estimate for our kernel. It computes whole tiles, so the unused columns of the last tile are wasted
    /// work.
    fn kernel_overhead(&self, result_axes: &[Axis]) -> usize {
        const TILE_COLUMNS: usize = 16;
        const TERMS_PER_COPY: usize = 32;
        let idle_columns = count(&self.columns).next_multiple_of(TILE_COLUMNS) - count(&self.columns);
        let moved = if is_ordered_as(result_axes, &self.rows, &self.columns) { 0 } else { count(result_axes) };
        moved + idle_columns.saturating_mul(count(&self.left.axes)) / TERMS_PER_COPY
    }
}

impl Writer {
    /// Lowers a `Dot`. The result has the axes `result_axes`, but possibly in another order.
    pub(super) fn dot(&mut self, a: &Value, b: &Value, product: &Product, result_axes: &[Axis]) -> Value {
        let a = &self.dot_operand(a, product.dtype);
        let b = &self.dot_operand(b, product.dtype);
        if self.backend == Backend::Tpu && a.dtype.is_integer() && a.dtype.size() == 8 {
            return self.sum_of_products(a, b, product, result_axes);
        }
        let batch: AxisList = result_axes.iter().copied().filter(|axis| a.has(axis.name) && b.has(axis.name)).collect();
        let is_tunable = self.is_one_cpu() && a.dtype.accumulator() == DType::F32 && batch.is_empty();
        let sums = is_tunable.then(|| self.cpu_product(a, b, result_axes)).flatten();
        let sums = sums.unwrap_or_else(|| self.dot_general(a, b, product, &batch));
        self.convert(&sums, product.dtype)
    }

    /// Lowers a product as a multiply and a reduce, because a TPU has no `dot_general` for 64-bit integers.
    fn sum_of_products(&mut self, a: &Value, b: &Value, product: &Product, result_axes: &[Axis]) -> Value {
        let summed = a.axes.iter().filter(|axis| product.summed.contains(&axis.name));
        let axes: AxisList = result_axes.iter().chain(summed).copied().collect();
        let (a, b) = (self.align(a, &axes), self.align(b, &axes));
        let products = self.like("multiply", &[&a, &b], "");
        self.reduce(Reduction::Sum, &products, &product.summed, result_axes)
    }

    /// Prepares an operand of a product whose result has `dtype`. It is widened, unless hardware can multiply its
    /// narrow dtype directly.
    fn dot_operand(&mut self, x: &Value, dtype: DType) -> Value {
        let sums = dtype.accumulator();
        let is_native = match x.dtype {
            DType::F8E4M3FN | DType::F8E5M2 | DType::F16 | DType::BF16 => sums == DType::F32,
            DType::I8 => sums == DType::I32,
            _ => false,
        };
        if is_native { x.clone() } else { self.convert(x, sums) }
    }

    /// The attribute that requests `precision` for a product or convolution whose operands have `dtype`.
    pub(super) fn precision_config(&self, precision: Precision, dtype: DType) -> String {
        // The CPU has only one precision, so all settings share one executable there.
        let precision = if dtype == DType::F32 && self.backend != Backend::Cpu { precision } else { Precision::Full };
        let name = match precision {
            _ if dtype.size() < 4 => "DEFAULT",
            Precision::Full => "HIGHEST",
            Precision::High => "HIGH",
            Precision::Fast => "DEFAULT",
        };
        format!("precision_config = [#stablehlo<precision {name}>, #stablehlo<precision {name}>]")
    }

    /// Picks a faster form for an unbatched product on one CPU device. Returns `None` if a plain `dot_general` will do.
    fn cpu_product(&mut self, a: &Value, b: &Value, result_axes: &[Axis]) -> Option<Value> {
        let orders = [Matrices::new(a, b), Matrices::new(b, a)];
        if let Some(sums) = orders.iter().find_map(|order| self.bf16_vector_product(order)) {
            return Some(sums);
        }
        let inner = count(&orders[0].inner);
        let terms = count(result_axes).saturating_mul(inner);
        if let Some(order) = orders.iter().find(|order| count(&order.rows) == 1) {
            let by_rows = count(&order.columns) > 1 && is_ordered_as(&order.right.axes, &order.inner, &order.columns);
            let parts = (2..=7).find(|&parts| inner.is_multiple_of(parts) && inner > parts)?;
            return (by_rows && terms >= MIN_TERMS / 16).then(|| self.vector_product(order, parts));
        }
        if inner < 2 || terms < MIN_TERMS {
            return None;
        }
        Some(match self.has_matmul_kernel() {
            true => self.kernel_product(orders.iter().min_by_key(|order| order.kernel_overhead(result_axes))?),
            false => self.matrix_product(orders.iter().min_by_key(|order| order.overhead(result_axes))?),
        })
    }

    pub(super) fn has_matmul_kernel(&self) -> bool {
        self.fuses && axtree_kernels::matmul::is_fast()
    }

    /// Lowers the product to our matmul kernel, which reads each operand as f32 or bf16, transposed or not.
    fn kernel_product(&mut self, product: &Matrices) -> Value {
        let Matrices { left, right, rows, inner, columns } = product;
        let (mut args, mut settings) = (Vec::new(), vec![count(inner)]);
        for (x, outer) in [(*left, rows), (*right, columns)] {
            let is_inner_last = !is_ordered_as(&x.axes, inner, outer);
            let in_place = self.stored(x).filter(|_| !is_inner_last || is_ordered_as(&x.axes, outer, inner));
            let stored = in_place.unwrap_or_else(|| {
                let order = if is_inner_last { [&outer[..], inner] } else { [&inner[..], outer] };
                let wide = self.convert(x, DType::F32);
                StoredMatrix { array: self.align(&wide, &order.concat()), index: None }
            });
            args.extend(self.array_and_index(&stored));
            settings.push(is_inner_last.into());
        }
        args.push(self.settings(&settings));
        let result = self.fresh(&[merged(rows), merged(columns)], DType::F32);
        self.call_kernel(Matmul::NAME, &args, std::slice::from_ref(&result));
        self.reshape(&result, &[&rows[..], columns].concat())
    }

    /// Lowers the product to our matvec kernel, if the left operand is a few vectors and the right one is stored as
    /// bf16.
    fn bf16_vector_product(&mut self, product: &Matrices) -> Option<Value> {
        let Matrices { left, right, rows, inner, columns } = product;
        let along_rows = is_ordered_as(&right.axes, columns, inner);
        let fits = self.fuses
            && count(rows) <= MAX_VECTORS.min(count(columns))
            && count(inner) >= MIN_INNER_SIZE
            && count(&right.axes) >= MIN_WEIGHTS
            && (along_rows || is_ordered_as(&right.axes, inner, columns));
        let matrix = self.stored(right).filter(|stored| fits && stored.array.dtype == DType::BF16)?;
        let vectors = self.align(left, &[&rows[..], inner].concat());
        let sums = self.matvec(&matrix, &vectors, [count(rows), count(inner), count(columns)], along_rows);
        let order = if along_rows { [&columns[..], rows] } else { [&rows[..], columns] };
        Some(self.reshape(&sums, &order.concat()))
    }

    /// Lowers a vector-matrix product as a batch of `parts` smaller products, which are then summed.
    ///
    /// XLA fuses the producer of a matrix, such as a slice of a stack, into its product with a vector, and the fused
    /// loop then reads the matrix column by column. It does not fuse batched products in that way.
    fn vector_product(&mut self, product: &Matrices, parts: usize) -> Value {
        let (inner, columns) = (merged(&product.inner), merged(&product.columns));
        let batch = Name::fresh(|name| name == inner.name || name == columns.name).sized(parts);
        let part = inner.name.sized(inner.size / parts);
        let vector = self.align(product.left, &[&product.rows[..], &product.inner].concat());
        let vector = self.reshape(&vector, &[batch, part]);
        let matrix = self.reshape(product.right, &[batch, part, columns]);
        let terms = self.dot_general(&vector, &matrix, &f32_contraction(part), &[batch]);
        let sum = self.reduce(Reduction::Sum, &terms, &[batch.name], &[columns]);
        self.reshape(&sum, &[&product.rows[..], &product.columns].concat())
    }

    /// Lowers the product as one of two row-major matrices, which is the only form that the plugin's fast kernel takes.
    fn matrix_product(&mut self, product: &Matrices) -> Value {
        let [rows, inner, columns] = [&product.rows, &product.inner, &product.columns];
        let mut matrix = |x: &Value, first: &[Axis], second: &[Axis]| {
            let ordered = self.align(x, &[first, second].concat());
            let flat = self.reshape(&ordered, &[merged(first), merged(second)]);
            if is_ordered_as(&x.axes, first, second) { flat } else { self.with_barrier(&flat) }
        };
        let left = matrix(product.left, rows, inner);
        let right = matrix(product.right, inner, columns);
        let result = match count(&right.axes) > MAX_RIGHT_ELEMENTS && count(inner) >= count(columns) {
            true => self.sum_of_blocks(&left, &right),
            false => self.dot_general(&left, &right, &f32_contraction(inner[0]), &[]),
        };
        let result = self.with_barrier(&result);
        self.reshape(&result, &[&rows[..], columns].concat())
    }

    /// Multiplies two matrices in a loop over blocks of the inner axis.
    fn sum_of_blocks(&mut self, left: &Value, right: &Value) -> Value {
        let inner = right.axes[0];
        let term = |writer: &mut Self, start: &Value, len: usize| {
            let [left, right] = [left, right].map(|x| writer.dynamic_slice(x, &[inner.name.sized(len)], &[start]));
            writer.dot_general(&left, &right, &f32_contraction(inner), &[])
        };
        let blocks = (inner.size - 1) / BLOCK_ROWS;
        let start = self.constant(DType::I64, (blocks * BLOCK_ROWS) as u64);
        let last = term(self, &start, inner.size - blocks * BLOCK_ROWS);
        let mut sum = self.repeat(blocks, &[last], |writer, count, sum| {
            let count = writer.convert(count, DType::I64);
            let len = writer.constant(DType::I64, BLOCK_ROWS as u64);
            let start = writer.like("multiply", &[&count, &len], "");
            let term = term(writer, &start, BLOCK_ROWS);
            vec![writer.like("add", &[&sum[0], &term], "")]
        });
        sum.remove(0)
    }

    /// Adds an optimization barrier, which keeps XLA from folding a transpose back into the product.
    fn with_barrier(&mut self, x: &Value) -> Value {
        self.like("optimization_barrier", &[x], "")
    }

    fn dot_general(&mut self, a: &Value, b: &Value, product: &Product, batch: &[Axis]) -> Value {
        let axes = [batch, &free_axes(a, b), &free_axes(b, a)].concat();
        let batched = |x: &Value| x.positions(batch.iter().map(|axis| axis.name));
        let summed = |x: &Value| x.positions(a.names().filter(|name| product.summed.contains(name)));
        let precision = self.precision_config(product.precision, a.dtype);
        let detail = format!(
            "{{dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{}], rhs_batching_dimensions = [{}], \
             lhs_contracting_dimensions = [{}], rhs_contracting_dimensions = [{}]>, {precision}}}",
            batched(a),
            batched(b),
            summed(a),
            summed(b),
        );
        // Given bf16 operands, the CPU picks a kernel that supports only some layouts, and fails at run time on the
        // others.
        let widens = self.backend == Backend::Cpu;
        let [a, b] = [a, b].map(|x| self.convert(x, if widens { x.dtype.accumulator() } else { x.dtype }));
        self.op("dot_general", &[&a, &b], &detail, &axes, product.dtype.accumulator())
    }
}
