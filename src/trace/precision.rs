//! The matmul precision that applies to operations on this thread.

use std::cell::Cell;

use crate::ir::Precision;

thread_local! {
    static PRECISION: Cell<Precision> = const { Cell::new(Precision::Full) };
}

pub(crate) fn current_precision() -> Precision {
    PRECISION.get()
}

/// Runs `f` with this precision for every matrix product on this thread, like `jax.default_matmul_precision`.
///
/// The precision applies to [`dot`](crate::NamedArray::dot), to convolutions, to the products inside layers, and to
/// their gradients. You can wrap a single product, the body of a [`jit`](crate::jit), or a call of a jitted function,
/// which is then traced once for each precision. When calls are nested, the innermost one wins.
///
/// ```
/// use axtree::{Precision, prelude::*, with_precision};
///
/// let x = NamedArray::ones([("embed", 8)], DType::F32)?;
/// let one_product = with_precision(Precision::Fast, || x.dot(&x, "embed"))?;
/// assert_eq!(one_product.item::<f32>()?, 8.0);
///
/// let slope = jit(|x: &NamedArray| grad(x, |x| x.dot(x, "embed")));
/// let whole_program = with_precision(Precision::Fast, || slope.call(&x))?;
/// assert_eq!(whole_program.to_vec::<f32>()?, [2.0; 8]);
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn with_precision<R>(precision: Precision, f: impl FnOnce() -> R) -> R {
    /// Restores the outer precision, even after a panic.
    struct RestorePrecision(Precision);
    impl Drop for RestorePrecision {
        fn drop(&mut self) {
            PRECISION.set(self.0);
        }
    }
    let _restore = RestorePrecision(PRECISION.replace(precision));
    f()
}
