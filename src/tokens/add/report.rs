//! What adding tokens did.

use std::fmt;

use crate::checkpoint::ResizeReport;
use crate::error::list;
use crate::store::text::{quoted, some};

/// A token that was added.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewToken {
    /// Its text. That of a [word](super::AddTokens::words) begins with a space if the token is for the word after one.
    pub text: String,
    /// Its id, which is its row.
    pub id: u32,
    /// The ids that its text had before.
    pub pieces: Vec<u32>,
}

/// A word that was not added.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The word.
    pub text: String,
    /// Why not.
    pub reason: SkipReason,
}

/// Why a word was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// It is empty, or only space.
    Blank,
    /// It came earlier in the list, perhaps in a spelling that the tokenizer does not tell apart.
    Duplicate,
    /// It is already the one token with this id.
    OneToken(u32),
    /// The vocabulary already spells the piece with this id so, as WordPiece does `##ing`, and no
    /// two tokens can have one spelling.
    Piece(u32),
    /// The tokenizer cuts it into this many parts before its model sees it, as it does at spaces, so it cannot be
    /// one of the model's [words](super::AddTokens::words).
    Cut(usize),
}

/// A new token that does not come back from encoding and decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundTripFailure {
    /// The token's text.
    pub token: String,
    /// A text that shows the damage: the token alone, or a sentence with it.
    pub text: String,
    /// What comes back for that text.
    pub decoded: String,
}

/// What [`add_tokens`](super::add_tokens) did. It prints as the command shows it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AddTokensReport {
    /// The new tokens, in the order given. Their ids, with those of the parts, are consecutive.
    pub added: Vec<NewToken>,
    /// The new pieces that BPE's merges pass through on the way to a [word](super::AddTokens::words).
    pub parts: Vec<NewToken>,
    /// The new tokens that decoding damages. A warning names them too.
    pub damaged: Vec<RoundTripFailure>,
    /// The other words, in the order given.
    pub skipped: Vec<Skipped>,
    /// The tokenizer files that now list the new tokens.
    pub files: Vec<String>,
    /// What happened to the weights and the config.
    pub resize: ResizeReport,
}

impl AddTokensReport {
    pub(super) fn warn_of_damage(&mut self) {
        let shown = |RoundTripFailure { text, decoded, .. }: &RoundTripFailure| {
            format!("{} comes back as {}", quoted(text), quoted(decoded))
        };
        let count = match self.damaged.len() {
            0 => return,
            1 => "1 new token".into(),
            count => format!("{count} new tokens"),
        };
        self.resize
            .warnings
            .push(format!("encoding and decoding damages {count}: {}", some(self.damaged.iter().map(shown))));
    }
}

impl fmt::Display for AddTokensReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = some(self.added.iter().map(|token| format!("{} = {}", quoted(&token.text), token.id)));
        match &self.added[..] {
            [] => writeln!(f, "added no tokens")?,
            [_] => writeln!(f, "added 1 token: {named}")?,
            [first, .., last] if self.parts.is_empty() => {
                writeln!(f, "added {} tokens, ids {} to {}: {named}", self.added.len(), first.id, last.id)?;
            }
            added => writeln!(f, "added {} tokens: {named}", added.len())?,
        }
        match self.parts.len() {
            0 => {}
            1 => writeln!(f, "added 1 piece that merges pass through")?,
            parts => writeln!(f, "added {parts} pieces that merges pass through")?,
        }
        for Skipped { text, reason } in &self.skipped {
            let why = match reason {
                SkipReason::Blank => continue,
                SkipReason::Duplicate => "a duplicate".to_owned(),
                SkipReason::OneToken(id) => format!("already one token, id {id}"),
                SkipReason::Piece(id) => format!("already the spelling of the piece with id {id}"),
                SkipReason::Cut(0) => "the tokenizer drops all of it".to_owned(),
                SkipReason::Cut(parts) => format!(
                    "the tokenizer cuts it into {parts} parts before its model sees it; add those as words, or the \
                     whole as a token"
                ),
            };
            writeln!(f, "skipped {}: {why}", quoted(text))?;
        }
        match self.skipped.iter().filter(|skipped| skipped.reason == SkipReason::Blank).count() {
            0 => {}
            1 => writeln!(f, "skipped 1 blank line")?,
            blanks => writeln!(f, "skipped {blanks} blank lines")?,
        }
        if !self.files.is_empty() {
            writeln!(f, "listed in {}", list(&self.files))?;
        }
        self.resize.fmt(f)
    }
}
