"""Resizes folders as transformers writes them and as the hub serves them, and has transformers judge the results.

Usage: folders.py AXTREE SCRATCH
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

AXTREE, SCRATCH = sys.argv[1], Path(sys.argv[2])
OUT = SCRATCH / "resized"


def resize(source, *arguments):
    shutil.rmtree(OUT, ignore_errors=True)
    return subprocess.check_output([AXTREE, "resize", source, "-o", OUT, *arguments], stderr=subprocess.STDOUT, text=True)


def embed(folder, text):
    """What sentence-transformers computes for a model with mean pooling."""
    limit = json.loads((Path(folder) / "sentence_bert_config.json").read_text())["max_seq_length"]
    inputs = tf.AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=limit, return_tensors="pt")
    return tf.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.mean(dim=1)


def check_a_sentence_encoder_embeds_long_texts_as_before():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    printed = resize(name, "--axis=position=+1")
    assert "`max_seq_length` in sentence_bert_config.json (256)" in printed, printed
    source = snapshot_download(name, allow_patterns=["config.json"])
    text = "The cat sat on the mat. " * 40 + "Interest rates rose again this quarter. " * 40
    torch.testing.assert_close(embed(OUT, text), embed(source, text))
    # The tokenizer alone, as other runtimes use it, cuts and pads as before too.
    old, new = (Tokenizer.from_file(f"{folder}/tokenizer.json") for folder in (source, OUT))
    assert all(old.encode(sample).ids == new.encode(sample).ids for sample in (text, "A short text."))


def check_a_sharded_variant_loads_under_its_name():
    config = tf.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4
    )
    old, source, ids = tf.LlamaForCausalLM(config), SCRATCH / "variant", torch.tensor([[5, 9, 17]])
    old.save_pretrained(source, variant="bf16", max_shard_size="20KB")
    assert (source / "model.safetensors.index.bf16.json").exists()
    resize(source, "--axis=vocab=+3", "--axis=layer=+1")
    new, found = tf.LlamaForCausalLM.from_pretrained(OUT, variant="bf16", output_loading_info=True)
    assert not any(found.values()), found
    assert (new.config.vocab_size, new.config.num_hidden_layers) == (53, 3)
    torch.testing.assert_close(new(ids).logits[..., :50], old(ids).logits)


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for check in (check_a_sentence_encoder_embeds_long_texts_as_before, check_a_sharded_variant_loads_under_its_name):
        check()
        print("ok", check.__name__, flush=True)


main()
