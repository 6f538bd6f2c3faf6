//! Counting how often a corpus uses each piece, and measuring its length in tokens.
//!
//! Words repeat, so they are counted first, and each distinct word is then tokenized only once.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use tempfile::SpooledTempFile;

use super::cores;
use super::corpus::{Corpus, Passage};
use crate::error::{Error, Result};
use crate::tokens::Tokenizer;
use crate::tokens::vocabulary::{TokenizerKind, Vocabulary};

/// The memory for the word counts of all threads. When it is full, the words are tokenized and counting starts again.
const TABLE_BYTES: usize = 96 << 20;
/// The memory that a word takes in a table, apart from its text.
const ENTRY_BYTES: usize = 128;
/// Beyond this size, the words saved for [`CorpusCounts::length_with`] move to a temporary file.
const SPOOL_BYTES: usize = 32 << 20;
const WORDS_PER_JOB: usize = 1024;
/// SentencePiece's mark for a space.
const SPACE: char = '▁';

/// A word's counts under two readings of the corpus. Users tokenize a plain file either line by line or as a whole, and
/// tokens such as `\n\n` occur only in the second case.
type Tally = [u64; 2];
const BY_LINE: usize = 0;
const AS_WHOLE: usize = 1;

/// One thread's word counts, and an estimate of the memory that they take.
#[derive(Default)]
struct WordCounts {
    words: FxHashMap<Box<str>, Tally>,
    bytes: usize,
}

impl WordCounts {
    fn count(&mut self, word: &str, reading: usize) {
        match self.words.get_mut(word) {
            Some(tally) => tally[reading] += 1,
            None => {
                self.words.entry(word.into()).or_default()[reading] = 1;
                self.bytes += word.len() + ENTRY_BYTES;
            }
        }
    }

    fn merged(mut self, other: Self) -> Self {
        for (word, [by_line, as_whole]) in other.words {
            let tally = self.words.entry(word).or_default();
            *tally = [tally[BY_LINE] + by_line, tally[AS_WHOLE] + as_whole];
        }
        self
    }
}

/// The number of tokens in a corpus, and how many of them are the unknown token.
#[derive(Clone, Copy, Default)]
pub(super) struct TokenTotals {
    pub tokens: u64,
    pub unknown: u64,
}

impl TokenTotals {
    fn add(&mut self, ids: &[u32], times: u64, model: &Vocabulary) {
        self.tokens += times * ids.len() as u64;
        self.unknown += times * ids.iter().filter(|&&id| Some(id) == model.unknown).count() as u64;
    }

    fn plus(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, unknown: self.unknown + other.unknown }
    }
}

/// The result of reading a corpus.
pub(super) struct CorpusCounts {
    /// For each id, how often the piece occurs as a token or as an intermediate step of a merge.
    pub uses: Vec<u64>,
    pub length: TokenTotals,
    /// How many of the corpus's tokens are added tokens, which are always kept.
    added: u64,
    /// The words and their counts, which are saved because a pipe cannot be read twice.
    words: SpooledTempFile,
}

/// The state that the counting threads share.
struct WordCounter<'a> {
    tokenizer: &'a Tokenizer,
    model: &'a Vocabulary,
    /// Whether splitting a text at spaces first leaves its tokens unchanged. If so, the slow normalizer and
    /// pre-tokenizer also run only once for each distinct word.
    splits_at_spaces: bool,
    /// For a tokenizer that does not pre-tokenize, such as Llama's: the characters that some piece joins to a following
    /// space. After any other character, a space starts a new word.
    joined_to_space: Option<HashSet<char>>,
    uses: Vec<[AtomicU64; 2]>,
    added: AtomicU64,
    words: Option<Mutex<BufWriter<SpooledTempFile>>>,
}

