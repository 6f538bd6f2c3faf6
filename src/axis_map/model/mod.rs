//! A checkpoint whose tensors have named axes, from its own metadata or from an axis map.

mod doubt;
mod mapped;
mod quantized;
mod saved;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::axis::Axis;
use crate::axis_map::{AxisMap, Rule};
use crate::error::{Result, bail, ensure};
use crate::folder::CONFIG;
use crate::folder::contents::is_adapter;
use crate::store::header::Stored;
use crate::store::json::{JsonFile, whole};
use crate::store::native::Description;
use crate::store::output::parent;
use crate::store::text::{Plain, quoted, some};
use crate::store::weights::Weights;

/// A stored tensor that a rule describes.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub stored: Stored,
    pub rule: Arc<Rule>,
    /// The stacks that it lies in, outermost first.
    pub stacks: Vec<Axis>,
    /// Its layer in each of them.
    pub layers: Vec<usize>,
    /// The factors of each dimension, slowest first. One with no name has the name "". The values of
    /// a quantized tensor are not laid out by its axes, so it has `None`.
    pub dims: Option<Vec<Vec<Axis>>>,
}

impl Tensor {
    pub fn name(&self) -> &str {
        &self.stored.entry.name
    }

    /// The factors of all dimensions: the shape of the same bytes with nothing fused.
    pub fn factors(&self) -> impl Iterator<Item = Axis> + '_ {
        self.dims.iter().flatten().flatten().copied()
    }

    /// The name of this tensor in other layers, with the prefix and the ending that it has here.
    pub fn name_in(&self, layers: &[usize]) -> String {
        self.name_with(layers.iter().map(usize::to_string))
    }

    /// The name with placeholders for the layers.
    pub fn folded_name(&self) -> String {
        self.name_with(self.stacks.iter().map(|stack| format!("{{{}}}", stack.name())))
    }

    fn name_with(&self, layers: impl Iterator<Item = String>) -> String {
        let mut parts: Vec<String> = self.name().split('.').map(String::from).collect();
        for (from_end, layer) in self.rule.pattern.placeholders_from_end().zip(layers) {
            if let Some(part) = parts.iter_mut().nth_back(from_end) {
                *part = layer;
            }
        }
        parts.join(".")
    }
}

/// Where the names of the axes came from.
#[derive(Debug)]
pub(crate) enum Naming {
    /// The checkpoint is a saved tree.
    Saved(Description),
    Map,
    /// There is no map. Dimensions of the config's vocabulary size are taken for `vocab`.
    Sizes,
}

/// An open checkpoint.
#[derive(Debug)]
pub(crate) struct Model {
    pub weights: Weights,
    /// The config in the folder, or beside the file.
    pub config: Option<JsonFile>,
    pub naming: Naming,
    pub map: AxisMap,
    /// The sizes that the config states or the tensors show, reserved entries included.
    pub sizes: BTreeMap<String, usize>,
    pub tensors: Vec<Tensor>,
    /// The tensors that no rule describes.
    pub unknown: Vec<Stored>,
}

impl Model {
    /// Reads the headers and the config, and checks them against each other. With no `map` given,
    /// the built-in one for the config's `model_type` is used.
    pub fn open(path: &Path, map: Option<&AxisMap>) -> Result<Self> {
        let mut model = Self::unnamed(path)?;
        let model_type = model.config.as_ref().and_then(|config| config.get::<String>(&["model_type"]));
        if let Some(description) = Description::of(&model.weights)? {
            model.map = map.cloned().unwrap_or_default();
            model.name_as_saved(description)?;
        } else if let Some(map) = map.cloned().or_else(|| AxisMap::builtin(&model_type?).ok()) {
            (model.map, model.naming) = (map, Naming::Map);
            model.name_by_map()?;
        } else {
            model.name_by_size()?;
        }
        Ok(model)
    }

    /// The checkpoint with all its tensors unknown.
    pub fn unnamed(path: &Path) -> Result<Self> {
        let weights = Weights::open(path)?;
        // A file of another name need have nothing to do with a config that lies beside it.
        // The one beside an adapter is its base model's.
        let belongs = (weights.is_folder || path.ends_with("model.safetensors")) && !is_adapter(&weights);
        let config = if weights.is_folder { &weights.path } else { parent(path) }.join(CONFIG);
        let config = (belongs && config.symlink_metadata().is_ok()).then(|| JsonFile::read(&config)).transpose()?;
        let (unknown, sizes) = (weights.tensors().cloned().collect(), BTreeMap::new());
        Ok(Self {
            weights,
            config,
            naming: Naming::Sizes,
            map: AxisMap::default(),
            sizes,
            tensors: Vec::new(),
            unknown,
        })
    }

