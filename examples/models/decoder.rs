//! Batched decoding, with the loop and its stopping condition inside `jit`.

use axtree::nn::Sampler;
use axtree::prelude::*;
use axtree::while_loop;

use super::{Cache, LanguageModel};

/// The maximum number of steps in one call. The host reads the new token ids between calls, so that it can stream the
/// text.
pub const STEPS_PER_CALL: usize = 8;
const STEP_AXIS: (&str, usize) = ("step", STEPS_PER_CALL);

/// How tokens are sampled, when a text ends, and whether the logits are returned.
#[derive(Clone)]
pub struct DecodeOptions {
    pub sampler: Sampler,
    /// The token ids that end a text.
    pub stop_ids: Vec<i32>,
    pub keeps_logits: bool,
}

/// The result of one step: the new token id of each text (`None` once it has ended), and the logits that they were
/// sampled from.
pub struct Tokens {
    pub ids: Vec<Option<i32>>,
    pub logits: Option<NamedArray>,
}

pub struct Decoder<M> {
    options: DecodeOptions,
    /// Processes the prompts, and samples the first token.
    prefill: DecodeFn<M>,
    /// Generates up to the given number of further tokens.
    decode: DecodeFn<M>,
}

type DecodeFn<M> = Jit<'static, fn(&M, &mut DecodeState, &NamedArray) -> StepOutputs>;

#[derive(Clone, Tree)]
struct DecodeState {
    cache: Cache,
    key: Key,
    /// The number of steps so far.
    count: NamedArray,
    last_ids: NamedArray,
    has_ended: NamedArray,
}

/// The outputs of one call. Only the first `count` entries along `step` are valid.
#[derive(Clone, Tree)]
struct StepOutputs {
    count: NamedArray,
    ids: NamedArray,
    logits: Option<NamedArray>,
}

impl DecodeOptions {
    fn empty_outputs(&self, model: &impl LanguageModel, state: &DecodeState) -> Result<StepOutputs> {
        let axes = [&[STEP_AXIS.into()], state.last_ids.axes()].concat();
        let logit_axes = [&axes[..], &[model.output().weight.axis("vocab")?]].concat();
        let logits = self.keeps_logits.then(|| NamedArray::zeros(logit_axes, DType::F32)).transpose()?;
        Ok(StepOutputs { count: NamedArray::scalar(0), ids: NamedArray::zeros(axes, DType::I32)?, logits })
    }

    /// Feeds `ids` to the model, samples the next token of each text, and records it in `steps`.
    fn step(
        &self,
        model: &impl LanguageModel,
        state: &mut DecodeState,
        steps: &mut StepOutputs,
        ids: &NamedArray,
    ) -> Result<()> {
        let logits = model.next_logits(ids, &mut state.cache)?;
        let next = self.sampler.sample(&state.key.fold_in(&state.count)?, &logits, "vocab")?;
        let record = |buffer: &NamedArray, new: &NamedArray| buffer.update_slice([(STEP_AXIS.0, &steps.count)], new);
        let recorded_ids = record(&steps.ids, &next)?;
        let recorded_logits = steps.logits.as_ref().map(|buffer| record(buffer, &logits)).transpose()?;
        *steps = StepOutputs { count: (&steps.count + 1)?, ids: recorded_ids, logits: recorded_logits };
        for &stop in &self.stop_ids {
            state.has_ended = (&state.has_ended | next.eq(stop))?;
        }
        (state.count, state.last_ids) = ((&state.count + 1)?, next);
        Ok(())
    }
}

impl<M: LanguageModel> Decoder<M> {
    pub fn new(options: DecodeOptions) -> Self {
        let (prefill_options, decode_options) = (options.clone(), options.clone());
        let prefill = jit(move |model: &M, state: &mut DecodeState, prompts: &NamedArray| {
            let mut steps = prefill_options.empty_outputs(model, state)?;
            prefill_options.step(model, state, &mut steps, prompts).map(|()| steps)
        });
        let decode = jit(move |model: &M, state: &mut DecodeState, max_steps: &NamedArray| {
            let should_continue =
                |(state, steps): &(DecodeState, StepOutputs)| steps.count.lt(max_steps)? & !state.has_ended.all(..)?;
            let init = (state.clone(), decode_options.empty_outputs(model, state)?);
            let (last, steps) = while_loop(&init, should_continue, |carry| {
                let (mut state, mut steps) = carry.clone();
                let ids = state.last_ids.broadcast([("position", 1)])?;
                decode_options.step(model, &mut state, &mut steps, &ids).map(|()| (state, steps))
            })?;
            *state = last;
            Ok(steps)
        });
        Self { options, prefill, decode }
    }

    /// Generates up to `count` tokens, and calls `on_step` for each step. It stops early once all texts have ended. No
    /// prompt may be empty.
    pub fn generate(
        &self,
        model: &M,
        prompts: &[Vec<i32>],
        count: usize,
        key: &Key,
        mut on_step: impl FnMut(Tokens) -> Result<()>,
    ) -> Result<()> {
        // Pad on the left, so that all texts write their next token at the same index of the cache.
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
        // A single prompt needs no batch axis and no padding mask.
        let batch: Vec<Axis> = (prompts.len() > 1).then(|| Axis::new("batch", prompts.len())).into_iter().collect();
        let padded: Vec<i32> =
            prompts.iter().flat_map(|ids| [&vec![0; longest - ids.len()], &ids[..]].concat()).collect();
        let padded = NamedArray::from_slice(&padded, [&batch[..], &[Axis::new("position", longest)]].concat())?;
        let mut cache = model.cache(longest.saturating_add(count.saturating_sub(1)))?;
        if !batch.is_empty() {
            let padding: Vec<i32> = prompts.iter().map(|ids| (longest - ids.len()) as i32).collect();
            cache = cache.for_batch(NamedArray::from_slice(&padding, &batch)?)?;
        }
        let (last_ids, has_ended) =
            (NamedArray::zeros(&batch, DType::I32)?, NamedArray::full(&batch, DType::Bool, false)?);
        let mut state = DecodeState { cache, key: key.clone(), count: NamedArray::scalar(0), last_ids, has_ended };

        let (mut remaining, mut is_running) = (count, vec![true; prompts.len()]);
        while remaining > 0 && is_running.contains(&true) {
            let steps = match remaining == count {
                true => self.prefill.call(model, &mut state, &padded)?,
                false => {
                    self.decode.call(model, &mut state, &NamedArray::scalar(remaining.min(STEPS_PER_CALL) as i32))?
                }
            };
            let taken = steps.count.item::<i32>()? as usize;
            for (step, row) in steps.ids.to_vec::<i32>()?.chunks(prompts.len()).take(taken).enumerate() {
                let ids = row.iter().zip(&is_running).map(|(&id, is_running)| is_running.then_some(id)).collect();
                for (is_running, id) in is_running.iter_mut().zip(row) {
                    *is_running &= !self.options.stop_ids.contains(id);
                }
                let logits =
                    steps.logits.as_ref().map(|buffer| buffer.take(STEP_AXIS.0, NamedArray::scalar(step as i32)));
                on_step(Tokens { ids, logits: logits.transpose()? })?;
            }
            remaining -= taken;
        }
        Ok(())
    }

    /// How many programs were compiled: one for the prompts, and one for all later steps.
    pub fn compilations(&self) -> usize {
        self.prefill.traces() + self.decode.traces()
    }
}
