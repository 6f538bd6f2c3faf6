use axtree::checkpoint::{Change, Resize, Severity};
use axtree::tokens::{Trim, TrimReport, trim};
use prost::Message;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::models::{KINDS, WORDS, Workshop, ids};
use super::*;

fn by_corpus(workshop: &Workshop, text: &str) -> Trim {
    Trim::new().corpus([workshop.write("corpus.txt", text)])
}

fn keeping(ids: impl IntoIterator<Item = u32>) -> Trim {
    let runs = ids.into_iter().map(|id| id as usize..id as usize + 1).collect();
    Trim::new().resize(Resize::new().axis("vocab", Change::Keep(runs)))
}

/// Some of the known words, run together and among signs, spaces, line ends and characters that have no piece.
fn random_text(seed: u64, parts: usize) -> String {
    let mut random = StdRng::seed_from_u64(seed);
    let words = WORDS.split(' ').filter(|_| random.random_ratio(1, 3));
    let others = [" ", " ", " ", " ", "  ", ", ", "\n", "\n\n", "\n    ", "星", "é", "\u{301}", "a", "<turn>", "T"];
    let choices: Vec<&str> = words.chain(others).collect();
    (0..parts).map(|_| choices[random.random_range(0..choices.len())]).collect()
}

fn old_ids(report: &TrimReport, new_ids: &[u32]) -> Vec<u32> {
    new_ids.iter().map(|&id| report.kept[id as usize]).collect()
}

fn length(tokenizer: &tokenizers::Tokenizer, text: &str) -> u64 {
    text.lines().map(|line| ids(tokenizer, line).len() as u64).sum()
}

#[test]
fn the_corpus_is_split_as_before_by_line_and_as_a_whole_and_each_token_keeps_its_row() -> Result<()> {
    for (kind, seed) in KINDS.into_iter().flat_map(|kind| (0..4).map(move |seed| (kind, seed))) {
        let (workshop, text) = (Workshop::new(kind), random_text(seed, 150));
        let report = workshop.run(trim, by_corpus(&workshop, &text))?;
        let (old, new) = (workshop.old(), workshop.result());
        assert!(report.kept.len() < old.get_vocab_size(true), "{kind}");
        for text in text.lines().chain([&*text]) {
            let [before, after] = [&old, &new].map(|tokenizer| tokenizer.encode_fast(text, true).unwrap());
            assert_eq!(old_ids(&report, after.get_ids()), before.get_ids(), "{kind}: {text:?}");
        }
        assert_eq!(workshop.rows(), report.kept.iter().map(|&id| id as f32).collect::<Vec<_>>());
        let corpus = report.corpus.unwrap();
        assert_eq!([corpus.old, corpus.new], [length(&old, &text); 2], "{kind}");
        assert_eq!(report.resize.warnings, [""; 0]);
    }
    Ok(())
}

#[test]
fn any_other_text_decodes_as_it_did() -> Result<()> {
    for kind in KINDS {
        let workshop = Workshop::new(kind);
        workshop.run(trim, by_corpus(&workshop, "the cat"))?;
        let round_trip = |tokenizer: tokenizers::Tokenizer| {
            tokenizer.decode(&ids(&tokenizer, "see other bandana жé, quiz\t星 . once"), false).unwrap()
        };
        assert_eq!(round_trip(workshop.result()), round_trip(workshop.old()), "{kind}");
    }
    Ok(())
}

#[test]
fn of_longer_pieces_only_those_that_merges_pass_through_are_kept() -> Result<()> {
    let workshop = Workshop::new("byte-level");
    workshop.run(trim, by_corpus(&workshop, " then"))?;
    let longer: Vec<_> = workshop.vocabulary().into_keys().filter(|piece| piece.chars().count() > 1).collect();
    // `he` and `the` lead to ` the` too, but by merges of a later rank.
    assert_eq!(longer, ["</s>", "<s>", "<turn>", "<unk>", "Ġt", "Ġth", "Ġthe", "Ġthen"]);
    Ok(())
}

#[test]
fn a_size_is_met_exactly_and_the_new_length_is_reported() -> Result<()> {
    for kind in KINDS {
        let (workshop, text) = (Workshop::new(kind), random_text(7, 300));
        let least = workshop.run(trim, by_corpus(&workshop, "a"))?.kept.len();
        let needed = workshop.run(trim, by_corpus(&workshop, &text))?.kept.len();
        for size in [(least + needed) / 2, needed + 5] {
            let report = workshop.run(trim, by_corpus(&workshop, &text).size(size))?;
            let (new, corpus) = (workshop.result(), report.corpus.unwrap());
            assert_eq!([new.get_vocab_size(true), workshop.rows().len()], [size; 2], "{kind}");
            assert_eq!([corpus.old, corpus.new], [length(&workshop.old(), &text), length(&new, &text)], "{kind}");
            assert_eq!(corpus.new > corpus.old, size < needed, "{kind}");
            assert_eq!(report.resize.impacts.is_empty(), size > needed, "{kind}");
            assert!(!workshop.vocabulary().contains_key("[unused0]"));
        }
    }
    Ok(())
}

