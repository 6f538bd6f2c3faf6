//! Trees of named arrays on XLA.
//!
//! [`#[derive(Tree)]`](derive@Tree) makes your struct a tree, like a pytree in JAX: you can map over it, differentiate
//! with respect to it, resize it and save it. Its leaves are [`NamedArray`]s, which have named axes and are stored on a
//! CPU, GPU or TPU.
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
//! | topic | start with |
//! |---|---|
//! | arrays | [`NamedArray`], [`HostArray`], [`random`], [`linalg`] |
//! | trees | [`Tree`](trait@Tree), [`tree_map`], [`tree_flatten`], [`partition`], [`Stacked`], [`resize_axis`] |
//! | transforms | [`jit`], [`vmap`], [`scan`], [`cond`], [`while_loop`], [`grad`], [`jvp`], [`eval_shape`] |
//! | models and training | [`nn`], [`optim`], [`checkpoint`], [`devices`] |
//! | printing and checking values inside `jit` | [`debug`] |
//! | variable-length lists, and trees packed into flat buffers | [`Ragged`], [`arena`] |
//!
//! | Cargo feature | adds |
//! |---|---|
//! | `hub` | downloading models by their Hugging Face id |
//! | `tokens` | adding and trimming tokens, and trigger words |
//! | `cli` (the default) | the `axtree` command, and both features above |
//! | `ndarray` | conversions to and from the `ndarray` crate |
//! | `npy` | reading and writing NumPy's files |
//!
//! The manual is in the package's `docs` folder.

// Derived code refers to `::axtree`, which must also resolve inside this crate.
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
/// Derives [`Tree`](trait@Tree) for a struct or an enum, which must also be `Clone`. See the example of the trait.
///
/// Every field must either be a tree or be marked `#[tree(static)]`.
///
/// | attribute | goes on | effect |
/// |---|---|---|
/// | `#[tree(static)]` | a field | Marks a setting that holds no arrays. See [`Static`]. |
/// | `#[tree(rename = "name")]` | a field | Sets the field's path segment, and therefore its name in checkpoints. |
/// | `#[tree(crate = "path")]` | the type | Gives the path of this crate, if you renamed or re-exported it. |
/// | `#[tree(bound = "T: Tree + Clone")]` | the type, a variant or a field | Replaces the inferred bounds. |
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

/// Items that generated code, the `axtree` command and the tests need. They are not part of the public API, and neither
/// are methods marked `#[doc(hidden)]`.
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
