//! The request for a resize: the changes of axes, and the options.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::axis_map::{AxisMap, Filling};
use crate::error::Result;

/// A change to one axis. See the example of [`Resize`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Sets the size. Shrinking keeps the first entries.
    To(usize),
    /// Appends this many entries.
    Grow(usize),
    /// Drops this many entries from the end.
    Shrink(usize),
    /// Keeps these entries, in this order. Only layers may be repeated.
    Keep(Vec<Range<usize>>),
    /// Pads the axis to the next multiple of this number, after any other change to it.
    MultipleOf(usize),
    /// Keeps different entries in each layer. The keys are old layer numbers, and every layer must keep the same number
    /// of entries. This works for MLP units, attention heads and experts. The layer numbers of a second stack, such as
    /// a decoder, continue from those of the first.
    KeepPerLayer(BTreeMap<usize, Vec<Range<usize>>>),
    /// Inserts a new layer after each of these old layers, once for each time that it is listed. By default, the new
    /// layers leave the model's outputs unchanged.
    Insert(Vec<Range<usize>>),
}

/// How to choose which entries to keep when an axis shrinks. See [`Resize::by`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ranking {
    /// Keeps, in each layer, the entries with the largest norm of input weights times norm of output weights. The norm
    /// is the largest absolute value for MLP units, and the Euclidean norm for attention heads and experts.
    Magnitude,
}

/// How to initialize all new entries, overriding each axis's default. See [`Resize::fill`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FillRule {
    /// The mean of the old entries.
    Mean,
    /// Normal noise with the mean and standard deviation of the old entries, truncated at two standard deviations.
    Normal,
    /// Zeros.
    Zeros,
    /// Copies of the old entries, repeated in order from the first.
    Copy,
    /// Linear interpolation of the whole axis to its new size. The first and last entries keep their values.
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

/// How to scale rotary position embeddings to a longer context. The factor is the new length divided by the old length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rope {
    /// YaRN: low frequencies are divided by the factor, and high frequencies are unchanged.
    Yarn,
    /// All frequencies are divided by the factor. The model then needs fine-tuning.
    Linear,
    /// Raises the base (`rope_theta`), so that the lowest frequency is divided by the factor and the highest is
    /// unchanged.
    Theta,
}

pub(super) type ProgressCallback = dyn Fn(u64, u64) -> Result<()> + Send + Sync;

/// The changes and options for [`resize`](super::resize).
///
/// ```
/// use axtree::checkpoint::{Change, FillRule, Resize, Severity, load, resize, save};
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (source, output) = (folder.path().join("source"), folder.path().join("output"));
/// let table = NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("position", 3)])?;
/// save(&table, &source)?;
///
/// // Keep entries 2 and 0, and then pad with zeros to a multiple of 4.
/// let keep = Resize::new().axis("position", Change::Keep(vec![2..3, 0..1]));
/// resize(&source, &output, &keep.axis("position", Change::MultipleOf(4)).fill(FillRule::Zeros))?;
/// assert_eq!(load(&table, &output)?.to_vec::<f32>()?, [3.0, 1.0, 0.0, 0.0]);
///
/// // The output exists now, so replacing it needs `force`.
/// let stretch = Resize::new().axis("position", Change::To(5)).fill(FillRule::Interpolate).force();
/// let report = resize(&source, &output, &stretch.clone().dry_run())?;
/// assert_eq!((report.axes[0].old, report.axes[0].new), (3, 5));
/// assert_eq!(report.impacts[0].severity, Severity::Small);
/// resize(&source, &output, &stretch)?;
/// assert_eq!(load(&table, &output)?.to_vec::<f32>()?, [1.0, 1.5, 2.0, 2.5, 3.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// Some options need a transformers model with its `config.json`:
///
/// ```no_run
/// use axtree::checkpoint::{Change, Ranking, Resize, Rope, resize};
///
/// // Keep the 4 experts with the largest weights in each layer, and route each token to 2 of them.
/// resize("moe", "pruned", &Resize::new().axis("expert", Change::To(4)).by(Ranking::Magnitude).top_k(2))?;
///
/// resize("llama", "long", &Resize::new().axis("position", Change::To(32768)).rope(Rope::Yarn))?;
///
/// let labels = Resize::new().keep_labels(["negative", "positive"]).add_labels(["neutral"]);
/// assert_eq!(resize("classifier", "three-way", &labels)?.axes[0].new, 3);
/// # Ok::<(), axtree::Error>(())
/// ```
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
    /// An empty request, with the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes the axis `name`. An axis can have one change, plus any [`Change::Insert`] and one
    /// [`Change::MultipleOf`].
    pub fn axis(mut self, name: &str, change: Change) -> Self {
        self.changes.push((name.into(), change));
        self
    }

    /// Initializes all new entries with `fill`. By default, a model with an axis map gets the fills that leave its
    /// outputs unchanged where that is possible, and a saved tree gets the mean.
    pub fn fill(mut self, fill: FillRule) -> Self {
        self.fill = Some(fill);
        self
    }

    /// Chooses which MLP units, attention heads and experts to keep when those axes shrink. By default, the first ones
    /// are kept. See the second example of [`Resize`].
    pub fn by(mut self, ranking: Ranking) -> Self {
        self.ranking = Some(ranking);
        self
    }

    /// Sets how many experts each token is routed to. See the second example of [`Resize`].
    pub fn top_k(mut self, experts: usize) -> Self {
        self.top_k = Some(experts);
        self
    }

    /// Sets the seed for random fills. The default is 0, so the same request always gives the same bytes.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Scales the rotary position embeddings to the new size of `position`, which must grow in the same request. See
    /// the second example of [`Resize`].
    pub fn rope(mut self, scaling: Rope) -> Self {
        self.rope = Some(scaling);
        self
    }

    /// Keeps only the classifier labels with these names, in this order. See the second example of [`Resize`].
    pub fn keep_labels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.kept_labels.get_or_insert_default().extend(names.into_iter().map(Into::into));
        self
    }

    /// Adds classifier labels with these names, after the kept ones. See the second example of [`Resize`].
    pub fn add_labels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.added_labels.extend(names.into_iter().map(Into::into));
        self
    }

    /// Uses `map` to name the checkpoint's axes, instead of the built-in map for its model type.
    pub fn map(mut self, map: AxisMap) -> Self {
        self.map = Some(map);
        self
    }

    /// Runs the checks and returns the report, but writes nothing.
    pub fn dry_run(mut self) -> Self {
        self.dry_run = true;
        self
    }

    /// As [`dry_run`](Self::dry_run), but also reads no weights, so it works when only the headers of a checkpoint have
    /// been downloaded. The severities of warnings are then not estimated from the weights.
    #[doc(hidden)]
    pub fn headers_only(mut self) -> Self {
        self.headers_only = true;
        self.dry_run()
    }

    /// Allows replacing an earlier checkpoint at the output path. Anything other than a checkpoint is never replaced.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Allows cutting or renumbering tokens that the tokenizer or the config uses.
    pub fn cut_tokens(mut self) -> Self {
        self.cut_tokens = true;
        self
    }

    /// Calls `report` during writing, possibly from another thread, with the bytes written so far and their total. If
    /// it returns an error, the resize stops and leaves no output.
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
