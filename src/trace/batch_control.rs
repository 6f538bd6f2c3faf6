//! The batching rules of the control-flow primitives.

use std::sync::Arc;

use super::build::{constant, iota};
use super::control::{attention, custom_vjp, remat, scan, switch, while_loop};
use super::value::NamedArray;
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Compare, Control, CustomVjp, Graph, Reduction, Scan, While};

/// The batch axis of a `vmap`, and the function that replays a subgraph with it.
pub(super) struct Batcher {
    pub axis: Axis,
    /// This is `batch::batch`, passed as a pointer so that the two files do not import each other.
    pub replay: fn(&Graph, Axis, &[NamedArray]) -> Result<Vec<NamedArray>>,
}

impl Batcher {
    pub fn control(&self, control: &Control, args: &[&NamedArray]) -> Result<Vec<NamedArray>> {
        let args: Vec<NamedArray> = args.iter().copied().cloned().collect();
        // The results that must be batched, so that all branches and all iterations return the same types.
        let marks =
            control.reached_results(&args.iter().map(|arg| self.is_batched(arg)).collect::<Vec<_>>(), &|_, _| true);
        match control {
            Control::Scan(loop_op) => self.scan(loop_op, &args, &marks),
            Control::While(loop_op) => self.while_loop(loop_op, &args, &marks),
            Control::Switch(branches) if self.is_batched(&args[0]) => {
                self.switch_with_batched_index(branches, &args[0], &args[1..])
            }
            Control::Switch(branches) => switch(&args[0], branches.len(), |branch| {
                self.batch_marked(&self.call(&branches[branch], &[&args[1..]])?, &marks)
            }),
            Control::Remat(body, policy) => remat(*policy, || self.call(body, &[&args])),
            Control::Attention(attend, portable) => {
                let (floats, limits) = args.split_at(attend.floats());
                attention(*attend, &[&self.batch_all(floats)?, limits].concat(), |inputs| {
                    self.call(portable, &[&inputs])
                })
            }
            Control::Lists(_, portable) => self.call(portable, &[&args]),
            Control::CustomVjp(custom) => self.custom_vjp(custom, &args),
        }
    }

    fn call(&self, graph: &Graph, inputs: &[&[NamedArray]]) -> Result<Vec<NamedArray>> {
        (self.replay)(graph, self.axis, &inputs.concat())
    }

    /// Like [`Self::call`], but prints and checks apply only to the `active` batch entries.
    fn call_guarded(&self, active: &NamedArray, graph: &Graph, inputs: &[NamedArray]) -> Result<Vec<NamedArray>> {
        match graph.guarded() {
            Some(guarded) => self.call(&guarded, &[inputs, std::slice::from_ref(active)]),
            None => self.call(graph, &[inputs]),
        }
    }

    fn is_batched(&self, array: &NamedArray) -> bool {
        array.ty.has(self.axis.name)
    }

    /// Gives every array the batch axis, in front.
    fn batch_all(&self, arrays: &[NamedArray]) -> Result<Vec<NamedArray>> {
        arrays.iter().map(|array| array.led_by(self.axis)).collect()
    }

    /// Gives each marked array the batch axis, in front.
    fn batch_marked(&self, arrays: &[NamedArray], marks: &[bool]) -> Result<Vec<NamedArray>> {
        arrays
            .iter()
            .zip(marks)
            .map(|(array, &marked)| if marked { array.led_by(self.axis) } else { Ok(array.clone()) })
            .collect()
    }

    /// Whether the flag is true for any batch entry.
    fn any(&self, flags: &NamedArray) -> Result<NamedArray> {
        flags.reduce(Reduction::Max, &[self.axis.name])
    }

    /// Takes `new` for the `chosen` batch entries, and `old` for the others.
    fn merge(&self, chosen: &NamedArray, new: &[NamedArray], old: &[NamedArray]) -> Result<Vec<NamedArray>> {
        new.iter().zip(old).map(|(new, old)| chosen.select(new, old)?.expanded(old.ty.axes())).collect()
    }

    /// Replaces the inactive batch entries of `arrays` with copies of the first active entry.
    ///
    /// A branch or loop body then sees only inputs that it was meant to get. So it produces no NaN that the backward
    /// pass would multiply by zero, and its inner loops terminate. Unbatched arrays, such as weights, are not copied.
    fn replace_inactive(&self, active: &NamedArray, arrays: &[NamedArray]) -> Result<Vec<NamedArray>> {
        let name = self.axis.name;
        let positions = iota(self.axis, DType::I64)?;
        let first = active.select(&positions, &positions.constant(self.axis.size)?)?.reduce(Reduction::Min, &[name])?;
        let replace = |array: &NamedArray| {
            if !self.is_batched(array) {
                return Ok(array.clone());
            }
            let substitute = array.detached()?.window(&[name.sized(1)], &[&first])?.reshaped(&[name], &[])?;
            active.select(array, &substitute)?.expanded(array.ty.axes())
        };
        arrays.iter().map(replace).collect()
    }

