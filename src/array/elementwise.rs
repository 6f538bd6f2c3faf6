//! Elementwise functions.

use super::operand::{Operand, Resolved, check_broadcastable, operand_arrays};
use super::operation;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Binary, Compare, Unary};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

/// Runs a binary operation. They all go through this function, which turns numbers into arrays and checks the
/// broadcasting rule. If an operand is already an error, that error keeps the name of the operation that caused it.
#[track_caller]
pub(super) fn elementwise(
    name: &'static str,
    a: Result<Resolved>,
    b: Result<Resolved>,
    apply: impl FnOnce(&NamedArray, &NamedArray) -> Result<NamedArray>,
) -> Result<NamedArray> {
    let _origin = Origin::enter_operation(name);
    let result = operand_arrays(a?, b?).and_then(|(a, b)| {
        check_broadcastable(&[&a, &b])?;
        apply(&a, &b)
    });
    result.map_err(|error| error.during(name))
}

/// Raises integers to integer powers. XLA reads only the low six bits of an exponent, so the exponent is processed as
/// digits of six bits each.
fn integer_power(base: &NamedArray, exponent: &NamedArray) -> Result<NamedArray> {
    const DIGIT_BITS: usize = 6;
    let digit = |shift: usize| exponent.with(Binary::ShiftRight, shift)?.with(Binary::And, (1 << DIGIT_BITS) - 1);
    let (mut power, mut digit_base) = (base.binary(Binary::Pow, &digit(0)?)?, base.clone());
    for shift in (DIGIT_BITS..8 * base.dtype().size()).step_by(DIGIT_BITS) {
        digit_base = (0..DIGIT_BITS).try_fold(digit_base, |x, _| x.square())?;
        power = power.binary(Binary::Mul, &digit_base.binary(Binary::Pow, &digit(shift)?)?)?;
    }
    // A negative exponent gives a fraction, which truncates to 0, unless the base is 1 or -1.
    let (zero, one) = (base.constant(0)?, base.constant(1)?);
    let is_fraction = exponent.lt(&zero)?.binary(Binary::And, &base.abs()?.ne(one)?)?;
    is_fraction.expanded(power.axes())?.select(&zero, &power)
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Result<Self> {
            let _origin = Origin::enter_operation(stringify!($name));
            self.unary(Unary::$op).map_err(|error| error.during(stringify!($name)))
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident => $apply:ident($op:expr),)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Result<Self> {
            elementwise(stringify!($name), Ok(Resolved::Array(self.clone())), other.resolve(), |a, b| a.$apply($op, b))
        }
    )*};
}

