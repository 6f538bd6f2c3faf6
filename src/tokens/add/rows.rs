//! Initializing the rows of new tokens.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::report::NewToken;
use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::surgery::MeanRows;
use crate::tokens::Tokenizer;

/// How a new token's row is initialized, in every tensor that has the `vocab` axis.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Init {
    /// The mean of the existing tokens' rows. Padding rows are excluded.
    #[default]
    Mean,
    /// The mean of the rows of the tokens that the new token's text was split into before. If all of those were
    /// unknown, it falls back to [`Mean`](Self::Mean).
    Pieces,
    /// The mean of the rows of the tokens of this text.
    Like(String),
}

/// A selection of existing rows.
type RowRanges = Vec<Range<usize>>;

/// Chooses the existing rows whose mean initializes each new row.
pub(super) struct RowInitializer {
    /// The number of rows that belong to existing tokens, which excludes padding.
    token_rows: usize,
    unknown: Option<u32>,
    /// Whether a token that has no text to initialize it from uses the tokens that it was split into before.
    from_pieces: bool,
    /// The rows for all tokens, if the request has one text for all of them.
    shared: Option<RowRanges>,
    /// The rows for tokens that have a text of their own.
    per_token: HashMap<String, RowRanges>,
}

impl RowInitializer {
    /// `tokenizer` must not have the new tokens yet. `rows` is the size of the model's `vocab` axis.
    pub fn new(init: &Init, like_texts: &[(String, String)], tokenizer: &Tokenizer, rows: usize) -> Result<Self> {
        let (token_rows, unknown) = (rows.min(tokenizer.vocab_size()), tokenizer.unknown_id());
        let mut sources =
            Self { token_rows, unknown, from_pieces: *init == Init::Pieces, shared: None, per_token: HashMap::new() };
        if let Init::Like(text) = init {
            sources.shared = Some(sources.rows_of_text(text, tokenizer)?);
        }
        for (token, text) in like_texts {
            let rows = sources
                .rows_of_text(text, tokenizer)
                .map_err(|error| error.context(format_args!("for {}", quoted(token))))?;
            // If a token is listed twice, the first occurrence is the one that is added.
            sources.per_token.entry(token.trim().into()).or_insert(rows);
        }
        Ok(sources)
    }

    fn rows_of_text(&self, text: &str, tokenizer: &Tokenizer) -> Result<RowRanges> {
        // The unknown token carries no information about a text, so it is ignored unless the text is that token itself.
        let unknown = self.unknown.filter(|_| tokenizer.token_id(text).is_none());
        let rows = self.known_rows(&tokenizer.pieces(text)?, unknown);
        ensure!(
            !rows.is_empty(),
            InvalidArgument,
            "cannot initialize a token from {}: the model knows none of the tokens of that text; choose another text",
            quoted(text)
        );
        Ok(rows)
    }

    /// The blocks of rows to write. The ids of `tokens` and `parts` must together be consecutive. An initialization
    /// text describes a whole word, so an intermediate token uses the tokens that it was split into instead.
    pub fn rows(&self, tokens: &[NewToken], parts: &[NewToken]) -> Vec<MeanRows> {
        let pieces =
            |token: &NewToken| Some(self.known_rows(&token.pieces, self.unknown)).filter(|rows| !rows.is_empty());
        let of_token = |token: &NewToken| match self.per_token.get(token.text.trim()).or(self.shared.as_ref()) {
            Some(rows) => Some(rows.clone()),
            None => pieces(token).filter(|_| self.from_pieces),
        };
        let of_part = |part: &NewToken| pieces(part).filter(|_| self.from_pieces || self.shared.is_some());
        let sources: BTreeMap<usize, Option<RowRanges>> =
            (tokens.iter().map(|token| (token.id as usize, of_token(token))))
                .chain(parts.iter().map(|part| (part.id as usize, of_part(part))))
                .collect();
        // Computing the overall mean reads the whole table, so all rows that need it form one block. The other blocks
        // are then written over that block.
        let mut at_mean = sources.iter().filter(|(_, of)| of.is_none()).map(|(&row, _)| row);
        let span = at_mean.next().map(|first| first..at_mean.next_back().unwrap_or(first) + 1);
        let mut blocks: Vec<MeanRows> =
            span.map(|rows| MeanRows { rows, of: self.all_token_rows() }).into_iter().collect();
        for (row, of) in sources.into_iter().filter_map(|(row, of)| Some((row, of?))) {
            match blocks.last_mut() {
                Some(last) if last.of == of && last.rows.end == row => last.rows.end += 1,
                _ => blocks.push(MeanRows { rows: row..row + 1, of }),
            }
        }
        blocks
    }

    fn all_token_rows(&self) -> RowRanges {
        std::iter::once(0..self.token_rows).collect()
    }

    /// The rows of `pieces`, without the unknown token and any ids that have no row.
    fn known_rows(&self, pieces: &[u32], unknown: Option<u32>) -> RowRanges {
        let rows = pieces.iter().filter(|&&id| Some(id) != unknown).map(|&id| id as usize);
        rows.filter(|&row| row < self.token_rows).map(|row| row..row + 1).collect()
    }
}
