//! Resizes one dimension of one tensor, in bounded memory.
//!
//! The tensor is viewed as `[outer, row, inner]`. If an outer slice is small, many slices are processed at once in
//! memory. Otherwise kept rows are copied from file to file, and new rows are computed one tile at a time.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::meter::ProgressMeter;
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

/// The most elements that are passed to XLA at once. Changing this changes the bytes that fills produce.
pub(super) const TILE: usize = 1 << 20;
/// The most elements of one row in a tile.
const TILE_WIDTH: usize = 1 << 16;
const ROW: &str = "row";

/// One step: resizes `[outer, old, inner]` to `[outer, new, inner]`.
pub(super) struct DimensionResize {
    pub dtype: DType,
    /// If the dimension is one term of a sum, as in a fused QKV weight, the other terms around it, outermost sum first.
    pub margins: Vec<SliceMargins>,
    pub outer: usize,
    pub old: usize,
    pub new: usize,
    pub inner: usize,
    /// The old rows that are copied to the start of the output.
    pub kept: Arc<[Range<usize>]>,
    /// The computed rows. They are written in order after the kept rows have been copied, and may overwrite them.
    pub blocks: Vec<NewRows>,
}

/// Describes `count` equal slices. In each, `before` elements precede the resized part and `after` elements follow it,
/// and those are copied unchanged.
pub(super) struct SliceMargins {
    pub count: usize,
    pub before: usize,
    pub after: usize,
}

/// A range of output rows, and what to fill it with.
pub(super) struct NewRows {
    pub rows: Range<usize>,
    pub content: RowContent,
}

pub(super) enum RowContent {
    /// Every element has this bit pattern.
    Constant(u64),
    /// These old rows, repeated as often as needed.
    Repeat(Arc<[Range<usize>]>),
    /// The mean of the old rows `of`. If `noise` names a random stream, noise with their standard deviation is added.
    Moments { of: Arc<[Range<usize>]>, noise: Option<String> },
    /// The old rows `of`, interpolated to `count` rows. The block starts at row `first` of those.
    Resampled { of: Range<usize>, first: usize, count: usize },
    /// The sinusoidal embedding of each row's index in the stored tensor.
    Sinusoid(Sinusoid),
    /// Noise with the mean and standard deviation of all old rows. Two blocks with the same random stream and opposite
    /// signs sum to zero.
    Paired { stream: String, is_negated: bool },
    /// The old rows, starting from the first, multiplied by a gain.
    Scaled(Gain),
}

/// Multiplies `offset + value` by `factor`. The offset is for weights such as Gemma's norm scales, which are stored
/// minus one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gain {
    pub factor: f64,
    pub offset: f64,
}

impl Gain {
    /// Whether the gain is a plain power of two, which causes no rounding.
    pub fn is_exact(self) -> bool {
        self.offset == 0.0 && self.factor.log2().fract() == 0.0
    }

    fn apply(self, values: &NamedArray) -> Result<NamedArray> {
        // These are passed as arguments and not as constants, so that all tensors of one shape share an executable.
        let [factor, shift] = [self.factor, self.offset * (self.factor - 1.0)].map(NamedArray::scalar);
        let (dtype, wide) = (values.dtype(), values.dtype().accumulator());
        fused(|| ((values.cast(wide)? * factor.cast(wide)?)? + shift.cast(wide)?)?.cast(dtype))
    }
}

/// The input and output of a step, for a range of outer slices. Byte offsets are relative to the first of these slices.
enum StepIo<'a> {
    Memory { input: &'a [u8], output: &'a mut [u8] },
    Files { inputs: &'a [Span], skip: u64, output: Span, meter: &'a ProgressMeter<'a> },
}

/// Reads from `spans`, which all have the same length, as if they were concatenated.
fn read_across(spans: &[Span], mut offset: u64, mut out: &mut [u8]) -> Result<()> {
    while !out.is_empty() {
        let span_len = spans[0].len();
        let (piece, rest) = out.split_at_mut(out.len().min((span_len - offset % span_len) as usize));
        spans[(offset / span_len) as usize].read_at(offset % span_len, piece)?;
        (offset, out) = (offset + piece.len() as u64, rest);
    }
    Ok(())
}

