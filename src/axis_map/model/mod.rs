//! An opened checkpoint with named axes. The names come from its own metadata or from an axis map.

mod mapped;
mod quantized;
mod resizable;
mod saved;
mod stated;
mod tensor;
mod unmapped;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub(crate) use tensor::{Encoding, Tensor};

use super::axis_rule::AxisRule;
use super::formula::Formula;
use super::library::FIRST_RELEASE;
use super::map::AxisMap;
use super::pattern::is_in_layer;
use super::rules::{AxisSizes, FormulaInputs, Rules};
use crate::axis::Axis;
use crate::axis_map::axis_rule::Role;
use crate::error::{Error, Result, bail};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::folder::contents::is_adapter;
use crate::store::header::StoredTensor;
use crate::store::json::JsonFile;
use crate::store::native::TreeMetadata;
use crate::store::output::parent;
use crate::store::text::{Plain, quoted, some};
use crate::store::weights::Weights;

/// Where the names of the axes came from.
#[derive(Debug)]
pub(crate) enum Naming {
    /// The checkpoint is a saved tree.
    Saved(TreeMetadata),
    /// An axis map. If it `is_binding`, a mismatch with the checkpoint is an error. Otherwise it is a built-in map that
    /// the first release lacked, and a mismatch falls back to [`Sizes`](Self::Sizes).
    Map { is_binding: bool },
    /// There is no map. Dimensions that equal the config's vocabulary size are assumed to be `vocab`.
    Sizes,
}

/// An opened checkpoint. Only its headers and config have been read.
#[derive(Debug)]
pub(crate) struct Model {
    pub weights: Weights,
    /// The `config.json` in the folder, or next to the weights file.
    pub config: Option<JsonFile>,
    /// The parsed config. It is empty if there is no config file.
    pub settings: ModelConfig,
    pub naming: Naming,
    pub map: Rules,
    /// Why the built-in map for the model's type was dropped, if it was.
    pub map_mismatch: Option<String>,
    /// The size of each axis, from the config or the tensors, including reserved entries.
    pub sizes: AxisSizes,
    /// The axes for which the config lists different sizes for different layers.
    pub uneven: BTreeSet<String>,
    /// The tensors that a rule describes.
    pub tensors: Vec<Tensor>,
    /// The tensors that no rule describes.
    pub unknown: Vec<StoredTensor>,
}

impl Model {
    /// Reads the headers and the config, and checks them against each other. Without a `map`, it uses the built-in one
    /// for the config's `model_type`.
    pub fn open(path: &Path, map: Option<&AxisMap>) -> Result<Self> {
        Self::named(Self::unnamed(path)?, map)
    }

    /// The second half of [`open`](Self::open): names the axes of an [unnamed](Self::unnamed) model, whose weights may
    /// have been amended in between.
    pub fn named(mut model: Self, map: Option<&AxisMap>) -> Result<Self> {
        model.unknown = model.weights.tensors().cloned().collect();
        let rules = |map: &AxisMap| map.rules(&model.settings);
        if let Some(description) = TreeMetadata::of(&model.weights)? {
            model.map = map.map(rules).transpose()?.flatten().unwrap_or_default();
            model.name_as_saved(description)?;
            return Ok(model);
        }
        let model_type = model.settings.model_type(&ConfigScope::default()).filter(|_| map.is_none());
        let built_in = model_type.map(AxisMap::named).transpose()?.flatten();
        let Some(rules) = map.or(built_in.as_ref()).map(rules).transpose()?.flatten() else {
            model.name_by_size();
            return Ok(model);
        };
        let is_binding = model_type.is_none_or(|name| FIRST_RELEASE.contains(&name));
        (model.map, model.naming) = (rules, Naming::Map { is_binding });
        match model.name_by_map() {
            named if is_binding => named?,
            named => named
                .and_then(|()| model.check_knows_layers())
                .unwrap_or_else(|map_mismatch| model.drop_map(&map_mismatch)),
        }
        Ok(model)
    }

