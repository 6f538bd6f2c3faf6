//! Llama.

use std::path::Path;

use axtree::Layers;
use axtree::checkpoint::{Layout, LoadOptions, Published};
use axtree::nn::{self, Attention, Embedding, Linear, RmsNorm, Rotary};
use axtree::prelude::*;
use serde::Deserialize;

use super::cache::{Cache, KeyValues, NewTokens, any_block};
use super::rope::Llama3Scaling;
use super::{Config, LanguageModel, Storage};

/// The config fields, with their names from `config.json`.
#[derive(Clone, Deserialize)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub num_hidden_layers: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: Option<f64>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

#[derive(Clone, Tree)]
pub struct Llama {
    pub tokens: Embedding,
    pub blocks: Layers<Block>,
    pub norm: RmsNorm,
    /// `None` if the LM head is tied to `tokens`.
    pub output: Option<Embedding>,
    #[tree(static)]
    rope_theta: f64,
    #[tree(static)]
    rope_scaling: Option<Llama3Scaling>,
}

#[derive(Clone, Tree)]
pub struct Block {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    /// Maps this struct's paths to the checkpoint's tensor names.
    pub fn layout() -> Layout {
        Layout::new()
            .rename("tokens", "embed_tokens")
            .rename("blocks.{layer}.attention_norm", "layers.{layer}.input_layernorm")
            .rename("blocks.{layer}.query", "layers.{layer}.self_attn.q_proj")
            .rename("blocks.{layer}.key", "layers.{layer}.self_attn.k_proj")
            .rename("blocks.{layer}.value", "layers.{layer}.self_attn.v_proj")
            .rename("blocks.{layer}.attention_out", "layers.{layer}.self_attn.o_proj")
            .rename("blocks.{layer}.mlp_norm", "layers.{layer}.post_attention_layernorm")
            .rename("blocks.{layer}.gate", "layers.{layer}.mlp.gate_proj")
            .rename("blocks.{layer}.up", "layers.{layer}.mlp.up_proj")
            .rename("blocks.{layer}.down", "layers.{layer}.mlp.down_proj")
            .rename("output", "lm_head")
    }

    /// Loads the published model in `folder`, with stacked layers and f32 weights.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::load_as(folder, Storage::STACKED_F32)
    }

    pub fn load_as(folder: &Path, storage: Storage) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("/hidden_act", "silu")?;
        let rope_scaling = Llama3Scaling::of(&config)?;
        let mut settings: LlamaConfig = config.parse()?;
        // Newer versions of transformers store `rope_theta` inside `rope_parameters`.
        settings.rope_theta = settings.rope_theta.or(config.0["rope_parameters"]["rope_theta"].as_f64());
        let shapes = eval_shape(|| Self { rope_scaling, ..Self::init(&settings, &Key::new(0))? }.stored_as(storage))?;
        Published::open(folder)?.load_with(&shapes, &Self::layout(), &LoadOptions::new().cast_floats())
    }

    pub fn init(config: &LlamaConfig, key: &Key) -> Result<Self> {
        let (vocab, embed) = (("vocab", config.vocab_size), ("embed", config.hidden_size));
        let (head, mlp) = (("head", config.num_attention_heads), ("mlp", config.intermediate_size));
        let kv_head = ("kv_head", config.num_key_value_heads.unwrap_or(head.1));
        let head_dim = ("head_dim", config.head_dim.unwrap_or(embed.1 / head.1.max(1)));
        let norm = || RmsNorm::init(embed, config.rms_norm_eps);
        let block = |key: &Key| {
            let [q_key, k_key, v_key, out_key, gate_key, up_key, down_key] = key.split()?;
            Ok(Block {
                attention_norm: norm()?,
                query: Linear::init([embed], [head, head_dim], &q_key)?.without_bias(),
                key: Linear::init([embed], [kv_head, head_dim], &k_key)?.without_bias(),
                value: Linear::init([embed], [kv_head, head_dim], &v_key)?.without_bias(),
                attention_out: Linear::init([head, head_dim], [embed], &out_key)?.without_bias(),
                mlp_norm: norm()?,
                gate: Linear::init([embed], [mlp], &gate_key)?.without_bias(),
                up: Linear::init([embed], [mlp], &up_key)?.without_bias(),
                down: Linear::init([mlp], [embed], &down_key)?.without_bias(),
            })
        };
        let [tokens_key, blocks_key, output_key] = key.split()?;
        Ok(Self {
            tokens: Embedding::init(vocab, embed, &tokens_key)?,
            blocks: Stacked::init(("layer", config.num_hidden_layers), &blocks_key, block)?.into(),
            norm: norm()?,
            output: (!config.tie_word_embeddings).then(|| Embedding::init(vocab, embed, &output_key)).transpose()?,
            rope_theta: config.rope_theta.unwrap_or(10_000.0),
            rope_scaling: None,
        })
    }
}

impl Block {
    fn forward(
        &self,
        x: &NamedArray,
        new_tokens: &NewTokens,
        rotary: &Rotary,
        cached: Option<&mut KeyValues>,
    ) -> Result<NamedArray> {
        let normed = self.attention_norm.forward(x)?;
        let qkv = [
            rotary.apply(&self.query.forward(&normed)?)?,
            rotary.apply(&self.key.forward(&normed)?)?,
            self.value.forward(&normed)?,
        ];
        let attention = Attention::new("key", "head_dim").grouped("head", "kv_head");
        let x = (x + self.attention_out.forward(&new_tokens.attend(attention, qkv, cached)?))?;
        let normed = self.mlp_norm.forward(&x)?;
        x + self.down.forward(&(nn::silu(&self.gate.forward(&normed)?)? * self.up.forward(&normed))?)
    }
}

impl LanguageModel for Llama {
    fn separate_layers(self) -> Result<Self> {
        Ok(Self { blocks: self.blocks.separate()?, ..self })
    }

    fn embed(&self, ids: &NamedArray) -> Result<NamedArray> {
        self.tokens.forward(ids)
    }

    fn hidden(&self, inputs: &NamedArray, cache: Option<&mut Cache>) -> Result<NamedArray> {
        let new_tokens = NewTokens::of(inputs, cache.as_deref())?;
        let head_dim = any_block(&self.blocks)?.key.weight.axis("head_dim")?;
        let rotary = match &self.rope_scaling {
            Some(scaling) => scaling.rotary(&new_tokens.positions, head_dim, self.rope_theta)?,
            None => Rotary::new(&new_tokens.positions, head_dim, self.rope_theta)?,
        };
        let x = new_tokens.run_blocks(&self.blocks, inputs, cache, |block, x, cached| {
            block.forward(x, &new_tokens, &rotary, cached)
        })?;
        self.norm.forward(&x)
    }

    fn output(&self) -> &Embedding {
        self.output.as_ref().unwrap_or(&self.tokens)
    }

    fn cache(&self, capacity: usize) -> Result<Cache> {
        Cache::new(&self.blocks, &any_block(&self.blocks)?.key.weight, "kv_head", capacity)
    }
}
