//! Finds the built-in map that is the best starting point for a model that has none.

use std::collections::HashMap;
use std::fmt;

use super::library;
use super::map::AxisMap;
use super::pattern::layer_number;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::text::Plain;

/// The best match. It prints as advice for the user.
pub(super) struct Nearest {
    pub model_type: String,
    /// How many of the checkpoint's tensors the map has a rule for.
    pub known: usize,
    /// How many tensors the checkpoint has.
    pub tensors: usize,
}

impl fmt::Display for Nearest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, Self { known, tensors, .. }) = (Plain(&self.model_type), self);
        write!(
            f,
            "The nearest built-in map is `{name}`, which matches {known} of the {tensors} tensors; a map that begins \
             with `format = 2` and `extends = \"{name}\"` only needs to list the differences"
        )
    }
}

/// The map that matches the most `tensors`, each given as a name and a rank. Ties go to the map with the most keys in
/// the config, then to the one whose name is most like the model's type, and then to the simplest.
pub(super) fn nearest<'a>(tensors: impl Iterator<Item = (&'a str, usize)>, config: &ModelConfig) -> Option<Nearest> {
    // Tensors that differ only in their layer numbers are tested once, and counted.
    let mut groups = HashMap::new();
    for (name, rank) in tensors {
        let key: Vec<_> = name.split('.').map(|part| layer_number(part).is_none().then_some(part)).collect();
        groups.entry(key).or_insert(((name, rank), 0)).1 += 1;
    }
    let tensors = groups.values().map(|(_, count)| count).sum();
    let stated_type = config.model_type(&ConfigScope::default()).unwrap_or_default();
    let score = |model_type: String| {
        let rules = AxisMap::named(&model_type).ok()??.rules(config).ok()??;
        let fits = |&(name, rank): &(&str, usize)| {
            rules.find(name).is_some_and(|(rule, _)| rule.dims.as_ref().is_some_and(|dims| dims.len() == rank))
        };
        let known: usize = groups.values().filter(|(tensor, _)| fits(tensor)).map(|(_, count)| count).sum();
        let keys =
            rules.axes.iter().filter(|(_, rule)| rule.config.iter().any(|key| config.stated(key).is_some())).count();
        let shared = model_type.bytes().zip(stated_type.bytes()).take_while(|(a, b)| a == b).count();
        let extras = rules.tensors().count() + rules.settings.len() + rules.invariants.len();
        let rank = (known, keys, if shared < 3 { 0 } else { shared }, std::cmp::Reverse((extras, model_type.len())));
        (known > 0).then_some((rank, Nearest { model_type, known, tensors }))
    };
    library::model_types().ok()?.into_iter().filter_map(score).max_by_key(|(rank, _)| *rank).map(|(_, nearest)| nearest)
}
