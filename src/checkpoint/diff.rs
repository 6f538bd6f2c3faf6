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

/// A tensor that both checkpoints have, with another type, shape or content.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The tensor in the first checkpoint.
    pub a: TensorSummary,
    /// The tensor in the second.
    pub b: TensorSummary,
    /// Whether the entries that both have, from the start of each axis, are the same bit for bit.
    pub shared_identical: bool,
}

/// An axis whose usable size differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AxisDifference {
    /// Its name.
    pub name: String,
    /// Its size in the first checkpoint, if it is there.
    pub a: Option<usize>,
    /// Its size in the second.
    pub b: Option<usize>,
}

/// What [`diff`] found. It prints as the command shows it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Difference {
    /// The axes that differ.
    pub axes: Vec<AxisDifference>,
    /// The tensors that differ.
    pub tensors: Vec<TensorDifference>,
    /// The number of tensors that do not.
    pub identical_tensors: usize,
    /// The tensors that only the first checkpoint has.
    pub only_in_a: Vec<String>,
    /// The tensors that only the second has.
    pub only_in_b: Vec<String>,
    /// The values that differ in configs and in the weights' metadata.
    pub settings: Vec<SettingChange>,
    /// The other side files that differ, or that only one has.
    pub files: Vec<String>,
}

impl Difference {
    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        let tensors = self.tensors.is_empty() && self.only_in_a.is_empty() && self.only_in_b.is_empty();
        tensors && self.axes.is_empty() && self.settings.is_empty() && self.files.is_empty()
    }

    /// Whether every entry of a tensor that both checkpoints have is the same in both.
    pub fn shared_identical(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.shared_identical)
    }
}

/// Compares two safetensors files or model folders, in bounded memory.
///
/// Tensors are paired by name, whichever shard they are in, and with or without a known model's prefix.
pub fn diff(a: impl AsRef<Path>, b: impl AsRef<Path>) -> Result<Difference> {
    let [a, b] = [open(a.as_ref())?, open(b.as_ref())?];
    let mut difference = Difference { axes: axes(&a, &b), ..Difference::default() };
    let mut others: HashMap<String, _> = listed(&b).map(|other| (other.0.name.clone(), other)).collect();
    for (own, stored) in listed(&a) {
        let prefixes = || a.map.prefixes().chain(b.map.prefixes());
        let bare = prefixes().filter_map(|prefix| own.name.strip_prefix(prefix.as_str()).map(String::from));
        let spellings = bare.chain(prefixes().map(|prefix| format!("{prefix}{}", own.name)));
        let mut names = [own.name.clone()].into_iter().chain(spellings.filter(|name| a.weights.get(name).is_none()));
        let found = names.find_map(|name| others.remove(&name));
        drop(names);
        let Some((other, other_stored)) = found else {
            difference.only_in_a.push(own.name);
            continue;
        };
        match same_where_both((&own, stored), (&other, other_stored))? {
            true if own.shape == other.shape => difference.identical_tensors += 1,
            shared_identical => difference.tensors.push(TensorDifference { a: own, b: other, shared_identical }),
        }
    }
    let names = b.weights.tensors().map(|stored| &stored.entry.name);
    difference.only_in_b = names.filter(|name| others.contains_key(*name)).cloned().collect();
    compare_settings("metadata", "", &metadata(&a), &metadata(&b), &mut difference.settings);
    if a.weights.is_folder && b.weights.is_folder {
        compare_side_files(&a, &b, &mut difference)?;
    }
    [a, b].iter().try_for_each(|model| model.weights.check_unchanged())?;
    Ok(difference)
}

/// A config that disagrees with its tensors is a good reason to compare, so it is no error here.
fn open(path: &Path) -> Result<Model> {
    Model::open(path, None).or_else(|error| {
        let model = Model::unnamed(path)?;
        crate::store::native::TreeMetadata::of(&model.weights).map(|_| model).or(Err(error))
    })
}

fn listed(model: &Model) -> impl Iterator<Item = (TensorSummary, &StoredTensor)> {
    summaries(model).into_iter().zip(model.weights.tensors())
}

fn axes(a: &Model, b: &Model) -> Vec<AxisDifference> {
    let (a, b) = (a.axes(), b.axes());
    let mut differing: Vec<AxisDifference> = Vec::new();
    for name in a.iter().chain(&b).filter(|axis| !(a.contains(axis) && b.contains(axis))).map(|axis| axis.name()) {
        let size = |own: &[Axis], other: &[Axis]| {
            own.iter().filter(|axis| axis.name() == name).min_by_key(|axis| other.contains(axis)).map(|axis| axis.size)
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

fn compare_settings(
    file: &str,
    above: &str,
    a: &Map<String, Value>,
    b: &Map<String, Value>,
    found: &mut Vec<SettingChange>,
) {
    for key in a.keys().chain(b.keys().filter(|key| !a.contains_key(*key))) {
        match (a.get(key), b.get(key)) {
            (Some(Value::Object(a)), Some(Value::Object(b))) => {
                compare_settings(file, &format!("{above}{key}."), a, b, found)
            }
            (old, new) if old != new => {
                let [old, new] = [old, new].map(|value| value.map(Value::to_string));
                found.push(SettingChange { file: file.into(), key: format!("{above}{key}"), old, new });
            }
            _ => {}
        }
    }
}

fn compare_side_files(a: &Model, b: &Model, difference: &mut Difference) -> Result<()> {
    let mut names = BTreeSet::new();
    for model in [a, b] {
        let files = files_under(&model.weights.path)?.0.into_iter();
        names.extend(files.filter(|name| !model.weights.has_file(name) && !is_other_weights(name)));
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
        let mut folded: BTreeMap<(&str, String), Vec<&str>> = BTreeMap::new();
        for TensorDifference { a, b, shared_identical } in &self.tensors {
            let how = match (a.ty() == b.ty(), shared_identical) {
                (true, _) => format!("{}, other values", a.ty()),
                (false, true) => format!("{} -> {}, shared part identical", a.ty(), b.ty()),
                (false, false) => format!("{} -> {}, shared part differs", a.ty(), b.ty()),
            };
            folded.entry((&a.folded, how)).or_default().push(&a.name);
        }
        lines.extend(folded.iter().map(|((pattern, how), names)| match names[..] {
            [only] => format!("{only}: {how}"),
            _ => format!("{pattern} ({} tensors): {how}", names.len()),
        }));
        for (what, names) in
            [("only in A", &self.only_in_a), ("only in B", &self.only_in_b), ("other files", &self.files)]
        {
            lines.extend((!names.is_empty()).then(|| format!("{what}: {}", some(names.iter().cloned()))));
        }
        lines.extend(self.settings.iter().map(SettingChange::to_string));
        let (same, both) = (self.identical_tensors, self.identical_tensors + self.tensors.len());
        lines.push(match self.shared_identical() {
            _ if self.is_empty() => "the checkpoints are identical".into(),
            _ if both == 0 => "no tensor is in both".into(),
            true => format!("{same} of {both} common tensors are identical, and the shared part is identical"),
            false => format!("{same} of {both} common tensors are identical, and the shared part differs"),
        });
        f.write_str(&lines.iter().map(|line| Plain(line).to_string()).collect::<Vec<_>>().join("\n"))
    }
}
