//! How the new entries of a grown axis are initialized.

use std::fmt;
use std::sync::Arc;

use super::moments::Moments;
use crate::axis::Axis;
use crate::dtype::Number;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::NamedArray;
use crate::tree::Path;

/// How [`resize_axis`](crate::resize_axis) initializes the new entries of a grown axis.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::from_slice(&[1.0f32, 3.0], [("vocab", 2)])?;
/// let new_entry = |fill: Fill| resize_axis(&x, "vocab", 3, fill)?.take("vocab", 2)?.item::<f32>();
/// assert_eq!(new_entry(Fill::mean())?, 2.0);
/// assert_eq!(new_entry(Fill::constant(7.0))?, 7.0);
/// assert_eq!(new_entry(Fill::with(|old, added| old.max(added.name())))?, 3.0);
/// // The old entries have mean 2 and standard deviation 1.
/// assert!((0.0..=4.0).contains(&new_entry(Fill::truncated_normal(&Key::new(0)))?));
///
/// // Zeros for the biases, and the mean for everything else.
/// let fill = Fill::by_path(|path| if path.ends_with("bias") { Fill::zeros() } else { Fill::mean() });
/// let model = std::collections::BTreeMap::from([("bias", x.clone()), ("weight", x.clone())]);
/// let grown = resize_axis(&model, "vocab", 3, fill)?;
/// assert_eq!(grown["bias"].to_vec::<f32>()?, [1.0, 3.0, 0.0]);
/// assert_eq!(grown["weight"].to_vec::<f32>()?, [1.0, 3.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct Fill(FillKind);

type CustomFill = dyn Fn(&NamedArray, Axis) -> Result<NamedArray> + Send + Sync;

#[derive(Clone)]
enum FillKind {
    /// The mean of the old entries, plus noise if there is a key.
    Moments(Option<Key>),
    Constant(f64),
    Custom(Arc<CustomFill>),
    ByPath(Arc<dyn Fn(&Path) -> Fill + Send + Sync>),
}

/// How the key for one block of new entries is derived from the fill's key, so that every block gets different noise.
#[derive(Clone, Copy)]
pub(super) struct KeyDerivation {
    /// The index of the leaf in the tree, or `None` if it is the only leaf, which uses the key unsplit as in Haliax.
    pub leaf_index: Option<usize>,
    /// How many axes of this leaf the same call has already resized.
    pub axes_resized: usize,
}

impl KeyDerivation {
    fn derive(self, fill_key: &Key) -> Result<Key> {
        let mut key = fill_key.clone();
        if let Some(leaf_index) = self.leaf_index {
            key = key.fold_in(leaf_index)?;
        }
        if self.axes_resized > 0 {
            key = key.fold_in(self.axes_resized)?;
        }
        Ok(key)
    }
}

impl Fill {
    /// Fills with the mean of the old entries along the axis. The leaf must have a float dtype. See the example of
    /// [`Fill`].
    pub fn mean() -> Self {
        Self(FillKind::Moments(None))
    }

    /// Fills with normal noise that has the mean and standard deviation of the old entries along the axis, truncated at
    /// two standard deviations. Each leaf uses a different split of `key`, and must have a float dtype. See the example
    /// of [`Fill`].
    pub fn truncated_normal(key: &Key) -> Self {
        Self(FillKind::Moments(Some(key.clone())))
    }

    /// Fills with zeros.
    pub fn zeros() -> Self {
        Self::constant(0.0)
    }

    /// Fills with `value`, which must be representable in the dtype of every leaf that grows.
    pub fn constant(value: f64) -> Self {
        Self(FillKind::Constant(value))
    }

    /// Fills with the result of `f`, which receives the old leaf and an axis whose size is the number of entries to
    /// add. See the example of [`Fill`].
    ///
    /// The result must have the leaf's dtype. It is broadcast to the shape of the new entries.
    #[track_caller]
    pub fn with(f: impl Fn(&NamedArray, Axis) -> Result<NamedArray> + Send + Sync + 'static) -> Self {
        let _origin = Origin::enter_caller();
        Self(FillKind::Custom(Arc::new(f)))
    }

    /// Uses a different fill for each leaf: the one that `choose` returns for the leaf's path. See the example of
    /// [`Fill`].
    pub fn by_path(choose: impl Fn(&Path) -> Self + Send + Sync + 'static) -> Self {
        Self(FillKind::ByPath(Arc::new(choose)))
    }

    /// Returns the entries to append to `leaf`. The size of `added` is their number.
    pub(super) fn new_entries(
        &self,
        leaf: &NamedArray,
        path: &Path,
        added: Axis,
        derivation: KeyDerivation,
    ) -> Result<NamedArray> {
        let block_type = leaf.ty().resized(added)?;
        let values = match &self.0 {
            FillKind::ByPath(choose) => return choose(path).new_entries(leaf, path, added, derivation),
            FillKind::Constant(value) => NamedArray::from_bits(leaf.dtype(), Number::Float(*value).bits(leaf.dtype())?),
            FillKind::Custom(f) => f(leaf, added)?,
            FillKind::Moments(key) => {
                let key = key.as_ref().map(|key| derivation.derive(key)).transpose()?;
                Moments::of(leaf, added.name())?.sample(block_type.axes(), key.as_ref())?.cast(leaf.dtype())?
            }
        };
        let fits = values.dtype() == block_type.dtype() && block_type.includes(values.ty());
        ensure!(
            fits,
            Axis,
            "the fill returned {}, but the new entries are {block_type}; return an array of that dtype that broadcasts \
             to those axes",
            values.ty()
        );
        values.expanded(block_type.axes())
    }
}

impl fmt::Debug for Fill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            FillKind::Moments(None) => f.write_str("Fill::mean()"),
            FillKind::Moments(Some(_)) => f.write_str("Fill::truncated_normal(..)"),
            FillKind::Constant(value) => write!(f, "Fill::constant({value})"),
            FillKind::Custom(_) => f.write_str("Fill::with(..)"),
            FillKind::ByPath(_) => f.write_str("Fill::by_path(..)"),
        }
    }
}