impl CorpusCounts {
    /// Reads and counts the whole corpus. [`length_with`](Self::length_with) works only if `remember_words` is set.
    pub fn of(corpus: &mut Corpus, tokenizer: &Tokenizer, model: &Vocabulary, remember_words: bool) -> Result<Self> {
        let counter = WordCounter {
            tokenizer,
            model,
            splits_at_spaces: splits_at_spaces(tokenizer, model),
            joined_to_space: joined_to_space(model),
            uses: std::iter::repeat_with(Default::default).take(model.len()).collect(),
            added: AtomicU64::new(0),
            words: remember_words.then(|| Mutex::new(BufWriter::new(SpooledTempFile::new(SPOOL_BYTES)))),
        };
        let (mut length, bytes_per_thread) = (TokenTotals::default(), TABLE_BYTES / cores::count());
        while !corpus.has_ended() {
            let count = |table: &mut WordCounts, batch: Vec<Passage>| {
                batch
                    .iter()
                    .try_for_each(|passage| counter.count(passage, table))
                    .map(|()| table.bytes < bytes_per_thread)
            };
            let tables = cores::share(|| corpus.next_batch(), count)?;
            let mut words = tables.into_iter().reduce(WordCounts::merged).unwrap_or_default().words.into_iter();
            let next =
                || Ok(Some(words.by_ref().take(WORDS_PER_JOB).collect::<Vec<_>>()).filter(|job| !job.is_empty()));
            let lengths = cores::share(next, |length, job| counter.split(&job, length).map(|()| true))?;
            length = lengths.into_iter().fold(length, TokenTotals::plus);
        }
        let added = counter.added.into_inner();
        let words = counter.words.and_then(|words| words.into_inner().ok()).map(BufWriter::into_inner);
        Ok(Self {
            uses: counter
                .uses
                .into_iter()
                .map(|[by_line, as_whole]| by_line.into_inner().max(as_whole.into_inner()))
                .collect(),
            length: TokenTotals { tokens: length.tokens + added, ..length },
            added,
            words: words.unwrap_or(Ok(SpooledTempFile::new(0))).map_err(|cause| spool_failed(cause.into_error()))?,
        })
    }

    /// The corpus's length when it is tokenized with another vocabulary.
    pub fn length_with(&mut self, model: &Vocabulary) -> Result<TokenTotals> {
        self.words.rewind().map_err(spool_failed)?;
        let mut words = BufReader::new(&mut self.words);
        let next = || {
            let job = std::iter::from_fn(|| read_word(&mut words).transpose()).take(WORDS_PER_JOB);
            Ok(Some(job.collect::<io::Result<Vec<_>>>().map_err(spool_failed)?).filter(|job| !job.is_empty()))
        };
        let lengths = cores::share(next, |length: &mut TokenTotals, job| {
            job.iter().for_each(|(word, times)| length.add(&model.split(word), *times, model));
            Ok(true)
        })?;
        Ok(lengths.into_iter().fold(TokenTotals { tokens: self.added, unknown: 0 }, TokenTotals::plus))
    }
}

impl WordCounter<'_> {
    /// Adds the words of a passage to `table`.
    fn count(&self, passage: &Passage, table: &mut WordCounts) -> Result<()> {
        let text = passage.text();
        if self.splits_at_spaces {
            parts_between_spaces(text, passage.has_lines).for_each(|part| table.count(part, BY_LINE));
            let uncut = parts_between_spaces(&passage.with_overlap, false).take(usize::from(passage.cuts_word()));
            uncut.for_each(|part| table.count(part, AS_WHOLE));
            return Ok(());
        }
        let mut count = |text: &str, reading: usize| {
            let added = self
                .tokenizer
                .for_each_word(text, |word| self.shorter_words(word, |word| table.count(word, reading)))?;
            self.added.fetch_add(if reading == BY_LINE { added } else { 0 }, Relaxed);
            Ok(())
        };
        if passage.has_lines || passage.with_overlap.len() > text.len() {
            count(&passage.with_overlap, AS_WHOLE)?;
        }
        match passage.has_lines {
            true => text.lines().filter(|line| !line.is_empty()).try_for_each(|line| count(line, BY_LINE)),
            false => count(text, BY_LINE),
        }
    }

    /// Splits `word` at the spaces that no merge can cross, and calls `visit` on each part.
    fn shorter_words(&self, word: &str, mut visit: impl FnMut(&str)) {
        let mut start = 0;
        if let Some(joined) = &self.joined_to_space {
            for (offset, _) in word.match_indices(SPACE) {
                if word[..offset].chars().next_back().is_some_and(|before| !joined.contains(&before)) {
                    visit(&word[std::mem::replace(&mut start, offset)..offset]);
                }
            }
        }
        visit(&word[start..]);
    }

    /// Tokenizes counted words, and adds to the piece counts and to `length`.
    fn split(&self, job: &[(Box<str>, Tally)], length: &mut TokenTotals) -> Result<()> {
        let mut remembered = Vec::new();
        for (text, tally) in job {
            let mut split = |word: &str| {
                let ids = self.model.trace(word, |id| {
                    for (uses, &times) in self.uses[id as usize].iter().zip(tally).filter(|(_, times)| **times > 0) {
                        uses.fetch_add(times, Relaxed);
                    }
                });
                length.add(&ids, tally[BY_LINE], self.model);
                if self.words.is_some() && tally[BY_LINE] > 0 {
                    remembered
                        .extend([tally[BY_LINE], word.len() as u64].iter().flat_map(|number| number.to_le_bytes()));
                    remembered.extend_from_slice(word.as_bytes());
                }
            };
            if self.splits_at_spaces {
                self.added.fetch_add(tally[BY_LINE] * self.tokenizer.for_each_word(text, split)?, Relaxed);
            } else {
                split(text);
            }
        }
        match self.words.as_ref().map(Mutex::lock) {
            Some(Ok(mut words)) => words.write_all(&remembered).map_err(spool_failed),
            _ => Ok(()),
        }
    }
}

