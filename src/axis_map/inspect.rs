//! Describes a checkpoint from its headers, without reading any weights.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;

use super::axis_rule::Role;
use super::dimension::SizedFactor;
use super::folding::{Folding, NameSegment};
use super::map::AxisMap;
use super::model::{Encoding, Model, Naming, Tensor};
use super::pattern::layer_number;
use crate::axis::Axis;
use crate::error::Result;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::header::TensorHeader;
use crate::store::text::Plain;
use crate::tree::human_bytes;

/// The description of one stored tensor, in a [`Summary`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSummary {
    /// The tensor's name.
    pub name: String,
    /// The dtype as safetensors spells it, such as `BF16`.
    pub dtype: String,
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The named axes of each dimension, in row-major order. The list is empty if the dimension has no name, and has
    /// several axes if it is fused, as in `head * head_dim`. Axes that are concatenated in one dimension are not
    /// listed.
    pub axes: Vec<Vec<Axis>>,
    /// The size of the tensor's data, in bytes.
    pub bytes: u64,
    /// The name with placeholders instead of layer numbers.
    pub(crate) folded: String,
    /// The factors of each dimension, including unnamed ones and sums.
    pub(crate) dims: Vec<Vec<SizedFactor>>,
}

impl TensorSummary {
    pub(crate) fn new(entry: &TensorHeader, named: Option<&Tensor>) -> Self {
        let dims = match named.map(|tensor| &tensor.values) {
            Some(Encoding::Dense(dims)) => dims.clone(),
            _ => entry.shape.iter().map(|&size| vec![SizedFactor::Unnamed(size)]).collect(),
        };
        let axes = dims.iter().map(|factors| factors.iter().filter_map(SizedFactor::whole_axis).collect()).collect();
        let folded =
            named.filter(|tensor| !tensor.stacks.is_empty()).map_or_else(|| entry.name.clone(), Tensor::folded_name);
        let (name, dtype, shape) = (entry.name.clone(), entry.dtype.to_string(), entry.shape.clone());
        Self { name, dtype, shape, axes, bytes: entry.bytes().unwrap_or(0), folded, dims }
    }

    /// The dtype and the dimensions as text: `f32[embed=768, head*head_dim=768]`.
    pub(crate) fn ty(&self) -> String {
        let dimension = |factors: &Vec<SizedFactor>| match factors.iter().all(|factor| factor.axes().is_empty()) {
            true => SizedFactor::product(factors).to_string(),
            false => {
                format!(
                    "{}={}",
                    SizedFactor::spell(factors, "*", &|axis| axis.name().into()),
                    SizedFactor::product(factors)
                )
            }
        };
        format!("{}[{}]", self.dtype.to_lowercase(), crate::error::list(self.dims.iter().map(dimension)))
    }
}

/// The description of a checkpoint that [`inspect`] returns. It prints as a tree of the tensors, in which repeated
/// layers and experts are shown once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The config's `model_type`.
    pub model_type: Option<String>,
    /// A description of where the axis names come from, such as `an axis map (llama)`.
    pub named_by: String,
    /// The axes. Their sizes do not count reserved entries, such as RoBERTa's first two positions.
    pub axes: Vec<Axis>,
    /// The tensors, in the order of the files' headers.
    pub tensors: Vec<TensorSummary>,
    /// The names of the weight files.
    pub files: Vec<String>,
    /// The config, which [`draft_map`](Self::draft_map) needs.
    pub(super) settings: ModelConfig,
    /// Why the built-in map for the model type was not used, if it was not.
    map_mismatch: Option<String>,
    roles: HashMap<&'static str, Role>,
}

/// Describes a weights file or a model folder. Only the headers and the config are read.
///
/// A checkpoint from [`save`](crate::checkpoint::save) names its own axes. For any other, the names come from `map` if
/// it is given, and otherwise from the built-in map for the config's `model_type`.
///
/// ```
/// use axtree::prelude::*;
///
/// # let file = tempfile::NamedTempFile::new().unwrap();
/// # let path = file.path();
/// checkpoint::save(&NamedArray::ones([("vocab", 4)], DType::F32)?, path)?;
/// assert_eq!(checkpoint::inspect(path, None)?.axes, [Axis::new("vocab", 4)]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// - [`Io`](crate::ErrorKind::Io) if a file cannot be read.
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if a header or the config is damaged, or if the tensors' shapes
///   disagree with the config or the map.
pub fn inspect(source: impl AsRef<Path>, map: Option<&AxisMap>) -> Result<Summary> {
    let model = Model::open(source.as_ref(), map)?;
    let axes = model.axes();
    Ok(Summary {
        model_type: model.settings.model_type(&ConfigScope::default()).map(String::from),
        named_by: match model.naming {
            Naming::Saved(_) => "the checkpoint".into(),
            Naming::Map { .. } => format!("an axis map ({})", model.map.name),
            Naming::Sizes if model.tensors.is_empty() => "nothing".into(),
            Naming::Sizes => "the config's vocabulary size".into(),
        },
        roles: axes.iter().filter_map(|axis| Some((axis.name(), model.map.role(axis.name())?))).collect(),
        axes,
        tensors: summaries(&model),
        files: model.weights.shards.iter().map(|shard| shard.name.clone()).collect(),
        settings: model.settings,
        map_mismatch: model.map_mismatch,
    })
}

/// Describes every tensor of `model`, including those that no rule names.
pub(crate) fn summaries(model: &Model) -> Vec<TensorSummary> {
    let named: HashMap<&str, &Tensor> = model.tensors.iter().map(|tensor| (tensor.name(), tensor)).collect();
    let summary = |entry: &TensorHeader| TensorSummary::new(entry, named.get(entry.name.as_str()).copied());
    model.weights.tensors().map(|stored| summary(&stored.entry)).collect()
}

