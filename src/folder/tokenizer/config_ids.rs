//! Finding the config fields that hold token ids.

use serde_json::Value;

use crate::store::json::whole;

pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";

/// The special tokens that appear in keys such as XLM's `bos_index` and NeMo's `pad_id`.
const ROLES: [&str; 11] = ["bos", "eos", "eod", "eot", "pad", "unk", "mask", "sep", "cls", "im_start", "im_end"];

/// The token ids in the `value` of the config field `key`.
pub(crate) fn ids_in(key: &str, value: &Value) -> Vec<usize> {
    ids_in_mut(key, &mut value.clone()).into_iter().filter_map(|id| whole(id)).collect()
}

/// Like [`ids_in`], but returns mutable references, so that the ids can be renumbered.
pub(crate) fn ids_in_mut<'a>(key: &str, value: &'a mut Value) -> Vec<&'a mut Value> {
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| key.ends_with(ending));
    let names_role =
        key.rsplit_once('_').is_some_and(|(role, last)| ROLES.contains(&role) && ["id", "index"].contains(&last));
    // `forced_decoder_ids` holds (position, id) pairs, and `sequence_bias` holds (ids, bias) pairs.
    if ends_with(&["decoder_ids", "sequence_bias"]) {
        let id_position = usize::from(key.ends_with("decoder_ids"));
        let pairs = value.as_array_mut().into_iter().flatten();
        return pairs.filter_map(|pair| pair.get_mut(id_position)).flat_map(numbers).collect();
    }
    // Fields such as `max_new_tokens` are counts, not ids, even when there is one for each layer or image size.
    let is_list = key.ends_with("_tokens")
        && !key.contains("num_")
        && value.as_array().is_some_and(|items| !items.iter().any(Value::is_string));
    let is_table = ["lang_to_id", "task_to_id", "lang_code_to_id"].contains(&key);
    match names_role || is_list || is_table || ends_with(&["token_id", "token_ids", "token_index", "words_ids"]) {
        true => numbers(value),
        false => Vec::new(),
    }
}

/// All the whole numbers in `value`, at any depth.
fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(members) => members.values_mut().flat_map(numbers).collect(),
        value => whole(value).map(|_| value).into_iter().collect(),
    }
}
