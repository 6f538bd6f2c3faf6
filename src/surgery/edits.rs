//! Changes other than sizes, which are written in the same pass as a resize.

use std::ops::Range;

use serde_json::Value;

/// The extra changes that a caller such as `add_tokens` or `merge_adapter` passes to the rewrite.
#[derive(Default)]
pub(crate) struct Edits {
    /// Token rows to overwrite, after resizing, in every tensor that has the vocabulary axis.
    pub rows: Vec<MeanRows>,
    /// Side files to replace or add: the path inside the folder, and the text.
    pub files: Vec<(String, String)>,
    pub tokens: TokenEdits,
}

/// The file edits that come with a changed tokenizer.
#[derive(Default)]
pub(crate) struct TokenEdits {
    /// The caller updates the tokenizer and the configs to the new token ids, so cutting and renumbering tokens is
    /// safe.
    pub follows_ids: bool,
    /// Files to replace or add: the path inside the folder, and the bytes.
    pub binary_files: Vec<(String, Vec<u8>)>,
    /// Files of the source that are not copied.
    pub left_out: Vec<String>,
    /// JSON values to set: the file, the path of keys, and the value.
    pub settings: Vec<(String, Vec<String>, Value)>,
}

/// Rows to fill with the mean of some of the source's rows.
#[derive(Clone, Debug)]
pub(crate) struct MeanRows {
    pub rows: Range<usize>,
    /// The source rows to average. A row that is listed twice counts twice.
    pub of: Vec<Range<usize>>,
}
