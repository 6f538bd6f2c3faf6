//! Lowering of reductions.

use super::dot::count;
use super::writer::{Value, Writer, integers};
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::ir::Reduction;
use crate::pjrt::Kernel;
use crate::runtime::kernels::ColumnSums;

/// A large sum first adds up this many slices elementwise. With 16, XLA stops fusing their producers.
const SLICES: usize = 8;
/// The number of elements from which a sum counts as large.
const LARGE_SUM: usize = 1 << 20;
/// The smallest matrix for which our column-sum kernel is used.
const MIN_ROWS: usize = 64;
const MIN_COLUMNS: usize = 16;

impl Writer {
    /// Reduces `x` along `names`. `axes` are the remaining axes, which the result has.
    pub(super) fn reduce(&mut self, op: Reduction, x: &Value, names: &[Name], axes: &[Axis]) -> Value {
        let wide = self.convert(x, op.accumulator(x.dtype));
        let is_large = x.axes.iter().map(Axis::size).product::<usize>() >= LARGE_SUM;
        let long_axis = x.axes.iter().find(|axis| names.contains(&axis.name) && axis.size >= SLICES * SLICES);
        let reduced = match long_axis {
            _ if op == Reduction::Sum && self.has_column_kernel(&wide, names) => self.column_sums(&wide, names),
            Some(&along) if op == Reduction::Sum && is_large && self.is_one_cpu() => {
                self.sum_by_slices(&wide, along, names, axes)
            }
            _ if matches!(op, Reduction::Max | Reduction::Min) && x.dtype.is_float() && self.partitioned => {
                self.extreme_across_devices(op, &wide, names, axes)
            }
            _ => self.plain_reduce(op, &wide, names, axes),
        };
        self.convert(&reduced, x.dtype)
    }

    /// Whether to use our kernel for a large sum over the leading axes, as in a bias gradient or a batch norm. XLA
    /// would sum one column after another, one element at a time.
    fn has_column_kernel(&self, x: &Value, names: &[Name]) -> bool {
        let (rows, columns) = x.axes.split_at(names.len());
        self.fuses
            && self.is_one_cpu()
            && x.dtype == DType::F32
            && rows.iter().all(|axis| names.contains(&axis.name))
            && count(rows) >= MIN_ROWS
            && count(columns) >= MIN_COLUMNS
            && count(&x.axes) >= LARGE_SUM / 16
    }

    /// Calls the column-sum kernel. If `x` is an elementwise product, the kernel takes its factors, so `x` is never
    /// materialized.
    fn column_sums(&mut self, x: &Value, names: &[Name]) -> Value {
        let args = self.factors.get(&x.id).map_or_else(|| vec![x.clone()], |factors| factors.to_vec());
        let sums = self.fresh(&x.axes[names.len()..], DType::F32);
        self.call_kernel(ColumnSums::NAME, &args, std::slice::from_ref(&sums));
        sums
    }

    /// Adds up slices of `x` elementwise, and then reduces that sum.
    ///
    /// The CPU's reductions are not vectorized, and they materialize their whole operand: a sum of squares needs a
    /// temporary as large as its input. An elementwise sum has neither problem, and leaves only an eighth of the work
    /// to the reduction.
    fn sum_by_slices(&mut self, x: &Value, along: Axis, names: &[Name], axes: &[Axis]) -> Value {
        let part = along.name.sized(along.size / SLICES);
        let mut folded = self.slice(x, part, 0);
        for index in 1..SLICES {
            let next = self.slice(x, part, index * part.size);
            folded = self.like("add", &[&folded, &next], "");
        }
        let sum = self.plain_reduce(Reduction::Sum, &folded, names, axes);
        if along.size.is_multiple_of(SLICES) {
            return sum;
        }
        let remainder = self.slice(x, along.name.sized(along.size % SLICES), SLICES * part.size);
        let remainder = self.plain_reduce(Reduction::Sum, &remainder, names, axes);
        self.like("add", &[&sum, &remainder], "")
    }

