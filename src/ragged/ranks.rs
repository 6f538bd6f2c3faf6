//! Counting the true flags before any position, without a running sum over all of them.
//!
//! XLA's running sum writes several temporaries of its input's size. Here the flags are packed 32
//! to a word, only the words are summed, and the rest of a count is a population count, which
//! fuses into whatever uses it.

use super::capacity::lengthened;
use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary::{Add, And, Mul, ShiftLeft, ShiftRight, Sub};
use crate::ir::{NamedArray, Reduction, ScatterMode, constant, iota};

const BITS: usize = 32;

/// Flags along an axis. It is made and used inside one trace.
pub(super) struct Ranks {
    axis: Axis,
    /// The flags, lowest bit first.
    words: NamedArray,
    /// How many flags are true before each word.
    before: NamedArray,
    /// How many are true in all.
    pub total: NamedArray,
}

/// The axes of the words that hold flags along `axis`, and of the bits in one.
fn split(axis: Axis) -> [Axis; 2] {
    [Axis::new("#word", axis.size.div_ceil(BITS)), Axis::new("#bit", BITS)]
}

/// The number of set bits in each u32, as an i32.
fn ones(words: &NamedArray) -> Result<NamedArray> {
    let pairs = words.binary(Sub, &words.with(ShiftRight, 1)?.with(And, 0x5555_5555)?)?;
    let nibbles = pairs.with(And, 0x3333_3333)?.binary(Add, &pairs.with(ShiftRight, 2)?.with(And, 0x3333_3333)?)?;
    let bytes = nibbles.binary(Add, &nibbles.with(ShiftRight, 4)?)?.with(And, 0x0f0f_0f0f)?;
    bytes.with(Mul, 0x0101_0101)?.with(ShiftRight, 24)?.convert(DType::I32)
}

/// The word with only the bit at `place` set. It is zero for a place of 32.
fn bit(place: &NamedArray) -> Result<NamedArray> {
    constant(DType::U32, 1)?.binary(ShiftLeft, &place.convert(DType::U32)?)
}

impl Ranks {
    /// `flags` are booleans along one axis.
    pub fn of(flags: &NamedArray) -> Result<Self> {
        let axis = flags.axes()[0];
        let [word, place] = split(axis);
        let grid = lengthened(flags, axis.name.sized(word.size * BITS), 0)?.reshaped(&[axis.name], &[word, place])?;
        let bits = grid.convert(DType::U32)?.binary(ShiftLeft, &iota(place, DType::U32)?)?;
        Self::from_words(axis, bits.reduce(Reduction::Sum, &[place.name])?)
    }

    /// Flags along `axis` that are true at those `positions` that are `wanted`, which must differ.
    pub fn at(axis: Axis, positions: &NamedArray, wanted: &NamedArray) -> Result<Self> {
        let [word, _] = split(axis);
        let bits = wanted.select(&bit(&positions.with(And, BITS - 1)?)?, &constant(DType::U32, 0)?)?;
        let words = NamedArray::cleared(&Type::new([word], DType::U32)?)?;
        let index = positions.with(ShiftRight, BITS.ilog2())?;
        Self::from_words(axis, words.scatter(word.name, ScatterMode::Add, &index, &bits)?)
    }

    fn from_words(axis: Axis, words: NamedArray) -> Result<Self> {
        let (name, counts) = (words.axes()[0].name, ones(&words)?);
        let before = counts.cumulative_sum(name, false)?.binary(Sub, &counts)?;
        Ok(Self { axis, words, before, total: counts.reduce(Reduction::Sum, &[name])? })
    }

    fn word(&self) -> Name {
        self.words.axes()[0].name
    }

    /// How many flags are true before each of `positions`, which go up to the axis's size.
    pub fn before(&self, positions: &NamedArray) -> Result<NamedArray> {
        let index = positions.with(ShiftRight, BITS.ilog2())?;
        let lower = bit(&positions.with(And, BITS - 1)?)?.with(Sub, 1)?;
        let within = ones(&self.words.gather(self.word(), &index)?.binary(And, &lower)?)?;
        let counts = self.before.gather(self.word(), &index)?.binary(Add, &within)?;
        positions.lt(positions.constant(self.axis.size))?.select(&counts, &self.total)
    }

    /// Applies `f` to how many flags are true up to and including each position, to the flag
    /// there, and to the position. They come as grids, where no word needs a gather.
    fn each(&self, f: impl FnOnce(NamedArray, NamedArray, NamedArray) -> Result<NamedArray>) -> Result<NamedArray> {
        let grid @ [word, place] = split(self.axis);
        let lifted = self
            .words
            .expanded(&grid)?
            .binary(ShiftLeft, &(constant(DType::U32, BITS - 1)? - iota(place, DType::U32))?)?;
        let counts = ones(&lifted)?.binary(Add, &self.before)?;
        let flags = lifted.with(ShiftRight, BITS - 1)?.convert(DType::Bool)?;
        let positions =
            iota(word, DType::I32)?.with(Mul, BITS)?.expanded(&grid)?.binary(Add, &iota(place, DType::I32)?)?;
        let flat = f(counts, flags, positions)?
            .reshaped(&[word.name, place.name], &[self.axis.name.sized(word.size * BITS)])?;
        flat.sliced(self.axis, 0)
    }

    /// How many flags are true up to and including each position.
    pub fn running(&self) -> Result<NamedArray> {
        self.each(|counts, _, _| Ok(counts))
    }

    /// Where each entry goes, so that those whose flags are true come first and keep their order.
    ///
    /// The others go to the end. A scatter that dropped them would branch on every flag, and
    /// mispredict.
    pub fn destinations(&self) -> Result<Destinations> {
        let index = self.each(|counts, flags, positions| {
            let from_end = (counts.with(Add, self.axis.size - 1)? - positions)?;
            flags.select(&counts.with(Sub, 1)?, &from_end)
        })?;
        Ok(Destinations(index))
    }
}

/// A permutation along one axis.
pub(super) struct Destinations(NamedArray);

impl Destinations {
    pub fn apply(&self, array: &NamedArray) -> Result<NamedArray> {
        NamedArray::cleared(array.ty())?.scatter(self.0.axes()[0].name, ScatterMode::Set, &self.0, array)
    }
}
