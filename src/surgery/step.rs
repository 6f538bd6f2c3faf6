//! Resizing one dimension of one tensor in bounded memory.
//!
//! The tensor is seen as `[outer, row, inner]`. Where one outer slice is small, many are handled at
//! once in memory; otherwise kept rows go from file to file, and new ones are made tile by tile.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::meter::Meter;
use super::sinusoid;
use crate::axis::{Axis, Type};
use crate::axis_map::Sinusoid;
use crate::dtype::{DType, bits_of};
use crate::error::Result;
use crate::random::Key;
use crate::resize::RunningMoments;
use crate::runtime::Storage;
use crate::store::span::Span;
use crate::trace::{NamedArray, fused};

/// The most elements that XLA sees at once. The bytes of a fill depend on it.
pub(super) const TILE: usize = 1 << 20;
/// The most elements of one row in a tile.
const TILE_WIDTH: usize = 1 << 16;
const ROW: &str = "row";

/// A change of the middle dimension of `[outer, old, inner]` to `new`.
pub(super) struct DimensionResize {
    pub dtype: DType,
    /// What lies around that, from the outside in, where the dimension is one term of a sum.
    pub frames: Vec<SliceMargins>,
    pub outer: usize,
    pub old: usize,
    pub new: usize,
    pub inner: usize,
    /// The old rows with which the output begins.
    pub kept: Arc<[Range<usize>]>,
    /// Written in order, after the kept rows and over them.
    pub blocks: Vec<NewRows>,
}

/// `count` equal slices, in each of which so many elements before and after the changing part stay as they are.
pub(super) struct SliceMargins {
    pub count: usize,
    pub before: usize,
    pub after: usize,
}

pub(super) struct NewRows {
    pub rows: Range<usize>,
    pub content: RowContent,
}

pub(super) enum RowContent {
    /// The bits of every element.
    Constant(u64),
    /// These old rows, as often as it takes.
    Repeat(Arc<[Range<usize>]>),
    /// The mean of these old rows, with noise if its stream is named.
    Moments { of: Arc<[Range<usize>]>, noise: Option<String> },
    /// Those from `first` on of `count` rows that are spread evenly over the old ones.
    Resampled { of: Range<usize>, first: usize, count: usize },
    /// The sines and cosines of each row's stored number.
    Sinusoid(Sinusoid),
    /// Noise with the moments of all old rows. Two blocks with the same stream and opposite signs sum to zero.
    Paired { stream: String, is_negated: bool },
    /// The old rows from the first on, rescaled.
    Scaled(Gain),
}

/// A factor for values that stand for themselves plus an offset, as the scales of Gemma's norms do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gain {
    pub factor: f64,
    pub offset: f64,
}

impl Gain {
    /// Whether it only changes exponents, and so rounds nothing.
    pub fn is_exact(self) -> bool {
        self.offset == 0.0 && self.factor.log2().fract() == 0.0
    }

    fn apply(self, values: &NamedArray) -> Result<NamedArray> {
        // As arguments, they leave the program the same for all tensors of a shape.
        let [factor, shift] = [self.factor, self.offset * (self.factor - 1.0)].map(NamedArray::scalar);
        let (dtype, wide) = (values.dtype(), values.dtype().accumulator());
        fused(|| ((values.cast(wide)? * factor.cast(wide)?)? + shift.cast(wide)?)?.cast(dtype))
    }
}

/// Both ends of a step, for some outer slices. Offsets count from the first of these.
enum Ends<'a> {
    Memory { input: &'a [u8], output: &'a mut [u8] },
    Files { inputs: &'a [Span], skip: u64, output: Span, meter: &'a Meter<'a> },
}

/// Reads from equally long `spans` as if they were one.
fn read_across(spans: &[Span], mut offset: u64, mut out: &mut [u8]) -> Result<()> {
    while !out.is_empty() {
        let each = spans[0].len();
        let (own, rest) = out.split_at_mut(out.len().min((each - offset % each) as usize));
        spans[(offset / each) as usize].read_at(offset % each, own)?;
        (offset, out) = (offset + own.len() as u64, rest);
    }
    Ok(())
}

