//! Function transforms. Each one flattens trees into lists of arrays, traces a graph over those, and rebuilds trees
//! from the outputs.

mod branch;
mod cost;
mod derivatives;
mod eval_shape;
mod grad;
mod jit;
mod jit_signatures;
mod leaves;
mod lowered;
mod remat;
mod scan;
mod scope;
mod trace_locks;
mod vmap;

pub use branch::{cond, switch, while_loop};
pub use cost::Cost;
pub use derivatives::{Pullback, custom_vjp, jvp, vjp};
pub use eval_shape::eval_shape;
pub use grad::{grad, value_and_grad, value_and_grad_with_aux};
pub use jit::{Jit, JitFn, jit};
pub(crate) use leaves::{fused_tree, holes_with, holes_without, with_leaves};
pub use lowered::{Lowered, for_tests, primitives_of};
pub use remat::{remat, remat_with};
pub use scan::{LoopOptions, fold, scan, scan_with};
pub(crate) use scan::{check_layered, scan_along};
pub use scope::named_scope;
pub(crate) use vmap::map_arrays;
pub use vmap::{vmap, vmap_along};
