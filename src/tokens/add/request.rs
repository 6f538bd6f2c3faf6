//! The request for adding tokens.

use super::roles::TokenRole;
use super::rows::Init;
use crate::checkpoint::Resize;

/// The tokens and options for [`add_tokens`](super::add_tokens). See the example there.
#[derive(Clone, Debug)]
#[must_use]
pub struct AddTokens {
    pub(super) words: Vec<String>,
    pub(super) special: bool,
    /// Whether the words go into the base vocabulary, instead of becoming added tokens.
    pub(super) as_words: bool,
    pub(super) roles: Vec<(TokenRole, String)>,
    pub(super) init: Init,
    /// Pairs of a token and the text to initialize it from.
    pub(super) like_texts: Vec<(String, String)>,
    pub(super) resize: Resize,
}

impl AddTokens {
    /// A request to add these words as ordinary tokens, with rows initialized to the mean of the existing rows.
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            words: words.into_iter().map(Into::into).collect(),
            special: false,
            as_words: false,
            roles: Vec::new(),
            init: Init::Mean,
            like_texts: Vec::new(),
            resize: Resize::new(),
        }
    }

    /// Adds them as special tokens, which are matched only in their exact spelling, and which decoding can skip.
    pub fn special(mut self) -> Self {
        self.special = true;
        self
    }

    /// Inserts them into the tokenizer's base vocabulary, as entries or merges, instead of listing them as added
    /// tokens. Spaces and non-ASCII bytes are then handled as for any other word.
    ///
    /// A word may then need several ids: one for its form after a space, one for its form without a space, and some for
    /// the [intermediate tokens](super::AddTokensReport::parts) of BPE merges.
    pub fn words(mut self) -> Self {
        self.as_words = true;
        self
    }

    /// Makes `token` the special token for `role`, in both the tokenizer and the configs. The token is added if the
    /// tokenizer lacks it.
    pub fn role(mut self, role: TokenRole, token: &str) -> Self {
        self.roles.push((role, token.into()));
        self
    }

    /// Chooses how the new rows are initialized.
    pub fn init(mut self, init: Init) -> Self {
        self.init = init;
        self
    }

    /// Initializes the rows of `token` to the mean of the rows of the tokens of `text`. This overrides
    /// [`init`](Self::init) for that token.
    pub fn like(mut self, token: &str, text: &str) -> Self {
        self.like_texts.push((token.into(), text.into()));
        self
    }

    /// Writes the output with the options of `resize`, such as `force`, `dry_run` and an axis map. To pad the
    /// vocabulary, give it [`MultipleOf`](crate::checkpoint::Change::MultipleOf) for that axis. Its `fill` applies to
    /// those padding rows.
    pub fn resize(mut self, resize: Resize) -> Self {
        self.resize = resize;
        self
    }
}
