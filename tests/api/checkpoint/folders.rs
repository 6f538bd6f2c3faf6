//! Model folders as people have them: with variants, extra weights, training state and litter.

use axtree::checkpoint::{Layout, Published, diff, inspect, resize};
use axtree::prelude::*;
use serde_json::json;

use super::fixture::{Folder, Named, WEIGHTS, counting, gpt2, llama, raw, safetensors, with_header};
use super::{keep, refused, resized, to};

const INDEX: &str = "model.safetensors.index.json";

/// A sentence encoder with 8 positions, whose files cut texts at `limit`.
fn sentence_encoder(limit: usize) -> Folder {
    let config = json!({ "model_type": "bert", "max_position_embeddings": 8, "hidden_size": 2 });
    let tokenizer = json!({ "truncation": { "max_length": 4 }, "padding": { "strategy": { "Fixed": 4 } } });
    Folder::new(config, &[counting("embeddings.position_embeddings.weight", &[8, 2], 0)])
        .with("modules.json", "[]")
        .with("sentence_bert_config.json", json!({ "max_seq_length": limit }).to_string())
        .with("tokenizer_config.json", r#"{"model_max_length": 8, "max_length": 4}"#)
        .with("tokenizer.json", tokenizer.to_string())
}

#[test]
fn a_limit_below_the_old_length_stays_and_the_report_says_how_to_raise_it() {
    let source = sentence_encoder(6);
    let (output, report) = resized(&source, &to("position", 9));
    for name in ["sentence_bert_config.json", "tokenizer.json"] {
        assert_eq!(output.read(name), source.read(name));
    }
    assert_eq!(output.json("tokenizer_config.json"), json!({ "model_max_length": 9, "max_length": 4 }));
    assert!(report.to_string().contains("raise these to at most 9: `max_seq_length` in sentence_bert_config.json (6)"));
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn moving_where_a_sentence_encoder_cuts_is_warned_of() {
    let (output, report) = resized(&sentence_encoder(8), &to("position", 9));
    assert_eq!(output.json("sentence_bert_config.json")["max_seq_length"], 9);
    assert!(report.warnings[0].contains("texts of more than 8 tokens change"), "{report}");
    let by_tokenizer = sentence_encoder(6).with("sentence_bert_config.json", "{}");
    assert!(resized(&by_tokenizer, &to("position", 9)).1.warnings[0].contains("more than 8 tokens"));

    let (output, report) = resized(&sentence_encoder(6), &to("position", 5));
    assert_eq!(output.json("sentence_bert_config.json")["max_seq_length"], 5);
    assert_eq!(output.json("tokenizer.json")["truncation"]["max_length"], 4);
    assert!(report.warnings[0].contains("texts of more than 5 tokens change"), "{report}");
    assert_eq!(resized(&sentence_encoder(6), &to("position", 7)).1.warnings, [""; 0]);
}

/// A weight of 128 values as bitsandbytes stores it, with scales that are twice as long as the vocabulary.
fn four_bit(name: &str, storage: &str, rows: usize) -> Vec<Named> {
    vec![
        raw(name, storage, &[rows, 1], vec![0x37; 64]),
        counting(&format!("{name}.absmax"), &[32], 0),
        counting(&format!("{name}.quant_map"), &[16], 0),
        raw(&format!("{name}.quant_state.bitsandbytes__nf4"), "U8", &[48], vec![b' '; 48]),
    ]
}

#[test]
fn the_scales_of_a_quantized_weight_have_its_axes_whatever_their_sizes() {
    let module = "model.layers.0.mlp.up_proj";
    let int8 = raw(&format!("{module}.weight"), "I8", &[5, 12], vec![1; 60]);
    let cases = [
        four_bit(&format!("{module}.weight"), "U8", 64),
        four_bit(&format!("{module}.weight"), "BF16", 32),
        vec![int8.clone(), counting(&format!("{module}.SCB"), &[16], 0)],
        vec![int8, counting(&format!("{module}.weight_scale"), &[16, 1], 0)],
    ];
    for tensors in cases {
        let source = llama().with_tensors(&tensors);
        refused(&source, &to("mlp", 6), &["quantized", module]);
        let unmapped = llama().with_tensors(&tensors).with_setting("model_type", json!("unheard_of"));
        for source in [source, unmapped] {
            let new = resized(&source, &to("vocab", 17)).0.tensors();
            assert_eq!(new["model.embed_tokens.weight"].shape, [17, 12]);
            assert!(tensors.iter().all(|(name, old)| new[name] == *old));
        }
    }
}

#[test]
fn a_packed_output_head_is_never_left_at_the_old_size() {
    let head = [raw("lm_head.weight", "U8", &[96, 1], vec![0; 96]), counting("lm_head.weight.absmax", &[3], 0)];
    for model_type in ["llama", "unheard_of"] {
        let source = llama().with_tensors(&head).with_setting("model_type", json!(model_type));
        refused(source, &to("vocab", 17), &["`lm_head.weight`"]);
    }
}

#[test]
fn weights_that_zero_3_left_empty_are_refused_as_empty() -> Result<()> {
    for name in ["model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "model.norm.weight"] {
        for model_type in ["llama", "unheard_of"] {
            let source = llama().with_tensors(&[counting(name, &[0], 0)]).with_setting("model_type", json!(model_type));
            for request in [to("vocab", 17), to("position", 64)] {
                refused(&source, &request, &["empty tensors", name, "zero_to_fp32.py"]);
            }
            assert!(inspect(&source, None)?.tensors.iter().any(|tensor| tensor.shape == [0]));
            let (template, layout) =
                (NamedArray::placeholder([("embed", 12)], DType::F32)?, Layout::new().rename("", name));
            assert!(Published::open(&source)?.load(&template, &layout).unwrap_err().to_string().contains("is empty"));
        }
    }
    Ok(())
}

/// Adds a sharded copy of [`gpt2`] under `index`, with shards named as `shard` gives them.
fn with_variant(mut folder: Folder, index: &str, shard: fn(&str) -> String) -> Folder {
    let plain = gpt2().sharded();
    let mut text = String::from_utf8(plain.read(INDEX)).unwrap();
    for number in ["00001-of-00002", "00002-of-00002"] {
        let name = format!("model-{number}.safetensors");
        text = text.replace(&name, &shard(number));
        folder = folder.with(&shard(number), plain.read(&name));
    }
    folder.with(index, text)
}

fn bf16_shard(number: &str) -> String {
    format!("model.bf16-{number}.safetensors")
}

#[test]
fn a_variant_is_resized_under_its_own_names() {
    let bare = || gpt2().without(WEIGHTS);
    let expected = resized(&gpt2(), &to("vocab", 9)).0.tensors();
    let sources = [
        with_variant(bare(), "model.safetensors.index.bf16.json", bf16_shard),
        with_variant(bare(), "model.safetensors.fp16.index.json", |number| format!("model-{number}.fp16.safetensors")),
        bare().with("model.fp16.safetensors", gpt2().read(WEIGHTS)).with("empty_head.safetensors", safetensors(&[])),
    ];
    for source in sources {
        let (output, _) = resized(&source, &to("vocab", 9));
        assert_eq!((output.names(), &output.tensors()), (source.names(), &expected));
        assert_eq!(inspect(&output, None).unwrap().axes[0], Axis::new("vocab", 9));
    }
}

#[test]
fn of_several_variants_one_is_resized_and_the_others_are_left_out_with_their_indexes() {
    let source = with_variant(gpt2(), "model.safetensors.index.bf16.json", bf16_shard);
    let source =
        source.with("pytorch_model.bin.index.fp16.json", "{}").with("model.fp16.safetensors", gpt2().read(WEIGHTS));
    assert_eq!(resized(&source, &to("vocab", 9)).0.names(), ["config.json", WEIGHTS]);

    let source = with_variant(source.without(WEIGHTS), "model.safetensors.index.fp8.json", |number| {
        format!("model.fp8-{number}.safetensors")
    });
    refused(&source, &to("vocab", 9), &["index.bf16.json", "index.fp8.json", "the one that you mean"]);
    let output = Folder::absent();
    resize(source.path().join("model.safetensors.index.bf16.json"), &output, &to("vocab", 9)).unwrap();
    let shards = ["00001-of-00002", "00002-of-00002"].map(bf16_shard);
    assert_eq!(output.names(), ["config.json", &shards[0], &shards[1], "model.safetensors.index.bf16.json"]);
    assert_eq!(output.json("config.json")["vocab_size"], 9);
}

#[test]
fn what_macos_and_windows_leave_in_a_folder_is_skipped() {
    let litter = [
        "._model.safetensors",
        "2_Dense/._model.safetensors",
        "._config.json",
        ".DS_Store",
        "__MACOSX/._a",
        "config.json:Zone.Identifier",
    ];
    let littered = || litter.iter().fold(gpt2(), |folder, name| folder.with(name, b"\0\x05\x16\x07\0\x02\0\0Mac OS X"));
    let source = littered();
    let (output, report) = resized(&source, &to("vocab", 9));
    assert_eq!((output.names(), report.left_out.len()), (gpt2().names(), litter.len()));
    assert!(diff(&source, gpt2()).unwrap().is_empty());
    resize(gpt2(), littered(), &to("vocab", 9).force()).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_name_that_is_not_utf_8_is_left_out_and_listed() {
    use std::os::unix::ffi::OsStrExt;

    let source = gpt2();
    std::fs::write(source.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9.txt")), "").unwrap();
    assert_eq!(resized(&source, &to("vocab", 9)).1.left_out, ["caf\u{fffd}.txt"]);
}

#[test]
fn extra_weights_are_copied_while_they_fit() -> Result<()> {
    let value_head = safetensors(&[counting("v_head.summary.weight", &[1, 12], 0)]);
    let source = llama()
        .with("value_head.safetensors", &value_head)
        .with("draft.safetensors", safetensors(&[counting("output", &[16, 12], 0)]))
        .with("ema.safetensors", llama().read(WEIGHTS));
    let (output, report) = resized(&source, &to("vocab", 17));
    assert_eq!(output.read("value_head.safetensors"), value_head);
    assert_eq!(report.left_out, ["draft.safetensors", "ema.safetensors"]);
    assert_eq!(
        report.warnings,
        ["draft.safetensors is left out, because its tensor `output` [16, 12] may have the resized axis `vocab`"]
    );
    assert_eq!(resized(&source, &to("mlp", 4)).1.left_out, ["ema.safetensors"]);

    // The width is also the heads' total size, so a shape cannot say which of the two it is.
    let (output, report) = resized(&source, &keep("head", &[2, 3, 0, 1]));
    assert_eq!(output.read("value_head.safetensors"), value_head);
    assert!(report.to_string().contains("value_head.safetensors is copied unchanged, but"), "{report}");

    let saved = Folder::absent();
    Published::open(&source)?.save(&Vec::<NamedArray>::new(), &Layout::new(), &saved)?;
    assert_eq!(saved.names(), ["config.json", "draft.safetensors", WEIGHTS, "value_head.safetensors"]);

    let pickled = llama().without(WEIGHTS).with("pytorch_model.bin", "PK").with("value_head.safetensors", value_head);
    refused(pickled, &to("position", 64), &["pytorch_model.bin", "truncated"]);
    Ok(())
}

#[test]
fn params_json_never_keeps_an_old_size() {
    let params = r#"{"dim": 12, "n_layers": 2, "vocab_size": 16}"#;
    let consolidated = safetensors(&[counting("tok_embeddings.weight", &[16, 12], 0)]);
    let source = llama().sharded().with("params.json", params).with("consolidated.safetensors", &consolidated);
    assert_eq!(resized(&source, &to("vocab", 17)).1.left_out, ["consolidated.safetensors", "params.json"]);
    assert_eq!(resized(&source.without("consolidated.safetensors"), &to("vocab", 17)).1.left_out, ["params.json"]);

    let native = Folder::absent().with("params.json", params).with("consolidated.safetensors", consolidated);
    let map = r#"format = 1
        axes = { vocab = {}, embed = {} }
        tensors = { "tok_embeddings.weight" = ["vocab", "embed"] }"#;
    let (output, _) = resized(&native, &to("vocab", 17).map(map.parse().unwrap()));
    assert_eq!(output.read("params.json"), params.replace("16", "17").as_bytes());

    let hyperparameters = r#"{"learning_rate": 0.1, "vocab_size": 16}"#;
    let (output, _) = resized(&llama().with("params.json", hyperparameters), &to("vocab", 17));
    assert_eq!(output.read("params.json"), hyperparameters.as_bytes());
}

#[test]
fn a_trainer_checkpoint_keeps_its_schedule_and_seeds_and_warns_of_its_optimizer() {
    let state = ["scheduler.pt", "rng_state.pth", "rng_state_1.pth", "scaler.pt", "training_args.bin", "sampler.bin"];
    let optimizers = [
        "optimizer.pt",
        "optimizer.safetensors",
        "optimizer_0/__0_0.distcp",
        "global_step4/zero_pp_rank_0_optim_states.pt",
    ];
    for optimizer in optimizers {
        let source = state.iter().fold(llama(), |folder, name| folder.with(name, name)).with(optimizer, "PK");
        let (output, report) = resized(&source, &to("vocab", 17));
        assert!(state.iter().all(|name| output.read(name) == name.as_bytes()));
        assert_eq!(report.left_out, [optimizer]);
        assert!(report.warnings[0].contains("the optimizer state starts from scratch"), "{report}");
    }
}

#[test]
fn an_earlier_checkpoint_in_a_subfolder_is_left_out_whole() {
    let names = [WEIGHTS, "config.json", "optimizer.pt", "scheduler.pt", "trainer_state.json"];
    let source = names.iter().fold(llama(), |folder, name| folder.with(&format!("checkpoint-4/{name}"), "{}"));
    let (output, report) = resized(&source, &to("vocab", 17));
    assert_eq!((output.names(), report.left_out.len(), report.warnings), (llama().names(), names.len(), vec![]));
}

fn with_adapter(folder: Folder) -> Folder {
    let tensors = [counting("base_model.model.model.layers.0.mlp.up_proj.lora_B.weight", &[5, 2], 0)];
    folder.with("adapter_config.json", "{}").with("adapter_model.safetensors", safetensors(&tensors))
}

#[test]
fn an_adapter_is_one_even_with_a_config_beside_it() {
    let adapter = with_adapter(llama().without(WEIGHTS));
    for request in [to("position", 144), to("layer", 3)] {
        refused(&adapter, &request, &["this is an adapter", "merge"]);
    }
}

#[test]
fn an_adapter_beside_its_model_stays_or_goes_with_its_config() {
    let source = with_adapter(llama());
    assert_eq!(resized(&source, &to("position", 144)).0.names(), source.names());
    for request in [to("mlp", 6), to("layer", 3)] {
        let (output, report) = resized(&source, &request);
        assert_eq!(output.names(), llama().names());
        assert!(report.to_string().contains("warning: adapter_model.safetensors is left out"), "{report}");
    }
    let without_weights = source.without("adapter_model.safetensors");
    assert_eq!(resized(&without_weights, &to("position", 144)).1.left_out, ["adapter_config.json"]);
}

#[test]
fn a_header_may_begin_with_white_space() -> Result<()> {
    for space in [" ", "\r\n\t", &" ".repeat(100)] {
        let header = format!(r#"{space}{{"0":{{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}}}"#);
        let bytes = with_header(&header, &[3, 4]);
        assert!(safetensors::SafeTensors::deserialize(&bytes).is_ok());
        let template = vec![NamedArray::placeholder([("x", 2)], DType::U8)?];
        assert_eq!(checkpoint::load(&template, Folder::absent().with(WEIGHTS, bytes))?[0].to_vec::<u8>()?, [3, 4]);
    }
    Ok(())
}

#[test]
fn a_tree_loads_from_and_saves_to_more_shards_than_the_process_may_have_open() -> Result<()> {
    // The limit is the whole process's, so the test runs itself in another.
    if rustix::process::getrlimit(rustix::process::Resource::Nofile).current != Some(64) {
        let mut command = assert_cmd::Command::new("sh");
        command.args(["-c", r#"ulimit -n 64; exec "$0" saves_to_more_shards"#]).arg(std::env::current_exe().unwrap());
        let ended = command.output().unwrap();
        assert!(String::from_utf8_lossy(&ended.stdout).contains("ok. 1 passed"), "{ended:?}");
        return Ok(());
    }
    let (source, output) = (super::fixture::many_shards(150), Folder::absent());
    let template = vec![NamedArray::placeholder([("mlp", 8)], DType::F32)?; 150];
    let (model, layout) = (Published::open(&source)?, Layout::new().rename("{layer}", "h.{layer}.mlp.c_fc.bias"));
    let options = axtree::checkpoint::LoadOptions::new().ignore_unused();
    let mut biases = model.load_with(&template, &layout, &options)?;
    biases.reverse();
    model.save(&biases, &layout, &output)?;

    // A map's keys are segments of a path, so these give the stored names.
    let name = |layer: usize| format!("h.{layer}.mlp.c_fc.bias");
    let template: std::collections::BTreeMap<_, _> = (0..150).map(name).zip(template).collect();
    let loaded = checkpoint::load_with(&template, &output, &options)?;
    for layer in 0..150 {
        assert_eq!(loaded[&name(layer)].to_vec::<f32>()?[0], (149 - layer) as f32);
    }
    Ok(())
}
