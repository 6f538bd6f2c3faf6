//! Emitting StableHLO operations as text. We use MLIR's generic syntax, because it changes least between plugin
//! versions.

use std::collections::HashMap;
use std::fmt::{self, Write};

use super::backend::{Backend, Compiler, Flag};
use super::location::location;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::{Class, DType, Number};
use crate::error::list;
use crate::ir::extent;
use crate::origin::Origin;
use crate::runtime::Constraint;

/// An SSA value, with the name of each of its dimensions.
#[derive(Clone)]
pub(super) struct Value {
    pub id: usize,
    pub axes: AxisList,
    pub dtype: DType,
}

impl Value {
    /// A dummy for a variable that has no value yet.
    pub fn unset() -> Self {
        Self { id: usize::MAX, axes: AxisList::new(), dtype: DType::Bool }
    }

    pub fn has(&self, name: Name) -> bool {
        self.axes.iter().any(|axis| axis.name == name)
    }

    /// The position of the axis `name`. The shape rules guarantee that it exists.
    pub fn position(&self, name: Name) -> usize {
        self.axes.iter().take_while(|axis| axis.name != name).count()
    }

    /// The positions of several axes, as a comma-separated list.
    pub fn positions(&self, names: impl IntoIterator<Item = Name>) -> String {
        list(names.into_iter().map(|name| self.position(name)))
    }

    pub fn names(&self) -> impl Iterator<Item = Name> + '_ {
        self.axes.iter().map(|axis| axis.name)
    }

    /// The same SSA value, described with other axes and dtype. No operation is emitted.
    pub fn relabeled(&self, axes: &[Axis], dtype: DType) -> Self {
        Self { id: self.id, axes: axes.into(), dtype }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.id)
    }
}

/// The MLIR type of a value.
pub(super) fn tensor(value: &Value) -> String {
    let dims: String = value.axes.iter().map(|axis| format!("{}x", axis.size)).collect();
    match value.dtype.class() {
        Class::Bool => format!("tensor<{dims}i1>"),
        Class::Float if value.dtype == DType::F8E4M3FN => format!("tensor<{dims}f8E4M3FN>"),
        Class::Float if value.dtype == DType::F8E5M2 => format!("tensor<{dims}f8E5M2>"),
        Class::Float | Class::Signed => format!("tensor<{dims}{}>", value.dtype),
        Class::Unsigned | Class::Key => format!("tensor<{dims}ui{}>", 8 * value.dtype.size()),
    }
}

/// An array attribute of integers.
pub(super) fn integers<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items = list(items);
    if items.is_empty() { "array<i64>".into() } else { format!("array<i64: {items}>") }
}

/// Every multi-index of an array with `axes`, in row-major order.
pub(super) fn positions(axes: &[Axis]) -> Vec<Vec<usize>> {
    axes.iter().fold(vec![Vec::new()], |outer, axis| {
        outer.iter().flat_map(|start| (0..axis.size).map(move |index| [&start[..], &[index]].concat())).collect()
    })
}

/// Where a kernel can read a matrix: a bf16 or f32 array, or its slice at `index` along the first axis.
#[derive(Clone)]
pub(super) struct StoredMatrix {
    pub array: Value,
    pub index: Option<Value>,
}

/// The text of a function body under construction, and the state that the lowering rules share.
pub(super) struct Writer {
    pub text: String,
    pub backend: Backend,
    /// Whether fused kernels may be used.
    pub fuses: bool,
    /// Whether the text calls a fused kernel that the compiler may reject.
    pub may_be_refused: bool,
    /// Whether the program is partitioned over several devices.
    pub partitioned: bool,
    /// For a partitioned program, the known sharding of each axis name, from its inputs and constraints.
    pub shardings: Option<Constraint>,
    /// The flags that the text must be compiled with.
    pub flags: Vec<Flag>,
    /// Whether operations are currently being emitted inside a region, such as a loop body or a branch.
    pub is_in_region: bool,
    /// The origin of the equation that is being lowered.
    pub origin: Origin,
    /// The values whose elements can be read from another array, by value id.
    pub stored: HashMap<usize, StoredMatrix>,
    /// The two factors of each elementwise product that involves no broadcast, by the product's value id.
    pub factors: HashMap<usize, [Value; 2]>,
    value_count: usize,
}

