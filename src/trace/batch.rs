//! The batching rule of each primitive. `vmap` uses these rules to replay a graph with one more axis.
//!
//! The batch axis has a name that the graph does not use, and a value is batched if it has that axis. Primitives find
//! their axes by name, so most of them handle the extra axis with no special rule.

use smallvec::smallvec;

use super::batch_control::Batcher;
use super::stack::{ReplayValues, Results, apply};
use super::value::NamedArray;
use crate::axis::Axis;
use crate::error::Result;
use crate::ir::{Graph, Primitive};

/// Replays `graph` on inputs that may also have the batch `axis`. Outputs that depend on a batched input have that axis
/// first.
pub(crate) fn batch<'a>(
    graph: &Graph,
    axis: Axis,
    inputs: impl IntoIterator<Item = &'a NamedArray>,
) -> Result<Vec<NamedArray>> {
    let values = ReplayValues::replay(graph, inputs, |equation, args| {
        if !args.iter().any(|arg| arg.ty.has(axis.name)) {
            return apply(equation.primitive.clone(), args);
        }
        // Later equations were traced for this order of the axes, so restore it.
        let in_order = |(result, var): (NamedArray, usize)| match result.ty.has(axis.name) {
            true => result.expanded(graph.types[var].stacked(axis)?.axes()),
            false => Ok(result),
        };
        batching_rule(&equation.primitive, args, axis)?
            .into_iter()
            .zip(equation.results.clone())
            .map(in_order)
            .collect()
    })?;
    Ok(values.of(&graph.outputs))
}

/// Applies `primitive` to operands of which at least one is batched.
fn batching_rule(primitive: &Primitive, args: &[&NamedArray], axis: Axis) -> Result<Results> {
    let is_batched = |arg: &&NamedArray| arg.ty.has(axis.name);
    let batched = |arg: &NamedArray| if is_batched(&arg) { Ok(arg.clone()) } else { arg.led_by(axis) };
    let result = match primitive {
        Primitive::Broadcast(axes) => args[0].expanded(&[&[axis], &axes[..]].concat())?,
        Primitive::Concatenate(_) | Primitive::Pool(..) => {
            let parts = args.iter().map(|part| batched(part)).collect::<Result<Vec<_>>>()?;
            return apply(primitive.clone(), &parts.iter().collect::<Vec<_>>());
        }
        Primitive::Scatter(name, mode) => batched(args[0])?.scatter(*name, *mode, args[1], args[2])?,
        Primitive::DynamicSlice(axes) => args[0].window(axes, &args[1..])?,
        Primitive::DynamicUpdate(names) => batched(args[0])?.with_window(names, args[1], &args[2..])?,
        Primitive::Control(control) => {
            let batcher = Batcher { axis, replay: |graph, axis, inputs| batch(graph, axis, inputs) };
            return Ok(batcher.control(control, args)?.into());
        }
        // These accept unbatched operands as they are, so shared weights are not copied for each batch entry.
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
        | Primitive::Pad(..)
        | Primitive::Convolution(_)
        | Primitive::CumulativeMax(_)
        | Primitive::TopK(_)
        | Primitive::Reverse(_)
        | Primitive::CumulativeSum { .. }
        | Primitive::Argsort(_)
        | Primitive::Gather(_)
        | Primitive::StopGradient
        | Primitive::Shard(_)
        | Primitive::Materialize
        | Primitive::Effect(_)
        | Primitive::Barrier => return apply(primitive.clone(), args),
    };
    Ok(smallvec![result])
}