    /// Prepares for a change of only the vocabulary, which also works without a map. An optional built-in map is
    /// dropped if it misses a tensor that may have the vocabulary axis, such as an extra output head.
    pub fn for_vocabulary_alone(mut self) -> Self {
        let vocab = self.map.main_axis(Role::Vocab);
        if let (Naming::Map { is_binding: false }, Some(&size)) = (&self.naming, self.sizes.get(vocab))
            && let Err(error) = self.check_unknown(vocab, size)
            && error.remedy().is_some()
        {
            self.drop_map(&error);
        }
        self
    }

    /// Fails if the map matches none of the layers' tensors. A model with custom code can use one of transformers'
    /// model types, yet name its tensors differently.
    fn check_knows_layers(&self) -> Result<()> {
        let is_unexplained =
            |stored: &&StoredTensor| is_in_layer(&stored.entry.name) && !self.map.is_copied(&stored.entry.name);
        let knows_none = self.tensors.iter().all(|tensor| !is_in_layer(tensor.name()));
        match self.unknown.iter().find(is_unexplained).filter(|_| knows_none) {
            Some(stored) => bail!(
                Checkpoint,
                "it matches none of the tensors in the layers, such as {}",
                quoted(&stored.entry.name)
            ),
            None => Ok(()),
        }
    }

    /// Continues as if the model's type had no built-in map, and records the reason.
    fn drop_map(&mut self, map_mismatch: &Error) {
        self.map_mismatch =
            Some(format!("the built-in axis map {} does not fit ({map_mismatch})", quoted(&self.map.name)));
        (self.naming, self.map, self.sizes, self.uneven) =
            (Naming::Sizes, Rules::default(), AxisSizes::new(), BTreeSet::new());
        (self.tensors, self.unknown) = (Vec::new(), self.weights.tensors().cloned().collect());
        self.name_by_size();
    }

    /// Opens a checkpoint without naming any axes, so that all its tensors are unknown.
    pub fn unnamed(path: &Path) -> Result<Self> {
        let weights = Weights::open(path)?;
        // Ignore a config next to a file with an unusual name, since the two may be unrelated. Also ignore one next to
        // an adapter, since it describes the base model.
        let has_usual_name = ["model.safetensors", "pytorch_model.bin"].iter().any(|name| path.ends_with(name));
        let belongs = (weights.is_folder || has_usual_name) && !is_adapter(&weights);
        let config = if weights.is_folder { &weights.path } else { parent(path) }.join(CONFIG);
        let config = (belongs && config.symlink_metadata().is_ok()).then(|| JsonFile::read(&config)).transpose()?;
        Ok(Self {
            unknown: weights.tensors().cloned().collect(),
            weights,
            settings: config.as_ref().map(ModelConfig::of).unwrap_or_default(),
            config,
            naming: Naming::Sizes,
            map: Rules::default(),
            map_mismatch: None,
            sizes: AxisSizes::new(),
            uneven: BTreeSet::new(),
            tensors: Vec::new(),
        })
    }

    /// The folder of the config and the other side files.
    pub fn folder(&self) -> PathBuf {
        if self.weights.is_folder { self.weights.path.clone() } else { parent(&self.weights.path).into() }
    }