#[test]
fn the_rarest_tokens_go_first_and_the_warning_is_graded_by_the_growth() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let text = format!("{} banana banana catalog", "cat ".repeat(97));
    let has = |words: [&str; 3]| words.map(|word| workshop.vocabulary().contains_key(word));
    let report = workshop.run(trim, by_corpus(&workshop, &text).min_count(2))?;
    assert_eq!(has(["cat", "banana", "catalog"]), [true, true, false]);
    assert!(report.to_string().contains("corpus: 100 -> 104 tokens, 4.00% longer"), "{report}");
    assert_eq!(report.resize.impacts[0].severity, Severity::Small);
    assert_eq!(
        workshop.run(trim, by_corpus(&workshop, &text).min_count(999))?.resize.impacts[0].severity,
        Severity::Large
    );

    // Four special tokens, and 31 characters of ASCII in two forms.
    assert_fails(
        workshop.run(trim, by_corpus(&workshop, &text).size(65)),
        ErrorKind::InvalidArgument,
        "already take 66",
    );
    let report = workshop.run(trim, by_corpus(&workshop, &text).size(67))?;
    assert_eq!(has(["cat", "banana", "catalog"]), [true, false, false]);
    assert!(report.resize.warnings[0].contains("(`##é`, `é`, `##ж`, `ж`"), "{report}");
    assert_fails(workshop.run(trim, by_corpus(&workshop, &text).size(999)), ErrorKind::InvalidArgument, "has only");
    Ok(())
}

#[test]
fn every_id_in_the_configs_and_the_listings_follows() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let settings = |id: &dyn Fn(&str) -> u32, suppressed: Value| {
        json!({
            "eos_token_id": [id("</s>"), id("<turn>")], "pad_token_id": -1, "image_token_index": id("dog"),
            "forced_decoder_ids": [[90, id("dusk")], [91, null]], "bad_words_ids": [[id("hat"), id("too")]],
            "sequence_bias": [[[id("seen")], 90.0]], "lang_to_id": { "<a>": id("once") }, "max_new_tokens": 90,
            "suppress_tokens": suppressed, "sound": { "vocab_size": 95, "eos_token_id": 90 },
            "task_specific_params": { "greet": { "prefix": "other ", "forced_bos_token_id": id("dot") } },
        })
    };
    let listings = |id: &dyn Fn(&str) -> u32| {
        let decoder = json!({ id("<turn>").to_string(): { "content": "<turn>", "special": true } });
        let config = json!({ "added_tokens_decoder": decoder, "pad_token_id": id("</s>"), "chat_template": "then {{ messages[0].content }}" });
        [("tokenizer_config.json", config), ("added_tokens.json", json!({ "<turn>": id("<turn>") }))]
    };
    let old = workshop.old();
    let old_id = |token: &str| old.token_to_id(token).unwrap();
    workshop.write(
        "source/generation_config.json",
        settings(&old_id, json!([old_id("banana"), old_id("cat")])).to_string(),
    );
    for (name, file) in listings(&old_id) {
        workshop.write(&format!("source/{name}"), file.to_string());
    }
    edit_json(workshop.source(), "tokenizer.json", |file| {
        file["padding"] = json!({ "strategy": "BatchLongest", "direction": "Right", "pad_id": old_id("</s>"), "pad_type_id": 0, "pad_token": "</s>" });
        file["post_processor"] = json!({ "type": "Sequence", "processors": [{ "type": "BertProcessing", "cls": ["<s>", 1], "sep": ["there", old_id("there")] }] });
    });
    workshop.run(trim, by_corpus(&workshop, "cat"))?;

    let new = workshop.result();
    let new_id = |token: &str| new.token_to_id(token).unwrap();
    assert_eq!(read_json(workshop.output(), "generation_config.json"), settings(&new_id, json!([new_id("cat")])));
    let config = json!({ "vocab_size": new.get_vocab_size(true), "eos_token_id": new_id("</s>") });
    for (name, expected) in listings(&new_id).into_iter().chain([("config.json", config)]) {
        assert_eq!(read_json(workshop.output(), name), expected);
    }
    assert_eq!(new.get_padding().unwrap().pad_id, new_id("</s>"));
    assert_eq!(new.encode("other then", true).unwrap().get_ids(), ["<s>", "other", "then", "there"].map(new_id));
    Ok(())
}

#[test]
fn the_plain_formats_are_rewritten_and_others_are_left_out_with_a_warning() -> Result<()> {
    use tokenizers::Model;
    for (kind, names) in [("byte-level", &["vocab.json", "merges.txt"][..]), ("wordpiece", &["vocab.txt"])] {
        let (workshop, expected) = (Workshop::new(kind), tempfile::tempdir().unwrap());
        workshop.old().get_model().save(&workshop.source(), None).unwrap();
        workshop.write("source/tokenizer.model", "IQ== 0\n");
        let report = workshop.run(trim, by_corpus(&workshop, "see the cat"))?;
        workshop.result().get_model().save(expected.path(), None).unwrap();
        for name in names {
            let [ours, theirs] =
                [&workshop.output(), expected.path()].map(|folder| std::fs::read_to_string(folder.join(name)).unwrap());
            assert_eq!(ours, theirs);
        }
        assert!(!workshop.output().join("tokenizer.model").exists());
        assert!(report.resize.warnings[0].starts_with("left out tokenizer.model,"), "{report}");
    }
    Ok(())
}

