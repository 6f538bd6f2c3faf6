//! Reading the files of a model folder that list tokens.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::error::{Error, ErrorKind, Result, bail, ensure, err};
use crate::store::json::{JsonFile, read_text};
use crate::store::text::{Plain, shown};

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_MAP: &str = "special_tokens_map.json";
pub(super) const ADDED: &str = "added_tokens.json";

/// The key of [`CONFIG`] that maps ids to added tokens.
pub(super) const DECODER: &str = "added_tokens_decoder";
/// The keys of [`CONFIG`] and [`SPECIAL_MAP`] that list special tokens with no role, the newer first.
pub(super) const SPECIAL_LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

type Object = Map<String, Value>;

/// An added token as the files write it, with the fields in transformers' order.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Entry {
    pub content: String,
    #[serde(default)]
    lstrip: bool,
    normalized: Option<bool>,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    special: bool,
}

impl From<Entry> for AddedToken {
    fn from(Entry { content, lstrip, normalized, rstrip, single_word, special }: Entry) -> Self {
        Self { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

impl From<AddedToken> for Entry {
    fn from(AddedToken { content, single_word, lstrip, rstrip, normalized, special }: AddedToken) -> Self {
        Self { content, lstrip, normalized: Some(normalized), rstrip, single_word, special }
    }
}

/// The tokenizer files of one folder. A file that is absent reads as an empty object.
pub(super) struct Listings {
    folder: PathBuf,
    pub tokenizer: JsonFile,
    config: Object,
    special_map: Object,
    /// From [`DECODER`].
    pub decoder: BTreeMap<u32, Entry>,
    /// From [`ADDED`].
    pub added: BTreeMap<String, u32>,
}

impl Listings {
    pub fn read(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), Io, "{} is not a folder; a tokenizer is read from its model's folder", shown(folder));
        let Some(tokenizer) = read(&folder.join(TOKENIZER), JsonFile::read)? else {
            bail!(
                Tokenizer,
                "{} has no {TOKENIZER}; transformers writes one with \
                 `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
                shown(folder)
            );
        };
        let config: Object = read_json(&folder.join(CONFIG))?;
        let decoder = config.get(DECODER).map_or(Ok(None), Option::deserialize);
        let decoder =
            decoder.map_err(|cause| damaged(&folder.join(CONFIG), format_args!("in `{DECODER}`: {cause}")))?;
        Ok(Self {
            folder: folder.to_owned(),
            tokenizer,
            special_map: read_json(&folder.join(SPECIAL_MAP))?,
            decoder: decoder.unwrap_or_default(),
            added: read_json(&folder.join(ADDED))?,
            config,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn file(&self, name: &str) -> Result<Option<JsonFile>> {
        if name == TOKENIZER { Ok(Some(self.tokenizer.clone())) } else { read(&self.path(name), JsonFile::read) }
    }

    /// The files that name special tokens, the one that wins last. transformers reads the older map
    /// only if the config does not list the added tokens.
    fn special_files(&self) -> impl Iterator<Item = &Object> {
        [&self.config, &self.special_map].into_iter().take(if self.config.contains_key(DECODER) { 1 } else { 2 })
    }

    /// The special tokens that have a role, by its name, such as `eos_token`.
    pub fn roles(&self) -> BTreeMap<String, String> {
        let named_extras = self.special_files().filter_map(|file| file.get(SPECIAL_LISTS[0])?.as_object());
        let pairs = self.special_files().chain(named_extras).flatten().filter(|(key, _)| key.ends_with("_token"));
        pairs.filter_map(|(key, token)| Some((key.clone(), content(token)?.to_owned()))).collect()
    }

    /// All special tokens, in the order in which transformers registers those that have no id yet.
    pub fn special_tokens(&self) -> Vec<String> {
        let mut roles = self.roles();
        let standard = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
        let mut tokens: Vec<String> =
            standard.iter().filter_map(|role| roles.remove(&format!("{role}_token"))).collect();
        tokens.extend(roles.into_values());
        tokens.extend(self.extra_special_tokens().map(str::to_owned));
        tokens
    }

    /// The special tokens that have no role. One that both files list comes twice.
    pub fn extra_special_tokens(&self) -> impl Iterator<Item = &str> {
        let lists = self.special_files().flat_map(|file| SPECIAL_LISTS.map(|key| file.get(key)?.as_array()));
        lists.flatten().flatten().filter_map(content)
    }

    /// The source of the chat template, from the first place that has one.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some(source) = read(&self.path("chat_template.jinja"), read_text)? {
            return Ok(Some(source));
        }
        match default_template(&self.config) {
            None => Ok(default_template(&read_json(&self.path("chat_template.json"))?)),
            source => Ok(source),
        }
    }
}

/// A special token is written as its text, or as an [`Entry`].
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// `chat_template` is one source, or a list of named ones.
fn default_template(file: &Object) -> Option<String> {
    let source = match file.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|template| template["name"] == "default")?["template"],
        source => source,
    };
    source.as_str().map(str::to_owned)
}

pub(super) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    err!(Tokenizer, "{} is damaged: {}", shown(path), Plain(&cause.to_string()))
}

/// Reads a file that may be absent. A broken link is not absent.
fn read<T>(path: &Path, reader: fn(&Path) -> Result<T>) -> Result<Option<T>> {
    let file = path.symlink_metadata().is_ok().then(|| reader(path)).transpose();
    file.map_err(|error| if error.kind() == ErrorKind::Checkpoint { err!(Tokenizer, "{error}") } else { error })
}

fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let Some(file) = read(path, JsonFile::read)? else { return Ok(T::default()) };
    file.get(&[]).ok_or_else(|| damaged(path, "one of its values is of the wrong type"))
}
