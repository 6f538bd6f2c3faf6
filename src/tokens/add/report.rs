//! The report of adding tokens.

use std::fmt;

use crate::checkpoint::ResizeReport;
use crate::error::list;
use crate::store::text::{quoted, some};

/// A token that was added.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewToken {
    /// The token's text. For a [word](super::AddTokens::words), it begins with a space if this is the form that follows
    /// a space.
    pub text: String,
    /// The token's id, which is also its row in the embedding table.
    pub id: u32,
    /// The ids that the old tokenizer gave to this text.
    pub pieces: Vec<u32>,
}

/// A word that was not added.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The word.
    pub text: String,
    /// Why it was not added.
    pub reason: SkipReason,
}

/// Why a word was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SkipReason {
    /// It is empty, or only whitespace.
    Blank,
    /// It appeared earlier in the list, possibly in a spelling that the tokenizer treats as the same.
    Duplicate,
    /// It already encodes as a single token, which has this id.
    OneToken(u32),
    /// It is already the spelling of the vocabulary entry with this id, such as WordPiece's `##ing`. Two tokens cannot
    /// have the same spelling.
    Piece(u32),
    /// The pre-tokenizer splits it into this many parts, at spaces for example, so it cannot be a single
    /// [word](super::AddTokens::words) of the base vocabulary.
    Cut(usize),
}

/// A new token whose text changes when it is encoded and then decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoundTripFailure {
    /// The token's text.
    pub token: String,
    /// The text that was encoded: the token alone, or a sentence that contains it.
    pub text: String,
    /// The result of decoding it.
    pub decoded: String,
}

/// The result of [`add_tokens`](super::add_tokens). Its `Display` form is what `axtree add-tokens` prints.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AddTokensReport {
    /// The new tokens, in the order given. Their ids and those of the [`parts`](Self::parts) are together consecutive.
    pub added: Vec<NewToken>,
    /// The intermediate tokens that BPE needs to build a new [word](super::AddTokens::words) by merges.
    pub parts: Vec<NewToken>,
    /// The new tokens whose text changes when it is encoded and then decoded. A warning also names them.
    pub damaged: Vec<RoundTripFailure>,
    /// The words that were not added, in the order given.
    pub skipped: Vec<Skipped>,
    /// The tokenizer files that now list the new tokens.
    pub files: Vec<String>,
    /// The changes to the weights and the config, and all warnings.
    pub resize: ResizeReport,
}

impl AddTokensReport {
    pub(super) fn warn_of_round_trip_failures(&mut self) {
        let shown = |RoundTripFailure { text, decoded, .. }: &RoundTripFailure| {
            format!("{} decodes as {}", quoted(text), quoted(decoded))
        };
        let count = match self.damaged.len() {
            0 => return,
            1 => "1 new token".into(),
            count => format!("{count} new tokens"),
        };
        self.resize.warnings.push(format!(
            "encoding and then decoding changes the text of {count}: {}",
            some(self.damaged.iter().map(shown))
        ));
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
            1 => writeln!(f, "added 1 intermediate token for BPE merges")?,
            parts => writeln!(f, "added {parts} intermediate tokens for BPE merges")?,
        }
        for Skipped { text, reason } in &self.skipped {
            let explanation = match reason {
                SkipReason::Blank => continue,
                SkipReason::Duplicate => "a duplicate".to_owned(),
                SkipReason::OneToken(id) => format!("already one token, id {id}"),
                SkipReason::Piece(id) => format!("already the spelling of the vocabulary entry with id {id}"),
                SkipReason::Cut(0) => "the tokenizer removes all of its characters".to_owned(),
                SkipReason::Cut(parts) => format!(
                    "the pre-tokenizer splits it into {parts} parts; add those parts as words, or add the whole text \
                     as an ordinary token"
                ),
            };
            writeln!(f, "skipped {}: {explanation}", quoted(text))?;
        }
        match self.skipped.iter().filter(|skipped| skipped.reason == SkipReason::Blank).count() {
            0 => {}
            1 => writeln!(f, "skipped 1 blank line")?,
            blanks => writeln!(f, "skipped {blanks} blank lines")?,
        }
        if !self.files.is_empty() {
            writeln!(f, "updated {}", list(&self.files))?;
        }
        self.resize.fmt(f)
    }
}
