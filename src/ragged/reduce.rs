//! One value for each list.

use super::capacity::{apart, lengthened};
use super::checks::first_fault;
use super::take::masked_rows;
use super::{Capacity, MISSING, Ragged, named, zero};
use crate::axis::Axis;
use crate::dtype::{DType, Number};
use crate::error::{Result, bail};
use crate::ir::Binary::{self, Add, And, ShiftRight, Sub};
use crate::ir::{ListOperation, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused, iota, is_tracing, on_lists};
use crate::transform::vmap_along;
use crate::tree::{Tree, tree_map};

/// How many levels of a fold make one loop. One loop over all of them is a half slower.
const STAGE: u32 = 4;

impl<T: Tree + Clone> Ragged<T> {
    /// The sum of each list, for each leaf; 0 for an empty one. Booleans and small integers are
    /// counted in 32 bits.
    #[track_caller]
    pub fn sum(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("sum", |leaf, levels| {
            let leaf = leaf.sum([""; 0])?;
            self.sums(leaf.convert(leaf.dtype().accumulator())?, levels)?.convert(leaf.dtype())
        })
    }

    /// The mean of each list, for each leaf; NaN for an empty one. That of integers is an f32.
    #[track_caller]
    pub fn mean(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("mean", |leaf, levels| {
            let dtype = if leaf.dtype().is_float() { leaf.dtype() } else { DType::F32 };
            let sums = self.sums(leaf.convert(dtype.accumulator())?, levels)?;
            (&sums / self.sizes()?.convert(sums.dtype()))?.convert(dtype)
        })
    }

    /// The least element of each list, for each leaf, or NaN if any is. For an empty list it is
    /// infinity, or the type's greatest value.
    #[track_caller]
    pub fn min(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("min", |leaf, levels| self.fold(leaf, Binary::Min, leaf.dtype().extremes().1, levels))
    }

    /// The greatest element of each list, for each leaf, or NaN if any is. For an empty list it is
    /// minus infinity, or the type's least value.
    #[track_caller]
    pub fn max(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("max", |leaf, levels| self.fold(leaf, Binary::Max, leaf.dtype().extremes().0, levels))
    }