impl NamedArray {
    unary! {
        /// The absolute value of each element.
        ///
        /// The other functions of one array work in the same way. `abs` and [`square`](Self::square) take any numbers,
        /// [`sign`](Self::sign) takes signed numbers, and the other functions that compute a number take only floats:
        /// they return a [`DType`](crate::ErrorKind::DType) error for integers, so [`cast`](Self::cast) first.
        ///
        /// ```
        /// # use axtree::prelude::*;
        /// let x = NamedArray::from_slice(&[-4.0f32, 0.0, 9.0], [("i", 3)])?;
        /// assert_eq!(x.abs()?.sqrt()?.to_vec::<f32>()?, [2.0, 0.0, 3.0]);
        /// assert_eq!(x.sign()?.to_vec::<f32>()?, [-1.0, 0.0, 1.0]);
        /// assert_eq!(x.log()?.is_nan()?.to_vec::<bool>()?, [true, false, false]);
        /// assert_eq!(x.log()?.is_finite()?.to_vec::<bool>()?, [false, false, true]);
        /// # Ok::<(), axtree::Error>(())
        /// ```
        abs => Abs,
        /// The sign of each element: -1, 0 or 1. See the example of [`abs`](Self::abs).
        sign => Sign,
        /// The exponential eˣ of each element.
        exp => Exp,
        /// eˣ − 1 of each element, which is more accurate near zero than subtracting 1 from [`exp`](Self::exp).
        expm1 => Expm1,
        /// The natural logarithm of each element.
        log => Log,
        /// ln(1 + x) of each element, which is more accurate near zero than adding 1 before [`log`](Self::log).
        log1p => Log1p,
        /// The square root of each element.
        sqrt => Sqrt,
        /// The reciprocal square root 1 / √x of each element.
        rsqrt => Rsqrt,
        /// The hyperbolic tangent of each element.
        tanh => Tanh,
        /// The sine of each element, in radians.
        sin => Sin,
        /// The cosine of each element, in radians.
        cos => Cos,
        /// The tangent of each element, in radians.
        tan => Tan,
        /// The logistic function 1 / (1 + e⁻ˣ) of each element.
        sigmoid => Sigmoid,
        /// The Gauss error function of each element.
        erf => Erf,
        /// The inverse of [`erf`](Self::erf), for elements from -1 to 1.
        erf_inv => ErfInv,
        /// Rounds each element toward negative infinity. See the example of [`round`](Self::round).
        floor => Floor,
        /// Rounds each element toward positive infinity. See the example of [`round`](Self::round).
        ceil => Ceil,
        /// Rounds each element to the nearest whole number, with ties going to the even one. The dtype stays the same.
        ///
        /// ```
        /// # use axtree::prelude::*;
        /// let x = NamedArray::from_slice(&[-1.5f32, 1.5, 2.5], [("i", 3)])?;
        /// assert_eq!(x.round()?.to_vec::<f32>()?, [-2.0, 2.0, 2.0]);
        /// assert_eq!(x.floor()?.to_vec::<f32>()?, [-2.0, 1.0, 2.0]);
        /// assert_eq!(x.ceil()?.to_vec::<f32>()?, [-1.0, 2.0, 3.0]);
        /// assert_eq!(x.cast(DType::I32)?.to_vec::<i32>()?, [-1, 1, 2]);
        /// # Ok::<(), axtree::Error>(())
        /// ```
        round => Round,
    }

    binary! {
        /// The elementwise maximum of this array and `other`, or NaN where either is NaN.
        ///
        /// `other` is an array or a number, and is broadcast by axis name as [`Operand`] describes. The same holds for
        /// the other functions of two operands.
        ///
        /// ```
        /// # use axtree::prelude::*;
        /// let x = NamedArray::from_slice(&[-2, 1, 3], [("i", 3)])?;
        /// let y = NamedArray::from_slice(&[0, 1, 2], [("i", 3)])?;
        /// assert_eq!(x.maximum(&y)?.to_vec::<i32>()?, [0, 1, 3]);
        /// assert_eq!(x.minimum(0)?.to_vec::<i32>()?, [-2, 0, 0]);
        /// assert_eq!(x.clip(-1, 2)?.to_vec::<i32>()?, [-1, 1, 2]);
        /// assert_eq!(x.pow(&y)?.to_vec::<i32>()?, [1, 1, 9]);
        /// assert_eq!(x.lt(&y)?.to_vec::<bool>()?, [true, false, false]);
        /// # Ok::<(), axtree::Error>(())
        /// ```
        ///
        /// # Errors
        /// - [`Axis`](crate::ErrorKind::Axis) if neither operand has all the axes of the other, or they disagree about
        ///   the size of an axis.
        /// - [`DType`](crate::ErrorKind::DType) if the arrays differ in dtype, or `other` is a number that this array's
        ///   dtype cannot represent.
        maximum => binary(Binary::Max),
        /// The elementwise minimum of this array and `other`, or NaN where either is NaN. See
        /// [`maximum`](Self::maximum) for an example and the errors.
        minimum => binary(Binary::Min),
        /// The angle, from −π to π, of the point whose y is this array and whose x is `other`. Both must be floats. See
        /// [`maximum`](Self::maximum) for the errors.
        ///
        /// ```
        /// # use axtree::prelude::*;
        /// let (y, x) = (NamedArray::scalar(1.0f32), NamedArray::scalar(0.0f32));
        /// assert!((y.atan2(&x)?.item::<f32>()? - std::f32::consts::FRAC_PI_2).abs() < 1e-6);
        /// # Ok::<(), axtree::Error>(())
        /// ```
        atan2 => binary(Binary::Atan2),
        /// Elementwise `==`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        eq => compare(Compare::Eq),
        /// Elementwise `!=`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        ne => compare(Compare::Ne),
        /// Elementwise `<`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        lt => compare(Compare::Lt),
        /// Elementwise `<=`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        le => compare(Compare::Le),
        /// Elementwise `>`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        gt => compare(Compare::Gt),
        /// Elementwise `>=`, as an array of booleans. See [`maximum`](Self::maximum) for an example and the errors.
        ge => compare(Compare::Ge),
    }

