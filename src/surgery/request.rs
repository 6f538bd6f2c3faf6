//! What a resize is asked to do.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::axis_map::{AxisMap, Filling};
use crate::error::Result;

/// What becomes of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// It gets this size. Shrinking keeps the first entries.
    To(usize),
    /// It gets this many more entries.
    Grow(usize),
    /// It loses this many of its last entries.
    Shrink(usize),
    /// It keeps these entries, in this order. Only layers may be repeated.
    Keep(Vec<Range<usize>>),
    /// It grows to the next multiple of this, after any other change to it.
    MultipleOf(usize),
    /// Each layer, by its old number, keeps its own entries, and all keep equally many. This is for the units of MLPs,
    /// heads and experts. The layers of a second stack, such as a decoder, are numbered on from those of the first.
    KeepPerLayer(BTreeMap<usize, Vec<Range<usize>>>),
    /// A layer that changes nothing is put after each of these old ones, as often as it is listed.
    Insert(Vec<Range<usize>>),
}

/// How the entries that stay are chosen when an axis shrinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ranking {
    /// In each layer, those with the largest product of two norms: of the weights that go in, and of those that come out.
    /// For the units of an MLP the norm is the largest absolute value, and for heads and experts it is the Euclidean one.
    Magnitude,
}

/// One way to fill all new entries, in place of each axis's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FillRule {
    /// The mean of the old entries.
    Mean,
    /// Noise with their mean and standard deviation, cut off at two deviations.
    Normal,
    /// Zeros.
    Zeros,
    /// The old entries over again, from the first.
    Copy,
    /// The whole axis is resampled linearly, with its first and last entries in place.
    Interpolate,
}

impl From<FillRule> for Filling {
    fn from(rule: FillRule) -> Self {
        match rule {
            FillRule::Mean => Self::Mean,
            FillRule::Normal => Self::Normal,
            FillRule::Zeros => Self::Constant(0.0),
            FillRule::Copy => Self::Copy,
            FillRule::Interpolate => Self::Interpolate,
        }
    }
}

/// How rotary position embeddings are stretched over a longer context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rope {
    /// YaRN: slow frequencies are divided by the factor, and fast ones stay.
    Yarn,
    /// All frequencies are divided by the factor. The model then needs fine-tuning.
    Linear,
    /// The base grows, so that the slowest frequency is divided by the factor and the fastest stays.
    Theta,
}

pub(super) type ProgressCallback = dyn Fn(u64, u64) -> Result<()> + Send + Sync;

/// The changes and choices of [`resize`](super::resize).
#[derive(Clone, Default)]
#[must_use]
pub struct Resize {
    pub(super) changes: Vec<(String, Change)>,
    pub(super) fill: Option<FillRule>,
    pub(super) seed: u64,
    pub(super) rope: Option<Rope>,
    pub(super) kept_labels: Option<Vec<String>>,
    pub(super) added_labels: Vec<String>,
    pub(crate) map: Option<AxisMap>,
    pub(super) ranking: Option<Ranking>,
    pub(super) top_k: Option<usize>,
    pub(super) dry_run: bool,
    pub(super) headers_only: bool,
    pub(super) force: bool,
    pub(super) cut_tokens: bool,
    pub(super) progress: Option<Arc<ProgressCallback>>,
}

impl Resize {
    /// No changes yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes an axis. Each may have one change, and [`Change::Insert`] and [`Change::MultipleOf`] besides.
    pub fn axis(mut self, name: &str, change: Change) -> Self {
        self.changes.push((name.into(), change));
        self
    }

    /// Fills all new entries in one way. Without it, each axis of a known model grows so that
    /// the outputs stay as they were, and a saved tree grows with the mean.
    pub fn fill(mut self, fill: FillRule) -> Self {
        self.fill = Some(fill);
        self
    }

    /// Chooses the units of MLPs, heads and experts that stay where those axes shrink, in place of the first ones.
    pub fn by(mut self, ranking: Ranking) -> Self {
        self.ranking = Some(ranking);
        self
    }

    /// Sets how many experts each token is routed to.
    pub fn top_k(mut self, experts: usize) -> Self {
        self.top_k = Some(experts);
        self
    }

    /// Seeds the noise. It is 0 unless set, so the same request gives the same bytes.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Scales the rotary position embeddings to the new size of `position`, which must grow.
    pub fn rope(mut self, scaling: Rope) -> Self {
        self.rope = Some(scaling);
        self
    }

    /// Keeps a classifier's labels with these names, in this order.
    pub fn keep_labels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.kept_labels.get_or_insert_default().extend(names.into_iter().map(Into::into));
        self
    }

    /// Gives a classifier new labels with these names, after those that it keeps.
    pub fn add_labels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.added_labels.extend(names.into_iter().map(Into::into));
        self
    }

    /// Names the axes by `map`, in place of a built-in one.
    pub fn map(mut self, map: AxisMap) -> Self {
        self.map = Some(map);
        self
    }

    /// Makes all checks and the report, and writes nothing.
    pub fn dry_run(mut self) -> Self {
        self.dry_run = true;
        self
    }

    /// As [`dry_run`](Self::dry_run), and reads no weights either, so it suits a checkpoint of which only the headers
    /// have been fetched. The warnings are then graded without them.
    #[doc(hidden)]
    pub fn headers_only(mut self) -> Self {
        self.headers_only = true;
        self.dry_run()
    }

    /// Replaces an earlier checkpoint at the output. Nothing else is ever replaced.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Allows cutting or renumbering tokens that the tokenizer or the config uses.
    pub fn cut_tokens(mut self) -> Self {
        self.cut_tokens = true;
        self
    }

    /// Calls `report` while writing, from any thread, with the bytes done and their total. An
    /// error from it stops the resize, and nothing is left.
    pub fn on_progress(mut self, report: impl Fn(u64, u64) -> Result<()> + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for Resize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { changes, fill, seed, .. } = self;
        f.debug_struct("Resize")
            .field("changes", changes)
            .field("fill", fill)
            .field("seed", seed)
            .finish_non_exhaustive()
    }
}
