//! Lowering of reads and writes at positions that are known only at run time.

use super::backend::Backend;
use super::writer::{Value, Writer, integers};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::list;
use crate::ir::ScatterMode;

/// How an index along one axis lines up with the array that it indexes.
struct Indexing {
    /// The gathered values or the updates: the index's axes, then the array's others.
    axes: AxisList,
    /// The positions of those others among `axes`.
    window: String,
    /// The axes that both have: their positions in the array, and in the index.
    batch: (String, String),
}

impl Indexing {
    fn new(x: &Value, name: Name, index: &Value) -> Self {
        let shared = || x.names().filter(|&own| own != name && index.has(own));
        let rest = x.axes.iter().filter(|axis| axis.name != name && !index.has(axis.name));
        let axes: AxisList = index.axes.iter().chain(rest).copied().collect();
        Self {
            window: list(index.axes.len()..axes.len()),
            batch: (x.positions(shared()), index.positions(shared())),
            axes,
        }
    }
}

impl Writer {
    pub(super) fn gather(&mut self, x: &Value, name: Name, index: &Value) -> Value {
        let Indexing { axes, window, batch } = Indexing::new(x, name, index);
        let sizes =
            integers(x.axes.iter().map(|axis| if axis.name == name || index.has(axis.name) { 1 } else { axis.size }));
        let (dim, rank) = (x.position(name), index.axes.len());
        let detail = format!(
            "{{dimension_numbers = #stablehlo.gather<offset_dims = [{window}], collapsed_slice_dims = [{dim}], \
             operand_batching_dims = [{}], start_indices_batching_dims = [{}], start_index_map = [{dim}], \
             index_vector_dim = {rank}>, slice_sizes = {sizes}}}",
            batch.0, batch.1
        );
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
        let Indexing { axes, window, batch } = Indexing::new(x, name, index);
        let dtype = if mode == ScatterMode::Add { x.dtype.accumulator() } else { x.dtype };
        let updates = self.align(updates, &axes);
        let (wide, updates) = (self.convert(x, dtype), self.convert(&updates, dtype));
        let combiner = self.combiner((mode == ScatterMode::Add).then_some("add"), dtype);
        let (dim, rank) = (x.position(name), index.axes.len());
        let detail = format!(
            "({combiner}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{window}], \
             inserted_window_dims = [{dim}], input_batching_dims = [{}], scatter_indices_batching_dims = [{}], \
             scatter_dims_to_operand_dims = [{dim}], index_vector_dim = {rank}>}}",
            batch.0, batch.1
        );
        let result = self.like("scatter", &[&wide, index, &updates], &detail);
        self.convert(&result, x.dtype)
    }

    /// The CPU removes a barrier before it fuses, but fuses no scatter. This one writes nothing; with a
    /// single index, XLA would make it an update that it can fuse. The other compilers need no such help.
    pub(super) fn materialize(&mut self, x: &Value) -> Value {
        let longest = x.axes.iter().max_by_key(|axis| axis.size);
        let Some(along) = longest.filter(|_| self.backend == Backend::Cpu) else { return x.clone() };
        let (nowhere, zero) = (self.constant(DType::I32, u32::MAX.into()), self.constant(x.dtype, 0));
        let index = self.align(&nowhere, &[along.name.sized(2)]);
        // Without this analysis, which takes time, a write that is free to come before a read copies the buffer.
        self.require(("xla_cpu_copy_insertion_use_region_analysis", "true"));
        self.scatter(x, along.name, ScatterMode::Set, &index, &zero)
    }

    pub(super) fn dynamic_slice(&mut self, x: &Value, parts: &[Axis], starts: &[&Value]) -> Value {
        let (axes, starts) = self.window(x, parts, starts);
        let detail = format!("{{slice_sizes = {}}}", integers(axes.iter().map(Axis::size)));
        self.op("dynamic_slice", &[x].into_iter().chain(&starts).collect::<Vec<_>>(), &detail, &axes, x.dtype)
    }

    pub(super) fn dynamic_update(&mut self, x: &Value, names: &[Name], update: &Value, starts: &[&Value]) -> Value {
        let parts: AxisList = names.iter().map(|&name| update.axes[update.position(name)]).collect();
        let (axes, starts) = self.window(x, &parts, starts);
        let update = self.align(update, &axes);
        self.like("dynamic_update_slice", &[x, &update].into_iter().chain(&starts).collect::<Vec<_>>(), "")
    }

    /// The axes of a window of `x`, and a start of one common type for every dimension.
    fn window(&mut self, x: &Value, parts: &[Axis], starts: &[&Value]) -> (AxisList, Vec<Value>) {
        let dtype = if starts.iter().all(|start| start.dtype == DType::I32) { DType::I32 } else { DType::I64 };
        let zero = self.constant(dtype, 0);
        let along = |axis: &Axis| match parts.iter().position(|part| part.name == axis.name) {
            Some(index) => {
                let start = self.convert(starts[index], dtype);
                (parts[index], self.clamp_for_partitioner(start, axis.size - parts[index].size))
            }
            None => (*axis, zero.clone()),
        };
        x.axes.iter().map(along).unzip()
    }
}
