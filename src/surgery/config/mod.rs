//! Updates the config so that it describes the resized model.

mod experts;
mod invariants;
mod labels;
mod lists;
mod numbering;
mod revision;
mod rotary;
mod scaling;
mod sizes;

use std::collections::BTreeMap;

use revision::ConfigRevision;
pub(super) use scaling::scalable_scope;

use super::plan::Plans;
use super::report::ResizeReport;
use super::request::Resize;
use super::sides::SideFiles;
use crate::axis_map::formula::is_equal;
use crate::axis_map::model::Model;
use crate::axis_map::{SettingKind, SettingRule};
use crate::error::{Result, ensure, err};
use crate::folder::config::ModelConfig;
use crate::store::text::quoted;

/// Edits the config, and any other JSON files that the map's settings name.
///
/// This can also change `plans`: if the config fixes the kind of a new layer, the layer gets a template of that kind.
pub(super) fn update(
    model: &Model,
    request: &Resize,
    plans: &mut Plans,
    side_files: &mut SideFiles,
    report: &mut ResizeReport,
) -> Result<()> {
    scaling::check_request(model, plans, request)?;
    if model.config.is_none() {
        ensure!(
            request.top_k.is_none(),
            InvalidArgument,
            "cannot set the number of experts per token: the source has no config.json to write it to"
        );
        return Ok(());
    }
    let mut files = BTreeMap::new();
    for setting in model.map.settings.iter().filter(|setting| setting.axes().iter().any(|axis| plans.changes(axis))) {
        let Some(name) = &setting.file else { continue };
        files.extend(side_files.json(name)?.map(|file| (name.clone(), ModelConfig::of(&file))));
    }
    for (axis, plan) in invariants::match_templates_to_kinds(&revised(model, request, plans, &files)?)? {
        plans.insert(&axis, plan);
    }
    let mut revision = revised(model, request, plans, &files)?;
    invariants::check(&mut revision)?;
    for edit in revision.edits {
        side_files.edit(&edit.file, &edit.key.split('.').collect::<Vec<_>>(), report, |_| Some(edit.value))?;
    }
    revision.impacts.into_iter().for_each(|impact| report.warn(impact));
    report.warnings.extend(revision.warnings);
    Ok(())
}

/// Computes the config's edits for these `plans`, without writing them.
fn revised<'a>(
    model: &'a Model,
    request: &'a Resize,
    plans: &'a Plans,
    files: &'a BTreeMap<String, ModelConfig>,
) -> Result<ConfigRevision<'a>> {
    let mut revision = ConfigRevision::new(model, request, plans, files);
    let applies = |setting: &&SettingRule| setting.when.as_ref().is_none_or(|when| model.formula_inputs().holds(when));
    let settings: Vec<&SettingRule> = model.map.settings.iter().filter(applies).collect();
    // The order matters: each step may read values that earlier steps wrote.
    lists::move_stated(&mut revision, &settings)?;
    sizes::write_stated(&mut revision)?;
    for setting in &settings {
        update_setting(&mut revision, setting, &settings)?;
    }
    lists::write_implied(&mut revision, &settings)?;
    sizes::write_implied(&mut revision)?;
    experts::update_top_k(&mut revision)?;
    let widenings = plans.iter().filter_map(|(_, plan)| plan.widening.as_ref());
    for (key, epsilon) in widenings.flat_map(|widening| &widening.epsilons) {
        revision.set(key, (*epsilon).into());
    }
    rotary::keep_frequencies(&mut revision);
    scaling::stretch(&mut revision)?;
    Ok(revision)
}

/// Updates one setting. Lists with an item for each entry are left to the `lists` module.
fn update_setting(revision: &mut ConfigRevision, setting: &SettingRule, all: &[&SettingRule]) -> Result<()> {
    let (before, after, old) = (revision.before(), revision.after(), revision.old_value(setting));
    let no_value = |formula| {
        let key = quoted(&setting.key);
        err!(
            InvalidArgument,
            "the config cannot express this resize: {key} must be {formula}, which is not a whole number with the new \
             sizes; choose sizes for which it is"
        )
    };
    let value = match &setting.kind {
        SettingKind::Indexes(indexes) => numbering::renumbered(revision, setting, indexes)?,
        SettingKind::Count { axis, from_end } => numbering::recounted(revision, setting, axis, *from_end, all)?,
        SettingKind::HiddenState { axis } => numbering::same_hidden_states(revision, setting, axis)?,
        SettingKind::Default(_) if old.is_some() => None,
        SettingKind::Default(formula) | SettingKind::Value(formula) => {
            before.value(formula).filter(|value| after.value(formula).as_ref() != Some(value))
        }
        SettingKind::Equals(formula) => {
            // A config that did not satisfy the equation before the resize is left alone.
            let satisfied = old.filter(|old| before.value(formula).is_some_and(|value| is_equal(old, &value)));
            match satisfied {
                Some(old) => {
                    let new = after.value(formula).ok_or_else(|| no_value(formula))?;
                    (!is_equal(old, &new)).then_some(new)
                }
                None => None,
            }
        }
        SettingKind::Set { axis, value } if revision.plans.changes(axis) => {
            Some(after.value(value).ok_or_else(|| no_value(value))?)
        }
        SettingKind::Set { .. } | SettingKind::Per { .. } => None,
    };
    value.into_iter().for_each(|value| revision.set_setting(setting, value));
    Ok(())
}
