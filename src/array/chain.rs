//! The [`Chain`] trait, which makes the methods of an array available on the `Result` of another operation.

use std::ops::{Neg, Not, RangeBounds};

use super::operand::Operand;
use super::window::WindowOptions;
use crate::axis::{Axes, Axis, Names};
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::host::HostArray;
use crate::trace::NamedArray;

mod sealed {
    use crate::error::Result;
    use crate::trace::NamedArray;

    /// A receiver of [`Chain`](super::Chain)'s methods: an array, or the result of the previous operation.
    pub trait Link: Sized {
        fn into_array(self) -> Result<NamedArray>;
    }

    impl Link for Result<NamedArray> {
        fn into_array(self) -> Self {
            self
        }
    }

    impl Link for &NamedArray {
        fn into_array(self) -> Result<NamedArray> {
            Ok(self.clone())
        }
    }
}

macro_rules! operators {
    ($($name:ident $operator:tt,)*) => {$(
        #[doc = concat!("Computes `self ", stringify!($operator), " other`.")]
        #[track_caller]
        fn $name(self, other: impl Operand) -> Result<NamedArray> {
            self.into_array()? $operator other
        }
    )*};
}

macro_rules! methods {
    ($($name:ident[$($generics:tt)*]($($arg:ident: $ty:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("Calls [`NamedArray::", stringify!($name), "`], or passes on an earlier error.")]
        #[track_caller]
        fn $name<$($generics)*>(self, $($arg: $ty),*) -> Result<$result> {
            NamedArray::$name(&self.into_array()?, $($arg),*)
        }
    )*};
}

/// Lets you chain array operations with a single `?` at the end. It adds the methods of [`NamedArray`] to
/// `Result<NamedArray>`, and adds the operators as named methods, such as `add` and `mul`, to both types.
///
/// The first error passes through the rest of the chain unchanged.
///
/// ```
/// use axtree::{Chain, prelude::*};
/// use std::f64::consts::PI;
///
/// let step = NamedArray::scalar(23.0f32);
/// let rate = step.sub(3.0).div(40.0).clip(0.0, 1.0).mul(PI).cos().add(1.0).mul(0.5).item::<f32>()?;
/// assert!((rate - 0.5).abs() < 1e-6);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// This trait is not in the prelude, because it would clash with a program's own methods of the same names.
#[allow(
    clippy::wrong_self_convention,
    reason = "the names are those of the array's methods, and a `Result` is consumed"
)]
pub trait Chain: sealed::Link {
    operators!(add +, sub -, mul *, div /, rem %, bitand &, bitor |, bitxor ^,);

    /// Computes `-self`.
    #[track_caller]
    fn neg(self) -> Result<NamedArray> {
        Neg::neg(self.into_array()?)
    }

    /// Computes `!self`.
    #[track_caller]
    fn not(self) -> Result<NamedArray> {
        Not::not(self.into_array()?)
    }

