//! Refusing to cut tokens that are in use.

use serde_json::{Map, Value};

use super::ResizeReport;
use super::axes::Plans;
use super::sides::Sides;
use crate::axis_map::model::Model;
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::tokenizer::{TokenizerFiles, last_ids};
use crate::store::json::whole;
use crate::store::text::{quoted, some};

/// Refuses, or if `allowed` warns of, a vocabulary in which an id that is in use has lost its row.
pub(super) fn check_cut(
    model: &Model,
    plans: &Plans,
    sides: &Sides,
    allowed: bool,
    report: &mut ResizeReport,
) -> Result<()> {
    let Some(plan) = plans.get("vocab").filter(|plan| plan.intact() < plan.old) else { return Ok(()) };
    let (intact, mut uses) = (plan.intact() as u64, Vec::new());
    for (name, file) in
        [(CONFIG, model.config.clone()), ("generation_config.json", sides.json("generation_config.json")?)]
    {
        for (key, value) in file.and_then(|file| file.get::<Map<_, _>>(&[])).unwrap_or_default() {
            let holds_ids = ["token_id", "token_ids", "token_index", "_tokens", "words_ids", "decoder_ids"];
            // `max_new_tokens` and the like are counts.
            let is_ids =
                holds_ids.iter().any(|ending| key.ends_with(ending)) && (value.is_array() || !key.ends_with("_tokens"));
            if let Some(id) = largest(&value).filter(|&id| is_ids && id >= intact) {
                uses.push(format!("{} in {name} is {id}", quoted(key)));
            }
        }
    }
    let tokenizers = last_ids(&TokenizerFiles::new(&model.weights.path), |name| sides.has(name))?
        .into_iter()
        .filter(|file| file.1 >= intact);
    uses.extend(tokenizers.map(|(name, id)| format!("{name} has ids up to {id}")));
    if uses.is_empty() {
        return Ok(());
    }
    let uses = format!("tokens from id {intact} on are cut or renumbered, but {}", some(uses));
    ensure!(allowed, InvalidArgument, "{uses}; --cut-tokens allows it");
    report.warnings.push(format!("{uses}; mend these before the model is used"));
    Ok(())
}

fn largest(value: &Value) -> Option<u64> {
    value.as_array().map_or(whole(value).map(|id| id as u64), |items| items.iter().filter_map(largest).max())
}
