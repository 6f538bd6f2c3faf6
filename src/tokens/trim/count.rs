//! Counting the pieces that a corpus needs, and its length in tokens.
//!
//! Words repeat, so they are counted first, and each is then split once.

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

/// The memory for counted words, over all threads. When it is full they are split, and counting starts anew.
const TABLE_BYTES: usize = 96 << 20;
/// What a word costs in the tables beside its text.
const ENTRY_BYTES: usize = 128;
/// The words for [`Counts::length_with`] go to a temporary file beyond this.
const SPOOL_BYTES: usize = 32 << 20;
const WORDS_PER_JOB: usize = 1024;
/// SentencePiece's mark for a space.
const SPACE: char = '▁';

/// A plain file is read in two ways, since users tokenize it line by line or as a whole, and tokens such as `\n\n`
/// come only in the second. A count is kept for each.
type Tally = [u64; 2];
const APART: usize = 0;
const RUNNING: usize = 1;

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
        for (word, [apart, running]) in other.words {
            let tally = self.words.entry(word).or_default();
            *tally = [tally[APART] + apart, tally[RUNNING] + running];
        }
        self
    }
}

/// A corpus's length.
#[derive(Clone, Copy, Default)]
pub(super) struct Length {
    pub tokens: u64,
    pub unknown: u64,
}

impl Length {
    fn add(&mut self, ids: &[u32], times: u64, model: &Vocabulary) {
        self.tokens += times * ids.len() as u64;
        self.unknown += times * ids.iter().filter(|&&id| Some(id) == model.unknown).count() as u64;
    }

    fn plus(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, unknown: self.unknown + other.unknown }
    }
}

pub(super) struct Counts {
    /// By id: how often a piece is a token, or is merged into one.
    pub uses: Vec<u64>,
    pub length: Length,
    /// How many of those tokens are added ones, which all stay.
    added: u64,
    /// The words with their counts, since a pipe cannot be read twice.
    words: SpooledTempFile,
}

struct WordCounter<'a> {
    tokenizer: &'a Tokenizer,
    model: &'a Vocabulary,
    /// Whether a text's tokens are those of its parts between spaces. Then the slow steps before the model, too, see
    /// each word only once.
    splits_at_spaces: bool,
    /// Where the model gets whole texts, as Llama's does: the characters that some piece joins to a following space.
    /// After any other, a space starts a word.
    joined_to_space: Option<HashSet<char>>,
    uses: Vec<[AtomicU64; 2]>,
    added: AtomicU64,
    words: Option<Mutex<BufWriter<SpooledTempFile>>>,
}

impl Counts {
    /// With `remember_words`, [`length_with`](Self::length_with) can be used.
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
        let (mut length, room) = (Length::default(), TABLE_BYTES / cores::count());
        while !corpus.has_ended() {
            let count = |table: &mut WordCounts, batch: Vec<Passage>| {
                batch.iter().try_for_each(|passage| counter.count(passage, table)).map(|()| table.bytes < room)
            };
            let tables = cores::share(|| corpus.next_batch(), count)?;
            let mut words = tables.into_iter().reduce(WordCounts::merged).unwrap_or_default().words.into_iter();
            let next =
                || Ok(Some(words.by_ref().take(WORDS_PER_JOB).collect::<Vec<_>>()).filter(|job| !job.is_empty()));
            let lengths = cores::share(next, |length, job| counter.split(&job, length).map(|()| true))?;
            length = lengths.into_iter().fold(length, Length::plus);
        }
        let added = counter.added.into_inner();
        let words = counter.words.and_then(|words| words.into_inner().ok()).map(BufWriter::into_inner);
        Ok(Self {
            uses: counter
                .uses
                .into_iter()
                .map(|[apart, running]| apart.into_inner().max(running.into_inner()))
                .collect(),
            length: Length { tokens: length.tokens + added, ..length },
            added,
            words: words.unwrap_or(Ok(SpooledTempFile::new(0))).map_err(|cause| spool_failed(cause.into_error()))?,
        })
    }

    /// The corpus's length with another model.
    pub fn length_with(&mut self, model: &Vocabulary) -> Result<Length> {
        self.words.rewind().map_err(spool_failed)?;
        let mut words = BufReader::new(&mut self.words);
        let next = || {
            let job = std::iter::from_fn(|| read_word(&mut words).transpose()).take(WORDS_PER_JOB);
            Ok(Some(job.collect::<io::Result<Vec<_>>>().map_err(spool_failed)?).filter(|job| !job.is_empty()))
        };
        let lengths = cores::share(next, |length: &mut Length, job| {
            job.iter().for_each(|(word, times)| length.add(&model.split(word), *times, model));
            Ok(true)
        })?;
        Ok(lengths.into_iter().fold(Length { tokens: self.added, unknown: 0 }, Length::plus))
    }
}