impl Ends<'_> {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Memory { input, .. } => out.copy_from_slice(&input[offset..][..out.len()]),
            Self::Files { inputs, skip, meter, .. } => {
                meter.advance(0)?;
                read_across(inputs, skip + offset as u64, out)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Memory { output, .. } => output[offset..][..bytes.len()].copy_from_slice(bytes),
            Self::Files { output, meter, .. } => meter.write(output, offset as u64, bytes)?,
        }
        Ok(())
    }

    /// Rows are copied only along a dimension, where there is one input.
    fn copy(&mut self, from: usize, to: usize, len: usize) -> Result<()> {
        match self {
            Self::Memory { input, output } => output[to..][..len].copy_from_slice(&input[from..][..len]),
            Self::Files { inputs, skip, output, meter } => {
                meter.copy(&inputs[0].part(*skip + from as u64, len as u64), &output.part(to as u64, len as u64))?;
            }
        }
        Ok(())
    }
}

impl DimensionResize {
    /// The step that rescales all `len` values of a tensor.
    pub fn scaling(dtype: DType, len: usize, gain: Gain) -> Self {
        let blocks = vec![NewRows { rows: 0..len, content: RowContent::Scaled(gain) }];
        Self { dtype, frames: Vec::new(), outer: 1, old: len, new: len, inner: 1, kept: [].into(), blocks }
    }

    pub fn output_bytes(&self) -> u64 {
        self.bytes(&self.frames, self.new)
    }

    /// The size of what `frames` enclose, when the changing dimension has this many `rows`.
    fn bytes(&self, frames: &[SliceMargins], rows: usize) -> u64 {
        let framed = |inside, frame: &SliceMargins| frame.count * (frame.before + inside + frame.after);
        (frames.iter().rev().fold(self.outer * rows * self.inner, framed) * self.dtype.size()) as u64
    }

    fn row_bytes(&self) -> usize {
        self.inner * self.dtype.size()
    }

    pub fn run(&self, inputs: &[Span], output: &Span, meter: &Meter) -> Result<()> {
        self.run_in(&self.frames, inputs, output, meter, 0)
    }

    /// Runs the step on slice number `slice` of the frames around `frames`. With frames there is one input.
    fn run_in(
        &self,
        frames: &[SliceMargins],
        inputs: &[Span],
        output: &Span,
        meter: &Meter,
        slice: usize,
    ) -> Result<()> {
        if self.bytes(frames, self.new) == 0 {
            return Ok(());
        }
        let Some((frame, inner)) = frames.split_first() else {
            return self.run_rows(inputs, output, meter, slice * self.outer);
        };
        let [before, after] = [frame.before, frame.after].map(|elements| (elements * self.dtype.size()) as u64);
        let (old, new) = (self.bytes(inner, self.old), self.bytes(inner, self.new));
        for number in 0..frame.count {
            let (from, to) = (number as u64 * (before + old + after), number as u64 * (before + new + after));
            meter.copy(&inputs[0].part(from, before), &output.part(to, before))?;
            let (input, part) = (inputs[0].part(from + before, old), output.part(to + before, new));
            self.run_in(inner, &[input], &part, meter, slice * frame.count + number)?;
            meter.copy(&inputs[0].part(from + before + old, after), &output.part(to + before + new, after))?;
        }
        Ok(())
    }

    /// `earlier` outer slices lie in other frames, and have other noise.
    fn run_rows(&self, inputs: &[Span], output: &Span, meter: &Meter, earlier: usize) -> Result<()> {
        let (from, to) = (self.old * self.row_bytes(), self.new * self.row_bytes());
        let batch = TILE / (self.old.max(self.new) * self.inner);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for first in (0..self.outer).step_by(batch.max(1)) {
            let (slices, skip) = (batch.clamp(1, self.outer - first), (first * from) as u64);
            let output = output.part((first * to) as u64, (slices * to) as u64);
            if batch == 0 {
                self.fill(&mut Ends::Files { inputs, skip, output, meter }, earlier + first, 1)?;
                continue;
            }
            old.resize(slices * from, 0);
            new.resize(slices * to, 0);
            read_across(inputs, skip, &mut old)?;
            self.fill(&mut Ends::Memory { input: &old, output: &mut new }, earlier + first, slices)?;
            meter.write(&output, 0, &new)?;
        }
        Ok(())
    }