/// Reads back one saved word and its count.
fn read_word(words: &mut impl BufRead) -> io::Result<Option<(String, u64)>> {
    if words.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (mut numbers, mut word) = ([[0; 8]; 2], String::new());
    words.read_exact(numbers.as_flattened_mut())?;
    let [times, len] = numbers.map(u64::from_le_bytes);
    words.take(len).read_to_string(&mut word)?;
    Ok(Some((word, times)))
}

fn spool_failed(cause: io::Error) -> Error {
    Error::io("save the corpus's word counts in", &std::env::temp_dir(), cause)
}

/// Splits `text` at spaces, and also at newlines if it `has_lines`. A part that starts with a non-ASCII character keeps
/// its leading space, because a normalizer may join a combining mark to that space.
fn parts_between_spaces(text: &str, has_lines: bool) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let parts = text.split(move |character| character == ' ' || (has_lines && character == '\n')).map(move |part| {
        let offset = start;
        start += part.len() + 1;
        let keeps_space = part.starts_with(|first: char| !first.is_ascii()) && text[..offset].ends_with(' ');
        &text[offset - usize::from(keeps_space)..offset + part.len()]
    });
    parts.filter(|part| !part.is_empty())
}

/// Computes [`WordCounter::splits_at_spaces`].
fn splits_at_spaces(tokenizer: &Tokenizer, model: &Vocabulary) -> bool {
    const BY_CHARACTER: [&str; 9] =
        ["BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"];
    const DROP_SPACES: [&str; 3] = ["BertPreTokenizer", "Whitespace", "WhitespaceSplit"];
    let marks_first_word = |steps: serde_json::Value| steps.to_string().contains(r#""prepend_scheme":"first""#);
    model.steps("normalizer").iter().all(|step| BY_CHARACTER.contains(&step.as_str()))
        && model.steps("pre_tokenizer").first().is_some_and(|step| DROP_SPACES.contains(&step.as_str()))
        && !model.skeleton.get(&["pre_tokenizer"]).is_some_and(marks_first_word)
        && tokenizer.added().all(|(_, token)| !token.content.contains(char::is_whitespace))
}

/// Computes [`WordCounter::joined_to_space`]. It is `None` unless the model is plain BPE that has a piece for a space.
fn joined_to_space(model: &Vocabulary) -> Option<HashSet<char>> {
    let merges_alone = model.kind == TokenizerKind::Bpe && !model.looks_up_words() && model.prefix().is_empty();
    let is_cuttable = merges_alone && model.suffix().is_empty() && model.id(SPACE.encode_utf8(&mut [0; 4])).is_some();
    let pairs = model.pieces.iter().flat_map(|piece| piece.chars().zip(piece.chars().skip(1)));
    is_cuttable.then(|| pairs.filter(|&(_, second)| second == SPACE).map(|(first, _)| first).collect())
}
