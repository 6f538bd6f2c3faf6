//! Sums, extremes and contractions along axes.
//!
//! 16-bit floats are summed in f32 throughout, and rounded once at the end.

use super::operation;
use crate::axis::{Name, NameList, Names};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Product, Reduction, check_factors};
use crate::trace::{NamedArray, current_precision};

impl NamedArray {
    /// Small integers and booleans are counted in 32 bits, as in JAX.
    fn countable(&self) -> Result<Self> {
        self.convert(match self.dtype() {
            DType::Bool | DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            dtype => dtype,
        })
    }

    /// Runs `work` on this array as floats of at least 32 bits. A float array keeps its dtype.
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

    /// The sum over `axes`, divided by the number of terms less `ddof`.
    fn average(&self, axes: &[Name], ddof: usize) -> Result<Self> {
        let count: usize = self.axes().iter().filter(|axis| axes.contains(&axis.name)).map(|axis| axis.size).product();
        self.reduce(Reduction::Sum, axes)?.with(Binary::Div, count.saturating_sub(ddof))
    }

    fn variance(&self, axes: &[Name], ddof: usize) -> Result<Self> {
        self.binary(Binary::Sub, &self.average(axes, 0)?)?.square()?.average(axes, ddof)
    }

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

    /// The sum over `axes`: one name, several, or `..` for all.
    #[track_caller]
    pub fn sum(&self, axes: impl Names) -> Result<Self> {
        operation("sum", || self.countable()?.reduce(Reduction::Sum, &self.ty().select(&axes)?))
    }

    /// The product over `axes`, in the dtype that [`sum`](Self::sum) gives.
    #[track_caller]
    pub fn prod(&self, axes: impl Names) -> Result<Self> {
        operation("prod", || self.countable()?.reduce(Reduction::Product, &self.ty().select(&axes)?))
    }

    /// The mean over `axes`. That of integers or booleans is an f32.
    #[track_caller]
    pub fn mean(&self, axes: impl Names) -> Result<Self> {
        self.statistic("mean", axes, |x, axes| x.average(axes, 0))
    }

    /// The variance over `axes`, whose divisor is the number of terms less `ddof`.
    #[track_caller]
    pub fn var(&self, axes: impl Names, ddof: usize) -> Result<Self> {
        self.statistic("var", axes, |x, axes| x.variance(axes, ddof))
    }

    /// The square root of [`var`](Self::var).
    #[track_caller]
    pub fn std(&self, axes: impl Names, ddof: usize) -> Result<Self> {
        self.statistic("std", axes, |x, axes| x.variance(axes, ddof)?.sqrt())
    }

    /// The Euclidean norm of all elements.
    #[track_caller]
    pub fn norm(&self) -> Result<Self> {
        self.statistic("norm", .., |x, axes| x.square()?.reduce(Reduction::Sum, axes)?.sqrt())
    }

    /// The greatest element along `axes`, or NaN if any is.
    #[track_caller]
    pub fn max(&self, axes: impl Names) -> Result<Self> {
        operation("max", || self.extreme(Reduction::Max, &self.ty().select(&axes)?))
    }

    /// The least element along `axes`, or NaN if any is.
    #[track_caller]
    pub fn min(&self, axes: impl Names) -> Result<Self> {
        operation("min", || self.extreme(Reduction::Min, &self.ty().select(&axes)?))
    }

    /// Whether any element along `axes` is true, or not zero.
    #[track_caller]
    pub fn any(&self, axes: impl Names) -> Result<Self> {
        operation("any", || self.convert(DType::Bool)?.reduce(Reduction::Max, &self.ty().select(&axes)?))
    }

    /// Whether all elements along `axes` are true, or not zero.
    #[track_caller]
    pub fn all(&self, axes: impl Names) -> Result<Self> {
        operation("all", || self.convert(DType::Bool)?.reduce(Reduction::Min, &self.ty().select(&axes)?))
    }

