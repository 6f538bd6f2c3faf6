//! Loading a checkpoint into the structure of a template.

use std::collections::HashMap;
use std::path::Path;

use super::across_hosts::{agree_on_load, agree_on_values};
use super::ages;
use super::leaf::{LeafSpans, UnreadLeaves};
use super::manifest::layer_axes;
use super::matcher::{Mismatch, TensorMatcher};
use super::settings::warn_of_changes;
use super::slabs::io_placement;
use crate::axis::{Axis, Type};
use crate::axis_map::pattern::Pattern;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::runtime::Constraint;
use crate::store::header::{TensorHeader, leaf_type};
use crate::store::native::TreeMetadata;
use crate::store::text::{Plain, quoted};
use crate::store::weights::Weights;
use crate::trace::NamedArray;
use crate::tree::{SeenMut, Tree, copy_of, leaves, walk_mut};

/// Options that let [`load_with`] accept some differences between the template and the checkpoint. See its example.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub(super) ignore_unused: bool,
    pub(super) keep_missing: bool,
    pub(super) cast_floats: bool,
}

impl LoadOptions {
    /// The strict defaults that [`load`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows the checkpoint to hold tensors that the template has no leaf for.
    #[must_use]
    pub fn ignore_unused(mut self) -> Self {
        self.ignore_unused = true;
        self
    }

    /// Keeps the template's values for leaves that the checkpoint lacks. A leaf that has only a shape must still be in
    /// the checkpoint.
    #[must_use]
    pub fn keep_missing(mut self) -> Self {
        self.keep_missing = true;
        self
    }

    /// Casts stored floats to the float dtype of the template's leaf.
    #[must_use]
    pub fn cast_floats(mut self) -> Self {
        self.cast_floats = true;
        self
    }
}

/// Returns a copy of `template` that holds the values of a checkpoint: a safetensors file, or a folder of shards.
///
/// The template gives the tree structure, the dtypes, and the names and order of the axes. It needs no values, so it
/// can come from [`eval_shape`](crate::eval_shape). The checkpoint gives the sizes, including those of [`Axis`] fields
/// and the lengths of stacks, so a resized checkpoint loads into the old template. If the file does not record axis
/// names, its shapes must equal the template's.
///
/// Each leaf is placed on the same devices as the template's leaf, and is read shard by shard if that leaf is
/// [sharded](crate::devices::shard). See the example of the [module](super).
///
/// # Errors
///
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the file is not a valid checkpoint, or does not match the
///   template. A single error lists all missing, unused and mismatched tensors, before any values are read.
/// - [`Io`](crate::ErrorKind::Io) if a file cannot be read, or changes while it is being read.
pub fn load<T: Tree>(template: &T, path: impl AsRef<Path>) -> Result<T> {
    load_with(template, path, &LoadOptions::new())
}

/// Like [`load`], with [`LoadOptions`] that accept some differences. It fails in the same ways.
///
/// ```
/// use axtree::checkpoint::{LoadOptions, load_with};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("weights.safetensors");
/// let weight = NamedArray::from_slice(&[1.0f32, 2.0], [("embed", 2)])?;
/// checkpoint::save(&vec![weight.clone(), weight], &path)?;
///
/// // This template has one leaf instead of two, and another dtype.
/// let template = vec![NamedArray::placeholder([("embed", 2)], DType::F64)?];
/// assert!(checkpoint::load(&template, &path).is_err());
/// let loaded = load_with(&template, &path, &LoadOptions::new().ignore_unused().cast_floats())?;
/// assert_eq!(loaded[0].to_vec::<f64>()?, [1.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn load_with<T: Tree>(template: &T, path: impl AsRef<Path>, options: &LoadOptions) -> Result<T> {
    let mut tree = copy_of(template)?;
    fill(&mut tree, path.as_ref(), options).map_err(|error| error.context("checkpoint::load"))?;
    Ok(tree)
}

/// The type that a leaf has in the checkpoint, and the byte ranges that hold it.
struct StoredLeaf {
    ty: Type,
    spans: LeafSpans,
}

/// Finds the leaves of a template in a checkpoint, whose axis sizes may differ from the template's.
struct Loader<'a> {
    matcher: TensorMatcher<'a>,
    metadata: Option<TreeMetadata>,
    options: &'a LoadOptions,
    /// The size that each of the template's axes has in the file, or `None` if it has different sizes in different
    /// leaves.
    sizes: HashMap<Axis, Option<usize>>,
}

