//! Where the rows of new tokens start.

use std::ops::Range;

use super::report::NewToken;
use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::surgery::MeanRows;
use crate::tokens::Tokenizer;

/// How a new token's row starts, in every tensor that has the `vocab` axis.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Init {
    /// At the mean of the old tokens' rows. Padding rows do not count.
    #[default]
    Mean,
    /// At the mean of the pieces that the token's text had, or as [`Mean`](Self::Mean) if the
    /// tokenizer knew none of them.
    Pieces,
    /// At the mean of the pieces of this text.
    Like(String),
}

/// The old rows from which new ones are made.
pub(super) struct Sources {
    /// How many rows belong to old tokens.
    used: usize,
    unknown: Option<u32>,
    /// What all new rows share, or `None` if each has its own pieces.
    shared: Option<Vec<Range<usize>>>,
}

impl Sources {
    /// `tokenizer` does not have the new tokens yet, and the model has `rows` rows.
    pub fn new(init: &Init, tokenizer: &Tokenizer, rows: usize) -> Result<Self> {
        let mut sources =
            Self { used: rows.min(tokenizer.vocab_size()), unknown: tokenizer.unknown_id(), shared: None };
        sources.shared = match init {
            Init::Mean => Some(sources.all()),
            Init::Pieces => None,
            Init::Like(text) => {
                // The unknown token says nothing of a text, unless it is the text.
                let asked_for = tokenizer.token_id(text).is_some();
                sources.unknown = sources.unknown.filter(|_| !asked_for);
                let pieces = sources.known(&tokenizer.pieces(text)?);
                ensure!(
                    !pieces.is_empty(),
                    InvalidArgument,
                    "the model knows no piece of {}, so no row can start like it",
                    quoted(text)
                );
                Some(pieces)
            }
        };
        Ok(sources)
    }

    pub fn rows(&self, tokens: &[NewToken]) -> Vec<MeanRows> {
        let Some(first) = tokens.first().map(|token| token.id as usize) else { return Vec::new() };
        if let Some(shared) = &self.shared {
            return vec![MeanRows { rows: first..first + tokens.len(), of: shared.clone() }];
        }
        let mut blocks: Vec<MeanRows> = Vec::new();
        for (row, token) in (first..).zip(tokens) {
            let of = Some(self.known(&token.pieces)).filter(|of| !of.is_empty()).unwrap_or_else(|| self.all());
            match blocks.last_mut() {
                Some(last) if last.of == of => last.rows.end += 1,
                _ => blocks.push(MeanRows { rows: row..row + 1, of }),
            }
        }
        blocks
    }

    fn all(&self) -> Vec<Range<usize>> {
        std::iter::once(0..self.used).collect()
    }

    fn known(&self, pieces: &[u32]) -> Vec<Range<usize>> {
        let rows = pieces.iter().filter(|&&id| Some(id) != self.unknown).map(|&id| id as usize);
        rows.filter(|&row| row < self.used).map(|row| row..row + 1).collect()
    }
}
