//! The cases of `tests/data/cudnn`, and reading the calls in a program.

use std::collections::HashMap;

use axtree::devices::Sharding;
use axtree::nn::{Attention, causal_mask};
use axtree::prelude::*;
use axtree::{Lowered, vjp};
use serde_json::{Value, json};

/// The query, the key, the value, the cotangent, the lengths of the keys, and a mask.
pub type Inputs = [NamedArray; 6];

/// The shapes of the case called `name` in `tests/data/cudnn`.
pub fn shapes(name: &str) -> Result<Inputs> {
    let (queries, keys) = match name {
        "cross" | "topleft" => (100, 300),
        "odd" => (77, 77),
        "one" => (1, 512),
        _ => (256, 256),
    };
    let (features, dtype) = match name {
        "odd" => (40, DType::BF16),
        "wide" => (256, DType::BF16),
        "f16" => (128, DType::F16),
        _ => (64, DType::BF16),
    };
    let query = NamedArray::placeholder([("batch", 2), ("position", queries), ("head", 8), ("d", features)], dtype)?;
    let kv_heads = if name == "full" { 8 } else { 2 };
    let key = NamedArray::placeholder([("batch", 2), ("key", keys), ("kv_head", kv_heads), ("d", features)], dtype)?;
    let lengths = NamedArray::placeholder([("batch", 2)], DType::I32)?;
    let mask = NamedArray::placeholder([("batch", 2), ("position", queries), ("key", keys)], DType::Bool)?;
    Ok([query.clone(), key.clone(), key, query, lengths, mask])
}

pub fn both_passes(name: &str, [query, key, value, cotangent, lengths, mask]: &Inputs) -> Result<Vec<NamedArray>> {
    let full = Attention::new("key", "d").grouped("head", "kv_head");
    let causal = full.clone().causal("position");
    let attention = match name {
        "full" | "cross" => full,
        "window" => causal.window(64),
        "lengths" => full.key_lengths(lengths),
        "lengths_causal" => causal.key_lengths(lengths),
        "one" => causal.query_offset(lengths),
        "bias" => full.mask(mask),
        "bias_causal" => causal.mask(mask),
        "topleft" => {
            full.mask(&causal_mask(&NamedArray::arange(query.axis("position")?, DType::I32)?, key.axis("key")?)?)
        }
        _ => causal,
    };
    let (out, pullback) =
        vjp(&[query, key, value].map(NamedArray::clone), |[query, key, value]| attention.apply(query, key, value))?;
    Ok([&[out][..], &pullback.call(cotangent)?].concat())
}

pub fn lowered(name: &str, sharding: Option<&Sharding>) -> Result<Lowered> {
    let inputs = sharding.map_or_else(|| shapes(name), |sharding| axtree::devices::shard(&shapes(name)?, sharding))?;
    jit(|inputs: &Inputs| both_passes(name, inputs)).lower(&inputs)
}

fn between<'t>(text: &'t str, start: &str, end: &str) -> &'t str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}

/// The calls in `text`, in the form of the file. An operand's role is found by following it back through
/// the operations that only move or clear elements.
pub fn calls_in(text: &str) -> Value {
    let mut roles: HashMap<&str, &str> =
        ["%0", "%1", "%2", "%3"].into_iter().zip(["query", "key", "value", "cotangent"]).collect();
    let (mut calls, mut results_of_region) = (Vec::new(), Vec::new());
    for line in text.lines().map(|line| line.trim().split(" loc(").next().unwrap()) {
        if line.starts_with("\"sdy.return\"") {
            let returned =
                between(line, "(", ")").split(", ").map(|value| roles.get(value).copied().unwrap_or("limit"));
            roles.extend(results_of_region.drain(..).zip(returned.collect::<Vec<_>>()));
        }
        let Some((results, operation)) = line.split_once(" = ").filter(|_| line.starts_with('%')) else { continue };
        let operands: Vec<&str> = between(operation, "(", ")")
            .split(", ")
            .map(|value| roles.get(value).copied().unwrap_or("limit"))
            .collect();
        match operation.split('(').next().unwrap().trim_matches('"') {
            "stablehlo.reshape" | "stablehlo.transpose" => roles.extend([(results, operands[0])]),
            "stablehlo.select" => roles.extend([(results, operands[1])]),
            "sdy.manual_computation" => {
                let shares = between(operation, "} (", ") {").split(", ").map(|share| share.split(':').next().unwrap());
                roles.extend(shares.zip(operands));
                results_of_region = results.split(", ").collect();
            }
            "stablehlo.custom_call" => {
                roles.extend(results.split(", ").zip(["out", "log_sums"]));
                calls.push(json!({
                    "target": between(line, "call_target_name = \"", "\""),
                    "api_version": between(line, "api_version = ", " "),
                    "operands": operands,
                    "types": line.rsplit_once("} : ").unwrap().1,
                    "operand_layouts": between(line, "operand_layouts = [", "], result"),
                    "result_layouts": between(line, "result_layouts = [", "]}"),
                    "config": between(line, "backend_config = \"", "\"").replace("\\22", "\"").parse::<Value>().unwrap(),
                }));
            }
            _ => {}
        }
    }
    with_f32_scales(calls.into())
}

pub fn known_calls() -> serde_json::Map<String, Value> {
    let cases: serde_json::Map<_, _> = serde_json::from_str(include_str!("../../data/cudnn/calls.json")).unwrap();
    cases.into_iter().map(|(name, calls)| (name, with_f32_scales(calls))).collect()
}

/// cuDNN reads the scale as an f32, so the last digit of an f64 does not matter.
fn with_f32_scales(mut calls: Value) -> Value {
    for call in calls.as_array_mut().unwrap() {
        let scale = &mut call["config"]["cudnn_fmha_backend_config"]["fmha_scale"];
        *scale = json!(scale.as_f64().unwrap() as f32);
    }
    calls
}
