//! Trees of named arrays on XLA.

// The derive names this crate by its public path.
extern crate self as axtree;

pub mod arena;
mod array;
mod axis;
pub mod checkpoint;
pub mod devices;
mod dtype;
mod error;
mod host;
#[cfg(feature = "hub")]
pub mod hub;
mod ir;
#[cfg(doctest)]
mod manual;
pub mod nn;
pub mod optim;
mod pjrt;
mod ragged;
pub mod random;
mod resize;
mod runtime;
mod stacked;
#[cfg(feature = "tokens")]
pub mod tokens;
mod transform;
mod tree;

pub use array::Operand;
pub use axis::{Axes, Axis, Names};
/// Derives [`Tree`](trait@Tree) for a struct or an enum that is also `Clone`.
///
/// Each field is a tree, or is marked `#[tree(static)]`. `#[tree(rename = "name")]` sets its
/// segment in paths, and so its name in checkpoints.
pub use axtree_derive::Tree;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use host::HostArray;
pub use ir::NamedArray;
pub use ragged::{Masked, Ragged};
pub use random::Key;
pub use resize::{Fill, ResizeOptions, resize_axis};
pub use stacked::{Stacked, stacked_map, stacked_map_nodes, stacked_zip_map};
pub use transform::{
    Jit, JitFn, Lowered, eval_shape, fold, grad, jit, remat, scan, value_and_grad, value_and_grad_with_aux, vmap,
};
pub use tree::{
    Leaves, Part, Path, Static, Structure, Tolerance, Tree, TreeDisplay, Visitor, VisitorMut, assert_close,
    block_until_ready, cast_floats, combine, find_nodes, map_nodes, partition, tree_flatten, tree_leaves,
    tree_leaves_with_paths, tree_map, tree_map_in_place, tree_map_with_path, tree_structure, tree_unflatten,
    tree_zip_map,
};

/// The names that most programs need: `use axtree::prelude::*`.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::{
        Axis, DType, Fill, Jit, Key, NamedArray, Part, Result, Stacked, Tree, block_until_ready, checkpoint, combine,
        eval_shape, fold, grad, jit, map_nodes, partition, random, resize_axis, scan, stacked_map, stacked_zip_map,
        tree_flatten, tree_leaves, tree_map, tree_unflatten, tree_zip_map, value_and_grad, vmap,
    };
}

/// What generated code needs. It is no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use dyn_clone::clone_trait_object;

    pub use crate::{Result, Static, Tree, Visitor, VisitorMut};
}
