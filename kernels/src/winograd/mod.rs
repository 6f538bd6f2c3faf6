//! 3×3 convolutions, and their weight gradients, by Winograd's algorithm F(2×2, 3×3).
//!
//! Each 2×2 tile of the output depends on a 4×4 tile of the input. Linear transforms of that tile and of the weights
//! turn the convolution into 16 independent matrix products, one for each position (a "plane") in the transformed
//! tile. That takes 16 multiplications for each pair of channels, where the direct form takes 36.
//!
//! Larger tiles would save more, but they lose accuracy, and let inputs outside an output's window affect its rounding.
//! The transforms subtract inputs from each other, which can turn an infinity into NaN. So both functions report a
//! result that is not finite, and the caller then uses the direct form.

#[cfg(test)]
mod tests;
mod transforms;

use std::array::from_fn;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError};

use transforms::{CotangentTransform, FillTask, GradientTask, InputTransform, OutputTask, Transform, WeightTransform};

use crate::crew::{share, thread_count};
use crate::matmul::{Elements, Factor, Patches, Slide, multiply_each};
use crate::simd::InstructionSet;

const PLANES: usize = 16;
/// The transforms work on this many channels at a time.
const LANES: usize = 16;
/// Tiles are transformed and multiplied in rounds of about this many, so that the planes stay in the cache.
const TILES_PER_ROUND: usize = 196;
/// The tiles are divided into strips, which are independent of each other and have one or more rounds.
const MOST_STRIPS: usize = 8;
/// How many values each plane of the weight gradient may have, over all strips.
const PARTIAL_SUMS_LEN: usize = 1 << 16;
/// About how many values of each plane one task transforms.
const TASK_LEN: usize = 2048;
/// Below these sizes, the transforms cost more than they save.
const FEWEST_TILES: usize = 48;
const FEWEST_CHANNELS: usize = 32;

/// The sizes of a convolution that this algorithm suits.
#[derive(Clone, Copy)]
pub struct Winograd {
    y: Slide,
    x: Slide,
    tiles: usize,
    inputs: usize,
    outputs: usize,
}

impl Winograd {
    /// `None` unless the window is a dense 3×3 with stride 1, and the sizes are large enough. `inputs` and `outputs`
    /// are numbers of channels.
    pub fn new([z, y, x]: [Slide; 3], batch: usize, inputs: usize, outputs: usize) -> Option<Self> {
        let is_dense_3 = |slide: Slide| (slide.taps, slide.stride, slide.dilation, slide.spacing) == (3, 1, 1, 1);
        let is_wide = |channels: usize| channels >= FEWEST_CHANNELS && channels.is_multiple_of(LANES);
        let tiles = batch * y.windows.div_ceil(2) * x.windows.div_ceil(2);
        let has_shape = z == Slide::NONE && is_dense_3(y) && is_dense_3(x) && y.windows.min(x.windows) > 1;
        let is_large = is_wide(inputs) && is_wide(outputs) && tiles >= FEWEST_TILES;
        (has_shape && is_large).then_some(Self { y, x, tiles, inputs, outputs })
    }

    /// The number of floats that both functions need as scratch memory.
    pub fn scratch_len(&self) -> usize {
        self.strip_count() * PLANES * (self.weight_stride() + self.round_strides().iter().sum::<usize>())
    }

    /// Fills `out`, which is `[batch, y, x, output]`, and returns whether it is all finite. The weights are
    /// `[tap, input, output]`, or `[tap, output, input]` if `has_inputs_last`.
    pub fn convolve(
        &self,
        patches: &Patches,
        weights: &[f32],
        has_inputs_last: bool,
        mut out: &mut [f32],
        mut scratch: &mut [f32],
    ) -> bool {
        let matrix_len = self.inputs * self.outputs;
        let taps = from_fn(|tap| &weights[if patches.is_flipped { 8 - tap } else { tap } * matrix_len..][..matrix_len]);
        let mut weight_planes = Planes::take(&mut scratch, self.weight_stride());
        weight_planes.fill(0..matrix_len / LANES, LANES, WeightTransform { taps });
        let right = weight_planes.factors(matrix_len, self.inputs, has_inputs_last);

        let outputs_of_strip = |strip: &Range<usize>| {
            let len = (self.first_pixel(strip.end) - self.first_pixel(strip.start)) * self.outputs;
            out.split_off_mut(..len).expect("the output is too small")
        };
        let is_finite = AtomicBool::new(true);
        self.for_each_strip(scratch, outputs_of_strip, |strip, mut unwritten, [input_planes, output_planes]| {
            for round in self.rounds(strip) {
                input_planes.fill(round.clone(), self.inputs, InputTransform { sizes: self, images: patches.images });
                let left = input_planes.factors(round.len() * self.inputs, self.inputs, true);
                multiply_each(&left, &right, output_planes.each_mut(round.len() * self.outputs), false);

                let planes = output_planes.each(round.len() * self.outputs);
                let tasks = self.output_tasks(round, planes, &mut unwritten, &is_finite);
                share(tasks.into_iter(), |task| InstructionSet::best().run(task));
            }
        });
        is_finite.into_inner()
    }

