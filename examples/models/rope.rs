//! Llama 3's RoPE scaling, which stretches the rotary position embeddings over a longer context.

use std::f64::consts::TAU;

use axtree::Error;
use axtree::nn::Rotary;
use axtree::prelude::*;
use serde::Deserialize;

use super::Config;

/// The config fields, with their names from `config.json`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Llama3Scaling {
    /// Reads the scaling from `config`, if it has any.
    pub fn of(config: &Config) -> Result<Option<Self>> {
        // Newer versions of transformers write `rope_parameters`.
        let field = ["rope_scaling", "rope_parameters"].into_iter().find(|key| !config.0[key].is_null());
        let Some(settings) = field.map(|key| &config.0[key]) else { return Ok(None) };
        match settings["rope_type"].as_str().or(settings["type"].as_str()) {
            None | Some("default") => Ok(None),
            Some("llama3") => Config(settings.clone()).parse().map(Some),
            Some(rope_type) => Err(Error::other(format!(
                "config.json asks for the RoPE scaling `{rope_type}`, but this example supports only `llama3`"
            ))),
        }
    }

    /// High frequencies, which rotate many times within the original context, are unchanged. Low frequencies are
    /// divided by `factor`, and those in between are interpolated.
    pub fn rotary(&self, positions: &NamedArray, head_dim: Axis, base: f64) -> Result<Rotary> {
        let pairs = Axis::new(head_dim.name(), head_dim.size() / 2);
        let exponents = (NamedArray::arange(pairs, DType::F32)? / pairs.size())?;
        let frequencies = (1.0 / NamedArray::scalar(base as f32).pow(exponents)?)?;
        let rotations = (&frequencies * (self.original_max_position_embeddings / TAU))?;
        let unscaled_share =
            ((rotations - self.low_freq_factor)? / (self.high_freq_factor - self.low_freq_factor))?.clip(0.0, 1.0)?;
        Rotary::with_frequencies(
            positions,
            &(frequencies * (&unscaled_share + (1.0 - &unscaled_share)? / self.factor))?,
        )
    }
}
