//! Published weights, into a tree of the user's own design and back.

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
use super::matcher::MatchFault;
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

/// A model as someone else published it, with its dimensions named by an [`AxisMap`].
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
    /// Reads the headers and the config of a model folder or a safetensors file. The axis map is the
    /// built-in one for the config's `model_type`. With none, dimensions are matched by their order.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Model::open(path.as_ref(), None).map(Self)
    }

    /// As [`open`](Self::open), with an axis map of one's own.
    pub fn open_with(path: impl AsRef<Path>, map: &AxisMap) -> Result<Self> {
        Model::open(path.as_ref(), Some(map)).map(Self)
    }

    /// An axis of the map, with the size that it has in the tensors.
    pub fn axis(&self, name: &str) -> Result<Axis> {
        Ok(Axis::new(name, self.0.required_size(name)?))
    }

    /// A copy of `template` with the model's values. The template may be shapes alone, as from
    /// [`eval_shape`](crate::eval_shape), and must have the model's sizes. Each leaf goes to the devices of
    /// the template's.
    ///
    /// Each leaf is written once, in its final form and shard by shard, so little more memory is needed than the
    /// result's. One error lists all missing, unused and mismatched tensors first. Buffers such as causal masks, and
    /// second copies of tied tensors, need no leaf.
    pub fn load<T: Tree>(&self, template: &T, layout: &Layout) -> Result<T> {
        self.load_with(template, layout, &LoadOptions::new())
    }

    /// As [`load`](Self::load), letting some differences pass.
    pub fn load_with<T: Tree>(&self, template: &T, layout: &Layout, options: &LoadOptions) -> Result<T> {
        let mut tree = copy_of(template)?;
        self.fill(&mut tree, layout, options).map_err(|error| error.context("Published::load"))?;
        Ok(tree)
    }

    /// Writes a copy of the model to `output`, which must not exist, with the values of `tree`.
    ///
    /// Names, shapes, dtypes, shards and side files stay as they are here, and so do the tensors that the
    /// tree has no leaf for. Floats are converted to the stored type, and a second copy of a tied tensor
    /// follows the first. Weights in other formats would be stale, and are left out. The output appears
    /// whole or not at all.
    pub fn save(&self, tree: &dyn Tree, layout: &Layout, output: impl AsRef<Path>) -> Result<()> {
        self.write(tree, layout, output.as_ref()).map_err(|error| error.context("Published::save"))
    }

    fn fill(&self, tree: &mut dyn Tree, layout: &Layout, options: &LoadOptions) -> Result<()> {
        let (mut linker, mut found) = (TensorLinker::new(&self.0, layout, options.cast_floats)?, Vec::new());
        leaves(tree, |path, leaf| {
            linker.link(path, leaf, options.keep_missing && !leaf.is_placeholder()).map(|links| found.push(links))
        })?;
        if !options.ignore_unused {
            let unused = self.unused(&linker)?;
            linker.matcher.note(MatchFault::Unused, unused);
        }
        linker.matcher.check("tree")?;
        let (mut found, mut pending) = (found.into_iter(), UnreadLeaves::default());
        leaves_mut(tree, |path, leaf| {
            if let Some(links) = found.next().flatten() {
                let (ty, placement) = (leaf.ty().clone(), leaf.placement());
                let grain = links.iter().map(|link| link.window.grain()).max().unwrap_or(0);
                pending
                    .add(leaf, path, &ty.clone(), placement, grain, move |region, out| read(&ty, &links, region, out));
            }
            Ok(())
        })?;
        pending.read()?;
        self.0.weights.check_unchanged()
    }

    fn unused(&self, linker: &TensorLinker) -> Result<Vec<String>> {
        let fault = |stored: &StoredTensor| match linker.matcher.is_used(stored) {
            false => Some(quoted(&stored.entry.name)),
            true => (!linker.is_covered(stored)).then(|| format!("a part of {}", quoted(&stored.entry.name))),
        };
        let mut unused = Vec::new();
        for tensor in self.0.tensors.iter().filter(|tensor| tensor.rule.buffer.is_none()) {
            if self.original(tensor, linker)?.is_none() {
                unused.extend(fault(&tensor.stored));
            }
        }
        unused.extend(self.0.unknown.iter().filter_map(fault));
        Ok(unused)
    }

    /// The tensor of which `tensor` is a second copy, if the tree has a leaf for that one alone. A map says
    /// only what may be tied, so the bytes decide.
    fn original(&self, tensor: &Tensor, linker: &TensorLinker) -> Result<Option<&StoredTensor>> {
        if linker.matcher.is_used(&tensor.stored) {
            return Ok(None);
        }
        let root = |tensor: &Tensor| tensor.rule.tied.clone().unwrap_or_else(|| Tie::Rule(bare_name(tensor)));
        let may_be_tied =
            tensor.rule.tied.is_some() || self.0.map.tensors().any(|rule| rule.tied_rule() == Some(&tensor.rule.name));
        let twins = self.0.tensors.iter().filter(|own| may_be_tied && linker.matcher.is_used(&own.stored));
        for twin in twins.filter(|twin| root(twin) == root(tensor)) {
            if is_equal(&twin.stored, &tensor.stored)? {
                return Ok(Some(&twin.stored));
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

/// Fills `out` with a `region` of a leaf of the type `ty`, from its stored parts.
fn read(ty: &Type, links: &[TensorLink], region: &Region, out: &mut [u8]) -> Result<()> {
    links.iter().try_for_each(|link| {
        let parts = link.window.within(ty, region);
        parts.iter().try_for_each(|part| part.read(&link.tensor.data, link.dtype, out, ty.dtype()))
    })
}

/// The start and length of each piece of `len` bytes.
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
