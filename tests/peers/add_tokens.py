"""Adds tokens to published BPE, WordPiece and Unigram models, and checks the results with transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

WORDS = ["<zqv_dog>", "Zorblax Prime", "星🌟señor"]
# The new words among a BOM, CRLF, blank lines, a duplicate and a word that every model has.
LIST = "\ufeff<zqv_dog>\r\n\r\nhello\r\nZorblax Prime\r\n<zqv_dog>\r\n  \r\n星🌟señor\r\n"
OTHER_TEXTS = [
    "othello said hello",
    "Zorblax is <zqv> at its prime",
    "  señor\n星 🌟 1234 ",
    Path("README.md").read_text()[:1500],
]

# The model, its class, the options, the first new id, and the rows afterwards.
CASES = [
    ("distilbert/distilgpt2", AutoModelForCausalLM, ["--multiple-of", "vocab=64"], 50257, 50304),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, ["--special", "--like", "a small dog"], 49152, 49155),
    ("FacebookAI/roberta-base", AutoModelForMaskedLM, ["--init", "pieces"], 50265, 50268),
    ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, ["--special", "--init", "pieces"], 30522, 30525),
    ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, [], 30522, 30525),
    ("google-t5/t5-small", AutoModelForSeq2SeqLM, [], 32100, 32128),
    ("google-t5/t5-small", AutoModelForSeq2SeqLM, ["--special", "--init", "pieces"], 32100, 32128),
]


def encoders(folder):
    """transformers' tokenizer, and the ids of a text by it and by the tokenizers library."""
    auto, plain = AutoTokenizer.from_pretrained(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    return auto, [
        lambda text: auto.encode(text, add_special_tokens=False),
        lambda text: plain.encode(text, add_special_tokens=False).ids,
    ]


def check_tokenizer(source, output, first, special):
    (old, befores), (new, afters) = encoders(source), encoders(output)
    assert len(new) == len(old) + len(WORDS) == first + len(WORDS)
    for before, after in zip(befores, afters, strict=True):
        for index, word in enumerate(WORDS, first):
            assert after(word) == [index], word
            assert after(f"see {word}, a{word}b").count(index) == 2, word
        for text in OTHER_TEXTS:
            assert after(text) == before(text), text
    assert set(new.all_special_tokens) == set(old.all_special_tokens) | set(WORDS if special else [])
    assert new.decode([first], skip_special_tokens=True) == ("" if special else WORDS[0])
    return old


def expected_rows(table, tokenizer, options, first):
    def mean_of(text):
        pieces = [
            piece for piece in tokenizer.encode(text, add_special_tokens=False) if piece != tokenizer.unk_token_id
        ]
        return table[pieces or slice(first)].mean(0)

    if "--like" in options:
        return torch.stack([mean_of(options[-1])] * len(WORDS))
    return torch.stack([mean_of(word if "pieces" in options else "") for word in WORDS])


def check_weights(source, output, tokenizer, options, first, rows):
    old_rows = json.loads((source / "config.json").read_text())["vocab_size"]
    with safe_open(source / "model.safetensors", "pt") as old, safe_open(output / "model.safetensors", "pt") as new:
        names = old.keys()
        assert names == new.keys()
        for name in names:
            before, after = old.get_tensor(name), new.get_tensor(name)
            if before.shape[0] != old_rows:
                assert torch.equal(before, after), name
                continue
            end = first + len(WORDS)
            assert len(after) == rows, name
            assert torch.equal(after[:first], before[:first]) and torch.equal(after[end:old_rows], before[end:]), name
            expected = expected_rows(before.float(), tokenizer, options, first).to(before.dtype)
            torch.testing.assert_close(after[first:end], expected, rtol=torch.finfo(before.dtype).eps, atol=2e-5)


@torch.no_grad()
def check_model(source, output, model_class, tokenizer, first, rows):
    def logits(model, ids):
        return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits

    old, new = (model_class.from_pretrained(folder, dtype=torch.float32) for folder in (source, output))
    ids = tokenizer("The old mill stands by the river.", return_tensors="pt").input_ids
    torch.testing.assert_close(logits(new, ids)[..., :first], logits(old, ids)[..., :first], rtol=1e-4, atol=1e-4)
    with_new = logits(new, torch.arange(first, first + len(WORDS))[None])
    assert with_new.shape[-1] == rows and with_new.isfinite().all()


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    scratch = Path(os.environ["SCRATCH"])
    words, output = scratch / "words.txt", scratch / "with-tokens"
    words.write_bytes(LIST.encode())
    for name, model_class, options, first, rows in CASES:
        command = [os.environ["AXTREE"], "add-tokens", name, "--from", words, *options, "-o", output]
        report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        for line in ["skipped `hello`: already one token", "skipped `<zqv_dog>`: a duplicate", "skipped 2 blank lines"]:
            assert line in report, report
        source = Path(snapshot_download(name, allow_patterns="config.json"))
        tokenizer = check_tokenizer(source, output, first, "--special" in options)
        check_weights(source, output, tokenizer, options, first, rows)
        check_model(source, output, model_class, tokenizer, first, rows)
        shutil.rmtree(output)
        print("ok", name, *options, flush=True)


if __name__ == "__main__":
    main()
