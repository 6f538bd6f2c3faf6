//! Filling a template from a checkpoint.

use std::collections::HashMap;
use std::path::Path;

use super::across_hosts::{agree_on_load, agree_on_values};
use super::ages;
use super::leaf::{LeafSpans, UnreadLeaves};
use super::manifest::layer_axes;
use super::matcher::{MatchFault, TensorMatcher};
use super::settings::warn_of_changes;
use super::slabs::in_long_runs;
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

/// What [`load_with`] lets pass.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub(super) ignore_unused: bool,
    pub(super) keep_missing: bool,
    pub(super) cast_floats: bool,
}

impl LoadOptions {
    /// The strict choices of [`load`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the checkpoint hold tensors that the template has no leaf for.
    #[must_use]
    pub fn ignore_unused(mut self) -> Self {
        self.ignore_unused = true;
        self
    }

    /// Keeps the template's own values where the checkpoint has none.
    #[must_use]
    pub fn keep_missing(mut self) -> Self {
        self.keep_missing = true;
        self
    }

    /// Converts floats to the float type that the template has.
    #[must_use]
    pub fn cast_floats(mut self) -> Self {
        self.cast_floats = true;
        self
    }
}

/// A copy of `template` with the values in a checkpoint: a safetensors file, or a folder of shards.
///
/// The template may be shapes alone, as from [`eval_shape`](crate::eval_shape). It gives the
/// structure, the dtypes, and the names and order of the axes. Sizes come from the checkpoint, and
/// [`Axis`] fields and the lengths of stacks follow, so a resized checkpoint loads as it is. A file
/// that does not name its axes must have the template's very shapes. Each leaf goes to the devices of
/// the template's, shard by shard if that was [sharded](crate::devices::shard).
///
/// One error lists all missing, unused and mismatched tensors, before any values are read.
pub fn load<T: Tree>(template: &T, path: impl AsRef<Path>) -> Result<T> {
    load_with(template, path, &LoadOptions::new())
}

/// As [`load`], letting some differences pass.
pub fn load_with<T: Tree>(template: &T, path: impl AsRef<Path>, options: &LoadOptions) -> Result<T> {
    let mut tree = copy_of(template)?;
    fill(&mut tree, path.as_ref(), options).map_err(|error| error.context("checkpoint::load"))?;
    Ok(tree)
}

/// Where a leaf's values are, and their type there.
struct StoredLeaf {
    ty: Type,
    parts: LeafSpans,
}

/// Finds the leaves of a template in a checkpoint whose sizes may be other than the template's.
struct Loader<'a> {
    matcher: TensorMatcher<'a>,
    description: Option<TreeMetadata>,
    options: &'a LoadOptions,
    /// The size in the file of each of the template's axes, or `None` where it has several.
    sizes: HashMap<Axis, Option<usize>>,
}

