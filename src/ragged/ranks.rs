//! Counting and finding true flags, without a running sum over all of them.
//!
//! XLA's running sum adds up 16 terms for every entry, and writes temporaries of its input's size.
//! Here the flags are packed 32 to a word, only the words are summed, and the rest of a count comes
//! from the bits of one word, which fuses into whatever uses it.

use super::bits::{BITS, locate, ones, place_of};
use super::capacity::{apart, lengthened};
use super::zero;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary::{Add, And, Min, Mul, ShiftLeft, ShiftRight, Sub};
use crate::ir::{Reduction, ScatterMode};
use crate::trace::{NamedArray, constant, iota};

/// An axis cut into rows of one width, the last of which may be padded.
#[derive(Clone, Copy)]
struct RowGrid {
    axis: Axis,
    row: Axis,
    place: Axis,
}

impl RowGrid {
    fn new(axis: Axis, width: usize) -> Self {
        Self { axis, row: Axis::new("#row", axis.size.div_ceil(width)), place: Axis::new("#place", width) }
    }

    fn axes(self) -> [Axis; 2] {
        [self.row, self.place]
    }

    fn padded(self) -> Axis {
        self.axis.name.sized(self.row.size * self.place.size)
    }

    fn cut(self, array: &NamedArray) -> Result<NamedArray> {
        lengthened(array, self.padded(), 0)?.reshaped(&[self.axis.name], &self.axes())
    }

    fn join(self, grid: &NamedArray) -> Result<NamedArray> {
        grid.reshaped(&[self.row.name, self.place.name], &[self.padded()])
    }

    /// The sum of `totals` over the rows before each. Fused, it would keep its users from vectorizing.
    fn before(self, totals: &NamedArray) -> Result<NamedArray> {
        apart(totals.cumulative_sum(self.row.name, false)?.binary(Sub, totals)?)
    }
}

/// The running sum of i32 sizes along their one axis, each entry included, which stops at `most`.
pub(super) fn running_sum(values: &NamedArray, most: usize) -> Result<NamedArray> {
    let grid = RowGrid::new(values.axes()[0], 8);
    let (values, place) = (grid.cut(values)?.convert(DType::I64)?, grid.place);
    let mut sums = grid.before(&values.reduce(Reduction::Sum, &[place.name])?)?.expanded(&grid.axes())?;
    for index in 0..place.size {
        let term = values.sliced(place.name.sized(1), index)?.reshaped(&[place.name], &[])?;
        let reached = iota(place, DType::I32)?.ge(constant(DType::I32, index)?)?.expanded(&grid.axes())?;
        sums = sums.binary(Add, &reached.select(&term, &zero(&term)?)?)?;
    }
    grid.join(&apart(sums.with(Min, most)?.convert(DType::I32)?)?)?.sliced(grid.axis, 0)
}

/// Flags along an axis. It is made and used inside one trace.
pub(super) struct Ranks {
    grid: RowGrid,
    /// The flags, lowest bit first.
    words: NamedArray,
    /// How many flags are true before each word.
    before: NamedArray,
    /// How many are true in all.
    pub total: NamedArray,
}

impl Ranks {
    /// `flags` are booleans along one axis.
    pub fn of(flags: &NamedArray) -> Result<Self> {
        let grid = RowGrid::new(flags.axes()[0], BITS);
        let bits = grid.cut(flags)?.convert(DType::U32)?.binary(ShiftLeft, &iota(grid.place, DType::U32)?)?;
        Self::from_words(grid, bits.reduce(Reduction::Sum, &[grid.place.name])?)
    }

    fn from_words(grid: RowGrid, words: NamedArray) -> Result<Self> {
        let counts = ones(&words)?;
        Ok(Self { grid, words, before: grid.before(&counts)?, total: counts.reduce(Reduction::Sum, &[grid.row.name])? })
    }

    /// How many flags are true before each of `positions`, which go up to the axis's size.
    pub fn before(&self, positions: &NamedArray) -> Result<NamedArray> {
        let ([word, bit], row) = (locate(positions)?, self.grid.row.name);
        let within = ones(&self.words.gather(row, &word)?.binary(And, &bit.with(Sub, 1)?)?)?;
        let counts = self.before.gather(row, &word)?.binary(Add, &within)?;
        positions.lt(positions.constant(self.grid.axis.size))?.select(&counts, &self.total)
    }

