//! Keys, and keys derived from them.

use super::threefry::{Words, counters, join_words, threefry};
use crate::array::{Operand, operation};
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, constant};

/// The seed of random arrays. The same key always gives the same numbers, so derive a new one for
/// each use.
///
/// As a tree it is one leaf of [`DType::Key`].
#[derive(Clone, Debug)]
pub struct Key(pub(crate) NamedArray);

impl Key {
    /// The key that `jax.random.key(seed)` gives. Its two words are the seed's high and low halves.
    pub fn new(seed: u64) -> Self {
        Self(NamedArray::from_bits(DType::Key, seed))
    }

    /// The axes along which this holds several keys.
    pub fn axes(&self) -> &[Axis] {
        self.0.axes()
    }

    /// The seed from which [`Key::new`] makes this key, or each of these keys, as u64.
    #[track_caller]
    pub fn seed(&self) -> Result<NamedArray> {
        let _origin = Origin::enter_caller();
        self.0.bitcast(DType::U64)
    }

    /// The random words for each key and each counter, with the key's axes first.
    pub(super) fn encrypt(&self, counter: &Words, axes: &[Axis]) -> Result<Words> {
        // A tree map can put any array in a key's place.
        ensure!(
            self.0.dtype() == DType::Key,
            DType,
            "expected a key, found {:?}; a `tree_map` must leave the leaves of keys unchanged",
            self.0
        );
        let all = Type::new(self.axes().iter().chain(axes).copied(), DType::U32)?;
        let [high, low] = threefry(&self.0, counter)?;
        Ok([high.expanded(all.axes())?, low.expanded(all.axes())?])
    }

    /// `N` new keys: `let [a, b] = key.split()?`.
    #[track_caller]
    pub fn split<const N: usize>(&self) -> Result<[Self; N]> {
        let _origin = Origin::enter_caller();
        let mut keys = std::array::from_fn(|_| self.clone());
        for (index, key) in keys.iter_mut().enumerate() {
            *key = self.fold_in(index)?;
        }
        Ok(keys)
    }

    /// One new key for each entry of `axis`, for [`vmap`](crate::vmap) or a scan.
    #[track_caller]
    pub fn split_along(&self, axis: impl Into<Axis>) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axes = [axis.into()];
        operation("split_along", || join_words(&self.encrypt(&counters(&axes)?, &axes)?)?.bitcast(DType::Key)).map(Self)
    }

    /// A new key from this one and an integer, such as a step count: a number that fits a u32, or
    /// an array, whose low 32 bits are used.
    #[track_caller]
    pub fn fold_in(&self, data: impl Operand) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let data = data.resolve()?;
        let key = operation("fold_in", || {
            let data = data.into_array(DType::U32)?;
            ensure!(data.dtype().is_integer(), DType, "expected integers, found {data:?}");
            let new: Vec<Axis> = data.axes().iter().copied().filter(|axis| !self.axes().contains(axis)).collect();
            let counter = [constant(DType::U32, 0)?, data.convert(DType::U32)?];
            join_words(&self.encrypt(&counter, &new)?)?.bitcast(DType::Key)
        });
        key.map(Self)
    }
}