    fn scan(&self, loop_op: &Scan, args: &[NamedArray], marks: &[bool]) -> Result<Vec<NamedArray>> {
        let (carries, others) = args.split_at(loop_op.carries);
        let (sliced, constants) = others.split_at(loop_op.sliced);
        let (carries, outputs) = scan(loop_op.over, &self.batch_marked(carries, marks)?, sliced, |carries, slices| {
            let mut next = self.call(&loop_op.body, &[&carries, &slices, constants])?;
            let outputs = next.split_off(loop_op.carries);
            Ok((next, outputs))
        })?;
        Ok([carries, outputs].concat())
    }

    /// The loop runs until every batch entry has finished. Entries that finish early keep their carries unchanged.
    fn while_loop(&self, loop_op: &While, args: &[NamedArray], marks: &[bool]) -> Result<Vec<NamedArray>> {
        let [condition, body] = &loop_op.graphs;
        let (init, constants) = args.split_at(loop_op.carries);
        let running = |condition: &Graph, carries: &[NamedArray]| {
            self.call(condition, &[carries, constants]).map(|mut outputs| outputs.remove(0))
        };
        let any_running = |carries: Vec<NamedArray>| {
            let running = running(condition, &carries)?;
            if self.is_batched(&running) { self.any(&running) } else { Ok(running) }
        };
        let mut has_inner_loop = false;
        body.for_each_equation(&mut |_, equation| {
            has_inner_loop |= matches!(equation.primitive.control(), Some(Control::While(_)))
        });
        while_loop(&self.batch_marked(init, marks)?, any_running, |carries| {
            let running = running(&condition.silenced(), &carries)?;
            let inputs = [&carries[..], constants].concat();
            if !self.is_batched(&running) || self.axis.size == 0 {
                return self.call(body, &[&inputs]);
            }
            let inputs = if has_inner_loop { self.replace_inactive(&running, &inputs)? } else { inputs };
            self.merge(&running, &self.call_guarded(&running, body, &inputs)?, &carries)
        })
    }

    /// Each branch that any batch entry takes is run on the whole batch. Each entry then selects the results of its
    /// branch.
    fn switch_with_batched_index(
        &self,
        branches: &[Arc<Graph>],
        index: &NamedArray,
        operands: &[NamedArray],
    ) -> Result<Vec<NamedArray>> {
        let zeros = branches[0].output_types().map(|ty| NamedArray::cleared(&ty.stacked(self.axis)?));
        let mut results = zeros.collect::<Result<Vec<_>>>()?;
        for (number, branch) in branches.iter().enumerate().filter(|_| self.axis.size > 0) {
            let taken = index.compare(Compare::Eq, &constant(DType::I32, number)?)?;
            results = switch(&self.any(&taken)?.convert(DType::I32)?, 2, |is_taken| match is_taken {
                0 => Ok(results.clone()),
                _ => self.merge(
                    &taken,
                    &self.call_guarded(&taken, branch, &self.replace_inactive(&taken, operands)?)?,
                    &results,
                ),
            })?;
        }
        Ok(results)
    }

    /// Batches both passes. The user's backward pass sees each batch entry separately, and an unbatched input gets the
    /// sum of the entries' cotangents.
    fn custom_vjp(&self, custom: &CustomVjp, args: &[NamedArray]) -> Result<Vec<NamedArray>> {
        let [forward, backward] = &custom.graphs;
        let (inputs, constants) = args.split_at(custom.inputs);
        let forward = |inputs: Vec<NamedArray>| {
            let mut outputs = self.call(forward, &[&inputs, constants])?;
            let residuals = outputs.split_off(custom.outputs);
            Ok((self.batch_all(&outputs)?, residuals))
        };
        let backward = |residuals: Vec<NamedArray>, cotangents: Vec<NamedArray>| {
            let terms = self.batch_all(&self.call(backward, &[&residuals, &cotangents, constants])?)?;
            let total = |(term, input): (NamedArray, &NamedArray)| match (
                self.is_batched(input),
                input.ty.dtype().is_float(),
            ) {
                (true, _) => Ok(term),
                (false, true) => term.reduce(Reduction::Sum, &[self.axis.name]),
                (false, false) => NamedArray::cleared(&input.ty),
            };
            terms.into_iter().zip(inputs).map(total).collect()
        };
        let (outputs, residuals) = custom_vjp(inputs, forward, backward)?;
        Ok([outputs, residuals].concat())
    }
}
