//! What a sum of products asks for besides its operands.

use crate::axis::NameList;
use crate::dtype::DType;

/// How many bits of its f32 operands a product keeps on a GPU or TPU. Choose with
/// [`with_precision`](crate::with_precision).
///
/// Sums are kept in f32 either way. The CPU always keeps all bits, and so do products of other dtypes.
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

/// Sums products over some axes, which both operands have. Other shared axes are batched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub summed: NameList,
    /// The dtype of the result, which holds every value of the operands' dtype.
    pub dtype: DType,
    pub precision: Precision,
}
