//! The mean and variance that `Fill::mean` and `Fill::truncated_normal` use.

use crate::axis::Axis;
use crate::error::{Result, ensure, err};
use crate::random::{self, Key};
use crate::trace::{NamedArray, fused};

/// The mean and variance of an array along one axis, computed in f32 or wider.
pub(crate) struct Moments {
    pub mean: NamedArray,
    pub variance: NamedArray,
}

impl Moments {
    pub fn of(x: &NamedArray, axis: &str) -> Result<Self> {
        ensure!(
            x.dtype().is_float(),
            DType,
            "cannot fill {} from its mean, because its dtype is not a float; use `Fill::by_path` to give this leaf \
             `Fill::zeros` or `Fill::constant`",
            x.ty()
        );
        ensure!(
            x.axis(axis)?.size > 0,
            Axis,
            "axis `{axis}` of {} is empty, so it has no mean; fill it with zeros or a constant",
            x.ty()
        );
        let wide = x.cast(x.dtype().accumulator())?;
        Ok(Self { mean: wide.mean(axis)?, variance: wide.var(axis, 0)? })
    }

    /// Combines these moments with those of `chunk`, which holds the fraction `chunk_share` of all the entries.
    ///
    /// It works from the difference of the means. Sums of squares would lose precision when the mean is far from zero.
    fn merged(&self, chunk: &Self, chunk_share: &NamedArray) -> Result<Self> {
        let shift = (&chunk.mean - &self.mean)?;
        let earlier_share = (1.0 - chunk_share)?;
        let within = ((&self.variance * &earlier_share)? + &chunk.variance * chunk_share)?;
        let between = ((&shift * &shift)? * (chunk_share * earlier_share))?;
        Ok(Self { mean: (&self.mean + shift * chunk_share)?, variance: (within + between)? })
    }

    /// Returns new entries with the shape `axes`. Without a key they equal the mean. With a key they are normal noise
    /// with this mean and variance, truncated at two standard deviations.
    pub fn sample(&self, axes: &[Axis], key: Option<&Key>) -> Result<NamedArray> {
        let Some(key) = key else { return self.mean.expanded(axes) };
        let noise = random::truncated_normal(key, axes, self.mean.dtype(), -2.0..2.0)?;
        (noise * self.variance.sqrt())? + &self.mean
    }
}

/// Accumulates the [`Moments`] of an array that arrives in chunks along the axis.
pub(crate) struct RunningMoments {
    axis: &'static str,
    with_variance: bool,
    count: usize,
    /// Empty before the first chunk. After that it holds the mean so far, followed by the variance if `with_variance`.
    statistics: Vec<NamedArray>,
}

impl RunningMoments {
    /// Without `with_variance`, only the mean is computed: samples have no noise, and each chunk takes a single pass.
    pub fn new(axis: &'static str, with_variance: bool) -> Self {
        Self { axis, with_variance, count: 0, statistics: Vec::new() }
    }

    /// Adds one chunk to the statistics, in a single program.
    pub fn add(&mut self, chunk: &NamedArray) -> Result<()> {
        let rows = chunk.axis(self.axis)?.size;
        let share = NamedArray::scalar(rows as f64 / (self.count + rows) as f64);
        // Wait for the previous chunk. With just one in flight, reading overlaps with computing and memory stays
        // bounded.
        self.statistics.iter().try_for_each(NamedArray::wait)?;
        self.statistics = fused(|| {
            let mut moments = Moments::of(chunk, self.axis)?;
            if let Some(earlier) = self.moments() {
                moments = earlier.merged(&moments, &share.cast(moments.mean.dtype())?)?;
            }
            Ok([moments.mean].into_iter().chain(self.with_variance.then_some(moments.variance)).collect::<Vec<_>>())
        })?;
        self.count += rows;
        Ok(())
    }

    fn moments(&self) -> Option<Moments> {
        // Without `with_variance`, `last` is the mean again. That is harmless, because the variance is then unused.
        Some(Moments { mean: self.statistics.first()?.clone(), variance: self.statistics.last()?.clone() })
    }

    /// Like [`Moments::sample`], for all the chunks added so far.
    pub fn sample(&self, axes: &[Axis], key: Option<&Key>) -> Result<NamedArray> {
        let moments = self
            .moments()
            .ok_or_else(|| err!(Axis, "cannot compute a mean to fill with, because the axis has no entries"))?;
        moments.sample(axes, key.filter(|_| self.with_variance))
    }
}
