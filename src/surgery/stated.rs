//! Updates the sizes and length limits that are recorded in side files other than the config.

use serde_json::Value;

use super::plan::Plans;
use super::report::ResizeReport;
use super::sides::SideFiles;
use crate::axis_map::Role;
use crate::error::{Result, ensure, list};
use crate::folder::contents::{PARAMS, states_sizes};
use crate::folder::tokenizer;
use crate::store::json::whole;
use crate::store::text::quoted;

/// The side files and keys that repeat the size of one of the language model's axes.
const SIZES: [(Role, &str, &str); 10] = [
    (Role::Vocab, tokenizer::CONFIG, "vocab_size"),
    (Role::Position, "generation_config.json", "max_length"),
    (Role::Vocab, PARAMS, "vocab_size"),
    (Role::Position, PARAMS, "max_position_embeddings"),
    (Role::Position, PARAMS, "max_seq_len"),
    (Role::Layer, PARAMS, "n_layers"),
    (Role::Mlp, PARAMS, "hidden_dim"),
    (Role::Embed, PARAMS, "dim"),
    (Role::Head, PARAMS, "n_heads"),
    (Role::KvHead, PARAMS, "n_kv_heads"),
];

/// The keys that set the length at which a tokenizer truncates or pads.
const TOKENIZER_LIMITS: [(&str, &[&str]); 5] = [
    (tokenizer::CONFIG, &["model_max_length"]),
    (tokenizer::CONFIG, &["max_length"]),
    (tokenizer::CONFIG, &["max_len"]),
    (tokenizer::TOKENIZER, &["truncation", "max_length"]),
    (tokenizer::TOKENIZER, &["padding", "strategy", "Fixed"]),
];
/// The key that sets where sentence-transformers truncates, in `sentence_bert_config.json` or a file with an older
/// name.
const SENTENCE_LIMIT: &[&str] = &["max_seq_length"];

/// A limit this large means no limit. transformers writes 1e30 for that.
const NO_LIMIT: usize = 1 << 31;

/// Updates the recorded sizes and limits of the axes that change.
pub(super) fn update(plans: &Plans, side_files: &mut SideFiles, report: &mut ResizeReport) -> Result<()> {
    side_files.update_description(plans);
    // Refuse without looking at the Dense module's weights, since they may be in a format whose shapes we cannot read.
    if let Some(dense) = side_files.names(|name| name.ends_with("_Dense/config.json")).first() {
        ensure!(
            plans.main(Role::Embed).is_none(),
            Checkpoint,
            "cannot resize `embed`: the sentence-transformers module of {} expects the old width, and cannot be \
             resized with it",
            quoted(dense)
        );
    }
    let usable_sizes = |role: Role| {
        let (plan, (old, new)) = plans.main(role).map(|plan| (plan, plan.sizes()))?;
        (old != new).then_some((old - plan.reserved, new - plan.reserved))
    };
    let poolings = side_files.names(|name| name.ends_with("_Pooling/config.json"));
    let widths = poolings.iter().flat_map(|file| {
        ["word_embedding_dimension", "embedding_dimension"].map(|key| (Role::Embed, file.as_str(), key))
    });
    for (role, file, key) in SIZES.into_iter().chain(widths) {
        let Some((old, new)) = usable_sizes(role) else { continue };
        if file == PARAMS && !describes_model(side_files) {
            continue;
        }
        let is_outdated = |stated: &usize| *stated == old || (new..old).contains(stated);
        side_files.edit(file, &[key], report, |value| whole(value?).filter(is_outdated).map(|_| new.into()))?;
    }
    usable_sizes(Role::Position).map_or(Ok(()), |(old, new)| update_length_limits(old, new, side_files, report))
}

/// Whether `params.json` records this model's sizes. One that describes the model in another format is already left
/// out.
fn describes_model(side_files: &SideFiles) -> bool {
    side_files.json(PARAMS).is_ok_and(|file| file.is_some_and(|file| states_sizes(&file)))
}

/// Updates the length limits. A limit at the model's old length grows with the model. A lower limit was chosen on
/// purpose, so it only changes if it exceeds the new length.
fn update_length_limits(old: usize, new: usize, side_files: &mut SideFiles, report: &mut ResizeReport) -> Result<()> {
    let new_limit = |limit: usize| if new > old && limit >= old { limit.max(new) } else { limit.min(new) };
    let sentence_files = side_files.names(|name| name.starts_with("sentence_") && name.ends_with("_config.json"));
    let sentence_limits = sentence_files.iter().map(|file| (file.as_str(), SENTENCE_LIMIT));
    let (mut unraised, mut sentence_limit) = (Vec::new(), None);
    for (file, keys) in sentence_limits.chain(TOKENIZER_LIMITS) {
        side_files.edit(file, keys, report, |value: Option<&Value>| {
            let limit = whole(value?).filter(|&limit| limit < NO_LIMIT)?;
            // sentence-transformers uses the first of these two keys that it finds.
            if keys == SENTENCE_LIMIT || keys == ["model_max_length"] {
                sentence_limit.get_or_insert(limit);
            }
            if new > old && limit < old {
                unraised.push(format!("`{}` in {file} ({limit})", keys.join(".")));
            }
            (new_limit(limit) != limit).then(|| new_limit(limit).into())
        })?;
    }
    if !unraised.is_empty() {
        report.notes.push(format!(
            "some limits were below the old length, {old}, and were left unchanged, so texts are truncated and padded \
             as before; to use the new positions, raise these to at most {new}: {}",
            list(unraised)
        ));
    }
    let cut_at = sentence_limit.unwrap_or(old).min(old);
    if (side_files.has("modules.json") || !sentence_files.is_empty()) && new_limit(cut_at) != cut_at {
        report.warnings.push(format!(
            "sentence-transformers truncated texts at {cut_at} tokens and will now truncate them at {}, so the \
             embeddings of texts of more than {} tokens change; set `max_seq_length` to choose the limit",
            new_limit(cut_at),
            cut_at.min(new)
        ));
    }
    Ok(())
}
