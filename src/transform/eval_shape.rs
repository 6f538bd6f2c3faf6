//! Tracing for shapes alone.

use crate::error::Result;
use crate::origin::Origin;
use crate::trace::Trace;
use crate::tree::{Tree, shapes};

/// The shapes of what `f` returns, as a tree of placeholders. Nothing is computed or allocated on a
/// device. State from outside that `f` updates through a `&mut` keeps its values.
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