    /// A sharded maximum or minimum. The all-reduce that combines the devices' results loses NaN, so a second reduction
    /// looks for it.
    fn extreme_across_devices(&mut self, op: Reduction, x: &Value, names: &[Name], axes: &[Axis]) -> Value {
        let extreme = self.plain_reduce(op, x, names, axes);
        let is_nan = self.is_nan(x);
        let has_nan = self.plain_reduce(Reduction::Max, &is_nan, names, axes);
        let nan = self.nan(x.dtype);
        self.select(&has_nan, &nan, &extreme, axes)
    }

    fn plain_reduce(&mut self, op: Reduction, x: &Value, names: &[Name], axes: &[Axis]) -> Value {
        let (combiner, identity) = self.reducer(op, x.dtype);
        let dimensions = integers((0..x.axes.len()).filter(|&dim| names.contains(&x.axes[dim].name)));
        self.op("reduce", &[x, &identity], &format!("({combiner}) {{dimensions = {dimensions}}}"), axes, x.dtype)
    }

    pub(super) fn identity(&mut self, op: Reduction, dtype: DType) -> Value {
        self.constant(dtype, op.identity(dtype).bits(dtype).unwrap_or(0))
    }

    /// The region that combines two elements, and the initial value of the reduction.
    pub(super) fn reducer(&mut self, op: Reduction, dtype: DType) -> (String, Value) {
        let name = match (op, dtype == DType::Bool) {
            (Reduction::Sum, _) => "add",
            (Reduction::Product, _) => "multiply",
            (Reduction::Max | Reduction::Peak, false) => "maximum",
            (Reduction::Max | Reduction::Peak, true) => "or",
            (Reduction::Min, false) => "minimum",
            (Reduction::Min, true) => "and",
        };
        let identity = self.identity(op, dtype);
        (self.combiner(Some(name), dtype), identity)
    }

    /// Lowers argmax or argmin to one reduction over values and indices, so that each value is read only once.
    /// Comparing with the maximum would be wrong, because XLA may compute a value twice with different rounding.
    pub(super) fn arg_extreme(&mut self, x: &Value, name: Name, greatest: bool, axes: &[Axis]) -> Value {
        let dim = x.position(name);
        let positions = self.op("iota", &[], &format!("{{iota_dimension = {dim} : i64}}"), &x.axes, DType::I32);
        // The initial value must lose every tie, because XLA may include it more than once.
        let worst = self.identity(if greatest { Reduction::Max } else { Reduction::Min }, x.dtype);
        let last = self.identity(Reduction::Min, DType::I32);
        let combiner = self.region(&[&worst, &last, &worst, &last], |writer, args| {
            let [a, a_position, b, b_position] = [0, 1, 2, 3].map(|index| &args[index]);
            let is_earlier = writer.compare("LT", a_position, b_position);
            let mut beats = writer.compare(if greatest { "GT" } else { "LT" }, a, b);
            let mut ties = writer.compare("EQ", a, b);
            if x.dtype.is_float() {
                let a_is_nan = writer.is_nan(a);
                let b_is_number = writer.compare("EQ", b, b);
                let only_a_is_nan = writer.like("and", &[&a_is_nan, &b_is_number], "");
                beats = writer.like("or", &[&beats, &only_a_is_nan], "");
                ties = writer.like("or", &[&ties, &a_is_nan], "");
            }
            let wins_tie = writer.like("and", &[&ties, &is_earlier], "");
            let wins = writer.like("or", &[&beats, &wins_tie], "");
            vec![writer.select(&wins, a, b, &[]), writer.select(&wins, a_position, b_position, &[])]
        });
        let results = [self.fresh(axes, x.dtype), self.fresh(axes, DType::I32)];
        let detail = format!("({combiner}) {{dimensions = {}}}", integers([dim]));
        self.define(&results, "reduce", &[x, &positions, &worst, &last], &detail);
        results[1].clone()
    }
}
