//! The choices in binding a trigger.

/// How a [`Trigger`](super::Trigger) is bound. The default gives it four slots, inside the model's
/// chat template, with no limit on the length.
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

    /// How many positions, and so how many learned vectors, each occurrence gets.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// Cuts the end off a prompt of more than `length` positions, slots included. Closing tokens
    /// that the tokenizer adds, such as `[SEP]`, stay. Cutting a trigger is an error.
    pub fn max_length(mut self, length: usize) -> Self {
        self.max_length = Some(length);
        self
    }

    /// The number of rows in the frozen embedding table: by default, the tokenizer's size.
    pub fn vocab_limit(mut self, rows: usize) -> Self {
        self.vocab_limit = Some(rows);
        self
    }

    /// The id that pads a batch: by default the tokenizer's padding token, or else its end-of-text
    /// token, or else 0.
    pub fn pad_id(mut self, id: u32) -> Self {
        self.pad_id = Some(id);
        self
    }

    /// Rounds a batch's length up to a multiple of `step`, but not past `max_length`. Each new
    /// length compiles a jitted function again, so this keeps them few.
    pub fn pad_to_multiple_of(mut self, step: usize) -> Self {
        self.pad_to_multiple_of = step;
        self
    }

    /// Uses no chat template. The tokenizer then adds its own tokens, such as `[CLS]` and `[SEP]`.
    pub fn no_template(mut self) -> Self {
        self.chat = false;
        self
    }

    /// Leaves the trigger as ordinary text with no slots: the baseline for a learned trigger.
    pub fn stock(mut self) -> Self {
        self.stock = true;
        self
    }
}
