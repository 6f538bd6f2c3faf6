//! Reductions, scans and contractions along named axes.
//!
//! 16-bit floats are accumulated in f32, and rounded once at the end.

use super::operation;
use crate::axis::{Name, NameList, Names};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Product, Reduction, check_factors};
use crate::trace::{NamedArray, current_precision};

impl NamedArray {
    /// Widens booleans and integers of fewer than 32 bits to 32 bits, as JAX does before a sum.
    fn widened_for_sum(&self) -> Result<Self> {
        self.convert(match self.dtype() {
            DType::Bool | DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            dtype => dtype,
        })
    }

    /// Runs `work` on this array converted to floats of at least 32 bits. The result is converted back to this array's
    /// dtype if that is a float, and is an f32 otherwise.
    #[track_caller]
    fn statistic(
        &self,
        name: &'static str,
        axes: impl Names,
        work: impl FnOnce(&Self, &[Name]) -> Result<Self>,
    ) -> Result<Self> {
        operation(name, || {
            let dtype = if self.dtype().is_float() { self.dtype() } else { DType::F32 };
            work(&self.convert(dtype.accumulator())?, &self.ty().select(&axes)?)?.convert(dtype)
        })
    }

    /// The sum over `axes`, divided by the number of terms minus `ddof`.
    fn average(&self, axes: &[Name], ddof: usize) -> Result<Self> {
        let count: usize = self.axes().iter().filter(|axis| axes.contains(&axis.name)).map(|axis| axis.size).product();
        self.reduce(Reduction::Sum, axes)?.with(Binary::Div, count.saturating_sub(ddof))
    }

    fn variance(&self, axes: &[Name], ddof: usize) -> Result<Self> {
        self.binary(Binary::Sub, &self.average(axes, 0)?)?.square()?.average(axes, ddof)
    }

    /// The maximum or minimum over `axes`, none of which may be empty.
    fn extreme(&self, op: Reduction, axes: &[Name]) -> Result<Self> {
        for axis in self.axes().iter().filter(|axis| axes.contains(&axis.name)) {
            ensure!(
                axis.size > 0,
                Axis,
                "axis `{}` of {} is empty, so it has no maximum or minimum",
                axis.name,
                self.ty()
            );
        }
        self.reduce(op, axes)
    }

    /// The sum over `axes`, which is one name, an array of names, or `..` for all axes. The result no longer has those
    /// axes. Booleans and integers of fewer than 32 bits are summed in 32 bits.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 2, 3, 4], [("row", 2), ("column", 2)])?;
    /// assert_eq!(x.sum("row")?.to_vec::<i32>()?, [4, 6]);
    /// assert_eq!(x.prod(..)?.item::<i32>()?, 24);
    /// assert_eq!(x.max("column")?.to_vec::<i32>()?, [2, 4]);
    /// assert_eq!(x.gt(1)?.all("column")?.to_vec::<bool>()?, [false, true]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a name is repeated, or is not an axis of this array.
    /// - [`DType`](crate::ErrorKind::DType) if the array holds random keys.
    #[track_caller]
    pub fn sum(&self, axes: impl Names) -> Result<Self> {
        operation("sum", || self.widened_for_sum()?.reduce(Reduction::Sum, &self.ty().select(&axes)?))
    }

    /// The product over `axes`. See [`sum`](Self::sum) for the dtype, an example and the errors.
    #[track_caller]
    pub fn prod(&self, axes: impl Names) -> Result<Self> {
        operation("prod", || self.widened_for_sum()?.reduce(Reduction::Product, &self.ty().select(&axes)?))
    }

