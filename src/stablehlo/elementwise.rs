//! Lowering of the elementwise operations that XLA gets wrong in their plain form.

use super::writer::{Value, Writer};
use crate::axis::Axis;
use crate::dtype::{DType, Number};
use crate::ir::Binary;

impl Writer {
    /// A constant with the axes and dtype of `like`. Integers are truncated to that dtype's width, so `u64::MAX` gives
    /// -1.
    pub(super) fn filled(&mut self, like: &Value, bits: u64) -> Value {
        let scalar = self.constant(like.dtype, bits);
        self.align(&scalar, &like.axes)
    }

    /// Emits a `select`, after broadcasting all three operands to `axes`.
    pub(super) fn select(&mut self, condition: &Value, if_true: &Value, if_false: &Value, axes: &[Axis]) -> Value {
        let [condition, if_true, if_false] = [condition, if_true, if_false].map(|value| self.align(value, axes));
        self.op("select", &[&condition, &if_true, &if_false], "", axes, if_true.dtype)
    }

    pub(super) fn nan(&mut self, dtype: DType) -> Value {
        self.constant(dtype, Number::Float(f64::NAN).bits(dtype).unwrap_or(0))
    }

    pub(super) fn is_nan(&mut self, x: &Value) -> Value {
        self.compare("NE", x, x)
    }

    /// The `maximum` or `minimum` of two float arrays with the same axes. XLA's constant folder propagates a NaN only
    /// from the right operand, so the left one is handled here.
    pub(super) fn extreme_of_floats(&mut self, name: &str, a: &Value, b: &Value) -> Value {
        let (extreme, is_nan) = (self.like(name, &[a, b], ""), self.is_nan(a));
        self.select(&is_nan, a, &extreme, &a.axes)
    }

    /// XLA's constant folder looks only at the sign bit, even for zero and NaN, so those are passed through here.
    pub(super) fn sign_of_floats(&mut self, x: &Value) -> Value {
        let sign = self.like("sign", &[x], "");
        let magnitude = self.like("abs", &[x], "");
        let zero = self.filled(x, 0);
        let has_sign = self.compare("GT", &magnitude, &zero);
        self.select(&has_sign, &sign, x, &x.axes)
    }

    /// XLA rewrites `log(pow(a, b))` as `b * log(|a|)`, which loses the NaN when the power is NaN or negative. The
    /// select restores it.
    pub(super) fn logarithm(&mut self, x: &Value) -> Value {
        let (logarithm, zero) = (self.like("log", &[x], ""), self.filled(x, 0));
        let (is_defined, nan) = (self.compare("GE", x, &zero), self.nan(x.dtype));
        self.select(&is_defined, &logarithm, &nan, &x.axes)
    }

    /// XLA rewrites `pow(exp(a), b)` as `exp(a * b)`, which is NaN if one of them is zero and the other is infinite.
    /// The select restores the correct result, 1.
    pub(super) fn power_of_floats(&mut self, base: &Value, exponent: &Value) -> Value {
        let zero = self.filled(base, 0);
        let one = self.filled(base, Number::Integer(1).bits(base.dtype).unwrap_or(0));
        let base_is_one = self.compare("EQ", base, &one);
        let exponent_is_zero = self.compare("EQ", exponent, &zero);
        let gives_one = self.like("or", &[&base_is_one, &exponent_is_zero], "");
        let power = self.like("power", &[base, exponent], "");
        self.select(&gives_one, &one, &power, &base.axes)
    }

    /// Divides in f32. XLA multiplies by the reciprocal of a constant divisor, and the reciprocal of a small f16
    /// overflows.
    pub(super) fn divide_f16(&mut self, dividend: &Value, divisor: &Value) -> Value {
        let [dividend, divisor] = [dividend, divisor].map(|value| self.convert(value, DType::F32));
        let quotient = self.like("divide", &[&dividend, &divisor], "");
        self.convert(&quotient, DType::F16)
    }

    /// The quotient or remainder of integers.
    ///
    /// XLA's kernels define both for every divisor. But its constant folder uses the host's instruction, which traps on
    /// zero and on `MIN / -1`, so those divisors are replaced first. For a constant divisor, the extra operations fold
    /// away.
    pub(super) fn divide_integers(&mut self, op: Binary, dividend: &Value, divisor: &Value, axes: &[Axis]) -> Value {
        let [zero, one, all_ones] = [0, 1, u64::MAX].map(|bits| self.filled(divisor, bits));
        let is_zero = self.compare("EQ", divisor, &zero);
        let is_minus_one = divisor.dtype.is_signed_integer().then(|| self.compare("EQ", divisor, &all_ones));
        let traps = is_minus_one.iter().fold(is_zero.clone(), |traps, also| self.like("or", &[&traps, also], ""));
        let safe = self.select(&traps, &one, divisor, &divisor.axes);
        let (dividend, safe) = (self.align(dividend, axes), self.align(&safe, axes));
        if op == Binary::Rem {
            let remainder = self.like("remainder", &[&dividend, &safe], "");
            return self.select(&is_zero, &dividend, &remainder, axes);
        }
        let mut quotient = self.like("divide", &[&dividend, &safe], "");
        if let Some(is_minus_one) = is_minus_one {
            let negated = self.like("negate", &[&dividend], "");
            quotient = self.select(&is_minus_one, &negated, &quotient, axes);
        }
        self.select(&is_zero, &all_ones, &quotient, axes)
    }
}
