//! Greedy decoding.

use axtree::prelude::*;

use super::{Cache, LanguageModel};

/// Feeds ids to a model, and gives the likeliest next id and the logits that it was chosen from.
pub struct Greedy<M>(Jit<'static, Step<M>>);

type Step<M> = fn(&M, &mut Cache, &NamedArray) -> [NamedArray; 2];

impl<M: LanguageModel> Greedy<M> {
    pub fn new() -> Self {
        Self(jit(|model: &M, cache: &mut Cache, ids: &NamedArray| {
            let hidden = model.hidden(&model.embed(ids)?, Some(cache))?;
            let logits = model.unembed(&hidden.take("position", ids.size() - 1)?)?;
            Ok([logits.argmax("vocab")?, logits])
        }))
    }

    /// Calls `each` with up to `count` new ids and their logits, for as long as it returns true.
    pub fn generate(
        &self,
        model: &M,
        prompt: &[i32],
        count: usize,
        mut each: impl FnMut(i32, &NamedArray) -> Result<bool>,
    ) -> Result<()> {
        let mut cache = model.cache(prompt.len().saturating_add(count.saturating_sub(1)))?;
        let mut ids = prompt.to_vec();
        for _ in 0..count {
            let input = NamedArray::from_slice(&ids, [("position", ids.len())])?;
            let [next, logits] = self.0.call(model, &mut cache, &input)?;
            ids = next.to_vec()?;
            if !each(ids[0], &logits)? {
                break;
            }
        }
        Ok(())
    }

    /// How many programs were compiled: one for the prompt, and one for all later steps.
    pub fn compilations(&self) -> usize {
        self.0.traces()
    }
}
