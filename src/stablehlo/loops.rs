//! Lowering of a scan to a `while` loop, which may be partly or fully unrolled.

use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::DType;
use crate::ir::{Primitive, Scan, ScanSettings};

/// A stacked output that is a scanned input with one slice overwritten, such as one layer of a KV cache.
///
/// The loop carries the input's whole stack, and writes only the updated part. Otherwise, it would copy every layer
/// twice.
struct InPlaceOutput {
    /// The index among the scanned inputs, and the index among the stacked outputs.
    input: usize,
    output: usize,
    /// The body's variable for the output.
    var: usize,
}

/// Finds the outputs of `scan` that can be updated in place.
fn in_place_outputs(scan: &Scan, sliced: &[&Value], stacks: &[Type]) -> Vec<InPlaceOutput> {
    let body = &*scan.body;
    let uses = |var| {
        body.equations
            .iter()
            .flat_map(|equation| &equation.args)
            .chain(&body.outputs)
            .filter(|&&used| used == var)
            .count()
    };
    let outputs = &body.outputs[scan.carries..];
    let find = |(output, &var): (usize, &usize)| {
        let equation = body.equations.iter().find(|equation| equation.results.start == var)?;
        let input = body.inputs[scan.carries..][..scan.sliced]
            .iter()
            .position(|candidate| equation.args.first() == Some(candidate))?;
        // If anything else read the old slice, XLA would copy the whole stack in every iteration.
        let fits = matches!(equation.primitive, Primitive::DynamicUpdate(_))
            && uses(equation.args[0]) == 1
            && !outputs[..output].contains(&var)
            && stacks[output].len() > 0
            && sliced[input].axes[..] == *stacks[output].axes()
            && equation.args.iter().all(|&arg| !body.types[arg].has(scan.over.axis.name));
        fits.then_some(InPlaceOutput { input, output, var })
    };
    outputs.iter().enumerate().filter_map(find).collect()
}

/// A scan that is being lowered, with the operands that are the same in every iteration.
struct ScanLowering<'a> {
    scan: &'a Scan,
    sliced: &'a [&'a Value],
    constants: &'a [&'a Value],
    in_place: Vec<InPlaceOutput>,
}

impl ScanLowering<'_> {
    /// The scanned input that the stacked `output` updates in place, if any.
    fn in_place_input(&self, output: usize) -> Option<usize> {
        self.in_place.iter().find(|pair| pair.output == output).map(|pair| pair.input)
    }

    /// The indices in the loop state of the stacked outputs that are not updated in place.
    fn fresh_outputs(&self) -> impl Iterator<Item = usize> {
        let carries = self.scan.carries;
        (carries..self.scan.body.outputs.len()).filter(move |output| self.in_place_input(output - carries).is_none())
    }
}

fn counter_dtype(iterations: usize) -> DType {
    if i32::try_from(iterations).is_ok() { DType::I32 } else { DType::I64 }
}

