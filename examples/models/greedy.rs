//! Greedy decoding.

use axtree::prelude::*;

use super::{Cache, LanguageModel, platform};

/// A greedy decoder that makes one call for each token.
pub struct Greedy<M> {
    step: Jit<'static, Step<M>>,
    /// Whether to launch each step before reading the token of the previous one, so that the device is never idle.
    pub runs_ahead: bool,
}

/// Feeds token ids to the model, and returns the most likely next id and the logits that it was chosen from.
type Step<M> = fn(&M, &mut Cache, &NamedArray) -> [NamedArray; 2];

impl<M: LanguageModel> Greedy<M> {
    pub fn new() -> Result<Self> {
        let step = jit(|model: &M, cache: &mut Cache, ids: &NamedArray| {
            let logits = model.next_logits(ids, cache)?;
            Ok([logits.argmax("vocab")?.broadcast([("position", 1)])?, logits])
        });
        Ok(Self { step, runs_ahead: platform::is_accelerator()? })
    }

    /// Generates up to `count` tokens, and calls `on_token` with each id and its logits. It stops if that returns
    /// false.
    pub fn generate(
        &self,
        model: &M,
        prompt: &[i32],
        count: usize,
        mut on_token: impl FnMut(i32, &NamedArray) -> Result<bool>,
    ) -> Result<()> {
        let mut cache = model.cache(prompt.len().saturating_add(count.saturating_sub(1)))?;
        let mut step = |ids: &NamedArray| self.step.call(model, &mut cache, ids);
        let (mut ids, mut in_flight) = (NamedArray::from_slice(prompt, [("position", prompt.len())])?, None);
        for remaining in (0..count).rev() {
            let [next, logits] = in_flight.take().map_or_else(|| step(&ids), Ok)?;
            ids = next;
            if self.runs_ahead && remaining > 0 {
                in_flight = Some(step(&ids)?);
            }
            if !on_token(ids.to_vec()?[0], &logits)? {
                break;
            }
        }
        Ok(())
    }

    /// How many programs were compiled: one for the prompt, and one for all later steps.
    pub fn compilations(&self) -> usize {
        self.step.traces()
    }
}