/// Replaces the leaves and `Axis` fields of `tree` with those of the checkpoint at `path`.
fn fill(tree: &mut dyn Tree, path: &Path, options: &LoadOptions) -> Result<()> {
    let job = agree_on_load(tree, path)?;
    let weights = Weights::open(path)?;
    if let Some(member) = job {
        agree_on_values(member, &weights, path)?;
    }
    let (matcher, metadata) = (TensorMatcher::new(&weights, HashMap::new()), TreeMetadata::of(&weights)?);
    ages::match_stored_counts(tree, metadata.as_ref())?;
    let mut loader = Loader { matcher, metadata, options, sizes: HashMap::new() };
    let mut stored_leaves = Vec::new();
    leaves(tree, |leaf_path, leaf| loader.find(leaf_path, leaf).map(|leaf| stored_leaves.push(leaf)))?;
    let unused = weights.tensors().filter(|tensor| !options.ignore_unused && !loader.matcher.is_used(tensor));
    let unused: Vec<String> = unused.map(|tensor| quoted(&tensor.entry.name)).collect();
    loader.matcher.note(Mismatch::Unused, unused);
    loader.matcher.check("template")?;
    if let Some(metadata) = &loader.metadata {
        warn_of_changes(tree, &metadata.settings, path)?;
    }

    let (mut stored_leaves, mut pending) = (stored_leaves.into_iter(), UnreadLeaves::default());
    walk_mut(tree, |leaf_path, seen| {
        match seen {
            SeenMut::Axis(axis) => {
                let pattern = Pattern::of_path(leaf_path)?.to_string();
                *axis = loader.recorded_axis(&pattern, *axis).unwrap_or(loader.resized_axis(*axis));
            }
            SeenMut::Leaf(hole) if hole.is_hole() => *hole = NamedArray::hole(loader.resized_type(hole.ty())?),
            SeenMut::Leaf(leaf) => match stored_leaves.next().flatten() {
                Some(stored) => read_leaf(leaf, leaf_path, stored, &mut pending)?,
                None => {
                    let ty = loader.resized_type(leaf.ty())?;
                    ensure!(
                        ty == *leaf.ty(),
                        Checkpoint,
                        "the checkpoint lacks this leaf, and the template's {leaf:?} cannot be kept, because the \
                         checkpoint's sizes require {ty}; resize the template first"
                    );
                }
            },
            SeenMut::Node(..) => {}
        }
        Ok(())
    })?;
    pending.read()?;
    ages::simplify(tree)?;
    weights.check_unchanged()
}

/// Reads one leaf. If it is stored exactly as the template needs it, the read is only added to `pending`. Otherwise it
/// is read now, and then resharded, transposed or cast.
fn read_leaf<'a>(
    leaf: &'a mut NamedArray,
    leaf_path: &crate::tree::Path,
    StoredLeaf { ty, spans }: StoredLeaf,
    pending: &mut UnreadLeaves<'a>,
) -> Result<()> {
    let placement =
        leaf.placement().map(|placement| Constraint::of(leaf.ty(), placement).placement(&ty)).transpose()?;
    let read_placement = placement.map(|placement| io_placement(&ty, placement));
    if read_placement == placement && ty.dtype() == leaf.dtype() && ty.names().eq(leaf.ty().names()) {
        return pending.add_stored(leaf, leaf_path, &ty, placement, spans);
    }
    let (mut stored, mut single_read) = (leaf.clone(), UnreadLeaves::default());
    single_read.add_stored(&mut stored, "", &ty, read_placement, spans)?;
    single_read.read()?;
    if let Some(placement) = placement {
        stored = stored.sharded(Constraint::of(&ty, placement))?;
    }
    *leaf = convert_to_template(stored, leaf.ty())?;
    Ok(())
}

/// Transposes and casts a loaded leaf to the axis order and the dtype of the template.
fn convert_to_template(mut leaf: NamedArray, template: &Type) -> Result<NamedArray> {
    if !leaf.ty().names().eq(template.names()) {
        leaf = leaf.rearrange(&template.axes().iter().map(Axis::name).collect::<Vec<_>>()[..])?;
    }
    if leaf.dtype() != template.dtype() {
        leaf = leaf.cast(template.dtype())?;
    }
    // Waiting ensures that the stored form is freed before the next leaf is read.
    leaf.wait().map(|()| leaf)
}

