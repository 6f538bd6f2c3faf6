//! The linear transforms before and after the products. Each applies a one-dimensional rule to the columns of a tile,
//! and then to its rows. The tasks are compiled for each instruction set, so all that they call is inlined.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicBool, Ordering};

use super::{LANES, PLANES, Winograd};
use crate::simd::{Simd, Vectorized};

/// One value for each of a few adjacent channels.
#[derive(Clone, Copy)]
pub struct Lanes([f32; LANES]);

impl Lanes {
    const ZERO: Self = Self([0.0; LANES]);

    /// Padding is an empty slice, which reads as zeros.
    #[inline(always)]
    fn load(values: &[f32], start: usize) -> Self {
        let mut lanes = Self::ZERO;
        if let Some(values) = values.get(start..start + LANES) {
            lanes.0.copy_from_slice(values);
        }
        lanes
    }

    #[inline(always)]
    fn store(self, values: &mut [f32], start: usize) {
        values[start..start + LANES].copy_from_slice(&self.0);
    }

    #[inline(always)]
    fn times(mut self, factor: f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] *= factor;
        }
        self
    }
}

impl Add for Lanes {
    type Output = Self;

    #[inline(always)]
    fn add(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            self.0[lane] += other.0[lane];
        }
        self
    }
}

impl Sub for Lanes {
    type Output = Self;

    #[inline(always)]
    fn sub(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            self.0[lane] -= other.0[lane];
        }
        self
    }
}

#[inline(always)]
fn transform_inputs([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [a - c, b + c, c - b, d - b]
}

#[inline(always)]
fn transform_weights([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    [a, (a + c + b).times(0.5), (a + c - b).times(0.5), c]
}

#[inline(always)]
fn recover_outputs([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [a + b + c, b - c + d]
}

/// The transpose of [`recover_outputs`].
#[inline(always)]
fn transform_cotangents([a, b]: [Lanes; 2]) -> [Lanes; 4] {
    [a, a + b, a - b, b]
}

/// The transpose of [`transform_weights`].
#[inline(always)]
fn recover_gradients([a, b, c, d]: [Lanes; 4]) -> [Lanes; 3] {
    [a + (b + c).times(0.5), (b - c).times(0.5), d + (b + c).times(0.5)]
}

/// Applies `rule` along both axes of a square tile, which is read from `sources` at `start`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices transpose the tile")]
fn in_two_dimensions<const N: usize, const M: usize>(
    sources: &[&[f32]],
    start: usize,
    rule: impl Fn([Lanes; N]) -> [Lanes; M],
) -> [[Lanes; M]; M] {
    let mut halfway = [[Lanes::ZERO; N]; M];
    for column in 0..N {
        let mut values = [Lanes::ZERO; N];
        for row in 0..N {
            values[row] = Lanes::load(sources[row * N + column], start);
        }
        let values = rule(values);
        for row in 0..M {
            halfway[row][column] = values[row];
        }
    }
    let mut tile = [[Lanes::ZERO; M]; M];
    for row in 0..M {
        tile[row] = rule(halfway[row]);
    }
    tile
}

/// Computes one row of all 16 planes.
pub trait Transform: Sync {
    /// The channels of each position in the row's tile, in row-major order.
    fn sources(&self, row: usize) -> impl AsRef<[&[f32]]>;

    fn apply(sources: &[&[f32]], start: usize) -> [[Lanes; 4]; 4];
}

/// A row is a few adjacent entries of the weight matrices.
pub struct WeightTransform<'a> {
    pub taps: [&'a [f32]; 9],
}

impl Transform for WeightTransform<'_> {
    #[inline(always)]
    fn sources(&self, row: usize) -> impl AsRef<[&[f32]]> {
        self.taps.map(|tap| &tap[row * LANES..][..LANES])
    }

    #[inline(always)]
    fn apply(sources: &[&[f32]], start: usize) -> [[Lanes; 4]; 4] {
        in_two_dimensions(sources, start, transform_weights)
    }
}

/// A row is a tile of the input.
pub struct InputTransform<'a> {
    pub sizes: &'a Winograd,
    pub images: &'a [f32],
}

impl Transform for InputTransform<'_> {
    #[inline(always)]
    fn sources(&self, tile: usize) -> impl AsRef<[&[f32]]> {
        let Winograd { y, x, inputs, .. } = *self.sizes;
        let (image, top, left) = self.sizes.locate(tile);
        std::array::from_fn::<_, 16, _>(|index| match y.entry(top, index / 4).zip(x.entry(left, index % 4)) {
            Some((row, column)) => &self.images[((image * y.size + row) * x.size + column) * inputs..][..inputs],
            None => &[],
        })
    }

    #[inline(always)]
    fn apply(sources: &[&[f32]], start: usize) -> [[Lanes; 4]; 4] {
        in_two_dimensions(sources, start, transform_inputs)
    }
}

