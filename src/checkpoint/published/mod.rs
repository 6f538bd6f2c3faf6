//! Loading published weights into a tree of the user's design, and writing them back.

mod clip;
mod layout;
mod links;
mod stored_axes;
mod window;
mod write;

use std::fmt;
use std::path::Path;

pub use layout::Layout;

use super::leaf::UnreadLeaves;
use super::load::LoadOptions;
use super::matcher::Mismatch;
use crate::axis::{Axis, Type};
use crate::axis_map::model::{Model, Tensor};
use crate::axis_map::{AxisMap, Tie};
use crate::error::Result;
use crate::runtime::Region;
use crate::store::header::StoredTensor;
use crate::store::text::quoted;
use crate::tree::{Tree, copy_of, leaves, leaves_mut};
use links::{TensorLink, TensorLinker, bare_name};

/// Files are compared and copied in pieces of this many bytes.
const PIECE: u64 = 4 << 20;

/// A model that someone else published, such as a transformers checkpoint. An [`AxisMap`] names its dimensions, and a
/// [`Layout`] maps its tensors to the leaves of your tree.
///
/// This example splits a fused tensor into two leaves, and writes a copy in which their values are doubled:
///
/// ```
/// use axtree::checkpoint::{Layout, Published};
/// use axtree::prelude::*;
/// # use std::collections::BTreeMap;
///
/// #[derive(Clone, Tree)]
/// struct Attention {
///     key: NamedArray,
///     value: NamedArray,
/// }
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let [source, output] = ["source", "output"].map(|name| folder.path().join(format!("{name}.safetensors")));
/// # let fused = NamedArray::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [("kv", 2), ("embed", 2)])?;
/// # checkpoint::save(&BTreeMap::from([("kv_proj".to_owned(), fused)]), &source)?;
/// // The file has one tensor, `kv_proj`, with the axes [kv, embed] and the values [[1, 2], [3, 4]].
/// let published = Published::open(&source)?;
/// let shape = NamedArray::placeholder([published.axis("embed")?], DType::F32)?;
/// let layout = Layout::new().split("key", "kv_proj", "kv", 0).split("value", "kv_proj", "kv", 1);
/// let attention = published.load(&Attention { key: shape.clone(), value: shape }, &layout)?;
/// assert_eq!(attention.value.to_vec::<f32>()?, [3.0, 4.0]);
///
/// published.save(&tree_map(&attention, |leaf| leaf * 2.0)?, &layout, &output)?;
/// assert_eq!(checkpoint::load_all(&output)?["kv_proj"].to_vec::<f32>()?, [2.0, 4.0, 6.0, 8.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// With a real model, this loads only GPT-2's token embedding:
///
/// ```no_run
/// use axtree::checkpoint::{Layout, LoadOptions, Published};
/// use axtree::nn::Embedding;
/// use axtree::prelude::*;
///
/// let gpt2 = Published::open("gpt2")?;
/// let template = eval_shape(|| Embedding::init(gpt2.axis("vocab")?, gpt2.axis("embed")?, &Key::new(0)))?;
/// let layout = Layout::new().rename("", "wte");
/// let table = gpt2.load_with(&template, &layout, &LoadOptions::new().ignore_unused())?;
/// gpt2.save(&tree_map(&table, |x| x * 0.5)?, &layout, "gpt2-halved")?;
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Published(Model);