impl Summary {
    /// The role of an axis, if it is known: `layer` for `vision.layer`, for example. `docs/axis-maps.md` lists the
    /// roles.
    #[doc(hidden)]
    pub fn role(&self, axis: &str) -> Option<&str> {
        self.roles.get(axis).map(|role| role.name())
    }

    /// Groups the tensors that differ only in their layer and expert numbers. Returns each group's name, its first
    /// tensor and its size, sorted by name. Without a map, the stacks are guessed from the names and shapes.
    fn folded(&self) -> Vec<(String, &TensorSummary, usize)> {
        let (unnamed, named): (Vec<_>, Vec<_>) = self.tensors.iter().partition(|tensor| tensor.folded == tensor.name);
        let folding = Folding::of(unnamed.iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])));
        let segment = |part: &NameSegment<'_>| match *part {
            NameSegment::Text(text) => text.to_owned(),
            NameSegment::Stack(stack) if folding.stacks[stack].is_of_experts() => format!("{{{}}}", Role::Expert),
            NameSegment::Stack(stack) if folding.stacks[stack].is_nested() => "{index}".into(),
            NameSegment::Stack(_) => format!("{{{}}}", Role::Layer),
        };
        let guessed = folding.names.iter().map(|name| name.iter().map(segment).collect::<Vec<_>>().join("."));
        let mut groups: HashMap<(String, String), Vec<&TensorSummary>> = HashMap::new();
        for (name, tensor) in
            guessed.zip(unnamed).chain(named.into_iter().map(|tensor| (tensor.folded.clone(), tensor)))
        {
            groups.entry((name, tensor.ty())).or_default().push(tensor);
        }
        let mut rows = Vec::new();
        for ((folded, _), members) in groups {
            let name = if members.len() > 1 { folded } else { members[0].folded.clone() };
            rows.push((name, members[0], members.len()));
        }
        // Numeric segments sort as numbers, so that layer 10 comes after layer 9.
        rows.sort_by_cached_key(|(name, first, _)| {
            let segments: Vec<_> = name.split('.').map(|part| (layer_number(part), part.to_owned())).collect();
            (segments, first.name.clone())
        });
        rows
    }

    /// The three columns of each line of the printed tree: the indented name, the dtype and shape, and the size.
    fn lines(&self) -> Vec<[String; 3]> {
        let rows = self.folded();
        let paths: Vec<Vec<&str>> = rows.iter().map(|(name, ..)| name.split('.').collect()).collect();
        // The number of leading segments that two names share. The last segment of a name never counts.
        let shared =
            |a: &[&str], b: &[&str]| a.iter().zip(b).take_while(|(a, b)| a == b).count().min(a.len().min(b.len()) - 1);
        // `open` holds the depth, in segments, of each branch that encloses the current line.
        let (mut lines, mut open) = (Vec::new(), Vec::<usize>::new());
        let with_next: Vec<usize> = paths.windows(2).map(|pair| shared(&pair[0], &pair[1])).collect();
        for (row, (path, (_, tensor, count))) in paths.iter().zip(&rows).enumerate() {
            let common = row.checked_sub(1).map_or(0, |before| with_next[before]);
            open.retain(|&depth| depth <= common);
            // The depths at which the following rows branch off this one's path, deepest first. Each gets its own line.
            let mut forks = Vec::new();
            for &depth in with_next[row..].iter().take_while(|&&depth| depth > common) {
                forks.extend(forks.last().is_none_or(|&last| depth < last).then_some(depth));
            }
            for depth in forks.into_iter().rev().chain([path.len()]) {
                let label = format!(
                    "{}{}",
                    "  ".repeat(open.len()),
                    Plain(&path[open.last().copied().unwrap_or(0)..depth].join("."))
                );
                lines.push(match (depth == path.len(), count) {
                    (false, _) => [label, String::new(), String::new()],
                    (true, 1) => [label, Plain(&tensor.ty()).to_string(), human_bytes(tensor.bytes)],
                    (true, _) => {
                        [label, Plain(&tensor.ty()).to_string(), format!("{count} × {}", human_bytes(tensor.bytes))]
                    }
                });
                open.push(depth);
            }
        }
        lines
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        self.model_type.iter().try_for_each(|name| write!(f, "{}: ", Plain(name)))?;
        let (tensors, files) = (counted(self.tensors.len(), "tensor"), counted(self.files.len(), "file"));
        writeln!(f, "{tensors}, {} in {files}", human_bytes(self.tensors.iter().map(|tensor| tensor.bytes).sum()))?;
        // The language model's axes come first, and then a line for each other component.
        let mut components: BTreeMap<Option<&str>, Vec<Axis>> = BTreeMap::new();
        for &axis in &self.axes {
            components.entry(axis.name().rsplit_once('.').map(|(component, _)| component)).or_default().push(axis);
        }
        let axes: Vec<String> = components.values().map(|axes| Plain(&crate::error::list(axes)).to_string()).collect();
        match axes.is_empty() {
            true => writeln!(f, "no axes are named")?,
            false => writeln!(f, "axes, named by {}: {}", self.named_by, axes.join("\n  "))?,
        }
        self.map_mismatch.iter().try_for_each(|map_mismatch| writeln!(f, "{}", Plain(map_mismatch)))?;
        let lines = self.lines();
        // Cap the width, so that one very long name does not push the other columns off the screen.
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(64);
        let (first, second) = (width(0), width(1));
        lines.iter().try_for_each(|[label, ty, size]| {
            write!(f, "\n{}", format!("{label:first$}  {ty:second$}  {size}").trim_end())
        })
    }
}
