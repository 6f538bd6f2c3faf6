//! Finding the new tokens whose text changes when it is encoded and then decoded.

use std::collections::{HashMap, HashSet};

use super::report::{NewToken, RoundTripFailure};
use crate::error::Result;
use crate::tokens::Tokenizer;

/// The text before and after a token in each test sentence.
const CONTEXTS: [(&str, &str); 3] = [("", ""), ("see the ", " at dusk"), ("see the ", ", too")];
/// A word that any tokenizer can encode.
const PLAIN_WORD: &str = "cat";

/// The round trips of the test sentences through the old tokenizer. A change that it also makes, such as lowercasing,
/// is not blamed on a new token.
pub(super) struct RoundTrips {
    /// The contexts in which an ordinary word survives the round trip.
    contexts: Vec<(&'static str, &'static str)>,
    /// The decoded form of each test sentence.
    before: HashMap<String, String>,
}

fn round_trip(tokenizer: &Tokenizer, text: &str) -> Result<String> {
    tokenizer.decode(&tokenizer.pieces(text)?)
}

impl RoundTrips {
    pub fn before(tokenizer: &Tokenizer, words: &[String]) -> Result<Self> {
        let mut trips = Self { contexts: Vec::new(), before: HashMap::new() };
        for (front, back) in CONTEXTS {
            // If there is no decoder, or it puts a space before commas, no word survives in this context.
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

    /// For each added token that fails the round trip through `tokenizer`, the first sentence that shows the failure.
    pub fn damaged(&self, tokenizer: &Tokenizer, added: &[NewToken]) -> Result<Vec<RoundTripFailure>> {
        let (mut damaged, mut seen) = (Vec::new(), HashSet::new());
        for token in added.iter().filter(|token| seen.insert(token.text.trim())) {
            for (front, back) in &self.contexts {
                // If the token has its own leading or trailing space, that replaces the space of the context.
                let front = if token.text.starts_with(' ') { front.trim_end() } else { front };
                let back = if token.text.ends_with(' ') { back.trim_start() } else { back };
                let text = format!("{front}{}{back}", token.text);
                let decoded = round_trip(tokenizer, &text)?;
                let normalized = tokenizer.normalized(&text)?;
                let acceptable = [Some(&text), Some(&normalized), self.before.get(text.trim())];
                if !acceptable.into_iter().flatten().any(|expected| expected.trim() == decoded.trim()) {
                    damaged.push(RoundTripFailure { token: token.text.clone(), text, decoded });
                    break;
                }
            }
        }
        Ok(damaged)
    }
}