    /// Writes the `slices` outer slices that begin at `first`.
    fn fill(&self, ends: &mut Ends, first: usize, slices: usize) -> Result<()> {
        self.copy_rows(ends, slices, self.kept.iter().cloned(), 0..self.new)?;
        for NewRows { rows, content } in &self.blocks {
            if let RowContent::Repeat(runs) = content {
                self.copy_rows(ends, slices, runs.iter().cloned().cycle(), rows.clone())?;
                continue;
            }
            for start in (0..self.inner).step_by(TILE_WIDTH) {
                let strip = Strip { step: self, first, slices, columns: start..self.inner.min(start + TILE_WIDTH) };
                strip.fill(ends, rows.clone(), content)?;
            }
        }
        Ok(())
    }

    /// Copies `runs` of old rows into `rows`, until either ends.
    fn copy_rows(
        &self,
        ends: &mut Ends,
        slices: usize,
        runs: impl Iterator<Item = Range<usize>>,
        mut rows: Range<usize>,
    ) -> Result<()> {
        let bytes = self.row_bytes();
        for run in runs {
            if rows.is_empty() {
                break;
            }
            let count = run.len().min(rows.len());
            for slice in 0..slices {
                ends.copy(
                    (slice * self.old + run.start) * bytes,
                    (slice * self.new + rows.start) * bytes,
                    count * bytes,
                )?;
            }
            rows.start += count;
        }
        Ok(())
    }
}

/// Some columns of some outer slices, through all rows.
struct Strip<'a> {
    step: &'a DimensionResize,
    first: usize,
    slices: usize,
    columns: Range<usize>,
}

