//! Merges each tensor of an adapter into the matching tensor of the base model.

use std::collections::BTreeMap;

use super::heads::is_task_head;
use super::ties;
use crate::adapter::linking::AdapterLinker;
use crate::adapter::vocabulary::{is_head, module_of};
use crate::adapter::{AdaptedTensor, Adapter, merged};
use crate::axis_map::model::Model;
use crate::axis_map::pattern::is_in_layer;
use crate::error::{Result, bail, ensure, err};
use crate::folder::config::ConfigScope;
use crate::folder::packing::{is_packed, quantized_weight};
use crate::store::header::{StoredTensor, array_type};
use crate::store::text::quoted;
use crate::surgery::amendments::Amendments;

/// The model types that use transformers' `Conv1D`, which stores its weight as `[in, out]`.
const CONV1D_MODELS: [&str; 5] = ["gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"];
/// The modules that are a `Conv1D` in those models.
const CONV1D_MODULES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

/// Replaces the tensors of `model` that the adapter changes, and adds those that only the adapter has.
pub(super) fn merge(model: &mut Model, adapter: &Adapter, amendments: &mut Amendments) -> Result<()> {
    let model_type = model.settings.model_type(&ConfigScope::default()).unwrap_or_default().to_owned();
    let linker = AdapterLinker::new(&model.weights, &model_type);
    // The keys are the base model's tensor names, or the adapter's for tensors that the base model lacks.
    let mut targets: BTreeMap<String, AdaptedTensor> = BTreeMap::new();
    let mut prefix = None;
    for (name, target) in adapter.targets() {
        let mut base_name = linker.find(&name);
        // A masked language model has two names for its head's bias, `X.bias` and `X.decoder.bias`, and stores only the
        // first.
        let stored_bias = name.strip_suffix(".decoder.bias").map(|head| format!("{head}.bias"));
        if let Some(first) = stored_bias.filter(|_| base_name.is_none()) {
            if adapter.saved.contains_key(&first) {
                continue;
            }
            base_name = linker.find(&first);
        }
        let added = base_name.and_then(|base_name| name.strip_suffix(base_name)).filter(|added| added.ends_with('.'));
        prefix = prefix.or(added.map(String::from));
        let key = base_name.map_or(name, String::from);
        ensure!(
            !targets.contains_key(&key),
            Checkpoint,
            "two of the adapter's tensors both map to the base model's {}",
            quoted(key)
        );
        targets.insert(key, target);
    }
    let merge = |name: &str, target: &AdaptedTensor, base: Option<&StoredTensor>| {
        merged_tensor(model, adapter, name, target, base).map_err(|error| error.context(quoted(name)))
    };
    let mut tensors = ties::merge_tied(model, adapter, &mut targets, merge, amendments)?;
    for (name, target) in &targets {
        tensors.push(merge(name, target, model.weights.get(name))?);
    }

    let added: Vec<String> = tensors
        .iter()
        .map(|tensor| tensor.entry.name.clone())
        .filter(|name| model.weights.get(name).is_none())
        .collect();
    tensors.into_iter().for_each(|tensor| amendments.set_tensor(&mut model.weights, tensor));
    // If the backbone's names have no prefix, transformers 4 assumes that there is no head, and would not load it.
    if let Some(prefix) = prefix.filter(|_| !added.is_empty()) {
        let is_body = |name: &str| {
            !added.iter().any(|new| new == name) && !name.starts_with(&prefix) && !is_head(module_of(name))
        };
        model.weights.rename(|name| is_body(name).then(|| format!("{prefix}{name}")))?;
        amendments.report.changed.iter_mut().filter(|name| is_body(name)).for_each(|name| name.insert_str(0, &prefix));
        let note = format!(
            "the model now has a head, so its other tensors were renamed to begin with {}, as transformers expects",
            quoted(&prefix)
        );
        amendments.report.notes.push(note);
    }
    Ok(())
}

