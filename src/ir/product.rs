//! The parameters of a dot product: contracted axes, result dtype and precision.

use crate::axis::NameList;
use crate::dtype::DType;

/// How many mantissa bits of its f32 operands a matrix product uses on a GPU or TPU. Set it with
/// [`with_precision`](crate::with_precision).
///
/// The sums are kept in f32 with every setting. It has no effect on the CPU or on other dtypes, which use all bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// All 24 bits. This is JAX's `"highest"`.
    #[default]
    Full,
    /// 11 bits on a GPU (TF32), and about 16 on a TPU (three bf16 products). This is JAX's `"high"`.
    High,
    /// 11 bits on a GPU (TF32), and 8 on a TPU (one bf16 product). This is JAX's default.
    Fast,
}

/// A contraction over the axes `summed`, which both operands must have. Other shared axes are batch axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub summed: NameList,
    /// The dtype of the result. It must be able to represent every value of the operands' dtype.
    pub dtype: DType,
    pub precision: Precision,
}
