//! The side files: everything in a model folder other than the weights, such as the config and the tokenizer.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use super::plan::Plans;
use super::report::{ResizeReport, SettingChange};
use crate::axis_map::model::{Model, Naming};
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::contents::FolderContents;
use crate::folder::files::{is_in_module, watch};
use crate::store::header::{Header, TensorHeader};
use crate::store::json::{JsonFile, read_text};
use crate::store::native::TreeMetadata;
use crate::store::stamp::Watched;
use crate::store::text::shown;

/// The contents of one side file in the output.
pub(super) enum SideFile {
    /// A file to copy.
    File(Watched),
    Text(String),
    Bytes(Vec<u8>),
}

impl SideFile {
    pub fn len(&self) -> u64 {
        match self {
            Self::File(file) => file.len(),
            Self::Text(text) => text.len() as u64,
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }
}

/// The side files of the output, with the edits made so far.
pub(super) struct SideFiles {
    is_folder: bool,
    files: BTreeMap<String, SideFile>,
    /// The source files that these are copied or edited from.
    pub sources: Vec<Watched>,
    /// For a saved tree, the description that is stored in the safetensors metadata.
    description: Option<TreeMetadata>,
}

impl SideFiles {
    /// Lists the source's side files, and reports those that will not be copied.
    pub fn list(model: &Model, report: &mut ResizeReport) -> Result<Self> {
        let description = if let Naming::Saved(description) = &model.naming { Some(description.clone()) } else { None };
        let mut side_files =
            Self { is_folder: model.weights.is_folder, files: BTreeMap::new(), sources: Vec::new(), description };
        if model.weights.has_pickles() {
            report.notes.push("the weights are read from PyTorch's pickle format, and written as safetensors".into());
        }
        if !side_files.is_folder {
            if model.config.is_some() {
                report.warnings.push(format!(
                    "the source is a single file, so the {CONFIG} next to it is not updated; pass the model's folder \
                     to update the config too"
                ));
            }
            return Ok(side_files);
        }
        let FolderContents { copied, left_out } = FolderContents::of(&model.weights)?;
        for name in copied {
            let file = watch(&model.weights, &name)?;
            side_files.sources.push(file.clone());
            side_files.files.insert(name, SideFile::File(file));
        }
        report.left_out.extend(left_out);
        Ok(side_files)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The names for which `is_wanted` holds.
    pub fn names(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        self.files.keys().filter(|name| is_wanted(name)).cloned().collect()
    }

    /// Removes a file from the output, if it is present, and reports that.
    pub fn leave_out(&mut self, name: &str, report: &mut ResizeReport) {
        report.left_out.splice(..0, self.files.remove_entry(name).map(|(name, _)| name));
    }

    /// The source paths of the files that are copied unchanged.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files
            .values()
            .filter_map(|side| if let SideFile::File(file) = side { Some(file.path.clone()) } else { None })
    }

    /// The tensors of sentence-transformers modules. Each name is prefixed with the path of its file.
    pub fn tensors(&self) -> Result<Vec<TensorHeader>> {
        let mut entries = Vec::new();
        let names = self.names(|name| is_in_module(name) && name.ends_with(".safetensors"));
        for path in names.iter().filter_map(|name| self.path(name)) {
            let named =
                |entry: TensorHeader| TensorHeader { name: format!("{}: {}", path.display(), entry.name), ..entry };
            entries.extend(Header::open(path)?.tensors.into_iter().map(|stored| named(stored.entry)));
        }
        Ok(entries)
    }

    /// Replaces or adds text files, each given as a name and its contents.
    pub fn replace(&mut self, files: Vec<(String, String)>) -> Result<()> {
        ensure!(
            self.is_folder || files.is_empty(),
            InvalidArgument,
            "this operation also edits files next to the weights; pass the model's folder instead of a single file"
        );
        self.files.extend(files.into_iter().map(|(name, text)| (name, SideFile::Text(text))));
        Ok(())
    }

    pub fn replace_binary(&mut self, name: String, bytes: Vec<u8>) {
        self.files.insert(name, SideFile::Bytes(bytes));
    }

    /// The source path of a file, unless it has been edited or replaced.
    pub fn path(&self, name: &str) -> Option<&PathBuf> {
        if let SideFile::File(file) = self.files.get(name)? { Some(&file.path) } else { None }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let text = |side: &SideFile| match side {
            SideFile::File(file) => read_text(&file.path),
            SideFile::Text(text) => Ok(text.clone()),
            SideFile::Bytes(bytes) => Ok(String::from_utf8_lossy(bytes).into_owned()),
        };
        self.files.get(name).map(text).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<JsonFile>> {
        let label = || self.path(name).map_or(name.into(), |path| shown(path));
        self.text(name)?.map(|text| JsonFile::parse(text).map_err(|error| error.context(label()))).transpose()
    }

    /// Edits one value of a JSON file, if the file exists. `new` gets the current value, and returns `None` to leave
    /// it.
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
            self.files.insert(name.into(), SideFile::Text(file.text().into()));
            let (old, new) = (old.map(|old| old.to_string()), Some(new.to_string()));
            report.settings.push(SettingChange { file: name.into(), key: keys.join("."), old, new });
        }
        Ok(())
    }

    /// Updates the sizes that a saved tree records.
    pub fn update_description(&mut self, plans: &Plans) {
        for (name, size) in self.description.iter_mut().flat_map(|description| description.sizes.values_mut()) {
            *size = plans.get(name).map_or(*size, |plan| plan.sizes().1);
        }
    }

    pub fn recorded_sizes(&self) -> Option<&TreeMetadata> {
        self.description.as_ref()
    }

    pub fn into_files(self) -> Vec<(String, SideFile)> {
        self.files.into_iter().collect()
    }
}
