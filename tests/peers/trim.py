"""Trims published models with each kind of tokenizer, and checks the results with transformers and SentencePiece."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import sentencepiece
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models
from transformers import AutoModel, AutoTokenizer

SCRATCH = Path(os.environ["SCRATCH"])
CORPUS, OUTPUT = SCRATCH / "corpus.txt", SCRATCH / "trimmed"
SENTENCE = "The old mill stands by the river, and its wheel turns slowly."
TEXT = f"""{SENTENCE}
Die Größe der Bäume überrascht: 12 345,67 m² für das ﬁnale Café. 星が綺麗ですね。Ещё раз 🌟 e\u0301 \u0301x

    def wheel(self):\treturn  self.turns  # 1000000
{Path("docs/command.md").read_text()}"""
LINES = [line for line in TEXT.split("\n") if line]
OTHER = "Quixotic zebras juggle 9,876 oysters; Ελλάδα, Привет, 你好, naïve ☃."


def axtree(*arguments):
    shutil.rmtree(OUTPUT, ignore_errors=True)
    command = [os.environ["AXTREE"], *map(str, arguments), "-o", OUTPUT]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def folder_of(name):
    return name if isinstance(name, Path) else Path(snapshot_download(name, allow_patterns="config.json"))


def plain(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


def length(folder):
    return sum(len(line.ids) for line in plain(folder).encode_batch(LINES, add_special_tokens=False))


def check_configs(source, old, new):
    """Each id stands for the token that it stood for."""

    def tokens(tokenizer, value):
        if isinstance(value, dict | list):
            return [tokens(tokenizer, item) for item in (value.values() if isinstance(value, dict) else value)]
        return None if value is None else tokenizer.convert_ids_to_tokens(value)

    for name in ["config.json", "generation_config.json"]:
        before, after = (json.loads((f / name).read_text()) if (f / name).exists() else {} for f in (source, OUTPUT))
        for key, value in before.items():
            if key.endswith(("token_id", "_to_id")):
                assert tokens(new, after[key]) == tokens(old, value), key
            elif key.endswith("suppress_tokens"):
                kept = new.get_vocab()
                assert tokens(new, after[key]) == [token for token in tokens(old, value) if token in kept], key
            elif key == "forced_decoder_ids":
                assert [(at, tokens(new, i)) for at, i in after[key]] == [(at, tokens(old, i)) for at, i in value]
            elif key != "vocab_size":
                assert after[key] == value, key


def check_other_formats(source):
    """Every file is still there, and has the same model as tokenizer.json."""
    assert {path.name for path in source.iterdir()} == {path.name for path in OUTPUT.iterdir()}
    model = json.loads(plain(OUTPUT).to_str())["model"]
    if (OUTPUT / "merges.txt").exists():
        vocab, merges = models.BPE.read_file(str(OUTPUT / "vocab.json"), str(OUTPUT / "merges.txt"))
        assert vocab == model["vocab"] and list(map(list, merges)) == model["merges"]
    if (OUTPUT / "vocab.txt").exists():
        assert models.WordPiece.read_file(str(OUTPUT / "vocab.txt")) == model["vocab"]
    for path in OUTPUT.glob("*.model"):
        old, new = (sentencepiece.SentencePieceProcessor(str(file)) for file in (source / path.name, path))
        assert new.encode(SENTENCE, out_type=str) == old.encode(SENTENCE, out_type=str)
        # XLM-RoBERTa's ids are one more than SentencePiece's.
        offset = plain(source).token_to_id("▁the") - old.piece_to_id("▁the")
        assert [i + offset for i in new.encode(SENTENCE)] == plain(OUTPUT).encode(SENTENCE, None, False, False).ids
        assert new.vocab_size() <= plain(OUTPUT).get_vocab_size()


@torch.no_grad()
def hidden_states(folder, tokenizer):
    model, ids = AutoModel.from_pretrained(folder), tokenizer(SENTENCE, return_tensors="pt").input_ids
    assert model.config.vocab_size >= len(tokenizer)
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).last_hidden_state


def check_exact(name, runs_on_text=True):
    report = axtree("trim", name, "--corpus", CORPUS)
    source = folder_of(name)
    assert f"corpus: {length(source)} tokens, as before" in report and "warning" not in report, report
    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (source, OUTPUT))
    assert f"kept {len(new)} of {len(old)} tokens" in report and len(new) < len(old), report
    texts = [*LINES, TEXT]
    if old.chat_template:
        texts.append(old.apply_chat_template([{"role": "user", "content": SENTENCE}], tokenize=False))
    for before, after in zip(old(texts).input_ids, new(texts).input_ids, strict=True):
        assert new.convert_ids_to_tokens(after) == old.convert_ids_to_tokens(before)
    assert new.decode(new(OTHER).input_ids) == old.decode(old(OTHER).input_ids)
    check_configs(source, old, new)
    check_other_formats(source)
    if runs_on_text:
        assert torch.equal(hidden_states(OUTPUT, new), hidden_states(source, old))
    print("ok", name, report.splitlines()[0], flush=True)


def check_whisper():
    """It writes the same tokens, timestamps among them, if the corpus has its text."""
    name = "openai/whisper-tiny"
    check_exact(name, runs_on_text=False)
    sound = torch.sin(torch.arange(32000) * 0.17).numpy()

    def transcribe(folder):
        processor = transformers.WhisperProcessor.from_pretrained(folder)
        model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(features, language="de", return_timestamps=True, max_new_tokens=6)[0]
        return processor.tokenizer.convert_ids_to_tokens(ids), processor.decode(ids, skip_special_tokens=True)

    tokens, text = transcribe(folder_of(name))
    (SCRATCH / "heard.txt").write_text(text)
    axtree("trim", name, "--corpus", CORPUS, SCRATCH / "heard.txt")
    assert transcribe(OUTPUT)[0] == tokens and "<|0.00|>" in tokens, tokens


def check_size(name, size):
    records = SCRATCH / "corpus.jsonl"
    records.write_text("".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES))
    report = axtree("trim", name, "--corpus", records, "--field", "text", "--size", size)
    assert f"corpus: {length(folder_of(name))} -> {length(OUTPUT)} tokens" in report, report
    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (folder_of(name), OUTPUT))
    assert len(new) == size == AutoModel.from_pretrained(OUTPUT).get_input_embeddings().num_embeddings
    assert new.batch_decode(new(LINES).input_ids) == old.batch_decode(old(LINES).input_ids)
    print("ok", name, size, re.search("corpus: .*", report)[0], flush=True)


def check_list(name):
    source, listed = folder_of(name), SCRATCH / "ids.txt"
    old = AutoTokenizer.from_pretrained(source)
    listed.write_text("\n".join(map(str, sorted(set(old(SENTENCE).input_ids)))))
    axtree("resize", name, "--keep", f"vocab=@{listed}", "--mend-tokenizer")
    new = AutoTokenizer.from_pretrained(OUTPUT)
    check_configs(source, old, new)
    assert torch.equal(hidden_states(OUTPUT, new), hidden_states(source, old))
    assert new.decode(new(OTHER).input_ids) == OTHER
    print("ok", name, "from a list", flush=True)


def tiny_llama():
    """A model with BPE that falls back on bytes, whose tokenizer SentencePiece trains on other pages."""
    folder = SCRATCH / "llama"
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=["docs/design.md", "docs/arrays.md"],
        model_prefix=SCRATCH / "llama-pieces",
        model_type="bpe",
        vocab_size=2000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    shutil.move(SCRATCH / "llama-pieces.model", folder / "tokenizer.model")
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes)).save_pretrained(folder)
    return folder


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    CORPUS.write_text(TEXT)
    llama = tiny_llama()
    check_exact(llama)
    check_size(llama, 600)
    for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased", "google-t5/t5-small"]:
        check_exact(name)
        check_size(name, 600)
    check_exact("FacebookAI/roberta-base")
    check_exact("FacebookAI/xlm-roberta-base")
    check_list("distilbert/distilgpt2")
    check_whisper()
    for folder in (llama, OUTPUT):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