    methods! {
        conv[](kernel: &NamedArray, spatial: impl Names, channels: impl Names, options: &WindowOptions) -> NamedArray;
        conv_transpose[](
            kernel: &NamedArray, spatial: impl Names, channels: impl Names, options: &WindowOptions
        ) -> NamedArray;
        max_pool[](window: impl Axes, options: &WindowOptions) -> NamedArray;
        mean_pool[](window: impl Axes, options: &WindowOptions) -> NamedArray;
        zeros_like[]() -> NamedArray;
        axis[](name: &str) -> Axis;
        to_host[]() -> HostArray;
        to_vec[T: Element]() -> Vec<T>;
        item[T: Element]() -> T;
        abs[]() -> NamedArray;
        sign[]() -> NamedArray;
        exp[]() -> NamedArray;
        expm1[]() -> NamedArray;
        log[]() -> NamedArray;
        log1p[]() -> NamedArray;
        sqrt[]() -> NamedArray;
        rsqrt[]() -> NamedArray;
        tanh[]() -> NamedArray;
        sin[]() -> NamedArray;
        cos[]() -> NamedArray;
        tan[]() -> NamedArray;
        sigmoid[]() -> NamedArray;
        erf[]() -> NamedArray;
        erf_inv[]() -> NamedArray;
        floor[]() -> NamedArray;
        ceil[]() -> NamedArray;
        round[]() -> NamedArray;
        maximum[](other: impl Operand) -> NamedArray;
        minimum[](other: impl Operand) -> NamedArray;
        atan2[](other: impl Operand) -> NamedArray;
        eq[](other: impl Operand) -> NamedArray;
        ne[](other: impl Operand) -> NamedArray;
        lt[](other: impl Operand) -> NamedArray;
        le[](other: impl Operand) -> NamedArray;
        gt[](other: impl Operand) -> NamedArray;
        ge[](other: impl Operand) -> NamedArray;
        pow[](other: impl Operand) -> NamedArray;
        square[]() -> NamedArray;
        is_nan[]() -> NamedArray;
        is_finite[]() -> NamedArray;
        clip[](low: impl Operand, high: impl Operand) -> NamedArray;
        cast[](dtype: DType) -> NamedArray;
        where_[](if_true: impl Operand, if_false: impl Operand) -> NamedArray;
        stop_gradient[]() -> NamedArray;
        slice[](axis: &str, range: impl RangeBounds<usize>) -> NamedArray;
        strided_slice[](axis: &str, range: impl RangeBounds<usize>, step: usize) -> NamedArray;
        take[](axis: &str, index: impl Operand) -> NamedArray;
        dynamic_slice[A: Into<Axis>, S: Operand](window: impl IntoIterator<Item = (A, S)>) -> NamedArray;
        update_slice['a, S: Operand](starts: impl IntoIterator<Item = (&'a str, S)>, update: &NamedArray) -> NamedArray;
        one_hot[](axis: impl Into<Axis>, dtype: DType) -> NamedArray;
        argmax[](axis: &str) -> NamedArray;
        argmin[](axis: &str) -> NamedArray;
        argsort[](axis: &str) -> NamedArray;
        sort[](axis: &str) -> NamedArray;
        top_k[](axis: &str, k: usize) -> (NamedArray, NamedArray);
        sum[](axes: impl Names) -> NamedArray;
        prod[](axes: impl Names) -> NamedArray;
        mean[](axes: impl Names) -> NamedArray;
        var[](axes: impl Names, ddof: usize) -> NamedArray;
        std[](axes: impl Names, ddof: usize) -> NamedArray;
        norm[]() -> NamedArray;
        max[](axes: impl Names) -> NamedArray;
        min[](axes: impl Names) -> NamedArray;
        any[](axes: impl Names) -> NamedArray;
        all[](axes: impl Names) -> NamedArray;
        cumsum[](axis: &str) -> NamedArray;
        cummax[](axis: &str) -> NamedArray;
        logsumexp[](axes: impl Names) -> NamedArray;
        softmax[](axes: impl Names) -> NamedArray;
        log_softmax[](axes: impl Names) -> NamedArray;
        dot[](other: &NamedArray, axes: impl Names) -> NamedArray;
        dot_as[](other: &NamedArray, axes: impl Names, dtype: DType) -> NamedArray;
        rename[](old: &str, new: &str) -> NamedArray;
        rename_all[](pairs: &[(&str, &str)]) -> NamedArray;
        rearrange[](order: impl Names) -> NamedArray;
        broadcast[](axes: impl Axes) -> NamedArray;
        flatten_axes[](axes: impl Names, into: &str) -> NamedArray;
        unflatten_axis[](axis: &str, into: impl Axes) -> NamedArray;
        pad[](axis: &str, before: usize, after: usize, value: impl Operand) -> NamedArray;
        pad_edge[](axis: &str, before: usize, after: usize) -> NamedArray;
        pad_reflect[](axis: &str, before: usize, after: usize) -> NamedArray;
        roll[](axis: &str, shift: isize) -> NamedArray;
        flip[](axis: &str) -> NamedArray;
        scatter_add[](axis: &str, index: &NamedArray, updates: impl Operand) -> NamedArray;
        scatter_set[](axis: &str, index: &NamedArray, updates: impl Operand) -> NamedArray;
        scatter_min[](axis: &str, index: &NamedArray, updates: impl Operand) -> NamedArray;
        scatter_max[](axis: &str, index: &NamedArray, updates: impl Operand) -> NamedArray;
    }
}

impl Chain for Result<NamedArray> {}
impl Chain for &NamedArray {}
