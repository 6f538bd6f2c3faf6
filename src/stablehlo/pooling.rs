//! Lowering of pooling, cumulative reductions and padding.

use super::backend::Backend;
use super::writer::{Value, Writer, integers, positions};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::list;
use crate::ir::{Margin, PoolWindow, Pooling, Reduction, extent};

/// On the CPU, the max-pooling gradient is unrolled over the window's entries (its taps) if there are at most this
/// many.
const MAX_TAPS: usize = 27;

impl Writer {
    pub(super) fn pad(&mut self, x: &Value, margins: &[Margin], bits: u64) -> Value {
        let find = |axis: Axis| margins.iter().find(|margin| margin.axis == axis.name);
        self.pad_by(x, bits, |axis| {
            find(axis).map(|margin| (margin.before as i64, margin.after as i64, margin.spacing))
        })
    }

    /// Pads with the value that has these `bits`. For each padded axis, `margins` returns `(before, after, spacing)`.
    /// Negative padding crops.
    pub(super) fn pad_by(
        &mut self,
        x: &Value,
        bits: u64,
        margins: impl Fn(Axis) -> Option<(i64, i64, usize)>,
    ) -> Value {
        let mut axes = AxisList::new();
        let mut low = Vec::new();
        let mut high = Vec::new();
        let mut interior = Vec::new();
        for &axis in &x.axes {
            let (before, after, spacing) = margins(axis).unwrap_or((0, 0, 1));
            axes.push(axis.name.sized((before + extent(axis.size, spacing) as i64 + after) as usize));
            low.push(before);
            high.push(after);
            interior.push(spacing - 1);
        }
        let low = integers(low);
        let high = integers(high);
        let interior = integers(interior);
        let detail = format!("{{edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {interior}}}");
        let value = self.constant(x.dtype, bits);
        self.op("pad", &[x, &value], &detail, &axes, x.dtype)
    }

    /// Lowers a cumulative reduction as a `reduce_window`. XLA recognizes this form, and rewrites it to take linear
    /// time.
    pub(super) fn cumulative(&mut self, op: Reduction, x: &Value, name: Name, reverse: bool) -> Value {
        let window = || x.axes.iter().map(|axis| if axis.name == name { axis.size } else { 1 });
        let pad = |size: usize| if reverse { format!("[0, {}]", size - 1) } else { format!("[{}, 0]", size - 1) };
        let attributes = format!(
            "window_dimensions = {}, padding = dense<[{}]> : tensor<{}x2xi64>",
            integers(window()),
            list(window().map(pad)),
            x.axes.len()
        );
        self.reduce_window(op, x, &attributes, &x.axes)
    }

    pub(super) fn pool(&mut self, op: Pooling, windows: &[PoolWindow], args: &[&Value], axes: &[Axis]) -> Value {
        // The partitioner's halo exchange gives wrong results for some windows, so the pooled axes are replicated.
        let is_pooled = |name| windows.iter().any(|pool_window| pool_window.window.name == name);
        let mut args: Vec<Value> = args.iter().map(|arg| self.replicate_along(arg, is_pooled)).collect();
        if matches!(op, Pooling::ToMax | Pooling::AtMax) {
            // A NaN counts as the maximum of its window, but would lose every comparison. Replace it with the largest
            // value.
            let is_nan = self.is_nan(&args[0]);
            let greatest = self.identity(Reduction::Min, args[0].dtype);
            args[0] = self.select(&is_nan, &greatest, &args[0], &is_nan.axes);
        }
        // Among ties, `select_and_scatter` takes the first in the order of the axes. The other lowerings must agree
        // with it.
        let windows = &mut windows.to_vec();
        windows.sort_by_key(|pool_window| args[0].position(pool_window.window.name));
        let x = &args[0];
        let taps = windows.iter().map(|pool_window| pool_window.window.size).product::<usize>();
        let per_axis = |field: fn(&PoolWindow) -> usize| {
            integers(
                x.names()
                    .map(|name| windows.iter().find(|pool_window| pool_window.window.name == name).map_or(1, field)),
            )
        };
        let sizes = per_axis(|pool_window| pool_window.window.size);
        let strides = per_axis(|pool_window| pool_window.stride);
        let attributes = format!("window_dimensions = {sizes}, window_strides = {strides}");
        // A TPU supports `select_and_scatter` only if the array has at least two axes besides the pooled ones.
        let other_axes = x
            .axes
            .iter()
            .filter(|axis| axis.size > 1 && !windows.iter().any(|pool_window| pool_window.window.name == axis.name));
        let by_taps =
            (self.is_one_cpu() && taps <= MAX_TAPS) || (self.backend == Backend::Tpu && other_axes.count() < 2);
        let result = match op {
            Pooling::Sum => self.reduce_window(Reduction::Sum, x, &attributes, axes),
            Pooling::Max => self.reduce_window(Reduction::Max, x, &attributes, axes),
            Pooling::ToMax if by_taps => self.add_to_maxima_by_taps(x, &args[1], windows),
            Pooling::ToMax => self.add_to_maxima(x, &args[1], &attributes),
            Pooling::AtMax => self.read_at_maxima(x, &args[1], windows, axes),
        };
        self.replicate_along(&result, is_pooled)
    }

