//! Lowering of a scan to one `while` loop.

use super::writer::{Value, Writer};
use crate::axis::{AxisList, Type};
use crate::dtype::DType;
use crate::ir::primitive::Scan;

impl Writer {
    pub(super) fn scan(&mut self, scan: &Scan, args: &[&Value], types: &[Type]) -> Vec<Value> {
        let (axis, (carries, rest)) = (scan.over.axis, args.split_at(scan.carries));
        let (sliced, constants) = rest.split_at(scan.sliced);
        let counter = if i32::try_from(axis.size).is_ok() { DType::I32 } else { DType::I64 };

        // The state is the step count, the carries, and the per-step outputs so far.
        let mut state = vec![self.constant(counter, 0)];
        state.extend(carries.iter().copied().cloned());
        for ty in &types[scan.carries..] {
            let zero = self.constant(ty.dtype(), 0);
            state.push(self.align(&zero, ty.axes()));
        }
        if axis.size == 0 {
            return state.split_off(1);
        }
        let state: Vec<&Value> = state.iter().collect();
        let condition = self.region(&state, |writer, state| {
            let length = writer.constant(counter, axis.size as u64);
            vec![writer.compare("LT", &state[0], &length, "")]
        });
        let body = self.region(&state, |writer, state| {
            let (count, (carries, stacks)) = (&state[0], state[1..].split_at(scan.carries));
            let position = match scan.over.reverse {
                true => {
                    let last = writer.constant(counter, axis.size as u64 - 1);
                    writer.like("subtract", &[&last, count], "")
                }
                false => count.clone(),
            };
            let mut inputs = carries.to_vec();
            for x in sliced {
                let step = writer.dynamic_slice(x, &[axis.name.sized(1)], &[&position]);
                let axes: AxisList = x.axes.iter().copied().filter(|own| own.name != axis.name).collect();
                inputs.push(writer.reshape(&step, &axes));
            }
            inputs.extend(constants.iter().copied().cloned());
            let mut next = writer.call(&scan.body, inputs);
            for (output, stack) in next[scan.carries..].iter_mut().zip(stacks) {
                let step = writer.reshape(output, &[&[axis.name.sized(1)], &output.axes[..]].concat());
                *output = writer.dynamic_update(stack, &[axis.name], &step, &[&position]);
            }
            let one = writer.constant(counter, 1);
            next.insert(0, writer.like("add", &[count, &one], ""));
            next
        });
        let mut results: Vec<Value> = state.iter().map(|value| self.fresh(&value.axes, value.dtype)).collect();
        self.define(&results, "while", &state, &format!("({condition}, {body})"));
        results.split_off(1)
    }
}