impl Published {
    /// Reads the headers and the config of a model folder or a safetensors file. It uses the built-in axis map for the
    /// config's `model_type`. If there is no such map, dimensions are matched by position.
    ///
    /// # Errors
    ///
    /// - [`Io`](crate::ErrorKind::Io) if a file cannot be read.
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the path holds no valid checkpoint, or its tensors contradict
    ///   the axis map or the config.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Model::open(path.as_ref(), None).map(Self)
    }

    /// Like [`open`](Self::open), with your own axis map.
    pub fn open_with(path: impl AsRef<Path>, map: &AxisMap) -> Result<Self> {
        Model::open(path.as_ref(), Some(map)).map(Self)
    }

    /// The axis of the map that has this name, with the size that it has in the tensors.
    pub fn axis(&self, name: &str) -> Result<Axis> {
        Ok(Axis::new(name, self.0.required_size(name)?))
    }

    /// Returns a copy of `template` that holds the model's values. The template needs no values, so it can come from
    /// [`eval_shape`](crate::eval_shape), but it must have the model's sizes. Each leaf is placed on the same devices
    /// as the template's leaf. See the example of [`Published`].
    ///
    /// Each leaf is written once, in its final layout and shard by shard, so loading needs little memory beyond the
    /// result. The tree needs no leaf for buffers such as causal masks, or for second copies of tied weights.
    ///
    /// # Errors
    ///
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the model does not match the template. A single error lists
    ///   all missing, unused and mismatched tensors, before any leaf is loaded.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout contradicts itself.
    /// - [`Io`](crate::ErrorKind::Io) if a file cannot be read, or has changed since the model was opened.
    pub fn load<T: Tree>(&self, template: &T, layout: &Layout) -> Result<T> {
        self.load_with(template, layout, &LoadOptions::new())
    }

    /// Like [`load`](Self::load), with [`LoadOptions`] that accept some differences.
    pub fn load_with<T: Tree>(&self, template: &T, layout: &Layout, options: &LoadOptions) -> Result<T> {
        let mut tree = copy_of(template)?;
        self.fill(&mut tree, layout, options).map_err(|error| error.context("Published::load"))?;
        Ok(tree)
    }

    /// Writes a copy of the model that holds the values of `tree` to `output`, which must not exist. See the example of
    /// [`Published`].
    ///
    /// The copy has the same tensor names, shapes, dtypes, shards and side files. Tensors that the tree has no leaf for
    /// keep their values. Floats are cast to the stored dtype, and a second copy of a tied weight gets the values of
    /// the first. Weights in other formats are left out, because they would be stale. The output is written atomically.
    ///
    /// # Errors
    ///
    /// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if a leaf has no matching tensor, two leaves map to the same
    ///   elements, or the model's tensors have changed shape or position since it was opened.
    /// - [`NoValues`](crate::ErrorKind::NoValues) if a leaf has only a shape.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the layout contradicts itself.
    /// - [`Io`](crate::ErrorKind::Io) if `output` exists, or a file cannot be read or written.
    pub fn save(&self, tree: &dyn Tree, layout: &Layout, output: impl AsRef<Path>) -> Result<()> {
        self.write(tree, layout, output.as_ref()).map_err(|error| error.context("Published::save"))
    }

    fn fill(&self, tree: &mut dyn Tree, layout: &Layout, options: &LoadOptions) -> Result<()> {
        let (mut linker, mut links_by_leaf) = (TensorLinker::new(&self.0, layout, options.cast_floats)?, Vec::new());
        leaves(tree, |path, leaf| {
            linker
                .link(path, leaf, options.keep_missing && !leaf.is_placeholder())
                .map(|links| links_by_leaf.push(links))
        })?;
        if !options.ignore_unused {
            let unused = self.unused(&linker)?;
            linker.matcher.note(Mismatch::Unused, unused);
        }
        linker.matcher.check("tree")?;
        let (mut links_by_leaf, mut pending) = (links_by_leaf.into_iter(), UnreadLeaves::default());
        leaves_mut(tree, |path, leaf| {
            if let Some(links) = links_by_leaf.next().flatten() {
                let (ty, placement) = (leaf.ty().clone(), leaf.placement());
                let grain = links.iter().map(|link| link.window.grain()).max().unwrap_or(0);
                let leaf_type = ty.clone();
                let read_region = move |region: &Region, out: &mut [u8]| read(&leaf_type, &links, region, out);
                pending.add(leaf, path, &ty, placement, grain, read_region);
            }
            Ok(())
        })?;
        pending.read()?;
        self.0.weights.check_unchanged()
    }

    /// Describes the tensors, or parts of tensors, that no leaf uses. Buffers and second copies of tied weights do not
    /// count.
    fn unused(&self, linker: &TensorLinker) -> Result<Vec<String>> {
        let describe_unused = |stored: &StoredTensor| match linker.matcher.is_used(stored) {
            false => Some(quoted(&stored.entry.name)),
            true => (!linker.is_covered(stored)).then(|| format!("a part of {}", quoted(&stored.entry.name))),
        };
        let mut unused = Vec::new();
        for tensor in self.0.tensors.iter().filter(|tensor| tensor.rule.buffer.is_none()) {
            if self.tied_original(tensor, linker)?.is_none() {
                unused.extend(describe_unused(&tensor.stored));
            }
        }
        unused.extend(self.0.unknown.iter().filter_map(describe_unused));
        Ok(unused)
    }

    /// If the tree has no leaf for `tensor` but has one for a tensor that it is tied to, returns that tensor. An axis
    /// map says only which tensors may be tied, so their bytes are compared to decide.
    fn tied_original(&self, tensor: &Tensor, linker: &TensorLinker) -> Result<Option<&StoredTensor>> {
        if linker.matcher.is_used(&tensor.stored) {
            return Ok(None);
        }
        let tie_group = |tensor: &Tensor| tensor.rule.tied.clone().unwrap_or_else(|| Tie::Rule(bare_name(tensor)));
        let may_be_tied =
            tensor.rule.tied.is_some() || self.0.map.tensors().any(|rule| rule.tied_rule() == Some(&tensor.rule.name));
        let candidates =
            self.0.tensors.iter().filter(|candidate| may_be_tied && linker.matcher.is_used(&candidate.stored));
        for candidate in candidates.filter(|candidate| tie_group(candidate) == tie_group(tensor)) {
            if is_equal(&candidate.stored, &tensor.stored)? {
                return Ok(Some(&candidate.stored));
            }
        }
        Ok(None)
    }
}

impl fmt::Debug for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Published").field("path", &self.0.weights.path).field("axes", &self.0.axes()).finish()
    }
}

/// Fills `out` with a `region` of a leaf of type `ty`, from the tensors that it is linked to.
fn read(ty: &Type, links: &[TensorLink], region: &Region, out: &mut [u8]) -> Result<()> {
    links.iter().try_for_each(|link| {
        let parts = link.window.within(ty, region);
        parts.iter().try_for_each(|part| part.read(&link.tensor.data, link.dtype, out, ty.dtype()))
    })
}

/// Splits `len` bytes into pieces, and returns the start and length of each.
fn pieces(len: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len).step_by(PIECE as usize).map(move |start| (start, PIECE.min(len - start)))
}

fn is_equal(a: &StoredTensor, b: &StoredTensor) -> Result<bool> {
    if (a.entry.dtype, &a.entry.shape) != (b.entry.dtype, &b.entry.shape) {
        return Ok(false);
    }
    for (start, len) in pieces(a.data.len()) {
        if a.data.part(start, len).read()? != b.data.part(start, len).read()? {
            return Ok(false);
        }
    }
    Ok(true)
}