impl Writer {
    pub fn new(Compiler { backend, fuses }: Compiler, shardings: Option<Constraint>) -> Self {
        let partitioned = shardings.is_some();
        Self {
            text: String::new(),
            backend,
            fuses,
            may_be_refused: false,
            partitioned,
            shardings,
            flags: backend.flags(),
            is_in_region: false,
            origin: Origin::default(),
            stored: HashMap::new(),
            factors: HashMap::new(),
            value_count: 0,
        }
    }

    /// Whether the program runs on a single CPU device, where the CPU-specific lowerings apply.
    pub fn is_one_cpu(&self) -> bool {
        self.backend == Backend::Cpu && !self.partitioned
    }

    /// Adds a compile flag, unless it is already present.
    pub fn require(&mut self, flag: Flag) {
        if !self.flags.contains(&flag) {
            self.flags.push(flag);
        }
    }

    /// Allocates a new SSA value. The caller must emit the operation that defines it.
    pub fn fresh(&mut self, axes: &[Axis], dtype: DType) -> Value {
        self.value_count += 1;
        Value { id: self.value_count - 1, axes: axes.into(), dtype }
    }

    /// Emits an operation that defines `results`. `detail` is the text of its regions and attributes.
    pub fn define(&mut self, results: &[Value], name: &str, args: &[&Value], detail: &str) {
        let dialect = if name.contains('.') { "" } else { "stablehlo." };
        let from = list(args.iter().copied().map(tensor));
        let to = list(results.iter().map(tensor));
        let results = list(results);
        let args = list(args);
        let location = location(name, self.origin);
        let _ =
            writeln!(self.text, "  {results} = \"{dialect}{name}\"({args}) {detail} : ({from}) -> ({to}){location}");
    }

    /// Emits an operation with one result.
    pub fn op(&mut self, name: &str, args: &[&Value], detail: &str, axes: &[Axis], dtype: DType) -> Value {
        let result = self.fresh(axes, dtype);
        self.define(std::slice::from_ref(&result), name, args, detail);
        result
    }

    /// Emits an operation whose result has the same type as its first operand.
    pub fn like(&mut self, name: &str, args: &[&Value], detail: &str) -> Value {
        self.op(name, args, detail, &args[0].axes, args[0].dtype)
    }

    /// Emits the terminator of a function or a region, which returns `values`.
    pub fn terminate(&mut self, name: &str, values: &[Value]) {
        let _ = writeln!(self.text, "  \"{name}\"({}) : ({}) -> ()", list(values), list(values.iter().map(tensor)));
    }

    /// Returns the text of a region that `body` fills. Its block arguments have the same types as `like`.
    pub fn region(&mut self, like: &[&Value], body: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>) -> String {
        let outer = std::mem::take(&mut self.text);
        let args: Vec<Value> = like.iter().map(|value| self.fresh(&value.axes, value.dtype)).collect();
        let was_in_region = std::mem::replace(&mut self.is_in_region, true);
        let results = body(self, &args);
        self.is_in_region = was_in_region;
        self.terminate("stablehlo.return", &results);
        let inner = std::mem::replace(&mut self.text, outer);
        format!("{{\n  ^bb0({}):\n{inner}  }}", list(args.iter().map(|arg| format!("{arg}: {}", tensor(arg)))))
    }

    /// A region that combines two scalars with the operation `name`. With `None`, it returns the second scalar.
    pub fn combiner(&mut self, name: Option<&str>, dtype: DType) -> String {
        let scalar = Value::unset().relabeled(&[], dtype);
        self.region(&[&scalar, &scalar], |writer, args| match name {
            Some(name) => vec![writer.like(name, &[&args[0], &args[1]], "")],
            None => vec![args[1].clone()],
        })
    }

