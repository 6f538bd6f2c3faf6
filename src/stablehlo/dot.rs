//! Lowering of sums of products.
//!
//! A GPU or TPU gets one `dot_general`, and lays it out itself. The CPU plugin's speed depends on the
//! form that it is given, by factors of two to ten, so large products go to kernels of ours, and
//! without those are put in its best forms.

use super::backend::Backend;
use super::matvec_cpu::{FEWEST_WEIGHTS, MOST_VECTORS, SHORTEST_SUM};
use super::writer::{StoredMatrix, Value, Writer};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::ir::{Precision, Product, Reduction};
use crate::pjrt::Kernel;
use crate::runtime::kernels::Matmul;

/// Products of matrices with fewer terms than this, and of vectors with a sixteenth, are left as they are.
pub(super) const FEWEST_TERMS: usize = 1 << 20;
/// The kernel keeps a repacked copy of its right side for as long as the executable lives, and reads
/// it whole for every few rows. One with more elements than this is taken `BLOCK` rows at a time.
const LARGEST_RIGHT: usize = 4 << 20;
const BLOCK: usize = 256;

pub(super) fn count(axes: &[Axis]) -> usize {
    axes.iter().map(Axis::size).product()
}

/// One axis for a group of them, under the name of the first.
fn merged(axes: &[Axis]) -> Axis {
    axes[0].name.sized(count(axes))
}

/// The axes of `x` that `other` lacks.
fn free(x: &Value, other: &Value) -> AxisList {
    x.axes.iter().copied().filter(|axis| !other.has(axis.name)).collect()
}

/// Whether the elements of `axes` lie as those of `first` and then `second` do.
pub(super) fn lies_as(axes: &[Axis], first: &[Axis], second: &[Axis]) -> bool {
    let long = |axis: &&Axis| axis.size > 1;
    axes.iter().filter(long).eq(first.iter().chain(second).filter(long))
}

/// A part of a tuned product.
fn in_f32(inner: Axis) -> Product {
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
        Self { left, right, rows: free(left, right), inner, columns: free(right, left) }
    }

    /// The time that goes into moving elements, in transposes of one. The kernel repacks the right
    /// side, which takes about half as long.
    fn overhead(&self, wanted: &[Axis]) -> usize {
        let moved = |axes, first, second| if lies_as(axes, first, second) { 0 } else { count(axes) };
        moved(&self.left.axes, &self.rows, &self.inner)
            + moved(&self.right.axes, &self.inner, &self.columns)
            + moved(wanted, &self.rows, &self.columns)
            + count(&self.right.axes) / 2
    }

    /// The same for our kernel. It computes whole tiles, of which a few columns fill only a part.
    fn kernel_overhead(&self, wanted: &[Axis]) -> usize {
        const TILE_COLUMNS: usize = 16;
        const TERMS_IN_A_MOVE: usize = 32;
        let idle_columns = count(&self.columns).next_multiple_of(TILE_COLUMNS) - count(&self.columns);
        let moved = if lies_as(wanted, &self.rows, &self.columns) { 0 } else { count(wanted) };
        moved + idle_columns.saturating_mul(count(&self.left.axes)) / TERMS_IN_A_MOVE
    }
}

impl Writer {
    pub(super) fn dot(&mut self, a: &Value, b: &Value, product: &Product, wanted: &[Axis]) -> Value {
        let (a, b) = (&self.factor(a, product.dtype), &self.factor(b, product.dtype));
        if self.backend == Backend::Tpu && a.dtype.is_integer() && a.dtype.size() == 8 {
            return self.sum_of_products(a, b, product, wanted);
        }
        let batch: AxisList = wanted.iter().copied().filter(|axis| a.has(axis.name) && b.has(axis.name)).collect();
        let tuned = self.is_one_cpu() && a.dtype.accumulator() == DType::F32 && batch.is_empty();
        let sums = tuned.then(|| self.tuned_product(a, b, wanted)).flatten();
        let sums = sums.unwrap_or_else(|| self.dot_general(a, b, product, &batch));
        self.convert(&sums, product.dtype)
    }

    /// A TPU has no `dot_general` of 64-bit integers, but it multiplies and adds them.
    fn sum_of_products(&mut self, a: &Value, b: &Value, product: &Product, wanted: &[Axis]) -> Value {
        let summed = a.axes.iter().filter(|axis| product.summed.contains(&axis.name));
        let axes: AxisList = wanted.iter().chain(summed).copied().collect();
        let (a, b) = (self.align(a, &axes), self.align(b, &axes));
        let products = self.like("multiply", &[&a, &b], "");
        self.reduce(Reduction::Sum, &products, &product.summed, wanted)
    }

