//! Reads an adapter's tensors, and groups them by the module that they change.

use std::collections::BTreeMap;
use std::path::Path;

use super::settings::AdapterConfig;
use crate::error::{Result, bail, ensure};
use crate::folder::contents::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter};
use crate::store::header::{StoredTensor, array_type};
use crate::store::json::JsonFile;
use crate::store::output::parent;
use crate::store::text::{quoted, shown};
use crate::store::weights::Weights;

/// The segments that peft's wrapper modules add to tensor names.
const WRAPPERS: [&str; 5] = ["base_layer", "token_adapter", "modules_to_save", "original_module", "default"];

/// One LoRA: the weight gains `scale * B A`.
#[derive(Clone)]
pub(crate) struct Lora {
    /// `[rank, in, ...]`
    pub a: StoredTensor,
    /// `[out, rank, ...]`
    pub b: StoredTensor,
    pub bias: Option<StoredTensor>,
    /// DoRA's magnitude vector: the norm of the weights of each output feature.
    pub magnitude: Option<StoredTensor>,
    pub is_embedding: bool,
    pub rank: usize,
    pub scale: f64,
}

/// The changes that an adapter makes to one module's weight, other than replacing it.
#[derive(Clone, Default)]
pub(crate) struct AdaptedModule {
    pub lora: Option<Lora>,
    /// The ids from `trainable_token_indices`, and the trained rows for them.
    pub tokens: Option<(Vec<usize>, StoredTensor)>,
}

/// A full tensor of the model that is saved in the adapter. peft may save two versions of it.
#[derive(Default)]
pub(crate) struct SavedTensor {
    /// The trained copy from `modules_to_save`. It is not tied to any other tensor.
    pub copy: Option<StoredTensor>,
    /// The base model's tensor as it was during training, which may have been resized or trained in place.
    pub original: Option<StoredTensor>,
}

impl SavedTensor {
    /// The version that the model uses when the adapter is active.
    pub fn in_use(&self) -> Option<&StoredTensor> {
        self.copy.as_ref().or(self.original.as_ref())
    }
}

/// Everything that an adapter has for one tensor of the model.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdaptedTensor<'a> {
    /// A replacement for the base model's tensor.
    pub saved: Option<&'a SavedTensor>,
    /// For a weight, the changes to apply after any replacement.
    pub module: Option<&'a AdaptedModule>,
    /// For a bias, the LoRA bias to add, and its scale.
    pub added_bias: Option<(&'a StoredTensor, f64)>,
}

/// An opened adapter. Module and tensor names are those of the model that it was trained on.
pub(crate) struct Adapter {
    pub weights: Weights,
    pub settings: AdapterConfig,
    pub modules: BTreeMap<String, AdaptedModule>,
    pub saved: BTreeMap<String, SavedTensor>,
}

