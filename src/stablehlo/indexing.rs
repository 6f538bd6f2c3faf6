//! Lowering of gathers, scatters, dynamic slices and dynamic updates.

use super::backend::Backend;
use super::writer::{Value, Writer, integers};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::list;
use crate::ir::ScatterMode;

/// The dimension numbers of a gather or scatter along one axis.
struct GatherDimensions {
    /// The axes of the gathered values or the updates: those of the index, followed by the array's remaining axes.
    axes: AxisList,
    /// The positions of those remaining axes within `axes`.
    window: String,
    /// The positions of the batch axes, which the array and the index share, in the array and in the index.
    operand_batch: String,
    index_batch: String,
}

impl GatherDimensions {
    fn new(x: &Value, name: Name, index: &Value) -> Self {
        let shared = || x.names().filter(|&axis_name| axis_name != name && index.has(axis_name));
        let window_axes = x.axes.iter().filter(|axis| axis.name != name && !index.has(axis.name));
        let axes: AxisList = index.axes.iter().chain(window_axes).copied().collect();
        Self {
            window: list(index.axes.len()..axes.len()),
            operand_batch: x.positions(shared()),
            index_batch: index.positions(shared()),
            axes,
        }
    }
}

impl Writer {
    pub(super) fn gather(&mut self, x: &Value, name: Name, index: &Value) -> Value {
        let GatherDimensions { axes, window, operand_batch, index_batch } = GatherDimensions::new(x, name, index);
        let sizes =
            integers(x.axes.iter().map(|axis| if axis.name == name || index.has(axis.name) { 1 } else { axis.size }));
        let (dim, rank) = (x.position(name), index.axes.len());
        let detail = format!(
            "{{dimension_numbers = #stablehlo.gather<offset_dims = [{window}], collapsed_slice_dims = [{dim}], \
             operand_batching_dims = [{operand_batch}], start_indices_batching_dims = [{index_batch}], \
             start_index_map = [{dim}], index_vector_dim = {rank}>, slice_sizes = {sizes}}}"
        );
        // The CPU gathers bf16 via f32, and would hoist the conversion of the whole table out of a loop that reads only
        // a few rows. Passing the table through a barrier together with the index makes it look loop-variant.
        if self.is_one_cpu() && self.is_in_region && x.dtype == DType::BF16 {
            let behind_barrier = [x, index].map(|value| self.fresh(&value.axes, value.dtype));
            self.define(&behind_barrier, "optimization_barrier", &[x, index], "");
            return self.op("gather", &behind_barrier.each_ref(), &detail, &axes, x.dtype);
        }
        self.op("gather", &[x, index], &detail, &axes, x.dtype)
    }

    pub(super) fn scatter(
        &mut self,
        x: &Value,
        name: Name,
        mode: ScatterMode,
        index: &Value,
        updates: &Value,
    ) -> Value {
        let GatherDimensions { axes, window, operand_batch, index_batch } = GatherDimensions::new(x, name, index);
        let dtype = if mode == ScatterMode::Add { x.dtype.accumulator() } else { x.dtype };
        let updates = self.align(updates, &axes);
        let wide = self.convert(x, dtype);
        let mut updates = self.convert(&updates, dtype);
        let mut index = index.clone();
        if matches!(mode, ScatterMode::Min | ScatterMode::Max) {
            // If the updates were sharded, combining the devices' partial results would lose a NaN. So they are
            // replicated.
            let is_update_axis = |axis_name| index.has(axis_name) && (axis_name == name || !x.has(axis_name));
            (updates, index) =
                (self.replicate_along(&updates, is_update_axis), self.replicate_along(&index, is_update_axis));
        }
        let operation = match mode {
            ScatterMode::Add => Some("add"),
            ScatterMode::Set => None,
            ScatterMode::Min => Some("minimum"),
            ScatterMode::Max => Some("maximum"),
        };
        let combiner = self.combiner(operation, dtype);
        let (dim, rank) = (x.position(name), index.axes.len());
        let detail = format!(
            "({combiner}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{window}], \
             inserted_window_dims = [{dim}], input_batching_dims = [{operand_batch}], \
             scatter_indices_batching_dims = [{index_batch}], scatter_dims_to_operand_dims = [{dim}], \
             index_vector_dim = {rank}>}}"
        );
        let result = self.like("scatter", &[&wide, &index, &updates], &detail);
        self.convert(&result, x.dtype)
    }

