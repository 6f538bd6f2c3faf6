//! Naming the dimensions of another library's array.

use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure, list};

/// The type of an array of this `shape` whose axes are called `names`.
pub(super) fn named_type(shape: &[usize], names: &[&str], dtype: DType) -> Result<Type> {
    ensure!(
        names.len() == shape.len(),
        Axis,
        "the array is {dtype}{shape:?}, but the names given are [{}]; give one for each dimension",
        list(names)
    );
    Type::new(names.iter().zip(shape).map(|(name, &size)| Axis::new(name, size)), dtype)
}
