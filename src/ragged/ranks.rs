//! Counting and finding true flags, without a cumulative sum over all of them.
//!
//! XLA's cumulative sum adds 16 terms for every entry, and writes temporaries as large as its input. Here the flags are
//! packed 32 to a word, and only the counts of whole words are summed. The rest of a count comes from the bits of one
//! word, which XLA fuses into whatever uses the count.
//!
//! The rank of a true flag is the number of true flags before it.

use super::bits::{BITS, count_ones, locate, nth_set_bit};
use super::capacity::{materialize_if_large, padded_to};
use super::zero;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary::{Add, And, Min, Mul, ShiftLeft, ShiftRight, Sub};
use crate::ir::{Reduction, ScatterMode};
use crate::trace::{NamedArray, constant, iota};

/// An axis reshaped into rows of equal width. The last row may be padded.
#[derive(Clone, Copy)]
struct RowGrid {
    axis: Axis,
    row: Axis,
    column: Axis,
}

impl RowGrid {
    fn new(axis: Axis, width: usize) -> Self {
        Self { axis, row: Axis::new("#row", axis.size.div_ceil(width)), column: Axis::new("#column", width) }
    }

    fn axes(self) -> [Axis; 2] {
        [self.row, self.column]
    }

    /// The original axis, padded to a whole number of rows.
    fn padded(self) -> Axis {
        self.axis.name.sized(self.row.size * self.column.size)
    }

    /// Pads `array` with zeros, and reshapes it into rows.
    fn split_rows(self, array: &NamedArray) -> Result<NamedArray> {
        padded_to(array, self.padded(), 0)?.reshaped(&[self.axis.name], &self.axes())
    }

    /// Flattens the rows back into the padded axis.
    fn join_rows(self, grid: &NamedArray) -> Result<NamedArray> {
        grid.reshaped(&[self.row.name, self.column.name], &[self.padded()])
    }

    /// The exclusive cumulative sum of `totals` over the rows. It is materialized, because fusing it would keep its
    /// consumers from vectorizing.
    fn sums_before(self, totals: &NamedArray) -> Result<NamedArray> {
        materialize_if_large(totals.cumulative_sum(self.row.name, false)?.binary(Sub, totals)?)
    }
}

/// The inclusive cumulative sum of i32 sizes along their only axis, saturating at `limit`.
pub(super) fn running_sum(values: &NamedArray, limit: usize) -> Result<NamedArray> {
    let grid = RowGrid::new(values.axes()[0], 8);
    let (values, column) = (grid.split_rows(values)?.convert(DType::I64)?, grid.column);
    let mut sums = grid.sums_before(&values.reduce(Reduction::Sum, &[column.name])?)?.expanded(&grid.axes())?;
    for index in 0..column.size {
        let term = values.sliced(column.name.sized(1), index)?.reshaped(&[column.name], &[])?;
        let reached = iota(column, DType::I32)?.ge(constant(DType::I32, index)?)?.expanded(&grid.axes())?;
        sums = sums.binary(Add, &reached.select(&term, &zero(&term)?)?)?;
    }
    grid.join_rows(&materialize_if_large(sums.with(Min, limit)?.convert(DType::I32)?)?)?.sliced(grid.axis, 0)
}

/// Boolean flags along one axis, packed so that their ranks are cheap to compute. It must be created and used inside
/// one trace.
pub(super) struct FlagRanks {
    grid: RowGrid,
    /// The flags packed into u32 words, lowest bit first.
    words: NamedArray,
    /// The number of true flags before each word.
    before: NamedArray,
    /// The total number of true flags.
    pub total: NamedArray,
}

impl FlagRanks {
    /// Packs `flags`, which are booleans along one axis.
    pub fn of(flags: &NamedArray) -> Result<Self> {
        let grid = RowGrid::new(flags.axes()[0], BITS);
        let bits = grid.split_rows(flags)?.convert(DType::U32)?.binary(ShiftLeft, &iota(grid.column, DType::U32)?)?;
        Self::from_words(grid, bits.reduce(Reduction::Sum, &[grid.column.name])?)
    }

    fn from_words(grid: RowGrid, words: NamedArray) -> Result<Self> {
        let counts = count_ones(&words)?;
        Ok(Self {
            grid,
            words,
            before: grid.sums_before(&counts)?,
            total: counts.reduce(Reduction::Sum, &[grid.row.name])?,
        })
    }

    /// The number of true flags before each of `positions`. A position may be equal to the size of the axis.
    pub fn before(&self, positions: &NamedArray) -> Result<NamedArray> {
        let ([word, bit], row) = (locate(positions)?, self.grid.row.name);
        let within = count_ones(&self.words.gather(row, &word)?.binary(And, &bit.with(Sub, 1)?)?)?;
        let counts = self.before.gather(row, &word)?.binary(Add, &within)?;
        positions.lt(positions.constant(self.grid.axis.size))?.select(&counts, &self.total)
    }

