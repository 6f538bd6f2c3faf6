//! Lowering of a scan: to one `while` loop, to its steps written out, or to some of each.

use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::DType;
use crate::ir::{Primitive, Scan, ScanSettings};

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

/// A scan, with the operands that stay the same from step to step.
struct Looped<'a> {
    scan: &'a Scan,
    sliced: &'a [&'a Value],
    constants: &'a [&'a Value],
    in_place: Vec<InPlace>,
}

impl Looped<'_> {
    /// The per-step input that a per-step output is written into.
    fn input_under(&self, output: usize) -> Option<usize> {
        self.in_place.iter().find(|pair| pair.output == output).map(|pair| pair.input)
    }

    /// The positions in the loop's state of the per-step outputs that are not written in place.
    fn fresh_outputs(&self) -> impl Iterator<Item = usize> {
        let carries = self.scan.carries;
        (carries..self.scan.body.outputs.len()).filter(move |output| self.input_under(output - carries).is_none())
    }
}

fn counter_for(steps: usize) -> DType {
    if i32::try_from(steps).is_ok() { DType::I32 } else { DType::I64 }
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
        let counter = counter_for(times);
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
        let (carries, rest) = args.split_at(scan.carries);
        let (sliced, constants) = rest.split_at(scan.sliced);
        let stacks = &types[scan.carries..];
        let looped = Looped { scan, sliced, constants, in_place: in_place_outputs(scan, sliced, stacks) };

        let (ScanSettings { axis, reverse, unroll }, counter) = (scan.over, counter_for(scan.over.axis.size));
        let is_unrolled = unroll > 1 && unroll >= axis.size;
        let by_kernel: Vec<bool> = stacks.iter().map(|ty| !is_unrolled && self.has_stack_kernels(ty)).collect();

        // The state is the carries, and the per-step outputs so far.
        let mut state: Vec<Value> = carries.iter().copied().cloned().collect();
        for (output, ty) in stacks.iter().enumerate() {
            state.push(match looped.input_under(output) {
                Some(input) => sliced[input].clone(),
                None if by_kernel[output] => self.blank_stack(ty),
                None => self.zeros(ty),
            });
        }
        if is_unrolled {
            return self.unrolled(&looped, state);
        }
        let advance = |writer: &mut Self, count: &Value, state: Vec<Value>| {
            let position = match reverse {
                true => {
                    let last = writer.constant(counter, axis.size as u64 - 1);
                    writer.like("subtract", &[&last, count], "")
                }
                false => count.clone(),
            };
            let mut next = writer.scan_step(&looped, &position, &state);
            for output in looped.fresh_outputs() {
                next[output] = match by_kernel[output - scan.carries] {
                    true => writer.write_entry(&state[output], &position, &next[output]),
                    false => writer.with_step(&state[output], axis, &position, &next[output], &[], &[]),
                };
            }
            next
        };
        let passes = axis.size / unroll;
        state = self.repeat(passes, &state, |writer, pass, state| {
            if unroll == 1 {
                return advance(writer, pass, state.to_vec());
            }
            let (pass, stride) = (writer.convert(pass, counter), writer.constant(counter, unroll as u64));
            let first = writer.like("multiply", &[&pass, &stride], "");
            (0..unroll).fold(state.to_vec(), |state, offset| {
                let offset = writer.constant(counter, offset as u64);
                let count = writer.like("add", &[&first, &offset], "");
                advance(writer, &count, state)
            })
        });
        (passes * unroll..axis.size).fold(state, |state, count| {
            let count = self.constant(counter, count as u64);
            advance(self, &count, state)
        })
    }

    /// Every step in line. The per-step outputs are joined at the end, so that XLA can hand a later
    /// slice of one straight to its reader.
    fn unrolled(&mut self, looped: &Looped, mut state: Vec<Value>) -> Vec<Value> {
        let ScanSettings { axis, reverse, .. } = looped.scan.over;
        let (stacks, mut steps) = (state.clone(), vec![Vec::new(); axis.size]);
        for count in 0..axis.size {
            let index = if reverse { axis.size - 1 - count } else { count };
            let position = self.constant(counter_for(axis.size), index as u64);
            state = self.scan_step(looped, &position, &state);
            steps[index] = state.clone();
        }
        for output in looped.fresh_outputs().filter(|_| axis.size > 0) {
            let stack = &stacks[output];
            let one_step = [&[axis.name.sized(1)], &stack.axes[1..]].concat();
            let parts: Vec<Value> = steps.iter().map(|step| self.reshape(&step[output], &one_step)).collect();
            let parts: Vec<&Value> = parts.iter().collect();
            state[output] = self.op("concatenate", &parts, "{dimension = 0 : i64}", &stack.axes, stack.dtype);
        }
        state
    }

    /// The step at `position`: the next carries, then for each per-step output its whole stack if that is
    /// written in place, and otherwise this step's value.
    fn scan_step(&mut self, looped: &Looped, position: &Value, state: &[Value]) -> Vec<Value> {
        let Looped { scan, sliced, constants, in_place } = looped;
        let (axis, mut stacks) = (scan.over.axis, state[scan.carries..].to_vec());
        let mut inputs = state[..scan.carries].to_vec();
        for (input, x) in sliced.iter().enumerate() {
            let is_carried = in_place.iter().any(|pair| pair.input == input);
            inputs.push(if is_carried { Value::unset() } else { self.step_of(x, axis.name, position) });
        }
        inputs.extend(constants.iter().copied().cloned());
        let inputs = scan.body.inputs.iter().copied().zip(inputs);
        let mut next = self.graph_with(&scan.body, inputs, |writer, step, args| {
            let pair = in_place.iter().find(|pair| pair.var == step.results.start)?;
            let Primitive::DynamicUpdate(names) = &step.primitive else { return None };
            let stack = &mut stacks[pair.output];
            *stack = writer.with_step(stack, axis, position, args[1], names, &args[2..]);
            Some(vec![writer.step_of(stack, axis.name, position)])
        });
        in_place.iter().for_each(|pair| next[scan.carries + pair.output] = stacks[pair.output].clone());
        next
    }

    pub(super) fn step_of(&mut self, stack: &Value, axis: Name, position: &Value) -> Value {
        let step = self.dynamic_slice(stack, &[axis.sized(1)], &[position]);
        let axes: AxisList = stack.axes.iter().copied().filter(|own| own.name != axis).collect();
        let step = self.reshape(&step, &axes);
        if stack.position(axis) == 0 {
            self.note_entry(&step, stack, position);
        }
        step
    }

    /// `stack` with `update` in one of its steps, at `starts` along the axes `names`.
    pub(super) fn with_step(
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