    /// For each position, the rank of the last true flag up to there, and whether its own is true.
    fn latest(&self) -> Result<[NamedArray; 2]> {
        let grid = self.grid;
        let later = (constant(DType::U32, BITS - 1)? - iota(grid.place, DType::U32))?;
        let lifted = self.words.expanded(&grid.axes())?.binary(ShiftLeft, &later)?;
        let ranks = ones(&lifted)?.binary(Add, &self.before)?.with(Sub, 1)?;
        let flags = lifted.with(ShiftRight, BITS - 1)?.convert(DType::Bool)?;
        Ok([grid.join(&ranks)?.sliced(grid.axis, 0)?, grid.join(&flags)?.sliced(grid.axis, 0)?])
    }

    /// The entries of `array` whose flags are true, in their order, and then the scalar `fill`.
    pub fn compact(&self, array: &NamedArray, fill: &NamedArray) -> Result<NamedArray> {
        let (axis, [ranks, flags]) = (self.grid.axis, self.latest()?);
        // A scatter that dropped the others would branch on every flag, and mispredict. They all go
        // to the last place, which is spare if there are any.
        let end = axis.size.saturating_sub(1);
        let last = constant(DType::I32, end)?;
        let places = flags.select(&ranks, &last)?;
        let moved = fill.expanded(array.axes())?.scatter(axis.name, ScatterMode::Set, &places, array)?;
        let value = self.total.gt(&last)?.select(&array.sliced(axis.name.sized(1), end)?, fill)?;
        moved.with_window(&[axis.name], &value, &[&last])
    }

    /// The positions of the true flags in their order, and then arbitrary numbers.
    ///
    /// For many entries a gather by these beats [`compact`](Self::compact): it runs on all cores,
    /// and its index is fused.
    pub fn positions(&self) -> Result<NamedArray> {
        let grid = self.grid;
        // Each word lists the places of its own set bits, and its true flags are one run of the result.
        let ranks = iota(grid.place, DType::U32)?.expanded(&grid.axes())?;
        let listed = place_of(&self.words.expanded(&grid.axes())?, &ranks)?.convert(DType::U8)?.materialized()?;
        let runs = Runs::new(grid.axis, &self.before, &self.words.ne(zero(&self.words)?)?)?;
        let slots = runs.sources(&iota(grid.row, DType::I32)?.with(Mul, BITS)?)?;
        let places = grid.join(&listed)?.gather(grid.axis.name, &slots)?.convert(DType::I32)?;
        slots.with(And, -(BITS as i32))?.binary(Add, &places)
    }
}

/// Runs of rows that lie back to back along an axis, from its first row.
pub(super) struct Runs {
    starts: NamedArray,
    /// Which runs have rows.
    filled: Ranks,
    /// For each row, the rank of its run among those.
    owners: NamedArray,
}

impl Runs {
    pub fn new(axis: Axis, starts: &NamedArray, filled: &NamedArray) -> Result<Self> {
        let (grid, [word, bit]) = (RowGrid::new(axis, BITS), locate(starts)?);
        let words = NamedArray::cleared(&Type::new([grid.row], DType::U32)?)?;
        let words = words.scatter(grid.row.name, ScatterMode::Add, &word, &filled.select(&bit, &zero(&bit)?)?)?;
        let [owners, _] = Ranks::from_words(grid, words)?.latest()?;
        // The runs may be along a grid's rows, which is a name that their own grid needs.
        let filled = Ranks::of(&Self::renamed(filled)?)?;
        Ok(Self { starts: starts.clone(), filled, owners })
    }

    fn renamed(per_run: &NamedArray) -> Result<NamedArray> {
        per_run.rename(per_run.axes()[0].name(), "#run")
    }

    /// Repeats each run's value for its rows.
    pub fn spread(&self, per_run: &NamedArray) -> Result<NamedArray> {
        let values = apart(self.filled.compact(&Self::renamed(per_run)?, &zero(per_run)?)?)?;
        values.gather(self.filled.grid.axis.name, &self.owners)
    }

    /// Where each row comes from, if the runs come from `origins`.
    pub fn sources(&self, origins: &NamedArray) -> Result<NamedArray> {
        self.spread(&origins.binary(Sub, &self.starts)?)?.binary(Add, &iota(self.owners.axes()[0], DType::I32)?)
    }
}
