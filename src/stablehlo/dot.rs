//! Lowering of sums of products.
//!
//! A GPU or TPU gets one `dot_general`, and lays it out itself. The CPU plugin's speed depends on the
//! form that it is given, by factors of two to ten, so large products go to kernels of ours, and
//! without those are put in its best forms.

use super::backend::Backend;
use super::matvec_cpu::{MAX_VECTORS, MIN_INNER_SIZE, MIN_WEIGHTS};
use super::writer::{StoredMatrix, Value, Writer};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::ir::{Precision, Product, Reduction};
use crate::pjrt::Kernel;
use crate::runtime::kernels::Matmul;

/// Products of matrices with fewer terms than this, and of vectors with a sixteenth, are left as they are.
pub(super) const FEWEST_TERMS: usize = 1 << 20;
/// The kernel keeps a repacked copy of its right side for as long as the executable lives, and reads
/// it whole for every few rows. One with more elements than this is taken `BLOCK_ROWS` rows at a time.
const MAX_RIGHT_ELEMENTS: usize = 4 << 20;
const BLOCK_ROWS: usize = 256;

pub(super) fn count(axes: &[Axis]) -> usize {
    axes.iter().map(Axis::size).product()
}

/// One axis for a group of them, under the name of the first.
fn merged(axes: &[Axis]) -> Axis {
    axes[0].name.sized(count(axes))
}

/// The axes of `x` that `other` lacks.
fn free_axes(x: &Value, other: &Value) -> AxisList {
    x.axes.iter().copied().filter(|axis| !other.has(axis.name)).collect()
}

/// Whether the elements of `axes` lie as those of `first` and then `second` do.
pub(super) fn lies_as(axes: &[Axis], first: &[Axis], second: &[Axis]) -> bool {
    let is_nontrivial = |axis: &&Axis| axis.size > 1;
    axes.iter().filter(is_nontrivial).eq(first.iter().chain(second).filter(is_nontrivial))
}

/// A part of a tuned product.
fn f32_contraction(inner: Axis) -> Product {
    Product { summed: [inner.name][..].into(), dtype: DType::F32, precision: Precision::Full }
}

/// A product with no batch axes, as `[rows, inner] × [inner, columns]`.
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

    /// The time that goes into moving elements, in transposes of one. The kernel repacks the right
    /// side, which takes about half as long.
    fn overhead(&self, result_axes: &[Axis]) -> usize {
        let moved = |axes, first, second| if lies_as(axes, first, second) { 0 } else { count(axes) };
        moved(&self.left.axes, &self.rows, &self.inner)
            + moved(&self.right.axes, &self.inner, &self.columns)
            + moved(result_axes, &self.rows, &self.columns)
            + count(&self.right.axes) / 2
    }

    /// The same for our kernel. It computes whole tiles, of which a few columns fill only a part.
    fn kernel_overhead(&self, result_axes: &[Axis]) -> usize {
        const TILE_COLUMNS: usize = 16;
        const TERMS_PER_COPY: usize = 32;
        let idle_columns = count(&self.columns).next_multiple_of(TILE_COLUMNS) - count(&self.columns);
        let moved = if lies_as(result_axes, &self.rows, &self.columns) { 0 } else { count(result_axes) };
        moved + idle_columns.saturating_mul(count(&self.left.axes)) / TERMS_PER_COPY
    }
}

impl Writer {
    pub(super) fn dot(&mut self, a: &Value, b: &Value, product: &Product, result_axes: &[Axis]) -> Value {
        let (a, b) = (&self.dot_operand(a, product.dtype), &self.dot_operand(b, product.dtype));
        if self.backend == Backend::Tpu && a.dtype.is_integer() && a.dtype.size() == 8 {
            return self.sum_of_products(a, b, product, result_axes);
        }
        let batch: AxisList = result_axes.iter().copied().filter(|axis| a.has(axis.name) && b.has(axis.name)).collect();
        let is_tunable = self.is_one_cpu() && a.dtype.accumulator() == DType::F32 && batch.is_empty();
        let sums = is_tunable.then(|| self.cpu_product(a, b, result_axes)).flatten();
        let sums = sums.unwrap_or_else(|| self.dot_general(a, b, product, &batch));
        self.convert(&sums, product.dtype)
    }

    /// A TPU has no `dot_general` of 64-bit integers, but it multiplies and adds them.
    fn sum_of_products(&mut self, a: &Value, b: &Value, product: &Product, result_axes: &[Axis]) -> Value {
        let summed = a.axes.iter().filter(|axis| product.summed.contains(&axis.name));
        let axes: AxisList = result_axes.iter().chain(summed).copied().collect();
        let (a, b) = (self.align(a, &axes), self.align(b, &axes));
        let products = self.like("multiply", &[&a, &b], "");
        self.reduce(Reduction::Sum, &products, &product.summed, result_axes)
    }

    /// An operand of a product of `dtype`. It stays narrow only where hardware multiplies it so.
    fn dot_operand(&mut self, x: &Value, dtype: DType) -> Value {
        let sums = dtype.accumulator();
        let is_native = match x.dtype {
            DType::F8E4M3FN | DType::F8E5M2 | DType::F16 | DType::BF16 => sums == DType::F32,
            DType::I8 => sums == DType::I32,
            _ => false,
        };
        if is_native { x.clone() } else { self.convert(x, sums) }
    }