    /// Turns each list of exactly `N` elements into what `f` makes of them. `f` sees one list, and
    /// is traced once.
    ///
    /// A list of another size is an error. Inside [`jit`](crate::jit), and for a missing list, the
    /// result is NaN for floats and zero otherwise.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let pairs = Ragged::from_vecs(&[[5, 3], [4, 9]])?;
    /// assert_eq!(pairs.read::<i32>(&pairs.transform(|[a, b]| a - b)?)?, [2, -5]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn transform<const N: usize, U: Tree>(&self, f: impl FnOnce([&T; N]) -> Result<U>) -> Result<U> {
        let _origin = Origin::enter_caller();
        let results = self.compute("transform", |Capacity { lists, elements }| {
            let fits = (self.sizes()?.eq(self.len.constant(N))? & self.present())?;
            // The other slots repeat a list that fits: on arbitrary numbers `f` might have no finite gradient.
            let some = fits.select(&self.starts, &self.len.constant(MISSING)?)?.reduce(Reduction::Max, &[self.list])?;
            let (starts, any) = (fits.select(&self.starts, &some)?, some.ge(zero(&some)?)?);
            let column = |place| Ok(masked_rows(&self.content, elements, &starts.with(Add, place)?, &any)?.values);
            let columns = (0..N).map(column).collect::<Result<Vec<T>>>()?;
            let results = vmap_along(lists, &columns, |list| f(std::array::from_fn(|place| &list[place])))?;
            tree_map(&results, |leaf| match leaf.dtype().is_float() {
                true => fits.select(leaf, &leaf.constant(f64::NAN)?),
                false => fits.select(leaf, &zero(leaf)?),
            })
        })?;
        let misfit = first_fault(|| {
            let sizes = self.sizes()?;
            Ok(((sizes.ne(N)? & self.present())?, [iota(sizes.axes()[0], DType::I32)?, sizes]))
        })?;
        if let Some([list, size]) = misfit {
            bail!(
                InvalidArgument,
                "Ragged::transform: list {list} has {size} elements, not {N}; first `select` the lists of that size"
            );
        }
        Ok(results)
    }

    /// Gives `f` each leaf, and the number of levels for [`fold`](Self::fold).
    fn per_leaf(&self, name: &str, f: impl Fn(&NamedArray, u32) -> Result<NamedArray>) -> Result<T> {
        let levels = named(name, || self.levels())?;
        self.compute(name, |capacity| tree_map(&self.content, |leaf| f(leaf, levels)?.led_by(capacity.lists)))
    }

    /// How many levels the longest list needs, in steps. Inside a trace any list may be the whole content.
    fn levels(&self) -> Result<u32> {
        let bits = |size: usize| size.max(1).ilog2() + 1;
        let all = bits(self.capacity()?.elements.size);
        if is_tracing() || self.starts.is_placeholder() {
            return Ok(all);
        }
        let longest = fused(|| self.sizes()?.reduce(Reduction::Max, &[self.list]))?.item::<i32>()?;
        Ok(all.min(bits(longest.max(0) as usize).next_multiple_of(STAGE)))
    }

    fn sums(&self, leaf: NamedArray, levels: u32) -> Result<NamedArray> {
        let operands = [leaf, self.starts.clone(), self.stops.clone()];
        let portable = |operands: Vec<NamedArray>| {
            let lists = Self { starts: operands[1].clone(), stops: operands[2].clone(), ..self.clone() };
            Ok(vec![lists.fold(&operands[0], Add, Number::Integer(0), levels)?])
        };
        Ok(on_lists(ListOperation::Sum, &operands, portable)?.remove(0))
    }

    /// Joins the rows of each list by `op`.
    ///
    /// Neighbouring rows are joined in pairs, those in pairs again, and so on, and any list is made
    /// of at most two of the blocks of each level. Unlike a scatter this allows lists to overlap,
    /// and unlike a difference of running sums it rounds no list by the size of another.
    fn fold(&self, leaf: &NamedArray, op: Binary, identity: Number, levels: u32) -> Result<NamedArray> {
        let (name, identity) = (self.element, leaf.constant(identity)?);
        let (mut blocks, mut result) = (leaf.clone(), identity.clone());
        let pair = Axis::new("#pair", 2);
        let [starts, stops] =
            [&self.starts, &self.stops].map(|bounds| bounds.with(Binary::Max, 0)?.convert(DType::U32));
        let (starts, stops) = (starts?, stops?);
        for level in 0..levels {
            // The whole blocks in a list are `low..high`. The next level has all but an odd one at each end.
            let low = starts.with(Add, (1u32 << level) - 1)?.with(ShiftRight, level)?;
            let high = stops.with(ShiftRight, level)?;
            for (end, block) in [(&low, low.clone()), (&high, high.with(Sub, 1)?)] {
                let stands_out = (end.with(And, 1)?.convert(DType::Bool)? & low.lt(&high))?;
                result = result
                    .binary(op, &stands_out.select(&blocks.gather(name, &block.convert(DType::I32)?)?, &identity)?)?;
            }
            let size = blocks.axis(name.as_str())?.size;
            if level % STAGE == STAGE - 1 {
                result = apart(result)?;
            }
            let half = name.sized(size.div_ceil(2));
            let pairs = lengthened(&blocks, name.sized(2 * half.size), 0)?.reshaped(&[name], &[half, pair])?;
            let side = |side| pairs.sliced(pair.name.sized(1), side)?.reshaped(&[pair.name], &[]);
            blocks = apart(side(0)?.binary(op, &side(1)?)?)?;
        }
        Ok(result)
    }
}
