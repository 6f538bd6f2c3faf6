//! Model folders written without the library, and read back by the `safetensors` crate.
#![allow(dead_code, reason = "two test binaries share this, and each uses a part")]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde_json::{Value, json};

pub const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Named = (String, Tensor);

impl Tensor {
    pub fn floats(&self) -> Vec<f32> {
        self.bytes.chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())).collect()
    }
}

pub fn raw(name: &str, dtype: &str, shape: &[usize], bytes: Vec<u8>) -> Named {
    (name.into(), Tensor { dtype: dtype.into(), shape: shape.into(), bytes })
}

/// `first`, `first + 1`, … as f32.
pub fn counting(name: &str, shape: &[usize], first: usize) -> Named {
    let values = (0..shape.iter().product()).map(|at: usize| (first + at) as f32);
    raw(name, "F32", shape, values.flat_map(f32::to_le_bytes).collect())
}

/// A file with this header, padded so that the data is misaligned.
pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{header}{}", " ".repeat((9 - header.len() % 8) % 8));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A file whose data is in the opposite order to its header.
pub fn safetensors(tensors: &[Named]) -> Vec<u8> {
    let data: Vec<u8> = tensors.iter().rev().flat_map(|tensor| tensor.1.bytes.iter().copied()).collect();
    let (mut header, mut end) = (json!({ "__metadata__": { "format": "pt", "author": "é" } }), data.len());
    for (name, Tensor { dtype, shape, bytes }) in tensors {
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end - bytes.len(), end] });
        end -= bytes.len();
    }
    with_header(&header.to_string(), &data)
}

/// A path in a temporary folder of its own.
pub struct Folder(PathBuf, tempfile::TempDir);

impl AsRef<Path> for Folder {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl Folder {
    pub fn absent() -> Self {
        let parent = tempfile::tempdir().unwrap();
        Self(parent.path().join("mon modèle"), parent)
    }

    pub fn new(config: Value, tensors: &[Named]) -> Self {
        Self::absent().with("config.json", format!("{config:#}\n")).with(WEIGHTS, safetensors(tensors))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.0.join(name).parent().unwrap()).unwrap();
        fs::write(self.0.join(name), content).unwrap();
        self
    }

    pub fn with_setting(self, key: &str, value: Value) -> Self {
        let mut config = self.json("config.json");
        config[key] = value;
        self.with("config.json", format!("{config:#}\n"))
    }

    pub fn with_tensors(self, more: &[Named]) -> Self {
        let mut tensors = self.tensors();
        tensors.extend(more.iter().cloned());
        self.with(WEIGHTS, safetensors(&tensors.into_iter().collect::<Vec<_>>()))
    }

    pub fn without(self, name: &str) -> Self {
        fs::remove_file(self.0.join(name)).unwrap();
        self
    }

    /// The tensors of layer 1 in one shard, and the rest in another.
    pub fn sharded(self) -> Self {
        let (second, first): (Vec<_>, Vec<_>) = self.tensors().into_iter().partition(|tensor| tensor.0.contains(".1."));
        let (mut folder, mut index) = (self.without(WEIGHTS), json!({ "metadata": { "total_size": 0 } }));
        for (shard, tensors) in
            [("model-00001-of-00002.safetensors", first), ("model-00002-of-00002.safetensors", second)]
        {
            tensors.iter().for_each(|tensor| index["weight_map"][&tensor.0] = shard.into());
            folder = folder.with(shard, safetensors(&tensors));
        }
        folder.with("model.safetensors.index.json", format!("{index:#}"))
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.join(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        names_in(&self.0)
    }

    /// What is in the folder above, this path included.
    pub fn neighbours(&self) -> Vec<String> {
        names_in(self.1.path())
    }

    pub fn tensors(&self) -> BTreeMap<String, Tensor> {
        let shards =
            || self.names().into_iter().filter(|name| name.ends_with(".safetensors")).map(|name| self.read(&name));
        let files = if self.0.is_dir() { shards().collect() } else { vec![fs::read(&self.0).unwrap()] };
        let tensors = files.iter().flat_map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors());
        tensors.map(|(name, view)| raw(&name, &view.dtype().to_string(), view.shape(), view.data().into())).collect()
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        self.tensors()[name].floats()
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Part of a GPT-2, with as many layers as heads, and an MLP as wide as the vocabulary is long.
pub fn gpt2() -> Folder {
    let config = json!({
        "model_type": "gpt2", "vocab_size": 8, "n_positions": 3, "n_ctx": 3, "n_embd": 2, "n_head": 2, "n_layer": 2,
        "eos_token_id": 7,
    });
    let mut tensors = vec![counting("wte.weight", &[8, 2], 0), counting("wpe.weight", &[3, 2], 0)];
    for layer in 0..2 {
        let own = |name: &str, shape: &[usize]| counting(&format!("h.{layer}.{name}"), shape, 100 * (layer + 1));
        tensors.extend([own("attn.c_attn.bias", &[6]), own("attn.c_proj.weight", &[2, 2])]);
        tensors.extend([own("mlp.c_fc.weight", &[2, 8]), own("mlp.c_proj.weight", &[8, 2])]);
        tensors.push(raw(&format!("h.{layer}.attn.bias"), "U8", &[1, 1, 3, 3], vec![1, 0, 0, 1, 1, 0, 1, 1, 1]));
    }
    Folder::new(config, &tensors)
}

/// Part of a Llama with 4 heads in 2 groups.
pub fn llama() -> Folder {
    let config = json!({
        "model_type": "llama", "vocab_size": 16, "hidden_size": 12, "intermediate_size": 5, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32,
    });
    let mut tensors = vec![counting("model.embed_tokens.weight", &[16, 12], 0)];
    for layer in 0..2 {
        let own = |name: &str, shape: &[usize]| counting(&format!("model.layers.{layer}.{name}"), shape, 0);
        tensors.extend([own("self_attn.q_proj.bias", &[12]), own("self_attn.k_proj.bias", &[6])]);
        tensors.push(own("mlp.up_proj.weight", &[5, 12]));
    }
    Folder::new(config, &tensors)
}

/// A GPT-2 with one shard for each of its layers.
pub fn many_shards(layers: usize) -> Folder {
    let config = json!({ "model_type": "gpt2", "n_layer": layers, "n_embd": 2, "vocab_size": 76 });
    let mut source = Folder::absent().with("config.json", config.to_string());
    let mut index = json!({});
    for layer in 0..layers {
        let mut tensors = vec![counting(&format!("h.{layer}.mlp.c_fc.bias"), &[8], layer)];
        tensors.extend((layer == 0).then(|| counting("wte.weight", &[76, 2], 0)));
        let shard = format!("model-{:05}-of-{layers:05}.safetensors", layer + 1);
        tensors.iter().for_each(|tensor| index["weight_map"][&tensor.0] = shard.as_str().into());
        source = source.with(&shard, safetensors(&tensors));
    }
    source.with("model.safetensors.index.json", index.to_string())
}
