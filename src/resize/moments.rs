//! The statistics that fills are made from.

use crate::axis::Axis;
use crate::error::{Result, ensure, err};
use crate::random::{self, Key};
use crate::trace::{NamedArray, fused};

/// The mean and variance of an array along one axis, in at least f32.
pub(crate) struct Moments {
    pub mean: NamedArray,
    pub variance: NamedArray,
}

impl Moments {
    pub fn of(x: &NamedArray, axis: &str) -> Result<Self> {
        ensure!(
            x.dtype().is_float(),
            DType,
            "{} has no mean to fill with; choose `Fill::zeros` or `Fill::constant` for it with `Fill::by_path`",
            x.ty()
        );
        ensure!(x.axis(axis)?.size > 0, Axis, "axis `{axis}` of {} is empty, so it has no mean to fill with", x.ty());
        let wide = x.cast(x.dtype().accumulator())?;
        Ok(Self { mean: wide.mean(axis)?, variance: wide.var(axis, 0)? })
    }

    /// The moments of these entries together with `other`'s, which are `share` of them all. Sums of
    /// squares would cancel where the mean is far from zero; differences of means do not.
    fn merged(&self, other: &Self, share: &NamedArray) -> Result<Self> {
        let (shift, rest) = ((&other.mean - &self.mean)?, (1.0 - share)?);
        let within = ((&self.variance * &rest)? + &other.variance * share)?;
        let between = ((&shift * &shift)? * (share * rest))?;
        Ok(Self { mean: (&self.mean + shift * share)?, variance: (within + between)? })
    }

    /// New entries with `axes`: the mean or, with a key, noise of this mean and spread, cut off at
    /// two standard deviations.
    pub fn sample(&self, axes: &[Axis], key: Option<&Key>) -> Result<NamedArray> {
        let Some(key) = key else { return self.mean.expanded(axes) };
        let noise = random::truncated_normal(key, axes, self.mean.dtype(), -2.0..2.0)?;
        (noise * self.variance.sqrt())? + &self.mean
    }
}

/// The [`Moments`] of an array that comes in chunks along the axis.
pub(crate) struct RunningMoments {
    axis: &'static str,
    with_spread: bool,
    count: usize,
    /// The mean so far and, if it is wanted, the variance.
    known: Vec<NamedArray>,
}

impl RunningMoments {
    /// Without `with_spread`, samples have no noise, and each chunk is read only once.
    pub fn new(axis: &'static str, with_spread: bool) -> Self {
        Self { axis, with_spread, count: 0, known: Vec::new() }
    }

    /// Takes in one more chunk, in one program.
    pub fn add(&mut self, chunk: &NamedArray) -> Result<()> {
        let rows = chunk.axis(self.axis)?.size;
        let share = NamedArray::scalar(rows as f64 / (self.count + rows) as f64);
        // With one chunk in flight and no more, reading overlaps computing and memory stays bounded.
        self.known.iter().try_for_each(NamedArray::wait)?;
        self.known = fused(|| {
            let mut all = Moments::of(chunk, self.axis)?;
            if let Some(before) = self.moments() {
                all = before.merged(&all, &share.cast(all.mean.dtype())?)?;
            }
            Ok([all.mean].into_iter().chain(self.with_spread.then_some(all.variance)).collect::<Vec<_>>())
        })?;
        self.count += rows;
        Ok(())
    }

    fn moments(&self) -> Option<Moments> {
        // Where no spread is kept, nothing reads what stands in for it.
        Some(Moments { mean: self.known.first()?.clone(), variance: self.known.last()?.clone() })
    }

    /// As [`Moments::sample`].
    pub fn sample(&self, axes: &[Axis], key: Option<&Key>) -> Result<NamedArray> {
        let moments = self.moments().ok_or_else(|| err!(Axis, "there are no entries to take the mean of"))?;
        moments.sample(axes, key.filter(|_| self.with_spread))
    }
}