fn fill(tree: &mut dyn Tree, path: &Path, options: &LoadOptions) -> Result<()> {
    let job = agree_on_load(tree, path)?;
    let weights = Weights::open(path)?;
    if let Some(member) = job {
        agree_on_values(member, &weights, path)?;
    }
    let (matcher, description) = (TensorMatcher::new(&weights, HashMap::new()), TreeMetadata::of(&weights)?);
    ages::expect(tree, description.as_ref())?;
    let mut loader = Loader { matcher, description, options, sizes: HashMap::new() };
    let mut found = Vec::new();
    leaves(tree, |place, leaf| loader.find(place, leaf).map(|leaf| found.push(leaf)))?;
    let unused = weights.tensors().filter(|tensor| !options.ignore_unused && !loader.matcher.is_used(tensor));
    let unused: Vec<String> = unused.map(|tensor| quoted(&tensor.entry.name)).collect();
    loader.matcher.note(MatchFault::Unused, unused);
    loader.matcher.check("template")?;
    if let Some(description) = &loader.description {
        warn_of_changes(tree, &description.settings, path)?;
    }

    let (mut found, mut pending) = (found.into_iter(), UnreadLeaves::default());
    walk_mut(tree, |place, seen| {
        match seen {
            SeenMut::Axis(axis) => {
                *axis = loader.recorded(&Pattern::of_path(place)?.to_string(), *axis).unwrap_or(loader.follow(*axis));
            }
            SeenMut::Leaf(hole) if hole.is_hole() => *hole = NamedArray::hole(loader.follow_all(hole.ty())?),
            SeenMut::Leaf(leaf) => match found.next().flatten() {
                Some(StoredLeaf { ty, parts }) => {
                    let placement = leaf.placement().map(|own| Constraint::of(leaf.ty(), own).placement(&ty));
                    let placement = placement.transpose()?;
                    let read_at = placement.map(|placement| in_long_runs(&ty, placement));
                    if read_at == placement && ty.dtype() == leaf.dtype() && ty.names().eq(leaf.ty().names()) {
                        pending.add_stored(leaf, place, &ty, placement, parts)?;
                    } else {
                        let (mut stored, mut alone) = (leaf.clone(), UnreadLeaves::default());
                        alone.add_stored(&mut stored, "", &ty, read_at, parts)?;
                        alone.read()?;
                        if let Some(placement) = placement {
                            stored = stored.sharded(Constraint::of(&ty, placement))?;
                        }
                        *leaf = as_in_template(stored, leaf.ty())?;
                    }
                }
                None => {
                    let ty = loader.follow_all(leaf.ty())?;
                    ensure!(
                        ty == *leaf.ty(),
                        Checkpoint,
                        "the template's {leaf:?} is kept, but the checkpoint needs {ty}"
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

fn as_in_template(mut leaf: NamedArray, template: &Type) -> Result<NamedArray> {
    if !leaf.ty().names().eq(template.names()) {
        leaf = leaf.rearrange(&template.axes().iter().map(Axis::name).collect::<Vec<_>>()[..])?;
    }
    if leaf.dtype() != template.dtype() {
        leaf = leaf.cast(template.dtype())?;
    }
    // The stored form is freed before the next leaf is read.
    leaf.wait().map(|()| leaf)
}

impl Loader<'_> {
    /// `axis` with the size that the file records for the stack or the field at `pattern`.
    fn recorded(&self, pattern: &str, axis: Axis) -> Option<Axis> {
        let (name, size) = self.description.as_ref()?.sizes.get(pattern)?;
        (name == axis.name()).then(|| axis.name.sized(*size))
    }

    fn follow(&self, axis: Axis) -> Axis {
        self.sizes.get(&axis).copied().flatten().map_or(axis, |size| axis.name.sized(size))
    }

    fn follow_all(&self, ty: &Type) -> Result<Type> {
        Type::new(ty.axes().iter().map(|&axis| self.follow(axis)), ty.dtype())
    }

    fn find(&mut self, place: &crate::tree::Path, leaf: &NamedArray) -> Result<Option<StoredLeaf>> {
        let (pattern, mut stacks) = (Pattern::of_path(place)?, place.stack_axes().collect::<Vec<_>>());
        let inner = layer_axes(leaf, &stacks)?;
        for (depth, stack) in stacks.iter_mut().enumerate() {
            *stack = self.recorded(&pattern.stack_at(depth).to_string(), *stack).unwrap_or(*stack);
        }
        let optional = self.options.keep_missing && !leaf.is_placeholder();
        let found = self.matcher.find(place, &stacks, optional, |name| vec![name.into()])?;
        if !found.is_complete {
            return Ok(None);
        }
        let tensors: Vec<_> = found.layers.into_iter().flat_map(|layer| layer.tensors).collect();
        let mut layer = Type::new(inner, leaf.dtype())?;
        if let Some(first) = tensors.first().map(|tensor| &tensor.entry) {
            let unlike =
                tensors.iter().find(|other| (other.entry.dtype, &other.entry.shape) != (first.dtype, &first.shape));
            let stored = match unlike {
                Some(other) => Err(format!("unlike {}", quoted(&other.entry.name))),
                None => self.stored_type(&pattern.to_string(), first, &layer),
            };
            match stored {
                Ok(stored) => layer = stored,
                Err(how) => {
                    self.matcher.note(MatchFault::Mismatched, [format!("{} is {how}", quoted(&first.name))]);
                    return Ok(None);
                }
            }
        }
        let ty = Type::new(stacks.iter().chain(layer.axes()).copied(), layer.dtype())?;
        for &axis in leaf.axes() {
            let size = ty.axis(axis.name())?.size;
            self.sizes
                .entry(axis)
                .and_modify(|known| *known = known.filter(|&known| known == size))
                .or_insert(Some(size));
        }
        Ok(Some(StoredLeaf { ty, parts: LeafSpans::new(tensors.iter().map(|tensor| tensor.data.clone()).collect()) }))
    }

    /// The type of `entry`, if it can fill a `wanted`, and otherwise how it differs.
    fn stored_type(&self, pattern: &str, entry: &TensorHeader, wanted: &Type) -> Result<Type, String> {
        let names = self.description.as_ref().and_then(|description| description.axes.get(pattern));
        let is_key = self.description.as_ref().map_or(wanted.dtype() == DType::Key, |own| own.keys.contains(pattern));
        let dtype = leaf_type(entry.dtype).map(|dtype| if is_key && dtype == DType::U64 { DType::Key } else { dtype });
        let axes: Vec<Axis> = match names {
            Some(names) => names.iter().zip(&entry.shape).map(|(name, &size)| Axis::new(name, size)).collect(),
            None => wanted.axes().to_vec(),
        };
        let shaped = axes.iter().map(Axis::size).eq(entry.shape.iter().copied());
        let stored = dtype.filter(|_| shaped).and_then(|dtype| Type::new(axes, dtype).ok());
        let fits = |stored: &Type| {
            let castable = self.options.cast_floats && stored.dtype().is_float() && wanted.dtype().is_float();
            let named_alike = stored.axes().len() == wanted.axes().len() && wanted.names().all(|name| stored.has(name));
            named_alike && (castable || stored.dtype() == wanted.dtype())
        };
        match stored {
            Some(stored) if fits(&stored) => Ok(stored),
            Some(stored) => Err(format!("{}, not {wanted}", Plain(&stored.to_string()))),
            None => Err(format!("{}{:?}, not {wanted}", entry.dtype.to_string().to_lowercase(), entry.shape)),
        }
    }
}
