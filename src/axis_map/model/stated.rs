//! Where the config states each size.

use super::Model;
use crate::axis_map::axis_rule::{AxisRule, Role};
use crate::axis_map::formula::Formula;
use crate::error::{Result, bail};
use crate::folder::CONFIG;
use crate::folder::config::ConfigScope;
use crate::store::json::whole;
use crate::store::text::{quoted, some};

impl Model {
    /// The first spelling of an axis's key that the config has a value for.
    pub fn stated_key<'a>(&self, rule: &'a AxisRule) -> Option<&'a str> {
        rule.config.iter().map(String::as_str).find(|key| self.settings.stated(key).is_some())
    }

    /// The formula that gives an axis's size, if neither the config nor a default of the model's class does.
    pub fn default_formula<'a>(&self, rule: &'a AxisRule) -> Option<&'a Formula> {
        // With no config at all, what one would imply by leaving a key out does not hold.
        let is_open = self.stated_key(rule).is_none() && (self.config.is_some() || rule.config.is_empty());
        rule.default.as_ref().filter(|_| is_open && self.class_default(rule).is_none())
    }

    /// The keys that hold a number and state no axis's size.
    fn unclaimed(&self) -> impl Iterator<Item = (String, usize)> {
        let numbers = self.settings.values().into_iter().filter_map(|(key, value)| Some((key, whole(value)?)));
        numbers.filter(|(key, _)| !self.map.is_size_key(key) && !key.contains("label2id."))
    }

    /// Refuses an axis whose key the map looks for outside the object that has it.
    pub(super) fn check_not_nested(&self, axis: &str) -> Result<()> {
        let Some(rule) = self.map.axis(axis).filter(|rule| self.stated_key(rule).is_none()) else { return Ok(()) };
        for (found, size) in self.unclaimed() {
            let (inner, last) = ConfigScope::of(&found);
            let is_meant = inner.is_text() || self.sizes.get(axis) == Some(&size);
            let mut keys = rule
                .config
                .iter()
                .filter(|key| ConfigScope::of(key).1 == last && ConfigScope::of(key).0.strip(&found).is_some());
            if let Some(key) = keys.next().filter(|_| is_meant) {
                bail!(
                    Checkpoint,
                    "the axis map ({}) takes {} from {}, but {CONFIG} has it as {}; a map for this model must be a \
                     component with the scope {}, or name that key",
                    self.map.name,
                    quoted(axis),
                    quoted(key),
                    quoted(&found),
                    quoted(found.trim_end_matches(last).trim_end_matches('.'))
                );
            }
        }
        Ok(())
    }

    /// Refuses an axis whose key the config lacks while its size stands elsewhere: the new size would be written
    /// where the model does not read it.
    pub fn check_key(&self, axis: &str) -> Result<()> {
        self.check_not_nested(axis)?;
        let (Some(rule), Some(&size)) = (self.map.axis(axis), self.sizes.get(axis)) else { return Ok(()) };
        let is_explained = rule.config.iter().any(|key| self.settings.get(key).is_some())
            || self.default_formula(rule).is_some()
            || self.class_default(rule) == Some(size)
            // Two labels go without saying.
            || rule.role == Some(Role::Label);
        let Some(key) = rule.config.first().filter(|_| !is_explained) else { return Ok(()) };
        // The same key in an object around this one is a copy, which follows.
        let is_other = |found: &str| {
            !found.ends_with("_id") && !found.ends_with("_index") && ConfigScope::of(found).1 != ConfigScope::of(key).1
        };
        let holders = some(
            self.unclaimed()
                .filter(|(found, number)| *number == size && is_other(found))
                .map(|(found, _)| quoted(found)),
        );
        if holders.is_empty() {
            return Ok(());
        }
        bail!(
            Checkpoint,
            "the axis map ({}) takes {} from {}, which {CONFIG} lacks, while its size, {size}, stands under {holders}; \
             give the map the right key, or add that one to the config",
            self.map.name,
            quoted(axis),
            quoted(key)
        )
    }
}
