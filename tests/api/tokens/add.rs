use std::collections::BTreeMap;

use axtree::checkpoint::{Change, Resize};
use axtree::tokens::{AddTokens, AddTokensReport, Init, SkipReason, add_tokens, parse_list};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::*;

const TENSORS: [&str; 2] = ["embed.weight", "head.bias"];

/// A fixture's tokenizer beside weights with `spare` padding rows. Row `i` of the embedding is
/// `[i, -i]` and of the bias is `i`; in the padding, `i` is 1000.
struct Model {
    source: TempDir,
    scratch: TempDir,
    tokens: usize,
}

impl Model {
    fn new(name: &str, spare: isize) -> Self {
        let (source, tokens) = (copy(name), load(name).vocab_size());
        let rows = tokens.strict_add_signed(spare);
        let bias: Vec<f32> = (0..rows).map(|row| if row < tokens { row as f32 } else { 1000.0 }).collect();
        let embedding: Vec<f32> = bias.iter().flat_map(|&value| [value, -value]).collect();
        let view = |shape, values| TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).unwrap();
        let tensors = TENSORS.into_iter().zip([view(vec![rows, 2], &embedding), view(vec![rows], &bias)]);
        safetensors::serialize_to_file(tensors, None, &source.path().join("model.safetensors")).unwrap();
        std::fs::write(source.path().join("config.json"), json!({ "vocab_size": rows }).to_string()).unwrap();
        Self { source, scratch: tempfile::tempdir().unwrap(), tokens }
    }

    fn output(&self) -> PathBuf {
        self.scratch.path().join("out")
    }

    fn add(&self, request: AddTokens) -> Result<AddTokensReport> {
        let report = add_tokens(&self.source, self.output(), &request);
        assert!(report.is_ok() || self.scratch.path().read_dir().unwrap().next().is_none(), "a failure left a file");
        report
    }

    /// The output's bias past the old tokens, after a check that all else is as it should be.
    fn new_rows(&self) -> Vec<f32> {
        let bytes = std::fs::read(self.output().join("model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let read =
            |name| file.tensor(name).unwrap().data().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect();
        let [embedding, bias]: [Vec<f32>; 2] = TENSORS.map(read);
        assert_eq!(embedding, bias.iter().flat_map(|&value| [value, -value]).collect::<Vec<_>>());
        assert_eq!(read_json(self.output(), "config.json")["vocab_size"], bias.len());
        assert!((0..self.tokens - 1).all(|row| bias[row] == row as f32));
        bias[self.tokens..].iter().map(|value| (value * 1e3).round() / 1e3).collect()
    }

    fn mean(&self) -> f32 {
        (self.tokens - 1) as f32 / 2.0
    }

    /// The ids of `text` by the `tokenizers` crate, which reads only `tokenizer.json`.
    fn ids(folder: impl AsRef<Path>, text: &str) -> Vec<usize> {
        let mut tokenizer = tokenizers::Tokenizer::from_file(folder.as_ref().join("tokenizer.json")).unwrap();
        tokenizer.with_padding(None).with_truncation(None).unwrap();
        tokenizer.encode(text, false).unwrap().get_ids().iter().map(|&id| id as usize).collect()
    }
}

fn reasons(report: &AddTokensReport) -> Vec<(&str, SkipReason)> {
    report.skipped.iter().map(|skipped| (skipped.text.as_str(), skipped.reason)).collect()
}

#[test]
fn each_new_token_is_one_id_anywhere_and_other_text_is_split_as_before() -> Result<()> {
    let words = ["<pet>", "zebra", "New York", "星🌟", "a</s>[SEP]b", "\u{200b}", "a星"];
    for (name, special) in ["bpe", "wordpiece", "unigram"].into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (model, request) = (Model::new(name, 0), AddTokens::new(words));
        let report = model.add(if special { request.special() } else { request })?;
        assert_eq!(reasons(&report), [], "{name}");
        for (id, word) in (model.tokens..).zip(words) {
            assert_eq!(Model::ids(model.output(), word), [id], "{name}: {word}");
            assert!(Model::ids(model.output(), &format!("cat,{word}. dog")).contains(&id), "{name}: {word}");
        }
        let text = "othello, the zebu of New Jersey";
        assert_eq!(Model::ids(model.output(), text), Model::ids(&model.source, text));
        assert_eq!(model.new_rows(), [model.mean(); 7]);
    }
    Ok(())
}

