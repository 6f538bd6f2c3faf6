//! A config while it is being updated for a resize.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::axis_map::formula::is_equal;
use crate::axis_map::model::Model;
use crate::axis_map::{AxisSizes, FormulaInputs, SettingRule};
use crate::folder::CONFIG;
use crate::folder::config::ModelConfig;
use crate::surgery::impact::Impact;
use crate::surgery::plan::Plans;
use crate::surgery::request::Resize;

/// A value to write under a dotted key of a JSON file.
pub(super) struct Edit {
    pub file: String,
    pub key: String,
    pub value: Value,
}

/// The edits and warnings collected so far, with access to the config before and after them.
pub(super) struct ConfigRevision<'a> {
    pub model: &'a Model,
    pub request: &'a Resize,
    pub plans: &'a Plans,
    /// The other JSON files that the map's settings refer to, before any edits.
    files: &'a BTreeMap<String, ModelConfig>,
    /// The config with the edits so far.
    pub config: ModelConfig,
    /// The sizes after the resize.
    pub sizes: AxisSizes,
    pub edits: Vec<Edit>,
    pub warnings: Vec<String>,
    pub impacts: Vec<Impact>,
}

impl<'a> ConfigRevision<'a> {
    pub fn new(
        model: &'a Model,
        request: &'a Resize,
        plans: &'a Plans,
        files: &'a BTreeMap<String, ModelConfig>,
    ) -> Self {
        let mut sizes = model.sizes.clone();
        sizes.extend(plans.iter().map(|(axis, plan)| (axis.to_owned(), plan.sizes().1)));
        Self {
            model,
            request,
            plans,
            files,
            config: model.settings.clone(),
            sizes,
            edits: Vec::new(),
            warnings: Vec::new(),
            impacts: Vec::new(),
        }
    }

    /// Evaluates formulas with the old config and sizes.
    pub fn before(&self) -> FormulaInputs<'a> {
        self.model.formula_inputs()
    }

    /// Evaluates formulas with the new sizes and the edits so far.
    pub fn after(&self) -> FormulaInputs<'_> {
        FormulaInputs { rules: &self.model.map, config: &self.config, sizes: &self.sizes }
    }

    /// The old value of a setting, from its file or from the config class's default. Null counts as absent.
    pub fn old_value(&self, setting: &SettingRule) -> Option<&'a Value> {
        match &setting.file {
            Some(file) => self.files.get(file)?.stated(&setting.key),
            None => self.before().setting(&setting.key).filter(|value| !value.is_null()),
        }
    }

    pub fn set_setting(&mut self, setting: &SettingRule, value: Value) {
        match &setting.file {
            Some(file) => self.edits.push(Edit { file: file.clone(), key: setting.key.clone(), value }),
            None => self.set(&setting.key, value),
        }
    }

    /// Sets a config value, and every duplicate of it in an enclosing or nested config.
    pub fn set(&mut self, key: &str, value: Value) {
        let old = self.before().setting(key);
        self.set_over(key, old, value);
    }

    /// As [`set`](Self::set), where the key's effective value was `old`, whether or not the config contained the key.
    pub fn set_over(&mut self, key: &str, old: Option<&Value>, value: Value) {
        // Some versions of transformers write the language model's fields both in `text_config` and at the top level.
        let scopes = self.model.settings.text_scopes(&self.model.map.main_scope);
        let bare = scopes.iter().find_map(|scope| scope.strip(key)).unwrap_or(key);
        let held_old = |copy: &String| self.model.settings.stated(copy).zip(old).is_some_and(|(a, b)| is_equal(a, b));
        let copies = scopes.iter().map(|scope| scope.key(bare));
        let copies: Vec<String> =
            copies.filter(|copy| copy != key && !self.model.map.is_size_key(copy) && held_old(copy)).collect();
        for key in [key.to_owned()].into_iter().chain(copies) {
            self.config.set(&key, value.clone());
            self.edits.retain(|edit| edit.file != CONFIG || edit.key != key);
            self.edits.push(Edit { file: CONFIG.into(), key, value: value.clone() });
        }
    }
}
