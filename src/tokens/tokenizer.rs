//! A model's tokenizer, with what its side files add.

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
/// It never pads or truncates, whatever its file says.
///
/// ```
/// let tokenizer = axtree::tokens::Tokenizer::load("tests/data/tokenizers/wordpiece")?;
/// let ids = tokenizer.encode("A photo")?;
/// assert_eq!(tokenizer.decode(&ids)?, "[CLS] a photo [SEP]");
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    /// Special tokens by their role, such as `eos_token`.
    roles: BTreeMap<String, String>,
    chat_template: Option<Arc<str>>,
    /// The id that the model gives to text that it cannot spell.
    unknown: Option<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model folder, which must have a `tokenizer.json`. For a model on
    /// the hub, `hub::fetch` gives the folder.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        let listings = Listings::read(model.as_ref())?;
        let chat_template = listings.chat_template()?.map(Arc::from);
        Ok(Self { chat_template, ..Self::from_listings(&listings)? })
    }

    /// As in transformers, a token counts whichever file lists it.
    pub(super) fn from_listings(listings: &Listings) -> Result<Self> {
        let failed = |cause| damaged(&listings.path(TOKENIZER), cause);
        // The crate panics on some damaged files, such as one with a bad character map.
        let parsed = catch_unwind(|| listings.tokenizer.text().parse::<tokenizers::Tokenizer>());
        let mut inner = parsed.unwrap_or_else(|_| Err("one of its parts cannot be read".into())).map_err(failed)?;
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let unknown = unknown_id(&inner, listings);
        let mut tokenizer = Self { inner: Arc::new(inner), roles: listings.roles(), chat_template: None, unknown };

        let special = listings.special_tokens();
        let plain = |word: &String| AddedToken::from(word, special.contains(word));
        let unlisted =
            |tokenizer: &Self, word: &String| !tokenizer.inner.get_added_vocabulary().get_vocab().contains_key(word);
        let by_id =
            listings.added.iter().filter(|(word, _)| unlisted(&tokenizer, word)).map(|(word, &id)| (id, plain(word)));
        let mut by_id: BTreeMap<u32, AddedToken> = by_id.collect();
        by_id.extend(listings.decoder.iter().map(|(&id, entry)| (id, entry.clone().into())));
        tokenizer.add(by_id.into_values())?;
        let without_id: Vec<_> = special.iter().filter(|word| unlisted(&tokenizer, word)).map(plain).collect();
        tokenizer.add(without_id)?;
        Ok(tokenizer)
    }

    /// Uses this Jinja source as the chat template, in place of the model's.
    pub fn with_chat_template(mut self, source: &str) -> Self {
        self.chat_template = Some(source.into());
        self
    }

    /// The ids of `text`, with the tokens that the model puts around it, such as `[CLS]`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(failure)?.get_ids().to_vec())
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failure)
    }

    /// The id of a token, spelt as in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The number of tokens, added ones included.
    pub fn vocab_size(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_vocab().values().map(|&id| id as usize + 1);
        added.fold(self.base_size(), usize::max)
    }

    /// Checks that `other` has the same vocabulary and special tokens, and gives `text` the same
    /// ids: that vectors learned with one tokenizer can be used with the other.
    ///
    /// The error, of kind [`TokenizerParity`](crate::ErrorKind::TokenizerParity), names the first
    /// difference.
    pub fn check_parity(&self, other: &Self, text: &str) -> Result<()> {
        let vocabulary = |tokenizer: &Self| tokenizer.inner.get_vocab(true).into_iter().collect();
        agree("the id of the token", &vocabulary(self), &vocabulary(other))?;
        agree("the special token", &self.roles, &other.roles)?;
        let special = |tokenizer: &Self| {
            tokenizer
                .added()
                .filter(|(_, token)| token.special)
                .map(|(id, token)| (token.content.clone(), id))
                .collect()
        };
        agree("the special token", &special(self), &special(other))?;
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

    /// The ids of `text` alone.
    pub(super) fn pieces(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failure)?.get_ids().to_vec())
    }

    /// Gives `each` the words of `text` as the model gets them, and returns the number of added tokens between them.
    pub(super) fn for_each_word(&self, text: &str, mut each: impl FnMut(&str)) -> Result<u64> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        self.inner.get_pre_tokenizer().map(|steps| steps.pre_tokenize(&mut words)).transpose().map_err(failure)?;
        let mut added = 0;
        for (word, _, tokens) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match tokens {
                Some(tokens) => added += tokens.len() as u64,
                None => each(word),
            }
        }
        Ok(added)
    }

    /// The ids that the model gives one of those words.
    pub(super) fn split_word(&self, word: &str) -> Result<Vec<u32>> {
        Ok(self.inner.get_model().tokenize(word).map_err(failure)?.iter().map(|token| token.id).collect())
    }

    /// `text` as the model sees it: in lower case, for instance.
    pub(super) fn normalized(&self, text: &str) -> Result<String> {
        let mut text = NormalizedString::from(text);
        self.inner.get_normalizer().map(|normalizer| normalizer.normalize(&mut text)).transpose().map_err(failure)?;
        Ok(text.get().to_owned())
    }

    /// The token of the vocabulary without added tokens that has `id`.
    pub(super) fn base_token(&self, id: u32) -> Option<String> {
        self.inner.get_model().id_to_token(id)
    }

    /// Registers tokens in this tokenizer, and in none of its clones.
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
                "the tokenizer has no chat template; use `no_template`, or give it one `with_chat_template`"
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

fn agree<T: PartialEq + fmt::Debug>(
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
