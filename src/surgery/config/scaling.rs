//! Writes rope scaling, which stretches rotary position embeddings over a longer context.
//!
//! transformers 4 reads `rope_theta` and the table `rope_scaling`. Version 5 writes both into `rope_parameters`, which
//! may have one table for each layer type, and still reads the older form. We keep whichever form the config uses.

use serde_json::{Map, Value};

use super::revision::ConfigRevision;
use super::rotary::ORIGINAL_LENGTH;
use crate::axis_map::Role;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure, err};
use crate::folder::CONFIG;
use crate::folder::config::ConfigScope;
use crate::store::json::whole;
use crate::store::text::quoted;
use crate::surgery::plan::Plans;
use crate::surgery::request::{Resize, Rope};

type RopeSettings = Map<String, Value>;

const SCALING: &str = "rope_scaling";
const PARAMETERS: &str = "rope_parameters";
const THETA: &str = "rope_theta";
/// The keys for the rope base outside those tables: the usual one, GPT-NeoX's and ModernBERT's.
const BASE_KEYS: [&str; 3] = [THETA, "rotary_emb_base", "global_rope_theta"];

/// Model types whose published configs omit the base, each with its key and the default of its config class.
const DEFAULT_BASES: [(&str, &str, f64); 9] = [
    ("llama", THETA, 1e4),
    ("mistral", THETA, 1e4),
    ("qwen2", THETA, 1e4),
    ("gemma", THETA, 1e4),
    ("gemma2", THETA, 1e4),
    ("gemma3_text", THETA, 1e6),
    ("falcon", THETA, 1e4),
    ("phi", THETA, 1e4),
    ("gpt_neox", "rotary_emb_base", 1e4),
];
/// Model types that accept no scaling but `longrope`.
const ONLY_LONGROPE: [&str; 3] = ["phi3", "phimoe", "phi4_multimodal"];
/// Model types that have rotary embeddings but whose code ignores rope scaling.
const UNSCALED: [&str; 4] = ["gptj", "codegen", "roformer", "esm"];
/// The first version of transformers that reads `rope_type` and supports YaRN. Earlier ones allow only `type` and
/// `factor`.
const FIRST_WITH_ROPE_TYPE: [u32; 2] = [4, 43];

/// The config object that holds the language model's rope settings. Fails if the model does not support rope scaling.
pub(crate) fn scalable_scope(model: &Model) -> Result<ConfigScope> {
    ensure!(
        model.config.is_some(),
        InvalidArgument,
        "rope scaling is written to {CONFIG}, but the source has no such file"
    );
    let position = model.map.main_axis(Role::Position);
    let scope = model.map.axis(position).map_or_else(|| model.map.main_scope.clone(), |rule| rule.scope());
    let model_type = model.settings.model_type(&scope).unwrap_or_default();
    ensure!(
        !UNSCALED.contains(&model_type),
        InvalidArgument,
        "cannot apply rope scaling: transformers ignores it for the model type {}",
        quoted(model_type)
    );
    let has = |key: &str| model.settings.get(&scope.key(key)).is_some();
    let has_table = model.tensors.iter().any(|tensor| tensor.rule.has(position) && tensor.rule.buffer.is_none());
    let is_rotary =
        [SCALING, PARAMETERS].into_iter().chain(BASE_KEYS).any(has) || default_base(model, &scope).is_some();
    let uses_alibi = model.settings.get(&scope.key("alibi")) == Some(&Value::Bool(true));
    ensure!(
        is_rotary && !has_table && !uses_alibi,
        InvalidArgument,
        "rope scaling needs rotary position embeddings, but this model has {}",
        if has_table {
            "a table of positions instead; use the fill `interpolate` to stretch that table"
        } else {
            "none"
        }
    );
    Ok(scope)
}

fn default_base(model: &Model, scope: &ConfigScope) -> Option<(&'static str, f64)> {
    let model_type = model.settings.model_type(scope)?;
    DEFAULT_BASES.iter().find(|(name, ..)| *name == model_type).map(|&(_, key, base)| (key, base))
}

