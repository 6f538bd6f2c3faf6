//! Binding a trigger word to slots in a prompt.

mod batch;
mod caption;
mod options;
mod prompt;

use std::ops::Range;

use tokenizers::Encoding;

pub use batch::Batch;
pub use caption::{Caption, Placeholder};
pub use options::TriggerOptions;
pub use prompt::Prompt;

use super::chat::ChatTemplate;
use super::tokenizer::Tokenizer;
use crate::error::{Result, bail, ensure, err};

/// A word that expands to several slots in a prompt, each of which takes a learned vector.
///
/// The word is registered as a single token in a private copy of the tokenizer, so neither the caller's tokenizer nor
/// the model's embedding table changes.
///
/// ```
/// use axtree::tokens::{Tokenizer, Trigger, TriggerOptions};
///
/// let tokenizer = Tokenizer::load("tests/data/tokenizers/wordpiece")?;
/// let trigger = Trigger::new(&tokenizer, "<dog>", TriggerOptions::new().slots(2).no_template())?;
/// let prompt = trigger.bind("a photo of <dog>")?;
/// assert_eq!(prompt.token_spans(), [4..6]); // after [CLS], a, photo, of
/// assert_eq!(prompt.trigger_mask(), [false, false, false, false, true, true, false]);
/// assert_eq!(prompt.token_indices(), [4, 5]);
/// assert_eq!((prompt.virtual_indices(), prompt.occurrence_indices()), (vec![0, 1], vec![0, 0]));
/// assert_eq!(trigger.id(), Some(tokenizer.vocab_size() as u32));
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct Trigger {
    word: String,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    /// `None` in stock mode, where the trigger stays ordinary text.
    ids: Option<TriggerIds>,
    vocab_limit: usize,
    pad_id: u32,
    options: TriggerOptions,
}

/// The ids of a registered trigger.
#[derive(Clone, Copy)]
struct TriggerIds {
    /// The id of the trigger's new token.
    token: u32,
    /// An id inside the embedding table, which is looked up in its place.
    lookup: u32,
}

impl Trigger {
    /// Registers `word` in a copy of `tokenizer`. A word that is already a token keeps its id.
    ///
    /// # Errors
    ///
    /// - [`TriggerNotFound`](crate::ErrorKind::TriggerNotFound) if `word` is empty.
    /// - [`TriggerBinding`](crate::ErrorKind::TriggerBinding) if `slots` or `pad_to_multiple_of` is 0.
    /// - [`TriggerAtomicity`](crate::ErrorKind::TriggerAtomicity) if the word cannot be a single token, is the unknown
    ///   token, or has no lookup id inside the embedding table.
    /// - [`Tokenizer`](crate::ErrorKind::Tokenizer) if a chat template is needed, but is missing or invalid.
    pub fn new(tokenizer: &Tokenizer, word: &str, options: TriggerOptions) -> Result<Self> {
        ensure!(!word.is_empty(), TriggerNotFound, "the trigger is empty");
        ensure!(options.slots > 0, TriggerBinding, "`slots` is 0, but a trigger needs at least one slot");
        ensure!(options.pad_to_multiple_of > 0, TriggerBinding, "`pad_to_multiple_of` is 0, but must be at least 1");
        let template = options.chat.then(|| tokenizer.chat_template()).transpose()?;
        let vocab_limit = options.vocab_limit.unwrap_or_else(|| tokenizer.vocab_size());
        let special = |name| tokenizer.special_id(name);
        let pad_id = options.pad_id.or_else(|| special("pad_token")).or_else(|| special("eos_token")).unwrap_or(0);
        let mut tokenizer = tokenizer.clone();
        let ids = (!options.stock).then(|| register(&mut tokenizer, word, vocab_limit)).transpose()?;
        Ok(Self { word: word.to_owned(), tokenizer, template, ids, vocab_limit, pad_id, options })
    }

    /// The trigger's token id, which fills its slots and may be outside the embedding table. It is `None` in [stock
    /// mode](TriggerOptions::stock).
    pub fn id(&self) -> Option<u32> {
        self.ids.map(|ids| ids.token)
    }

