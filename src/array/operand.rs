//! The operands of elementwise operations, and the broadcasting rule for their axes.

use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, list};
use crate::trace::NamedArray;

/// An operand of an elementwise operation: an array, a reference to one, the `Result` of another operation, or a Rust
/// number.
///
/// A number takes the dtype of the array that it is combined with. It is rounded to a float dtype, and must fit an
/// integer dtype exactly. Two arrays must have the same dtype. One of them must have all the axes of the other, and the
/// other is broadcast to it by axis name.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[1, 2, 3, 4], [("row", 2), ("column", 2)])?;
/// let offsets = NamedArray::from_slice(&[10, 20], [("row", 2)])?;
/// assert_eq!((&x + &offsets * 10)?.to_vec::<i32>()?, [101, 102, 203, 204]);
/// assert!((&x * 0.5).is_err()); // 0.5 is not an i32
/// # Ok::<(), axtree::Error>(())
/// ```
pub trait Operand: Sealed {}
impl<T: Sealed> Operand for T {}

pub trait Sealed {
    fn resolve(self) -> Result<Resolved>;
}

/// An operand after any `Result` around it has been unwrapped.
pub enum Resolved {
    Array(NamedArray),
    /// A number, and the dtype that it gets if no other operand is an array.
    Number(Number, DType),
}

impl Resolved {
    /// The array itself, or the number as a scalar of `dtype`.
    pub(crate) fn into_array(self, dtype: DType) -> Result<NamedArray> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Number(number, _) => Ok(NamedArray::from_bits(dtype, number.bits(dtype)?)),
        }
    }
}

impl Sealed for NamedArray {
    fn resolve(self) -> Result<Resolved> {
        Ok(Resolved::Array(self))
    }
}

impl Sealed for &NamedArray {
    fn resolve(self) -> Result<Resolved> {
        Ok(Resolved::Array(self.clone()))
    }
}

impl Sealed for Result<NamedArray> {
    fn resolve(self) -> Result<Resolved> {
        self.map(Resolved::Array)
    }
}

macro_rules! numbers {
    ($($dtype:ident: $($rust:ty),*;)*) => {$($(
        impl Sealed for $rust {
            fn resolve(self) -> Result<Resolved> {
                Ok(Resolved::Number(self.into(), DType::$dtype))
            }
        }
    )*)*};
}

numbers!(F32: f32, f64; I32: i32, i64, u32, u64, usize; Bool: bool;);

/// Converts two operands to arrays. A number gets the dtype of the other operand. Between two numbers, a float wins
/// over an integer, and an integer over a boolean.
pub(super) fn operand_arrays(a: Resolved, b: Resolved) -> Result<(NamedArray, NamedArray)> {
    let dtype = match (&a, &b) {
        (Resolved::Array(array), _) | (_, Resolved::Array(array)) => array.dtype(),
        (Resolved::Number(_, a), Resolved::Number(_, b)) => *if a.is_float() || *b == DType::Bool { a } else { b },
    };
    Ok((a.into_array(dtype)?, b.into_array(dtype)?))
}

/// Checks that one of `arrays` has all the axes of the others. Without this rule, a misspelt axis name would silently
/// give an outer product.
pub(super) fn check_broadcastable(arrays: &[&NamedArray]) -> Result<()> {
    let has_all_axes = |candidate: &&NamedArray| {
        arrays.iter().flat_map(|array| array.ty().names()).all(|name| candidate.ty().has(name))
    };
    ensure!(
        arrays.iter().any(has_all_axes),
        Axis,
        "none of {} has all the axes of the others, so they cannot be broadcast together; `rename` an axis, or \
         `broadcast` one array first",
        list(arrays.iter().map(|array| array.ty()))
    );
    Ok(())
}