/// Computes the output tensor `name` from the adapter's `target` and the `base` tensor, if there is one.
fn merged_tensor(
    model: &Model,
    adapter: &Adapter,
    name: &str,
    target: &AdaptedTensor,
    base: Option<&StoredTensor>,
) -> Result<StoredTensor> {
    let is_quantized_form =
        |other: &StoredTensor| quantized_weight(&other.entry.name).is_some_and(|weight| name.ends_with(&weight));
    let is_quantized = match base {
        Some(base) => {
            is_packed(&model.weights, &base.entry) || (base.entry.dtype.bitsize() <= 8 && target.saved.is_none())
        }
        None => model.weights.tensors().any(is_quantized_form),
    };
    ensure!(
        !is_quantized,
        Checkpoint,
        "this tensor is quantized in the base model; merge the adapter into the unquantized model instead"
    );
    let absent = || {
        let trained_on = adapter.settings.text("base_model_name_or_path").filter(|name| !name.is_empty());
        let hint = trained_on.map_or(String::new(), |name| format!("; the adapter was trained on {}", quoted(name)));
        err!(Checkpoint, "the adapter changes this tensor, but the base model has no such tensor{hint}")
    };
    let tensor = match (target.saved.and_then(|saved| saved.in_use()), base) {
        (Some(saved), Some(base)) => {
            let (adapter_shape, base_shape) = (&saved.entry.shape, &base.entry.shape);
            // A classifier may have a different number of labels.
            if adapter_shape != base_shape && !(is_task_head(name) && adapter_shape.get(1..) == base_shape.get(1..)) {
                bail!(
                    Checkpoint,
                    "this tensor has shape {adapter_shape:?} in the adapter, but {base_shape:?} in the base model; is \
                     this the model that the adapter was trained on?"
                );
            }
            merged::cast(saved, name, base.entry.dtype)?
        }
        (Some(saved), None) if !is_in_layer(name) || is_task_head(name) => {
            let largest =
                model.weights.tensors().max_by_key(|stored| stored.data.len()).map(|stored| stored.entry.dtype);
            let is_float = |dtype| array_type(dtype).is_some_and(|dtype| dtype.is_float());
            let dtype = largest.filter(|&dtype| is_float(dtype) && is_float(saved.entry.dtype));
            merged::cast(saved, name, dtype.unwrap_or(saved.entry.dtype))?
        }
        (None, Some(base)) => merged::cast(base, name, base.entry.dtype)?,
        _ => return Err(absent()),
    };
    match (target.module, target.added_bias) {
        (Some(module), _) => merged::weight(&tensor, module, is_transposed(model, adapter, &tensor, target)),
        (_, Some((bias, scale))) => merged::bias(&tensor, bias, scale),
        _ => Ok(tensor),
    }
}

/// Whether a weight is stored as `[in, out]`. peft decides by the module's class, and overrides `fan_in_fan_out` to
/// match.
fn is_transposed(model: &Model, adapter: &Adapter, weight: &StoredTensor, target: &AdaptedTensor) -> bool {
    let Some(lora) = target.module.and_then(|module| module.lora.as_ref()) else { return false };
    let module = module_of(&weight.entry.name).rsplit('.').next().unwrap_or_default();
    let is_conv1d_model = model.settings.values().into_iter().any(|(key, value)| {
        key.ends_with("model_type") && value.as_str().is_some_and(|name| CONV1D_MODELS.contains(&name))
    });
    let has_own_code = model.settings.get("auto_map").is_some();
    match weight.entry.shape[..] {
        _ if is_conv1d_model => CONV1D_MODULES.contains(&module),
        [rows, columns] if has_own_code && adapter.settings.is_set("fan_in_fan_out") => {
            [rows, columns] == [lora.a.entry.shape[1], lora.b.entry.shape[0]]
        }
        _ => false,
    }
}