#[test]
fn blanks_duplicates_and_existing_words_are_skipped_and_reported() -> Result<()> {
    use SkipReason::*;
    let model = Model::new("wordpiece", 0);
    let report =
        model.add(AddTokens::new(["zebra", "", "hello", "zebra", "Zebra", " ", "CAT", "##s", "[UNK]", "yak"]))?;
    let piece = load("wordpiece").token_id("##s").unwrap();
    let expected = [
        ("", Blank),
        ("hello", OneToken(7)),
        ("zebra", Duplicate),
        ("Zebra", Duplicate),
        (" ", Blank),
        ("CAT", OneToken(8)),
        ("##s", Piece(piece)),
        ("[UNK]", OneToken(1)),
    ];
    assert_eq!(reasons(&report), expected);
    assert_eq!(Model::ids(model.output(), "ZEBRA yak"), [model.tokens, model.tokens + 1]);
    assert_eq!(Model::ids(model.output(), "othello"), Model::ids(&model.source, "othello"));
    Ok(())
}

#[test]
fn with_nothing_new_the_output_is_a_copy() -> Result<()> {
    let model = Model::new("bpe", 0);
    assert!(model.add(AddTokens::new(["hello"]))?.to_string().starts_with("added no tokens"));
    for file in model.source.path().read_dir().unwrap().map(Result::unwrap) {
        assert_eq!(std::fs::read(file.path()).unwrap(), std::fs::read(model.output().join(file.file_name())).unwrap());
    }
    Ok(())
}

#[test]
fn padding_rows_are_taken_first_and_the_axis_never_shrinks() -> Result<()> {
    let rows = |spare, request| {
        let model = Model::new("unigram", spare);
        model.add(request).map(|_| (model.new_rows(), model.mean(), model.tokens))
    };
    let (roomy, mean, _) = rows(4, AddTokens::new(["<a>", "<b>"]))?;
    assert_eq!(roomy, [mean, mean, 1000.0, 1000.0]);
    assert_eq!(rows(1, AddTokens::new(["<a>", "<b>"]))?.0, [mean, mean]);
    let (padded, _, tokens) =
        rows(0, AddTokens::new(["<a>"]).resize(Resize::new().axis("vocab", Change::MultipleOf(64))))?;
    assert_eq!(padded, vec![mean; 64 - tokens]);
    // The last old token has no row; it gets one, so that the new token's row is its id.
    assert_eq!(rows(-1, AddTokens::new(["<a>"]))?.0, [mean - 0.5]);
    Ok(())
}

#[test]
fn rows_start_at_their_pieces_or_like_a_text() -> Result<()> {
    let rows = |init| {
        let model = Model::new("wordpiece", 1);
        model
            .add(AddTokens::new(["cat dog", "photo of photo cat", "dog 星", "🌟"]).init(init))
            .map(|_| model.new_rows())
    };
    // photo is 4, of is 5, cat is 8 and dog is 9. Unknown pieces do not count.
    assert_eq!(rows(Init::Pieces)?, [8.5, 5.25, 9.0, Model::new("wordpiece", 0).mean()]);
    assert_eq!(rows(Init::Like("photo 星 cat".into()))?, [6.0; 4]);
    assert_eq!(rows(Init::Like("[UNK]".into()))?, [1.0; 4]);
    for text in ["", "星"] {
        assert_fails(rows(Init::Like(text.into())), ErrorKind::InvalidArgument, "knows none of the tokens");
    }
    Ok(())
}

#[test]
fn every_file_that_lists_tokens_gets_them_with_the_same_ids() -> Result<()> {
    let model = Model::new("bpe", 0);
    let report = model.add(AddTokens::new(["<a>", "<b>"]).special())?;
    assert_eq!(
        report.files,
        ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    );
    let (read, id) = (|name| read_json(model.output(), name), model.tokens);
    assert_eq!(read("added_tokens.json"), json!({ "<turn>": id - 1, "<a>": id, "<b>": id + 1 }));
    let entry = json!({ "content": "<b>", "lstrip": false, "normalized": false, "rstrip": false, "single_word": false, "special": true });
    assert_eq!(read("tokenizer_config.json")["added_tokens_decoder"][(id + 1).to_string()], entry);
    assert_eq!(read("tokenizer.json")["added_tokens"][5]["id"], id + 1);
    for name in ["tokenizer_config.json", "special_tokens_map.json"] {
        assert_eq!(read(name)["additional_special_tokens"], json!(["<turn>", "<a>", "<b>"]));
    }
    Ok(())
}

#[test]
fn the_rest_of_a_tokenizer_file_keeps_its_bytes() -> Result<()> {
    let model = Model::new("wordpiece", 0);
    assert_eq!(model.add(AddTokens::new(["<a>"]))?.files, ["tokenizer.json"]);
    let [old, new] = [model.source.path(), &model.output()]
        .map(|folder| std::fs::read_to_string(folder.join("tokenizer.json")).unwrap());
    assert_eq!(old.split_once("\"added_tokens\"").unwrap().0, new.split_once("\"added_tokens\"").unwrap().0);
    assert_eq!(old.split_once("\"normalizer\"").unwrap().1, new.split_once("\"normalizer\"").unwrap().1);
    Ok(())
}

