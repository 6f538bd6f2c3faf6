//! Sampling from logits, with temperature, top-k and top-p.

use crate::array::operation;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::random::{self, Key};
use crate::trace::{NamedArray, barrier};

/// Samples a class, such as the next token id, from logits. As in transformers, the temperature is applied first, then
/// top-k, and then top-p.
///
/// ```
/// # use axtree::{nn::Sampler, prelude::*};
/// let logits = NamedArray::from_slice(&[1.0f32, 4.0, 0.0, 3.0], [("vocab", 4)])?;
/// let sampler = Sampler::new().temperature(0.5).top_k(3).top_p(0.95);
/// let never = f32::NEG_INFINITY;
/// assert_eq!(sampler.filter(&logits, "vocab")?.to_vec::<f32>()?, [never, 8.0, never, 6.0]);
/// assert!([1, 3].contains(&sampler.sample(&Key::new(0), &logits, "vocab")?.item::<i32>()?));
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Default for Sampler {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
    }
}

impl Sampler {
    /// A sampler that draws from the plain softmax of the logits: a temperature of 1, and no top-k or top-p.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits by `temperature`. A temperature of 0 means greedy decoding: the most likely class is always
    /// chosen, and the first one if several tie. See the example of [`Sampler`].
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps only the `k` most likely classes, and any that tie with the last of them. See the example of [`Sampler`].
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Keeps only the smallest set of most likely classes whose probabilities add up to at least `p`. At least one
    /// class is always kept. Without [`top_k`](Self::top_k), this sorts all classes. See the example of [`Sampler`].
    #[doc(alias = "nucleus")]
    pub fn top_p(self, p: f64) -> Self {
        Self { top_p: p, ..self }
    }

    /// Draws one class along `axis` for each entry of the other axes, and returns the class ids as i32. See the example
    /// of [`Sampler`].
    ///
    /// # Errors
    ///
    /// Fails if `logits` are not floats, or if `axis` is missing or empty. Also fails if a setting is out of range: a
    /// temperature that is neither 0 nor a positive normal f32, a top-k of 0, or a top-p outside 0 to 1.
    #[track_caller]
    pub fn sample(&self, key: &Key, logits: &NamedArray, axis: &str) -> Result<NamedArray> {
        operation("Sampler::sample", || match self.temperature == 0.0 {
            true => self.check(logits, axis).and_then(|()| logits.argmax(axis)),
            false => random::categorical(key, &self.filter(logits, axis)?, axis),
        })
    }

    /// Returns the logits that [`sample`](Self::sample) draws from, in at least f32. They are divided by the
    /// temperature unless it is 0, and the classes that were filtered out are set to minus infinity. See the example of
    /// [`Sampler`].
    ///
    /// # Errors
    ///
    /// The same as for [`sample`](Self::sample).
    #[track_caller]
    pub fn filter(&self, logits: &NamedArray, axis: &str) -> Result<NamedArray> {
        operation("Sampler::filter", || {
            self.check(logits, axis)?;
            let (classes, wide) = (logits.axis(axis)?, logits.cast(logits.dtype().accumulator())?);
            let masked =
                |is_kept: NamedArray, values| is_kept.where_(values, f64::NEG_INFINITY)?.expanded(logits.axes());
            let class_ids = || NamedArray::arange(classes, DType::I32)?.expanded(logits.axes());
            if self.temperature == 0.0 {
                return masked(class_ids()?.eq(logits.argmax(axis))?, wide);
            }
            let count = self.top_k.min(classes.size);
            if count == classes.size && self.top_p == 1.0 {
                return wide / self.temperature;
            }
            // The logits are compared with their own top values. The barrier stops XLA from computing them twice, in
            // two fusions that could round differently.
            let materialized = barrier(&[&wide.detached()?.materialized()?])?.remove(0);
            let (top, top_ids) = materialized.top_k(axis, count)?;
            let mut is_kept = materialized.ge(top.take(axis, count - 1))?;
            if self.top_p < 1.0 {
                let log_total = masked(is_kept.clone(), (&materialized / self.temperature)?)?.logsumexp(axis)?;
                let cumulative = ((&top / self.temperature)? - log_total)?.exp()?.cumsum(axis)?;
                // The rank of the class at which the cumulative probability reaches p. If no class in `top` reaches it,
                // the cutoff is among the further ties that top-k kept, and all of those stay.
                let rank = cumulative.lt(self.top_p)?.cast(DType::I32)?.sum(axis)?;
                let last = rank.minimum(count - 1)?;
                let (cutoff, cutoff_id) = (top.take(axis, &last)?, top_ids.take(axis, &last)?);
                let is_within_cutoff =
                    (materialized.gt(&cutoff)? | (materialized.eq(&cutoff)? & class_ids()?.le(cutoff_id)))?;
                is_kept = (is_kept & (is_within_cutoff | rank.ge(count)))?;
            }
            masked(is_kept, (wide / self.temperature)?)
        })
    }

    /// Checks the settings and the logits.
    fn check(&self, logits: &NamedArray, axis: &str) -> Result<()> {
        let Self { temperature, top_k, top_p } = *self;
        let is_usable = temperature == 0.0 || temperature > 0.0 && (temperature as f32).is_normal();
        ensure!(
            is_usable,
            InvalidArgument,
            "the temperature must be 0 for greedy decoding, or positive and in the normal range of f32, not \
             {temperature:?}"
        );
        ensure!(top_k > 0, InvalidArgument, "top-k must be at least 1, not 0; leave it unset to keep all classes");
        ensure!((0.0..=1.0).contains(&top_p), InvalidArgument, "top-p must be from 0 to 1, not {top_p}");
        ensure!(logits.dtype().is_float(), DType, "the logits must be floats, not {logits:?}");
        ensure!(
            logits.axis(axis)?.size > 0,
            Axis,
            "axis `{axis}` of the logits {logits:?} is empty; sampling needs at least one class"
        );
        Ok(())
    }
}