    /// Raises each element to the power `other`. Integers wrap on overflow, and a negative power of an integer is 0
    /// unless the base is 1 or -1. See [`maximum`](Self::maximum) for an example and the errors.
    #[track_caller]
    pub fn pow(&self, other: impl Operand) -> Result<Self> {
        elementwise("pow", Ok(Resolved::Array(self.clone())), other.resolve(), |base, exponent| {
            match base.dtype().is_integer() && base.dtype() == exponent.dtype() {
                true => fused(|| integer_power(base, exponent)),
                false => base.binary(Binary::Pow, exponent),
            }
        })
    }

    /// The square of each element.
    #[track_caller]
    pub fn square(&self) -> Result<Self> {
        let _origin = Origin::enter_operation("square");
        self.binary(Binary::Mul, self).map_err(|error| error.during("square"))
    }

    /// An array of booleans that is true where an element is NaN. See the example of [`abs`](Self::abs).
    #[track_caller]
    pub fn is_nan(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.compare(Compare::Ne, self).map_err(|error| error.during("is_nan"))
    }

    /// An array of booleans that is true where an element is neither infinite nor NaN. See the example of
    /// [`abs`](Self::abs).
    #[track_caller]
    pub fn is_finite(&self) -> Result<Self> {
        operation("is_finite", || match self.dtype().is_float() {
            true if self.dtype() != DType::F8E4M3FN => self.abs()?.compare(Compare::Lt, &self.constant(f64::INFINITY)?),
            // These dtypes have no infinity, so only a NaN is not finite.
            _ => self.compare(Compare::Eq, self),
        })
    }

    /// Clamps each element to `low..=high`. Each bound is a number or an array. See [`maximum`](Self::maximum) for an
    /// example and the errors.
    #[track_caller]
    pub fn clip(&self, low: impl Operand, high: impl Operand) -> Result<Self> {
        operation("clip", || self.maximum(low)?.minimum(high))
    }

    /// Converts the elements to another dtype. See the example of [`round`](Self::round).
    ///
    /// A float is converted to an integer by dropping its fraction, and saturates at the ends of the integer's range. A
    /// float that is too large for a narrower float type becomes infinite, or NaN in e4m3fn. Random keys cannot be
    /// cast.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let _origin = Origin::enter_operation("cast");
        self.convert(dtype).map_err(|error| error.during("cast"))
    }

    /// Selects `if_true` where this boolean array is true, and `if_false` elsewhere, like `jnp.where`.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[-1.0f32, 2.0], [("i", 2)])?;
    /// assert_eq!(x.gt(0.0)?.where_(&x, 0.0)?.to_vec::<f32>()?, [0.0, 2.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if this array is not boolean, or `if_true` and `if_false` do not fit one
    ///   dtype.
    /// - [`Axis`](crate::ErrorKind::Axis) if none of the three has all the axes of the other two, or they disagree
    ///   about the size of an axis.
    #[track_caller]
    pub fn where_(&self, if_true: impl Operand, if_false: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_operation("where");
        let result = operand_arrays(if_true.resolve()?, if_false.resolve()?).and_then(|(if_true, if_false)| {
            check_broadcastable(&[self, &if_true, &if_false])?;
            self.select(&if_true, &if_false)
        });
        result.map_err(|error| error.during("where"))
    }

    /// The same values, treated as a constant by differentiation.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::scalar(3.0f32);
    /// // The derivative of x² would be 6, but only one of the two factors is differentiated.
    /// assert_eq!(grad(&x, |x| x * x.stop_gradient())?.item::<f32>()?, 3.0);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn stop_gradient(&self) -> Result<Self> {
        let _origin = Origin::enter_caller();
        self.detached()
    }
}
