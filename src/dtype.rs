//! Dtypes, and conversions between host numbers and the bits of one element.

use std::fmt;

use half::{bf16, f16};

use crate::error::{Result, bail, ensure, err};
use crate::float8::{E4M3FN, E5M2};

/// The element type of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are named after Rust's own types")]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    /// A random key. It cannot be cast or used in arithmetic.
    Key,
    /// An 8-bit float with 4 exponent bits and 3 fraction bits, whose largest value is 448. It has no infinity, so
    /// casting a value that is too large gives NaN. Rust has no such type: use `cast` to create and read these values.
    F8E4M3FN,
    /// An 8-bit float with 5 exponent bits and 2 fraction bits, whose largest finite value is 57,344.
    F8E5M2,
}

/// The kind of a dtype, apart from its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
    Key,
}

impl DType {
    /// The class of each dtype, and its size in bytes. Other code should match on the class with no wildcard arm, so
    /// that a new dtype cannot be mistaken for an integer.
    const fn class_and_size(self) -> (Class, usize) {
        match self {
            Self::Bool => (Class::Bool, 1),
            Self::I8 => (Class::Signed, 1),
            Self::I16 => (Class::Signed, 2),
            Self::I32 => (Class::Signed, 4),
            Self::I64 => (Class::Signed, 8),
            Self::U8 => (Class::Unsigned, 1),
            Self::U16 => (Class::Unsigned, 2),
            Self::U32 => (Class::Unsigned, 4),
            Self::U64 => (Class::Unsigned, 8),
            Self::F16 => (Class::Float, 2),
            Self::BF16 => (Class::Float, 2),
            Self::F32 => (Class::Float, 4),
            Self::F64 => (Class::Float, 8),
            Self::Key => (Class::Key, 8),
            Self::F8E4M3FN | Self::F8E5M2 => (Class::Float, 1),
        }
    }

    pub(crate) fn class(self) -> Class {
        self.class_and_size().0
    }

    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        self.class_and_size().1
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    pub(crate) fn is_signed_integer(self) -> bool {
        self.class() == Class::Signed
    }

    pub(crate) fn is_number(self) -> bool {
        self.is_float() || self.is_integer()
    }

    pub(crate) fn is_float8(self) -> bool {
        self.is_float() && self.size() == 1
    }

    /// Whether both are floats or both are integers, and every value of `other` is a value of this type.
    pub(crate) fn includes(self, other: Self) -> bool {
        let ((least, greatest), (other_least, other_greatest)) = (self.integer_range(), other.integer_range());
        match self.class() {
            Class::Float => self == other || other.is_float() && other.size() < self.size(),
            Class::Signed | Class::Unsigned => other.is_integer() && least <= other_least && other_greatest <= greatest,
            Class::Bool | Class::Key => false,
        }
    }

    /// The minimum and maximum of a number or boolean type. They are infinite if the type has infinities.
    pub(crate) fn extremes(self) -> (Number, Number) {
        let greatest = if self == Self::F8E4M3FN { E4M3FN.greatest() } else { f64::INFINITY };
        match self.is_float() {
            true => (Number::Float(-greatest), Number::Float(greatest)),
            false => (Number::Integer(self.integer_range().0), Number::Integer(self.integer_range().1)),
        }
    }

    /// The dtype in which to accumulate sums of this one. A sum kept in 16 bits stops growing after a few hundred
    /// terms.
    pub(crate) fn accumulator(self) -> Self {
        if self.is_float() && self.size() < 4 { Self::F32 } else { self }
    }

    /// The minimum and maximum of an integer or boolean type. For any other type the range is empty.
    pub(crate) fn integer_range(self) -> (i128, i128) {
        let bits = 8 * self.size();
        match self.class() {
            Class::Bool => (0, 1),
            Class::Signed => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
            Class::Unsigned => (0, (1 << bits) - 1),
            Class::Float | Class::Key => (0, -1),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

/// A Rust type that an array can hold: `bool`, the integers of up to 64 bits, `f16`, `bf16`, `f32` and `f64`.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The dtype of an array of this type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32);
elements!(u64 => U64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// A number on the host that has no dtype yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The bits of this number as an element of `dtype`. It is rounded to a float type, and must fit any other type
    /// exactly.
    pub(crate) fn bits(self, dtype: DType) -> Result<u64> {
        let float = self.to_f64();
        Ok(match dtype {
            DType::F16 => f16::from_f64(float).to_bits().into(),
            DType::BF16 => bf16::from_f64(float).to_bits().into(),
            DType::F32 => (float as f32).to_bits().into(),
            DType::F64 => float.to_bits(),
            DType::F8E4M3FN | DType::F8E5M2 => {
                let format = if dtype == DType::F8E5M2 { E5M2 } else { E4M3FN };
                let too_large = || {
                    err!(DType, "{self} is beyond ±{}, the range of {dtype}; cast the array first", format.greatest())
                };
                format.encode(float).ok_or_else(too_large)?.into()
            }
            DType::Key => bail!(DType, "a key is not a number; draw from it with the `random` functions"),
            DType::Bool
            | DType::I8
            | DType::I16
            | DType::I32
            | DType::I64
            | DType::U8
            | DType::U16
            | DType::U32
            | DType::U64 => {
                let (integer, is_integral) = match self {
                    Self::Integer(value) => (value, true),
                    Self::Float(value) => (value as i128, value.fract() == 0.0),
                };
                let (low, high) = dtype.integer_range();
                ensure!(
                    is_integral && (low..=high).contains(&integer),
                    DType,
                    "{self} is not a value of {dtype}; cast the array first"
                );
                integer as u64 & (u64::MAX >> (64 - 8 * dtype.size()))
            }
        })
    }

    /// Reads one little-endian element.
    pub(crate) fn read(bytes: &[u8], dtype: DType) -> Self {
        let bits = bits_of(bytes);
        let unused = 64 - 8 * dtype.size();
        match dtype {
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
            DType::F8E4M3FN => Self::Float(E4M3FN.decode(bits as u8)),
            DType::F8E5M2 => Self::Float(E5M2.decode(bits as u8)),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                Self::Integer((((bits << unused) as i64) >> unused).into())
            }
            DType::Bool | DType::U8 | DType::U16 | DType::U32 | DType::U64 | DType::Key => Self::Integer(bits.into()),
        }
    }
}

/// The bits of one little-endian element, zero-extended to 64 bits.
pub(crate) fn bits_of(bytes: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(wide)
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(value) => write!(f, "{value}"),
            // Printing a widened f32 as an f64 would show digits that the f32 never had.
            Self::Float(value) if f64::from(value as f32) == value => write!(f, "{:?}", value as f32),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! numbers {
    ($variant:ident as $wide:ty: $($rust:ty),*) => {$(
        impl From<$rust> for Number {
            fn from(value: $rust) -> Self {
                Self::$variant(value as $wide)
            }
        }
    )*};
}

numbers!(Integer as i128: bool, i8, i16, i32, i64, u8, u16, u32, u64, usize);
numbers!(Float as f64: f32, f64);
