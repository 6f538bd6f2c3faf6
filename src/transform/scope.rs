//! Naming parts of a program for profiles and dumps.

use crate::axis::Name;
use crate::origin::Origin;

/// Runs `f`, and labels the operations that it records and their gradients with `name`, like `jax.named_scope`. The
/// labels appear in XLA's profiles and dumps. Scopes nest, as in `block/attention/dot_general`.
///
/// Names are not part of the cache key. Programs that differ only in their names are compiled once, with the names of
/// the first.
///
/// ```
/// # use axtree::{named_scope, prelude::*};
/// let activate = jit(|x: &NamedArray| named_scope("mlp", || x.tanh()));
/// assert!(activate.lower(&NamedArray::scalar(1.0f32))?.stablehlo()?.contains("mlp/tanh"));
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn named_scope<R>(name: &str, f: impl FnOnce() -> R) -> R {
    let outer = Origin::current();
    let path = outer.scope.map_or_else(|| Name::new(name), |scope| Name::new(&format!("{scope}/{name}")));
    let _origin = Origin { scope: Some(path.as_str()), ..outer }.enter();
    f()
}