    /// For each position, the rank of the last true flag at or before it, and whether the flag at that position is
    /// true.
    fn inclusive_ranks(&self) -> Result<[NamedArray; 2]> {
        let grid = self.grid;
        let later_bits = (constant(DType::U32, BITS - 1)? - iota(grid.column, DType::U32))?;
        let shifted = self.words.expanded(&grid.axes())?.binary(ShiftLeft, &later_bits)?;
        let ranks = count_ones(&shifted)?.binary(Add, &self.before)?.with(Sub, 1)?;
        let flags = shifted.with(ShiftRight, BITS - 1)?.convert(DType::Bool)?;
        Ok([grid.join_rows(&ranks)?.sliced(grid.axis, 0)?, grid.join_rows(&flags)?.sliced(grid.axis, 0)?])
    }

    /// Moves the entries of `array` whose flags are true to the front, in order, and fills the rest with the scalar
    /// `fill`.
    pub fn compact(&self, array: &NamedArray, fill: &NamedArray) -> Result<NamedArray> {
        let (axis, [ranks, flags]) = (self.grid.axis, self.inclusive_ranks()?);
        // A scatter that dropped the unflagged entries would branch on every flag, and often mispredict. Instead they
        // are all written to the last position, which is unused if any entry is unflagged. That position is corrected
        // afterwards.
        let end = axis.size.saturating_sub(1);
        let last = constant(DType::I32, end)?;
        let destinations = flags.select(&ranks, &last)?;
        let moved = fill.expanded(array.axes())?.scatter(axis.name, ScatterMode::Set, &destinations, array)?;
        let last_value = self.total.gt(&last)?.select(&array.sliced(axis.name.sized(1), end)?, fill)?;
        moved.with_window(&[axis.name], &last_value, &[&last])
    }

    /// The positions of the true flags in order, followed by arbitrary numbers.
    ///
    /// For large arrays, a gather with these positions is faster than [`compact`](Self::compact), because it runs on
    /// all cores and the computation of its index is fused into it.
    pub fn positions(&self) -> Result<NamedArray> {
        let grid = self.grid;
        // Each word lists the positions of its set bits. These positions form one contiguous run of the result.
        let ranks = iota(grid.column, DType::U32)?.expanded(&grid.axes())?;
        let set_bits = nth_set_bit(&self.words.expanded(&grid.axes())?, &ranks)?.convert(DType::U8)?.materialized()?;
        let runs = Runs::new(grid.axis, &self.before, &self.words.ne(zero(&self.words)?)?)?;
        let slots = runs.sources(&iota(grid.row, DType::I32)?.with(Mul, BITS)?)?;
        let bit_positions = grid.join_rows(&set_bits)?.gather(grid.axis.name, &slots)?.convert(DType::I32)?;
        slots.with(And, -(BITS as i32))?.binary(Add, &bit_positions)
    }
}

/// A division of an axis into consecutive runs of rows, beginning at row 0.
pub(super) struct Runs {
    starts: NamedArray,
    /// Which runs have at least one row.
    nonempty: FlagRanks,
    /// For each row, the rank of its run among the non-empty runs.
    run_ranks: NamedArray,
}

impl Runs {
    pub fn new(axis: Axis, starts: &NamedArray, nonempty: &NamedArray) -> Result<Self> {
        let (grid, [word, bit]) = (RowGrid::new(axis, BITS), locate(starts)?);
        let words = NamedArray::cleared(&Type::new([grid.row], DType::U32)?)?;
        let words = words.scatter(grid.row.name, ScatterMode::Add, &word, &nonempty.select(&bit, &zero(&bit)?)?)?;
        let [run_ranks, _] = FlagRanks::from_words(grid, words)?.inclusive_ranks()?;
        // The runs may be indexed by the axis `#row`. Their own grid needs that name, so the axis is renamed first.
        let nonempty = FlagRanks::of(&Self::renamed(nonempty)?)?;
        Ok(Self { starts: starts.clone(), nonempty, run_ranks })
    }

    fn renamed(per_run: &NamedArray) -> Result<NamedArray> {
        per_run.rename(per_run.axes()[0].name(), "#run")
    }

    /// Repeats the value of each run for all of its rows.
    pub fn repeat_per_row(&self, per_run: &NamedArray) -> Result<NamedArray> {
        let values = materialize_if_large(self.nonempty.compact(&Self::renamed(per_run)?, &zero(per_run)?)?)?;
        values.gather(self.nonempty.grid.axis.name, &self.run_ranks)
    }

    /// The source index of each row, if each run is copied from consecutive rows that start at its entry of `origins`.
    pub fn sources(&self, origins: &NamedArray) -> Result<NamedArray> {
        let shifts = self.repeat_per_row(&origins.binary(Sub, &self.starts)?)?;
        shifts.binary(Add, &iota(self.run_ranks.axes()[0], DType::I32)?)
    }
}