impl Writer {
    /// Emits a loop that applies `body` to `state` the given number of `times`. `body` also receives the iteration
    /// number.
    pub(super) fn repeat(
        &mut self,
        times: usize,
        state: &[Value],
        body: impl FnOnce(&mut Self, &Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        if times == 0 {
            return state.to_vec();
        }
        let counter = counter_dtype(times);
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
        let (carries, others) = args.split_at(scan.carries);
        let (sliced, constants) = others.split_at(scan.sliced);
        let stacks = &types[scan.carries..];
        let lowering = ScanLowering { scan, sliced, constants, in_place: in_place_outputs(scan, sliced, stacks) };

        let ScanSettings { axis, reverse, unroll } = scan.over;
        let counter = counter_dtype(scan.over.axis.size);
        let is_unrolled = unroll > 1 && unroll >= axis.size;
        let uses_kernel: Vec<bool> = stacks.iter().map(|ty| !is_unrolled && self.has_stack_kernels(ty)).collect();

        // The loop state is the carries, followed by the stacked outputs as written so far.
        let mut state: Vec<Value> = carries.iter().copied().cloned().collect();
        for (output, ty) in stacks.iter().enumerate() {
            state.push(match lowering.in_place_input(output) {
                Some(input) => sliced[input].clone(),
                None if uses_kernel[output] => self.blank_stack(ty),
                None => self.zeros(ty),
            });
        }
        if is_unrolled {
            return self.unrolled(&lowering, state);
        }
        let advance = |writer: &mut Self, count: &Value, state: Vec<Value>| {
            let position = match reverse {
                true => {
                    let last = writer.constant(counter, axis.size as u64 - 1);
                    writer.like("subtract", &[&last, count], "")
                }
                false => count.clone(),
            };
            let mut next = writer.scan_iteration(&lowering, &position, &state);
            for output in lowering.fresh_outputs() {
                next[output] = match uses_kernel[output - scan.carries] {
                    true => writer.write_entry(&state[output], &position, &next[output]),
                    false => writer.update_at(&state[output], axis, &position, &next[output], &[], &[]),
                };
            }
            next
        };
        let trips = axis.size / unroll;
        state = self.repeat(trips, &state, |writer, trip, state| {
            if unroll == 1 {
                return advance(writer, trip, state.to_vec());
            }
            let trip = writer.convert(trip, counter);
            let stride = writer.constant(counter, unroll as u64);
            let first = writer.like("multiply", &[&trip, &stride], "");
            (0..unroll).fold(state.to_vec(), |state, offset| {
                let offset = writer.constant(counter, offset as u64);
                let count = writer.like("add", &[&first, &offset], "");
                advance(writer, &count, state)
            })
        });
        // The iterations that are left over when `unroll` does not divide the length.
        (trips * unroll..axis.size).fold(state, |state, count| {
            let count = self.constant(counter, count as u64);
            advance(self, &count, state)
        })
    }

    /// Emits every iteration inline. The stacked outputs are concatenated at the end, so that XLA can forward a later
    /// slice of one directly to its consumer.
    fn unrolled(&mut self, lowering: &ScanLowering, mut state: Vec<Value>) -> Vec<Value> {
        let ScanSettings { axis, reverse, .. } = lowering.scan.over;
        let (stacks, mut iterations) = (state.clone(), vec![Vec::new(); axis.size]);
        for count in 0..axis.size {
            let index = if reverse { axis.size - 1 - count } else { count };
            let position = self.constant(counter_dtype(axis.size), index as u64);
            state = self.scan_iteration(lowering, &position, &state);
            iterations[index] = state.clone();
        }
        for output in lowering.fresh_outputs().filter(|_| axis.size > 0) {
            let stack = &stacks[output];
            let slice_axes = [&[axis.name.sized(1)], &stack.axes[1..]].concat();
            let parts: Vec<Value> =
                iterations.iter().map(|iteration| self.reshape(&iteration[output], &slice_axes)).collect();
            let parts: Vec<&Value> = parts.iter().collect();
            state[output] = self.op("concatenate", &parts, "{dimension = 0 : i64}", &stack.axes, stack.dtype);
        }
        state
    }

    /// Emits the iteration at `position`. Returns the next carries, followed by one value for each stacked output: the
    /// whole stack if it is updated in place, and otherwise this iteration's slice.
    fn scan_iteration(&mut self, lowering: &ScanLowering, position: &Value, state: &[Value]) -> Vec<Value> {
        let ScanLowering { scan, sliced, constants, in_place } = lowering;
        let (axis, mut stacks) = (scan.over.axis, state[scan.carries..].to_vec());
        let mut inputs = state[..scan.carries].to_vec();
        for (input, x) in sliced.iter().enumerate() {
            let is_carried = in_place.iter().any(|pair| pair.input == input);
            inputs.push(if is_carried { Value::unset() } else { self.slice_at(x, axis.name, position) });
        }
        inputs.extend(constants.iter().copied().cloned());
        let inputs = scan.body.inputs.iter().copied().zip(inputs);
        let mut next = self.graph_with(&scan.body, inputs, |writer, equation, args| {
            let pair = in_place.iter().find(|pair| pair.var == equation.results.start)?;
            let Primitive::DynamicUpdate(names) = &equation.primitive else { return None };
            let stack = &mut stacks[pair.output];
            *stack = writer.update_at(stack, axis, position, args[1], names, &args[2..]);
            Some(vec![writer.slice_at(stack, axis.name, position)])
        });
        in_place.iter().for_each(|pair| next[scan.carries + pair.output] = stacks[pair.output].clone());
        next
    }

    /// The slice of `stack` at `position` along `axis`, without that axis.
    pub(super) fn slice_at(&mut self, stack: &Value, axis: Name, position: &Value) -> Value {
        let slice = self.dynamic_slice(stack, &[axis.sized(1)], &[position]);
        let axes: AxisList = stack.axes.iter().copied().filter(|candidate| candidate.name != axis).collect();
        let slice = self.reshape(&slice, &axes);
        if stack.position(axis) == 0 {
            self.note_entry(&slice, stack, position);
        }
        slice
    }

    /// Writes `update` into the slice of `stack` at `position`, beginning at `starts` along the axes `names`.
    pub(super) fn update_at(
        &mut self,
        stack: &Value,
        axis: Axis,
        position: &Value,
        update: &Value,
        names: &[Name],
        starts: &[&Value],
    ) -> Value {
        let slice = self.reshape(update, &[&[axis.name.sized(1)], &update.axes[..]].concat());
        let names: NameList = [axis.name].into_iter().chain(names.iter().copied()).collect();
        self.dynamic_update(stack, &names, &slice, &[&[position], starts].concat())
    }
}
