//! Lowering of a scan to one `while` loop.

use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::DType;
use crate::ir::{Primitive, Scan};

/// A per-step output that is a per-step input with a window replaced, as one layer of a KV cache
/// is. The loop carries the input's whole stack and writes only the window, where it would
/// otherwise copy every slice twice.
struct InPlace {
    /// The position among the per-step inputs, and that among the per-step outputs.
    input: usize,
    output: usize,
    /// The body's variable for the output.
    var: usize,
}

fn in_place_outputs(scan: &Scan, sliced: &[&Value], stacks: &[Type]) -> Vec<InPlace> {
    let body = &*scan.body;
    let uses = |var| body.steps.iter().flat_map(|step| &step.args).chain(&body.outputs).filter(|&&v| v == var).count();
    let outputs = &body.outputs[scan.carries..];
    let find = |(output, &var): (usize, &usize)| {
        let step = body.steps.iter().find(|step| step.results.start == var)?;
        let input = body.inputs[scan.carries..][..scan.sliced].iter().position(|own| step.args.first() == Some(own))?;
        // Any other reader of the old slice would make XLA copy the whole stack in every step.
        let fits = matches!(step.primitive, Primitive::DynamicUpdate(_))
            && uses(step.args[0]) == 1
            && !outputs[..output].contains(&var)
            && stacks[output].len() > 0
            && sliced[input].axes[..] == *stacks[output].axes()
            && step.args.iter().all(|&arg| !body.types[arg].has(scan.over.axis.name));
        fits.then_some(InPlace { input, output, var })
    };
    outputs.iter().enumerate().filter_map(find).collect()
}

impl Writer {
    /// Passes `state` through `body` for each count below `times`.
    pub(super) fn repeat(
        &mut self,
        times: usize,
        state: &[Value],
        body: impl FnOnce(&mut Self, &Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        if times == 0 {
            return state.to_vec();
        }
        let counter = if i32::try_from(times).is_ok() { DType::I32 } else { DType::I64 };
        let zero = self.constant(counter, 0);
        let state: Vec<&Value> = [&zero].into_iter().chain(state).collect();
        let condition = self.region(&state, |writer, state| {
            let length = writer.constant(counter, times as u64);
            vec![writer.compare("LT", &state[0], &length)]
        });
        let body = self.region(&state, |writer, state| {
            let mut next = body(writer, &state[0], &state[1..]);
            let one = writer.constant(counter, 1);
            next.insert(0, writer.like("add", &[&state[0], &one], ""));
            next
        });
        let mut results: Vec<Value> = state.iter().map(|value| self.fresh(&value.axes, value.dtype)).collect();
        self.define(&results, "while", &state, &format!("({condition}, {body})"));
        results.split_off(1)
    }

    pub(super) fn scan(&mut self, scan: &Scan, args: &[&Value], types: &[Type]) -> Vec<Value> {
        let (axis, (carries, rest)) = (scan.over.axis, args.split_at(scan.carries));
        let (sliced, constants) = rest.split_at(scan.sliced);
        let in_place = in_place_outputs(scan, sliced, &types[scan.carries..]);

        // The state is the carries, and the per-step outputs so far.
        let mut state: Vec<Value> = carries.iter().copied().cloned().collect();
        for (output, ty) in types[scan.carries..].iter().enumerate() {
            state.push(match in_place.iter().find(|pair| pair.output == output) {
                Some(pair) => sliced[pair.input].clone(),
                None => self.zeros(ty),
            });
        }
        self.repeat(axis.size, &state, |writer, count, state| {
            let (carries, mut stacks) = (&state[..scan.carries], state[scan.carries..].to_vec());
            let position = match scan.over.reverse {
                true => {
                    let last = writer.constant(count.dtype, axis.size as u64 - 1);
                    writer.like("subtract", &[&last, count], "")
                }
                false => count.clone(),
            };
            let mut inputs = carries.to_vec();
            for (input, x) in sliced.iter().enumerate() {
                let is_carried = in_place.iter().any(|pair| pair.input == input);
                inputs.push(if is_carried { Value::unset() } else { writer.step_of(x, axis.name, &position) });
            }
            inputs.extend(constants.iter().copied().cloned());
            let inputs = scan.body.inputs.iter().copied().zip(inputs);
            let mut next = writer.graph_with(&scan.body, inputs, |writer, step, args| {
                let pair = in_place.iter().find(|pair| pair.var == step.results.start)?;
                let Primitive::DynamicUpdate(names) = &step.primitive else { return None };
                let stack = &mut stacks[pair.output];
                *stack = writer.with_step(stack, axis, &position, args[1], names, &args[2..]);
                Some(vec![writer.step_of(stack, axis.name, &position)])
            });
            for (output, (value, stack)) in next[scan.carries..].iter_mut().zip(stacks).enumerate() {
                let is_written = in_place.iter().any(|pair| pair.output == output);
                *value = if is_written { stack } else { writer.with_step(&stack, axis, &position, value, &[], &[]) };
            }
            next
        })
    }

    fn step_of(&mut self, stack: &Value, axis: Name, position: &Value) -> Value {
        let step = self.dynamic_slice(stack, &[axis.sized(1)], &[position]);
        let axes: AxisList = stack.axes.iter().copied().filter(|own| own.name != axis).collect();
        self.reshape(&step, &axes)
    }

    /// `stack` with `update` in one of its steps, at `starts` along the axes `names`.
    fn with_step(
        &mut self,
        stack: &Value,
        axis: Axis,
        position: &Value,
        update: &Value,
        names: &[Name],
        starts: &[&Value],
    ) -> Value {
        let step = self.reshape(update, &[&[axis.name.sized(1)], &update.axes[..]].concat());
        let names: NameList = [axis.name].into_iter().chain(names.iter().copied()).collect();
        self.dynamic_update(stack, &names, &step, &[&[position], starts].concat())
    }
}
