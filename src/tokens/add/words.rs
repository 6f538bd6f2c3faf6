//! Inserting words into the tokenizer's base vocabulary, where spaces and bytes are handled as for any other word.

use std::collections::{HashMap, HashSet};

use super::report::{NewToken, SkipReason, Skipped};
use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::tokens::Tokenizer;
use crate::tokens::vocabulary::{TokenizerKind, Vocabulary};

/// The result of inserting words.
#[derive(Default)]
pub(super) struct InsertedWords {
    pub added: Vec<NewToken>,
    pub parts: Vec<NewToken>,
    pub skipped: Vec<Skipped>,
    /// The new pieces that can also form in text that has none of the words. Every other part contains one of these.
    pub ambiguous_parts: Vec<u32>,
    /// Each form of each word, as the pre-tokenizer outputs it, with its id.
    forms: Vec<(String, u32)>,
}

/// One form of a word, such as the form at the start of a text or the form after a space.
struct WordForm {
    /// The token's text, with a leading space if that is part of the token.
    text: String,
    /// The same text after normalization and pre-tokenization, such as `Ġword`.
    word: String,
}

/// The state of an insertion. `old` is the vocabulary before any word was inserted.
struct WordInserter<'a> {
    model: &'a mut Vocabulary,
    old: Vocabulary,
    /// For each new piece, the ids that the old vocabulary split its text into.
    made_of: HashMap<u32, Vec<u32>>,
    inserted: InsertedWords,
}

/// Makes each of `words` a single piece of `model`, both at the start of a text and after a space. `tokenizer` supplies
/// the normalizer and the pre-tokenizer.
pub(super) fn insert(model: &mut Vocabulary, tokenizer: &Tokenizer, words: &[String]) -> Result<InsertedWords> {
    let (old, mut seen) = (model.clone(), HashSet::new());
    let mut inserter = WordInserter { model, old, made_of: HashMap::new(), inserted: InsertedWords::default() };
    for text in words {
        let word = text.trim();
        let (forms, parts) = forms(tokenizer, word)?;
        let reason = match forms.first() {
            _ if word.is_empty() => Some(SkipReason::Blank),
            None => Some(tokenizer.token_id(word).map_or(SkipReason::Cut(parts), SkipReason::OneToken)),
            Some(first) if !seen.insert(first.word.clone()) => Some(SkipReason::Duplicate),
            Some(_) => {
                let reasons = forms.into_iter().map(|form| inserter.insert(form)).collect::<Result<Vec<_>>>()?;
                // The word is skipped only if every one of its forms was skipped.
                reasons[0].filter(|_| reasons.iter().all(Option::is_some))
            }
        };
        inserter.inserted.skipped.extend(reason.map(|reason| Skipped { text: text.clone(), reason }));
    }
    let WordInserter { mut inserted, .. } = inserter;
    let words: HashSet<u32> = inserted.added.iter().map(|token| token.id).collect();
    inserted.ambiguous_parts.retain(|id| !words.contains(id));
    Ok(inserted)
}

impl InsertedWords {
    /// Checks that each word is a single id in `tokenizer`, which was loaded from the new files. It also replaces the
    /// text of each part with its decoded form.
    pub fn confirm(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        for (word, id) in &self.forms {
            let ids = tokenizer.split_word(word)?;
            ensure!(
                ids == [*id],
                Tokenizer,
                "as a word, {} would be encoded as the ids {ids:?} instead of one id; add it as an ordinary token \
                 instead",
                quoted(word)
            );
        }
        self.parts.iter_mut().try_for_each(|part| tokenizer.decode(&[part.id]).map(|text| part.text = text))
    }
}

/// The forms in which `word` passes the pre-tokenizer in one part, and the number of parts that it is split into alone.
fn forms(tokenizer: &Tokenizer, word: &str) -> Result<(Vec<WordForm>, usize)> {
    let pre_tokenize = |text: &str| {
        let mut parts = Vec::new();
        tokenizer
            .for_each_word(text, |part| parts.push(part.to_owned()))
            .map(|added_tokens| (parts, added_tokens as usize))
    };
    let (alone, added_tokens) = pre_tokenize(word)?;
    let ([whole], 0) = (&alone[..], added_tokens) else { return Ok((Vec::new(), alone.len() + added_tokens)) };
    let mut forms = vec![WordForm { text: word.into(), word: whole.clone() }];

    // Llama's tokenizer has no pre-tokenizer that splits at spaces, so the preceding word is stripped from the front.
    let (preceding_word, _) = pre_tokenize("x")?;
    let (mut spaced, _) = pre_tokenize(&format!("x {word}"))?;
    if let Some(first) = spaced.first_mut() {
        *first = first.strip_prefix(&preceding_word.concat()).unwrap_or(first).into();
    }
    spaced.retain(|part| !part.is_empty());
    if let [spaced] = &spaced[..]
        && spaced != whole
    {
        // This form comes second, so that it can reuse the merges of the bare form and needs fewer new parts.
        forms.push(WordForm { text: format!(" {word}"), word: spaced.clone() });
    }
    // In a script without spaces, a form that starts with SentencePiece's `▁` would rarely match.
    if let Some(bare) = whole.strip_prefix('▁').filter(|bare| bare.starts_with(is_written_without_spaces)) {
        forms[0].text = format!(" {word}");
        forms.push(WordForm { text: word.into(), word: bare.into() });
    }
    Ok((forms, 1))
}

/// Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
fn is_written_without_spaces(character: char) -> bool {
    matches!(character as u32, 0xe00..=0x109f | 0x1780..=0x17ff | 0x3040..=0x30ff | 0x3400..=0x9fff | 0x20000..=0x3ffff)
}

impl WordInserter<'_> {
    /// Makes a single piece for one form of a word, or returns the reason why none is needed.
    fn insert(&mut self, WordForm { text, word }: WordForm) -> Result<Option<SkipReason>> {
        let (piece, first_new) = ([&word, self.model.suffix()].concat(), self.old.len() as u32);
        let pieces = self.old.split(&word);
        let id = match self.model.id(&piece) {
            Some(id) if id < first_new && pieces == [id] => return Ok(Some(SkipReason::OneToken(id))),
            Some(id) if id < first_new => return Ok(Some(SkipReason::Piece(id))),
            Some(_) if self.model.looks_up_words() => return Ok(Some(SkipReason::Duplicate)),
            _ if self.model.looks_up_words() => self.model.push(piece, self.score(&word)),
            _ => self.merge_up(&word)?,
        };
        if self.inserted.added.iter().rev().take(2).any(|token| token.id == id) {
            return Ok(Some(SkipReason::Duplicate));
        }
        // The piece may already exist as an intermediate part, possibly of an earlier word. It is now a word instead.
        if let Some(position) = self.inserted.parts.iter().rposition(|part| part.id == id) {
            self.inserted.parts.remove(position);
        }
        self.inserted.added.push(NewToken { text, id, pieces });
        self.inserted.forms.push((word, id));
        Ok(None)
    }

    /// The Unigram score for a new word: that of the rarest piece that the word is split into now. It is higher than
    /// the sum of those pieces' scores, so the word wins. It does not lower the minimum score, from which unknown
    /// characters are scored.
    fn score(&self, word: &str) -> f64 {
        if self.model.kind != TokenizerKind::Unigram {
            return 0.0;
        }
        let scores = self.model.split(word).into_iter().map(|id| match Some(id) == self.model.unknown {
            true => self.model.lowest_score(),
            false => self.model.scores[id as usize],
        });
        scores.fold(0.0, f64::min)
    }

    /// Adds merges until `word` is a single piece, and returns its id. The new merges rank after all existing ones, so
    /// they only join tokens that the old tokenizer would have produced.
    fn merge_up(&mut self, word: &str) -> Result<u32> {
        let symbols: Vec<String> = self.model.symbols(word, true, true).map(String::from).collect();
        for (symbol, character) in symbols.into_iter().zip(word.chars()) {
            if self.model.id(&symbol).is_none() {
                let id = self.push_part(symbol, self.old.split(&character.to_string()));
                self.inserted.ambiguous_parts.push(id);
            }
        }
        loop {
            let ids = self.model.split(word);
            // Any text that contains the first merged pair is tokenized differently, so we start with the longest pair,
            // which is the least likely to occur elsewhere. Each later pair then contains the previous result.
            let pairs = ids.windows(2).map(|pair| ([pair[0], pair[1]], self.model.joined([pair[0], pair[1]])));
            let rank = |(pair, joined): &([u32; 2], String)| {
                (self.model.id(joined).is_none(), joined.chars().count(), pair[0] + pair[1])
            };
            let Some((pair, joined)) = pairs.max_by_key(rank) else {
                ensure!(
                    ids.len() == 1,
                    Tokenizer,
                    "the tokenizer drops every character of {}, so it cannot be a word",
                    quoted(word)
                );
                return Ok(ids[0]);
            };
            let result = self.model.id(&joined).unwrap_or_else(|| {
                let pieces = pair.iter().flat_map(|id| self.made_of.get(id).cloned().unwrap_or(vec![*id])).collect();
                self.push_part(joined, pieces)
            });
            if pair.iter().all(|id| !self.made_of.contains_key(id)) {
                self.inserted.ambiguous_parts.push(result);
            }
            self.model.push_merge(pair, result);
        }
    }

    /// Adds an intermediate piece, whose text the old vocabulary split into `pieces`.
    fn push_part(&mut self, piece: String, pieces: Vec<u32>) -> u32 {
        let id = self.model.push(piece.clone(), 0.0);
        self.made_of.insert(id, pieces.clone());
        self.inserted.parts.push(NewToken { text: piece, id, pieces });
        id
    }
}