    /// The mean over `axes`. The mean of integers or booleans is an f32. See [`sum`](Self::sum) for the errors.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[6.0f32, 8.0], [("i", 2)])?;
    /// assert_eq!(x.mean("i")?.item::<f32>()?, 7.0);
    /// assert_eq!(x.var("i", 1)?.item::<f32>()?, 2.0);
    /// assert_eq!(x.std("i", 0)?.item::<f32>()?, 1.0);
    /// assert_eq!(x.norm()?.item::<f32>()?, 10.0);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn mean(&self, axes: impl Names) -> Result<Self> {
        self.statistic("mean", axes, |x, axes| x.average(axes, 0))
    }

    /// The variance over `axes`. The divisor is the number of terms minus `ddof`, so 0 gives NumPy's default and 1
    /// gives PyTorch's. See the example of [`mean`](Self::mean), and [`sum`](Self::sum) for the errors.
    #[track_caller]
    pub fn var(&self, axes: impl Names, ddof: usize) -> Result<Self> {
        self.statistic("var", axes, |x, axes| x.variance(axes, ddof))
    }

    /// The standard deviation over `axes`, which is the square root of [`var`](Self::var). See the example of
    /// [`mean`](Self::mean).
    #[track_caller]
    pub fn std(&self, axes: impl Names, ddof: usize) -> Result<Self> {
        self.statistic("std", axes, |x, axes| x.variance(axes, ddof)?.sqrt())
    }

    /// The Euclidean (L2) norm of all elements, as a scalar. See the example of [`mean`](Self::mean).
    #[track_caller]
    pub fn norm(&self) -> Result<Self> {
        self.statistic("norm", .., |x, axes| x.square()?.reduce(Reduction::Sum, axes)?.sqrt())
    }

    /// The maximum over `axes`, or NaN if any element is NaN. See the example of [`sum`](Self::sum).
    ///
    /// # Errors
    /// The same as for [`sum`](Self::sum). It is also an error if one of `axes` is empty.
    #[track_caller]
    pub fn max(&self, axes: impl Names) -> Result<Self> {
        operation("max", || self.extreme(Reduction::Max, &self.ty().select(&axes)?))
    }

    /// Like [`max`](Self::max), for the minimum.
    #[track_caller]
    pub fn min(&self, axes: impl Names) -> Result<Self> {
        operation("min", || self.extreme(Reduction::Min, &self.ty().select(&axes)?))
    }

    /// Whether any element over `axes` is true or nonzero. See [`sum`](Self::sum) for an example and the errors.
    #[track_caller]
    pub fn any(&self, axes: impl Names) -> Result<Self> {
        operation("any", || self.convert(DType::Bool)?.reduce(Reduction::Max, &self.ty().select(&axes)?))
    }

    /// Whether all elements over `axes` are true or nonzero. See [`sum`](Self::sum) for an example and the errors.
    #[track_caller]
    pub fn all(&self, axes: impl Names) -> Result<Self> {
        operation("all", || self.convert(DType::Bool)?.reduce(Reduction::Min, &self.ty().select(&axes)?))
    }

    /// The inclusive cumulative sum along `axis`. See [`sum`](Self::sum) for the dtype and the errors.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[2, 1, 3], [("time", 3)])?;
    /// assert_eq!(x.cumsum("time")?.to_vec::<i32>()?, [2, 3, 6]);
    /// assert_eq!(x.cummax("time")?.to_vec::<i32>()?, [2, 2, 3]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: &str) -> Result<Self> {
        operation("cumsum", || self.widened_for_sum()?.cumulative_sum(self.axis(axis)?.name, false))
    }

    /// The inclusive cumulative maximum along `axis`. It is NaN from the first NaN onwards. If several entries tie, the
    /// first gets the gradient. See the example of [`cumsum`](Self::cumsum), and [`sum`](Self::sum) for the errors.
    #[track_caller]
    pub fn cummax(&self, axis: &str) -> Result<Self> {
        operation("cummax", || self.cumulative_max(self.axis(axis)?.name))
    }

    /// The maximum over `axes`, to subtract before `exp` so that `exp` does not overflow. The shift cancels out, so it
    /// needs no gradient. It may overlook a NaN, but that NaN still reaches the sum that follows.
    fn stabilizing_shift(&self, axes: &[Name]) -> Result<Self> {
        self.detached()?.reduce(Reduction::Peak, axes)
    }

    /// ln Σ eˣ over `axes`, computed without overflow. See the example of [`softmax`](Self::softmax), and
    /// [`sum`](Self::sum) for the errors.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Names) -> Result<Self> {
        self.statistic("logsumexp", axes, |x, axes| {
            let shift = x.stabilizing_shift(axes)?;
            let shift = shift.is_finite()?.select(&shift, &x.constant(0)?)?;
            (x - &shift)?.exp()?.reduce(Reduction::Sum, axes)?.log() + shift
        })
    }

    /// eˣ / Σ eˣ, normalized over `axes` and computed without overflow. See [`sum`](Self::sum) for the errors.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let logits = NamedArray::from_slice(&[1000.0f32, 1000.0], [("class", 2)])?;
    /// assert_eq!(logits.softmax("class")?.to_vec::<f32>()?, [0.5, 0.5]);
    /// assert!((logits.log_softmax("class")?.to_vec::<f32>()?[0] - 0.5f32.ln()).abs() < 1e-6);
    /// assert!((logits.logsumexp("class")?.item::<f32>()? - (1000.0 + 2f32.ln())).abs() < 1e-3);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn softmax(&self, axes: impl Names) -> Result<Self> {
        self.statistic("softmax", axes, |x, axes| {
            let weights = (x - x.stabilizing_shift(axes))?.exp()?;
            &weights / weights.reduce(Reduction::Sum, axes)
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), computed without underflow. See there for an example.
    #[track_caller]
    pub fn log_softmax(&self, axes: impl Names) -> Result<Self> {
        self.statistic("log_softmax", axes, |x, axes| {
            let shifted = (x - x.stabilizing_shift(axes))?;
            &shifted - shifted.exp()?.reduce(Reduction::Sum, axes)?.log()
        })
    }

    /// Contracts this array with `other`: multiplies them and sums over `axes`. Any other axis that both have is a
    /// batch axis. The result has the remaining axes in order of first appearance.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[1, 10], [("embed", 2)])?;
    /// let w = NamedArray::from_slice(&[1, 2, 3, 4, 5, 6], [("out", 3), ("embed", 2)])?;
    /// assert_eq!(x.dot(&w, "embed")?.to_string(), "i32[out=3] [21, 43, 65]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if a name is repeated or is an axis of neither operand, or the operands
    ///   disagree about the size of a batch or contracted axis.
    /// - [`DType`](crate::ErrorKind::DType) unless both operands are numbers of the same dtype.
    #[track_caller]
    pub fn dot(&self, other: &Self, axes: impl Names) -> Result<Self> {
        operation("dot", || self.sum_of_products(other, axes, self.dtype()))
    }

    /// Like [`dot`](Self::dot), but multiplies and accumulates in a wider `dtype`, like JAX's `preferred_element_type`:
    /// for example i8 in i32, or bf16 or an 8-bit float in f32. One operand may be e4m3fn and the other e5m2.
    ///
    /// The result is the same as if both operands were cast first, but a GPU or TPU multiplies the narrow values
    /// directly. A gradient is computed in `dtype`, and then rounded to the dtype of its operand.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[100i8, -100], [("embed", 2)])?;
    /// assert_eq!(x.dot_as(&x, "embed", DType::I32)?.item::<i32>()?, 20_000);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `dtype` cannot represent every value of the operands, or is a float type
    ///   for integer operands.
    /// - The errors of [`dot`](Self::dot).
    #[track_caller]
    pub fn dot_as(&self, other: &Self, axes: impl Names, dtype: DType) -> Result<Self> {
        operation("dot_as", || self.sum_of_products(other, axes, dtype))
    }

    /// The shared implementation of `dot` and `dot_as`.
    fn sum_of_products(&self, other: &Self, axes: impl Names, dtype: DType) -> Result<Self> {
        let (a, b) = (self.ty(), other.ty());
        let summed: NameList = match axes.listed() {
            Some(names) => names.iter().map(|name| Name::new(name)).collect(),
            None => a.names().chain(b.names().filter(|&name| !a.has(name))).collect(),
        };
        for (index, &name) in summed.iter().enumerate() {
            ensure!(a.has(name) || b.has(name), Axis, "no axis `{name}` in {a} or {b}");
            ensure!(!summed[..index].contains(&name), Axis, "axis `{name}` is named twice; list each axis once");
        }
        let summed_where = |keep: fn(bool, bool) -> bool| -> NameList {
            summed.iter().copied().filter(|&name| keep(a.has(name), b.has(name))).collect()
        };
        let contracted = summed_where(|in_a, in_b| in_a && in_b);
        let product = Product { summed: contracted, dtype, precision: current_precision() };
        if product.summed.len() == summed.len() {
            return self.product(other, product);
        }
        // An axis that only one operand has is summed before the product. That converts both operands to `dtype`, which
        // would hide a mismatch, so their dtypes are checked first.
        check_factors(&[a, b], dtype)?;
        let left = self.convert(dtype)?.reduce(Reduction::Sum, &summed_where(|_, in_b| !in_b))?;
        let right = other.convert(dtype)?.reduce(Reduction::Sum, &summed_where(|in_a, _| !in_a))?;
        left.product(&right, product)
    }
}
