//! Reading the files of a model folder that list tokens.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::error::{Error, Result, bail, ensure, err};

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

/// What [`TOKENIZER`] says that the loaded tokenizer does not tell.
#[derive(Deserialize)]
pub(super) struct Outline {
    pub model: ModelOutline,
}

#[derive(Deserialize)]
pub(super) struct ModelOutline {
    pub unk_id: Option<u32>,
}

/// The tokenizer files of one folder. A file that is absent reads as an empty object.
pub(super) struct Listings {
    folder: PathBuf,
    pub tokenizer: String,
    pub outline: Outline,
    config: Object,
    special_map: Object,
    /// From [`DECODER`].
    pub decoder: BTreeMap<u32, Entry>,
    /// From [`ADDED`].
    pub added: BTreeMap<String, u32>,
}

impl Listings {
    pub fn read(folder: &Path) -> Result<Self> {
        let Some(tokenizer) = read_text(&folder.join(TOKENIZER))? else {
            bail!(
                Tokenizer,
                "{} has no {TOKENIZER}; transformers writes one with \
                 `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
                folder.display()
            );
        };
        let config: Object = read_json(&folder.join(CONFIG))?;
        let decoder = config.get(DECODER).map_or(Ok(None), Option::deserialize);
        let decoder =
            decoder.map_err(|cause| damaged(&folder.join(CONFIG), format_args!("in `{DECODER}`: {cause}")))?;
        Ok(Self {
            folder: folder.to_owned(),
            outline: serde_json::from_str(&tokenizer).map_err(|cause| damaged(&folder.join(TOKENIZER), cause))?,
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
        let lists = self.special_files().flat_map(|file| SPECIAL_LISTS.map(|key| file.get(key)?.as_array()));
        tokens.extend(lists.flatten().flatten().filter_map(content).map(str::to_owned));
        tokens
    }

    /// The source of the chat template, from the first place that has one.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some(source) = read_text(&self.path("chat_template.jinja"))? {
            return Ok(Some(source));
        }
        match default_template(&self.config) {
            None => Ok(default_template(&read_json(&self.path("chat_template.json"))?)),
            source => Ok(source),
        }
    }
}

/// A special token is written as its text, or as an [`Entry`].
pub(super) fn content(token: &Value) -> Option<&str> {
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
    err!(Tokenizer, "{} is damaged: {cause}", path.display())
}

pub(super) fn read_text(path: &Path) -> Result<Option<String>> {
    let mut text = match std::fs::read_to_string(path) {
        Ok(text) => text,
        Err(cause) if cause.kind() == NotFound => return Ok(None),
        Err(cause) => return Err(Error::io("read", path, cause)),
    };
    ensure!(
        !text.starts_with("version https://git-lfs"),
        Tokenizer,
        "{} is a Git LFS pointer; run `git lfs pull` in its folder",
        path.display()
    );
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}

fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    read_text(path)?
        .map_or_else(|| Ok(T::default()), |text| serde_json::from_str(&text).map_err(|cause| damaged(path, cause)))
}
