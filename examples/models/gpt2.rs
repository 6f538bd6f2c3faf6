//! GPT-2.

use std::path::Path;

use axtree::checkpoint::{Layout, LoadOptions, Published};
use axtree::nn::{self, Attention, Embedding, LayerNorm, Linear};
use axtree::prelude::*;
use axtree::{Error, Layers};
use serde::Deserialize;

use super::cache::{Cache, KeyValues, NewTokens, any_block};
use super::{Config, LanguageModel, Storage};

/// The config fields, with their names from `config.json`.
#[derive(Clone, Deserialize)]
pub struct Gpt2Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_inner: Option<usize>,
    pub n_head: usize,
    pub n_layer: usize,
    pub layer_norm_epsilon: f64,
}

#[derive(Clone, Tree)]
pub struct Gpt2 {
    pub tokens: Embedding,
    pub positions: Embedding,
    pub blocks: Layers<Block>,
    pub norm: LayerNorm,
}

#[derive(Clone, Tree)]
pub struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Gpt2 {
    /// Maps this struct's paths to the checkpoint's tensor names. The built-in axis map already knows that GPT-2 stores
    /// its weights as `[in, out]`, with the heads fused.
    pub fn layout() -> Layout {
        Layout::new()
            .rename("tokens", "wte")
            .rename("positions", "wpe")
            .rename("blocks.{layer}.attention_norm", "h.{layer}.ln_1")
            .rename("blocks.{layer}.qkv", "h.{layer}.attn.c_attn")
            .rename("blocks.{layer}.attention_out", "h.{layer}.attn.c_proj")
            .rename("blocks.{layer}.mlp_norm", "h.{layer}.ln_2")
            .rename("blocks.{layer}.up", "h.{layer}.mlp.c_fc")
            .rename("blocks.{layer}.down", "h.{layer}.mlp.c_proj")
            .rename("norm", "ln_f")
    }

    /// Loads the published model in `folder`, with stacked layers and f32 weights.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::load_as(folder, Storage::STACKED_F32)
    }

    pub fn load_as(folder: &Path, storage: Storage) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("/activation_function", "gelu_new")?;
        config.require("/scale_attn_weights", true)?;
        config.require("/scale_attn_by_inverse_layer_idx", false)?;
        let shapes = eval_shape(|| Self::init(&config.parse()?, &Key::new(0))?.stored_as(storage))?;
        Published::open(folder)?.load_with(&shapes, &Self::layout(), &LoadOptions::new().cast_floats())
    }

    pub fn init(config: &Gpt2Config, key: &Key) -> Result<Self> {
        let (embed, mlp) = (("embed", config.n_embd), ("mlp", config.n_inner.unwrap_or(4 * config.n_embd)));
        let (head, head_dim) = (("head", config.n_head), ("head_dim", config.n_embd / config.n_head.max(1)));
        let norm = || LayerNorm::init(embed, config.layer_norm_epsilon);
        let block = |key: &Key| {
            let [qkv_key, out_key, up_key, down_key] = key.split()?;
            Ok(Block {
                attention_norm: norm()?,
                qkv: Linear::init([embed], [("qkv", 3), head, head_dim], &qkv_key)?,
                attention_out: Linear::init([head, head_dim], [embed], &out_key)?,
                mlp_norm: norm()?,
                up: Linear::init([embed], [mlp], &up_key)?,
                down: Linear::init([mlp], [embed], &down_key)?,
            })
        };
        let [tokens_key, positions_key, blocks_key] = key.split()?;
        Ok(Self {
            tokens: Embedding::init(("vocab", config.vocab_size), embed, &tokens_key)?,
            positions: Embedding::init(("position", config.n_positions), embed, &positions_key)?,
            blocks: Stacked::init(("layer", config.n_layer), &blocks_key, block)?.into(),
            norm: norm()?,
        })
    }
}

impl Block {
    fn forward(&self, x: &NamedArray, new_tokens: &NewTokens, cached: Option<&mut KeyValues>) -> Result<NamedArray> {
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let qkv = [qkv.take("qkv", 0)?, qkv.take("qkv", 1)?, qkv.take("qkv", 2)?];
        let attended = new_tokens.attend(Attention::new("key", "head_dim"), qkv, cached)?;
        let x = (x + self.attention_out.forward(&attended))?;
        &x + self.down.forward(&nn::gelu_tanh(&self.up.forward(&self.mlp_norm.forward(&x)?)?)?)
    }
}

impl LanguageModel for Gpt2 {
    fn separate_layers(self) -> Result<Self> {
        Ok(Self { blocks: self.blocks.separate()?, ..self })
    }

    fn embed(&self, ids: &NamedArray) -> Result<NamedArray> {
        self.tokens.forward(ids)
    }

    fn hidden(&self, inputs: &NamedArray, cache: Option<&mut Cache>) -> Result<NamedArray> {
        let new_tokens = NewTokens::of(inputs, cache.as_deref())?;
        let x = (inputs + self.positions.forward(&new_tokens.positions))?;
        let x =
            new_tokens.run_blocks(&self.blocks, &x, cache, |block, x, cached| block.forward(x, &new_tokens, cached))?;
        self.norm.forward(&x)
    }

    fn output(&self) -> &Embedding {
        &self.tokens
    }

    fn cache(&self, capacity: usize) -> Result<Cache> {
        let max_positions = self.positions.weight.axis("position")?.size();
        let qkv = &any_block(&self.blocks)?.qkv.weight;
        if capacity > max_positions {
            return Err(Error::other(format!(
                "the text needs {capacity} positions, but the model has only {max_positions}; \
                 use a shorter prompt or generate fewer tokens"
            )));
        }
        Cache::new(&self.blocks, qkv, "head", capacity)
    }
}