    /// An operand of a product of `dtype`. It stays narrow only where hardware multiplies it so.
    fn factor(&mut self, x: &Value, dtype: DType) -> Value {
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

    fn tuned_product(&mut self, a: &Value, b: &Value, wanted: &[Axis]) -> Option<Value> {
        let ways = [Matrices::new(a, b), Matrices::new(b, a)];
        if let Some(sums) = ways.iter().find_map(|way| self.narrow_vector_product(way)) {
            return Some(sums);
        }
        let inner = count(&ways[0].inner);
        let terms = count(wanted).saturating_mul(inner);
        if let Some(way) = ways.iter().find(|way| count(&way.rows) == 1) {
            let by_rows = count(&way.columns) > 1 && lies_as(&way.right.axes, &way.inner, &way.columns);
            let parts = (2..=7).find(|&parts| inner.is_multiple_of(parts) && inner > parts)?;
            return (by_rows && terms >= FEWEST_TERMS / 16).then(|| self.vector_product(way, parts));
        }
        if inner < 2 || terms < FEWEST_TERMS {
            return None;
        }
        Some(match self.has_matmul_kernel() {
            true => self.kernel_product(ways.iter().min_by_key(|way| way.kernel_overhead(wanted))?),
            false => self.matrix_product(ways.iter().min_by_key(|way| way.overhead(wanted))?),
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
    fn narrow_vector_product(&mut self, product: &Matrices) -> Option<Value> {
        let Matrices { left, right, rows, inner, columns } = product;
        let along_rows = lies_as(&right.axes, columns, inner);
        let fits = self.fuses
            && count(rows) <= MOST_VECTORS.min(count(columns))
            && count(inner) >= SHORTEST_SUM
            && count(&right.axes) >= FEWEST_WEIGHTS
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
        let terms = self.dot_general(&vector, &matrix, &in_f32(part), &[batch]);
        let sum = self.reduce(Reduction::Sum, &terms, &[batch.name], &[columns]);
        self.reshape(&sum, &[&product.rows[..], &product.columns].concat())
    }

    /// The plugin's fast kernel takes only two row-major matrices.
    fn matrix_product(&mut self, product: &Matrices) -> Value {
        let [rows, inner, columns] = [&product.rows, &product.inner, &product.columns];
        let mut matrix = |x: &Value, first: &[Axis], second: &[Axis]| {
            let ordered = self.align(x, &[first, second].concat());
            let flat = self.reshape(&ordered, &[merged(first), merged(second)]);
            if lies_as(&x.axes, first, second) { flat } else { self.pinned(&flat) }
        };
        let (left, right) = (matrix(product.left, rows, inner), matrix(product.right, inner, columns));
        let result = match count(&right.axes) > LARGEST_RIGHT && count(inner) >= count(columns) {
            true => self.sum_of_blocks(&left, &right),
            false => self.dot_general(&left, &right, &in_f32(inner[0]), &[]),
        };
        let result = self.pinned(&result);
        self.reshape(&result, &[&rows[..], columns].concat())
    }

    /// The product of two matrices, a block of the inner axis at a time.
    fn sum_of_blocks(&mut self, left: &Value, right: &Value) -> Value {
        let inner = right.axes[0];
        let term = |writer: &mut Self, start: &Value, len: usize| {
            let [left, right] = [left, right].map(|x| writer.dynamic_slice(x, &[inner.name.sized(len)], &[start]));
            writer.dot_general(&left, &right, &in_f32(inner), &[])
        };
        let blocks = (inner.size - 1) / BLOCK;
        let start = self.constant(DType::I64, (blocks * BLOCK) as u64);
        let last = term(self, &start, inner.size - blocks * BLOCK);
        let mut sum = self.repeat(blocks, &[last], |writer, count, sum| {
            let (count, len) = (writer.convert(count, DType::I64), writer.constant(DType::I64, BLOCK as u64));
            let start = writer.like("multiply", &[&count, &len], "");
            let term = term(writer, &start, BLOCK);
            vec![writer.like("add", &[&sum[0], &term], "")]
        });
        sum.remove(0)
    }

    /// Keeps XLA from folding a transpose back into the product.
    fn pinned(&mut self, x: &Value) -> Value {
        self.like("optimization_barrier", &[x], "")
    }

    fn dot_general(&mut self, a: &Value, b: &Value, product: &Product, batch: &[Axis]) -> Value {
        let axes = [batch, &free(a, b), &free(b, a)].concat();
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