    /// The running sum along `axis`, each entry included.
    #[track_caller]
    pub fn cumsum(&self, axis: &str) -> Result<Self> {
        operation("cumsum", || self.countable()?.cumulative_sum(self.axis(axis)?.name, false))
    }

    /// The running maximum along `axis`, each entry included, and NaN from the first NaN on. Of equal
    /// entries, the first gets the gradient.
    #[track_caller]
    pub fn cummax(&self, axis: &str) -> Result<Self> {
        operation("cummax", || self.cumulative_max(self.axis(axis)?.name))
    }

    /// What to subtract before `exp` so that it does not overflow. It cancels out, so it takes no
    /// gradient. A NaN that it overlooks still spoils the sum that follows.
    fn peak(&self, axes: &[Name]) -> Result<Self> {
        self.detached()?.reduce(Reduction::Peak, axes)
    }

    /// ln Σ eˣ over `axes`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Names) -> Result<Self> {
        self.statistic("logsumexp", axes, |x, axes| {
            let peak = x.peak(axes)?;
            let peak = peak.is_finite()?.select(&peak, &x.constant(0)?)?;
            (x - &peak)?.exp()?.reduce(Reduction::Sum, axes)?.log() + peak
        })
    }

    /// eˣ / Σ eˣ over `axes`.
    #[track_caller]
    pub fn softmax(&self, axes: impl Names) -> Result<Self> {
        self.statistic("softmax", axes, |x, axes| {
            let weights = (x - x.peak(axes))?.exp()?;
            &weights / weights.reduce(Reduction::Sum, axes)
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow.
    #[track_caller]
    pub fn log_softmax(&self, axes: impl Names) -> Result<Self> {
        self.statistic("log_softmax", axes, |x, axes| {
            let shifted = (x - x.peak(axes))?;
            &shifted - shifted.exp()?.reduce(Reduction::Sum, axes)?.log()
        })
    }

    /// Multiplies by `other` and sums over `axes`. Other axes that both have are matched, and the
    /// result has the remaining axes in order of first appearance.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::ones([("batch", 2), ("embed", 3)], DType::F32)?;
    /// let w = NamedArray::ones([("out", 4), ("embed", 3)], DType::F32)?;
    /// assert_eq!(format!("{:?}", x.dot(&w, "embed")?), "f32[batch=2, out=4]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn dot(&self, other: &Self, axes: impl Names) -> Result<Self> {
        operation("dot", || self.sum_of_products(other, axes, self.dtype()))
    }

    /// As [`dot`](Self::dot), with the products and their sums in a wider `dtype`: i8 to i32, or
    /// bf16 or an 8-bit float to f32. One operand may be e4m3fn and the other e5m2.
    ///
    /// It gives what casting both operands first would give, but a GPU or TPU multiplies the narrow
    /// values as they are. A gradient is computed in `dtype`, and rounded to its operand's.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let x = NamedArray::from_slice(&[100i8, -100], [("embed", 2)])?;
    /// assert_eq!(x.dot_as(&x, "embed", DType::I32)?.item::<i32>()?, 20_000);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn dot_as(&self, other: &Self, axes: impl Names, dtype: DType) -> Result<Self> {
        operation("dot_as", || self.sum_of_products(other, axes, dtype))
    }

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
        let among = |in_a, in_b| -> NameList {
            summed.iter().copied().filter(|&name| (a.has(name), b.has(name)) == (in_a, in_b)).collect()
        };
        let product = Product { summed: among(true, true), dtype, precision: current_precision() };
        if product.summed.len() == summed.len() {
            return self.product(other, product);
        }
        // An axis that only one operand has is summed first, in `dtype`, which would hide a wrong dtype.
        check_factors(&[a, b], dtype)?;
        let left = self.convert(dtype)?.reduce(Reduction::Sum, &among(true, false))?;
        left.product(&other.convert(dtype)?.reduce(Reduction::Sum, &among(false, true))?, product)
    }
}
