//! Loading a checkpoint with no template.

use std::collections::BTreeMap;
use std::path::Path;

use super::leaf::{LeafSpans, UnreadLeaves};
use crate::axis::{Axis, Type};
use crate::axis_map::pattern::Pattern;
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::store::header::{TensorHeader, leaf_type};
use crate::store::native::TreeMetadata;
use crate::store::text::quoted;
use crate::store::weights::Weights;
use crate::trace::NamedArray;

/// All tensors of any safetensors file, or folder of shards, by their names.
///
/// The axes have the names that [`save`](super::save) recorded, and are otherwise `dim0`, `dim1` and so on. The map is
/// a tree, which saves under the same names.
pub fn load_all(path: impl AsRef<Path>) -> Result<BTreeMap<String, NamedArray>> {
    read(path.as_ref()).map_err(|error| error.context("checkpoint::load_all"))
}

fn read(path: &Path) -> Result<BTreeMap<String, NamedArray>> {
    let weights = Weights::open(path)?;
    let description = TreeMetadata::of(&weights)?.unwrap_or_default();
    let mut stacked = Vec::new();
    for text in description.axes.keys() {
        let pattern = Pattern::parse(text)?;
        stacked.extend((pattern.stack_axes().count() > 0).then_some((pattern, text)));
    }
    let mut arrays = Vec::new();
    for TensorHeader { name, dtype, shape } in weights.tensors().map(|tensor| &tensor.entry) {
        let in_stack = stacked.iter().find(|(pattern, _)| pattern.matches(name).is_some());
        let leaf = in_stack.map_or_else(|| Pattern::literal(name).to_string(), |(_, text)| text.to_string());
        let dtype = match leaf_type(*dtype) {
            Some(DType::U64) if description.keys.contains(&leaf) => DType::Key,
            known => known.ok_or_else(|| err!(Checkpoint, "{} is {dtype}, which no array can hold", quoted(name)))?,
        };
        let recorded = description.axes.get(&leaf).filter(|names| names.len() == shape.len());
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
