//! Checks and updates the tokenizer, and the token ids in the configs, when the vocabulary changes.

use super::edits::TokenEdits;
use super::plan::Plans;
use super::report::ResizeReport;
use super::sides::SideFiles;
use crate::axis_map::model::Model;
use crate::axis_map::{AxisRule, Role};
use crate::error::{Remedy, Result, err};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::folder::tokenizer::{GENERATION_CONFIG, TokenizerFiles, ids_in, last_ids};
use crate::store::json::whole;
use crate::store::text::{quoted, some};

/// Fails if a token id that the tokenizer or a config uses is cut or renumbered. If that is `allowed`, warns instead.
pub(super) fn check_cut(
    model: &Model,
    plans: &Plans,
    side_files: &SideFiles,
    allowed: bool,
    report: &mut ResizeReport,
) -> Result<()> {
    let Some(plan) = plans.main(Role::Vocab).filter(|plan| plan.unmoved_len() < plan.old) else { return Ok(()) };
    let (unmoved_len, mut uses) = (plan.unmoved_len(), Vec::new());
    let scope = model.map.axis(model.map.main_axis(Role::Vocab)).map(AxisRule::scope).unwrap_or_default();
    let generation = side_files.json(GENERATION_CONFIG)?.as_ref().map(ModelConfig::of).unwrap_or_default();
    for (name, config, scope) in
        [(CONFIG, &model.settings, &scope), (GENERATION_CONFIG, &generation, &ConfigScope::default())]
    {
        for scope in config.text_scopes(scope) {
            for (key, value) in config.object(&scope).into_iter().flatten() {
                let id = ids_in(key, value).into_iter().max().filter(|&id| id >= unmoved_len);
                uses.extend(id.map(|id| format!("{} in {name} is {id}", quoted(scope.key(key)))));
            }
        }
    }
    // The config class has default ids for the keys that the config omits.
    for (key, value) in model.map.defaults.values() {
        let is_in_use =
            model.settings.get(&key).is_none() && scope.outward().any(|outer| outer == ConfigScope::of(&key).0);
        let id = ids_in(ConfigScope::of(&key).1, value).into_iter().max();
        let id = id.filter(|id| is_in_use && (unmoved_len..plan.old).contains(id));
        uses.extend(id.map(|id| format!("{} is {id} by default", quoted(&key))));
    }
    let last_ids = last_ids(&TokenizerFiles::new(&model.weights.path), |name| side_files.has(name))?;
    let affected = last_ids.into_iter().filter(|(_, last_id)| *last_id >= unmoved_len as u64);
    uses.extend(affected.map(|(name, id)| format!("{name} has ids up to {id}")));
    if uses.is_empty() {
        return Ok(());
    }
    let uses =
        format!("tokens from id {unmoved_len} on are cut or renumbered, but some are still in use: {}", some(uses));
    if !allowed {
        return Err(err!(InvalidArgument, "{uses}").with_remedy(Remedy::CutTokens));
    }
    report.warnings.push(format!("{uses}; update these before you use the model"));
    Ok(())
}

/// Applies `edits` to the side files, and warns if the model would mistake the new token ids for something else.
pub(super) fn apply_edits(
    model: &Model,
    plans: &Plans,
    edits: TokenEdits,
    side_files: &mut SideFiles,
    report: &mut ResizeReport,
) -> Result<()> {
    edits.binary_files.into_iter().for_each(|(name, bytes)| side_files.replace_binary(name, bytes));
    edits.left_out.iter().for_each(|name| side_files.leave_out(name, report));
    for (file, keys, value) in edits.settings {
        side_files.edit(&file, &keys.iter().map(String::as_str).collect::<Vec<_>>(), report, |_| Some(value))?;
    }
    // A plan that keeps the size means that existing padding rows are becoming tokens.
    if plans.main(Role::Vocab).is_some_and(|plan| plan.added > 0 || plan.only_grows()) {
        warn_of_positional_ids(model, side_files, report);
    }
    Ok(())
}

/// Some models infer a token's kind from the range that its id is in, and the last range has no upper end.
fn warn_of_positional_ids(model: &Model, side_files: &SideFiles, report: &mut ResizeReport) {
    let generation =
        side_files.json(GENERATION_CONFIG).ok().flatten().as_ref().map(ModelConfig::of).unwrap_or_default();
    for (key, value) in generation.values().into_iter().chain(model.settings.values()) {
        let meaning = match (ConfigScope::of(&key).1, whole(value)) {
            ("no_timestamps_token_id", Some(id)) => format!(
                "every id above {id} is read as a timestamp, so generating or decoding with timestamps will treat the \
                 new tokens as times instead of text"
            ),
            ("vocab_offset", Some(id)) => {
                format!("every id from {id} on is read as an image or audio token, and that includes the new ids")
            }
            _ => continue,
        };
        return report
            .warnings
            .push(format!("this model interprets token ids by their range: because of {}, {meaning}", quoted(&key)));
    }
}

#[cfg(feature = "tokens")]
impl super::request::Resize {
    /// Opens the model for a tokenizer operation, and resolves label names in this request to numbers.
    pub(crate) fn open(&mut self, source: &std::path::Path) -> Result<Model> {
        let model = Model::open(source, self.map.as_ref())?;
        *self = super::labels::by_number(&model, self)?;
        for (axis, _) in self.changes.iter().filter(|(axis, _)| ["image", "vision.image"].contains(&axis.as_str())) {
            crate::error::ensure!(
                model.size(axis)?.is_some(),
                InvalidArgument,
                "{} cannot be resized together with a change to the tokenizer; resize it in a separate run",
                quoted(axis)
            );
        }
        let is_vocabulary_alone = self.changes.iter().all(|(axis, _)| axis == model.map.main_axis(Role::Vocab));
        Ok(if is_vocabulary_alone { model.for_vocabulary_alone() } else { model })
    }

    /// Removes and returns the first change of `axis` that is not a padding to a multiple.
    pub(crate) fn take_size_change(&mut self, axis: &str) -> Option<super::request::Change> {
        let is_padding = |change| matches!(change, &super::request::Change::MultipleOf(_));
        let place = self.changes.iter().position(|(name, change)| name == axis && !is_padding(change))?;
        Some(self.changes.remove(place).1)
    }
}

#[cfg(feature = "tokens")]
impl ResizeReport {
    /// Appends the notes and warnings of `other` to this report.
    pub(crate) fn with_remarks_of(mut self, other: Self) -> Self {
        self.notes.extend(other.notes);
        self.warnings.extend(other.warnings);
        self.impacts.extend(other.impacts);
        self
    }
}

/// Model types that compute sinusoidal embeddings for positions counted from the padding token's id. They store no
/// position table, so their axis maps do not show this.
#[cfg(feature = "tokens")]
const SINES_FROM_PADDING: [&str; 6] =
    ["m2m_100", "nllb-moe", "seamless_m4t", "seamless_m4t_v2", "speech_to_text", "speecht5"];

#[cfg(feature = "tokens")]
impl Model {
    /// The padding token's id, if the model counts positions from it, as RoBERTa does.
    pub(crate) fn padding_before_positions(&self) -> Option<usize> {
        let padding = self.formula_inputs().setting(&self.map.main_scope.key("pad_token_id")).and_then(whole);
        let model_type = self.settings.model_type(&self.map.main_scope);
        if model_type.is_some_and(|name| SINES_FROM_PADDING.contains(&name)) {
            return padding;
        }
        let position = self.map.axis(self.map.main_axis(Role::Position))?;
        padding.filter(|_| position.reserved.as_ref().is_some_and(|formula| formula.names().contains(&"pad_token_id")))
    }
}
