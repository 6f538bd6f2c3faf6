//! The CPU kernels that axtree's XLA programs call. They take slices and sizes, and do not depend on XLA.
//!
//! This is not a public API. It is a separate crate so that a debug build can enable optimization for it alone.

pub mod attention;
pub mod column_sums;
pub mod copy;
mod crew;
mod gemm;
pub mod lists;
pub mod matmul;
pub mod matvec;
mod simd;
mod threads;
pub mod winograd;

/// Whether this crate was compiled with optimization. Unoptimized, the kernels are slower than plain XLA.
pub const IS_OPTIMIZED: bool = !env!("AXTREE_KERNELS_OPTIMIZED").is_empty();