impl Adapter {
    /// Opens an adapter, given its folder or its weights file.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = if path.is_file() { parent(path) } else { path };
        // Prefer the adapter's own file, since the folder may also contain a full model.
        let files = [ADAPTER_WEIGHTS, "adapter_model.bin"].map(|name| folder.join(name));
        let weights =
            Weights::open(files.iter().find(|file| path.is_dir() && file.exists()).map_or(path, |file| file))?;
        let config = folder.join(ADAPTER_CONFIG);
        ensure!(
            config.exists() && (is_adapter(&weights) || !weights.is_folder),
            Checkpoint,
            "{} is not an adapter: expected a folder that contains `{ADAPTER_CONFIG}` and `{ADAPTER_WEIGHTS}`",
            shown(path)
        );
        let settings = AdapterConfig::read(JsonFile::read(&config)?).map_err(|error| error.context(shown(&config)))?;
        let mut adapter = Self { weights, settings, modules: BTreeMap::new(), saved: BTreeMap::new() };
        adapter.sort_tensors().map_err(|error| error.context(shown(path)))?;
        Ok(adapter)
    }

    pub fn folder(&self) -> &Path {
        if self.weights.is_folder { &self.weights.path } else { parent(&self.weights.path) }
    }

    pub fn loras(&self) -> impl Iterator<Item = (&str, &Lora)> {
        self.modules.iter().filter_map(|(name, module)| Some((name.as_str(), module.lora.as_ref()?)))
    }

    /// The model's tensors that the adapter changes, by name.
    pub fn targets(&self) -> BTreeMap<String, AdaptedTensor<'_>> {
        let mut targets: BTreeMap<String, AdaptedTensor> = BTreeMap::new();
        for (name, saved) in &self.saved {
            targets.entry(name.clone()).or_default().saved = Some(saved);
        }
        for (name, module) in &self.modules {
            targets.entry(format!("{name}.weight")).or_default().module = Some(module);
            if let Some(Lora { bias: Some(bias), scale, .. }) = &module.lora {
                targets.entry(format!("{name}.bias")).or_default().added_bias = Some((bias, *scale));
            }
        }
        targets
    }

    /// Sorts the stored tensors into `modules` and `saved`.
    fn sort_tensors(&mut self) -> Result<()> {
        let mut parts: BTreeMap<String, BTreeMap<String, StoredTensor>> = BTreeMap::new();
        for stored in self.weights.tensors() {
            let stored_name = &stored.entry.name;
            let has = |segment: &str| stored_name.split('.').any(|part| part == segment);
            let name = model_name(stored_name);
            match split_part(&name) {
                Some((module, part)) => {
                    let earlier = parts.entry(module.into()).or_default().insert(part.into(), stored.clone());
                    ensure!(earlier.is_none(), Checkpoint, "the adapter has two tensors for {}", quoted(&name));
                }
                None => {
                    let is_original = has("original_module") || has("base_layer");
                    let is_copy = has("modules_to_save") || (!is_original && self.settings.is_in_trained_copy(&name));
                    let saved = self.saved.entry(name).or_default();
                    *(if is_copy { &mut saved.copy } else { &mut saved.original }) = Some(stored.clone());
                }
            }
        }
        ensure!(
            !parts.is_empty(),
            Checkpoint,
            "the adapter has no LoRA tensors; expected names that end in `lora_A.weight`, for example"
        );
        for (name, parts) in parts {
            let module = self.module(&name, parts).map_err(|error| error.context(quoted(&name)))?;
            self.modules.insert(name, module);
        }
        Ok(())
    }

    /// Checks the LoRA tensors of the module `name` against each other and the config, and combines them.
    fn module(&self, name: &str, mut parts: BTreeMap<String, StoredTensor>) -> Result<AdaptedModule> {
        for (part, stored) in &parts {
            let (dtype, shape) = (stored.entry.dtype, &stored.entry.shape);
            ensure!(
                array_type(dtype).is_some_and(|dtype| dtype.is_float()) && !shape.contains(&0),
                Checkpoint,
                "{} is {dtype}{shape:?}, but a non-empty tensor of floats was expected; DeepSpeed ZeRO-3 saves empty \
                 tensors unless the weights are gathered first",
                quoted(part)
            );
        }
        let mut take = |names: &[&str]| names.iter().find_map(|name| parts.remove(*name));
        let mut module = AdaptedModule::default();
        if let Some(values) = take(&["trainable_tokens_delta"]) {
            let rows = self.settings.trained_tokens(name);
            let Some(rows) = rows.filter(|rows| matches!(values.entry.shape[..], [count, _] if count == rows.len()))
            else {
                bail!(
                    Checkpoint,
                    "the trained token rows have shape {:?}, but `trainable_token_indices` does not list one id for \
                     each row",
                    values.entry.shape
                );
            };
            module.tokens = Some((rows, values));
        }
        let (of_embedding, b) = (take(&["lora_embedding_A"]), take(&["lora_B.weight", "lora_embedding_B"]));
        let is_embedding = of_embedding.is_some();
        let a = of_embedding.or_else(|| take(&["lora_A.weight"]));
        let (bias, magnitude) =
            (take(&["lora_B.bias"]), take(&["lora_magnitude_vector", "lora_magnitude_vector.weight"]));
        if let Some(part) = parts.keys().next() {
            bail!(Checkpoint, "the tensor {} belongs to a variant of LoRA that is not supported", quoted(part));
        }
        let (a, b) = match (a, b) {
            (Some(a), Some(b)) => (a, b),
            (None, None) if module.tokens.is_some() => return Ok(module),
            _ => bail!(Checkpoint, "a LoRA needs both `lora_A` and `lora_B`, but at least one of them is missing"),
        };
        let (stated, shapes) = (self.settings.rank.of(name), [&a.entry.shape[..], &b.entry.shape]);
        let rank = match shapes {
            [&[rank, _, ..], &[_, same, ref rest @ ..]]
                if rank == same && rank as f64 == stated && rest.iter().all(|&size| size == 1) =>
            {
                rank
            }
            [a, b] => {
                bail!(
                    Checkpoint,
                    "the LoRA matrices have shapes {a:?} and {b:?}, but {ADAPTER_CONFIG} gives this module the rank \
                     {stated}"
                )
            }
        };
        ensure!(
            magnitude.is_some() == self.settings.is_set("use_dora"),
            Checkpoint,
            "`use_dora` in {ADAPTER_CONFIG} does not match the tensors: it must be true exactly if there is a \
             `lora_magnitude_vector`"
        );
        for vector in bias.iter().chain(&magnitude) {
            let (outputs, StoredTensor { entry, .. }) = (b.entry.shape[0], vector);
            let fits = entry.shape.iter().product::<usize>() == outputs;
            ensure!(
                fits,
                Checkpoint,
                "the LoRA has {outputs} output features, but {} has shape {:?}",
                quoted(&entry.name),
                entry.shape
            );
        }
        let scale = self.settings.alpha.of(name) / self.settings.divisor(stated);
        module.lora = Some(Lora { a, b, bias, magnitude, is_embedding, rank, scale });
        Ok(module)
    }
}

/// Strips peft's prefix and wrapper segments from a stored name, which leaves the model's name for the tensor.
pub(super) fn model_name(stored: &str) -> String {
    let name = stored.strip_prefix("base_model.model.").unwrap_or(stored);
    name.split('.').filter(|segment| !WRAPPERS.contains(segment)).collect::<Vec<_>>().join(".")
}

/// Splits a name such as `q_proj.lora_A.weight` into the module and the rest. Returns `None` for a tensor of the model
/// itself.
pub(super) fn split_part(name: &str) -> Option<(&str, &str)> {
    let end = name.find(".lora_").or_else(|| name.find(".trainable_tokens_"))?;
    Some((&name[..end], &name[end + 1..]))
}
