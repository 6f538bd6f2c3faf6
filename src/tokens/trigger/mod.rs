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

/// A word that stands for several learned vectors.
///
/// It is one token in a private copy of the tokenizer, so neither the caller's tokenizer nor the
/// model's embedding table changes.
///
/// ```
/// use axtree::tokens::{Tokenizer, Trigger, TriggerOptions};
///
/// let tokenizer = Tokenizer::load("tests/data/tokenizers/wordpiece")?;
/// let trigger = Trigger::new(&tokenizer, "<dog>", TriggerOptions::new().slots(2).no_template())?;
/// let prompt = trigger.bind("a photo of <dog>")?;
/// assert_eq!(prompt.token_spans(), [4..6]); // after [CLS], a, photo, of
/// assert_eq!(prompt.trigger_mask(), [false, false, false, false, true, true, false]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone)]
pub struct Trigger {
    word: String,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    /// Absent in stock mode.
    ids: Option<Ids>,
    vocab_limit: usize,
    pad_id: u32,
    options: TriggerOptions,
}

#[derive(Clone, Copy)]
struct Ids {
    own: u32,
    lookup: u32,
}

impl Trigger {
    /// Registers `word` in a copy of `tokenizer`. A word that is already a token keeps its id.
    pub fn new(tokenizer: &Tokenizer, word: &str, options: TriggerOptions) -> Result<Self> {
        ensure!(!word.is_empty(), TriggerNotFound, "the trigger is empty");
        ensure!(options.slots > 0, TriggerBinding, "a trigger needs at least one slot");
        ensure!(options.pad_to_multiple_of > 0, TriggerBinding, "a batch cannot be padded to a multiple of 0");
        let template = options.chat.then(|| tokenizer.chat_template()).transpose()?;
        let vocab_limit = options.vocab_limit.unwrap_or_else(|| tokenizer.vocab_size());
        let special = |name| tokenizer.special_id(name);
        let pad_id = options.pad_id.or_else(|| special("pad_token")).or_else(|| special("eos_token")).unwrap_or(0);
        let mut tokenizer = tokenizer.clone();
        let ids = (!options.stock).then(|| register(&mut tokenizer, word, vocab_limit)).transpose()?;
        Ok(Self { word: word.to_owned(), tokenizer, template, ids, vocab_limit, pad_id, options })
    }

    /// The trigger's own id, which fills its slots and may lie beyond the embedding table. There
    /// is none in stock mode.
    pub fn id(&self) -> Option<u32> {
        self.ids.map(|ids| ids.own)
    }

    /// An id inside the embedding table to look up in the slots: the first that the word had as
    /// ordinary text. There is none in stock mode.
    pub fn lookup_id(&self) -> Option<u32> {
        self.ids.map(|ids| ids.lookup)
    }

    /// Renders `text` as one user message, tokenizes it, and expands each occurrence of the trigger,
    /// inside a longer word too, to its slots.
    pub fn bind(&self, text: impl AsRef<str>) -> Result<Prompt> {
        let caption = self.render(text.as_ref())?;
        let encoding = self.tokenizer.encoding(caption.text(), self.template.is_none())?;
        let places = caption.spans().iter().map(|span| self.place(&encoding, &caption, span));
        let places = places.collect::<Result<Vec<_>>>()?;
        self.check_table(&encoding, &places)?;

        let to_expand = if self.options.stock { &[] } else { &places[..] };
        let mut prompt = Prompt::expanded(caption, encoding.get_ids(), to_expand, self.options.slots)?;
        if let Some(max_length) = self.options.max_length {
            let closing = encoding.get_special_tokens_mask().iter().rev().take_while(|&&added| added == 1).count();
            let needed = prompt.token_spans().last().or(places.last()).map_or(0, |last| last.end) + closing;
            ensure!(
                needed <= max_length,
                TriggerTruncation,
                "a max_length of {max_length} would cut the trigger `{}`, which needs {needed} positions",
                self.word
            );
            prompt.truncate(max_length, closing);
        }
        Ok(prompt)
    }

