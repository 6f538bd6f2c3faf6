//! A model's tokenizer, including the tokens and settings in the files beside `tokenizer.json`.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::catch_unwind;
use std::path::Path;
use std::sync::Arc;

use tokenizers::{
    AddedToken, Encoding, Model, ModelWrapper, NormalizedString, Normalizer, OffsetReferential, OffsetType,
    PreTokenizer,
};

use super::chat::ChatTemplate;
use crate::error::{Error, Result, bail, ensure, err};
use crate::folder::tokenizer::{AddedTokenEntry, Listings, TOKENIZER, damaged};

impl From<AddedTokenEntry> for AddedToken {
    fn from(AddedTokenEntry { content, lstrip, normalized, rstrip, single_word, special }: AddedTokenEntry) -> Self {
        Self { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

impl From<AddedToken> for AddedTokenEntry {
    fn from(AddedToken { content, single_word, lstrip, rstrip, normalized, special }: AddedToken) -> Self {
        Self { content, lstrip, normalized: Some(normalized), rstrip, single_word, special }
    }
}

/// A Hugging Face tokenizer with its special tokens and chat template. Clones are cheap.
///
/// It never pads or truncates, even if `tokenizer.json` asks for that.
///
/// ```
/// let tokenizer = axtree::tokens::Tokenizer::load("tests/data/tokenizers/wordpiece")?;
/// let ids = tokenizer.encode("A photo")?;
/// assert_eq!(tokenizer.decode(&ids)?, "[CLS] a photo [SEP]");
/// assert_eq!(tokenizer.token_id("[CLS]"), Some(ids[0]));
/// tokenizer.check_parity(&tokenizer.clone(), "A photo")?;
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    /// Special tokens by their role, such as `eos_token`.
    roles: BTreeMap<String, String>,
    chat_template: Option<Arc<str>>,
    /// The id that the base vocabulary gives to text that it cannot encode.
    unknown: Option<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model folder, which must have a `tokenizer.json`. For a model on the hub, get the
    /// folder from `hub::fetch`.
    ///
    /// # Errors
    ///
    /// - [`Tokenizer`](crate::ErrorKind::Tokenizer) if `tokenizer.json` is missing, or a tokenizer file is damaged.
    /// - [`Io`](crate::ErrorKind::Io) if the path is not a folder, or a file cannot be read.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        let listings = Listings::read(model.as_ref())?;
        let chat_template = listings.chat_template()?.map(Arc::from);
        Ok(Self { chat_template, ..Self::from_listings(&listings)? })
    }

    /// Builds the tokenizer. As in transformers, an added token counts no matter which file lists it.
    pub(super) fn from_listings(listings: &Listings) -> Result<Self> {
        let failed = |cause| damaged(&listings.path(TOKENIZER), cause);
        // The `tokenizers` crate panics on some damaged files, such as one with an invalid character map.
        let parsed = catch_unwind(|| listings.tokenizer.text().parse::<tokenizers::Tokenizer>());
        let mut inner = parsed
            .unwrap_or_else(|_| Err("the `tokenizers` library cannot parse one of its parts".into()))
            .map_err(failed)?;
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let unknown = unknown_id(&inner, listings);
        let mut tokenizer = Self { inner: Arc::new(inner), roles: listings.roles(), chat_template: None, unknown };

        let special = listings.special_tokens();
        let with_default_flags = |word: &String| AddedToken::from(word, special.contains(word));
        let is_unregistered =
            |tokenizer: &Self, word: &String| !tokenizer.inner.get_added_vocabulary().get_vocab().contains_key(word);
        let by_id = listings
            .added
            .iter()
            .filter(|(word, _)| is_unregistered(&tokenizer, word))
            .map(|(word, &id)| (id, with_default_flags(word)));
        let mut by_id: BTreeMap<u32, AddedToken> = by_id.collect();
        by_id.extend(listings.decoder.iter().map(|(&id, entry)| (id, entry.clone().into())));
        tokenizer.add(by_id.into_values())?;
        let without_id: Vec<_> =
            special.iter().filter(|word| is_unregistered(&tokenizer, word)).map(with_default_flags).collect();
        tokenizer.add(without_id)?;
        Ok(tokenizer)
    }

    /// Uses this Jinja source as the chat template, instead of the model's template.
    pub fn with_chat_template(mut self, source: &str) -> Self {
        self.chat_template = Some(source.into());
        self
    }

    /// Encodes `text`, including the special tokens that the tokenizer adds around it, such as `[CLS]`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(failure)?.get_ids().to_vec())
    }