    /// The attribute that asks for `precision` in a product or convolution of operands of `dtype`.
    pub(super) fn precision_config(&self, precision: Precision, dtype: DType) -> String {
        // The CPU has one precision, so there all choices share an executable.
        let precision = if dtype == DType::F32 && self.backend != Backend::Cpu { precision } else { Precision::Full };
        let name = match precision {
            _ if dtype.size() < 4 => "DEFAULT",
            Precision::Full => "HIGHEST",
            Precision::High => "HIGH",
            Precision::Fast => "DEFAULT",
        };
        format!("precision_config = [#stablehlo<precision {name}>, #stablehlo<precision {name}>]")
    }

    fn cpu_product(&mut self, a: &Value, b: &Value, result_axes: &[Axis]) -> Option<Value> {
        let orders = [Matrices::new(a, b), Matrices::new(b, a)];
        if let Some(sums) = orders.iter().find_map(|order| self.bf16_vector_product(order)) {
            return Some(sums);
        }
        let inner = count(&orders[0].inner);
        let terms = count(result_axes).saturating_mul(inner);
        if let Some(order) = orders.iter().find(|order| count(&order.rows) == 1) {
            let by_rows = count(&order.columns) > 1 && lies_as(&order.right.axes, &order.inner, &order.columns);
            let parts = (2..=7).find(|&parts| inner.is_multiple_of(parts) && inner > parts)?;
            return (by_rows && terms >= FEWEST_TERMS / 16).then(|| self.vector_product(order, parts));
        }
        if inner < 2 || terms < FEWEST_TERMS {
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

    /// The product by our own kernel, which reads each factor in either order, as f32 or bf16.
    fn kernel_product(&mut self, product: &Matrices) -> Value {
        let Matrices { left, right, rows, inner, columns } = product;
        let (mut args, mut settings) = (Vec::new(), vec![count(inner)]);
        for (x, outer) in [(*left, rows), (*right, columns)] {
            let is_inner_last = !lies_as(&x.axes, inner, outer);
            let in_place = self.stored(x).filter(|_| !is_inner_last || lies_as(&x.axes, outer, inner));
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

    /// The product by our own kernel, if the left side is a few vectors and the right side is stored as bf16.
    fn bf16_vector_product(&mut self, product: &Matrices) -> Option<Value> {
        let Matrices { left, right, rows, inner, columns } = product;
        let along_rows = lies_as(&right.axes, columns, inner);
        let fits = self.fuses
            && count(rows) <= MAX_VECTORS.min(count(columns))
            && count(inner) >= MIN_INNER_SIZE
            && count(&right.axes) >= MIN_WEIGHTS
            && (along_rows || lies_as(&right.axes, inner, columns));
        let matrix = self.stored(right).filter(|stored| fits && stored.array.dtype == DType::BF16)?;
        let vectors = self.align(left, &[&rows[..], inner].concat());
        let sums = self.matvec(&matrix, &vectors, [count(rows), count(inner), count(columns)], along_rows);
        let order = if along_rows { [&columns[..], rows] } else { [&rows[..], columns] };
        Some(self.reshape(&sums, &order.concat()))
    }

    /// XLA folds whatever makes a matrix, such as a slice of a stack, into its product with a vector,
    /// and that loop then walks down the columns. It does not do so for a batch of products.
    fn vector_product(&mut self, product: &Matrices, parts: usize) -> Value {
        let (inner, columns) = (merged(&product.inner), merged(&product.columns));
        let batch = Name::fresh(|name| name == inner.name || name == columns.name).sized(parts);
        let part = inner.name.sized(inner.size / parts);
        let vector = self.align(product.left, &[&product.rows[..], &product.inner].concat());
        let (vector, matrix) =
            (self.reshape(&vector, &[batch, part]), self.reshape(product.right, &[batch, part, columns]));
        let terms = self.dot_general(&vector, &matrix, &f32_contraction(part), &[batch]);
        let sum = self.reduce(Reduction::Sum, &terms, &[batch.name], &[columns]);
        self.reshape(&sum, &[&product.rows[..], &product.columns].concat())
    }

    /// The plugin's fast kernel takes only two row-major matrices.
    fn matrix_product(&mut self, product: &Matrices) -> Value {
        let [rows, inner, columns] = [&product.rows, &product.inner, &product.columns];
        let mut matrix = |x: &Value, first: &[Axis], second: &[Axis]| {
            let ordered = self.align(x, &[first, second].concat());
            let flat = self.reshape(&ordered, &[merged(first), merged(second)]);
            if lies_as(&x.axes, first, second) { flat } else { self.with_barrier(&flat) }
        };
        let (left, right) = (matrix(product.left, rows, inner), matrix(product.right, inner, columns));
        let result = match count(&right.axes) > MAX_RIGHT_ELEMENTS && count(inner) >= count(columns) {
            true => self.sum_of_blocks(&left, &right),
            false => self.dot_general(&left, &right, &f32_contraction(inner[0]), &[]),
        };
        let result = self.with_barrier(&result);
        self.reshape(&result, &[&rows[..], columns].concat())
    }

    /// The product of two matrices, a block of the inner axis at a time.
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
            let (count, len) = (writer.convert(count, DType::I64), writer.constant(DType::I64, BLOCK_ROWS as u64));
            let start = writer.like("multiply", &[&count, &len], "");
            let term = term(writer, &start, BLOCK_ROWS);
            vec![writer.like("add", &[&sum[0], &term], "")]
        });
        sum.remove(0)
    }

    /// Keeps XLA from folding a transpose back into the product.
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
        // The CPU keeps bf16 operands for a kernel that then takes only some layouts, and fails on the rest as it runs.
        let widens = self.backend == Backend::Cpu;
        let [a, b] = [a, b].map(|x| self.convert(x, if widens { x.dtype.accumulator() } else { x.dtype }));
        self.op("dot_general", &[&a, &b], &detail, &axes, product.dtype.accumulator())
    }
}
