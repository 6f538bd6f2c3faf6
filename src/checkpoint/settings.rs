//! Recording an optimizer's hyperparameters in a checkpoint.
//!
//! They are static fields, so a load takes them from the template. They are recorded anyway, because a run that resumes
//! with different betas would otherwise go wrong silently.

use std::collections::BTreeMap;
use std::path::Path;

use crate::axis_map::pattern::Pattern;
use crate::error::{Result, warn};
use crate::optim::Optimizer;
use crate::store::text::{Plain, shown};
use crate::tree::{Tree, find_nodes};

/// For each optimizer's path, its hyperparameters by name.
type SavedSettings = BTreeMap<String, BTreeMap<String, String>>;

/// The settings of each optimizer in `tree`, by its path.
pub(super) fn settings_of(tree: &dyn Tree) -> Result<SavedSettings> {
    let describe = |(path, optimizer): (_, &Optimizer)| {
        Ok((Pattern::of_path(&path)?.to_string(), optimizer.settings().into_iter().collect()))
    };
    find_nodes::<Optimizer>(tree)?.into_iter().map(describe).collect()
}

/// Warns about each setting of an optimizer in `tree` that differs from the one `saved` in `file`. This is not an
/// error, because a setting may have been changed on purpose.
pub(super) fn warn_of_changes(tree: &dyn Tree, saved: &SavedSettings, file: &Path) -> Result<()> {
    for (path, settings) in settings_of(tree)? {
        let optimizer = if path.is_empty() { "the optimizer".into() } else { format!("the optimizer at `{path}`") };
        for (name, new) in settings {
            let Some(old) = saved.get(&path).and_then(|saved| saved.get(&name)).filter(|old| **old != new) else {
                continue;
            };
            let warning = format!(
                "{optimizer} was saved in {} with {name} = {}, but will continue with the template's {name} = {new}",
                shown(file),
                Plain(old)
            );
            warn(warning);
        }
    }
    Ok(())
}