impl Strip<'_> {
    fn rows_per_tile(&self) -> usize {
        (TILE / (self.slices * self.columns.len())).max(1)
    }

    fn tile_axes(&self, rows: usize) -> [Axis; 3] {
        [("outer", self.slices), (ROW, rows), ("inner", self.columns.len())].map(Axis::from)
    }

    fn tile(&self, rows: usize) -> Result<Type> {
        Type::new(self.tile_axes(rows), self.step.dtype)
    }

    /// The byte ranges, in a tile's order, of `runs` in slices that have `height` rows.
    fn pieces<'r>(&'r self, height: usize, runs: &'r [Range<usize>]) -> impl Iterator<Item = Range<usize>> + 'r {
        let (inner, size, columns) = (self.step.inner, self.step.dtype.size(), &self.columns);
        let in_slice =
            move |slice: usize| runs.iter().map(move |run| slice * height + run.start..slice * height + run.end);
        (0..self.slices).flat_map(in_slice).flat_map(move |run| {
            let together = if columns.len() == inner { run.len().max(1) } else { 1 };
            run.step_by(together).map(move |row| {
                (row * inner + columns.start) * size..((row + together - 1) * inner + columns.end) * size
            })
        })
    }

    fn read(&self, ends: &Ends, runs: &[Range<usize>]) -> Result<NamedArray> {
        let ty = self.tile(runs.iter().map(Range::len).sum())?;
        let storage = Storage::filled(&ty, |mut out| {
            for piece in self.pieces(self.step.old, runs) {
                let (own, rest) = out.split_at_mut(piece.len());
                ends.read(piece.start, own)?;
                out = rest;
            }
            Ok(())
        })?;
        Ok(NamedArray::from_storage(ty, storage))
    }

    fn fill(&self, ends: &mut Ends, rows: Range<usize>, content: &RowContent) -> Result<()> {
        let (dtype, most) = (self.step.dtype, self.rows_per_tile());
        let mut moments = None;
        for start in rows.clone().step_by(most) {
            let own = start..rows.end.min(start + most);
            let tile = self.tile(own.len())?;
            let bytes = match content {
                RowContent::Constant(bits) => bits.to_le_bytes()[..dtype.size()].repeat(tile.len()),
                RowContent::Moments { of, noise } => {
                    let moments = match &mut moments {
                        Some(known) => known,
                        None => moments.insert(self.moments(ends, of, noise.is_some())?),
                    };
                    self.sample(moments, &tile, noise.as_ref().map(|stream| self.key(stream, start)))?.read()?
                }
                RowContent::Resampled { of, first, count } => {
                    let positions = first + own.start - rows.start..first + own.end - rows.start;
                    self.resampled(ends, of, positions, *count)?.read()?
                }
                RowContent::Sinusoid(layout) => {
                    let width = self.step.inner;
                    let first = start + self.step.frames.last().map_or(0, |frame| frame.before / width);
                    sinusoid::rows(*layout, first, self.columns.clone(), width, self.tile_axes(own.len()), dtype)?
                        .read()?
                }
                RowContent::Paired { stream, is_negated } => {
                    let moments = match &mut moments {
                        Some(known) => known,
                        None => moments.insert(self.moments(ends, std::slice::from_ref(&(0..self.step.old)), true)?),
                    };
                    let noise = self.sample(moments, &tile, Some(self.key(stream, start - rows.start)))?;
                    if *is_negated { Gain { factor: -1.0, offset: 0.0 }.apply(&noise)? } else { noise }.read()?
                }
                RowContent::Scaled(gain) => {
                    let old = own.start - rows.start..own.end - rows.start;
                    gain.apply(&self.read(ends, &[old])?)?.read()?
                }
                RowContent::Repeat(_) => continue,
            };
            let mut rest = &bytes[..];
            for piece in self.pieces(self.step.new, &[own]) {
                ends.write(piece.start, &rest[..piece.len()])?;
                rest = &rest[piece.len()..];
            }
        }
        Ok(())
    }

    fn sample(&self, moments: &RunningMoments, tile: &Type, key: Option<Key>) -> Result<NamedArray> {
        fused(|| moments.sample(tile.axes(), key.as_ref())?.cast(self.step.dtype)?.rearrange(["outer", ROW, "inner"]))
    }

    /// A key for the tile at `row` that no other tile or tensor has.
    fn key(&self, stream: &str, row: usize) -> Key {
        Key::new(bits_of(&Sha256::digest(format!("{stream}/{}/{row}/{}", self.first, self.columns.start))[..8]))
    }

    fn moments(&self, ends: &Ends, runs: &[Range<usize>], with_spread: bool) -> Result<RunningMoments> {
        let (mut moments, most) = (RunningMoments::new(ROW, with_spread), self.rows_per_tile());
        let (mut chunk, mut count) = (Vec::new(), 0);
        for mut run in runs.iter().cloned() {
            while !run.is_empty() {
                let taken = run.len().min(most - count);
                chunk.push(run.start..run.start + taken);
                (run.start, count) = (run.start + taken, count + taken);
                if count == most {
                    moments.add(&self.read(ends, &std::mem::take(&mut chunk))?)?;
                    count = 0;
                }
            }
        }
        if count > 0 {
            moments.add(&self.read(ends, &chunk)?)?;
        }
        Ok(moments)
    }

    fn resampled(&self, ends: &Ends, of: &Range<usize>, positions: Range<usize>, count: usize) -> Result<NamedArray> {
        let (span, steps) = (of.len() as u128 - 1, (count as u128 - 1).max(1));
        let (mut below, mut above, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for position in positions {
            let (row, part) = (of.start + (position as u128 * span / steps) as usize, position as u128 * span % steps);
            let next = row + usize::from(part > 0);
            below.push(row..row + 1);
            above.push(next..next + 1);
            weights.push(part as f64 / steps as f64);
        }
        let (below, above) = (self.read(ends, &below)?, self.read(ends, &above)?);
        let (weights, dtype) = (NamedArray::from_slice(&weights, [(ROW, weights.len())])?, self.step.dtype);
        fused(|| {
            let [below, above, weights] = [&below, &above, &weights].map(|array| array.cast(dtype.accumulator()));
            let below = below?;
            (((above - &below)? * weights)? + below)?.cast(dtype)
        })
    }
}
