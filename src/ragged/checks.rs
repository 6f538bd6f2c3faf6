//! Validating offsets and indices, as far as their values are known.

use crate::axis::Axis;
use crate::dtype::{DType, Number};
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::ir::Binary;
use crate::trace::{NamedArray, fused, is_tracing};

/// Checks that `array` holds integers along exactly one axis, and returns that axis. `what` names the array in errors.
pub(super) fn integer_vector(what: &str, array: &NamedArray) -> Result<Axis> {
    ensure!(array.dtype().is_integer(), DType, "the {what} must be integers, not {}", array.ty());
    match array.axes() {
        [axis] => Ok(*axis),
        _ => bail!(Axis, "the {what} must have one axis, not {}", array.ty()),
    }
}

/// The values of an integer array. The iterator is empty if the array is a tracer or a placeholder.
pub(super) fn concrete_values(array: &NamedArray) -> Result<impl Iterator<Item = i128>> {
    let (dtype, width) = (array.dtype(), array.dtype().size());
    let bytes = match array.read() {
        Err(error) if error.kind() == ErrorKind::NoValues => Vec::new(),
        bytes => bytes?,
    };
    Ok((0..bytes.len() / width).map(move |index| match Number::read(&bytes[index * width..][..width], dtype) {
        Number::Integer(value) => value,
        Number::Float(value) => value as i128,
    }))
}

/// Converts integers of any dtype to i32 indices. An index that is too large stays beyond every capacity, and a
/// negative index stays negative.
pub(super) fn positions(array: &NamedArray) -> Result<NamedArray> {
    let (least, greatest) = array.dtype().integer_range();
    let array = if greatest > i32::MAX.into() { array.with(Binary::Min, i32::MAX)? } else { array.clone() };
    if least < i32::MIN.into() { array.with(Binary::Max, -1)? } else { array }.convert(DType::I32)
}

/// Runs a check on the device. `check` returns flags along one axis that are true for each violation, and `N` arrays of
/// details for the message. The result is the details at the first true flag, or `None` if there is no such flag.
/// Inside a trace nothing is checked.
pub(super) fn first_violation<const N: usize>(
    check: impl FnOnce() -> Result<(NamedArray, [NamedArray; N])>,
) -> Result<Option<[i32; N]>> {
    if is_tracing() {
        return Ok(None);
    }
    let report = fused(|| {
        let (flags, details) = check()?;
        let axis = flags.axes()[0];
        let position = flags.argmax(axis.name())?;
        let at_position =
            |array: &NamedArray| array.convert(DType::I32)?.expanded(&[axis])?.gather(axis.name, &position);
        let picked = [&flags].into_iter().chain(&details).map(at_position);
        NamedArray::stack("detail", &picked.collect::<Result<Vec<_>>>()?)
    })?;
    if report.is_placeholder() {
        return Ok(None);
    }
    let report = report.to_vec::<i32>()?;
    Ok((report[0] != 0).then(|| std::array::from_fn(|index| report[index + 1])))
}
