//! Putting each of an adapter's tensors into the base.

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

/// The model types that use transformers' `Conv1D`, whose weights are `[in, out]`, and the modules that are one.
const CONV1D_MODELS: [&str; 5] = ["gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"];
const CONV1D_MODULES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

pub(super) fn merge(model: &mut Model, adapter: &Adapter, amendments: &mut Amendments) -> Result<()> {
    let model_type = model.settings.model_type(&ConfigScope::default()).unwrap_or_default().to_owned();
    let linker = AdapterLinker::new(&model.weights, &model_type);
    // By the base's names or, where it has no such tensor, by the adapter's.
    let mut targets: BTreeMap<String, AdaptedTensor> = BTreeMap::new();
    let mut prefix = None;
    for (name, target) in adapter.targets() {
        let mut found = linker.find(&name);
        // A masked language model has a second name for the bias of its head, and stores only the first.
        if let Some(first) =
            name.strip_suffix(".decoder.bias").filter(|_| found.is_none()).map(|head| format!("{head}.bias"))
        {
            if adapter.saved.contains_key(&first) {
                continue;
            }
            found = linker.find(&first);
        }
        let added = found.and_then(|found| name.strip_suffix(found)).filter(|added| added.ends_with('.'));
        prefix = prefix.or(added.map(String::from));
        let key = found.map_or(name, String::from);
        ensure!(!targets.contains_key(&key), Checkpoint, "two of the adapter's tensors are for {}", quoted(key));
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
    // transformers 4 takes a checkpoint whose body has no prefix for a body alone, and would not load the head.
    if let Some(prefix) = prefix.filter(|_| !added.is_empty()) {
        let is_body = |name: &str| {
            !added.iter().any(|new| new == name) && !name.starts_with(&prefix) && !is_head(module_of(name))
        };
        model.weights.rename(|name| is_body(name).then(|| format!("{prefix}{name}")))?;
        amendments.report.changed.iter_mut().filter(|name| is_body(name)).for_each(|name| name.insert_str(0, &prefix));
        let note =
            format!("the model now has a head, so the names of its other tensors begin with {}", quoted(&prefix));
        amendments.report.notes.push(note);
    }
    Ok(())
}

/// The tensor `name` of the result, from what the adapter and the `base` have for it.
fn merged_tensor(
    model: &Model,
    adapter: &Adapter,
    name: &str,
    target: &AdaptedTensor,
    base: Option<&StoredTensor>,
) -> Result<StoredTensor> {
    let is_its_code =
        |other: &StoredTensor| quantized_weight(&other.entry.name).is_some_and(|weight| name.ends_with(&weight));
    let is_quantized = match base {
        Some(base) => {
            is_packed(&model.weights, &base.entry) || (base.entry.dtype.bitsize() <= 8 && target.saved.is_none())
        }
        None => model.weights.tensors().any(is_its_code),
    };
    ensure!(!is_quantized, Checkpoint, "the base has it quantized; merge into the model from before it was quantized");
    let absent = || {
        let trained_on = adapter.settings.text("base_model_name_or_path").filter(|name| !name.is_empty());
        let hint = trained_on.map_or(String::new(), |name| format!("; the adapter was trained on {}", quoted(name)));
        err!(Checkpoint, "the adapter changes it, but the base has no such tensor{hint}")
    };
    let tensor = match (target.saved.and_then(|saved| saved.in_use()), base) {
        (Some(saved), Some(base)) => {
            let (theirs, ours) = (&saved.entry.shape, &base.entry.shape);
            // A classifier may have other labels.
            if theirs != ours && !(is_task_head(name) && theirs.get(1..) == ours.get(1..)) {
                bail!(Checkpoint, "the adapter has it as {theirs:?}, and the base as {ours:?}");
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

/// Whether a weight is `[in, out]`. peft goes by the module's class, and overwrites `fan_in_fan_out` as it does.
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
