//! The added and special tokens that a tokenizer's files list, and its chat template.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::files::{ADDED, ADDED_TOKENS, CONFIG, DECODER, TOKENIZER, TokenizerFiles};
use crate::error::{Error, ErrorKind, Result, bail, ensure, err};
use crate::store::json::{JsonFile, whole};
use crate::store::text::{Plain, quoted, shown};

pub(crate) const SPECIAL_MAP: &str = "special_tokens_map.json";
/// The keys of [`CONFIG`] and [`SPECIAL_MAP`] that list special tokens without a role. The newer key is first.
pub(crate) const SPECIAL_LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

type JsonObject = Map<String, Value>;

/// An added token as the files write it, with the fields in transformers' order.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct AddedTokenEntry {
    pub content: String,
    #[serde(default)]
    pub lstrip: bool,
    pub normalized: Option<bool>,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
    #[serde(default)]
    pub special: bool,
}

/// The parsed tokenizer files of one folder. A missing file is read as an empty object.
pub(crate) struct Listings {
    files: TokenizerFiles,
    pub tokenizer: JsonFile,
    config: JsonObject,
    special_map: JsonObject,
    /// The added tokens by id, from [`DECODER`] in the tokenizer's config.
    pub decoder: BTreeMap<u32, AddedTokenEntry>,
    /// The ids of added tokens, from [`ADDED`].
    pub added: BTreeMap<String, u32>,
}

impl Listings {
    pub fn read(folder: &Path) -> Result<Self> {
        ensure!(
            folder.is_dir(),
            Io,
            "{} is not a folder; give the model folder that holds the tokenizer's files",
            shown(folder)
        );
        let files = TokenizerFiles::new(folder);
        let Some(tokenizer) = files.json(TOKENIZER).map_err(as_tokenizer_error)? else {
            bail!(
                Tokenizer,
                "{} has no {TOKENIZER}; create it in Python with \
                 `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
                shown(folder)
            );
        };
        let config: JsonObject = read_json(&files, CONFIG)?;
        let decoder = config.get(DECODER).map_or(Ok(None), Option::deserialize);
        let decoder =
            decoder.map_err(|cause| damaged(&folder.join(CONFIG), format_args!("in `{DECODER}`: {cause}")))?;
        Ok(Self {
            tokenizer,
            special_map: read_json(&files, SPECIAL_MAP)?,
            decoder: decoder.unwrap_or_default(),
            added: added_ids(&files)?,
            config,
            files,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.files.path(name)
    }

    pub fn file(&self, name: &str) -> Result<Option<JsonFile>> {
        if name == TOKENIZER {
            Ok(Some(self.tokenizer.clone()))
        } else {
            self.files.json(name).map_err(as_tokenizer_error)
        }
    }

    /// Checks that each added token gets the id that the files claim for it. `loaded_id` gives the id after loading.
    ///
    /// Loading renumbers added tokens consecutively. If the files leave a gap or disagree, a new token could not have
    /// the same id in every file and every library.
    pub fn check_ids(&self, loaded_id: impl Fn(&str) -> Option<u32>) -> Result<()> {
        #[derive(Deserialize)]
        struct TokenWithId {
            id: u32,
            content: String,
        }
        let numbered: Vec<TokenWithId> = self.tokenizer.get(&[ADDED_TOKENS]).unwrap_or_default();
        let claims = (numbered.iter().map(|entry| (TOKENIZER, &entry.content, entry.id)))
            .chain(self.decoder.iter().map(|(&id, entry)| (CONFIG, &entry.content, id)))
            .chain(self.added.iter().map(|(token, &id)| (ADDED, token, id)));
        for (name, token, claimed) in claims {
            ensure!(
                loaded_id(token) == Some(claimed),
                Tokenizer,
                "{} gives {} the id {claimed}, but the token gets another id when it is loaded: the tokenizer's files \
                 leave a gap or disagree; fix the ids in those files first",
                shown(&self.path(name)),
                quoted(token)
            );
        }
        Ok(())
    }

    /// The files that name special tokens, in rising priority. transformers reads the older `special_tokens_map.json`
    /// only if the config does not list the added tokens.
    fn special_files(&self) -> impl Iterator<Item = &JsonObject> {
        [&self.config, &self.special_map].into_iter().take(if self.config.contains_key(DECODER) { 1 } else { 2 })
    }

    /// The special tokens that have a role, keyed by the role's name, such as `eos_token`.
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

    /// The special tokens that have no role. A token that both files list is returned twice.
    pub fn extra_special_tokens(&self) -> impl Iterator<Item = &str> {
        let lists = self.special_files().flat_map(|file| SPECIAL_LISTS.map(|key| file.get(key)?.as_array()));
        lists.flatten().flatten().filter_map(content)
    }

    /// The source of the chat template, from the first place that has one.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some(source) = self.files.text("chat_template.jinja").map_err(as_tokenizer_error)? {
            return Ok(Some(source));
        }
        match default_template(&self.config) {
            None => Ok(default_template(&read_json(&self.files, "chat_template.json")?)),
            source => Ok(source),
        }
    }
}

/// The text of a special token, which files write either as a string or as an [`AddedTokenEntry`].
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The default chat template. `chat_template` is either one template or a list of named templates.
fn default_template(file: &JsonObject) -> Option<String> {
    let source = match file.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|template| template["name"] == "default")?["template"],
        source => source,
    };
    source.as_str().map(str::to_owned)
}

/// The error for a tokenizer file that cannot be interpreted.
pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    err!(Tokenizer, "{} is damaged: {}", shown(path), Plain(&cause.to_string()))
}

/// Changes the kind of a parse error from `Checkpoint` to `Tokenizer`.
fn as_tokenizer_error(error: Error) -> Error {
    if error.kind() == ErrorKind::Checkpoint { err!(Tokenizer, "{error}") } else { error }
}

fn read_json(files: &TokenizerFiles, name: &str) -> Result<JsonObject> {
    let Some(file) = files.json(name).map_err(as_tokenizer_error)? else { return Ok(JsonObject::new()) };
    file.get(&[]).ok_or_else(|| {
        damaged(&files.path(name), "one of its numbers is out of range, or one of its strings is not valid Unicode")
    })
}

fn added_ids(files: &TokenizerFiles) -> Result<BTreeMap<String, u32>> {
    let numbered = |(token, id): (String, Value)| match whole(&id).and_then(|id| id.try_into().ok()) {
        Some(id) => Ok((token, id)),
        None => Err(damaged(&files.path(ADDED), format_args!("the id of `{token}` is not a whole number"))),
    };
    read_json(files, ADDED)?.into_iter().map(numbered).collect()
}