#[derive(Message, PartialEq)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message, PartialEq)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
    #[prost(int32, tag = "4")]
    vocab_size: i32,
    #[prost(int32, tag = "42")]
    eos_id: i32,
}

#[derive(Message, PartialEq)]
struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, tag = "2")]
    trainer: Option<Trainer>,
}

#[test]
fn sentencepieces_model_has_the_same_pieces_unless_they_are_reordered() -> Result<()> {
    // It lacks `<s>`, so that its ids are one less than the tokenizer's.
    let as_sentencepiece = |tokenizer: tokenizers::Tokenizer| {
        let texts = (0..tokenizer.get_vocab_size(false) as u32)
            .filter(|&id| id != 1)
            .map(|id| tokenizer.id_to_token(id).unwrap());
        let pieces: Vec<_> = texts.map(|text| Piece { kind: text.starts_with('<').then_some(3), text }).collect();
        let size = pieces.len() as i32;
        SentencePiece { pieces, trainer: Some(Trainer { model_type: 1, vocab_size: size, eos_id: size - 1 }) }
    };
    let workshop = Workshop::new("unigram");
    workshop.write("source/spiece.model", as_sentencepiece(workshop.old()).encode_to_vec());
    workshop.run(trim, by_corpus(&workshop, "see the cat"))?;
    let written = std::fs::read(workshop.output().join("spiece.model")).unwrap();
    assert_eq!(SentencePiece::decode(&written[..]).unwrap(), as_sentencepiece(workshop.result()));
    assert_eq!(workshop.run(trim, keeping([0, 1, 9, 8]))?.resize.left_out, ["spiece.model"]);
    Ok(())
}

#[test]
fn a_list_keeps_its_order_and_gains_what_the_tokenizer_needs() -> Result<()> {
    let workshop = Workshop::new("wordpiece");
    let old = workshop.old();
    let [cat, dog, end, turn] = ["cat", "dog", "</s>", "<turn>"].map(|token| old.token_to_id(token).unwrap());
    let report = workshop.run(trim, keeping([dog, cat]))?;
    assert_eq!(report.kept, [0, 1, dog, cat, end, turn]);
    assert!(report.resize.notes[0].starts_with("kept 4 more than the 2 listed"), "{report}");
    assert_eq!(ids(&workshop.result(), "cat dog<turn>"), [3, 2, 5]);
    assert_fails(workshop.run(trim, keeping([turn, cat])), ErrorKind::InvalidArgument, "must come last");
    assert_fails(workshop.run(trim, keeping([cat, cat])), ErrorKind::InvalidArgument, "kept twice");
    assert_fails(
        Workshop::new("unigram").run(trim, keeping([5, 0])),
        ErrorKind::InvalidArgument,
        "keep their positions",
    );

    let workshop = Workshop::new("byte-level");
    workshop.run(trim, keeping(workshop.old().token_to_id("Ġthen")))?;
    assert_eq!(ids(&workshop.result(), " then").len(), 1);
    let resized = |change| workshop.run(trim, Trim::new().resize(Resize::new().axis("vocab", change)));
    assert_eq!(resized(Change::To(270))?.kept.len(), 270);
    assert_fails(resized(Change::Grow(1)), ErrorKind::InvalidArgument, "shrinks");
    assert_fails(resized(Change::MultipleOf(8)), ErrorKind::InvalidArgument, "nothing to choose the kept tokens by");
    Ok(())
}

#[test]
fn a_tokenizer_that_cannot_be_renumbered_is_refused() {
    let edited = |kind, edit: fn(&mut Value)| {
        let workshop = Workshop::new(kind);
        edit_json(workshop.source(), "tokenizer.json", edit);
        workshop.run(trim, by_corpus(&workshop, "cat"))
    };
    for (kind, edit, words) in [
        ("wordpiece", (|file| file["model"]["vocab"]["cat"] = json!(999)) as fn(&mut Value), "have a gap"),
        ("wordpiece", |file| file["added_tokens"][3]["id"] = json!(999), "gives `<turn>` the id 999"),
        ("wordpiece", |file| file["model"]["type"] = json!("Other"), "unknown variant `Other`"),
        ("unigram", |file| file["model"]["unk_id"] = json!(999), "`unk_id` is 999"),
        ("unigram", |file| file["model"]["vocab"][4][1] = Value::Null, "is null"),
        ("byte-level", |file| file["model"]["merges"][0] = json!("q qq"), "a merge needs `qq`"),
    ] {
        assert_fails(edited(kind, edit), ErrorKind::Tokenizer, words);
    }
}
