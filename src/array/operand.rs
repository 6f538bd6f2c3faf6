//! What may stand beside an array in an elementwise operation, and the rule for their axes.

use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, list};
use crate::trace::NamedArray;

/// An array, a reference to one, the `Result` of another operation, or a host number.
///
/// A number takes the dtype of the array beside it, and must be a value of that type. Two arrays
/// need one dtype, and the axes of one must include the other's.
pub trait Operand: Sealed {}
impl<T: Sealed> Operand for T {}

pub trait Sealed {
    fn resolve(self) -> Result<Resolved>;
}

pub enum Resolved {
    Array(NamedArray),
    /// With the dtype that it has when there is no array to follow.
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

/// Two operands as arrays.
pub(super) fn pair(a: Resolved, b: Resolved) -> Result<(NamedArray, NamedArray)> {
    let dtype = match (&a, &b) {
        (Resolved::Array(array), _) | (_, Resolved::Array(array)) => array.dtype(),
        (Resolved::Number(_, a), Resolved::Number(_, b)) => *if a.is_float() || *b == DType::Bool { a } else { b },
    };
    Ok((a.into_array(dtype)?, b.into_array(dtype)?))
}

/// Refuses an outer product that nobody asked for: a misspelt axis would give one silently.
pub(super) fn check_nested(arrays: &[&NamedArray]) -> Result<()> {
    let includes_all = |big: &&NamedArray| arrays.iter().all(|small| small.ty().names().all(|name| big.ty().has(name)));
    ensure!(
        arrays.iter().any(includes_all),
        Axis,
        "none of {} has all the axes of the others, so they cannot be broadcast together; `rename` an axis, or \
         `broadcast` one array first",
        list(arrays.iter().map(|array| array.ty()))
    );
    Ok(())
}