impl StepIo<'_> {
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

    /// Copies bytes from input to output. Only steps with a single input copy rows.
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
        Self { dtype, margins: Vec::new(), outer: 1, old: len, new: len, inner: 1, kept: [].into(), blocks }
    }

    pub fn output_bytes(&self) -> u64 {
        self.bytes(&self.margins, self.new)
    }

    /// The size in bytes of `margins` and everything inside them, when the resized dimension has this many `rows`.
    fn bytes(&self, margins: &[SliceMargins], rows: usize) -> u64 {
        let with_margin = |inside, margin: &SliceMargins| margin.count * (margin.before + inside + margin.after);
        (margins.iter().rev().fold(self.outer * rows * self.inner, with_margin) * self.dtype.size()) as u64
    }

    fn row_bytes(&self) -> usize {
        self.inner * self.dtype.size()
    }

    /// Reads the concatenated `inputs`, and writes the resized tensor to `output`.
    pub fn run(&self, inputs: &[Span], output: &Span, meter: &ProgressMeter) -> Result<()> {
        self.run_in(&self.margins, inputs, output, meter, 0)
    }

    /// Copies the outermost of `margins`, and recurses into the part between them. `slice` numbers this call among all
    /// slices of the enclosing margins. A step with margins has a single input.
    fn run_in(
        &self,
        margins: &[SliceMargins],
        inputs: &[Span],
        output: &Span,
        meter: &ProgressMeter,
        slice: usize,
    ) -> Result<()> {
        if self.bytes(margins, self.new) == 0 {
            return Ok(());
        }
        let Some((margin, inner)) = margins.split_first() else {
            return self.run_rows(inputs, output, meter, slice * self.outer);
        };
        let [before, after] = [margin.before, margin.after].map(|elements| (elements * self.dtype.size()) as u64);
        let (old, new) = (self.bytes(inner, self.old), self.bytes(inner, self.new));
        for number in 0..margin.count {
            let (from, to) = (number as u64 * (before + old + after), number as u64 * (before + new + after));
            meter.copy(&inputs[0].part(from, before), &output.part(to, before))?;
            let (input, part) = (inputs[0].part(from + before, old), output.part(to + before, new));
            self.run_in(inner, &[input], &part, meter, slice * margin.count + number)?;
            meter.copy(&inputs[0].part(from + before + old, after), &output.part(to + before + new, after))?;
        }
        Ok(())
    }

    /// Resizes the part inside all margins. `earlier` counts the outer slices before it, so that each gets different
    /// noise.
    fn run_rows(&self, inputs: &[Span], output: &Span, meter: &ProgressMeter, earlier: usize) -> Result<()> {
        let (from, to) = (self.old * self.row_bytes(), self.new * self.row_bytes());
        let batch = TILE / (self.old.max(self.new) * self.inner);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for first in (0..self.outer).step_by(batch.max(1)) {
            let (slices, skip) = (batch.clamp(1, self.outer - first), (first * from) as u64);
            let output = output.part((first * to) as u64, (slices * to) as u64);
            if batch == 0 {
                self.fill(&mut StepIo::Files { inputs, skip, output, meter }, earlier + first, 1)?;
                continue;
            }
            old.resize(slices * from, 0);
            new.resize(slices * to, 0);
            read_across(inputs, skip, &mut old)?;
            self.fill(&mut StepIo::Memory { input: &old, output: &mut new }, earlier + first, slices)?;
            meter.write(&output, 0, &new)?;
        }
        Ok(())
    }

    /// Writes the `slices` outer slices that begin at `first`.
    fn fill(&self, io: &mut StepIo, first: usize, slices: usize) -> Result<()> {
        self.copy_rows(io, slices, self.kept.iter().cloned(), 0..self.new)?;
        for NewRows { rows, content } in &self.blocks {
            if let RowContent::Repeat(runs) = content {
                self.copy_rows(io, slices, runs.iter().cloned().cycle(), rows.clone())?;
                continue;
            }
            for start in (0..self.inner).step_by(TILE_WIDTH) {
                let strip = Strip { step: self, first, slices, columns: start..self.inner.min(start + TILE_WIDTH) };
                strip.fill(io, rows.clone(), content)?;
            }
        }
        Ok(())
    }

    /// Copies `runs` of old rows into the output `rows`, until either is exhausted.
    fn copy_rows(
        &self,
        io: &mut StepIo,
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
                io.copy(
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

/// A range of columns in a range of outer slices, across all rows. It is processed one tile of rows at a time.
struct Strip<'a> {
    step: &'a DimensionResize,
    /// The index of the first outer slice.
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

    /// The byte ranges that hold the rows `runs` of this strip, in tile order, in a tensor whose slices have `height`
    /// rows.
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

    fn read(&self, io: &StepIo, runs: &[Range<usize>]) -> Result<NamedArray> {
        let ty = self.tile(runs.iter().map(Range::len).sum())?;
        let storage = Storage::filled(&ty, |mut out| {
            for piece in self.pieces(self.step.old, runs) {
                let (head, rest) = out.split_at_mut(piece.len());
                io.read(piece.start, head)?;
                out = rest;
            }
            Ok(())
        })?;
        Ok(NamedArray::from_storage(ty, storage))
    }

    fn fill(&self, io: &mut StepIo, rows: Range<usize>, content: &RowContent) -> Result<()> {
        let (dtype, most) = (self.step.dtype, self.rows_per_tile());
        let mut moments = None;
        for start in rows.clone().step_by(most) {
            let tile_rows = start..rows.end.min(start + most);
            let tile = self.tile(tile_rows.len())?;
            let bytes = match content {
                RowContent::Constant(bits) => bits.to_le_bytes()[..dtype.size()].repeat(tile.len()),
                RowContent::Moments { of, noise } => {
                    let moments = match &mut moments {
                        Some(known) => known,
                        None => moments.insert(self.moments(io, of, noise.is_some())?),
                    };
                    self.sample(moments, &tile, noise.as_ref().map(|stream| self.key(stream, start)))?.read()?
                }
                RowContent::Resampled { of, first, count } => {
                    let positions = first + tile_rows.start - rows.start..first + tile_rows.end - rows.start;
                    self.resampled(io, of, positions, *count)?.read()?
                }
                RowContent::Sinusoid(layout) => {
                    let width = self.step.inner;
                    let first = start + self.step.margins.last().map_or(0, |margin| margin.before / width);
                    sinusoid::rows(*layout, first, self.columns.clone(), width, self.tile_axes(tile_rows.len()), dtype)?
                        .read()?
                }
                RowContent::Paired { stream, is_negated } => {
                    let moments = match &mut moments {
                        Some(known) => known,
                        None => moments.insert(self.moments(io, std::slice::from_ref(&(0..self.step.old)), true)?),
                    };
                    let noise = self.sample(moments, &tile, Some(self.key(stream, start - rows.start)))?;
                    if *is_negated { Gain { factor: -1.0, offset: 0.0 }.apply(&noise)? } else { noise }.read()?
                }
                RowContent::Scaled(gain) => {
                    let old = tile_rows.start - rows.start..tile_rows.end - rows.start;
                    gain.apply(&self.read(io, &[old])?)?.read()?
                }
                RowContent::Repeat(_) => continue,
            };
            let mut rest = &bytes[..];
            for piece in self.pieces(self.step.new, &[tile_rows]) {
                io.write(piece.start, &rest[..piece.len()])?;
                rest = &rest[piece.len()..];
            }
        }
        Ok(())
    }

    fn sample(&self, moments: &RunningMoments, tile: &Type, key: Option<Key>) -> Result<NamedArray> {
        fused(|| moments.sample(tile.axes(), key.as_ref())?.cast(self.step.dtype)?.rearrange(["outer", ROW, "inner"]))
    }

    /// A random key for the tile at `row`. It differs for every tile and every stream.
    fn key(&self, stream: &str, row: usize) -> Key {
        Key::new(bits_of(&Sha256::digest(format!("{stream}/{}/{row}/{}", self.first, self.columns.start))[..8]))
    }

    /// The mean of the old rows `runs` and, if `with_spread` is set, their standard deviation.
    fn moments(&self, io: &StepIo, runs: &[Range<usize>], with_spread: bool) -> Result<RunningMoments> {
        let (mut moments, most) = (RunningMoments::new(ROW, with_spread), self.rows_per_tile());
        let (mut chunk, mut count) = (Vec::new(), 0);
        for mut run in runs.iter().cloned() {
            while !run.is_empty() {
                let taken = run.len().min(most - count);
                chunk.push(run.start..run.start + taken);
                (run.start, count) = (run.start + taken, count + taken);
                if count == most {
                    moments.add(&self.read(io, &std::mem::take(&mut chunk))?)?;
                    count = 0;
                }
            }
        }
        if count > 0 {
            moments.add(&self.read(io, &chunk)?)?;
        }
        Ok(moments)
    }

    /// The rows at `positions`, out of `count` rows that are linearly interpolated from the old rows `of`.
    fn resampled(&self, io: &StepIo, of: &Range<usize>, positions: Range<usize>, count: usize) -> Result<NamedArray> {
        let (span, steps) = (of.len() as u128 - 1, (count as u128 - 1).max(1));
        let (mut below, mut above, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for position in positions {
            let (row, part) = (of.start + (position as u128 * span / steps) as usize, position as u128 * span % steps);
            let next = row + usize::from(part > 0);
            below.push(row..row + 1);
            above.push(next..next + 1);
            weights.push(part as f64 / steps as f64);
        }
        let (below, above) = (self.read(io, &below)?, self.read(io, &above)?);
        let (weights, dtype) = (NamedArray::from_slice(&weights, [(ROW, weights.len())])?, self.step.dtype);
        fused(|| {
            let [below, above, weights] = [&below, &above, &weights].map(|array| array.cast(dtype.accumulator()));
            let below = below?;
            (((above - &below)? * weights)? + below)?.cast(dtype)
        })
    }
}
