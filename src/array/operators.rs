//! Rust's operators for arrays. Each returns a `Result`, and accepts a `Result` on either side of an array.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

use super::elementwise::elementwise;
use super::operand::{Operand, Sealed};
use crate::error::Result;
use crate::ir::{Binary, Unary};
use crate::origin::Origin;
use crate::trace::NamedArray;

macro_rules! operator {
    ($trait:ident $method:ident $op:ident, [$($generics:tt)*] $left:ty, $right:ty) => {
        impl<$($generics)*> $trait<$right> for $left {
            type Output = Result<NamedArray>;

            #[track_caller]
            fn $method(self, other: $right) -> Result<NamedArray> {
                elementwise(stringify!($method), self.resolve(), other.resolve(), |a, b| a.binary(Binary::$op, b))
            }
        }
    };
}

/// Implements each operator with an array on the left, and with the listed types on the left of an array. Only one
/// float type and one integer type are listed, because more would make the type of a literal ambiguous.
macro_rules! operators {
    ($($trait:ident $method:ident $op:ident: $($left:ty),*;)*) => {$(
        operator!($trait $method $op, [R: Operand] NamedArray, R);
        operator!($trait $method $op, [R: Operand] &NamedArray, R);
        $(
            operator!($trait $method $op, [] $left, NamedArray);
            operator!($trait $method $op, [] $left, &NamedArray);
        )*
    )*};
}

operators! {
    Add add Add: Result<NamedArray>, f64, i32;
    Sub sub Sub: Result<NamedArray>, f64, i32;
    Mul mul Mul: Result<NamedArray>, f64, i32;
    Div div Div: Result<NamedArray>, f64, i32;
    Rem rem Rem: Result<NamedArray>, f64, i32;
    BitAnd bitand And: Result<NamedArray>;
    BitOr bitor Or: Result<NamedArray>;
    BitXor bitxor Xor: Result<NamedArray>;
}

macro_rules! prefix_operators {
    ($($trait:ident $method:ident for $array:ty),*) => {$(
        impl $trait for $array {
            type Output = Result<NamedArray>;

            #[track_caller]
            fn $method(self) -> Result<NamedArray> {
                let _origin = Origin::enter_operation(stringify!($method));
                self.unary(Unary::$trait).map_err(|error| error.during(stringify!($method)))
            }
        }
    )*};
}

prefix_operators!(Neg neg for NamedArray, Neg neg for &NamedArray, Not not for NamedArray, Not not for &NamedArray);