    /// Fills `out`, which is `[tap, input, output]`, and returns whether it is all finite. `cotangent` is that of the
    /// convolution's output.
    pub fn weight_gradient(&self, images: &[f32], cotangent: &[f32], out: &mut [f32], scratch: &mut [f32]) -> bool {
        let (matrix_len, stride) = (self.inputs * self.outputs, self.weight_stride());
        let (partial_sums, scratch) = scratch.split_at_mut(self.strips().len() * PLANES * stride);
        let mut unused_sums = &mut *partial_sums;
        let sums_of_strip = |_: &Range<usize>| Planes::take(&mut unused_sums, stride);
        self.for_each_strip(scratch, sums_of_strip, |strip, mut sums, [input_planes, output_planes]| {
            for (index, round) in self.rounds(strip).enumerate() {
                input_planes.fill(round.clone(), self.inputs, InputTransform { sizes: self, images });
                output_planes.fill(round.clone(), self.outputs, CotangentTransform { sizes: self, cotangent });
                let left = input_planes.factors(round.len() * self.inputs, round.len(), false);
                let right = output_planes.factors(round.len() * self.outputs, round.len(), false);
                multiply_each(&left, &right, sums.each_mut(matrix_len), index > 0);
            }
        });

        let (partial_sums, is_finite) = (&*partial_sums, AtomicBool::new(true));
        share(chunks_of_each::<9>(out, matrix_len, matrix_len, TASK_LEN).enumerate(), |(index, taps)| {
            let strips = partial_sums.chunks(PLANES * stride);
            let strips = strips.map(|sums| from_fn(|plane| &sums[plane * stride + index * TASK_LEN..])).collect();
            InstructionSet::best().run(GradientTask { strips, taps, is_finite: &is_finite });
        });
        is_finite.into_inner()
    }

    /// Calls `work` with each strip, what `prepare` returned for it, and planes for a round's inputs and outputs.
    ///
    /// A thread that has a strip to itself keeps the planes in its own cache. If that would leave most threads idle,
    /// they all work on one strip at a time. The results are the same.
    fn for_each_strip<T: Send>(
        &self,
        mut scratch: &mut [f32],
        mut prepare: impl FnMut(&Range<usize>) -> T,
        work: impl Fn(Range<usize>, T, &mut [Planes; 2]) + Sync,
    ) {
        let strips: Vec<(T, Range<usize>)> = self.strips().map(|strip| (prepare(&strip), strip)).collect();
        let take_planes = |_| self.round_strides().map(|stride| Planes::take(&mut scratch, stride));
        // A stack, so that a thread gets back the planes that it has just used.
        let idle_planes = Mutex::new((0..strips.len()).map(take_planes).collect::<Vec<_>>());
        let lock = || idle_planes.lock().unwrap_or_else(PoisonError::into_inner);
        let run = |(prepared, strip)| {
            let mut planes = lock().pop().expect("there are planes for each strip");
            work(strip, prepared, &mut planes);
            lock().push(planes);
        };
        match 2 * strips.len() > thread_count() {
            true => share(strips.into_iter(), run),
            false => strips.into_iter().for_each(run),
        }
    }

    /// At most this many. The weight gradient has a partial sum for each strip, so wide layers get fewer. The number
    /// depends only on the sizes, and so does the order of every sum.
    fn strip_count(&self) -> usize {
        let affordable = (PARTIAL_SUMS_LEN / (self.inputs * self.outputs)).max(2);
        1 << (self.tiles / TILES_PER_ROUND).clamp(1, MOST_STRIPS).min(affordable).ilog2()
    }

    fn strips(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        ranges(0..self.tiles, self.part_len(self.tiles, self.strip_count()))
    }

    fn round_len(&self) -> usize {
        let strip_len = self.part_len(self.tiles, self.strip_count());
        self.part_len(strip_len, strip_len.div_ceil(TILES_PER_ROUND))
    }

    fn rounds(&self, strip: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        ranges(strip, self.round_len())
    }

    /// The length of each of `parts` parts of some tiles. A part has whole rows of tiles, so its outputs are contiguous.
    fn part_len(&self, tiles: usize, parts: usize) -> usize {
        tiles.div_ceil(parts).next_multiple_of(self.tiles_across())
    }

