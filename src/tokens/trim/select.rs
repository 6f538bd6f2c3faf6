//! Choosing the tokens to keep.

use std::cmp::Reverse;

use crate::error::{Result, ensure};
use crate::tokens::vocabulary::{TokenizerKind, Vocabulary};

/// The ids that are kept so far.
pub(super) struct KeptTokens<'a> {
    model: &'a Vocabulary,
    /// Indexed by id, which may belong to a piece, an added token or a padding row.
    is_kept: Vec<bool>,
    count: usize,
    /// The single-character pieces from which any other piece can be spelled. It is empty if byte tokens serve that
    /// purpose.
    alphabet: Vec<u32>,
}

impl<'a> KeptTokens<'a> {
    /// Starts with the pieces that the tokenizer cannot work without: the unknown token, the bytes, and the space
    /// marker.
    pub fn new(model: &'a Vocabulary, ids: usize) -> Self {
        let is_character = |&id: &u32| {
            // If a character has no piece of its own, a longer piece that contains it is the only way to encode it.
            let (length, has_gap) =
                model.spelling(id).fold((0, false), |(length, gap), id| (length + 1, gap || id.is_none()));
            length == 1 || (has_gap && model.kind != TokenizerKind::Bpe)
        };
        let pieces = (0..model.len() as u32).filter(|_| model.kind != TokenizerKind::WordLevel);
        let alphabet: Vec<u32> = pieces.filter(is_character).collect();
        let mut selection = Self { model, is_kept: vec![false; ids], count: 0, alphabet: Vec::new() };
        selection.keep(model.unknown.into_iter().chain(model.id("▁")).chain(model.byte_pieces()));
        match model.byte_pieces().count() {
            _ if model.is_byte_level() => selection.keep(alphabet),
            // The model has never seen ASCII as byte tokens, and Gemma does not even have the byte token for a tab.
            128.. => selection.keep(alphabet.into_iter().filter(|&id| model.piece(id).is_ascii())),
            _ => selection.alphabet = alphabet,
        }
        selection
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Keeps `ids`, without the pieces that their merges need.
    pub fn keep(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            self.count += usize::from(!std::mem::replace(&mut self.is_kept[id as usize], true));
        }
    }

    /// Keeps each of `ids` together with the intermediate pieces of its merges, if the total then stays within `size`.
    pub fn keep_reachable(&mut self, ids: impl IntoIterator<Item = u32>, size: usize) {
        for id in ids {
            if self.is_kept[id as usize] || self.count >= size {
                continue;
            }
            let mut needed = if (id as usize) < self.model.len() { self.model.parts(id) } else { Vec::new() };
            needed.push(id);
            needed.retain(|&id| !self.is_kept[id as usize]);
            needed.sort_unstable();
            needed.dedup();
            if self.count + needed.len() <= size {
                self.keep(needed);
            }
        }
    }

    /// Keeps the pieces that have at least `min_count` uses, and the alphabet. With a `size`, it keeps exactly that
    /// many ids.
    pub fn keep_by_use(&mut self, uses: &[u64], min_count: u64, size: Option<usize>) -> Result<()> {
        let (model, limit) = (self.model, size.unwrap_or(usize::MAX));
        let mut used: Vec<u32> = (0..uses.len() as u32).filter(|&id| uses[id as usize] > 0).collect();
        self.keep_characters_in_use(&used, uses, min_count);
        // Unigram scores an unknown character relative to the lowest score. If that rose, unknown could beat known
        // pieces.
        let by_score = |a: &u32, b: &u32| model.scores[*a as usize].total_cmp(&model.scores[*b as usize]);
        self.keep((0..model.scores.len() as u32).min_by(by_score));
        ensure!(
            self.count <= limit,
            InvalidArgument,
            "{limit} tokens are too few: the special tokens, the tokens that the configs refer to, and the bytes or \
             characters in use already take {}; ask for at least that many",
            self.count
        );
        used.retain(|&id| uses[id as usize] >= min_count);
        used.sort_by_key(|&id| Reverse(uses[id as usize]));
        self.keep_reachable(used, limit);
        self.keep_reachable(self.alphabet.clone(), limit);
        if size.is_some() {
            self.fill(limit);
        }
        Ok(())
    }

    /// Keeps ASCII and the characters of the corpus, so that a word whose piece is dropped can still be encoded.
    fn keep_characters_in_use(&mut self, used: &[u32], uses: &[u64], min_count: u64) {
        let mut counts = vec![0; self.model.len()];
        for &id in used {
            self.model.spelling(id).flatten().for_each(|character| counts[character as usize] += uses[id as usize]);
        }
        let is_in_use = |id: &u32| counts[*id as usize] >= min_count || self.model.piece(*id).is_ascii();
        let is_single = |id: &u32| self.model.spelling(*id).count() == 1;
        self.keep(self.alphabet.iter().copied().filter(is_in_use).filter(is_single).collect::<Vec<_>>());
    }

    /// Fills the remaining room with the lowest ids, which are roughly the most frequent tokens. Placeholders such as
    /// `[unused0]` come last.
    fn fill(&mut self, size: usize) {
        let mut pieces: Vec<u32> = (0..self.model.len() as u32).collect();
        pieces.sort_by_key(|&id| ["[unused", "<unused"].iter().any(|start| self.model.piece(id).starts_with(start)));
        // A piece that did not fit may fit in a later pass, once its intermediate pieces are kept.
        let mut before = None;
        while self.count < size && before.replace(self.count) != Some(self.count) {
            self.keep_reachable(pieces.iter().copied(), size);
        }
    }

    /// The pieces of the alphabet that are dropped. Their characters will be encoded as the unknown token.
    pub fn lost_characters(&self) -> Vec<u32> {
        self.alphabet.iter().copied().filter(|&id| !self.is_kept[id as usize]).collect()
    }

    /// The kept ids in their new order. The `listed` ids keep their order, and each other id goes before the first
    /// listed id that is larger.
    pub fn ordered(mut self, listed: &[u32]) -> Vec<u32> {
        listed.iter().for_each(|&id| self.is_kept[id as usize] = false);
        let mut unlisted = (0..self.is_kept.len() as u32).filter(|&id| self.is_kept[id as usize]).peekable();
        let mut order = Vec::with_capacity(self.count);
        for &id in listed {
            order.extend(std::iter::from_fn(|| unlisted.next_if(|&unlisted_id| unlisted_id < id)));
            order.push(id);
        }
        order.extend(unlisted);
        order
    }
}
