//! Grows the rank of a LoRA without changing what it computes.

use serde_json::{Map, Value};

use super::padding::{Padding, resized};
use super::parts::Adapter;
use super::settings::{ModulePattern, PerModuleValue, matcher};
use crate::error::{Result, ensure};
use crate::store::header::StoredTensor;
use crate::store::text::quoted;

const MAX_RANK: usize = 1 << 16;

/// The changes to an adapter whose ranks have grown.
pub(crate) struct GrownAdapter {
    pub tensors: Vec<StoredTensor>,
    /// The values to set in `adapter_config.json`.
    pub settings: Vec<(&'static str, Value)>,
}

/// Grows each LoRA to `new_rank(old_rank)`. The new entries are initialized as peft does it, with noise in one matrix
/// and zeros in the other. Alpha grows too, so that the scale stays the same.
pub(crate) fn grown(adapter: &Adapter, new_rank: impl Fn(usize) -> usize, seed: u64) -> Result<GrownAdapter> {
    let settings = &adapter.settings;
    let new_alpha = |alpha: f64, rank: usize| alpha * settings.divisor(new_rank(rank) as f64 / rank.max(1) as f64);
    let (mut tensors, mut ranks, mut alphas) = (Vec::new(), Vec::new(), Vec::new());
    for (name, lora) in adapter.loras() {
        let (old, new) = (lora.rank, new_rank(lora.rank));
        ensure!(
            new >= old,
            InvalidArgument,
            "`rank` can only grow, but {} already has rank {old}, which is more than the {new} requested",
            quoted(name)
        );
        ensure!(new <= MAX_RANK, InvalidArgument, "`rank` would be too large; the limit is {MAX_RANK}");
        ranks.push((name, new as f64));
        alphas.push((name, new_alpha(settings.alpha.of(name), old)));
        let inputs: usize = lora.a.entry.shape[1..].iter().product();
        let (of_a, of_b) = match lora.is_embedding {
            true => (Padding::Zeros, Padding::StandardNormal { seed }),
            false => (Padding::Uniform { bound: (inputs as f64).sqrt().recip(), seed }, Padding::Zeros),
        };
        if new > old {
            tensors.extend([resized(&lora.a, 0, new, of_a)?, resized(&lora.b, 1, new, of_b)?]);
        }
    }
    ensure!(
        !ranks.is_empty(),
        Axis,
        "no axis `rank`: this adapter has no LoRA matrices, and only trains some token embeddings"
    );
    let usual_rank = settings.rank.default as usize;
    let mut values = Vec::new();
    for (keys, default, wanted) in [
        (["r", "rank_pattern"], new_rank(usual_rank) as f64, ranks),
        (["lora_alpha", "alpha_pattern"], new_alpha(settings.alpha.default, usual_rank), alphas),
    ] {
        let patterns = patterns(adapter, default, &wanted)?;
        values.push((keys[0], number(default)));
        if !patterns.is_empty() || settings.is_set(keys[1]) {
            values.push((keys[1], patterns.into()));
        }
    }
    Ok(GrownAdapter { tensors, settings: values })
}

/// Builds a `rank_pattern` or `alpha_pattern` that gives each module its `wanted` value. It reuses the config's
/// patterns where they work, and otherwise lists full module names.
fn patterns(adapter: &Adapter, default: f64, wanted: &[(&str, f64)]) -> Result<Map<String, Value>> {
    let mut table = PerModuleValue { default, patterns: Vec::new() };
    for ModulePattern { text, regex, .. } in
        adapter.settings.alpha.patterns.iter().chain(&adapter.settings.rank.patterns)
    {
        let is_claimed = |name: &str| table.patterns.iter().any(|earlier| earlier.regex.is_match(name));
        let first_match = wanted.iter().find(|(name, _)| regex.is_match(name) && !is_claimed(name));
        if let Some(&(_, value)) = first_match.filter(|(_, value)| *value != default) {
            table.patterns.push(ModulePattern { text: text.clone(), regex: regex.clone(), value });
        }
    }
    // A full name also matches longer names that end with it. So handle longer names later, which puts them first in
    // the table.
    let mut by_length = wanted.to_vec();
    by_length.sort_by_key(|(name, _)| name.len());
    for (name, value) in by_length {
        if table.of(name) != value {
            table.patterns.retain(|pattern| pattern.text != name);
            table.patterns.insert(0, ModulePattern { text: name.into(), regex: matcher(name)?, value });
        }
    }
    Ok(table.patterns.into_iter().map(|pattern| (pattern.text, number(pattern.value))).collect())
}

/// Converts to JSON. A whole number is written as an integer, as peft does.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value.abs() < 1e15 { (value as i64).into() } else { value.into() }
}
