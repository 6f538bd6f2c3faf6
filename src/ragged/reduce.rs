//! Reducing each list to one value.

use super::capacity::{materialize_if_large, padded_to};
use super::checks::first_violation;
use super::take::masked_rows;
use super::{Capacity, MISSING, Ragged, with_error_label, zero};
use crate::axis::Axis;
use crate::dtype::{DType, Number};
use crate::error::{Result, bail};
use crate::ir::Binary::{self, Add, And, ShiftRight, Sub};
use crate::ir::{ListOperation, Reduction};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused, iota, is_tracing, on_lists};
use crate::transform::vmap_along;
use crate::tree::{Tree, tree_map};

/// The number of levels of a fold that are fused into one loop. A single loop over all levels takes 50% longer.
const LEVELS_PER_LOOP: u32 = 4;

impl<T: Tree + Clone> Ragged<T> {
    /// The sum of each list, for each leaf of the content. An empty list gives 0. Booleans and integers of fewer than
    /// 32 bits are summed in 32 bits.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 3], vec![5]])?;
    /// assert_eq!(lists.read::<i32>(&lists.sum()?)?, [4, 5]);
    /// assert_eq!(lists.read::<f32>(&lists.mean()?)?, [2.0, 5.0]);
    /// assert_eq!(lists.read::<i32>(&lists.min()?)?, [1, 5]);
    /// assert_eq!(lists.read::<i32>(&lists.max()?)?, [3, 5]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn sum(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("sum", |leaf, levels| {
            let leaf = leaf.sum([""; 0])?;
            self.sums(leaf.convert(leaf.dtype().accumulator())?, levels)?.convert(leaf.dtype())
        })
    }

    /// The mean of each list, for each leaf of the content. An empty list gives NaN, and the mean of integers is an
    /// f32. See the example of [`sum`](Self::sum).
    #[track_caller]
    pub fn mean(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("mean", |leaf, levels| {
            let dtype = if leaf.dtype().is_float() { leaf.dtype() } else { DType::F32 };
            let sums = self.sums(leaf.convert(dtype.accumulator())?, levels)?;
            (&sums / self.sizes()?.convert(sums.dtype()))?.convert(dtype)
        })
    }

    /// The minimum of each list, for each leaf of the content, or NaN if the list contains a NaN. An empty list gives
    /// infinity, or the largest value of the dtype. See the example of [`sum`](Self::sum).
    #[track_caller]
    pub fn min(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("min", |leaf, levels| self.fold(leaf, Binary::Min, leaf.dtype().extremes().1, levels))
    }

    /// The maximum of each list, for each leaf of the content, or NaN if the list contains a NaN. An empty list gives
    /// negative infinity, or the smallest value of the dtype. See the example of [`sum`](Self::sum).
    #[track_caller]
    pub fn max(&self) -> Result<T> {
        let _origin = Origin::enter_caller();
        self.per_leaf("max", |leaf, levels| self.fold(leaf, Binary::Max, leaf.dtype().extremes().0, levels))
    }

    /// Maps each list, which must have exactly `N` elements, to one value. As under `vmap`, `f` receives the elements
    /// of one list and is traced once. For a missing list the result is NaN for floats, and zero for other dtypes.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let pairs = Ragged::from_vecs(&[[5, 3], [4, 9]])?;
    /// assert_eq!(pairs.read::<i32>(&pairs.transform(|[a, b]| a - b)?)?, [2, -5]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a list has another size. Inside [`jit`](crate::jit)
    ///   such a list is treated as missing instead.
    /// - Any error that `f` returns.
    #[track_caller]
    pub fn transform<const N: usize, U: Tree>(&self, f: impl FnOnce([&T; N]) -> Result<U>) -> Result<U> {
        let _origin = Origin::enter_caller();
        let results = self.compute("transform", |Capacity { lists, elements }| {
            let fits = (self.sizes()?.eq(self.len.constant(N))? & self.present())?;
            // All other slots repeat a list of the right size, because `f` might have no finite gradient on arbitrary
            // values.
            let fallback_start =
                fits.select(&self.starts, &self.len.constant(MISSING)?)?.reduce(Reduction::Max, &[self.list])?;
            let (starts, has_fallback) =
                (fits.select(&self.starts, &fallback_start)?, fallback_start.ge(zero(&fallback_start)?)?);
            let column = |position| {
                Ok(masked_rows(&self.content, elements, &starts.with(Add, position)?, &has_fallback)?.values)
            };
            let columns = (0..N).map(column).collect::<Result<Vec<T>>>()?;
            let results = vmap_along(lists, &columns, |list| f(std::array::from_fn(|position| &list[position])))?;
            tree_map(&results, |leaf| match leaf.dtype().is_float() {
                true => fits.select(leaf, &leaf.constant(f64::NAN)?),
                false => fits.select(leaf, &zero(leaf)?),
            })
        })?;
        let wrong_size = first_violation(|| {
            let sizes = self.sizes()?;
            Ok(((sizes.ne(N)? & self.present())?, [iota(sizes.axes()[0], DType::I32)?, sizes]))
        })?;
        if let Some([list, size]) = wrong_size {
            bail!(
                InvalidArgument,
                "Ragged::transform: list {list} has {size} elements, not {N}; first `select` the lists of that size"
            );
        }
        Ok(results)
    }

    /// Maps each leaf of the content with `f`, which also receives the number of levels for [`fold`](Self::fold).
    fn per_leaf(&self, name: &str, f: impl Fn(&NamedArray, u32) -> Result<NamedArray>) -> Result<T> {
        let levels = with_error_label(name, || self.levels())?;
        self.compute(name, |capacity| tree_map(&self.content, |leaf| f(leaf, levels)?.led_by(capacity.lists)))
    }

    /// The number of fold levels that the longest list needs, rounded up to whole loops. Inside a trace the sizes are
    /// not known, so it assumes that a list may span the whole content.
    fn levels(&self) -> Result<u32> {
        let levels_for = |size: usize| size.max(1).ilog2() + 1;
        let max_levels = levels_for(self.capacity()?.elements.size);
        if is_tracing() || self.starts.is_placeholder() {
            return Ok(max_levels);
        }
        let longest = fused(|| self.sizes()?.reduce(Reduction::Max, &[self.list]))?.item::<i32>()?;
        Ok(max_levels.min(levels_for(longest.max(0) as usize).next_multiple_of(LEVELS_PER_LOOP)))
    }

    /// The sum of `leaf` over each list. It uses the platform's kernel if there is one, and [`fold`](Self::fold)
    /// otherwise.
    fn sums(&self, leaf: NamedArray, levels: u32) -> Result<NamedArray> {
        let operands = [leaf, self.starts.clone(), self.stops.clone()];
        let portable = |operands: Vec<NamedArray>| {
            let lists = Self { starts: operands[1].clone(), stops: operands[2].clone(), ..self.clone() };
            Ok(vec![lists.fold(&operands[0], Add, Number::Integer(0), levels)?])
        };
        Ok(on_lists(ListOperation::Sum, &operands, portable)?.remove(0))
    }

    /// Reduces the rows of each list with `op`, as a segment tree does.
    ///
    /// Each level combines adjacent pairs of the blocks of the level below, starting from single rows. Any list is then
    /// made of at most two blocks of each level. Unlike a scatter, this allows lists to overlap. Unlike a difference of
    /// cumulative sums, it does not lose the precision of a small list next to a large one.
    fn fold(&self, leaf: &NamedArray, op: Binary, identity: Number, levels: u32) -> Result<NamedArray> {
        let (name, identity) = (self.element, leaf.constant(identity)?);
        let (mut blocks, mut result) = (leaf.clone(), identity.clone());
        let pair = Axis::new("#pair", 2);
        let [starts, stops] =
            [&self.starts, &self.stops].map(|bounds| bounds.with(Binary::Max, 0)?.convert(DType::U32));
        let (starts, stops) = (starts?, stops?);
        for level in 0..levels {
            // The blocks `low..high` of this level are entirely inside the list. The next level covers all of them,
            // except for an unpaired block at either end, which is added to the result now.
            let low = starts.with(Add, (1u32 << level) - 1)?.with(ShiftRight, level)?;
            let high = stops.with(ShiftRight, level)?;
            for (end, block) in [(&low, low.clone()), (&high, high.with(Sub, 1)?)] {
                let is_unpaired = (end.with(And, 1)?.convert(DType::Bool)? & low.lt(&high))?;
                let block_value = blocks.gather(name, &block.convert(DType::I32)?)?;
                result = result.binary(op, &is_unpaired.select(&block_value, &identity)?)?;
            }
            let size = blocks.axis(name.as_str())?.size;
            if level % LEVELS_PER_LOOP == LEVELS_PER_LOOP - 1 {
                result = materialize_if_large(result)?;
            }
            let half = name.sized(size.div_ceil(2));
            let pairs = padded_to(&blocks, name.sized(2 * half.size), 0)?.reshaped(&[name], &[half, pair])?;
            let side = |side| pairs.sliced(pair.name.sized(1), side)?.reshaped(&[pair.name], &[]);
            blocks = materialize_if_large(side(0)?.binary(op, &side(1)?)?)?;
        }
        Ok(result)
    }
}
