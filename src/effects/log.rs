//! The log: state that is threaded through a whole program, and that every effect writes to.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::smallvec;

use super::builder::{Builder, flat};
use super::sites::{CLEAN, Print};
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Action, Binary, Compare, Effect, Primitive, Reduction, Unary};

/// The variables that hold the current log in one graph. All scalars are i64.
#[derive(Clone)]
pub(super) struct Log {
    /// The number of prints that have run so far. It serves as the timestamp of each record.
    clock: usize,
    /// The first failed check: its code, the row-major index of the failing element, and that element's value.
    pub failure: [usize; 3],
    /// For each print: its run count, followed by the buffers for its records' timestamps, guards and values.
    pub prints: BTreeMap<usize, Vec<usize>>,
}

/// The axis along which a print's records are stored.
fn records(count: usize) -> Axis {
    Name::new("#record").sized(count)
}

impl Log {
    pub fn empty(builder: &mut Builder, prints: &[Print]) -> Result<Self> {
        let (zero, clean) = (builder.integer(0), builder.integer(CLEAN));
        let blank = |(index, print): (usize, &Print)| {
            let mut vars = vec![zero, builder.zeros(&[records(print.capacity), flat(1)], DType::I64)?];
            for ty in &print.types {
                vars.push(builder.zeros(&[records(print.capacity), flat(ty.len())], ty.dtype())?);
            }
            Ok((index, vars))
        };
        let prints = prints.iter().enumerate().map(blank).collect::<Result<_>>()?;
        Ok(Self { clock: zero, failure: [clean, zero, zero], prints })
    }

    /// The variable that holds the code of the first failed check, which is [`CLEAN`] until one fails.
    pub fn failure_code(&self) -> usize {
        self.failure[0]
    }

    /// The log's variables that must be passed to a subgraph that contains the given range of `prints`.
    pub fn vars(&self, prints: &Range<usize>) -> Vec<usize> {
        let buffers = self.prints.range(prints.clone()).flat_map(|(_, vars)| vars);
        [self.clock].iter().chain(&self.failure).chain(buffers).copied().collect()
    }

    /// Replaces the variables that [`Self::vars`] lists with the next items of `vars`.
    pub fn replace(&mut self, prints: &Range<usize>, vars: &mut impl Iterator<Item = usize>) {
        let buffers = self.prints.range_mut(prints.clone()).flat_map(|(_, vars)| vars);
        let old = [&mut self.clock].into_iter().chain(&mut self.failure).chain(buffers);
        old.zip(vars).for_each(|(old, new)| *old = new);
    }

    /// Appends a record to the buffers of print number `index`.
    pub fn print(&mut self, builder: &mut Builder, index: usize, print: &Print, args: &[usize]) -> Result<()> {
        let (values, guards) = args.split_at(print.effect.values());
        let always = builder.constant(DType::Bool, 1);
        let live = guards.iter().try_fold(always, |all, &guard| builder.binary(Binary::And, all, guard))?;
        let Some((count, buffers)) = self.prints.get_mut(&index).and_then(|vars| vars.split_first_mut()) else {
            unreachable!("a graph is given the buffers of all its prints")
        };
        // The first half of the slots keeps the earliest records. The second half is a ring buffer of the latest ones.
        let fixed_slots = (print.capacity / 2) as i64;
        let ring_slots = print.capacity.div_ceil(2) as i64;
        let overflow = builder.binary_with(Binary::Sub, *count, fixed_slots)?;
        let in_ring = builder.binary_with(Binary::Rem, overflow, ring_slots)?;
        let in_ring = builder.binary_with(Binary::Add, in_ring, fixed_slots)?;
        let is_early = builder.compare_with(*count, Compare::Lt, fixed_slots)?;
        let slot = builder.select(is_early, *count, in_ring)?;
        for (buffer, &value) in buffers.iter_mut().zip([self.clock, live].iter().chain(values)) {
            let record = builder.reshaped(value, &[records(1), flat(builder.ty(value).len())])?;
            *buffer =
                builder.apply_one(Primitive::DynamicUpdate(smallvec![records(1).name]), &[*buffer, record, slot])?;
        }
        (*count, self.clock) =
            (builder.binary_with(Binary::Add, *count, 1)?, builder.binary_with(Binary::Add, self.clock, 1)?);
        Ok(())
    }

    /// Records the first `failing` element with the error `code`, unless an earlier check has already failed.
    pub fn check(&mut self, builder: &mut Builder, code: usize, failing: usize, value: usize) -> Result<()> {
        let ty = builder.ty(failing).clone();
        let flat_axis = flat(ty.len());
        let value = builder.apply_one(Primitive::Broadcast(ty.axes().into()), &[value])?;
        let failing = builder.reshaped(failing, &[flat_axis])?;
        let values = builder.reshaped(value, &[flat_axis])?;
        let positions = builder.apply_one(Primitive::Iota(flat_axis, DType::I64), &[])?;
        let none = builder.integer(CLEAN);
        let values = builder.apply_one(Primitive::Convert(DType::I64), &[values])?;
        let candidates = builder.select(failing, positions, none)?;
        let position =
            builder.apply_one(Primitive::Reduce(Reduction::Min, smallvec![flat_axis.name]), &[candidates])?;
        let element = builder.apply_one(Primitive::Gather(flat_axis.name), &[values, position])?;
        let fails = builder.compare_with(position, Compare::Ne, CLEAN)?;
        let is_first = builder.compare_with(self.failure_code(), Compare::Eq, CLEAN)?;
        let is_recorded = builder.binary(Binary::And, fails, is_first)?;
        for (old, new) in self.failure.iter_mut().zip([code, position, element]) {
            *old = builder.select(is_recorded, new, *old)?;
        }
        Ok(())
    }
}

/// A mask of the elements that fail the check, among those whose guards are all true.
pub(super) fn failing_elements(builder: &mut Builder, effect: &Effect, args: &[usize]) -> Result<usize> {
    let failing = match effect.action {
        Action::InRange { axis, len } => {
            let positions = builder.apply_one(Primitive::Convert(DType::I64), &[args[0]])?;
            let before = builder.compare_with(positions, Compare::Lt, 0)?;
            let after = builder.compare_with(positions, Compare::Gt, axis.size as i64 - len as i64)?;
            builder.binary(Binary::Or, before, after)?
        }
        _ => builder.apply_one(Primitive::Unary(Unary::Not), &[args[0]])?,
    };
    args[1..].iter().try_fold(failing, |failing, &guard| builder.binary(Binary::And, failing, guard))
}
