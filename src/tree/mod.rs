//! The [`Tree`] trait, and the functions that work on any tree.

mod age;
mod census;
mod close;
mod display;
mod flatten;
mod impls;
mod map;
mod nodes;
mod part;
mod path;
mod signature;
mod statics;
mod update;
mod visit;
mod walk;
mod zeros;

pub(crate) use age::{Age, follow_moments};
pub(crate) use census::{AxisCensus, common_axis};
pub use close::{Tolerance, assert_close};
pub(crate) use display::human_bytes;
pub use flatten::{
    Structure, block_until_ready, tree_flatten, tree_leaves, tree_leaves_with_paths, tree_structure, tree_unflatten,
};
pub(crate) use flatten::{fill, shapes};
pub(crate) use map::zip_map;
pub use map::{Leaves, cast_floats, tree_map, tree_map_in_place, tree_map_with_path, tree_zip_map};
pub use nodes::{find_nodes, map_nodes};
pub use part::{Part, combine, combine_all, partition, partition_by};
pub use path::Path;
pub(crate) use signature::{LeafMatch, Signature, matching_leaves};
pub use statics::Static;
pub(crate) use update::{may_replace, update};
pub use visit::{Tree, TreeDisplay, Visitor, VisitorMut};
pub(crate) use walk::{Seen, SeenMut, check_depth, copy_of, each_leaf_mut, leaves, leaves_mut, walk, walk_mut};
pub(crate) use zeros::GrowsWithZeros;
