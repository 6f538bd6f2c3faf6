//! An optimizer's settings are static, so a load takes them from the template. They are recorded all the
//! same, since a run that resumes with other betas goes wrong with no other sign.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use crate::axis_map::pattern::Pattern;
use crate::error::Result;
use crate::optim::Optimizer;
use crate::store::text::{Plain, shown};
use crate::tree::{Tree, find_nodes};

type SavedSettings = BTreeMap<String, BTreeMap<String, String>>;

/// The settings of each optimizer in `tree`, by its path.
pub(super) fn settings_of(tree: &dyn Tree) -> Result<SavedSettings> {
    let describe = |(path, optimizer): (_, &Optimizer)| {
        Ok((Pattern::of_path(&path)?.to_string(), optimizer.settings().into_iter().collect()))
    };
    find_nodes::<Optimizer>(tree)?.into_iter().map(describe).collect()
}

/// Warns of each setting of an optimizer in `tree` that differs from the one `saved` in `file`. It is no
/// error, since a setting may be changed on purpose.
pub(super) fn warn_of_changes(tree: &dyn Tree, saved: &SavedSettings, file: &Path) -> Result<()> {
    for (path, settings) in settings_of(tree)? {
        let optimizer = if path.is_empty() { "the optimizer".into() } else { format!("the optimizer at `{path}`") };
        for (name, new) in settings {
            let Some(old) = saved.get(&path).and_then(|saved| saved.get(&name)).filter(|old| **old != new) else {
                continue;
            };
            let warning = format!(
                "{optimizer} was saved in {} with {name} = {}, and goes on with the template's {name} = {new}",
                shown(file),
                Plain(old)
            );
            tracing::warn!("{warning}");
            let _ = writeln!(std::io::stderr(), "axtree: warning: {warning}");
        }
    }
    Ok(())
}
