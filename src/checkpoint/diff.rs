//! Comparing two checkpoints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use super::overlap::{same_bytes, same_where_both};
use crate::axis::Axis;
use crate::axis_map::inspect::{TensorSummary, summaries};
use crate::axis_map::model::Model;
use crate::error::Result;
use crate::folder::files::{files_under, is_other_weights, watch};
use crate::store::header::StoredTensor;
use crate::store::json::JsonFile;
use crate::store::span::Span;
use crate::store::stamp::Watched;
use crate::store::text::{Plain, some};
use crate::surgery::SettingChange;

/// A tensor that is in both checkpoints, with a different dtype, shape or values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The tensor in the first checkpoint.
    pub a: TensorSummary,
    /// The tensor in the second checkpoint.
    pub b: TensorSummary,
    /// Whether the overlap of the two tensors, counted from the start of each axis, is the same bit for bit.
    pub shared_identical: bool,
}

/// An axis whose usable size differs between the checkpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisDifference {
    /// The name of the axis.
    pub name: String,
    /// Its size in the first checkpoint, or `None` if that checkpoint lacks the axis.
    pub a: Option<usize>,
    /// Its size in the second checkpoint.
    pub b: Option<usize>,
}

/// The result of [`diff`]. Its `Display` form is what `axtree diff` prints.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Difference {
    /// The axes that differ.
    pub axes: Vec<AxisDifference>,
    /// The tensors that differ.
    pub tensors: Vec<TensorDifference>,
    /// The number of tensors that are identical.
    pub identical_tensors: usize,
    /// The tensors that only the first checkpoint has.
    pub only_in_a: Vec<String>,
    /// The tensors that only the second checkpoint has.
    pub only_in_b: Vec<String>,
    /// The fields that differ in the configs and in the safetensors metadata.
    pub settings: Vec<SettingChange>,
    /// The other files beside the weights that differ, or that only one folder has.
    pub files: Vec<String>,
}

impl Difference {
    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        let same_tensors = self.tensors.is_empty() && self.only_in_a.is_empty() && self.only_in_b.is_empty();
        same_tensors && self.axes.is_empty() && self.settings.is_empty() && self.files.is_empty()
    }

    /// Whether all tensors that are in both checkpoints agree wherever they overlap, as they do after an axis has
    /// grown.
    pub fn shared_identical(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.shared_identical)
    }
}

/// Compares two safetensors files or model folders, in bounded memory.
///
/// Tensors are matched by name, regardless of which shard they are in. For a known model type, a name matches with or
/// without the model's prefix, such as `transformer.`.
///
/// ```
/// use axtree::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let [short, long] = ["short", "long"].map(|name| folder.path().join(format!("{name}.safetensors")));
/// checkpoint::save(&vec![NamedArray::from_slice(&[1.0f32, 2.0], [("vocab", 2)])?], &short)?;
/// checkpoint::save(&vec![NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("vocab", 3)])?], &long)?;
///
/// let difference = checkpoint::diff(&short, &long)?;
/// assert_eq!((difference.axes[0].a, difference.axes[0].b), (Some(2), Some(3)));
/// assert!(!difference.is_empty() && difference.shared_identical());
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// Differences are not errors. It fails with [`Io`](crate::ErrorKind::Io) if a file cannot be read or changes during
/// the comparison, and with [`Checkpoint`](crate::ErrorKind::Checkpoint) if a path holds no valid checkpoint.
pub fn diff(a: impl AsRef<Path>, b: impl AsRef<Path>) -> Result<Difference> {
    let [a, b] = [open(a.as_ref())?, open(b.as_ref())?];
    let mut difference = Difference { axes: axes(&a, &b), ..Difference::default() };
    let mut unmatched_in_b: HashMap<String, _> =
        tensors_with_summaries(&b).map(|(summary, stored)| (summary.name.clone(), (summary, stored))).collect();
    for (summary_a, stored_a) in tensors_with_summaries(&a) {
        let counterpart = spellings(&summary_a.name, &a, &b).find_map(|name| unmatched_in_b.remove(&name));
        let Some((summary_b, stored_b)) = counterpart else {
            difference.only_in_a.push(summary_a.name);
            continue;
        };
        let shared_identical = same_where_both((&summary_a, stored_a), (&summary_b, stored_b))?;
        if shared_identical && summary_a.shape == summary_b.shape {
            difference.identical_tensors += 1;
        } else {
            difference.tensors.push(TensorDifference { a: summary_a, b: summary_b, shared_identical });
        }
    }
    let names_in_b = b.weights.tensors().map(|stored| &stored.entry.name);
    difference.only_in_b = names_in_b.filter(|name| unmatched_in_b.contains_key(*name)).cloned().collect();
    compare_settings("metadata", "", &metadata(&a), &metadata(&b), &mut difference.settings);
    if a.weights.is_folder && b.weights.is_folder {
        compare_side_files(&a, &b, &mut difference)?;
    }
    [a, b].iter().try_for_each(|model| model.weights.check_unchanged())?;
    Ok(difference)
}

/// The names that the tensor `name` of `a` may have in `b`: the same name, or that name without or with a model prefix.
/// Names that another tensor of `a` has are excluded.
fn spellings<'a>(name: &'a str, a: &'a Model, b: &'a Model) -> impl Iterator<Item = String> {
    let prefixes = || a.map.prefixes().chain(b.map.prefixes());
    let without_prefix = prefixes().filter_map(|prefix| name.strip_prefix(prefix.as_str()).map(String::from));
    let with_prefix = prefixes().map(move |prefix| format!("{prefix}{name}"));
    let alternatives = without_prefix.chain(with_prefix).filter(|alternative| a.weights.get(alternative).is_none());
    std::iter::once(name.to_owned()).chain(alternatives)
}

