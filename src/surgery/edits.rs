//! Changes beyond sizes, made in the same pass as a resize.

use std::ops::Range;

#[derive(Default)]
pub(crate) struct Edits {
    /// Entries of the vocabulary to overwrite in every tensor that has the axis, after it is resized.
    pub rows: Vec<MeanRows>,
    /// Side files to replace or add: the path inside the folder, and the text.
    pub files: Vec<(String, String)>,
}

/// Rows that become the mean of some of the source's rows.
#[derive(Clone, Debug)]
pub(crate) struct MeanRows {
    pub rows: Range<usize>,
    /// A row may be here more than once.
    pub of: Vec<Range<usize>>,
}