impl Loader<'_> {
    /// `axis` with the size that the file records for the stack or the field at `pattern`.
    fn recorded_axis(&self, pattern: &str, axis: Axis) -> Option<Axis> {
        let (name, size) = self.metadata.as_ref()?.sizes.get(pattern)?;
        (name == axis.name()).then(|| axis.name.sized(*size))
    }

    /// `axis` with the size that it has in the file's tensors, if they all agree on one.
    fn resized_axis(&self, axis: Axis) -> Axis {
        self.sizes.get(&axis).copied().flatten().map_or(axis, |size| axis.name.sized(size))
    }

    fn resized_type(&self, ty: &Type) -> Result<Type> {
        Type::new(ty.axes().iter().map(|&axis| self.resized_axis(axis)), ty.dtype())
    }

    /// Finds the tensors of a leaf. It returns `None` if they are missing or do not match, and records why in the
    /// matcher.
    fn find(&mut self, leaf_path: &crate::tree::Path, leaf: &NamedArray) -> Result<Option<StoredLeaf>> {
        let (pattern, mut stacks) = (Pattern::of_path(leaf_path)?, leaf_path.stack_axes().collect::<Vec<_>>());
        let axes_of_layer = layer_axes(leaf, &stacks)?;
        for (depth, stack) in stacks.iter_mut().enumerate() {
            *stack = self.recorded_axis(&pattern.stack_at(depth).to_string(), *stack).unwrap_or(*stack);
        }
        let optional = self.options.keep_missing && !leaf.is_placeholder();
        let matched = self.matcher.find(leaf_path, &stacks, optional, |name| vec![name.into()])?;
        if !matched.is_complete {
            return Ok(None);
        }
        let tensors: Vec<_> = matched.layers.into_iter().flat_map(|layer| layer.tensors).collect();
        let mut layer = Type::new(axes_of_layer, leaf.dtype())?;
        if let Some(first) = tensors.first().map(|tensor| &tensor.entry) {
            let differing =
                tensors.iter().find(|tensor| (tensor.entry.dtype, &tensor.entry.shape) != (first.dtype, &first.shape));
            let stored = match differing {
                Some(tensor) => Err(format!(
                    "not of the same dtype and shape as {}, another layer of its stack",
                    quoted(&tensor.entry.name)
                )),
                None => self.stored_type(&pattern.to_string(), first, &layer),
            };
            match stored {
                Ok(stored) => layer = stored,
                Err(difference) => {
                    self.matcher.note(Mismatch::Mismatched, [format!("{} is {difference}", quoted(&first.name))]);
                    return Ok(None);
                }
            }
        }
        let ty = Type::new(stacks.iter().chain(layer.axes()).copied(), layer.dtype())?;
        for &axis in leaf.axes() {
            let size = ty.axis(axis.name())?.size;
            self.sizes
                .entry(axis)
                .and_modify(|earlier_size| *earlier_size = earlier_size.filter(|&earlier_size| earlier_size == size))
                .or_insert(Some(size));
        }
        Ok(Some(StoredLeaf { ty, spans: LeafSpans::new(tensors.iter().map(|tensor| tensor.data.clone()).collect()) }))
    }

    /// The type of the stored tensor if it can be loaded into a leaf of type `wanted`. Otherwise, the text that
    /// describes the difference.
    fn stored_type(&self, pattern: &str, entry: &TensorHeader, wanted: &Type) -> Result<Type, String> {
        let names = self.metadata.as_ref().and_then(|metadata| metadata.axes.get(pattern));
        let is_key = self.metadata.as_ref().map_or(wanted.dtype() == DType::Key, |saved| saved.keys.contains(pattern));
        let dtype = leaf_type(entry.dtype).map(|dtype| if is_key && dtype == DType::U64 { DType::Key } else { dtype });
        let axes: Vec<Axis> = match names {
            Some(names) => names.iter().zip(&entry.shape).map(|(name, &size)| Axis::new(name, size)).collect(),
            None => wanted.axes().to_vec(),
        };
        let has_stored_shape = axes.iter().map(Axis::size).eq(entry.shape.iter().copied());
        let stored = dtype.filter(|_| has_stored_shape).and_then(|dtype| Type::new(axes, dtype).ok());
        let fits = |stored: &Type| {
            let castable = self.options.cast_floats && stored.dtype().is_float() && wanted.dtype().is_float();
            let same_axis_names =
                stored.axes().len() == wanted.axes().len() && wanted.names().all(|name| stored.has(name));
            same_axis_names && (castable || stored.dtype() == wanted.dtype())
        };
        match stored {
            Some(stored) if fits(&stored) => Ok(stored),
            Some(stored) => Err(format!("{}, not {wanted}", Plain(&stored.to_string()))),
            None => Err(format!("{}{:?}, not {wanted}", entry.dtype.to_string().to_lowercase(), entry.shape)),
        }
    }
}
