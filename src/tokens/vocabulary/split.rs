//! Splitting one word into pieces, as the models of the `tokenizers` crate do.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::model::{TokenizerKind, Vocabulary};

/// Unigram scores a character that has no piece this far below the lowest score.
const UNKNOWN_PENALTY: f64 = 10.0;

/// The last step of the best-scoring split that ends at some position in a word.
#[derive(Clone, Copy)]
struct BestPath {
    score: f64,
    from: usize,
    /// `None` for a character that has no piece.
    piece: Option<u32>,
}

impl Vocabulary {
    /// Splits a pre-tokenized word into ids.
    pub fn split(&self, word: &str) -> Vec<u32> {
        self.trace(word, |_| {})
    }

    /// Like [`split`](Self::split), but also calls `needed` on every piece that the split depends on: those in the
    /// result, and the intermediate pieces of merges.
    pub fn trace(&self, word: &str, mut needed: impl FnMut(u32)) -> Vec<u32> {
        let whole = self.id(word).filter(|_| self.looks_up_words());
        let ids = match self.kind {
            _ if word.is_empty() => Vec::new(),
            TokenizerKind::Bpe if whole.is_none() => return self.merged(self.first_pieces(word), needed),
            TokenizerKind::Bpe | TokenizerKind::WordLevel => whole.or(self.unknown).into_iter().collect(),
            TokenizerKind::Unigram => self.likeliest(word),
            TokenizerKind::WordPiece => self.longest_first(word).unwrap_or_else(|| self.unknown.into_iter().collect()),
        };
        ids.iter().for_each(|&id| needed(id));
        ids
    }

    /// The pieces that must exist for merges to build the piece `id`. They are the same in every word, because a merge
    /// across the piece's boundaries would prevent it from forming.
    pub fn parts(&self, id: u32) -> Vec<u32> {
        let mut parts = Vec::new();
        if self.kind == TokenizerKind::Bpe {
            self.merged(self.spelling(id).flatten().collect(), |part| parts.push(part));
        }
        parts
    }

    /// The one-character pieces that spell the piece `id`, with `None` for a character that has none.
    pub fn spelling(&self, id: u32) -> impl Iterator<Item = Option<u32>> {
        let piece = self.piece(id);
        let without_prefix = piece.strip_prefix(self.prefix()).filter(|text| !text.is_empty());
        let text = without_prefix.unwrap_or(piece);
        let without_suffix = text.strip_suffix(self.suffix()).filter(|text| !text.is_empty());
        self.symbols(without_suffix.unwrap_or(text), without_prefix.is_none(), without_suffix.is_some())
            .map(|symbol| self.id(&symbol))
    }

