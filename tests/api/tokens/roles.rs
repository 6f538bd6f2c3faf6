use axtree::tokens::{AddTokens, TokenRole, add_tokens};
use serde_json::json;

use super::models::{Workshop, ids};
use super::*;

fn giving(role: TokenRole, token: &str) -> AddTokens {
    AddTokens::new([""; 0]).role(role, token)
}

#[test]
fn a_new_token_gets_its_role_in_the_tokenizer_and_both_configs() -> Result<()> {
    let workshop = Workshop::new("byte-level");
    let first = workshop.old().get_vocab_size(true) as u32;
    let (old_end, [end, pad]) = (first - 2, [first, first + 1]);
    let generation = json!({ "eos_token_id": [old_end, first - 1], "max_length": 20 });
    workshop.write("source/generation_config.json", generation.to_string());
    workshop.write("source/special_tokens_map.json", r#"{"eos_token": {"content": "</s>"}}"#);
    edit_json(workshop.source(), "config.json", |config| config["forced_eos_token_id"] = old_end.into());
    let report = workshop.run(add_tokens, giving(TokenRole::Eos, "<end>").role(TokenRole::Pad, "<pad>"))?;
    assert!(report.resize.warnings[0].contains("has not been trained with `<end>`"), "{report}");

    let read = |name| read_json(workshop.output(), name);
    let config =
        json!({ "vocab_size": first + 2, "eos_token_id": end, "forced_eos_token_id": end, "pad_token_id": pad });
    assert_eq!(read("config.json"), config);
    let generation = json!({ "eos_token_id": [end, old_end, first - 1], "max_length": 20, "pad_token_id": pad });
    assert_eq!(read("generation_config.json"), generation);
    for name in ["tokenizer_config.json", "special_tokens_map.json"] {
        assert_eq!(read(name), json!({ "eos_token": "<end>", "pad_token": "<pad>" }));
    }
    let new = workshop.result();
    assert_eq!(new.encode("<pad>", true).unwrap().get_ids(), [1, pad, end]);
    assert_eq!(new.decode(&[pad, end], true).unwrap(), "");
    Ok(())
}

#[test]
fn an_old_token_gets_a_role_and_no_row_changes() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let report = workshop.run(add_tokens, giving(TokenRole::Pad, "</s>").role(TokenRole::Mask, "[unused0]"))?;
    assert!(report.added.is_empty() && report.resize.changed.is_empty(), "{report}");
    assert!(report.resize.warnings[0].contains("`[unused0]` was an ordinary token"), "{report}");
    let config = read_json(workshop.output(), "config.json");
    assert_eq!([&config["pad_token_id"], &config["mask_token_id"]], [&config["eos_token_id"], &json!(2)]);
    assert_eq!(ids(&workshop.result(), "[unused0]"), [2]);
    Ok(())
}

#[test]
fn a_new_unknown_token_is_what_the_model_gives_for_unknown_text() -> Result<()> {
    for kind in ["wordpiece", "suffix"] {
        let workshop = Workshop::new(kind);
        let report = workshop.run(add_tokens, giving(TokenRole::Unk, "<what>"))?;
        assert_eq!(ids(&workshop.result(), "星"), [report.added[0].id]);
    }
    Ok(())
}

#[test]
fn a_role_that_cannot_be_given_is_refused() {
    let workshop = Workshop::new("unigram");
    for (request, words) in [
        (giving(TokenRole::Pad, "<a>").role(TokenRole::Pad, "<b>"), "more than one token"),
        (giving(TokenRole::Pad, " "), "is blank"),
    ] {
        assert_fails(workshop.run(add_tokens, request), ErrorKind::InvalidArgument, words);
    }
    let by_case = Workshop::new("wordpiece").run(add_tokens, giving(TokenRole::Pad, "CAT"));
    assert_fails(by_case, ErrorKind::InvalidArgument, "write `cat`");
}

#[test]
fn the_padding_token_stays_where_computed_positions_are_counted_from_it() {
    let workshop = Workshop::new("wordpiece");
    edit_json(workshop.source(), "config.json", |config| {
        config["model_type"] = "m2m_100".into();
        config["pad_token_id"] = 1.into();
    });
    let changed = workshop.run(add_tokens, giving(TokenRole::Pad, "<filler>"));
    assert_fails(changed, ErrorKind::InvalidArgument, "counts positions from the padding id, 1");
}

#[test]
fn the_post_processors_of_bert_and_roberta_end_a_text_with_the_new_token() -> Result<()> {
    for kind in ["BertProcessing", "RobertaProcessing"] {
        let workshop = Workshop::new("byte-level");
        let first = workshop.old().get_vocab_size(true) as u32;
        let mut processor = json!({ "type": kind, "sep": ["</s>", first - 2], "cls": ["<s>", 1] });
        if kind == "RobertaProcessing" {
            processor["trim_offsets"] = true.into();
            processor["add_prefix_space"] = false.into();
        }
        edit_json(workshop.source(), "tokenizer.json", |file| file["post_processor"] = processor);
        workshop.write("source/special_tokens_map.json", r#"{"eos_token": {"content": "</s>"}}"#);
        workshop.run(add_tokens, giving(TokenRole::Eos, "<end>"))?;
        assert_eq!(workshop.result().encode("<end>", true).unwrap().get_ids(), [1, first, first], "{kind}");
        assert_eq!(read_json(workshop.output(), "tokenizer_config.json")["sep_token"], "<end>");
    }
    Ok(())
}
