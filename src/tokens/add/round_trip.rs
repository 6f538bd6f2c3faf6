//! Finding the new tokens that do not come back from encoding and decoding.

use std::collections::{HashMap, HashSet};

use super::report::{NewToken, RoundTripFailure};
use crate::error::Result;
use crate::tokens::Tokenizer;

/// What stands before and after a token in the texts that are tried.
const CONTEXTS: [(&str, &str); 3] = [("", ""), ("see the ", " at dusk"), ("see the ", ", too")];
/// A word that any tokenizer can spell.
const PLAIN_WORD: &str = "cat";

/// What the old tokenizer makes of the texts. What it changes too, such as the case, is no new token's fault.
pub(super) struct RoundTrips {
    contexts: Vec<(&'static str, &'static str)>,
    before: HashMap<String, String>,
}

fn round_trip(tokenizer: &Tokenizer, text: &str) -> Result<String> {
    tokenizer.decode(&tokenizer.pieces(text)?)
}

impl RoundTrips {
    pub fn before(tokenizer: &Tokenizer, words: &[String]) -> Result<Self> {
        let mut trips = Self { contexts: Vec::new(), before: HashMap::new() };
        for (front, back) in CONTEXTS {
            // With no decoder, or one that puts a space before commas, no word comes back in this context.
            let text = format!("{front}{PLAIN_WORD}{back}");
            if round_trip(tokenizer, &text)?.trim() != text {
                continue;
            }
            trips.contexts.push((front, back));
            for text in words.iter().map(|word| format!("{front}{}{back}", word.trim())) {
                trips.before.insert(text.clone(), round_trip(tokenizer, &text)?);
            }
        }
        Ok(trips)
    }

    /// For each of the tokens that `tokenizer` now damages, the first text that shows it.
    pub fn damaged(&self, tokenizer: &Tokenizer, added: &[NewToken]) -> Result<Vec<RoundTripFailure>> {
        let (mut damaged, mut seen) = (Vec::new(), HashSet::new());
        for token in added.iter().filter(|token| seen.insert(token.text.trim())) {
            for (front, back) in &self.contexts {
                // A token's own spaces take the place of the context's.
                let front = if token.text.starts_with(' ') { front.trim_end() } else { front };
                let back = if token.text.ends_with(' ') { back.trim_start() } else { back };
                let text = format!("{front}{}{back}", token.text);
                let decoded = round_trip(tokenizer, &text)?;
                let normalized = tokenizer.normalized(&text)?;
                let intact = [Some(&text), Some(&normalized), self.before.get(text.trim())];
                if !intact.into_iter().flatten().any(|expected| expected.trim() == decoded.trim()) {
                    damaged.push(RoundTripFailure { token: token.text.clone(), text, decoded });
                    break;
                }
            }
        }
        Ok(damaged)
    }
}