/// Fails if the requested rope scaling does not suit the model or the rest of the request.
pub(super) fn check_request(model: &Model, plans: &Plans, request: &Resize) -> Result<()> {
    let Some(rope) = request.rope else { return Ok(()) };
    let scope = scalable_scope(model)?;
    ensure!(
        model.weights.is_folder,
        InvalidArgument,
        "rope scaling is written to {CONFIG}; pass the model's folder instead of its weights file"
    );
    ensure!(
        plans.main(Role::Position).is_some_and(|plan| plan.new_len() > plan.old),
        InvalidArgument,
        "rope scaling needs a longer context to scale to; make {} larger in the same run",
        quoted(model.map.main_axis(Role::Position))
    );
    let model_type = model.settings.model_type(&scope).unwrap_or_default();
    ensure!(
        rope == Rope::Theta || !ONLY_LONGROPE.contains(&model_type),
        InvalidArgument,
        "transformers accepts only `longrope` scaling for the model type {}; use `theta`, which raises the rope base \
         instead",
        quoted(model_type)
    );
    Ok(())
}

/// Writes the scaling that the request asks for.
pub(super) fn stretch(revision: &mut ConfigRevision) -> Result<()> {
    let (Some(rope), Some(plan)) = (revision.request.rope, revision.plans.main(Role::Position)) else { return Ok(()) };
    let (model, (old, new)) = (revision.model, plan.sizes());
    let scope = scalable_scope(model)?;
    let table = |name: &str| revision.config.object(&scope.inner(name)).cloned();
    let (scaling, parameters) = (table(SCALING), table(PARAMETERS));
    let scaler = RopeScaler { model, scope: &scope, rope, old, new };

    let has_parameters = parameters.is_some();
    let mut is_base_raised = false;
    if let Some(mut parameters) = parameters {
        for table in full_attention_tables(&mut parameters) {
            is_base_raised |= scaler.apply(table, false)?;
        }
        revision.set(&scope.key(PARAMETERS), parameters.into());
    }
    // If a config has both tables, transformers 5 reads `rope_scaling` as well, so both are updated.
    if scaling.is_some() || !has_parameters {
        let mut table = scaling.unwrap_or_default();
        let is_old = version(model).is_some_and(|version| version < FIRST_WITH_ROPE_TYPE);
        is_base_raised |= scaler.apply(&mut table, is_old)?;
        if !table.is_empty() {
            revision.set(&scope.key(SCALING), table.into());
        }
    }
    if rope == Rope::Theta {
        let stated = BASE_KEYS.map(|key| Some((key, model.settings.stated(&scope.key(key))?.as_f64()?)));
        let mut bases: Vec<(&str, f64)> = stated.into_iter().flatten().collect();
        if bases.is_empty() && !is_base_raised {
            let unknown = || {
                err!(
                    InvalidArgument,
                    "cannot raise the rope base: {CONFIG} has no `{THETA}`, and the default for this model type is \
                     not known; add the model's value to the config"
                )
            };
            bases.push(default_base(model, &scope).ok_or_else(unknown)?);
        }
        for (key, base) in bases {
            revision.set(&scope.key(key), scaler.raised(base, &RopeSettings::new())?.into());
        }
    }
    if rope == Rope::Yarn && version(model).is_some_and(|version| version < FIRST_WITH_ROPE_TYPE) {
        revision.warnings.push(format!(
            "{CONFIG} was written by a version of transformers older than 4.43, which does not support `yarn`; load \
             the result with 4.43 or later, or use `theta` instead"
        ));
    }
    Ok(())
}

/// The major and minor version of the transformers that wrote the config.
fn version(model: &Model) -> Option<[u32; 2]> {
    let mut numbers = model.settings.get("transformers_version")?.as_str()?.split('.').map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?])
}

/// The tables in `parameters` for layers that attend over the whole context. Sliding-window layers never see the longer
/// distances, so they are skipped, unless all layers are of that type.
fn full_attention_tables(parameters: &mut RopeSettings) -> Vec<&mut RopeSettings> {
    if !parameters.values().any(Value::is_object) {
        return vec![parameters];
    }
    let is_sliding = |layer_type: &str| layer_type.contains("sliding");
    let all_slide = parameters.iter().all(|(layer_type, table)| is_sliding(layer_type) || !table.is_object());
    let tables = parameters.iter_mut().filter(|(layer_type, _)| all_slide || !is_sliding(layer_type));
    tables.filter_map(|(_, table)| table.as_object_mut()).collect()
}

