//! Tracing a function only to learn the shapes of its results.

use crate::error::Result;
use crate::origin::Origin;
use crate::trace::Trace;
use crate::tree::{Tree, shapes};

/// Returns the tree that `f` would return, with placeholders for leaves, like `jax.eval_shape`. A placeholder has a
/// dtype and axes but no values. Nothing is computed, and no device memory is allocated.
///
/// If `f` updates state from outside through a `&mut`, as an optimizer step does, that state keeps its values.
///
/// ```
/// # use axtree::prelude::*;
/// let huge = eval_shape(|| random::normal(&Key::new(0), [("a", 1 << 20), ("b", 1 << 20)], DType::F32))?;
/// assert!(huge.is_placeholder());
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn eval_shape<T: Tree>(f: impl FnOnce() -> Result<T>) -> Result<T> {
    let _origin = Origin::enter_caller();
    let _trace = Trace::begin_for_shapes()?;
    let mut tree = f()?;
    shapes(&mut tree)?;
    Ok(tree)
}
