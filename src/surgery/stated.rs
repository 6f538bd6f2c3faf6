//! The sizes and the length limits that files other than the config state.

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

/// For the language model's axis of a role, a file and a key that repeat its size.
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

/// Where tokenizers cut or pad a text.
const TOKENIZER_LIMITS: [(&str, &[&str]); 5] = [
    (tokenizer::CONFIG, &["model_max_length"]),
    (tokenizer::CONFIG, &["max_length"]),
    (tokenizer::CONFIG, &["max_len"]),
    (tokenizer::TOKENIZER, &["truncation", "max_length"]),
    (tokenizer::TOKENIZER, &["padding", "strategy", "Fixed"]),
];
/// Where sentence-transformers cuts a text, in `sentence_bert_config.json` or a file of an older name.
const SENTENCE_LIMIT: &[&str] = &["max_seq_length"];

/// transformers writes 1e30 for no limit.
const NO_LIMIT: usize = 1 << 31;

/// Makes them follow the axes that change.
pub(super) fn follow(plans: &Plans, sides: &mut SideFiles, report: &mut ResizeReport) -> Result<()> {
    sides.update_description(plans);
    // Its weights may be in a format whose shapes cannot be read.
    if let Some(dense) = sides.names(|name| name.ends_with("_Dense/config.json")).first() {
        ensure!(
            plans.main(Role::Embed).is_none(),
            Checkpoint,
            "the module of {} takes `embed` as it is, and cannot follow",
            quoted(dense)
        );
    }
    let usable_sizes = |role: Role| {
        let (plan, (old, new)) = plans.main(role).map(|plan| (plan, plan.sizes()))?;
        (old != new).then_some((old - plan.reserved, new - plan.reserved))
    };
    let poolings = sides.names(|name| name.ends_with("_Pooling/config.json"));
    let widths = poolings.iter().flat_map(|file| {
        ["word_embedding_dimension", "embedding_dimension"].map(|key| (Role::Embed, file.as_str(), key))
    });
    for (role, file, key) in SIZES.into_iter().chain(widths) {
        let Some((old, new)) = usable_sizes(role) else { continue };
        if file == PARAMS && !describes_model(sides) {
            continue;
        }
        let follows = |stated: &usize| *stated == old || (new..old).contains(stated);
        sides.edit(file, &[key], report, |value| whole(value?).filter(follows).map(|_| new.into()))?;
    }
    usable_sizes(Role::Position).map_or(Ok(()), |(old, new)| follow_length(old, new, sides, report))
}

/// One that describes another form of the model has been left out.
fn describes_model(sides: &SideFiles) -> bool {
    sides.json(PARAMS).is_ok_and(|file| file.is_some_and(|file| states_sizes(&file)))
}

/// A limit at the model's old length follows it. A lower one was chosen for its own reasons, and stays if it can.
fn follow_length(old: usize, new: usize, sides: &mut SideFiles, report: &mut ResizeReport) -> Result<()> {
    let follow = |limit: usize| if new > old && limit >= old { limit.max(new) } else { limit.min(new) };
    let sentence_files = sides.names(|name| name.starts_with("sentence_") && name.ends_with("_config.json"));
    let sentence_limits = sentence_files.iter().map(|file| (file.as_str(), SENTENCE_LIMIT));
    let (mut unraised, mut sentence_limit) = (Vec::new(), None);
    for (file, keys) in sentence_limits.chain(TOKENIZER_LIMITS) {
        sides.edit(file, keys, report, |value: Option<&Value>| {
            let limit = whole(value?).filter(|&limit| limit < NO_LIMIT)?;
            // sentence-transformers goes by the first of these two that it finds.
            if keys == SENTENCE_LIMIT || keys == ["model_max_length"] {
                sentence_limit.get_or_insert(limit);
            }
            if new > old && limit < old {
                unraised.push(format!("`{}` in {file} ({limit})", keys.join(".")));
            }
            (follow(limit) != limit).then(|| follow(limit).into())
        })?;
    }
    if !unraised.is_empty() {
        report.notes.push(format!(
            "limits below the old length, {old}, stay as they were, so texts are cut and padded as before; to use the \
             new positions, raise these to at most {new}: {}",
            list(unraised)
        ));
    }
    let cut_at = sentence_limit.unwrap_or(old).min(old);
    if (sides.has("modules.json") || !sentence_files.is_empty()) && follow(cut_at) != cut_at {
        report.warnings.push(format!(
            "sentence-transformers cut texts at {cut_at} tokens and will now cut them at {}, so the embeddings of \
             texts of more than {} tokens change; its `max_seq_length` sets where it cuts",
            follow(cut_at),
            cut_at.min(new)
        ));
    }
    Ok(())
}