/// Applies one kind of rope scaling to the config's tables.
struct RopeScaler<'a> {
    model: &'a Model,
    scope: &'a ConfigScope,
    rope: Rope,
    /// The number of positions before and after.
    old: usize,
    new: usize,
}

impl RopeScaler<'_> {
    fn ratio(&self) -> f64 {
        self.new as f64 / self.old as f64
    }

    /// Edits one table, and returns whether it raised a base. With `is_old`, the scaling type is written under the key
    /// `type`, as older versions of transformers expect.
    fn apply(&self, table: &mut RopeSettings, is_old: bool) -> Result<bool> {
        let kind = match self.rope {
            Rope::Yarn => "yarn",
            Rope::Linear => "linear",
            Rope::Theta => {
                let Some(base) = table.get(THETA).and_then(Value::as_f64) else { return Ok(false) };
                table.insert(THETA.into(), self.raised(base, table)?.into());
                return Ok(true);
            }
        };
        let present = ["rope_type", "type"].iter().find_map(|key| table.get(*key)?.as_str()).unwrap_or("default");
        if present != kind && !["default", "mrope"].contains(&present) {
            let same = if ["yarn", "linear"].contains(&present) { format!("`{present}` or ") } else { String::new() };
            bail!(
                InvalidArgument,
                "the model already has rope scaling of type {}, which `{kind}` would overwrite; use {same}`theta` \
                 instead",
                quoted(present)
            );
        }
        let is_scaled = present == kind;
        let earlier_factor = table.get("factor").and_then(Value::as_f64).filter(|_| is_scaled).unwrap_or(1.0);

        // Most models with custom code (`trust_remote_code`) read `type`.
        let has_own_code = self.model.settings.get("auto_map").is_some();
        for (key, is_read) in [("rope_type", !is_old), ("type", is_old || has_own_code)] {
            if (is_read && !is_scaled) || table.contains_key(key) {
                table.insert(key.into(), kind.into());
            }
        }
        if self.rope == Rope::Linear {
            table.insert("factor".into(), (earlier_factor * self.ratio()).into());
            return Ok(false);
        }
        // transformers prefers an original length that is next to the table over one inside it.
        let outer = self.model.settings.stated(&self.scope.key(ORIGINAL_LENGTH));
        let trained = outer.or(table.get(ORIGINAL_LENGTH).filter(|_| is_scaled)).and_then(whole);
        let trained = trained.filter(|&length| length > 0).unwrap_or(self.old);
        table.insert("factor".into(), (self.new as f64 / trained as f64).max(earlier_factor).into());
        table.insert(ORIGINAL_LENGTH.into(), trained.into());
        Ok(false)
    }

    /// The base that divides the lowest of the `d / 2` frequencies, `base^((2 - d) / d)`, by the ratio of the lengths.
    fn raised(&self, base: f64, table: &RopeSettings) -> Result<f64> {
        let setting = |key: &str| self.model.formula_inputs().setting(&self.scope.key(key)).and_then(Value::as_f64);
        let size = |role: Role| self.model.sizes.get(self.model.map.main_axis(role)).map(|&size| size as f64);
        let head_size = (setting("qk_rope_head_dim").filter(|&size| size > 0.0))
            .or_else(|| setting("head_dim"))
            .or_else(|| size(Role::HeadDim))
            .or_else(|| Some(setting("hidden_size")? / setting("num_attention_heads")?));
        let share = (table.get("partial_rotary_factor").and_then(Value::as_f64))
            .or_else(|| setting("partial_rotary_factor"))
            .or_else(|| setting("rotary_pct"));
        let Some(rotated) = head_size.map(|size| (size * share.unwrap_or(1.0)).floor()).filter(|&size| size > 2.0)
        else {
            bail!(
                InvalidArgument,
                "`theta` scaling needs the number of rotary dimensions per head, which must be above 2, but {CONFIG} \
                 does not give one; add `head_dim` to it"
            );
        };
        let raised = (base * self.ratio().powf(rotated / (rotated - 2.0))).ceil();
        ensure!(
            raised.is_finite() && base > 1.0,
            InvalidArgument,
            "cannot raise the rope base {base}: it must be above 1, and the result must be finite"
        );
        Ok(raised)
    }
}
