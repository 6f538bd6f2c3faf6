//! Loading a checkpoint without a template.

use std::collections::BTreeMap;
use std::path::Path;

use super::leaf::{LeafSpans, UnreadLeaves};
use crate::axis::{Axis, Type};
use crate::axis_map::pattern::Pattern;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::store::header::{TensorHeader, leaf_type};
use crate::store::native::TreeMetadata;
use crate::store::text::quoted;
use crate::store::weights::Weights;
use crate::trace::NamedArray;

/// Loads every tensor of a safetensors file or a folder of shards, keyed by its name.
///
/// The axes have the names that [`save`](super::save) recorded. In a file from another program they are called `dim0`,
/// `dim1` and so on. The returned map is a tree, and saving it writes the same tensor names.
///
/// ```
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("weights.safetensors");
/// checkpoint::save(&vec![NamedArray::from_slice(&[1.0f32, 2.0], [("embed", 2)])?], &path)?;
/// let tensors = checkpoint::load_all(&path)?;
/// assert_eq!(tensors["0"].axes(), [Axis::new("embed", 2)]);
/// assert_eq!(tensors["0"].to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the file is not a valid checkpoint, or has a tensor whose dtype
///   arrays do not support.
/// - [`Io`](crate::ErrorKind::Io) if a file cannot be read, or changes while it is being read.
pub fn load_all(path: impl AsRef<Path>) -> Result<BTreeMap<String, NamedArray>> {
    read(path.as_ref()).map_err(|error| error.context("checkpoint::load_all"))
}

fn read(path: &Path) -> Result<BTreeMap<String, NamedArray>> {
    let weights = Weights::open(path)?;
    let metadata = TreeMetadata::of(&weights)?.unwrap_or_default();
    let mut stack_patterns = Vec::new();
    for text in metadata.axes.keys() {
        let pattern = Pattern::parse(text)?;
        if pattern.stack_axes().count() > 0 {
            stack_patterns.push((pattern, text));
        }
    }
    let mut arrays = Vec::new();
    for TensorHeader { name, dtype, shape } in weights.tensors().map(|tensor| &tensor.entry) {
        let in_stack = stack_patterns.iter().find(|(pattern, _)| pattern.matches(name).is_some());
        let leaf_pattern = in_stack.map_or_else(|| Pattern::literal(name).to_string(), |(_, text)| text.to_string());
        let dtype = match leaf_type(*dtype) {
            Some(DType::U64) if metadata.keys.contains(&leaf_pattern) => DType::Key,
            Some(supported) => supported,
            None => bail!(Checkpoint, "{} is {dtype}, a dtype that axtree's arrays do not support", quoted(name)),
        };
        let recorded = metadata.axes.get(&leaf_pattern).filter(|names| names.len() == shape.len());
        let axis = |(dim, &size): (usize, &usize)| match recorded {
            Some(names) => Axis::new(&names[dim], size),
            None => Axis::new(&format!("dim{dim}"), size),
        };
        let ty = Type::new(shape.iter().enumerate().map(axis), dtype).map_err(|error| error.at(name))?;
        arrays.push((name.clone(), NamedArray::from_type(ty)));
    }

    let mut pending = UnreadLeaves::default();
    for ((name, array), tensor) in arrays.iter_mut().zip(weights.tensors()) {
        let ty = array.ty().clone();
        pending.add_stored(array, name, &ty, None, LeafSpans::new(vec![tensor.data.clone()]))?;
    }
    pending.read()?;
    weights.check_unchanged().map(|()| arrays.into_iter().collect())
}
