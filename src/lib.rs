//! Trees of named arrays on XLA.
//!
//! [`#[derive(Tree)]`](derive@Tree) makes your structs traversable. Their leaves are
//! [`NamedArray`]s, whose axes have names, in XLA's memory on a CPU, GPU or TPU.
//!
//! ```
//! use axtree::prelude::*;
//!
//! #[derive(Clone, Tree)]
//! struct Lm {
//!     vocab: Axis,
//!     table: NamedArray,
//! }
//!
//! let vocab = Axis::new("vocab", 100);
//! let model = Lm { vocab, table: random::normal(&Key::new(0), [vocab, Axis::new("embed", 8)], DType::F32)? };
//! let halved = tree_map(&model, |x| x * 0.5)?;
//! assert_eq!(resize_axis(&halved, "vocab", 128, Fill::mean())?.vocab.size(), 128);
//! # Ok::<(), axtree::Error>(())
//! ```
//!
//! | for | see |
//! |---|---|
//! | arrays | [`NamedArray`], [`HostArray`], [`random`], [`linalg`] |
//! | trees | [`Tree`](trait@Tree), [`tree_map`], [`tree_flatten`], [`partition`], [`Stacked`], [`resize_axis`] |
//! | transforms | [`jit`], [`vmap`], [`scan`], [`cond`], [`while_loop`], [`grad`], [`jvp`], [`eval_shape`] |
//! | models | [`nn`], [`optim`], [`checkpoint`], [`devices`] |
//! | seeing inside `jit` | [`debug`] |
//! | other layouts | [`Ragged`], [`arena`] |
//!
//! The feature `hub` adds models by their Hugging Face id, and `tokens` adds tokens and trigger
//! words. The default, `cli`, has both and the `axtree` command. `ndarray` adds conversions from and
//! to that crate, and `npy` NumPy's files. The manual is in the package's `docs` folder.

// The derive names this crate by its public path.
extern crate self as axtree;

mod adapter;
pub mod arena;
mod array;
mod axis;
mod axis_map;
pub mod checkpoint;
mod data;
pub mod debug;
pub mod devices;
mod dtype;
mod effects;
mod error;
mod exec;
mod float8;
mod folder;
mod host;
#[cfg(feature = "hub")]
pub mod hub;
mod ir;
mod job;
mod layers;
pub mod linalg;
#[cfg(doctest)]
mod manual;
pub mod nn;
pub mod optim;
mod origin;
mod pjrt;
mod ragged;
pub mod random;
mod resize;
mod runtime;
mod stablehlo;
mod stacked;
mod store;
mod surgery;
#[cfg(feature = "tokens")]
pub mod tokens;
mod trace;
mod transform;
mod tree;

pub use array::{Chain, Operand, PerAxis, WindowOptions};
pub use axis::{Axes, Axis, Names};
/// Derives [`Tree`](trait@Tree) for a struct or an enum that is also `Clone`.
///
/// Each field is a tree, or is marked `#[tree(static)]`. `#[tree(rename = "name")]` sets its
/// segment in paths, and so its name in checkpoints.
///
/// On the type, `#[tree(crate = "path")]` says where this crate is, if it is renamed or re-exported.
/// On the type, a variant or a field, `#[tree(bound = "T: Tree + Clone")]` replaces the bounds that
/// the derive would put on those fields.
pub use axtree_derive::Tree;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use host::HostArray;
pub use ir::{Precision, RematPolicy};
pub use layers::Layers;
pub use ragged::{Masked, Ragged};
pub use random::Key;
pub use resize::{Fill, ResizeOptions, resize_axis};
pub use stacked::{Stacked, stacked_map, stacked_map_nodes, stacked_zip_map};
pub use trace::{NamedArray, with_precision};
pub use transform::{
    Cost, Jit, JitFn, LoopOptions, Lowered, Pullback, cond, custom_vjp, eval_shape, fold, grad, jit, jvp, named_scope,
    remat, remat_with, scan, scan_with, switch, value_and_grad, value_and_grad_with_aux, vjp, vmap, vmap_along,
    while_loop,
};
pub use tree::{
    Leaves, Part, Path, Static, Structure, Tolerance, Tree, TreeDisplay, Visitor, VisitorMut, assert_close,
    block_until_ready, cast_floats, combine, combine_all, find_nodes, map_nodes, partition, partition_by, tree_flatten,
    tree_leaves, tree_leaves_with_paths, tree_map, tree_map_in_place, tree_map_with_path, tree_structure,
    tree_unflatten, tree_zip_map,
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

/// What generated code, the `axtree` command and the tests need. It is no part of the API, and neither are the
/// methods marked `#[doc(hidden)]`.
#[doc(hidden)]
pub mod __private {
    pub use dyn_clone::clone_trait_object;

    pub use crate::axis_map::outline::{AxisOutline, Growth, Outline};
    pub use crate::error::Remedy;
    pub use crate::ir::all_primitives;
    #[cfg(feature = "tokens")]
    pub use crate::tokens::add::parse_list_with_texts;
    pub use crate::transform::for_tests::{compile_fused, fused_stablehlo, run_as_for_cuda};
    pub use crate::transform::primitives_of;
    pub use crate::{Result, Static, Tree, Visitor, VisitorMut};
}
