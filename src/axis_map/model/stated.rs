//! Finds the config key that holds each axis's size, and checks that the map looks in the right place.

use super::Model;
use crate::axis_map::axis_rule::{AxisRule, Role};
use crate::axis_map::formula::Formula;
use crate::error::{Result, bail};
use crate::folder::CONFIG;
use crate::folder::config::ConfigScope;
use crate::store::json::whole;
use crate::store::text::{quoted, some};

impl Model {
    /// The first of an axis's config keys that has a value in the config.
    pub fn stated_key<'a>(&self, rule: &'a AxisRule) -> Option<&'a str> {
        rule.config.iter().map(String::as_str).find(|key| self.settings.stated(key).is_some())
    }

    /// The formula for an axis's size, if neither the config nor the config class's defaults give that size.
    pub fn default_formula<'a>(&self, rule: &'a AxisRule) -> Option<&'a Formula> {
        // Without a config file, an absent key does not imply the default.
        let is_unset = self.stated_key(rule).is_none() && (self.config.is_some() || rule.config.is_empty());
        rule.default.as_ref().filter(|_| is_unset && self.class_default(rule).is_none())
    }

    /// The config's integer fields that the map does not use as the size of an axis.
    fn unclaimed_numbers(&self) -> impl Iterator<Item = (String, usize)> {
        let numbers = self.settings.values().into_iter().filter_map(|(key, value)| Some((key, whole(value)?)));
        numbers.filter(|(key, _)| !self.map.is_size_key(key) && !key.contains("label2id."))
    }

    /// Fails if an axis's key is not where the map expects it, but in a nested object such as `text_config`.
    pub(super) fn check_not_nested(&self, axis: &str) -> Result<()> {
        let Some(rule) = self.map.axis(axis).filter(|rule| self.stated_key(rule).is_none()) else { return Ok(()) };
        for (actual_key, size) in self.unclaimed_numbers() {
            let (inner, last) = ConfigScope::of(&actual_key);
            let is_meant = inner.is_text() || self.sizes.get(axis) == Some(&size);
            let mut keys = rule
                .config
                .iter()
                .filter(|key| ConfigScope::of(key).1 == last && ConfigScope::of(key).0.strip(&actual_key).is_some());
            if let Some(key) = keys.next().filter(|_| is_meant) {
                bail!(
                    Checkpoint,
                    "the axis map ({}) reads {} from {}, but {CONFIG} has that field as {}; mount the map as a \
                     component with the scope {}, or change the axis's `config` key",
                    self.map.name,
                    quoted(axis),
                    quoted(key),
                    quoted(&actual_key),
                    quoted(actual_key.trim_end_matches(last).trim_end_matches('.'))
                );
            }
        }
        Ok(())
    }

    /// Fails if the config lacks an axis's key but has the axis's size under another key. The new size would then be
    /// written to a field that the model does not read.
    pub fn check_key(&self, axis: &str) -> Result<()> {
        self.check_not_nested(axis)?;
        let (Some(rule), Some(&size)) = (self.map.axis(axis), self.sizes.get(axis)) else { return Ok(()) };
        let is_explained = rule.config.iter().any(|key| self.settings.get(key).is_some())
            || self.default_formula(rule).is_some()
            || self.class_default(rule) == Some(size)
            // transformers assumes two labels if the config has no `id2label`.
            || rule.role == Some(Role::Label);
        let Some(key) = rule.config.first().filter(|_| !is_explained) else { return Ok(()) };
        // A key of the same name in an enclosing object is a duplicate, which gets updated too.
        let is_other = |other_key: &str| {
            !other_key.ends_with("_id")
                && !other_key.ends_with("_index")
                && ConfigScope::of(other_key).1 != ConfigScope::of(key).1
        };
        let same_size = self.unclaimed_numbers().filter(|(other_key, number)| *number == size && is_other(other_key));
        let holders = some(same_size.map(|(other_key, _)| quoted(other_key)));
        if holders.is_empty() {
            return Ok(());
        }
        bail!(
            Checkpoint,
            "the axis map ({}) reads {} from {}, but {CONFIG} has no such field, and has the axis's size, {size}, \
             under {holders}; put the right key in the map, or add the missing field to the config",
            self.map.name,
            quoted(axis),
            quoted(key)
        )
    }
}
