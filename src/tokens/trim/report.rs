//! The report of a trim.

use std::fmt;

use crate::checkpoint::ResizeReport;
use crate::error::list;

/// A corpus's length in tokens, excluding the special tokens that the tokenizer adds around each text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CorpusLength {
    /// The length with the source's tokenizer.
    pub old: u64,
    /// The length with the trimmed tokenizer.
    pub new: u64,
}

impl CorpusLength {
    /// How much longer the corpus got, in percent.
    pub(super) fn growth(self) -> f64 {
        100.0 * (self.new as f64 / self.old as f64 - 1.0)
    }
}

/// The result of [`trim`](super::trim). Its `Display` form is what `axtree trim` prints.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrimReport {
    /// The old id of each kept token, indexed by its new id.
    pub kept: Vec<u32>,
    /// The number of tokens that the source has.
    pub old_tokens: usize,
    /// The corpus's length before and after, if a corpus was given.
    pub corpus: Option<CorpusLength>,
    /// The size in bytes of the source files that the output was made from. The output's size is in
    /// [`resize`](Self::resize).
    pub old_bytes: u64,
    /// The tokenizer files that were rewritten.
    pub files: Vec<String>,
    /// The changes to the weights and the configs, and all warnings.
    pub resize: ResizeReport,
}

impl fmt::Display for TrimReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens = self.kept.iter().filter(|&&id| (id as usize) < self.old_tokens).count();
        writeln!(f, "kept {tokens} of {} tokens", self.old_tokens)?;
        match self.corpus {
            Some(CorpusLength { old, new }) if old == new => writeln!(f, "corpus: {old} tokens, as before")?,
            Some(length @ CorpusLength { old, new }) => {
                let direction = if new > old { "longer" } else { "shorter" };
                writeln!(f, "corpus: {old} -> {new} tokens, {:.2}% {direction}", length.growth().abs())?;
            }
            None => {}
        }
        writeln!(f, "rewrote {}", list(&self.files))?;
        self.resize.fmt(f)
    }
}