    /// The folder of the config and the other side files.
    pub fn folder(&self) -> PathBuf {
        if self.weights.is_folder { self.weights.path.clone() } else { parent(&self.weights.path).into() }
    }

    /// The config's value under `key`, in which dots lead into objects.
    fn setting(&self, key: &str) -> Option<serde_json::Value> {
        self.config.as_ref()?.get(&key.split('.').collect::<Vec<_>>())
    }

    /// The config's number under `key`. A table's is its length.
    pub fn stated(&self, key: &str) -> Option<usize> {
        match self.setting(key)? {
            serde_json::Value::Object(table) => Some(table.len()),
            value => whole(&value),
        }
    }

    /// The value of a name in a formula, given the axes' `sizes`.
    pub fn term(&self, name: &str, sizes: &BTreeMap<String, usize>) -> Option<usize> {
        let default = || self.map.defaults.iter().find(|default| default.0 == name).map(|default| default.1);
        if self.map.axis(name).is_some() { sizes.get(name).copied() } else { self.stated(name).or_else(default) }
    }

    /// How many entries at the start of an axis are not for use, as RoBERTa's first two positions.
    pub fn reserved(&self, axis: &str) -> usize {
        let formula = self.map.axis(axis).and_then(|rule| rule.reserved.as_ref());
        let reserved = formula.and_then(|formula| formula.value(|name| self.term(name, &self.sizes)));
        reserved.unwrap_or(0).min(self.sizes.get(axis).copied().unwrap_or(0))
    }

    /// Each place that has an axis: tensors first, then what only the metadata or the config states.
    fn occurrences(&self) -> impl Iterator<Item = (Axis, &str)> {
        let in_tensors = self.tensors.iter().flat_map(|tensor| {
            tensor.stacks.iter().copied().chain(tensor.factors()).map(move |axis| (axis, tensor.name()))
        });
        let recorded = if let Naming::Saved(description) = &self.naming { Some(&description.sizes) } else { None };
        let fields = recorded.into_iter().flatten().map(|(path, (name, size))| (Axis::new(name, *size), path.as_str()));
        let stated = self.sizes.iter().filter(|(name, _)| {
            let named = |tensor: &Tensor| tensor.dims.is_none() && tensor.rule.has(name);
            self.map.axis(name).is_some_and(|rule| rule.config_only) || self.tensors.iter().any(named)
        });
        let stated = stated.map(|(name, &size)| (Axis::new(name, size), CONFIG));
        in_tensors.chain(fields).chain(stated).filter(|(axis, _)| !axis.name().is_empty())
    }

    /// The axes with their usable sizes, in the map's order. A saved tree may have a name twice.
    pub fn axes(&self) -> Vec<Axis> {
        let mut seen = std::collections::HashSet::new();
        let mut axes: Vec<Axis> = self.occurrences().map(|found| found.0).filter(|&axis| seen.insert(axis)).collect();
        axes.retain(|axis| self.map.axis(axis.name()).is_none_or(|rule| rule.same_as.is_none()));
        axes.sort_by_key(|axis| self.map.axes.iter().position(|own| own.0 == axis.name()));
        axes.into_iter().map(|axis| axis.name.sized(axis.size.saturating_sub(self.reserved(axis.name())))).collect()
    }

    /// The one stored size of an axis, or `None` if nothing has it.
    pub fn size(&self, name: &str) -> Result<Option<usize>> {
        let mut places = self.occurrences().filter(|(axis, _)| axis.name() == name);
        let Some((first, place)) = places.next() else { return Ok(None) };
        match places.find(|(axis, _)| *axis != first) {
            Some((other, there)) => bail!(Axis, "{} has {other}, but {} has {first}", quoted(there), quoted(place)),
            None => Ok(Some(first.size)),
        }
    }

    /// As [`size`](Self::size), for an axis that must be there.
    pub fn required_size(&self, name: &str) -> Result<usize> {
        if let Some(size) = self.size(name)? {
            return Ok(size);
        }
        ensure!(!matches!(self.naming, Naming::Sizes), Checkpoint, "{}", self.why_unnamed(name));
        let axes = self.axes();
        let known = crate::error::list(axes.iter().map(|axis| Plain(axis.name())));
        let unknown = match &self.unknown[..] {
            [] => String::new(),
            unknown => {
                format!("; the axis map does not know {}", some(unknown.iter().map(|own| quoted(&own.entry.name))))
            }
        };
        bail!(
            Axis,
            "no axis {}; the checkpoint has {}{unknown}",
            quoted(name),
            if axes.is_empty() { "none" } else { &known }
        )
    }
}
