//! Resolves the classifier labels that a request keeps or adds by name.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::request::{Change, FillRule, Resize};
use crate::axis_map::Role;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, LABEL_NAMES};
use crate::store::text::{quoted, some};

/// Returns a copy of `request` in which labels given by name have become ordinary changes of the label axis.
pub(super) fn by_number(model: &Model, request: &Resize) -> Result<Resize> {
    let mut request = request.clone();
    if request.kept_labels.is_none() && request.added_labels.is_empty() {
        return Ok(request);
    }
    let axis = model.map.main_axis(Role::Label);
    let names = label_names(model, axis)?;
    let mut kept_by_number = None;
    for (_, change) in request.changes.extract_if(.., |(name, _)| name == axis) {
        match change {
            Change::Keep(runs) if request.kept_labels.is_none() && kept_by_number.is_none() => {
                kept_by_number = Some(runs);
            }
            _ => bail!(
                InvalidArgument,
                "labels are kept or added by name, so {} cannot be given a size too; use either names or a size",
                quoted(axis)
            ),
        }
    }
    let kept = match &request.kept_labels {
        Some(wanted) => numbers(wanted, &names)?,
        None => kept_by_number.unwrap_or_else(|| std::iter::once(0..names.len()).collect()),
    };
    let kept_names = kept.iter().flat_map(|run| names.get(run.clone()).unwrap_or_default());
    check_new(&request.added_labels, kept_names.collect())?;
    ensure!(
        request.added_labels.is_empty() || request.fill != Some(FillRule::Interpolate),
        InvalidArgument,
        "new labels cannot be interpolated; choose another fill"
    );
    let size = kept.iter().map(Range::len).fold(request.added_labels.len(), usize::saturating_add);
    // This appends the new labels: at most `size` are kept, so the next multiple of `size` is `size` itself.
    request.changes.extend([Change::Keep(kept), Change::MultipleOf(size)].map(|change| (axis.to_owned(), change)));
    Ok(request)
}

/// The name of each label, as transformers sees it.
fn label_names(model: &Model, axis: &str) -> Result<Vec<String>> {
    let count = model.required_size(axis)?;
    let mut keys = model.map.axis(axis).into_iter().flat_map(|rule| &rule.config);
    let Some(table) = keys.find(|key| ConfigScope::of(key).1 == LABEL_NAMES).filter(|_| model.config.is_some()) else {
        bail!(
            InvalidArgument,
            "cannot select labels by name: their names come from `{LABEL_NAMES}` in a model's {CONFIG}, which this \
             checkpoint does not use; resize {} by number instead",
            quoted(axis)
        );
    };
    let names = model.settings.object(&ConfigScope::default().inner(table));
    let name = |id: usize| match names.and_then(|names| names.get(&id.to_string())) {
        Some(name) => name.as_str().map_or_else(|| name.to_string(), String::from),
        None => format!("LABEL_{id}"),
    };
    Ok((0..count).map(name).collect())
}

/// The id of each `wanted` label, as a range of length one.
fn numbers(wanted: &[String], names: &[String]) -> Result<Vec<Range<usize>>> {
    ensure!(!wanted.is_empty(), InvalidArgument, "name at least one label to keep");
    let mut ids: HashMap<&str, Vec<usize>> = HashMap::new();
    names.iter().enumerate().for_each(|(id, name)| ids.entry(name).or_default().push(id));
    let mut seen = HashSet::new();
    let number = |name: &String| {
        ensure!(seen.insert(name.clone()), InvalidArgument, "the label {} is kept twice; list it once", quoted(name));
        match ids.get(name.as_str()).map(Vec::as_slice) {
            Some(&[id]) => Ok(id..id + 1),
            Some(several) => bail!(
                InvalidArgument,
                "the labels {} are all named {}; keep the one that you mean by its number",
                some(several.iter().map(usize::to_string)),
                quoted(name)
            ),
            None => {
                // List the likeliest matches first: names that differ in case, or that were cut off at a comma.
                let mut known: Vec<&String> = names.iter().collect();
                known.sort_by_key(|known| !known.to_lowercase().contains(&name.to_lowercase()));
                let known = some(known.into_iter().map(quoted));
                bail!(InvalidArgument, "there is no label {}; the model has {known}", quoted(name))
            }
        }
    };
    wanted.iter().map(number).collect()
}

/// Checks that the names of new labels are non-empty and unique.
fn check_new(added: &[String], kept: HashSet<&String>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in added {
        ensure!(!name.trim().is_empty(), InvalidArgument, "a new label has an empty name");
        ensure!(
            !kept.contains(name),
            InvalidArgument,
            "cannot add the label {}: the model has it already",
            quoted(name)
        );
        ensure!(seen.insert(name), InvalidArgument, "the label {} is added twice; list it once", quoted(name));
    }
    Ok(())
}