    /// Forces `x` into a buffer on the CPU. The other back ends need nothing here.
    ///
    /// The CPU removes barriers before fusion, but it never fuses a scatter. So this emits a scatter that writes
    /// nothing. It has two indices, because XLA would turn a scatter with one index into an update that it can fuse.
    pub(super) fn materialize(&mut self, x: &Value) -> Value {
        let longest = x.axes.iter().max_by_key(|axis| axis.size);
        let Some(along) = longest.filter(|_| self.backend == Backend::Cpu) else { return x.clone() };
        let out_of_range = self.constant(DType::I32, u32::MAX.into());
        let zero = self.constant(x.dtype, 0);
        let index = self.align(&out_of_range, &[along.name.sized(2)]);
        // Without this analysis, which slows compilation, XLA copies the buffer whenever a write could be scheduled
        // before a read.
        self.require(("xla_cpu_copy_insertion_use_region_analysis", "true"));
        self.scatter(x, along.name, ScatterMode::Set, &index, &zero)
    }

    pub(super) fn dynamic_slice(&mut self, x: &Value, parts: &[Axis], starts: &[&Value]) -> Value {
        let (axes, starts) = self.slice_bounds(x, parts, starts);
        let detail = format!("{{slice_sizes = {}}}", integers(axes.iter().map(Axis::size)));
        self.op("dynamic_slice", &[x].into_iter().chain(&starts).collect::<Vec<_>>(), &detail, &axes, x.dtype)
    }

    pub(super) fn dynamic_update(&mut self, x: &Value, names: &[Name], update: &Value, starts: &[&Value]) -> Value {
        let parts: AxisList = names.iter().map(|&name| update.axes[update.position(name)]).collect();
        if let Some(&row) = starts.iter().flat_map(|start| &start.axes).next() {
            // For these dtypes, a scatter on the CPU widens all of `x` to update a part of it, which takes four times
            // as long.
            return match self.is_one_cpu() && (x.dtype == DType::BF16 || x.dtype.is_float8()) {
                true => self.update_each_row(x, row, names, update, starts),
                false => self.update_rows(x, &parts, update, starts),
            };
        }
        let (axes, starts) = self.slice_bounds(x, &parts, starts);
        let update = self.align(update, &axes);
        self.like("dynamic_update_slice", &[x, &update].into_iter().chain(&starts).collect::<Vec<_>>(), "")
    }

    /// A dynamic update whose start differs from row to row, lowered as a loop along `row`.
    fn update_each_row(&mut self, x: &Value, row: Axis, names: &[Name], update: &Value, starts: &[&Value]) -> Value {
        let mut written = self.repeat(row.size, std::slice::from_ref(x), |writer, index, state| {
            let mut of_row = |value: &Value| {
                if value.has(row.name) { writer.slice_at(value, row.name, index) } else { value.clone() }
            };
            let update = of_row(update);
            let starts = starts.iter().copied().map(of_row).collect::<Vec<_>>();
            vec![writer.update_at(&state[0], row, index, &update, names, &starts.iter().collect::<Vec<_>>())]
        });
        written.remove(0)
    }

