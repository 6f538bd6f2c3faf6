//! Deciding which words become added tokens, and which ids they get.

use std::collections::HashSet;

use tokenizers::AddedToken;

use super::report::{NewToken, SkipReason, Skipped};
use crate::error::{Result, ensure};
use crate::store::text::quoted;
use crate::tokens::Tokenizer;

/// Adds each of `words` that needs a token to `tokenizer`, and checks that it then encodes as a single id. It returns
/// the added tokens and the skipped words.
pub(super) fn choose(
    tokenizer: &mut Tokenizer,
    words: &[String],
    is_special: impl Fn(&str) -> bool,
) -> Result<(Vec<NewToken>, Vec<Skipped>)> {
    // Tokens that are matched before normalization would split any normalized token that contains them.
    let unnormalized = tokenizer.added().filter(|(_, token)| !token.normalized);
    let unnormalized: Vec<&str> = unnormalized.map(|(_, token)| token.content.as_str()).collect();
    let (mut added, mut skipped, mut tokens) = (Vec::new(), Vec::new(), Vec::new());
    let (first_id, mut seen) = (tokenizer.vocab_size(), HashSet::new());
    for word in words.iter().cloned() {
        let special = is_special(&word);
        let normalized_word = match special || unnormalized.iter().any(|token| word.contains(token)) {
            true => None,
            false => normal_form(tokenizer, &word)?,
        };
        let normalized = normalized_word.is_some();
        let pieces = tokenizer.pieces(&word)?;
        let reason = match (&pieces[..], tokenizer.token_id(&word)) {
            _ if word.trim().is_empty() => SkipReason::Blank,
            _ if !seen.insert(normalized_word.unwrap_or_else(|| word.clone())) => SkipReason::Duplicate,
            (&[id], id_in_vocabulary) if id_in_vocabulary == Some(id) || is_spelt_by(tokenizer, &word, id)? => {
                SkipReason::OneToken(id)
            }
            (_, Some(id)) => SkipReason::Piece(id),
            _ => {
                let id = (first_id + added.len()) as u32;
                tokens.push(AddedToken::from(word.clone(), special).normalized(normalized));
                added.push(NewToken { text: word, id, pieces });
                continue;
            }
        };
        skipped.push(Skipped { text: word, reason });
    }
    tokenizer.add(tokens)?;
    for token in &added {
        ensure!(
            tokenizer.base_token(token.id).is_none(),
            Tokenizer,
            "the next token id, {}, is already taken, because the ids in tokenizer.json have a gap; add a \
             placeholder token to its vocabulary for each missing id",
            token.id
        );
        let ids = tokenizer.pieces(&token.text)?;
        ensure!(
            ids == [token.id],
            Tokenizer,
            "{} would be encoded as the ids {ids:?} instead of one id, because another added token overlaps it; add \
             it as a special token instead",
            quoted(&token.text)
        );
    }
    Ok((added, skipped))
}

/// Whether `id`, the only token of `word`, really spells the word. It might instead be the unknown token, or cover only
/// the part of the word that the tokenizer can read.
fn is_spelt_by(tokenizer: &Tokenizer, word: &str, id: u32) -> Result<bool> {
    let encoding = tokenizer.encoding(word, false)?;
    let covered = encoding.get_offsets().first().and_then(|&(start, end)| word.get(start..end)).unwrap_or_default();
    Ok(!tokenizer.is_unknown(id) && tokenizer.normalized(covered.trim())? == tokenizer.normalized(word.trim())?)
}

/// The normalized word, if it normalizes in the same way at any position in a text.
///
/// Such a token can be matched after normalization, so that an uncased model finds it in upper or lower case. Llama's
/// normalizer does not qualify: it marks the start of a text, so the token would be found only after a space.
fn normal_form(tokenizer: &Tokenizer, word: &str) -> Result<Option<String>> {
    let (alone, edge) = (tokenizer.normalized(word)?, tokenizer.normalized("0")?);
    let is_stable = tokenizer.normalized(&format!("0{word}0"))? == format!("{edge}{alone}{edge}");
    Ok((is_stable && !alone.trim().is_empty()).then_some(alone))
}
