//! What a saved tree becomes: its tensors, their metadata, and the files that they go in.

use std::any::Any;

use serde_json::json;

use super::ages;
use super::leaf::LeafSpans;
use super::settings::settings_of;
use crate::axis::Axis;
use crate::axis_map::pattern::{Pattern, all_layers};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::resize::GrowsWithZeros;
use crate::store::header::{Encoded, HeaderMetadata, MAX_TENSORS, TensorHeader, encode, stored_type};
use crate::store::native::TreeMetadata;
use crate::store::span::Span;
use crate::store::text::quoted;
use crate::trace::NamedArray;
use crate::tree::{Seen, Tree, leaves, walk};

/// The names that transformers gives the weights in a folder.
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Manifest {
    pub metadata: HeaderMetadata,
    /// The tensors of each leaf in turn.
    pub entries: Vec<TensorHeader>,
    pub leaves: Vec<Layered>,
}

/// A leaf, and the order of axes in which its layers follow each other.
pub(super) struct Layered {
    leaf: NamedArray,
    order: Vec<&'static str>,
    pub tensors: usize,
}

impl Layered {
    pub fn spans_hosts(&self) -> bool {
        self.leaf.spans_hosts()
    }

    /// The leaf, with the bytes of its tensors one after another.
    pub fn in_stored_order(self) -> Result<NamedArray> {
        let is_in_order = self.leaf.axes().iter().map(Axis::name).eq(self.order.iter().copied());
        if is_in_order { Ok(self.leaf) } else { self.leaf.rearrange(&self.order[..]) }
    }
}

/// The files of a checkpoint in a folder, by their names.
pub(super) struct Files {
    /// Each holds the next of the entries.
    pub shards: Vec<(String, Encoded)>,
    /// A single shard needs none.
    pub index: Option<(&'static str, String)>,
}

impl Manifest {
    /// Describes `tree`, and waits for its values.
    pub fn of(tree: &dyn Tree) -> Result<Self> {
        let spelled_out = ages::spelled_out(tree)?;
        let tree = spelled_out.as_deref().unwrap_or(tree);
        let (mut description, mut entries, mut layered) = (TreeMetadata::default(), Vec::new(), Vec::new());
        walk(tree, |place, seen| {
            match seen {
                Seen::Node(node, _) if (node as &dyn Any).is::<GrowsWithZeros>() => {
                    let root = Pattern::of_path(place)?.to_string();
                    leaves(node, |below, _| {
                        let parts = [root.clone(), Pattern::of_path(below)?.to_string()];
                        description
                            .zeros
                            .insert(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("."));
                        Ok(())
                    })?;
                }
                Seen::Axis(axis) => {
                    description.sizes.insert(Pattern::of_path(place)?.to_string(), (axis.name().into(), axis.size));
                }
                Seen::Leaf(leaf) if !leaf.is_hole() => {
                    layered.push(describe(place, leaf, &mut description, &mut entries)?)
                }
                _ => {}
            }
            Ok(())
        })?;
        description.settings = settings_of(tree)?;
        let mut metadata = HeaderMetadata::new();
        description.write(&mut metadata);
        Ok(Self { metadata, entries, leaves: layered })
    }

    /// Each leaf with its place among the open `shards` of `files`.
    pub fn placed_in(self, files: &Files, shards: &[Span]) -> Vec<(Layered, LeafSpans)> {
        let headers = files.shards.iter().map(|(_, header)| header).zip(shards);
        let mut tensors =
            headers.flat_map(|(header, file)| header.places.iter().map(|&(start, len)| file.part(start, len)));
        let place = |leaf: Layered| {
            let parts = LeafSpans::new(tensors.by_ref().take(leaf.tensors).collect());
            (leaf, parts)
        };
        self.leaves.into_iter().map(place).collect()
    }

    /// Deals the tensors, in their order, into shards of at most `shard_bytes` of data. A larger tensor has its own.
    pub fn files(&self, shard_bytes: u64) -> Result<Files> {
        let (mut starts, mut filled, mut total) = (vec![0], 0, 0);
        for (index, entry) in self.entries.iter().enumerate() {
            let bytes = entry.bytes().unwrap_or(0);
            if bytes > 0 && filled > 0 && filled + bytes > shard_bytes {
                starts.push(index);
                filled = 0;
            }
            (filled, total) = (filled + bytes, total + bytes);
        }
        let (count, mut shards, mut weight_map) = (starts.len(), Vec::new(), HeaderMetadata::new());
        for (number, &start) in starts.iter().enumerate() {
            let entries = &self.entries[start..starts.get(number + 1).copied().unwrap_or(self.entries.len())];
            let name =
                if count == 1 { SINGLE.into() } else { format!("model-{:05}-of-{count:05}.safetensors", number + 1) };
            for entry in entries {
                let is_new = weight_map.insert(entry.name.clone(), name.as_str().into()).is_none();
                ensure!(is_new, Checkpoint, "two things would be stored under the name {}", quoted(&entry.name));
            }
            shards.push((name, encode(Some(&self.metadata), entries, |index| index)?));
        }
        let index = || format!("{:#}\n", json!({ "metadata": { "total_size": total }, "weight_map": weight_map }));
        Ok(Files { shards, index: (count > 1).then(|| (INDEX, index())) })
    }
}

/// Whether [`Manifest::files`] gives such names.
pub(super) fn is_file_name(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    [SINGLE, INDEX].contains(&name)
        || numbers.is_some_and(|(a, b)| a.parse::<u32>().is_ok() && b.parse::<u32>().is_ok())
}

fn describe(
    place: &crate::tree::Path,
    leaf: &NamedArray,
    description: &mut TreeMetadata,
    entries: &mut Vec<TensorHeader>,
) -> Result<Layered> {
    ensure!(!leaf.is_placeholder(), NoValues, "{} is a shape with no values; load or compute it first", leaf.ty());
    leaf.wait()?;
    let stacks: Vec<Axis> = place.stack_axes().collect();
    let inner = layer_axes(leaf, &stacks)?;
    let (pattern, sizes) = (Pattern::of_path(place)?, stacks.iter().map(Axis::size).collect::<Vec<_>>());
    let tensors: usize = sizes.iter().product();
    ensure!(entries.len() + tensors <= MAX_TENSORS, Checkpoint, "there are more tensors than the limit, {MAX_TENSORS}");
    let (dtype, shape) = (stored_type(leaf.dtype()), inner.iter().map(Axis::size).collect::<Vec<_>>());
    entries.extend(all_layers(&sizes).map(|layers| TensorHeader {
        name: pattern.name(&layers),
        dtype,
        shape: shape.clone(),
    }));
    description.axes.insert(pattern.to_string(), inner.iter().map(|axis| axis.name().into()).collect());
    if leaf.dtype() == DType::Key {
        description.keys.insert(pattern.to_string());
    }
    Ok(Layered { leaf: leaf.clone(), order: stacks.iter().chain(&inner).map(Axis::name).collect(), tensors })
}

/// The axes that one layer of `leaf` has. It must have those of all the `stacks` that it lies in.
pub(super) fn layer_axes(leaf: &NamedArray, stacks: &[Axis]) -> Result<Vec<Axis>> {
    for stack in stacks {
        ensure!(
            leaf.axes().contains(stack),
            Axis,
            "{} is in a stack of {stack}, but does not have that axis",
            leaf.ty()
        );
    }
    Ok(leaf.axes().iter().copied().filter(|axis| !stacks.contains(axis)).collect())
}