    /// An id inside the embedding table that can be looked up at the slots. It is the first id of the word when encoded
    /// as ordinary text, and `None` in [stock mode](TriggerOptions::stock).
    pub fn lookup_id(&self) -> Option<u32> {
        self.ids.map(|ids| ids.lookup)
    }

    /// Renders `text` as a single user message, tokenizes it, and expands each occurrence of the trigger to its slots.
    /// An occurrence inside a longer word counts too. See the example of [`Trigger`].
    ///
    /// # Errors
    ///
    /// - [`TriggerNotFound`](crate::ErrorKind::TriggerNotFound) if the text does not contain the trigger.
    /// - [`TriggerConflict`](crate::ErrorKind::TriggerConflict) if the chat template adds, drops or changes an
    ///   occurrence.
    /// - [`TriggerAtomicity`](crate::ErrorKind::TriggerAtomicity) if another added token overlaps an occurrence.
    /// - [`TriggerTruncation`](crate::ErrorKind::TriggerTruncation) if `max_length` would cut off an occurrence.
    /// - [`Tokenizer`](crate::ErrorKind::Tokenizer) if the template fails, or another token is outside the embedding
    ///   table.
    pub fn bind(&self, text: impl AsRef<str>) -> Result<Prompt> {
        let caption = self.render(text.as_ref())?;
        let encoding = self.tokenizer.encoding(caption.text(), self.template.is_none())?;
        let token_ranges = caption.spans().iter().map(|span| self.token_range(&encoding, &caption, span));
        let token_ranges = token_ranges.collect::<Result<Vec<_>>>()?;
        self.check_ids_in_table(&encoding, &token_ranges)?;

        let to_expand = if self.options.stock { &[] } else { &token_ranges[..] };
        let mut prompt = Prompt::expanded(caption, encoding.get_ids(), to_expand, self.options.slots)?;
        if let Some(max_length) = self.options.max_length {
            let closing = encoding.get_special_tokens_mask().iter().rev().take_while(|&&added| added == 1).count();
            let needed = prompt.token_spans().last().or(token_ranges.last()).map_or(0, |last| last.end) + closing;
            ensure!(
                needed <= max_length,
                TriggerTruncation,
                "a max_length of {max_length} would cut off the trigger `{}`, which needs {needed} positions; raise \
                 max_length, or move the trigger earlier in the text",
                self.word
            );
            prompt.truncate(max_length, closing);
        }
        Ok(prompt)
    }

