//! Random keys, and ways to derive new keys from them.

use super::threefry::{Words, counters, join_words, threefry};
use crate::array::{Operand, operation};
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, constant};

/// A random key, as in JAX. The same key always gives the same numbers, so derive a new key for each use.
///
/// As a tree, a key is one leaf of [`DType::Key`].
///
/// ```
/// # use axtree::prelude::*;
/// let key = Key::new(42);
/// assert_eq!(key.seed()?.item::<u64>()?, 42);
///
/// let [first, second] = key.split()?;
/// assert_ne!(first.seed()?.item::<u64>()?, second.seed()?.item::<u64>()?);
/// assert_eq!(key.fold_in(1)?.seed()?.item::<u64>()?, second.seed()?.item::<u64>()?);
///
/// let per_layer = key.split_along(("layer", 3))?;
/// assert_eq!(format!("{:?}", random::bits(&per_layer, [("i", 2)], DType::U8)?), "u8[layer=3, i=2]");
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Key(pub(crate) NamedArray);

impl Key {
    /// The same key as `jax.random.key(seed)`. Its two 32-bit words are the high and low halves of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(NamedArray::from_bits(DType::Key, seed))
    }

    /// The axes of a batch of keys. A single key has none.
    pub fn axes(&self) -> &[Axis] {
        self.0.axes()
    }

    /// The u64 seed from which [`Key::new`] would create this key, with one seed for each key of a batch. See the
    /// example of [`Key`].
    #[track_caller]
    pub fn seed(&self) -> Result<NamedArray> {
        let _origin = Origin::enter_caller();
        self.0.bitcast(DType::U64)
    }

    /// The Threefry output for each key and each counter. The result has the key's axes, followed by `axes`.
    pub(super) fn encrypt(&self, counter: &Words, axes: &[Axis]) -> Result<Words> {
        // A `tree_map` can replace the key's leaf with any array.
        ensure!(
            self.0.dtype() == DType::Key,
            DType,
            "expected a key, found {:?}; a `tree_map` must leave the leaves of keys unchanged",
            self.0
        );
        let result_type = Type::new(self.axes().iter().chain(axes).copied(), DType::U32)?;
        let [high, low] = threefry(&self.0, counter)?;
        Ok([high.expanded(result_type.axes())?, low.expanded(result_type.axes())?])
    }

    /// Splits this key into `N` new keys, as in `let [a, b] = key.split()?`. See the example of [`Key`].
    #[track_caller]
    pub fn split<const N: usize>(&self) -> Result<[Self; N]> {
        let _origin = Origin::enter_caller();
        let mut keys = std::array::from_fn(|_| self.clone());
        for (index, key) in keys.iter_mut().enumerate() {
            *key = self.fold_in(index)?;
        }
        Ok(keys)
    }

    /// Splits this key into a batch with one new key for each entry of `axis`, to pass to [`vmap`](crate::vmap) or a
    /// scan. The key must not have that axis yet. See the example of [`Key`].
    #[track_caller]
    pub fn split_along(&self, axis: impl Into<Axis>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axes = [axis.into()];
        operation("split_along", || join_words(&self.encrypt(&counters(&axes)?, &axes)?)?.bitcast(DType::Key)).map(Self)
    }

    /// Derives a new key from this one and an integer, such as a step count. `data` is a number, or an array of
    /// integers of which the low 32 bits are used. See the example of [`Key`].
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if `data` is a number that does not fit a u32, or an array that does not
    ///   hold integers.
    /// - [`Axis`](crate::ErrorKind::Axis) if `data` and the key disagree about the size of an axis.
    #[track_caller]
    pub fn fold_in(&self, data: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let data = data.resolve()?;
        let key = operation("fold_in", || {
            let data = data.into_array(DType::U32)?;
            ensure!(data.dtype().is_integer(), DType, "expected integers, found {data:?}");
            let new_axes: Vec<Axis> = data.axes().iter().copied().filter(|axis| !self.axes().contains(axis)).collect();
            let counter = [constant(DType::U32, 0)?, data.convert(DType::U32)?];
            join_words(&self.encrypt(&counter, &new_axes)?)?.bitcast(DType::Key)
        });
        key.map(Self)
    }
}
