//! The batching rule of each primitive: a graph replayed with one more axis.
//!
//! The axis has a name that the graph does not mention, and a value is mapped if it has that
//! axis. Primitives that go by name carry it along by themselves.

use smallvec::smallvec;

use super::batch_control::Mapped;
use super::build::iota;
use super::stack::{Results, Values, apply};
use super::value::NamedArray;
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Binary, Graph, Primitive, ScatterMode};

/// Replays `graph` on inputs that may also have `axis`. Outputs that depend on it have it first.
pub(crate) fn batch<'a>(
    graph: &Graph,
    axis: Axis,
    inputs: impl IntoIterator<Item = &'a NamedArray>,
) -> Result<Vec<NamedArray>> {
    let values = Values::replay(graph, inputs, |step, args| {
        if !args.iter().any(|arg| arg.ty.has(axis.name)) {
            return apply(step.primitive.clone(), args);
        }
        // Later steps were traced for this order of the axes.
        let in_order = |(result, var): (NamedArray, usize)| match result.ty.has(axis.name) {
            true => result.expanded(graph.types[var].stacked(axis)?.axes()),
            false => Ok(result),
        };
        rule(&step.primitive, args, axis)?.into_iter().zip(step.results.clone()).map(in_order).collect()
    })?;
    Ok(values.of(&graph.outputs))
}

fn rule(primitive: &Primitive, args: &[&NamedArray], axis: Axis) -> Result<Results> {
    let is_mapped = |arg: &&NamedArray| arg.ty.has(axis.name);
    let mapped = |arg: &NamedArray| if is_mapped(&arg) { Ok(arg.clone()) } else { arg.led_by(axis) };
    let result = match primitive {
        Primitive::Broadcast(axes) => args[0].expanded(&[&[axis], &axes[..]].concat())?,
        Primitive::Concatenate(_) => {
            let parts = args.iter().map(|part| mapped(part)).collect::<Result<Vec<_>>>()?;
            return apply(primitive.clone(), &parts.iter().collect::<Vec<_>>());
        }
        Primitive::Scatter(name, mode) => mapped(args[0])?.scatter(*name, *mode, args[1], args[2])?,
        Primitive::DynamicSlice(axes) if args[1..].iter().any(is_mapped) => {
            axes.iter().zip(&args[1..]).try_fold(args[0].clone(), |x, (&part, start)| read(&x, part, start))?
        }
        Primitive::DynamicUpdate(names) if args[2..].iter().any(is_mapped) => {
            write(&mapped(args[0])?, names, args[1], &args[2..])?
        }
        Primitive::DynamicUpdate(names) => mapped(args[0])?.with_window(names, args[1], &args[2..])?,
        Primitive::Control(control) => {
            return Ok(Mapped { axis, replay: |graph, axis, inputs| batch(graph, axis, inputs) }
                .control(control, args)?
                .into());
        }
        // These skip the broadcast, so weights that are not mapped are not copied.
        Primitive::Constant(..)
        | Primitive::Iota(..)
        | Primitive::Unary(_)
        | Primitive::Binary(_)
        | Primitive::Compare(_)
        | Primitive::Select
        | Primitive::Convert(_)
        | Primitive::Bitcast(_)
        | Primitive::Rename(_)
        | Primitive::Reshape { .. }
        | Primitive::Reduce(..)
        | Primitive::ArgExtreme { .. }
        | Primitive::Dot(_)
        | Primitive::Linalg(..)
        | Primitive::Slice { .. }
        | Primitive::Reverse(_)
        | Primitive::CumulativeSum { .. }
        | Primitive::Argsort(_)
        | Primitive::Gather(_)
        | Primitive::DynamicSlice(_)
        | Primitive::StopGradient
        | Primitive::Shard(_)
        | Primitive::Materialize
        | Primitive::Barrier => return apply(primitive.clone(), args),
    };
    Ok(smallvec![result])
}

/// The positions that a window of `part` covers in `x`, from a clamped start.
fn positions(x: &NamedArray, part: Axis, start: &NamedArray) -> Result<NamedArray> {
    let last = x.ty.axis(part.name())?.size - part.size;
    let start = start.convert(DType::I64)?.with(Binary::Max, 0)?.with(Binary::Min, last)?;
    start.binary(Binary::Add, &iota(part, DType::I64)?)
}

fn read(x: &NamedArray, part: Axis, start: &NamedArray) -> Result<NamedArray> {
    match start.ty.axes() {
        [] => x.window(&[part], &[start]),
        _ if part.size == 0 => x.sliced(part, 0),
        _ => x.gather(part.name, &positions(x, part, start)?),
    }
}

/// Updates one axis at a time: the first one's window is read, updated, and scattered back.
fn write(x: &NamedArray, names: &[Name], update: &NamedArray, starts: &[&NamedArray]) -> Result<NamedArray> {
    let Some((&name, inner)) = names.split_first() else { return Ok(update.clone()) };
    let part = update.ty.axis(name.as_str())?;
    let block = write(&read(x, part, starts[0])?, inner, update, &starts[1..])?;
    x.scatter(name, ScatterMode::Set, &positions(x, part, starts[0])?, &block)
}