    /// Binds each text, and pads the results on the right to the same length. See the example of [`Batch::insert`].
    ///
    /// # Errors
    ///
    /// It fails if [`bind`](Self::bind) fails for any text, and with
    /// [`TriggerBinding`](crate::ErrorKind::TriggerBinding) if there are no texts or the padding id is outside the
    /// embedding table.
    pub fn batch(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Batch> {
        let bind = |(index, text)| self.bind(text).map_err(|error| error.context(format_args!("text {index}")));
        let prompts = texts.into_iter().enumerate().map(bind).collect::<Result<Vec<_>>>()?;
        let Some(longest) = prompts.iter().map(|prompt| prompt.ids().len()).max() else {
            bail!(TriggerBinding, "a batch needs at least one text");
        };
        let (pad_id, rows) = (self.pad_id, self.vocab_limit);
        ensure!(
            (pad_id as usize) < rows,
            TriggerBinding,
            "the padding id {pad_id} is outside the embedding table of {rows} rows; choose another with \
             `TriggerOptions::pad_id`"
        );
        let length = longest.next_multiple_of(self.options.pad_to_multiple_of);
        let length = length.min(self.options.max_length.unwrap_or(usize::MAX));
        Batch::pad(&prompts, length, pad_id, self.lookup_id().unwrap_or(pad_id), self.options.slots)
    }

    /// Applies the chat template, and checks that the result has exactly the occurrences that the caller wrote.
    fn render(&self, text: &str) -> Result<Caption> {
        let word = self.word.as_str();
        let written = text.matches(word).count();
        ensure!(written > 0, TriggerNotFound, "{text:?} does not contain the trigger `{word}`");
        let Some(template) = &self.template else {
            return Ok(Caption::find(text.to_owned(), word));
        };
        // Comparing counts alone would miss a template that drops one occurrence and adds another.
        let stand_in = if word.contains('\u{fffc}') { "\u{fffd}" } else { "\u{fffc}" };
        ensure!(
            !template.render(&text.replace(word, stand_in))?.contains(word),
            TriggerConflict,
            "the chat template itself writes `{word}`; choose another trigger"
        );
        let caption = Caption::find(template.render(text)?, word);
        ensure!(
            caption.spans().len() == written,
            TriggerConflict,
            "the chat template adds, drops or changes the trigger `{word}`: the text has {written} occurrences, but \
             the rendered prompt has {}; choose another trigger",
            caption.spans().len()
        );
        Ok(caption)
    }

    /// The token positions of the occurrence at `span`. That is exactly one token, except in stock mode.
    fn token_range(&self, encoding: &Encoding, caption: &Caption, span: &Range<usize>) -> Result<Range<usize>> {
        let offsets = encoding.get_offsets();
        let overlaps_span = |&(start, end): &(usize, usize)| start < span.end && span.start < end;
        let mut inside = (0..offsets.len()).filter(|&position| overlaps_span(&offsets[position]));
        let Some(ids) = self.ids else {
            return Ok(inside.next_back().map_or(0..0, |last| inside.next().unwrap_or(last)..last + 1));
        };
        let position = inside.find(|&position| encoding.get_ids()[position] == ids.token).ok_or_else(|| {
            err!(
                TriggerAtomicity,
                "the trigger `{}` is not a single token at byte {} of {:?}, because another added token overlaps it; \
                 choose another trigger",
                self.word,
                span.start,
                caption.text()
            )
        })?;
        Ok(position..position + 1)
    }

    /// Checks that every id except the trigger's is inside the embedding table. Looking up any other would give NaN.
    fn check_ids_in_table(&self, encoding: &Encoding, token_ranges: &[Range<usize>]) -> Result<()> {
        for (position, &id) in encoding.get_ids().iter().enumerate().filter(|&(_, &id)| id as usize >= self.vocab_limit)
        {
            ensure!(
                self.ids.is_some() && token_ranges.iter().any(|range| range.contains(&position)),
                Tokenizer,
                "the token `{}` has id {id}, which is outside the embedding table of {} rows; remove it from the \
                 text, or check `vocab_limit`",
                encoding.get_tokens()[position],
                self.vocab_limit
            );
        }
        Ok(())
    }
}

/// Adds `word` to `tokenizer` as a special token.
fn register(tokenizer: &mut Tokenizer, word: &str, vocab_limit: usize) -> Result<TriggerIds> {
    let Some(&lookup) = tokenizer.pieces(word)?.first() else {
        bail!(
            TriggerAtomicity,
            "the tokenizer removes every character of the trigger {word:?}; choose a word with visible characters"
        );
    };
    ensure!(
        (lookup as usize) < vocab_limit,
        TriggerAtomicity,
        "the trigger `{word}` starts with id {lookup}, which is outside the embedding table of {vocab_limit} rows; \
         choose another trigger, or check `vocab_limit`"
    );
    tokenizer.add([tokenizers::AddedToken::from(word, true)])?;
    let [token] = tokenizer.pieces(word)?[..] else {
        bail!(
            TriggerAtomicity,
            "the trigger `{word}` is not a single token, even after it is registered; choose another trigger"
        );
    };
    ensure!(
        !tokenizer.is_unknown(token),
        TriggerAtomicity,
        "the trigger `{word}` is the tokenizer's unknown token; choose another trigger"
    );
    Ok(TriggerIds { token, lookup })
}

impl std::fmt::Debug for Trigger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Trigger");
        fields.field("word", &self.word).field("id", &self.id()).field("options", &self.options).finish_non_exhaustive()
    }
}