impl WordCounter<'_> {
    fn count(&self, passage: &Passage, table: &mut WordCounts) -> Result<()> {
        let text = passage.text();
        if self.splits_at_spaces {
            parts_between_spaces(text, passage.has_lines).for_each(|part| table.count(part, APART));
            let uncut = parts_between_spaces(&passage.with_overlap, false).take(usize::from(passage.cuts_word()));
            uncut.for_each(|part| table.count(part, RUNNING));
            return Ok(());
        }
        let mut count = |text: &str, reading: usize| {
            let added = self
                .tokenizer
                .for_each_word(text, |word| self.shorter_words(word, |word| table.count(word, reading)))?;
            self.added.fetch_add(if reading == APART { added } else { 0 }, Relaxed);
            Ok(())
        };
        if passage.has_lines || passage.with_overlap.len() > text.len() {
            count(&passage.with_overlap, RUNNING)?;
        }
        match passage.has_lines {
            true => text.lines().filter(|line| !line.is_empty()).try_for_each(|line| count(line, APART)),
            false => count(text, APART),
        }
    }

    /// Cuts `word` where no merge can cross.
    fn shorter_words(&self, word: &str, mut each: impl FnMut(&str)) {
        let mut start = 0;
        if let Some(joined) = &self.joined_to_space {
            for (at, _) in word.match_indices(SPACE) {
                if word[..at].chars().next_back().is_some_and(|before| !joined.contains(&before)) {
                    each(&word[std::mem::replace(&mut start, at)..at]);
                }
            }
        }
        each(&word[start..]);
    }

    fn split(&self, job: &[(Box<str>, Tally)], length: &mut Length) -> Result<()> {
        let mut remembered = Vec::new();
        for (text, tally) in job {
            let mut split = |word: &str| {
                let ids = self.model.trace(word, |id| {
                    for (uses, &times) in self.uses[id as usize].iter().zip(tally).filter(|(_, times)| **times > 0) {
                        uses.fetch_add(times, Relaxed);
                    }
                });
                length.add(&ids, tally[APART], self.model);
                if self.words.is_some() && tally[APART] > 0 {
                    remembered.extend([tally[APART], word.len() as u64].iter().flat_map(|number| number.to_le_bytes()));
                    remembered.extend_from_slice(word.as_bytes());
                }
            };
            if self.splits_at_spaces {
                self.added.fetch_add(tally[APART] * self.tokenizer.for_each_word(text, split)?, Relaxed);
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
    Error::io("keep the corpus's words in", &std::env::temp_dir(), cause)
}

/// The parts of `text` between spaces, and between lines if it `has_lines`. A part that does not begin with ASCII
/// keeps its space, to which a normalizer may join a combining mark.
fn parts_between_spaces(text: &str, has_lines: bool) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let parts = text.split(move |character| character == ' ' || (has_lines && character == '\n')).map(move |part| {
        let at = start;
        start += part.len() + 1;
        let keeps_space = part.starts_with(|first: char| !first.is_ascii()) && text[..at].ends_with(' ');
        &text[at - usize::from(keeps_space)..at + part.len()]
    });
    parts.filter(|part| !part.is_empty())
}

fn splits_at_spaces(tokenizer: &Tokenizer, model: &Vocabulary) -> bool {
    const BY_CHARACTER: [&str; 9] =
        ["BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"];
    const DROP_SPACES: [&str; 3] = ["BertPreTokenizer", "Whitespace", "WhitespaceSplit"];
    let marks_first_word = |steps: serde_json::Value| steps.to_string().contains(r#""prepend_scheme":"first""#);
    model.steps("normalizer").iter().all(|step| BY_CHARACTER.contains(&step.as_str()))
        && model.steps("pre_tokenizer").first().is_some_and(|step| DROP_SPACES.contains(&step.as_str()))
        && !model.frame.get(&["pre_tokenizer"]).is_some_and(marks_first_word)
        && tokenizer.added().all(|(_, token)| !token.content.contains(char::is_whitespace))
}

fn joined_to_space(model: &Vocabulary) -> Option<HashSet<char>> {
    let merges_alone = model.kind == TokenizerKind::Bpe && !model.looks_up_words() && model.prefix().is_empty();
    let is_cuttable = merges_alone && model.suffix().is_empty() && model.id(SPACE.encode_utf8(&mut [0; 4])).is_some();
    let pairs = model.pieces.iter().flat_map(|piece| piece.chars().zip(piece.chars().skip(1)));
    is_cuttable.then(|| pairs.filter(|pair| pair.1 == SPACE).map(|pair| pair.0).collect())
}