    pub fn constant(&mut self, dtype: DType, bits: u64) -> Value {
        let literal = match dtype.class() {
            Class::Bool => (bits != 0).to_string(),
            Class::Float => format!("0x{bits:0width$X}", width = 2 * dtype.size()),
            Class::Signed | Class::Unsigned | Class::Key => {
                Number::read(&bits.to_le_bytes()[..dtype.size()], dtype).to_string()
            }
        };
        let ty = tensor(&Value::unset().relabeled(&[], dtype));
        self.op("constant", &[], &format!("{{value = dense<{literal}> : {ty}}}"), &[], dtype)
    }

    pub fn zeros(&mut self, ty: &Type) -> Value {
        let zero = self.constant(ty.dtype(), 0);
        self.align(&zero, ty.axes())
    }

    pub fn convert(&mut self, value: &Value, dtype: DType) -> Value {
        if value.dtype == dtype { value.clone() } else { self.op("convert", &[value], "", &value.axes, dtype) }
    }

    pub fn reshape(&mut self, value: &Value, axes: &[Axis]) -> Value {
        self.op("reshape", &[value], "", axes, value.dtype)
    }

    /// Takes `part.size` consecutive entries, beginning at `start`.
    pub fn slice(&mut self, x: &Value, part: Axis, start: usize) -> Value {
        self.strided_slice(x, part, start, 1)
    }

    /// Takes `part.size` entries, beginning at `start`, with a stride of `step`.
    pub fn strided_slice(&mut self, x: &Value, part: Axis, start: usize, step: usize) -> Value {
        let axes: AxisList = x.axes.iter().map(|&axis| if axis.name == part.name { part } else { axis }).collect();
        let starts = || axes.iter().map(|axis| if axis.name == part.name { start } else { 0 });
        let steps = || axes.iter().map(|axis| if axis.name == part.name { step } else { 1 });
        let limits = starts().zip(steps()).zip(&axes).map(|((start, step), axis)| start + extent(axis.size, step));
        let limits = integers(limits);
        let starts = integers(starts());
        let strides = integers(steps());
        let detail = format!("{{start_indices = {starts}, limit_indices = {limits}, strides = {strides}}}");
        self.op("slice", &[x], &detail, &axes, x.dtype)
    }

    pub fn reverse(&mut self, x: &Value, names: impl IntoIterator<Item = Name>) -> Value {
        let dims = integers(names.into_iter().map(|name| x.position(name)));
        self.like("reverse", &[x], &format!("{{dimensions = {dims}}}"))
    }

    /// Compares two arrays. The comparison type is always stated, because XLA otherwise folds constants as if they were
    /// unsigned.
    pub fn compare(&mut self, direction: &str, a: &Value, b: &Value) -> Value {
        let order = match a.dtype.class() {
            Class::Float => "FLOAT",
            Class::Signed => "SIGNED",
            Class::Bool | Class::Unsigned | Class::Key => "UNSIGNED",
        };
        self.compare_by(order, direction, a, b)
    }

    pub fn compare_by(&mut self, order: &str, direction: &str, a: &Value, b: &Value) -> Value {
        let detail = format!(
            "{{comparison_direction = #stablehlo<comparison_direction {direction}>, \
             compare_type = #stablehlo<comparison_type {order}>}}"
        );
        self.op("compare", &[a, b], &detail, &a.axes, DType::Bool)
    }

    /// Transposes and broadcasts `value` so that it has exactly `axes`.
    pub fn align(&mut self, value: &Value, axes: &[Axis]) -> Value {
        let reordered: AxisList = axes.iter().copied().filter(|axis| value.has(axis.name)).collect();
        let mut value = value.clone();
        if reordered != value.axes {
            let permutation = integers(reordered.iter().map(|axis| value.position(axis.name)));
            value =
                self.op("transpose", &[&value], &format!("{{permutation = {permutation}}}"), &reordered, value.dtype);
        }
        if reordered.len() < axes.len() {
            let dims = integers((0..axes.len()).filter(|&dim| value.has(axes[dim].name)));
            value = self.op(
                "broadcast_in_dim",
                &[&value],
                &format!("{{broadcast_dimensions = {dims}}}"),
                axes,
                value.dtype,
            );
        }
        value
    }
}
