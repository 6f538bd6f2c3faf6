//! Planning a save: the tensors that a tree becomes, their metadata, and the files that hold them.

use std::any::Any;

use serde_json::json;

use super::ages;
use super::leaf::LeafSpans;
use super::settings::settings_of;
use crate::axis::Axis;
use crate::axis_map::pattern::{Pattern, all_layers};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::store::header::{Encoded, HeaderMetadata, MAX_TENSORS, TensorHeader, encode, stored_type};
use crate::store::native::TreeMetadata;
use crate::store::span::Span;
use crate::store::text::quoted;
use crate::trace::NamedArray;
use crate::tree::{GrowsWithZeros, Seen, Tree, leaves, walk};

/// The names that transformers gives the weights in a folder.
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Everything that saving a tree writes.
pub(super) struct Manifest {
    pub metadata: HeaderMetadata,
    /// The tensors of all leaves, in the order of `leaves`.
    pub entries: Vec<TensorHeader>,
    pub leaves: Vec<SavedLeaf>,
}

/// A leaf that is being saved. It becomes one tensor for each layer of the stacks that contain it.
pub(super) struct SavedLeaf {
    leaf: NamedArray,
    /// The axis order in the file: the stack axes first, then the axes of one layer.
    order: Vec<&'static str>,
    /// The number of tensors that the leaf becomes.
    pub tensors: usize,
}

impl SavedLeaf {
    pub fn spans_hosts(&self) -> bool {
        self.leaf.spans_hosts()
    }

    /// The leaf, transposed so that its row-major bytes are the bytes of its tensors, one after another.
    pub fn in_stored_order(self) -> Result<NamedArray> {
        let is_in_order = self.leaf.axes().iter().map(Axis::name).eq(self.order.iter().copied());
        if is_in_order { Ok(self.leaf) } else { self.leaf.rearrange(&self.order[..]) }
    }
}

/// The names and headers of a checkpoint's files.
pub(super) struct EncodedFiles {
    /// The name and header of each shard. The shards hold the manifest's entries in order.
    pub shards: Vec<(String, Encoded)>,
    /// The name and text of the index. A single shard needs no index.
    pub index: Option<(&'static str, String)>,
}

impl Manifest {
    /// Describes `tree`, and waits until its values have been computed.
    pub fn of(tree: &dyn Tree) -> Result<Self> {
        let with_all_counts = ages::with_all_counts(tree)?;
        let tree = with_all_counts.as_deref().unwrap_or(tree);
        let (mut tree_metadata, mut entries, mut saved_leaves) = (TreeMetadata::default(), Vec::new(), Vec::new());
        walk(tree, |leaf_path, seen| {
            match seen {
                Seen::Node(node, _) if (node as &dyn Any).is::<GrowsWithZeros>() => {
                    let root = Pattern::of_path(leaf_path)?.to_string();
                    leaves(node, |inner_path, _| {
                        let segments = [root.clone(), Pattern::of_path(inner_path)?.to_string()];
                        let segments: Vec<_> = segments.into_iter().filter(|segment| !segment.is_empty()).collect();
                        tree_metadata.zeros.insert(segments.join("."));
                        Ok(())
                    })?;
                }
                Seen::Axis(axis) => {
                    tree_metadata
                        .sizes
                        .insert(Pattern::of_path(leaf_path)?.to_string(), (axis.name().into(), axis.size));
                }
                Seen::Leaf(leaf) if !leaf.is_hole() => {
                    saved_leaves.push(describe(leaf_path, leaf, &mut tree_metadata, &mut entries)?)
                }
                _ => {}
            }
            Ok(())
        })?;
        tree_metadata.settings = settings_of(tree)?;
        let mut metadata = HeaderMetadata::new();
        tree_metadata.write(&mut metadata);
        Ok(Self { metadata, entries, leaves: saved_leaves })
    }

