//! What goes into the new entries of a grown axis.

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

/// How [`resize_axis`](crate::resize_axis) fills the new entries of a grown axis.
///
/// ```
/// # use axtree::prelude::*;
/// // Noise for the weights, zeros for the biases.
/// let key = Key::new(1);
/// let fill = Fill::by_path(move |path| {
///     if path.ends_with("bias") { Fill::zeros() } else { Fill::truncated_normal(&key) }
/// });
/// ```
#[derive(Clone)]
pub struct Fill(FillKind);

type Custom = dyn Fn(&NamedArray, Axis) -> Result<NamedArray> + Send + Sync;

#[derive(Clone)]
enum FillKind {
    /// The mean, with noise if there is a key.
    Moments(Option<Key>),
    Constant(f64),
    Custom(Arc<Custom>),
    ByPath(Arc<dyn Fn(&Path) -> Fill + Send + Sync>),
}

/// Which of the numbers of a fill's key a block takes.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    /// The leaf's place in the tree. As in Haliax, a tree's only leaf uses the key unsplit.
    pub leaf: Option<usize>,
    /// How many of this leaf's axes were resized before.
    pub round: usize,
}

impl Fill {
    /// The mean of the old entries. For floats only.
    pub fn mean() -> Self {
        Self(FillKind::Moments(None))
    }

    /// Normal noise with the mean and standard deviation of the old entries, cut off at two
    /// deviations. For floats only. Each leaf draws from its own split of `key`.
    pub fn truncated_normal(key: &Key) -> Self {
        Self(FillKind::Moments(Some(key.clone())))
    }

    /// Zeros.
    pub fn zeros() -> Self {
        Self::constant(0.0)
    }

    /// One value, which must be a value of each grown leaf's dtype.
    pub fn constant(value: f64) -> Self {
        Self(FillKind::Constant(value))
    }

    /// What `f` makes of the old leaf and of the axis with the number of entries to add. Its result
    /// has the leaf's dtype, and is broadcast to the new block.
    #[track_caller]
    pub fn with(f: impl Fn(&NamedArray, Axis) -> Result<NamedArray> + Send + Sync + 'static) -> Self {
        let _origin = Origin::enter_caller();
        Self(FillKind::Custom(Arc::new(f)))
    }

    /// The fill that `choose` gives for each leaf's path.
    pub fn by_path(choose: impl Fn(&Path) -> Self + Send + Sync + 'static) -> Self {
        Self(FillKind::ByPath(Arc::new(choose)))
    }

    /// The entries to append to `leaf` along `added`.
    pub(super) fn block(&self, leaf: &NamedArray, path: &Path, added: Axis, draw: Draw) -> Result<NamedArray> {
        let block = leaf.ty().resized(added)?;
        let values = match &self.0 {
            FillKind::ByPath(choose) => return choose(path).block(leaf, path, added, draw),
            FillKind::Constant(value) => NamedArray::from_bits(leaf.dtype(), Number::Float(*value).bits(leaf.dtype())?),
            FillKind::Custom(f) => f(leaf, added)?,
            FillKind::Moments(key) => {
                let folds = draw.leaf.into_iter().chain((draw.round > 0).then_some(draw.round));
                let key =
                    key.clone().map(|key| folds.into_iter().try_fold(key, |key, n| key.fold_in(n))).transpose()?;
                Moments::of(leaf, added.name())?.sample(block.axes(), key.as_ref())?.cast(leaf.dtype())?
            }
        };
        let fits = values.dtype() == block.dtype() && block.includes(values.ty());
        ensure!(fits, Axis, "the fill gave {}, which does not fit the new entries, {block}", values.ty());
        values.expanded(block.axes())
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