    fn reduce_window(&mut self, op: Reduction, x: &Value, attributes: &str, axes: &[Axis]) -> Value {
        let wide = self.convert(x, op.accumulator(x.dtype));
        let (combiner, identity) = self.reducer(op, wide.dtype);
        let detail = format!("({combiner}) {{{attributes}}}");
        let reduced = self.op("reduce_window", &[&wide, &identity], &detail, axes, wide.dtype);
        self.convert(&reduced, x.dtype)
    }

    /// Lowers [`Pooling::ToMax`] to a `select_and_scatter`.
    fn add_to_maxima(&mut self, x: &Value, values: &Value, attributes: &str) -> Value {
        let dtype = x.dtype.accumulator();
        let order: Vec<Axis> = x.names().map(|name| values.axes[values.position(name)]).collect();
        let values = self.align(values, &order);
        let (wide, values) = (self.convert(x, dtype), self.convert(&values, dtype));
        let (add, zero) = self.reducer(Reduction::Sum, dtype);
        let keeps_first = self.region(&[&zero, &zero], |writer, pair| vec![writer.compare("GE", &pair[0], &pair[1])]);
        let detail = format!("({keeps_first}, {add}) {{{attributes}}}");
        let sums = self.like("select_and_scatter", &[&wide, &values, &zero], &detail);
        self.convert(&sums, x.dtype)
    }

    /// Lowers [`Pooling::ToMax`] to strided slices and pads, because the CPU runs `select_and_scatter` one element at a
    /// time.
    fn add_to_maxima_by_taps(&mut self, x: &Value, values: &Value, windows: &[PoolWindow]) -> Value {
        let order: AxisList = x.names().map(|name| values.axes[values.position(name)]).collect();
        let output_axis = |name: Name| order[x.position(name)];
        let taps = positions(&windows.iter().map(|pool_window| pool_window.window).collect::<AxisList>());
        let entries = |writer: &mut Self, tap: &[usize]| {
            let along = windows.iter().zip(tap);
            along.fold(x.clone(), |x, (pool_window, &start)| {
                writer.strided_slice(&x, output_axis(pool_window.window.name), start, pool_window.stride)
            })
        };
        let mut greatest = entries(self, &taps[0]);
        let mut choice = self.constant(DType::I32, 0);
        for (index, tap) in taps.iter().enumerate().skip(1) {
            let next = entries(self, tap);
            let index = self.constant(DType::I32, index as u64);
            let keeps_first = self.compare("GE", &greatest, &next);
            greatest = self.select(&keeps_first, &greatest, &next, &order);
            choice = self.select(&keeps_first, &choice, &index, &order);
        }
        let choice = self.align(&choice, &order);
        let choice = self.materialize(&choice);
        let values = self.convert(values, x.dtype.accumulator());
        let zero = self.constant(values.dtype, 0);
        let mut sum = self.align(&zero, &x.axes);
        for (index, tap) in taps.iter().enumerate() {
            let index = self.filled(&choice, index as u64);
            let is_chosen = self.compare("EQ", &choice, &index);
            let share = self.select(&is_chosen, &values, &zero, &order);
            let padded = self.pad_by(&share, 0, |axis| {
                let (pool_window, &start) =
                    windows.iter().zip(tap).find(|(pool_window, _)| pool_window.window.name == axis.name)?;
                let after = x.axes[x.position(axis.name)].size - start - extent(axis.size, pool_window.stride);
                Some((start as i64, after as i64, pool_window.stride))
            });
            sum = self.like("add", &[&sum, &padded], "");
        }
        self.convert(&sum, x.dtype)
    }

    /// Lowers [`Pooling::AtMax`] by repeatedly doubling the width of the windows until they have their full size. A
    /// `reduce_window` with two operands would be simpler, but it can make the partitioner abort.
    fn read_at_maxima(&mut self, x: &Value, values: &Value, windows: &[PoolWindow], axes: &[Axis]) -> Value {
        let mut best = [x.clone(), self.align(values, &x.axes)];
        for &PoolWindow { window, stride } in windows.iter().rev() {
            let (dim, mut width) = (x.position(window.name), 1);
            while width < window.size {
                let shift = width.min(window.size - width);
                let part = window.name.sized(best[0].axes[dim].size - shift);
                let [first, second] =
                    [0, shift].map(|start| best.each_ref().map(|array| self.slice(array, part, start)));
                let keeps_first = self.compare("GE", &first[0], &second[0]);
                best = [0, 1].map(|index| self.select(&keeps_first, &first[index], &second[index], &keeps_first.axes));
                width += shift;
            }
            best = best.map(|array| self.strided_slice(&array, axes[dim], 0, stride));
        }
        best[1].clone()
    }
}
