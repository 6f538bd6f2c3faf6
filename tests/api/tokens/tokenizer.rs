use serde_json::json;

use super::*;

#[test]
fn the_files_padding_and_truncation_are_ignored() -> Result<()> {
    assert_eq!(load("wordpiece").encode("photo of the cat")?, [2, 4, 5, 6, 8, 3]);
    Ok(())
}

#[test]
fn a_token_counts_whichever_file_lists_it() -> Result<()> {
    let (folder, size) = (copy("bpe"), load("bpe").vocab_size());
    edit_json(&folder, "added_tokens.json", |added| added["<b>"] = json!(size + 1));
    edit_json(&folder, "tokenizer_config.json", |config| {
        config["added_tokens_decoder"][size.to_string()] = json!({ "content": "<a>", "special": true });
        config["pad_token"] = json!({ "__type": "AddedToken", "content": "<c>" });
    });
    let tokenizer = Tokenizer::load(&folder)?;
    assert_eq!(
        ["<a>", "<b>", "<c>"].map(|word| tokenizer.token_id(word).unwrap() as usize),
        [size, size + 1, size + 2]
    );
    assert_eq!(tokenizer.vocab_size(), size + 3);
    Ok(())
}

#[test]
fn parity_names_the_first_difference() -> Result<()> {
    let parity = |file, edit: fn(&mut Value)| {
        let folder = copy("wordpiece");
        edit_json(&folder, file, edit);
        load("wordpiece").check_parity(&Tokenizer::load(&folder)?, "A cat")
    };
    parity("tokenizer.json", |_| ())?;
    let swapped = parity("tokenizer.json", |file| {
        (file["model"]["vocab"]["cat"], file["model"]["vocab"]["dog"]) = (json!(9), json!(8));
    });
    assert_fails(swapped, ErrorKind::TokenizerParity, "`cat`: 8 in the first, 9 in the second");
    let other_padding = parity("tokenizer_config.json", |config| config["pad_token"] = json!("[SEP]"));
    assert_fails(other_padding, ErrorKind::TokenizerParity, "`pad_token`");
    let not_special = parity("tokenizer.json", |file| file["added_tokens"][2]["special"] = json!(false));
    assert_fails(not_special, ErrorKind::TokenizerParity, "`[CLS]`");
    let cased = parity("tokenizer.json", |file| file["normalizer"]["lowercase"] = json!(false));
    assert_fails(cased, ErrorKind::TokenizerParity, "the ids of \"A cat\"");
    Ok(())
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    for (name, text, words) in [
        ("tokenizer.json", "{\"model\": ", "tokenizer.json: the file is not a JSON object"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        (
            "tokenizer.json",
            r#"{"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA"}, "model": {}}"#,
            "tokenizer.json is damaged",
        ),
        ("tokenizer.json", r#"{"decoder": {"type": "#, "tokenizer.json: the file is not a JSON object"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json: the file is not a JSON object"),
        ("tokenizer_config.json", r#"{"added_tokens_decoder": {"x": {}}}"#, "added_tokens_decoder"),
        ("added_tokens.json", r#"{"a": -1}"#, "added_tokens.json is damaged"),
    ] {
        let folder = copy("bpe");
        std::fs::write(folder.path().join(name), text).unwrap();
        assert_fails(Tokenizer::load(&folder), ErrorKind::Tokenizer, words);
    }
    assert_fails(Tokenizer::load(tempfile::tempdir().unwrap()), ErrorKind::Tokenizer, "has no tokenizer.json");
}

#[test]
fn an_added_tokens_id_may_have_a_point_and_a_bad_one_is_named() {
    let folder = super::copy("bpe");
    std::fs::write(folder.path().join("added_tokens.json"), r#"{"<turn>": 76.0}"#).unwrap();
    assert_eq!(Tokenizer::load(&folder).unwrap().token_id("<turn>"), Some(76));
    std::fs::write(folder.path().join("added_tokens.json"), r#"{"<turn>": null}"#).unwrap();
    assert_fails(Tokenizer::load(&folder), ErrorKind::Tokenizer, "the id of `<turn>` is not a whole number");
}