    /// Decodes `ids`, and keeps special tokens in the text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failure)
    }

    /// The id of a token, which must be spelled as in the vocabulary (`Ġcat` or `##ing`, for example).
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The number of tokens, including added tokens.
    pub fn vocab_size(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_vocab().values().map(|&id| id as usize + 1);
        added.fold(self.base_size(), usize::max)
    }

    /// Checks that vectors learned with one tokenizer can be used with the `other`. The two must have the same
    /// vocabulary and special tokens, and must encode `text` as the same ids.
    ///
    /// The error, of kind [`TokenizerParity`](crate::ErrorKind::TokenizerParity), names the first
    /// difference.
    pub fn check_parity(&self, other: &Self, text: &str) -> Result<()> {
        let vocabulary = |tokenizer: &Self| tokenizer.inner.get_vocab(true).into_iter().collect();
        check_same_entries("the id of the token", &vocabulary(self), &vocabulary(other))?;
        check_same_entries("the special token", &self.roles, &other.roles)?;
        let special = |tokenizer: &Self| {
            tokenizer
                .added()
                .filter(|(_, token)| token.special)
                .map(|(id, token)| (token.content.clone(), id))
                .collect()
        };
        check_same_entries("the special token", &special(self), &special(other))?;
        let (first, second) = (self.encode(text)?, other.encode(text)?);
        ensure!(
            first == second,
            TokenizerParity,
            "the tokenizers differ in the ids of {text:?}: {first:?} in the first, {second:?} in the second"
        );
        Ok(())
    }

    pub(super) fn encoding(&self, text: &str, add_special_tokens: bool) -> Result<Encoding> {
        self.inner.encode(text, add_special_tokens).map_err(failure)
    }

    /// The ids of `text`, without special tokens around it.
    pub(super) fn pieces(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failure)?.get_ids().to_vec())
    }

    /// Normalizes and pre-tokenizes `text`, and calls `visit` on each word. It returns the number of added tokens in
    /// the text, which are not visited.
    pub(super) fn for_each_word(&self, text: &str, mut visit: impl FnMut(&str)) -> Result<u64> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        self.inner.get_pre_tokenizer().map(|steps| steps.pre_tokenize(&mut words)).transpose().map_err(failure)?;
        let mut added = 0;
        for (word, _, tokens) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match tokens {
                Some(tokens) => added += tokens.len() as u64,
                None => visit(word),
            }
        }
        Ok(added)
    }

    /// The ids for one pre-tokenized word.
    pub(super) fn split_word(&self, word: &str) -> Result<Vec<u32>> {
        Ok(self.inner.get_model().tokenize(word).map_err(failure)?.iter().map(|token| token.id).collect())
    }

    /// `text` after normalization, which may lowercase it, for example.
    pub(super) fn normalized(&self, text: &str) -> Result<String> {
        let mut text = NormalizedString::from(text);
        self.inner.get_normalizer().map(|normalizer| normalizer.normalize(&mut text)).transpose().map_err(failure)?;
        Ok(text.get().to_owned())
    }

    /// The token with this `id` in the base vocabulary, which excludes added tokens.
    pub(super) fn base_token(&self, id: u32) -> Option<String> {
        self.inner.get_model().id_to_token(id)
    }

    /// Adds tokens to this tokenizer, without affecting its clones.
    pub(super) fn add(&mut self, tokens: impl IntoIterator<Item = AddedToken>) -> Result<()> {
        Arc::make_mut(&mut self.inner).add_tokens(tokens).map(drop).map_err(failure)
    }

    pub(super) fn added(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().iter().map(|(&id, token)| (id, token))
    }

    /// The size of the vocabulary without added tokens.
    pub(super) fn base_size(&self) -> usize {
        self.inner.get_vocab_size(false)
    }

    pub(super) fn special_id(&self, role: &str) -> Option<u32> {
        self.token_id(self.roles.get(role)?)
    }

    pub(super) fn unknown_id(&self) -> Option<u32> {
        self.unknown
    }

    pub(super) fn is_unknown(&self, id: u32) -> bool {
        [self.unknown, self.special_id("unk_token")].contains(&Some(id))
    }

    pub(super) fn chat_template(&self) -> Result<ChatTemplate> {
        let Some(source) = &self.chat_template else {
            bail!(
                Tokenizer,
                "the tokenizer has no chat template; use `TriggerOptions::no_template`, or set one with \
                 `Tokenizer::with_chat_template`"
            );
        };
        ChatTemplate::new(source, &self.roles)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tokenizer");
        fields.field("vocab_size", &self.vocab_size()).field("special_tokens", &self.roles).finish_non_exhaustive()
    }
}

fn failure(cause: tokenizers::Error) -> Error {
    err!(Tokenizer, "the tokenizer failed: {cause}").caused_by(cause)
}

fn unknown_id(tokenizer: &tokenizers::Tokenizer, listings: &Listings) -> Option<u32> {
    match tokenizer.get_model() {
        ModelWrapper::BPE(model) => tokenizer.token_to_id(model.unk_token.as_ref()?),
        ModelWrapper::WordPiece(model) => tokenizer.token_to_id(&model.unk_token),
        ModelWrapper::WordLevel(model) => tokenizer.token_to_id(&model.unk_token),
        // This model keeps its unknown id private.
        ModelWrapper::Unigram(_) => listings.tokenizer.get(&["model", "unk_id"]),
    }
}

/// Fails at the first key whose values differ. `what` describes the keys in the message.
fn check_same_entries<T: PartialEq + fmt::Debug>(
    what: &str,
    first: &BTreeMap<String, T>,
    second: &BTreeMap<String, T>,
) -> Result<()> {
    let Some(key) = first.keys().chain(second.keys()).find(|&key| first.get(key) != second.get(key)) else {
        return Ok(());
    };
    let show = |side: &BTreeMap<String, T>| side.get(key).map_or("none".to_owned(), |value| format!("{value:?}"));
    bail!(
        TokenizerParity,
        "the tokenizers differ in {what} `{key}`: {} in the first, {} in the second",
        show(first),
        show(second)
    )
}
