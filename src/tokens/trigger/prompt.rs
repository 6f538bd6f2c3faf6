//! A single tokenized prompt with the trigger's slots.

use std::iter::repeat_n;
use std::ops::Range;

use super::Caption;
use crate::error::Result;
use crate::host::try_vec;

/// A tokenized text in which each occurrence of the trigger fills several slots. See the example of
/// [`Trigger`](super::Trigger).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    caption: Caption,
    ids: Vec<u32>,
    token_spans: Vec<Range<usize>>,
}

impl Prompt {
    /// Builds a prompt in which the single token at each of `places` is repeated to fill `slots` positions.
    pub(super) fn expanded(caption: Caption, tokens: &[u32], places: &[Range<usize>], slots: usize) -> Result<Self> {
        let mut ids = try_vec(places.len().saturating_mul(slots).saturating_add(tokens.len()))?;
        let mut token_spans = Vec::with_capacity(places.len());
        let mut copied = 0;
        for place in places {
            ids.extend_from_slice(&tokens[copied..place.start]);
            token_spans.push(ids.len()..ids.len() + slots);
            ids.extend(repeat_n(tokens[place.start], slots));
            copied = place.end;
        }
        ids.extend_from_slice(&tokens[copied..]);
        Ok(Self { caption, ids, token_spans })
    }

    /// Truncates to at most `length` positions, but keeps the last `closing` tokens.
    pub(super) fn truncate(&mut self, length: usize, closing: usize) {
        if self.ids.len() > length {
            self.ids.drain(length - closing..self.ids.len() - closing);
        }
    }

    /// The text after the chat template was applied and before any truncation, with the trigger's spans in it.
    pub fn rendered(&self) -> &Caption {
        &self.caption
    }

    /// The id at each position. The slots hold [`Trigger::id`](super::Trigger::id).
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// For each position, whether the model attends to it. All are true, because only a batch has padding.
    pub fn attention_mask(&self) -> Vec<bool> {
        vec![true; self.ids.len()]
    }

    /// For each position, whether it is a slot.
    pub fn trigger_mask(&self) -> Vec<bool> {
        let mut mask = vec![false; self.ids.len()];
        self.token_spans.iter().for_each(|span| mask[span.clone()].fill(true));
        mask
    }

    /// For each occurrence, the positions of its slots.
    pub fn token_spans(&self) -> &[Range<usize>] {
        &self.token_spans
    }

    /// For each slot, its position.
    pub fn token_indices(&self) -> Vec<usize> {
        self.token_spans.iter().cloned().flatten().collect()
    }

    /// For each slot, the index of the learned vector that it takes.
    pub fn virtual_indices(&self) -> Vec<usize> {
        self.token_spans.iter().flat_map(|span| 0..span.len()).collect()
    }

    /// For each slot, the index of the occurrence that it belongs to.
    pub fn occurrence_indices(&self) -> Vec<usize> {
        self.token_spans.iter().enumerate().flat_map(|(index, span)| repeat_n(index, span.len())).collect()
    }
}
