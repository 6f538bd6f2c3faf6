//! A padded batch of prompts as named arrays, and inserting learned vectors into its slots.

use super::Prompt;
use crate::Tree;
use crate::array::operation;
use crate::dtype::Element;
use crate::error::{Result, ensure};
use crate::host::try_vec;
use crate::trace::NamedArray;

/// A batch of prompts from [`Trigger::batch`](super::Trigger::batch), padded on the right. Every array has the axes
/// `[batch, position]`. See the example of [`insert`](Self::insert).
#[derive(Clone, Debug, Tree)]
pub struct Batch {
    /// The token ids, as `i32`. The slots hold the trigger's id, which may be outside the embedding table, so embed
    /// [`lookup_ids`](Self::lookup_ids) instead.
    pub ids: NamedArray,
    /// True for real tokens, and false for padding.
    pub attention_mask: NamedArray,
    /// True at the trigger's slots.
    pub trigger_mask: NamedArray,
    /// At each slot, the index of the learned vector that it takes, as `i32`. It is -1 elsewhere.
    pub virtual_indices: NamedArray,
    /// At each slot, the index of the trigger occurrence that it belongs to, as `i32`. It is -1 elsewhere.
    pub occurrence_indices: NamedArray,
    #[tree(static)]
    lookup_id: u32,
    #[tree(static)]
    slots: usize,
}

impl Batch {
    pub(super) fn pad(prompts: &[Prompt], length: usize, pad_id: u32, lookup_id: u32, slots: usize) -> Result<Self> {
        let by_slot = |values: fn(&Prompt) -> Vec<usize>| {
            grid(prompts, length, -1, |prompt, row| {
                prompt
                    .token_indices()
                    .into_iter()
                    .zip(values(prompt))
                    .for_each(|(position, value)| row[position] = value as i32);
            })
        };
        Ok(Self {
            ids: grid(prompts, length, pad_id as i32, |prompt, row| {
                row.iter_mut().zip(prompt.ids()).for_each(|(cell, &id)| *cell = id as i32);
            })?,
            attention_mask: grid(prompts, length, false, |_, row| row.fill(true))?,
            trigger_mask: grid(prompts, length, false, |prompt, row| row.copy_from_slice(&prompt.trigger_mask()))?,
            virtual_indices: by_slot(Prompt::virtual_indices)?,
            occurrence_indices: by_slot(Prompt::occurrence_indices)?,
            lookup_id,
            slots,
        })
    }

    /// The ids with [`Trigger::lookup_id`](super::Trigger::lookup_id) in the slots, so that every id is inside the
    /// frozen embedding table.
    pub fn lookup_ids(&self) -> Result<NamedArray> {
        self.trigger_mask.where_(self.lookup_id, &self.ids)
    }

    /// Replaces the embeddings at the trigger's slots with the learned `vectors`. `embeddings` has the axes `[batch,
    /// position, embed]`, and `vectors` has `[slot, embed]`. This works inside [`jit`](crate::jit), and is
    /// differentiable with respect to both.
    ///
    /// The `embed` axis may have any name. The vectors are cast to the dtype of the embeddings, so they can be trained
    /// in `f32` against a `bf16` model.
    ///
    /// ```
    /// use axtree::prelude::*;
    /// use axtree::tokens::{Tokenizer, Trigger, TriggerOptions};
    ///
    /// let tokenizer = Tokenizer::load("tests/data/tokenizers/wordpiece")?;
    /// let trigger = Trigger::new(&tokenizer, "<dog>", TriggerOptions::new().slots(2).no_template())?;
    /// let batch = trigger.batch(["a <dog>"])?;
    ///
    /// let table = NamedArray::zeros([("vocab", tokenizer.vocab_size()), ("embed", 1)], DType::F32)?;
    /// let vectors = NamedArray::from_slice(&[7.0f32, 8.0], [("slot", 2), ("embed", 1)])?;
    /// let inputs = batch.insert(&table.take("vocab", batch.lookup_ids()?)?, &vectors)?;
    /// assert_eq!(inputs.to_vec::<f32>()?, [0.0, 0.0, 7.0, 8.0, 0.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Axis`](crate::ErrorKind::Axis) if `vectors` has no `slot` axis with one entry for each slot, or the other
    ///   axes do not match those of `embeddings`.
    /// - [`DType`](crate::ErrorKind::DType) if the embeddings are not floats.
    pub fn insert(&self, embeddings: &NamedArray, vectors: &NamedArray) -> Result<NamedArray> {
        operation("insert", || {
            let slot = vectors.axis("slot")?;
            ensure!(
                slot.size() == self.slots,
                Axis,
                "the trigger has {} slots, but the vectors are {vectors:?}; their `slot` axis must have that size",
                self.slots
            );
            ensure!(embeddings.dtype().is_float(), DType, "expected float embeddings, not {embeddings:?}");
            let picked = vectors.cast(embeddings.dtype())?.take("slot", self.virtual_indices.maximum(0)?)?;
            ensure!(
                picked.ty().same_axes(embeddings.ty()),
                Axis,
                "the vectors {vectors:?} and the batch {:?} do not fit the embeddings {embeddings:?}; expected \
                 embeddings with the batch's axes and the vectors' axes other than `slot`",
                self.trigger_mask
            );
            self.trigger_mask.expanded(embeddings.axes())?.where_(picked, embeddings)
        })
    }
}

/// Builds a `[batch, position]` array that is filled with `padding`, and lets `write` fill each prompt's positions.
fn grid<T: Element>(
    prompts: &[Prompt],
    length: usize,
    padding: T,
    write: impl Fn(&Prompt, &mut [T]),
) -> Result<NamedArray> {
    let size = prompts.len().saturating_mul(length);
    let mut cells = try_vec(size)?;
    cells.resize(size, padding);
    for (index, prompt) in prompts.iter().enumerate() {
        write(prompt, &mut cells[index * length..][..prompt.ids().len()]);
    }
    NamedArray::from_slice(&cells, [("batch", prompts.len()), ("position", length)])
}