    /// Pairs each leaf with its byte ranges in `shards`, which are the open shard files of `files`.
    pub fn placed_in(self, files: &EncodedFiles, shards: &[Span]) -> Vec<(SavedLeaf, LeafSpans)> {
        let headers = files.shards.iter().map(|(_, header)| header).zip(shards);
        let mut tensors =
            headers.flat_map(|(header, file)| header.places.iter().map(|&(start, len)| file.part(start, len)));
        let with_spans = |leaf: SavedLeaf| {
            let spans = LeafSpans::new(tensors.by_ref().take(leaf.tensors).collect());
            (leaf, spans)
        };
        self.leaves.into_iter().map(with_spans).collect()
    }

    /// Distributes the tensors, in order, over shards of at most `shard_bytes` of data. A larger tensor gets a shard to
    /// itself.
    pub fn files(&self, shard_bytes: u64) -> Result<EncodedFiles> {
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
                ensure!(
                    is_new,
                    Checkpoint,
                    "two entries would be stored under the name {}; rename one of them",
                    quoted(&entry.name)
                );
            }
            shards.push((name, encode(Some(&self.metadata), entries, |index| index)?));
        }
        let index = || format!("{:#}\n", json!({ "metadata": { "total_size": total }, "weight_map": weight_map }));
        Ok(EncodedFiles { shards, index: (count > 1).then(|| (INDEX, index())) })
    }
}

/// Whether `name` is one of the file names that [`Manifest::files`] produces.
pub(super) fn is_checkpoint_file(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    [SINGLE, INDEX].contains(&name)
        || numbers.is_some_and(|(number, count)| number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok())
}

/// Adds a leaf's tensors to `entries`, and its axis names to the metadata.
fn describe(
    leaf_path: &crate::tree::Path,
    leaf: &NamedArray,
    tree_metadata: &mut TreeMetadata,
    entries: &mut Vec<TensorHeader>,
) -> Result<SavedLeaf> {
    ensure!(
        !leaf.is_placeholder(),
        NoValues,
        "{} is a shape with no values, so it cannot be saved; load or compute it first",
        leaf.ty()
    );
    leaf.wait()?;
    let stacks: Vec<Axis> = leaf_path.stack_axes().collect();
    let inner = layer_axes(leaf, &stacks)?;
    let (pattern, sizes) = (Pattern::of_path(leaf_path)?, stacks.iter().map(Axis::size).collect::<Vec<_>>());
    let tensors: usize = sizes.iter().product();
    ensure!(
        entries.len() + tensors <= MAX_TENSORS,
        Checkpoint,
        "the tree has more tensors than the limit, {MAX_TENSORS}"
    );
    let (dtype, shape) = (stored_type(leaf.dtype()), inner.iter().map(Axis::size).collect::<Vec<_>>());
    entries.extend(all_layers(&sizes).map(|layers| TensorHeader {
        name: pattern.name(&layers),
        dtype,
        shape: shape.clone(),
    }));
    tree_metadata.axes.insert(pattern.to_string(), inner.iter().map(|axis| axis.name().into()).collect());
    if leaf.dtype() == DType::Key {
        tree_metadata.keys.insert(pattern.to_string());
    }
    Ok(SavedLeaf { leaf: leaf.clone(), order: stacks.iter().chain(&inner).map(Axis::name).collect(), tensors })
}

/// The axes of one layer of `leaf`. It fails unless the leaf has the axis of each of the `stacks` that contain it.
pub(super) fn layer_axes(leaf: &NamedArray, stacks: &[Axis]) -> Result<Vec<Axis>> {
    for stack in stacks {
        ensure!(
            leaf.axes().contains(stack),
            Axis,
            "{} is in a stack of {stack}, but does not have that axis; every leaf in a `Stacked` must have the \
             stack's axis",
            leaf.ty()
        );
    }
    Ok(leaf.axes().iter().copied().filter(|axis| !stacks.contains(axis)).collect())
}