    /// Binds each text, and pads them on the right to one length.
    pub fn batch(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Batch> {
        let bind = |(index, text)| self.bind(text).map_err(|error| error.context(format_args!("text {index}")));
        let prompts = texts.into_iter().enumerate().map(bind).collect::<Result<Vec<_>>>()?;
        let Some(longest) = prompts.iter().map(|prompt| prompt.ids().len()).max() else {
            bail!(TriggerBinding, "a batch needs at least one text");
        };
        let (pad_id, rows) = (self.pad_id, self.vocab_limit);
        ensure!((pad_id as usize) < rows, TriggerBinding, "the padding id {pad_id} is outside a table of {rows} rows");
        let length = longest.next_multiple_of(self.options.pad_to_multiple_of);
        let length = length.min(self.options.max_length.unwrap_or(usize::MAX));
        Batch::pad(&prompts, length, pad_id, self.lookup_id().unwrap_or(pad_id), self.options.slots)
    }

    /// The text as the model sees it, with exactly the occurrences that the caller wrote.
    fn render(&self, text: &str) -> Result<Caption> {
        let word = self.word.as_str();
        let written = text.matches(word).count();
        ensure!(written > 0, TriggerNotFound, "{text:?} does not hold the trigger `{word}`");
        let Some(template) = &self.template else {
            return Ok(Caption::find(text.to_owned(), word));
        };
        // Counting alone would pass a template that drops one occurrence and adds another.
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
            "the chat template adds, drops or changes the trigger `{word}`: the text has {written}, the result {}",
            caption.spans().len()
        );
        Ok(caption)
    }

    /// The tokens of the occurrence at `span`: exactly one, except in stock mode.
    fn place(&self, encoding: &Encoding, caption: &Caption, span: &Range<usize>) -> Result<Range<usize>> {
        let offsets = encoding.get_offsets();
        let mut inside = (0..offsets.len()).filter(|&at| offsets[at].0 < span.end && span.start < offsets[at].1);
        let Some(ids) = self.ids else {
            return Ok(inside.next_back().map_or(0..0, |last| inside.next().unwrap_or(last)..last + 1));
        };
        let at = inside.find(|&at| encoding.get_ids()[at] == ids.own).ok_or_else(|| {
            err!(
                TriggerAtomicity,
                "the trigger `{}` is not one token at byte {} of {:?}: another added token overlaps it",
                self.word,
                span.start,
                caption.text()
            )
        })?;
        Ok(at..at + 1)
    }

    /// An id beyond the table would be looked up as NaN.
    fn check_table(&self, encoding: &Encoding, places: &[Range<usize>]) -> Result<()> {
        for (at, &id) in encoding.get_ids().iter().enumerate().filter(|&(_, &id)| id as usize >= self.vocab_limit) {
            ensure!(
                self.ids.is_some() && places.iter().any(|place| place.contains(&at)),
                Tokenizer,
                "the token `{}` has id {id}, outside an embedding table of {} rows",
                encoding.get_tokens()[at],
                self.vocab_limit
            );
        }
        Ok(())
    }
}

fn register(tokenizer: &mut Tokenizer, word: &str, vocab_limit: usize) -> Result<Ids> {
    let Some(&lookup) = tokenizer.pieces(word)?.first() else {
        bail!(TriggerAtomicity, "the tokenizer drops the trigger {word:?} altogether; choose a visible word");
    };
    ensure!(
        (lookup as usize) < vocab_limit,
        TriggerAtomicity,
        "the trigger `{word}` starts with id {lookup}, outside an embedding table of {vocab_limit} rows"
    );
    tokenizer.add([tokenizers::AddedToken::from(word, true)])?;
    let [own] = tokenizer.pieces(word)?[..] else {
        bail!(TriggerAtomicity, "the trigger `{word}` is not one token, even when registered");
    };
    ensure!(!tokenizer.is_unknown(own), TriggerAtomicity, "the trigger `{word}` is the tokenizer's unknown token");
    Ok(Ids { own, lookup })
}

impl std::fmt::Debug for Trigger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Trigger");
        fields.field("word", &self.word).field("id", &self.id()).field("options", &self.options).finish_non_exhaustive()
    }
}
