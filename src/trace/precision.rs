//! The precision that products get when they are recorded on this thread.

use std::cell::Cell;

use crate::ir::Precision;

thread_local! {
    static PRECISION: Cell<Precision> = const { Cell::new(Precision::Full) };
}

pub(crate) fn current_precision() -> Precision {
    PRECISION.get()
}

/// Runs `f`, and gives this precision to each product that it makes on this thread: those of
/// [`dot`](crate::NamedArray::dot), convolutions, those inside layers, and their gradients.
///
/// It can wrap one product, the body of a [`jit`](crate::jit), or a call of one, which is then traced
/// once for each precision. The innermost choice wins.
///
/// ```
/// use axtree::{Precision, prelude::*, with_precision};
///
/// let x = NamedArray::ones([("embed", 8)], DType::F32)?;
/// let one_product = with_precision(Precision::Fast, || x.dot(&x, "embed"))?;
///
/// let slope = jit(|x: &NamedArray| grad(x, |x| x.dot(x, "embed")));
/// let whole_program = with_precision(Precision::Fast, || slope.call(&x))?;
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn with_precision<R>(precision: Precision, f: impl FnOnce() -> R) -> R {
    /// Puts the outer choice back, after a panic too.
    struct RestorePrecision(Precision);
    impl Drop for RestorePrecision {
        fn drop(&mut self) {
            PRECISION.set(self.0);
        }
    }
    let _restore = RestorePrecision(PRECISION.replace(precision));
    f()
}