    /// The characters of `text`, each with the prefix or suffix that a piece would have at that position in a word.
    pub fn symbols<'a>(
        &'a self,
        text: &'a str,
        starts_word: bool,
        ends_word: bool,
    ) -> impl Iterator<Item = Cow<'a, str>> {
        text.char_indices().map(move |(start, character)| {
            let end = start + character.len_utf8();
            let prefix = if starts_word && start == 0 { "" } else { self.prefix() };
            let suffix = if ends_word && end == text.len() { self.suffix() } else { "" };
            match (prefix, suffix) {
                ("", "") => text[start..end].into(),
                _ => [prefix, &text[start..end], suffix].concat().into(),
            }
        })
    }

    /// The ids of the byte-fallback pieces.
    pub fn byte_pieces(&self) -> impl Iterator<Item = u32> {
        (0..=u8::MAX).filter(|_| self.falls_back_on_bytes()).filter_map(|byte| self.byte_piece(byte))
    }

    fn byte_piece(&self, byte: u8) -> Option<u32> {
        self.id(&format!("<0x{byte:02X}>"))
    }

    /// `text` as byte-fallback pieces, if the vocabulary has them.
    fn in_bytes(&self, text: &str) -> Option<Vec<u32>> {
        self.falls_back_on_bytes().then(|| text.bytes().map(|byte| self.byte_piece(byte)).collect())?
    }

    /// The initial pieces of a word, before BPE applies any merge.
    fn first_pieces(&self, word: &str) -> Vec<u32> {
        let (mut ids, mut follows_unknown) = (Vec::with_capacity(word.len()), false);
        for symbol in self.symbols(word, true, true) {
            let is_fused = std::mem::take(&mut follows_unknown) && self.options.fuse_unk == Some(true);
            if let Some(id) = self.id(&symbol) {
                ids.push(id);
            } else if let Some(bytes) = self.in_bytes(&symbol) {
                ids.extend(bytes);
            } else {
                ids.extend(self.unknown.filter(|_| !is_fused));
                follows_unknown = true;
            }
        }
        ids
    }

    /// Applies the merges, lowest rank first and leftmost among equals. It calls `formed` on every piece that appears.
    fn merged(&self, ids: Vec<u32>, mut formed: impl FnMut(u32)) -> Vec<u32> {
        ids.iter().for_each(|&id| formed(id));
        // The pieces form a linked list. A merged piece takes the position of its left part.
        let mut ids: Vec<Option<u32>> = ids.into_iter().map(Some).collect();
        let mut next: Vec<usize> = (1..=ids.len()).collect();
        let mut previous: Vec<Option<usize>> = (0..ids.len()).map(|position| position.checked_sub(1)).collect();
        let candidate = |ids: &[Option<u32>], next: &[usize], position: usize| {
            let pair = [ids[position]?, (*ids.get(next[position])?)?];
            Some(Reverse((*self.ranks.get(&pair)?, position)))
        };
        let mut queue: BinaryHeap<_> = (0..ids.len()).filter_map(|position| candidate(&ids, &next, position)).collect();
        while let Some(top @ Reverse((rank, position))) = queue.pop() {
            if candidate(&ids, &next, position) != Some(top) {
                continue;
            }
            let (right, result) = (next[position], self.merges[rank as usize].result);
            (ids[position], ids[right], next[position]) = (Some(result), None, next[right]);
            if let Some(link) = previous.get_mut(next[position]) {
                *link = Some(position);
            }
            formed(result);
            queue.extend(
                previous[position]
                    .into_iter()
                    .chain([position])
                    .filter_map(|position| candidate(&ids, &next, position)),
            );
        }
        ids.into_iter().flatten().collect()
    }

    /// The offsets at which a piece that starts at `start` could end, nearest first.
    fn ends(&self, word: &str, start: usize) -> impl DoubleEndedIterator<Item = usize> {
        (start + 1..=word.len().min(start + self.longest.max(4))).filter(move |&end| word.is_char_boundary(end))
    }

    /// WordPiece's greedy split, or `None` if the word is unknown.
    fn longest_first(&self, word: &str) -> Option<Vec<u32>> {
        if word.chars().count() > self.options.max_input_chars_per_word.unwrap_or(100) {
            return None;
        }
        let (mut ids, mut start, mut piece) = (Vec::new(), 0, String::new());
        while start < word.len() {
            let (id, end) = self.ends(word, start).rev().find_map(|end| {
                piece.clear();
                piece.extend([if start == 0 { "" } else { self.prefix() }, &word[start..end]]);
                Some((self.id(&piece)?, end))
            })?;
            ids.push(id);
            start = end;
        }
        Some(ids)
    }

    /// Unigram's Viterbi split. Among equally likely splits, the one with the longest last piece wins.
    fn likeliest(&self, word: &str) -> Vec<u32> {
        let mut best: Vec<Option<BestPath>> = vec![None; word.len() + 1];
        for (from, character) in word.char_indices() {
            let prefix_score = best[from].map_or(0.0, |path| path.score);
            for end in self.ends(word, from) {
                let piece = self.id(&word[from..end]);
                let score = match piece {
                    Some(id) => self.scores[id as usize] + prefix_score,
                    None if end == from + character.len_utf8() => self.lowest_score() - UNKNOWN_PENALTY + prefix_score,
                    None => continue,
                };
                if best[end].is_none_or(|path| score > path.score) {
                    best[end] = Some(BestPath { score, from, piece: piece.filter(|_| piece != self.unknown) });
                }
            }
        }
        let (mut ids, mut end) = (Vec::new(), word.len());
        while let Some(BestPath { mut from, piece, .. }) = best[end] {
            // Consecutive unknown characters become a single token.
            while let (None, Some(BestPath { from: earlier, piece: None, .. })) = (piece, best[from]) {
                from = earlier;
            }
            match piece.or_else(|| self.id(&word[from..end])) {
                Some(id) => ids.push(id),
                None => match self.in_bytes(&word[from..end]) {
                    Some(bytes) => ids.extend(bytes.into_iter().rev()),
                    None => ids.extend(self.unknown),
                },
            }
            end = from;
        }
        ids.reverse();
        ids
    }
}
