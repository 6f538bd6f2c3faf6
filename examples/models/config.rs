//! A published model's `config.json`.

use std::path::Path;

use axtree::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub struct Config(pub Value);

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let failed = |cause: &dyn std::fmt::Display| Error::other(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(&path).map_err(|cause| failed(&cause))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map(Self).map_err(|cause| failed(&cause))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.0).map_err(|cause| Error::other(format!("config.json: {cause}")))
    }

    /// The EOS token ids. `eos_token_id` may be a single id or a list.
    pub fn eos_ids(&self) -> Vec<i32> {
        let field = &self.0["eos_token_id"];
        let ids = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
        ids.iter().filter_map(|id| id.as_i64()?.try_into().ok()).collect()
    }

    /// Fails if the config field at the JSON pointer `setting` is present and is not `supported`. Such a variant of the
    /// model has the same tensors, so it would load without an error and then compute wrong results.
    pub fn require(&self, setting: &str, supported: impl Into<Value>) -> Result<()> {
        match (self.0.pointer(setting), supported.into()) {
            (Some(value), supported) if *value != supported => Err(Error::other(format!(
                "config.json sets {} to {value}, but this example supports only {supported}",
                &setting[1..]
            ))),
            _ => Ok(()),
        }
    }
}