/// A row is a tile of the output's cotangent.
pub struct CotangentTransform<'a> {
    pub sizes: &'a Winograd,
    pub cotangent: &'a [f32],
}

impl Transform for CotangentTransform<'_> {
    #[inline(always)]
    fn sources(&self, tile: usize) -> impl AsRef<[&[f32]]> {
        let (height, width, outputs) = (self.sizes.y.windows, self.sizes.x.windows, self.sizes.outputs);
        let (image, top, left) = self.sizes.locate(tile);
        std::array::from_fn::<_, 4, _>(|index| {
            let (row, column) = (top + index / 2, left + index % 2);
            match row < height && column < width {
                true => &self.cotangent[((image * height + row) * width + column) * outputs..][..outputs],
                false => &[],
            }
        })
    }

    #[inline(always)]
    fn apply(sources: &[&[f32]], start: usize) -> [[Lanes; 4]; 4] {
        in_two_dimensions(sources, start, transform_cotangents)
    }
}

/// Fills some rows of the planes.
pub struct FillTask<'a, T> {
    pub transform: &'a T,
    pub first_row: usize,
    pub width: usize,
    pub planes: [&'a mut [f32]; PLANES],
}

impl<T: Transform> Vectorized for FillTask<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for row in 0..self.planes[0].len() / self.width {
            let sources = self.transform.sources(self.first_row + row);
            for start in (0..self.width).step_by(LANES) {
                let tile = T::apply(sources.as_ref(), start);
                for plane in 0..PLANES {
                    tile[plane / 4][plane % 4].store(self.planes[plane], row * self.width + start);
                }
            }
        }
    }
}

/// Clears `is_finite` if `check`, which is a sum of results times zero, is NaN.
#[inline(always)]
fn report(check: Lanes, is_finite: &AtomicBool) {
    if check.0.iter().any(|lane| lane.is_nan()) {
        is_finite.store(false, Ordering::Relaxed);
    }
}

/// Recovers adjacent tiles of the output.
pub struct OutputTask<'a> {
    pub planes: [&'a [f32]; PLANES],
    /// The tiles' parts of two lines of the output. The second is empty below an odd last line.
    pub lines: [&'a mut [f32]; 2],
    pub channels: usize,
    pub is_finite: &'a AtomicBool,
}

impl Vectorized for OutputTask<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let mut check = Lanes::ZERO;
        for index in 0..self.lines[0].len().div_ceil(2 * self.channels) {
            for channel in (0..self.channels).step_by(LANES) {
                let start = index * self.channels + channel;
                let tile = in_two_dimensions(&self.planes, start, recover_outputs);
                for (row, column) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    let start = (2 * index + column) * self.channels + channel;
                    if start < self.lines[row].len() {
                        tile[row][column].store(self.lines[row], start);
                        check = check + tile[row][column].times(0.0);
                    }
                }
            }
        }
        report(check, self.is_finite);
    }
}

/// Recovers the same entries of each tap's gradient.
pub struct GradientTask<'a> {
    /// The planes of each strip's partial sum.
    pub strips: Vec<[&'a [f32]; PLANES]>,
    pub taps: [&'a mut [f32]; 9],
    pub is_finite: &'a AtomicBool,
}

impl Vectorized for GradientTask<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let mut check = Lanes::ZERO;
        for start in (0..self.taps[0].len()).step_by(LANES) {
            let mut sums = [Lanes::ZERO; 9];
            for planes in &self.strips {
                let tile = in_two_dimensions(planes, start, recover_gradients);
                for (sum, &term) in sums.iter_mut().zip(tile.as_flattened()) {
                    *sum = *sum + term;
                }
            }
            for (tap, sum) in sums.into_iter().enumerate() {
                sum.store(self.taps[tap], start);
                check = check + sum.times(0.0);
            }
        }
        report(check, self.is_finite);
    }
}
