//! A checkpoint whose tensors have named axes, from its own metadata or from an axis map.

mod doubt;
mod mapped;
mod quantized;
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
    /// An axis map. One that `is_binding` is the only way to read the model. A newer built-in one adds to what can be
    /// done with no map.
    Map { is_binding: bool },
    /// There is no map. Dimensions of the config's vocabulary size are taken for `vocab`.
    Sizes,
}

/// An open checkpoint.
#[derive(Debug)]
pub(crate) struct Model {
    pub weights: Weights,
    /// The config in the folder, or beside the file.
    pub config: Option<JsonFile>,
    /// The config's values. With no config there are none.
    pub settings: ModelConfig,
    pub naming: Naming,
    pub map: Rules,
    /// Why the built-in map for the model's type is not used, if it is not.
    pub misfit: Option<String>,
    /// The sizes that the config states or the tensors show, reserved entries included.
    pub sizes: AxisSizes,
    /// The axes for which the config lists different sizes, layer by layer.
    pub uneven: BTreeSet<String>,
    pub tensors: Vec<Tensor>,
    /// The tensors that no rule describes.
    pub unknown: Vec<StoredTensor>,
}

impl Model {
    /// Reads the headers and the config, and checks them against each other. With no `map` given,
    /// the built-in one for the config's `model_type` is used.
    pub fn open(path: &Path, map: Option<&AxisMap>) -> Result<Self> {
        Self::named(Self::unnamed(path)?, map)
    }

    /// As [`open`](Self::open), for an [unnamed](Self::unnamed) model whose weights may have been amended.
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
            named => named.and_then(|()| model.check_knows_layers()).unwrap_or_else(|misfit| model.drop_map(&misfit)),
        }
        Ok(model)
    }

    /// For a change of the vocabulary alone. That needs no map, so a built-in one that is not binding gives way
    /// if it leaves a tensor in doubt, such as an extra output head.
    pub fn for_vocabulary_alone(mut self) -> Self {
        let vocab = self.map.main_axis(Role::Vocab);
        if let (Naming::Map { is_binding: false }, Some(&size)) = (&self.naming, self.sizes.get(vocab))
            && let Err(doubt) = self.check_unknown(vocab, size)
            && doubt.remedy().is_some()
        {
            self.drop_map(&doubt);
        }
        self
    }

    /// Models that bring their own code may share a type with transformers' and name their tensors otherwise.
    fn check_knows_layers(&self) -> Result<()> {
        let is_in_doubt =
            |stored: &&StoredTensor| is_in_layer(&stored.entry.name) && !self.map.is_copied(&stored.entry.name);
        let knows_none = self.tensors.iter().all(|tensor| !is_in_layer(tensor.name()));
        match self.unknown.iter().find(is_in_doubt).filter(|_| knows_none) {
            Some(stored) => bail!(Checkpoint, "it knows no tensor of a layer, such as {}", quoted(&stored.entry.name)),
            None => Ok(()),
        }
    }

    /// Goes on as if no map were built in for the model.
    fn drop_map(&mut self, misfit: &Error) {
        self.misfit = Some(format!("the built-in axis map {} does not fit ({misfit})", quoted(&self.map.name)));
        (self.naming, self.map, self.sizes, self.uneven) =
            (Naming::Sizes, Rules::default(), AxisSizes::new(), BTreeSet::new());
        (self.tensors, self.unknown) = (Vec::new(), self.weights.tensors().cloned().collect());
        self.name_by_size();
    }

    /// The checkpoint with all its tensors unknown.
    pub fn unnamed(path: &Path) -> Result<Self> {
        let weights = Weights::open(path)?;
        // A file of another name need have nothing to do with a config that lies beside it.
        // The one beside an adapter is its base model's.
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
            misfit: None,
            sizes: AxisSizes::new(),
            uneven: BTreeSet::new(),
            tensors: Vec::new(),
        })
    }

    /// The folder of the config and the other side files.
    pub fn folder(&self) -> PathBuf {
        if self.weights.is_folder { self.weights.path.clone() } else { parent(&self.weights.path).into() }
    }

    /// What the map's formulas read.
    pub fn facts(&self) -> FormulaInputs<'_> {
        FormulaInputs { rules: &self.map, config: &self.settings, sizes: &self.sizes }
    }

    fn count(&self, axis: &str, formula: fn(&AxisRule) -> &Option<Formula>) -> usize {
        self.map.axis(axis).and_then(|rule| self.facts().size(formula(rule).as_ref()?)).unwrap_or(0)
    }

    /// How many entries at the start of an axis are not for use, as RoBERTa's first two positions.
    pub fn reserved(&self, axis: &str) -> usize {
        self.count(axis, |rule| &rule.reserved).min(self.sizes.get(axis).copied().unwrap_or(0))
    }

    /// How many layers may be stored after those that a stack's size counts.
    pub fn trailing(&self, axis: &str) -> usize {
        self.count(axis, |rule| &rule.trailing)
    }

    /// Whether the entries of an axis are numbered in tensors' names.
    pub fn is_stack(&self, axis: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.stacks.iter().any(|stack| stack.name() == axis))
    }

    /// Each place that has an axis: tensors first, then what only the metadata or the config states.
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
        if matches!(self.naming, Naming::Sizes) {
            return Err(self.why_unnamed(name));
        }
        self.check_not_nested(name)?;
        if let Some(key) =
            self.map.axis(name).filter(|_| self.uneven.contains(name)).and_then(|rule| self.stated_key(rule))
        {
            bail!(Axis, "{} has no one size: {} lists different ones for the layers", quoted(name), quoted(key));
        }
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
