//! Reads and checks an adapter's `adapter_config.json`.

use regex_lite::Regex;
use serde_json::Value;

use crate::axis_map::formula::is_true;
use crate::error::{Result, bail, ensure, err};
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::json::{JsonFile, whole};
use crate::store::text::{Plain, quoted};

/// The keys that we read, or that do not affect what a trained adapter computes.
const KNOWN: &str = "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode r \
                     lora_alpha lora_dropout lora_bias bias rank_pattern alpha_pattern use_rslora use_dora \
                     fan_in_fan_out target_modules exclude_modules modules_to_save layers_to_transform layers_pattern \
                     init_lora_weights trainable_token_indices ensure_weight_tying modules_to_tie \
                     target_modules_to_tie eva_config runtime_config megatron_config megatron_core qalora_group_size";
/// Keys that select a variant of LoRA that cannot be merged into the published base model as `W + B A`.
const VARIANTS: [(&str, &str); 6] = [
    ("alora_invocation_tokens", "an activated LoRA (aLoRA), which acts only on some tokens"),
    ("layer_replication", "a LoRA that repeats layers of the base model"),
    ("target_parameters", "a LoRA on parameters instead of modules, such as fused experts"),
    ("use_qalora", "a QA-LoRA"),
    ("use_bdlora", "a block-diagonal LoRA"),
    ("arrow_config", "an Arrow mixture of LoRAs"),
];
/// The values of `init_lora_weights` that leave the base model's weights unchanged.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MAX_PATTERNS: usize = 10_000;

/// A number that can differ by module. The first pattern that matches a module's name gives its value.
pub(crate) struct PerModuleValue {
    pub default: f64,
    pub patterns: Vec<ModulePattern>,
}

/// One entry of `rank_pattern` or `alpha_pattern`.
pub(crate) struct ModulePattern {
    pub text: String,
    pub regex: Regex,
    pub value: f64,
}

impl PerModuleValue {
    fn read(config: &ModelConfig, default_key: &str, table_key: &str) -> Result<Self> {
        let number = |value: &Value, key: &str| {
            value.as_f64().ok_or_else(|| {
                err!(Checkpoint, "{} must be a number, but is {}", quoted(key), Plain(&value.to_string()))
            })
        };
        // peft's default is 8 for both `r` and `lora_alpha`.
        let default = config.stated(default_key).map_or(Ok(8.0), |value| number(value, default_key))?;
        let mut read = Self { default, patterns: Vec::new() };
        for (pattern, value) in config.object(&ConfigScope::default().inner(table_key)).into_iter().flatten() {
            ensure!(
                read.patterns.len() < MAX_PATTERNS,
                Checkpoint,
                "`{table_key}` has more entries than the limit, {MAX_PATTERNS}"
            );
            read.patterns.push(ModulePattern {
                text: pattern.clone(),
                regex: matcher(pattern)?,
                value: number(value, pattern)?,
            });
        }
        Ok(read)
    }

    pub fn of(&self, module: &str) -> f64 {
        self.patterns
            .iter()
            .find(|pattern| pattern.regex.is_match(module))
            .map_or(self.default, |pattern| pattern.value)
    }
}

/// Compiles a module pattern. As in peft, it must match whole segments at the end of a name.
pub(super) fn matcher(pattern: &str) -> Result<Regex> {
    Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|cause| {
        err!(Checkpoint, "the pattern {} is not a supported regular expression: {cause}", quoted(pattern))
    })
}

/// The contents of `adapter_config.json`.
pub(crate) struct AdapterConfig {
    pub file: JsonFile,
    pub config: ModelConfig,
    pub rank: PerModuleValue,
    pub alpha: PerModuleValue,
    /// The keys that are set but that this version does not know.
    pub unknown: Vec<String>,
}

impl AdapterConfig {
    /// Parses the config. Fails for every method other than LoRA and DoRA.
    pub fn read(file: JsonFile) -> Result<Self> {
        let config = ModelConfig::of(&file);
        match config.get("peft_type").and_then(Value::as_str) {
            Some("LORA") => {}
            Some(method) => {
                bail!(Checkpoint, "this adapter has `peft_type` {}, but only `LORA` is supported", quoted(method))
            }
            None => bail!(Checkpoint, "`peft_type` is missing; expected `LORA`"),
        }
        if let Some(method) = config.get("init_lora_weights").and_then(Value::as_str) {
            ensure!(
                PLAIN_INITIALIZATIONS.contains(&method.to_lowercase().as_str()),
                Checkpoint,
                "this adapter was initialized with {}, which is not supported because it may also change the base \
                 model's weights; save it from peft as a plain LoRA, using `path_initial_model_for_weight_conversion`",
                quoted(method)
            );
        }
        let mut unknown = Vec::new();
        for (key, value) in config.object(&ConfigScope::default()).into_iter().flatten() {
            if !is_true(value) || KNOWN.split_whitespace().any(|known| known == key) {
                continue;
            }
            let variant = VARIANTS.iter().find(|(name, _)| name == key).map(|&(_, description)| description);
            // peft names the keys that turn on a variant like this, so an unknown one is not safe to ignore.
            let is_variant = key.starts_with("use_") || key.ends_with("_config");
            match variant.or(is_variant.then_some("a variant of LoRA")) {
                Some(description) => {
                    bail!(
                        Checkpoint,
                        "{} makes this adapter {description}, which is not supported; use peft for it instead",
                        quoted(key)
                    )
                }
                None => unknown.push(key.clone()),
            }
        }
        let rank = PerModuleValue::read(&config, "r", "rank_pattern")?;
        let alpha = PerModuleValue::read(&config, "lora_alpha", "alpha_pattern")?;
        Ok(Self { file, config, rank, alpha, unknown })
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.config.get(key).is_some_and(is_true)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.config.get(key)?.as_str()
    }

    /// The number that alpha is divided by to get the scale: the rank, or its square root for rsLoRA.
    pub fn divisor(&self, rank: f64) -> f64 {
        if self.is_set("use_rslora") { rank.sqrt() } else { rank }
    }

    /// Whether a tensor belongs to one of the `modules_to_save`, of which peft trains a copy.
    pub fn is_in_trained_copy(&self, tensor: &str) -> bool {
        let listed = self.config.get("modules_to_save").and_then(Value::as_array);
        listed.into_iter().flatten().filter_map(Value::as_str).any(|module| tensor.contains(&format!("{module}.")))
    }

    /// The token ids that `trainable_token_indices` lists for an embedding module.
    pub fn trained_tokens(&self, module: &str) -> Option<Vec<usize>> {
        let listed = match self.config.get("trainable_token_indices")? {
            // A tied head is not listed itself, and uses the ids of the one embedding that is.
            Value::Object(by_module) => by_module
                .iter()
                .find(|(name, _)| module.ends_with(name.as_str()))
                .or(by_module.iter().next().filter(|_| by_module.len() == 1))
                .map(|(_, rows)| rows)?,
            rows => rows,
        };
        listed.as_array()?.iter().map(whole).collect()
    }
}
