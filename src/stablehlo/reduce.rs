//! Lowering of reductions.

use super::writer::{Value, Writer, integers};
use crate::axis::{Axis, Name};
use crate::dtype::{DType, Number};
use crate::ir::Reduction;

/// How many slices a large sum starts by adding. With 16, XLA stops fusing what feeds them.
const SLICES: usize = 8;
const LARGE: usize = 1 << 20;

impl Writer {
    /// Reduces `x` along `names`, which leaves `axes`.
    pub(super) fn reduce(&mut self, op: Reduction, x: &Value, names: &[Name], axes: &[Axis]) -> Value {
        let wide = self.convert(x, if op == Reduction::Sum { x.dtype.accumulator() } else { x.dtype });
        let large = x.axes.iter().map(Axis::size).product::<usize>() >= LARGE;
        let long = x.axes.iter().find(|axis| names.contains(&axis.name) && axis.size >= SLICES * SLICES);
        let reduced = match long {
            Some(&along) if op == Reduction::Sum && large && self.is_one_cpu() => {
                self.sum_by_slices(&wide, along, names, axes)
            }
            _ => self.plain_reduce(op, &wide, names, axes),
        };
        self.convert(&reduced, x.dtype)
    }

    /// The CPU's reductions are not vectorized, and their operand is first written out whole: for a
    /// sum of squares, that is a temporary as large as the input. An elementwise sum of slices has
    /// neither fault, and leaves the reduction an eighth of the work.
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
        let rest = self.slice(x, along.name.sized(along.size % SLICES), SLICES * part.size);
        let rest = self.plain_reduce(Reduction::Sum, &rest, names, axes);
        self.like("add", &[&sum, &rest], "")
    }

    fn plain_reduce(&mut self, op: Reduction, x: &Value, names: &[Name], axes: &[Axis]) -> Value {
        let dtype = x.dtype;
        let (least, greatest) = dtype.extremes();
        let (name, identity) = match op {
            Reduction::Sum => ("add", Number::Integer(0)),
            Reduction::Max => (if dtype == DType::Bool { "or" } else { "maximum" }, least),
            Reduction::Min => (if dtype == DType::Bool { "and" } else { "minimum" }, greatest),
        };
        let init = self.constant(dtype, identity.bits(dtype).unwrap_or(0));
        let dimensions = integers((0..x.axes.len()).filter(|&dim| names.contains(&x.axes[dim].name)));
        let detail = format!("({}) {{dimensions = {dimensions}}}", self.combiner(Some(name), dtype));
        self.op("reduce", &[x, &init], &detail, axes, dtype)
    }
}
