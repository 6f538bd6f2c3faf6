//! Guesses from their names which config fields are the sizes of which axes. Only drafts use this.

use super::axis_rule::Role;
use super::formula::syntax::{is_name, spelled};
use crate::folder::config::{ConfigScope, LABEL_NAMES, ModelConfig};

/// The keys that usually hold each axis's size, without any `encoder_` or `decoder_`.
const USUAL: [(Role, &[&str]); 9] = [
    (Role::Vocab, &["vocab_size"]),
    (Role::Position, &["max_position_embeddings", "n_positions", "max_target_positions"]),
    (Role::Layer, &["num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks"]),
    (Role::Mlp, &["intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff", "n_inner", "ffn_hidden_size"]),
    (Role::Embed, &["hidden_size", "d_model", "n_embd", "dim"]),
    (Role::Head, &["num_attention_heads", "attention_heads", "num_heads", "n_head", "n_heads"]),
    (Role::KvHead, &["num_key_value_heads", "num_kv_heads"]),
    (Role::HeadDim, &["head_dim", "d_kv"]),
    (Role::Expert, &["num_experts", "num_local_experts", "n_routed_experts"]),
];

/// Suffixes that mark a key as a tensor size, as opposed to a window, a count or a threshold.
const SIZE_ENDINGS: [&str; 7] = ["_size", "_dim", "_channels", "_rank", "_positions", "_bins", "_buckets"];

/// A dimension up to this size could just as well be a convolution kernel's, which the config need not mention.
const MAX_KERNEL: usize = 8;

/// The part of a model that a tensor name or a config key belongs to, judging by its words.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct ModelPart {
    /// `vision` or `audio`, or `None` for the language model.
    modality: Option<&'static str>,
    /// `encoder` or `decoder`.
    side: Option<&'static str>,
}

impl ModelPart {
    pub fn of<'a>(segments: impl Iterator<Item = &'a str>) -> Self {
        let words: Vec<&str> = segments.flat_map(|segment| segment.split('_')).collect();
        let modality = words.iter().find_map(|word| match *word {
            "vision" | "visual" | "image" => Some("vision"),
            "audio" | "speech" => Some("audio"),
            _ => None,
        });
        // Use the first match, since a decoder layer contains a module called `encoder_attn`.
        let side = words.iter().find_map(|word| ["encoder", "decoder"].into_iter().find(|side| side == word));
        Self { modality, side }
    }

    /// How well a config key from the part `key` matches a tensor in this part: `None` if it cannot apply, `Some(true)`
    /// if it names the same side, and `Some(false)` if it names no side.
    pub fn fit(self, key: Self, all: &[SizeKey]) -> Option<bool> {
        let has_own_keys = all.iter().any(|other| other.role.is_some() && other.place.modality == self.modality);
        let same_part = key.modality == self.modality || (key.modality.is_none() && !has_own_keys);
        (same_part && (key.side.is_none() || key.side == self.side)).then_some(key.side.is_some())
    }

    /// An axis name for this part that is based on `stem` and is not `taken`.
    pub fn axis_name(self, stem: &str, taken: impl Fn(&str) -> bool) -> String {
        let words = self.modality.or(self.side).filter(|word| !stem.contains(word)).into_iter().chain([stem]);
        let name = words.collect::<Vec<_>>().join("_");
        let mut names = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
        names.find(|name| !taken(name) && spelled(name) == *name).unwrap_or_default()
    }
}

/// A config field that holds an integer.
pub(super) struct SizeKey {
    pub key: String,
    pub size: usize,
    pub role: Option<Role>,
    /// Whether the field is likely to be the size of a dimension.
    pub is_size: bool,
    pub place: ModelPart,
    /// The name to give the axis, if the draft uses this field.
    pub axis: String,
}

/// The config fields that may be sizes, each with a guessed role and a unique axis name.
pub(super) fn size_keys(config: &ModelConfig) -> Vec<SizeKey> {
    let mut values = config.values();
    // Put the text config first, so that duplicates of its fields can be skipped.
    values.sort_by_key(|(key, _)| !ConfigScope::of(key).0.is_text());
    let mut keys: Vec<SizeKey> = Vec::new();
    for (key, value) in &values {
        let (Some(size), last) = (value.as_u64().and_then(|size| usize::try_from(size).ok()), ConfigScope::of(key).1)
        else {
            continue;
        };
        let is_copy = |other: &SizeKey| {
            ConfigScope::of(&other.key).0.is_text() && ConfigScope::of(&other.key).1 == key && other.size == size
        };
        let is_id = last.ends_with("_id") || last.ends_with("_index") || key.contains("label2id");
        if is_id || !key.is_ascii() || !key.split('.').all(is_name) || keys.iter().any(is_copy) {
            continue;
        }
        let bare = last.replace("encoder_", "").replace("decoder_", "");
        let role = USUAL.iter().find(|(_, usual)| usual.contains(&bare.as_str())).map(|(role, _)| *role);
        let is_size = role.is_some() || (size > MAX_KERNEL && SIZE_ENDINGS.iter().any(|ending| last.ends_with(ending)));
        let place = ModelPart::of(key.split('.'));
        keys.push(SizeKey { key: key.clone(), size, role, is_size, place, axis: String::new() });
    }
    let labels = config.object(&ConfigScope::default().inner(LABEL_NAMES)).map(|labels| labels.len());
    keys.extend(labels.map(|size| SizeKey {
        key: LABEL_NAMES.into(),
        size,
        role: Some(Role::Label),
        is_size: true,
        place: ModelPart::default(),
        axis: String::new(),
    }));
    for index in 0..keys.len() {
        let SizeKey { key, role, place, .. } = &keys[index];
        // If only one axis has this role, its name needs no prefix.
        let is_alone = role.is_some() && keys.iter().filter(|other| other.role == *role).count() == 1;
        let place = if is_alone { ModelPart::default() } else { *place };
        let stem = role.map_or(ConfigScope::of(key).1, |role| role.name());
        keys[index].axis = place.axis_name(stem, |name| keys.iter().any(|other| other.axis == name));
    }
    keys
}
