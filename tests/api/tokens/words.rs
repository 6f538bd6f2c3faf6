use axtree::__private::parse_list_with_texts;
use axtree::tokens::{AddTokens, Init, SkipReason, add_tokens};
use serde_json::json;

use super::models::{KINDS, WORDS, Workshop, ids};
use super::*;

#[test]
fn a_word_is_one_id_at_the_start_and_after_a_space_and_comes_back_whole() -> Result<()> {
    for kind in KINDS {
        let (workshop, words) = (Workshop::new(kind), ["kubernetes", "größe", "kube", "dogcat"]);
        let report = workshop.run(add_tokens, AddTokens::new(words).words())?;
        let (old, new) = (workshop.old(), workshop.result());
        for word in words {
            let text = format!("see the {word} at dusk");
            assert_eq!(ids(&new, word).len(), 1, "{kind}: {word}");
            assert_eq!(ids(&new, &text).len(), ids(&old, "see the at dusk").len() + 1, "{kind}: {word}");
            assert_eq!(new.decode(&ids(&new, &text), false).unwrap(), text, "{kind}");
        }
        assert_eq!((&report.damaged[..], &report.skipped[..]), (&[][..], &[][..]), "{kind}");
        // No old token has moved, not even one that followed the last piece.
        assert!(old.get_vocab(true).iter().all(|(token, &id)| new.token_to_id(token) == Some(id)), "{kind}");
        assert_eq!(ids(&new, &format!("{WORDS}<turn>")), ids(&old, &format!("{WORDS}<turn>")), "{kind}");
        let count = old.get_vocab_size(true) + report.added.len() + report.parts.len();
        assert_eq!([new.get_vocab(true).len(), workshop.rows().len()], [count; 2], "{kind}");
    }
    Ok(())
}

#[test]
fn the_warning_names_the_part_by_which_other_text_is_split_anew() -> Result<()> {
    let workshop = Workshop::new("byte fallback");
    let report = workshop.run(add_tokens, AddTokens::new(["thexyz"]).words().init(Init::Pieces))?;
    assert_eq!(report.parts.iter().map(|part| &*part.text).collect::<Vec<_>>(), ["thex", "thexy"]);
    assert!(report.resize.warnings[0].ends_with("in other words too: `thex`"), "{report}");
    let (old, new) = (workshop.old(), workshop.result());
    assert_eq!(ids(&new, "xyz the xy"), ids(&old, "xyz the xy"));
    let (before, [part]) = (ids(&old, "thex"), &ids(&new, "thex")[..]) else { panic!("`thex` is not one id") };
    assert_eq!(workshop.rows()[*part as usize], (before[0] + before[1]) as f32 / 2.0);
    Ok(())
}

#[test]
fn what_cannot_be_a_new_word_is_skipped_with_the_reason() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let report = workshop.run(add_tokens, AddTokens::new(["Yak", "yak", "Cat", "new york", "<s>", ""]).words())?;
    let cat = workshop.old().token_to_id("cat").unwrap();
    let reasons: Vec<_> = report.skipped.iter().map(|skipped| skipped.reason).collect();
    use SkipReason::*;
    assert_eq!(reasons, [Duplicate, OneToken(cat), Cut(2), OneToken(1), Blank]);
    let failed = |request| workshop.run(add_tokens, request);
    assert_fails(failed(AddTokens::new(["abcdefghijklm"]).words()), ErrorKind::Tokenizer, "instead of one id");
    assert_fails(failed(AddTokens::new(["yak"]).words().special()), ErrorKind::InvalidArgument, "two runs");
    Ok(())
}

#[test]
fn a_word_of_a_script_without_spaces_is_found_inside_a_sentence() -> Result<()> {
    let workshop = Workshop::new("unigram");
    let report = workshop.run(add_tokens, AddTokens::new(["星空"]).words())?;
    assert!(ids(&workshop.result(), "看星空吧").contains(&report.added[1].id));
    Ok(())
}

#[test]
fn an_added_token_that_does_not_come_back_is_reported() -> Result<()> {
    for (kind, expected) in [
        // `ö` and `ß` are taken for the bytes that they stand for in a piece.
        ("byte-level", vec![("größe", "gr\u{fffd}\u{fffd}e")]),
        (
            "unigram",
            vec![("see the yak at dusk", "see theyak at dusk"), ("see the größe at dusk", "see thegröße at dusk")],
        ),
        ("wordpiece", vec![]),
    ] {
        let report = Workshop::new(kind).run(add_tokens, AddTokens::new(["yak", "größe"]))?;
        assert_eq!(report.damaged.iter().map(|damage| (&*damage.text, &*damage.decoded)).collect::<Vec<_>>(), expected);
        assert_eq!(report.resize.warnings.len(), usize::from(!expected.is_empty()));
    }
    Ok(())
}

#[test]
fn each_token_can_start_like_a_text_of_its_own() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let old = workshop.old();
    let ([cat, dog], count) = (["cat", "dog"].map(|word| ids(&old, word)[0] as f32), old.get_vocab_size(true));
    let request = AddTokens::new(["<a>", "<b>", "<c>", "<d>"]).like("<b>", "cat dog").like("<d>", "dog");
    workshop.run(add_tokens, request.clone())?;
    let mean = (count - 1) as f32 / 2.0;
    let rows: Vec<_> = workshop.rows()[count..].iter().map(|value| (value * 1e3).round() / 1e3).collect();
    assert_eq!(rows, [mean, (cat + dog) / 2.0, mean, dog]);
    assert_fails(workshop.run(add_tokens, request.clone().like("<a>", "星")), ErrorKind::InvalidArgument, "for `<a>`");
    assert_fails(workshop.run(add_tokens, request.like("<e>", "cat")), ErrorKind::InvalidArgument, "not among");

    let entries = parse_list_with_texts(b"<a> \t a dog \r\n<b>\t\r\n\t<c>\t\tcat")?;
    assert_eq!(json!(entries), json!([["<a>", " a dog"], ["<b>", null], ["<c>", "cat"]]));
    assert_fails(parse_list_with_texts(b"<a>\n<b>\tcat\t3"), ErrorKind::InvalidArgument, "line 2 has more than two");
    Ok(())
}

#[test]
fn ids_that_a_model_reads_by_their_position_are_warned_of() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    workshop.write("source/generation_config.json", r#"{"no_timestamps_token_id": 50}"#);
    let report = workshop.run(add_tokens, AddTokens::new(["<a>"]))?;
    assert!(report.resize.warnings[0].contains("every id above 50 is read as a timestamp"), "{report}");
    assert_eq!(workshop.run(add_tokens, AddTokens::new(["cat"]))?.resize.warnings, [""; 0]);
    Ok(())
}
