//! The options for binding a trigger.

/// Options for a [`Trigger`](super::Trigger); see the example there. By default, the trigger has four slots, the
/// model's chat template is applied, and the length is not limited.
#[derive(Clone, Debug)]
pub struct TriggerOptions {
    pub(super) slots: usize,
    pub(super) max_length: Option<usize>,
    pub(super) vocab_limit: Option<usize>,
    pub(super) pad_id: Option<u32>,
    pub(super) pad_to_multiple_of: usize,
    pub(super) chat: bool,
    pub(super) stock: bool,
}

impl Default for TriggerOptions {
    fn default() -> Self {
        Self {
            slots: 4,
            max_length: None,
            vocab_limit: None,
            pad_id: None,
            pad_to_multiple_of: 1,
            chat: true,
            stock: false,
        }
    }
}

impl TriggerOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of positions that each occurrence expands to, which is also the number of learned vectors.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// Truncates a prompt to `length` positions, counting the slots. Closing tokens that the tokenizer adds, such as
    /// `[SEP]`, are kept. It is an error if truncation would cut off a trigger.
    pub fn max_length(mut self, length: usize) -> Self {
        self.max_length = Some(length);
        self
    }

    /// Sets the number of rows in the frozen embedding table. The default is the tokenizer's vocabulary size.
    pub fn vocab_limit(mut self, rows: usize) -> Self {
        self.vocab_limit = Some(rows);
        self
    }

    /// Sets the id that pads a batch. The default is the tokenizer's padding token, or else its EOS token, or else 0.
    pub fn pad_id(mut self, id: u32) -> Self {
        self.pad_id = Some(id);
        self
    }

    /// Rounds a batch's length up to a multiple of `step`, but not beyond `max_length`. A jitted function is recompiled
    /// for each new length, so this reduces the number of compilations.
    pub fn pad_to_multiple_of(mut self, step: usize) -> Self {
        self.pad_to_multiple_of = step;
        self
    }

    /// Skips the chat template. The tokenizer then adds its usual special tokens, such as `[CLS]` and `[SEP]`.
    pub fn no_template(mut self) -> Self {
        self.chat = false;
        self
    }

    /// Selects stock mode, which leaves the trigger as ordinary text with no slots. Use it as the baseline for a
    /// learned trigger.
    pub fn stock(mut self) -> Self {
        self.stock = true;
        self
    }
}
