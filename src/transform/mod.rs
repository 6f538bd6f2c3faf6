//! Transforms of functions: trees go in and come out, and flat graphs do the work below.

mod claims;
mod eval_shape;
mod grad;
mod jit;
mod jit_signatures;
mod leaves;
mod scan;
mod vmap;

pub use eval_shape::eval_shape;
pub use grad::{grad, remat, value_and_grad, value_and_grad_with_aux};
pub use jit::{Jit, JitFn, Lowered, jit, primitives_of};
pub(crate) use leaves::{fused_tree, holes_with, holes_without, with_leaves};
pub(crate) use scan::{check_layered, scan_along};
pub use scan::{fold, scan};
pub use vmap::vmap;
pub(crate) use vmap::{map_arrays, vmap_along};
