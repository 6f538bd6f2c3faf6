//! The built-in map that is the best start for a model that has none.

use std::collections::HashMap;
use std::fmt;

use super::library;
use super::map::AxisMap;
use super::pattern::layer_number;
use crate::folder::config::{Config, Scope};
use crate::store::header::Entry;
use crate::store::text::Plain;

pub(super) struct Nearest {
    pub model_type: String,
    /// How many of the tensors it has a rule for.
    pub known: usize,
    pub tensors: usize,
}

impl fmt::Display for Nearest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, Self { known, tensors, .. }) = (Plain(&self.model_type), self);
        write!(
            f,
            "The nearest built-in map is `{name}`, which knows {known} of the {tensors} tensors; a map that begins with \
             `format = 2` and `extends = \"{name}\"` need list only what differs"
        )
    }
}

/// The map that knows most of the tensors. Among equals it is the one whose keys the config has, then the one whose
/// name is most like the model's type, then the simplest.
pub(super) fn nearest(entries: &[&Entry], config: &Config) -> Option<Nearest> {
    // One tensor stands for all that differ from it only in their numbers.
    let mut groups: HashMap<Vec<&str>, (&Entry, usize)> = HashMap::new();
    for entry in entries {
        let key = entry.name.split('.').map(|part| if layer_number(part).is_some() { "" } else { part }).collect();
        groups.entry(key).or_insert((entry, 0)).1 += 1;
    }
    let stated_type = config.model_type(&Scope::default()).unwrap_or_default();
    let score = |model_type: String| {
        let rules = AxisMap::named(&model_type).ok()??.rules(config).ok()??;
        let fits = |entry: &Entry| {
            rules
                .find(&entry.name)
                .is_some_and(|(rule, _)| rule.dims.as_ref().is_some_and(|dims| dims.len() == entry.shape.len()))
        };
        let known: usize = groups.values().filter(|(entry, _)| fits(entry)).map(|(_, count)| count).sum();
        let keys =
            rules.axes.iter().filter(|(_, rule)| rule.config.iter().any(|key| config.stated(key).is_some())).count();
        let shared = model_type.bytes().zip(stated_type.bytes()).take_while(|(a, b)| a == b).count();
        let extras = rules.tensors().count() + rules.settings.len() + rules.invariants.len();
        let rank = (known, keys, if shared < 3 { 0 } else { shared }, std::cmp::Reverse((extras, model_type.len())));
        (known > 0).then_some((rank, Nearest { model_type, known, tensors: entries.len() }))
    };
    library::model_types().ok()?.into_iter().filter_map(score).max_by_key(|(rank, _)| *rank).map(|(_, nearest)| nearest)
}