    fn tiles_across(&self) -> usize {
        self.x.windows.div_ceil(2)
    }

    fn weight_stride(&self) -> usize {
        plane_stride(self.inputs * self.outputs)
    }

    /// For a round's inputs and outputs.
    fn round_strides(&self) -> [usize; 2] {
        [self.inputs, self.outputs].map(|channels| plane_stride(self.round_len() * channels))
    }

    /// The index of a tile's first pixel in the whole output.
    fn first_pixel(&self, tile: usize) -> usize {
        let (image, row, column) = self.locate(tile);
        (image * self.y.windows + row) * self.x.windows + column
    }

    /// A tile's image, and the output position of its first row and column.
    #[inline(always)]
    fn locate(&self, tile: usize) -> (usize, usize, usize) {
        let (row, tiles_down) = (tile / self.tiles_across(), self.y.windows.div_ceil(2));
        (row / tiles_down, row % tiles_down * 2, tile % self.tiles_across() * 2)
    }

    /// Shares out a round's tiles, and takes their outputs from the front of `unwritten`.
    fn output_tasks<'a, 'out: 'a>(
        &self,
        round: Range<usize>,
        planes: [&'a [f32]; PLANES],
        unwritten: &mut &'out mut [f32],
        is_finite: &'a AtomicBool,
    ) -> Vec<OutputTask<'a>> {
        let (channels, tiles_per_task) = (self.outputs, TASK_LEN.div_ceil(self.outputs));
        let mut tasks = Vec::new();
        for first in round.clone().step_by(self.tiles_across()) {
            let mut next_line = || {
                let line = unwritten.split_off_mut(..self.x.windows * channels).expect("the output is too small");
                line.chunks_mut(2 * tiles_per_task * channels)
            };
            let has_second_line = self.locate(first).1 + 1 < self.y.windows;
            let (upper, mut lower) = (next_line(), has_second_line.then(next_line));
            for (index, upper) in upper.enumerate() {
                let start = (first - round.start + index * tiles_per_task) * channels;
                let lines = [upper, lower.as_mut().and_then(Iterator::next).unwrap_or_default()];
                tasks.push(OutputTask { planes: planes.map(|plane| &plane[start..]), lines, channels, is_finite });
            }
        }
        tasks
    }
}

fn ranges(whole: Range<usize>, len: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

/// The padding keeps the planes out of each other's cache sets.
fn plane_stride(len: usize) -> usize {
    len.next_multiple_of(1024) + 4 * LANES
}

/// The 16 transformed matrices of one operand or of the result.
struct Planes<'a> {
    values: &'a mut [f32],
    stride: usize,
}

impl<'a> Planes<'a> {
    fn take(scratch: &mut &'a mut [f32], stride: usize) -> Self {
        Self { values: scratch.split_off_mut(..PLANES * stride).expect("the scratch memory is too small"), stride }
    }

    fn each(&self, len: usize) -> [&[f32]; PLANES] {
        from_fn(|plane| &self.values[plane * self.stride..][..len])
    }

    fn each_mut(&mut self, len: usize) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.stride).map(move |plane| &mut plane[..len])
    }

    fn factors(&self, len: usize, inner: usize, is_inner_last: bool) -> [Factor<'_>; PLANES] {
        self.each(len).map(|plane| Factor::new(Elements::F32(plane), inner, is_inner_last))
    }

    /// Writes a row of `width` values to each plane, for each of `rows`.
    fn fill(&mut self, rows: Range<usize>, width: usize, transform: impl Transform) {
        let rows_per_task = TASK_LEN.div_ceil(width);
        let chunks = chunks_of_each(self.values, self.stride, rows.len() * width, rows_per_task * width);
        share(chunks.enumerate(), |(index, planes)| {
            let first_row = rows.start + index * rows_per_task;
            InstructionSet::best().run(FillTask { transform: &transform, first_row, width, planes });
        });
    }
}

/// Cuts `N` slices of `len` values, which start `stride` apart, into chunks. Each item has one chunk of every slice.
fn chunks_of_each<const N: usize>(
    values: &mut [f32],
    stride: usize,
    len: usize,
    chunk_len: usize,
) -> impl ExactSizeIterator<Item = [&mut [f32]; N]> {
    let mut slices = values.chunks_mut(stride);
    let mut chunks: [_; N] = from_fn(|_| slices.next().expect("there are N slices")[..len].chunks_mut(chunk_len));
    (0..len.div_ceil(chunk_len)).map(move |_| chunks.each_mut().map(|chunks| chunks.next().expect("equal lengths")))
}
