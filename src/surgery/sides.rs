//! The files beside the weights, and the sizes that they state.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use super::axes::Plans;
use super::{ResizeReport, SettingChange};
use crate::axis_map::model::{Model, Naming};
use crate::error::{Result, ensure};
use crate::folder::files::{files_under, is_other_weights, watch};
use crate::folder::{CONFIG, tokenizer};
use crate::store::header::{Entry, Header};
use crate::store::json::{JsonFile, read_text, whole};
use crate::store::native::Description;
use crate::store::stamp::Watched;
use crate::store::text::{quoted, shown};

/// Where tokenizers and their wrappers cut or pad a text.
const LENGTH_LIMITS: [(&str, &[&str]); 6] = [
    (tokenizer::CONFIG, &["model_max_length"]),
    (tokenizer::CONFIG, &["max_length"]),
    (tokenizer::CONFIG, &["max_len"]),
    (tokenizer::TOKENIZER, &["truncation", "max_length"]),
    (tokenizer::TOKENIZER, &["padding", "strategy", "Fixed"]),
    ("sentence_bert_config.json", &["max_seq_length"]),
];

/// transformers writes 1e30 for no limit.
const NO_LIMIT: usize = 1 << 31;

pub(super) enum Side {
    /// A file to copy.
    File(Watched),
    Text(String),
}

impl Side {
    pub fn len(&self) -> u64 {
        match self {
            Self::File(file) => file.len(),
            Self::Text(text) => text.len() as u64,
        }
    }
}

/// What goes into the output besides tensors.
pub(super) struct Sides {
    is_folder: bool,
    files: BTreeMap<String, Side>,
    /// The files of the source that these come from, edited or not.
    pub sources: Vec<Watched>,
    /// A saved tree's description, which is in the metadata of its weights.
    description: Option<Description>,
}

impl Sides {
    pub fn list(model: &Model, report: &mut ResizeReport) -> Result<Self> {
        let description = if let Naming::Saved(description) = &model.naming { Some(description.clone()) } else { None };
        let mut sides =
            Self { is_folder: model.weights.is_folder, files: BTreeMap::new(), sources: Vec::new(), description };
        if !sides.is_folder {
            if model.config.is_some() {
                report
                    .warnings
                    .push(format!("the {CONFIG} beside the file is not written; give the folder to have it follow"));
            }
            return Ok(sides);
        }
        let (names, skipped) = files_under(&model.weights.path)?;
        for name in names.into_iter().filter(|name| !model.weights.has_file(name)) {
            // An adapter's config would have transformers look for its weights, which are stale.
            if is_other_weights(&name) || (name == "adapter_config.json" && model.config.is_some()) {
                report.left_out.push(name);
            } else {
                let file = watch(&model.weights, &name)?;
                sides.sources.push(file.clone());
                sides.files.insert(name, Side::File(file));
            }
        }
        report.left_out.extend(skipped);
        Ok(sides)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Where the files that are copied lie.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files.values().filter_map(|side| if let Side::File(file) = side { Some(file.path.clone()) } else { None })
    }

    /// The tensors in side files, under names that include the file's.
    pub fn tensors(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for path in self.paths().filter(|path| path.extension().is_some_and(|extension| extension == "safetensors")) {
            let named = |entry: Entry| Entry { name: format!("{}: {}", path.display(), entry.name), ..entry };
            entries.extend(Header::open(&path)?.tensors.into_iter().map(|stored| named(stored.entry)));
        }
        Ok(entries)
    }

    pub fn replace(&mut self, files: Vec<(String, String)>) -> Result<()> {
        ensure!(self.is_folder || files.is_empty(), InvalidArgument, "this needs a model's folder, not one file");
        self.files.extend(files.into_iter().map(|(name, text)| (name, Side::Text(text))));
        Ok(())
    }

    pub fn path(&self, name: &str) -> Option<&PathBuf> {
        if let Side::File(file) = self.files.get(name)? { Some(&file.path) } else { None }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let text = |side: &Side| match side {
            Side::File(file) => read_text(&file.path),
            Side::Text(text) => Ok(text.clone()),
        };
        self.files.get(name).map(text).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<JsonFile>> {
        let label = || self.path(name).map_or(name.into(), |path| shown(path));
        self.text(name)?.map(|text| JsonFile::parse(text).map_err(|error| error.context(label()))).transpose()
    }

    /// Sets a value in a JSON file, if the file is there and `new` gives one for the present value.
    pub fn edit(
        &mut self,
        name: &str,
        keys: &[&str],
        report: &mut ResizeReport,
        new: impl FnOnce(Option<&Value>) -> Option<Value>,
    ) -> Result<()> {
        let Some(mut file) = self.json(name)? else { return Ok(()) };
        let old = file.get::<Value>(keys);
        if let Some(new) = new(old.as_ref()).filter(|new| Some(new) != old.as_ref()) {
            file.set(keys, &new);
            self.files.insert(name.into(), Side::Text(file.text().into()));
            let (old, new) = (old.map(|old| old.to_string()), Some(new.to_string()));
            report.settings.push(SettingChange { file: name.into(), key: keys.join("."), old, new });
        }
        Ok(())
    }

    /// Updates the sizes that files other than the config state.
    pub fn follow(&mut self, plans: &Plans, report: &mut ResizeReport) -> Result<()> {
        for (name, size) in self.description.iter_mut().flat_map(|description| description.sizes.values_mut()) {
            *size = plans.get(name).map_or(*size, |plan| plan.sizes().1);
        }
        // Its weights may be in a format whose shapes cannot be read.
        if let Some(dense) = self.files.keys().find(|name| name.ends_with("_Dense/config.json")) {
            ensure!(
                !plans.contains_key("embed"),
                Checkpoint,
                "the module of {} takes `embed` as it is, and cannot follow",
                quoted(dense)
            );
        }
        let number = |value: Option<&Value>| whole(value?);
        let usable =
            |axis: &str| plans.get(axis).map(|plan| (plan.sizes().0 - plan.reserved, plan.sizes().1 - plan.reserved));
        let mut stated = vec![
            ("vocab", tokenizer::CONFIG.to_owned(), "vocab_size"),
            ("position", "generation_config.json".to_owned(), "max_length"),
        ];
        for pooling in self.files.keys().filter(|name| name.ends_with("_Pooling/config.json")) {
            stated
                .extend(["word_embedding_dimension", "embedding_dimension"].map(|key| ("embed", pooling.clone(), key)));
        }
        for (axis, file, key) in stated {
            let Some((old, new)) = usable(axis).filter(|(old, new)| old != new) else { continue };
            let follows = |own: &usize| *own == old || (new..old).contains(own);
            self.edit(&file, &[key], report, |value| number(value).filter(follows).map(|_| new.into()))?;
        }
        let Some((old, new)) = usable("position").filter(|(old, new)| old != new) else { return Ok(()) };
        for (file, keys) in LENGTH_LIMITS {
            // A limit below the old length would hide the new positions just as one at it would.
            let limit = |own: usize| if new > old { own.max(new) } else { own.min(new) };
            self.edit(file, keys, report, |value| {
                number(value).filter(|&own| own < NO_LIMIT).map(|own| limit(own).into())
            })?;
        }
        Ok(())
    }

    pub fn recorded_sizes(&self) -> Option<&Description> {
        self.description.as_ref()
    }

    pub fn into_files(self) -> Vec<(String, Side)> {
        self.files.into_iter().collect()
    }
}
