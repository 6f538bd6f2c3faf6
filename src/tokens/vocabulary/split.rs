//! Splitting one word into pieces, as the models of the `tokenizers` crate do.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::model::{TokenizerKind, Vocabulary};

/// How far below the lowest piece Unigram scores a character that has no piece.
const UNKNOWN_PENALTY: f64 = 10.0;

/// The best way to reach a place in a word.
#[derive(Clone, Copy)]
struct Arrival {
    score: f64,
    from: usize,
    /// `None` for a character that has no piece.
    piece: Option<u32>,
}

impl Vocabulary {
    /// The ids of a word, as the pre-tokenizer gives it.
    pub fn split(&self, word: &str) -> Vec<u32> {
        self.trace(word, |_| {})
    }

    /// As [`split`](Self::split). Each piece that the split needs is given to `needed`: those of the result, and
    /// those that merges passed through.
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

    /// The pieces that must be there for merges to reach the piece `id`. They are the same in any word, since a
    /// merge across the piece's ends would keep it from forming.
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
        let inner = piece.strip_prefix(self.prefix()).filter(|rest| !rest.is_empty());
        let rest = inner.unwrap_or(piece);
        let last = rest.strip_suffix(self.suffix()).filter(|rest| !rest.is_empty());
        self.symbols(last.unwrap_or(rest), inner.is_none(), last.is_some()).map(|symbol| self.id(&symbol))
    }

    /// The characters of `text`, marked as pieces are by their place in the word.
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

    /// The pieces that stand for bytes.
    pub fn byte_pieces(&self) -> impl Iterator<Item = u32> {
        (0..=u8::MAX).filter(|_| self.falls_back_on_bytes()).filter_map(|byte| self.byte_piece(byte))
    }

    fn byte_piece(&self, byte: u8) -> Option<u32> {
        self.id(&format!("<0x{byte:02X}>"))
    }

    fn in_bytes(&self, text: &str) -> Option<Vec<u32>> {
        self.falls_back_on_bytes().then(|| text.bytes().map(|byte| self.byte_piece(byte)).collect())?
    }

    /// What BPE starts from.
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

    /// Applies the merges, the lowest rank first, and among equals the leftmost.
    fn merged(&self, ids: Vec<u32>, mut formed: impl FnMut(u32)) -> Vec<u32> {
        ids.iter().for_each(|&id| formed(id));
        // A linked list: a merged piece takes its left part's place.
        let mut ids: Vec<Option<u32>> = ids.into_iter().map(Some).collect();
        let mut next: Vec<usize> = (1..=ids.len()).collect();
        let mut previous: Vec<Option<usize>> = (0..ids.len()).map(|place| place.checked_sub(1)).collect();
        let candidate = |ids: &[Option<u32>], next: &[usize], place: usize| {
            let pair = [ids[place]?, (*ids.get(next[place])?)?];
            Some(Reverse((*self.ranks.get(&pair)?, place)))
        };
        let mut queue: BinaryHeap<_> = (0..ids.len()).filter_map(|place| candidate(&ids, &next, place)).collect();
        while let Some(top @ Reverse((rank, place))) = queue.pop() {
            if candidate(&ids, &next, place) != Some(top) {
                continue;
            }
            let (right, result) = (next[place], self.merges[rank as usize].result);
            (ids[place], ids[right], next[place]) = (Some(result), None, next[right]);
            if let Some(link) = previous.get_mut(next[place]) {
                *link = Some(place);
            }
            formed(result);
            queue.extend(previous[place].into_iter().chain([place]).filter_map(|place| candidate(&ids, &next, place)));
        }
        ids.into_iter().flatten().collect()
    }

    /// Where a piece that starts at `start` may end, nearest first.
    fn ends(&self, word: &str, start: usize) -> impl DoubleEndedIterator<Item = usize> {
        (start + 1..=word.len().min(start + self.longest.max(4))).filter(move |&end| word.is_char_boundary(end))
    }

    /// WordPiece's split, unless the word is unknown.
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

    /// Unigram's split. Of equally likely ones, that with the longest last piece wins.
    fn likeliest(&self, word: &str) -> Vec<u32> {
        let mut best: Vec<Option<Arrival>> = vec![None; word.len() + 1];
        for (from, character) in word.char_indices() {
            let so_far = best[from].map_or(0.0, |arrival| arrival.score);
            for end in self.ends(word, from) {
                let piece = self.id(&word[from..end]);
                let score = match piece {
                    Some(id) => self.scores[id as usize] + so_far,
                    None if end == from + character.len_utf8() => self.lowest_score() - UNKNOWN_PENALTY + so_far,
                    None => continue,
                };
                if best[end].is_none_or(|known| score > known.score) {
                    best[end] = Some(Arrival { score, from, piece: piece.filter(|_| piece != self.unknown) });
                }
            }
        }
        let (mut ids, mut end) = (Vec::new(), word.len());
        while let Some(Arrival { mut from, piece, .. }) = best[end] {
            // Unknown characters in a row are one token.
            while let (None, Some(Arrival { from: earlier, piece: None, .. })) = (piece, best[from]) {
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
