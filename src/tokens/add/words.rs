//! Putting words into the tokenizer's own model, where spaces and bytes work for them as for any other word.

use std::collections::{HashMap, HashSet};

use super::report::{NewToken, SkipReason, Skipped};
use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::tokens::Tokenizer;
use crate::tokens::vocabulary::{TokenizerKind, Vocabulary};

/// What was put into the model.
#[derive(Default)]
pub(super) struct Inserted {
    pub added: Vec<NewToken>,
    pub parts: Vec<NewToken>,
    pub skipped: Vec<Skipped>,
    /// The pieces that can now form in a text with none of the words. Every other part holds one of these.
    pub stray: Vec<u32>,
    /// The text of each form of a word, as the model gets it, with its id.
    forms: Vec<(String, u32)>,
}

/// A word as it stands in some place.
struct WordForm {
    /// With a space in front, if that is a part of the token.
    text: String,
    /// What the model gets.
    word: String,
}

struct Inserter<'a> {
    model: &'a mut Vocabulary,
    old: Vocabulary,
    /// For each new piece, the old ones that its text had.
    made_of: HashMap<u32, Vec<u32>>,
    inserted: Inserted,
}

/// Makes each of `words` one piece of `model`, both at the start of a text and after a space. `tokenizer` has the
/// steps before the model.
pub(super) fn insert(model: &mut Vocabulary, tokenizer: &Tokenizer, words: &[String]) -> Result<Inserted> {
    let (old, mut seen) = (model.clone(), HashSet::new());
    let mut inserter = Inserter { model, old, made_of: HashMap::new(), inserted: Inserted::default() };
    for text in words {
        let word = text.trim();
        let (forms, parts) = forms(tokenizer, word)?;
        let reason = match forms.first() {
            _ if word.is_empty() => Some(SkipReason::Blank),
            None => Some(tokenizer.token_id(word).map_or(SkipReason::Cut(parts), SkipReason::OneToken)),
            Some(first) if !seen.insert(first.word.clone()) => Some(SkipReason::Duplicate),
            Some(_) => {
                let reasons = forms.into_iter().map(|form| inserter.insert(form)).collect::<Result<Vec<_>>>()?;
                reasons[0].filter(|_| reasons.iter().all(Option::is_some))
            }
        };
        inserter.inserted.skipped.extend(reason.map(|reason| Skipped { text: text.clone(), reason }));
    }
    let Inserter { mut inserted, .. } = inserter;
    let words: HashSet<u32> = inserted.added.iter().map(|token| token.id).collect();
    inserted.stray.retain(|id| !words.contains(id));
    Ok(inserted)
}

impl Inserted {
    /// Checks the words with `tokenizer`, which was loaded from the new files, and gives the parts their texts.
    pub fn confirm(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        for (word, id) in &self.forms {
            let ids = tokenizer.split_word(word)?;
            ensure!(ids == [*id], Tokenizer, "{} would be the ids {ids:?}, not one; add it as a token", quoted(word));
        }
        self.parts.iter_mut().try_for_each(|part| tokenizer.decode(&[part.id]).map(|text| part.text = text))
    }
}

/// The forms in which the model gets `word` whole, and the number of parts that it is cut into when alone.
fn forms(tokenizer: &Tokenizer, word: &str) -> Result<(Vec<WordForm>, usize)> {
    let cut = |text: &str| {
        let mut parts = Vec::new();
        tokenizer.for_each_word(text, |part| parts.push(part.to_owned())).map(|added| (parts, added as usize))
    };
    let (alone, added) = cut(word)?;
    let ([whole], 0) = (&alone[..], added) else { return Ok((Vec::new(), alone.len() + added)) };
    let mut forms = vec![WordForm { text: word.into(), word: whole.clone() }];

    // A model such as Llama's gets the whole text, and so the word before is taken off the front.
    let (before, mut spaced) = (cut("x")?.0.concat(), cut(&format!("x {word}"))?.0);
    spaced.iter_mut().take(1).for_each(|first| *first = first.strip_prefix(&before).unwrap_or(first).into());
    spaced.retain(|part| !part.is_empty());
    if let [spaced] = &spaced[..]
        && spaced != whole
    {
        // Second, so that it can use the merges of the bare form, and fewer new parts are needed.
        forms.push(WordForm { text: format!(" {word}"), word: spaced.clone() });
    }
    // SentencePiece's mark would keep the word from being found in a script that has no spaces.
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

impl Inserter<'_> {
    /// Makes one piece of `form`, or says why there is no need.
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
        // It has been made as a part, perhaps of an earlier word.
        if let Some(place) = self.inserted.parts.iter().rposition(|part| part.id == id) {
            self.inserted.parts.remove(place);
        }
        self.inserted.added.push(NewToken { text, id, pieces });
        self.inserted.forms.push((word, id));
        Ok(None)
    }

    /// For Unigram, the score of the rarest piece that `word` has now. That beats their sum, and is no lower than
    /// any score so far, by which unknown characters are scored.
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

    /// Adds merges until `word` is one piece, and gives that. They come after all old merges, so they only join the
    /// tokens that a text had before.
    fn merge_up(&mut self, word: &str) -> Result<u32> {
        let symbols: Vec<String> = self.model.symbols(word, true, true).map(String::from).collect();
        for (symbol, character) in symbols.into_iter().zip(word.chars()) {
            if self.model.id(&symbol).is_none() {
                let id = self.push_part(symbol, self.old.split(&character.to_string()));
                self.inserted.stray.push(id);
            }
        }
        loop {
            let ids = self.model.split(word);
            // Any text with the first pair side by side is split anew, and the longest pair is the least likely to be
            // in one. Each further pair then holds the piece before it.
            let pairs = ids.windows(2).map(|pair| ([pair[0], pair[1]], self.model.joined([pair[0], pair[1]])));
            let rank = |(pair, joined): &([u32; 2], String)| {
                (self.model.id(joined).is_none(), joined.chars().count(), pair[0] + pair[1])
            };
            let Some((pair, joined)) = pairs.max_by_key(rank) else {
                ensure!(ids.len() == 1, Tokenizer, "the tokenizer's model drops {}", quoted(word));
                return Ok(ids[0]);
            };
            let result = self.model.id(&joined).unwrap_or_else(|| {
                let pieces = pair.iter().flat_map(|id| self.made_of.get(id).cloned().unwrap_or(vec![*id])).collect();
                self.push_part(joined, pieces)
            });
            self.inserted.stray.extend(pair.iter().all(|id| !self.made_of.contains_key(id)).then_some(result));
            self.model.push_merge(pair, result);
        }
    }

    fn push_part(&mut self, piece: String, pieces: Vec<u32>) -> u32 {
        let id = self.model.push(piece.clone(), 0.0);
        self.made_of.insert(id, pieces.clone());
        self.inserted.parts.push(NewToken { text: piece, id, pieces });
        id
    }
}