    /// A dynamic update whose start differs from row to row, lowered as one scatter.
    ///
    /// XLA transposes, and therefore copies, the operand of a scatter unless the indices refer to its leading
    /// dimensions in order. So every dimension up to the last one that needs an index is given an index.
    fn update_rows(&mut self, x: &Value, parts: &[Axis], update: &Value, starts: &[&Value]) -> Value {
        let part_of = |axis: &Axis| parts.iter().position(|part| part.name == axis.name);
        let needs_index = |axis: &Axis| part_of(axis).is_some() || starts.iter().any(|start| start.has(axis.name));
        let leading = &x.axes[..x.axes.iter().rposition(needs_index).map_or(0, |last| last + 1)];
        let rows: AxisList = leading.iter().copied().filter(|axis| part_of(axis).is_none()).collect();
        let fits_i32 = leading.iter().all(|axis| i32::try_from(axis.size).is_ok());
        let dtype = if fits_i32 { DType::I32 } else { DType::I64 };

        // In a sharded program, the rows are batching dimensions instead, so the partitioner keeps each row on its
        // device.
        let indexed: AxisList =
            leading.iter().copied().filter(|axis| !self.partitioned || !rows.contains(axis)).collect();
        let vector = |size| [&rows[..], &[parts[0].name.sized(size)]].concat();
        let mut component = |axis: &Axis| {
            let position = match part_of(axis) {
                Some(index) => self.clamp_start(starts[index], axis.size - parts[index].size),
                None => self.op("iota", &[], "{iota_dimension = 0 : i64}", &[*axis], dtype),
            };
            let position = self.convert(&position, dtype);
            self.align(&position, &vector(1))
        };
        let components: Vec<Value> = indexed.iter().map(&mut component).collect();
        let (components, rank) = (components.iter().collect::<Vec<_>>(), rows.len());
        let index = self.op(
            "concatenate",
            &components,
            &format!("{{dimension = {rank} : i64}}"),
            &vector(indexed.len()),
            dtype,
        );

        let axes: AxisList = x.axes.iter().map(|axis| part_of(axis).map_or(*axis, |index| parts[index])).collect();
        let update = self.align(update, &axes);
        let row_dims = x.positions(rows.iter().map(|axis| axis.name));
        let row_dims = match self.partitioned {
            true => format!("input_batching_dims = [{row_dims}], scatter_indices_batching_dims = [{}]", list(0..rank)),
            false => format!("inserted_window_dims = [{row_dims}]"),
        };
        let detail = format!(
            "({}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{}], {row_dims}, \
             scatter_dims_to_operand_dims = [{}], index_vector_dim = {rank}>, unique_indices = true}}",
            self.combiner(None, x.dtype),
            list((0..axes.len()).filter(|&dim| !rows.contains(&axes[dim]))),
            x.positions(indexed.iter().map(|axis| axis.name)),
        );
        self.like("scatter", &[x, &index, &update], &detail)
    }

    /// Clamps a start index to `0..=last`.
    fn clamp_start(&mut self, start: &Value, last: usize) -> Value {
        let last = (last as i128).min(start.dtype.integer_range().1) as u64;
        let first = self.constant(start.dtype, 0);
        let last = self.constant(start.dtype, last);
        self.op("clamp", &[&first, start, &last], "", &start.axes, start.dtype)
    }

    /// The axes of a dynamic slice of `x`, and a start index for every dimension. All the starts have the same dtype.
    fn slice_bounds(&mut self, x: &Value, parts: &[Axis], starts: &[&Value]) -> (AxisList, Vec<Value>) {
        let dtype = if starts.iter().all(|start| start.dtype == DType::I32) { DType::I32 } else { DType::I64 };
        let zero = self.constant(dtype, 0);
        let along = |axis: &Axis| match parts.iter().position(|part| part.name == axis.name) {
            Some(index) => {
                let start = self.convert(starts[index], dtype);
                // XLA clamps the start so that the slice fits, but its partitioner does not, and then reads and writes
                // the wrong entries.
                let last = axis.size - parts[index].size;
                (parts[index], if self.partitioned { self.clamp_start(&start, last) } else { start })
            }
            None => (*axis, zero.clone()),
        };
        x.axes.iter().map(along).unzip()
    }
}