#[test]
fn a_token_that_only_one_file_lists_is_written_to_all_so_that_no_gap_opens() -> Result<()> {
    let model = Model::new("bpe", 1);
    edit_json(&model.source, "tokenizer_config.json", |config| {
        config["pad_token"] = json!("<pad>");
        config["added_tokens_decoder"].as_object_mut().unwrap().retain(|_, entry| entry["content"] != "<turn>");
    });
    assert_eq!(model.add(AddTokens::new(["<a>"]))?.added[0].id as usize, model.tokens + 1);
    let ids = [model.tokens - 1, model.tokens, model.tokens + 1];
    assert_eq!(Model::ids(model.output(), "<turn><pad><a>"), ids);
    let decoder = read_json(model.output(), "tokenizer_config.json")["added_tokens_decoder"].take();
    let decoder: BTreeMap<usize, Value> = serde_json::from_value(decoder).unwrap();
    assert_eq!(ids.map(|id| decoder[&id]["content"].as_str().unwrap()), ["<turn>", "<pad>", "<a>"]);
    Ok(())
}

#[test]
fn ids_with_a_gap_or_in_dispute_are_refused() {
    let edited = |name, edit: fn(&mut Value)| {
        let model = Model::new("bpe", 8);
        edit_json(&model.source, name, edit);
        model.add(AddTokens::new(["<a>"]))
    };
    let gap = edited("tokenizer.json", |file| file["added_tokens"][3]["id"] = json!(999));
    assert_fails(gap, ErrorKind::Tokenizer, "tokenizer.json gives `<turn>` the id 999");
    let dispute = edited("added_tokens.json", |file| file["<other>"] = file["<turn>"].clone());
    assert_fails(dispute, ErrorKind::Tokenizer, "added_tokens.json gives `<other>`");

    let model = Model::new("wordpiece", 8);
    edit_json(&model.source, "tokenizer.json", |file| file["model"]["vocab"]["cat"] = json!(model.tokens));
    assert_fails(model.add(AddTokens::new(["<a>"])), ErrorKind::Tokenizer, "have a gap");
}

#[test]
fn a_request_that_cannot_be_met_writes_nothing() {
    let model = Model::new("bpe", 0);
    assert_fails(model.add(AddTokens::new(["", " "])), ErrorKind::InvalidArgument, "no tokens");
    let request = AddTokens::new(["<a>"]);
    assert_fails(add_tokens(&model.source, &model.source, &request), ErrorKind::InvalidArgument, "is the source");
    let file = model.source.path().join("model.safetensors");
    assert_fails(add_tokens(file, model.output(), &request), ErrorKind::Io, "is not a folder");
    std::fs::remove_file(model.source.path().join("tokenizer.json")).unwrap();
    assert_fails(model.add(request), ErrorKind::Tokenizer, "has no tokenizer.json");
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() -> Result<()> {
    let text = "<a>\n\nNew York\n星🌟\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect();
    for bytes in [
        text.into(),
        text.trim_end().into(),
        format!("\u{feff}{}", text.replace('\n', " \r\n")).into(),
        text.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] as [Vec<u8>; 6]
    {
        assert_eq!(parse_list(&bytes)?, ["<a>", "", "New York", "星🌟"]);
    }
    assert_fails(parse_list(b"a\ncaf\xe9\n"), ErrorKind::InvalidArgument, "line 2 is not valid UTF-8");
    assert_fails(parse_list(b"a\0\n\0"), ErrorKind::InvalidArgument, "NUL");
    assert_fails(parse_list(b"\xff\xfea"), ErrorKind::InvalidArgument, "UTF-16");
    Ok(())
}

#[test]
fn a_list_in_json_gives_its_strings_and_not_its_lines() {
    assert_eq!(parse_list(b"\xef\xbb\xbf[\r\n  \"<a>\",\r\n  \" b\"\r\n]\r\n").unwrap(), ["<a>", " b"]);
    assert_fails(parse_list(br#"["<a>", 1]"#), ErrorKind::InvalidArgument, "not all of its items");
    assert_fails(parse_list(br#"{"<a>": 76}"#), ErrorKind::InvalidArgument, "JSON object");
    for malformed in ["[\n  \"<a>\",\n  \"<b>\",\n]", r#"["<a>", "<b"#, "['<a>', '<b>']"] {
        assert_fails(parse_list(malformed.as_bytes()), ErrorKind::InvalidArgument, "not valid JSON");
    }
    assert_eq!(parse_list(b"[\"\n\",\n\"]\n").unwrap(), ["[\"", "\",", "\"]"]);
    for token in ["[]", "{}", "[1]", "[SEP]", "\"a\""] {
        assert_eq!(parse_list(token.as_bytes()).unwrap(), [token]);
    }
}
