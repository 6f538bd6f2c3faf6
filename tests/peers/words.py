"""Adds words and roles to published models, and checks them and the warnings with transformers."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer, GenerationConfig
from trim import OUTPUT, SCRATCH, axtree, folder_of, plain, tiny_llama

WORDS = ["kubernetes", "Größe", "Zorblax", "señorita"]
# The warning's claim is tried on every word of these.
OTHER_WORDS = sorted({f" {word}" for word in Path("docs/design.md").read_text().split()} | {" cybernetics", " Zorro"})


def pieces(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def check_words(name):
    report = axtree("add-tokens", name, *WORDS, "--words", "--init", "pieces")
    assert "changes the text of" not in report, report
    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (folder_of(name), OUTPUT))
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert AutoConfig.from_pretrained(OUTPUT).vocab_size >= len(new)
    for word in WORDS:
        text, written = f"we use {word}, too", plain(OUTPUT)
        assert len(pieces(new, word)) == 1, word
        assert len(pieces(new, text)) == len(pieces(old, "we use it, too")), word
        assert pieces(new, text) == written.encode(text, add_special_tokens=False).ids
        uncased = getattr(new, "do_lower_case", False)
        assert new.decode(pieces(new, text)) == (written.normalizer.normalize_str(text) if uncased else text)
    warned = re.findall("`(.*?)`", "".join(re.findall("in other words too: .*", report)))
    for word, before, after in zip(OTHER_WORDS, old(OTHER_WORDS).input_ids, new(OTHER_WORDS).input_ids, strict=True):
        assert after == before or any(part in word for part in warned), (word, report)
    print("ok", name, "words", warned, flush=True)


def check_damage(name):
    """The warning names what transformers damages, and nothing else."""
    report = axtree("add-tokens", name, "kubernetes", "Größe")
    new = AutoTokenizer.from_pretrained(OUTPUT)
    warned = dict(re.findall("`([^`]*)` decodes as `([^`]*)`", report))
    assert warned and "--words" in report, report
    assert all(new.decode(pieces(new, text)) == decoded for text, decoded in warned.items()), report
    for word in ["kubernetes", "Größe"]:
        is_intact = new.decode(pieces(new, f"we use {word} here")) == f"we use {word} here"
        assert is_intact != any(word in text for text in warned), report
    print("ok", name, warned, flush=True)


def check_roles(name, roles):
    axtree("add-tokens", name, *(f"--role={role}={token}" for role, token in roles.items()))
    new, model = AutoTokenizer.from_pretrained(OUTPUT), AutoModel.from_pretrained(OUTPUT)
    assert model.get_input_embeddings().num_embeddings >= len(new)
    for role, token in roles.items():
        [index], key = pieces(new, token), f"{role}_token_id"
        assert getattr(new, f"{role}_token") == token and getattr(new, key) == getattr(model.config, key) == index
        if role in ("pad", "eos", "bos") and (OUTPUT / "generation_config.json").exists():
            assert getattr(GenerationConfig.from_pretrained(OUTPUT), key) == index
    assert new(["the", "the the the"], padding=True).input_ids[0].count(new.pad_token_id) == 2
    assert new("a ☃").input_ids == plain(OUTPUT).encode("a ☃").ids
    print("ok", name, json.dumps(roles), flush=True)


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpt2, smollm2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    t5, bert = "google-t5/t5-small", "distilbert/distilbert-base-uncased"
    for name in [tiny_llama(), gpt2, smollm2, t5, bert, "FacebookAI/xlm-roberta-base"]:
        check_words(name)
    check_damage(gpt2)
    check_damage(t5)
    check_roles(gpt2, {"pad": "<|endoftext|>", "bos": "<s>"})
    check_roles(smollm2, {"pad": "<pad>", "eos": "<end>"})
    check_roles(t5, {"eos": "<end>", "pad": "<fill>"})
    check_roles(bert, {"unk": "<what>", "mask": "[unused0]", "pad": "<fill>"})
    assert "is read as a timestamp" in axtree("add-tokens", "openai/whisper-tiny", "<noise>", "--dry-run")
    command = [os.environ["AXTREE"], "add-tokens", "FacebookAI/roberta-base", "--role", "pad=<fill>", "-o", "unused"]
    assert (
        "counts positions from"
        in subprocess.run([*command, "--dry-run"], capture_output=True, check=False).stderr.decode()
    )
    shutil.rmtree(SCRATCH / "llama")


if __name__ == "__main__":
    main()
