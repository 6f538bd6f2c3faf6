//! A first version of an axis map, for a person to complete.

use std::collections::{BTreeMap, HashSet};

use super::inspect::Summary;
use super::source::FORMAT;
use crate::store::text::Plain;

/// The config keys that usually state each axis.
const USUAL: [(&str, &[&str]); 5] = [
    ("vocab", &["vocab_size"]),
    ("position", &["max_position_embeddings", "n_positions"]),
    ("layer", &["num_hidden_layers", "num_layers", "n_layer", "n_layers"]),
    ("mlp", &["intermediate_size", "ffn_dim", "d_ff", "n_inner"]),
    ("embed", &["hidden_size", "d_model", "n_embd", "dim"]),
];

/// `text` as a TOML string, whose escapes include JSON's.
fn literal(text: &str) -> String {
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
    serde_json::Value::from(text).to_string().chars().map(escape).collect()
}

impl Summary {
    /// An axis map in TOML for these tensors. A dimension is named where exactly one of the config's
    /// numbers has its size. Where several do it is `"?"`, and the map is refused until that is replaced.
    pub fn draft_map(&self) -> String {
        let usual = |key: &str| USUAL.iter().find(|usual| usual.1.contains(&key)).map(|usual| usual.0);
        let is_size = |key: &str| !key.ends_with("_id") && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let stated = |size: usize| self.numbers.iter().filter(move |own| own.1 == size && size > 1 && is_size(&own.0));
        let (mut axes, mut tensors, mut listed) = (BTreeMap::new(), String::new(), HashSet::new());
        for (name, tensor, _) in self.folded().into_iter().filter(|row| listed.insert(row.0.clone())) {
            let (mut dims, mut doubts) = (Vec::new(), Vec::new());
            for &size in &tensor.shape {
                let mut names = Vec::new();
                for (key, _) in stated(size).filter(|own| usual(&own.0) != Some("layer")) {
                    names.push(usual(key).unwrap_or(key).to_owned());
                    axes.insert(names[names.len() - 1].clone(), format!("config = {}", literal(key)));
                }
                dims.push(match &names[..] {
                    [] => size.to_string(),
                    [only] if dims.contains(only) => {
                        axes.insert(format!("{only}_{}", dims.len()), format!("same_as = {}", literal(only)));
                        format!("{only}_{}", dims.len())
                    }
                    [only] => only.clone(),
                    several => {
                        doubts.push(format!("{size} is {}", several.join(" or ")));
                        "?".into()
                    }
                });
            }
            for stack in name.split('.').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
                let key = self.numbers.iter().find(|own| usual(&own.0) == Some(stack));
                axes.insert(stack.into(), key.map_or(String::new(), |key| format!("config = {}", literal(&key.0))));
            }
            doubts.dedup();
            let comment = if doubts.is_empty() { String::new() } else { format!(" # {}", doubts.join("; ")) };
            tensors += &format!(
                "\n{} = [{}]{comment}",
                literal(&name),
                crate::error::list(dims.iter().map(|dim| literal(dim)))
            );
        }
        let axes: String = axes.iter().map(|(name, fields)| format!("{} = {{ {fields} }}\n", Plain(name))).collect();
        format!(
            "# A draft, made from sizes alone. Check every name, replace each \"?\", and name the numbers that are\n\
             # products of axes, as in \"3 * embed\".\nformat = {FORMAT}\n\n[axes]\n{axes}\n[tensors]{tensors}"
        )
    }
}