/// Opens a model. A config that disagrees with the tensors is a good reason to run a diff, so it is not an error here:
/// the model is then opened without axis names.
fn open(path: &Path) -> Result<Model> {
    Model::open(path, None).or_else(|error| {
        let model = Model::unnamed(path)?;
        crate::store::native::TreeMetadata::of(&model.weights).map(|_| model).or(Err(error))
    })
}

fn tensors_with_summaries(model: &Model) -> impl Iterator<Item = (TensorSummary, &StoredTensor)> {
    summaries(model).into_iter().zip(model.weights.tensors())
}

/// The axes whose sizes differ, or that only one model has.
fn axes(a: &Model, b: &Model) -> Vec<AxisDifference> {
    let (a, b) = (a.axes(), b.axes());
    let mut differing: Vec<AxisDifference> = Vec::new();
    for name in a.iter().chain(&b).filter(|axis| !(a.contains(axis) && b.contains(axis))).map(|axis| axis.name()) {
        // A model may have several sizes under one name. Prefer one that the other model lacks.
        let size = |axes: &[Axis], compared_with: &[Axis]| {
            let named = axes.iter().filter(|axis| axis.name() == name);
            named.min_by_key(|axis| compared_with.contains(axis)).map(|axis| axis.size)
        };
        if differing.iter().all(|known| known.name != name) {
            differing.push(AxisDifference { name: name.into(), a: size(&a, &b), b: size(&b, &a) });
        }
    }
    differing
}

fn metadata(model: &Model) -> Map<String, Value> {
    model.weights.shards.iter().flat_map(|shard| shard.header.metadata.clone()).flatten().collect()
}

/// Adds the differences between two JSON objects to `changes`. `key_prefix` is the dotted path of the objects.
fn compare_settings(
    file: &str,
    key_prefix: &str,
    a: &Map<String, Value>,
    b: &Map<String, Value>,
    changes: &mut Vec<SettingChange>,
) {
    for key in a.keys().chain(b.keys().filter(|key| !a.contains_key(*key))) {
        match (a.get(key), b.get(key)) {
            (Some(Value::Object(a)), Some(Value::Object(b))) => {
                compare_settings(file, &format!("{key_prefix}{key}."), a, b, changes)
            }
            (old, new) if old != new => {
                let [old, new] = [old, new].map(|value| value.map(Value::to_string));
                changes.push(SettingChange { file: file.into(), key: format!("{key_prefix}{key}"), old, new });
            }
            _ => {}
        }
    }
}

fn compare_side_files(a: &Model, b: &Model, difference: &mut Difference) -> Result<()> {
    let mut names = BTreeSet::new();
    for model in [a, b] {
        let (files, _skipped) = files_under(&model.weights.path)?;
        names.extend(files.into_iter().filter(|name| !model.weights.has_file(name) && !is_other_weights(name)));
    }
    for name in names {
        let paths = [a, b].map(|model| model.weights.path.join(&name));
        let in_both = paths.iter().all(|path| path.is_file());
        if in_both {
            let files = [watch(&a.weights, &name)?, watch(&b.weights, &name)?];
            let is_same = same_bytes(&Span::open_watched(&files[0])?, &Span::open_watched(&files[1])?)?;
            files.iter().try_for_each(Watched::check)?;
            if is_same {
                continue;
            }
        }
        let settings = |path: &Path| JsonFile::read(path).ok()?.get::<Map<_, _>>(&[]);
        match name.ends_with("config.json").then(|| settings(&paths[0]).zip(settings(&paths[1]))).flatten() {
            Some((a, b)) if a != b => compare_settings(&name, "", &a, &b, &mut difference.settings),
            _ => difference.files.push(name),
        }
    }
    Ok(())
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |size: Option<usize>| size.map_or("(absent)".into(), |size| size.to_string());
        let mut lines: Vec<String> =
            self.axes.iter().map(|axis| format!("{}: {} -> {}", axis.name, size(axis.a), size(axis.b))).collect();
        // Tensors that differ in the same way in several layers share one line.
        let mut folded: BTreeMap<(&str, String), Vec<&str>> = BTreeMap::new();
        for TensorDifference { a, b, shared_identical } in &self.tensors {
            let change = match (a.ty() == b.ty(), shared_identical) {
                (true, _) => format!("{}, values differ", a.ty()),
                (false, true) => format!("{} -> {}, shared part identical", a.ty(), b.ty()),
                (false, false) => format!("{} -> {}, shared part differs", a.ty(), b.ty()),
            };
            folded.entry((&a.folded, change)).or_default().push(&a.name);
        }
        lines.extend(folded.iter().map(|((pattern, change), names)| match names[..] {
            [only] => format!("{only}: {change}"),
            _ => format!("{pattern} ({} tensors): {change}", names.len()),
        }));
        for (label, names) in
            [("only in A", &self.only_in_a), ("only in B", &self.only_in_b), ("other files that differ", &self.files)]
        {
            lines.extend((!names.is_empty()).then(|| format!("{label}: {}", some(names.iter().cloned()))));
        }
        lines.extend(self.settings.iter().map(SettingChange::to_string));
        let (same, both) = (self.identical_tensors, self.identical_tensors + self.tensors.len());
        lines.push(match self.shared_identical() {
            _ if self.is_empty() => "the checkpoints are identical".into(),
            _ if both == 0 => "the checkpoints have no tensor in common".into(),
            true => format!("{same} of {both} common tensors are identical, and the shared part is identical"),
            false => format!("{same} of {both} common tensors are identical, and the shared part differs"),
        });
        f.write_str(&lines.iter().map(|line| Plain(line).to_string()).collect::<Vec<_>>().join("\n"))
    }
}