    /// The inputs for evaluating the map's formulas on this model.
    pub fn formula_inputs(&self) -> FormulaInputs<'_> {
        FormulaInputs { rules: &self.map, config: &self.settings, sizes: &self.sizes }
    }

    /// Evaluates one of an axis's formulas to a count. An absent formula gives 0.
    fn count(&self, axis: &str, formula: fn(&AxisRule) -> &Option<Formula>) -> usize {
        self.map.axis(axis).and_then(|rule| self.formula_inputs().size(formula(rule).as_ref()?)).unwrap_or(0)
    }

    /// How many leading entries of an axis are not usable, such as RoBERTa's first two positions.
    pub fn reserved(&self, axis: &str) -> usize {
        self.count(axis, |rule| &rule.reserved).min(self.sizes.get(axis).copied().unwrap_or(0))
    }

    /// How many extra layers may be stored after those that the config counts, as for multi-token prediction.
    pub fn trailing(&self, axis: &str) -> usize {
        self.count(axis, |rule| &rule.trailing)
    }

    /// Whether an axis is a stack: its entries are separate modules, numbered in the tensor names.
    pub fn is_stack(&self, axis: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.stacks.iter().any(|stack| stack.name() == axis))
    }

    /// Every occurrence of an axis, with where it occurs: first in tensors, and then only in the metadata or the
    /// config.
    fn occurrences(&self) -> impl Iterator<Item = (Axis, &str)> {
        let in_tensors = self.tensors.iter().flat_map(|tensor| {
            tensor.stacks.iter().copied().chain(tensor.axes()).map(move |axis| (axis, tensor.name()))
        });
        let recorded = if let Naming::Saved(description) = &self.naming { Some(&description.sizes) } else { None };
        let fields = recorded.into_iter().flatten().map(|(path, (name, size))| (Axis::new(name, *size), path.as_str()));
        let stated = self.sizes.iter().filter(|(name, _)| {
            let named = |tensor: &Tensor| tensor.is_quantized() && tensor.rule.has(name);
            self.map.axis(name).is_some_and(|rule| rule.config_only) || self.tensors.iter().any(named)
        });
        let stated = stated.map(|(name, &size)| (Axis::new(name, size), CONFIG));
        in_tensors.chain(fields).chain(stated)
    }

    /// The axes with their usable sizes, in the map's order. In a saved tree, one name can occur with two sizes.
    pub fn axes(&self) -> Vec<Axis> {
        let mut seen = std::collections::HashSet::new();
        let mut axes: Vec<Axis> = self.occurrences().map(|(axis, _)| axis).filter(|&axis| seen.insert(axis)).collect();
        axes.retain(|axis| self.map.axis(axis.name()).is_none_or(|rule| rule.same_as.is_none()));
        axes.sort_by_key(|axis| self.map.axes.iter().position(|(declared, _)| declared == axis.name()));
        axes.into_iter().map(|axis| axis.name.sized(axis.size.saturating_sub(self.reserved(axis.name())))).collect()
    }

    /// The stored size of an axis, or `None` if the checkpoint does not have it. Fails if it occurs with two sizes.
    pub fn size(&self, name: &str) -> Result<Option<usize>> {
        let mut places = self.occurrences().filter(|(axis, _)| axis.name() == name);
        let Some((first, place)) = places.next() else { return Ok(None) };
        match places.find(|(axis, _)| *axis != first) {
            Some((other, there)) => bail!(
                Axis,
                "the axis has two different sizes: {} has {other}, but {} has {first}",
                quoted(there),
                quoted(place)
            ),
            None => Ok(Some(first.size)),
        }
    }

    /// As [`size`](Self::size), but a missing axis is an error that explains why it is missing.
    pub fn required_size(&self, name: &str) -> Result<usize> {
        if let Some(size) = self.size(name)? {
            return Ok(size);
        }
        if matches!(self.naming, Naming::Sizes) {
            return Err(self.why_unnamed(name));
        }
        self.check_not_nested(name)?;
        if let Some(key) =
            self.map.axis(name).filter(|_| self.uneven.contains(name)).and_then(|rule| self.stated_key(rule))
        {
            bail!(
                Axis,
                "{} has no single size: the config field {} lists different ones for different layers",
                quoted(name),
                quoted(key)
            );
        }
        let axes = self.axes();
        let known = crate::error::list(axes.iter().map(|axis| Plain(axis.name())));
        let unknown = match &self.unknown[..] {
            [] => String::new(),
            unknown => {
                format!(
                    "; the axis map does not describe {}",
                    some(unknown.iter().map(|stored| quoted(&stored.entry.name)))
                )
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
