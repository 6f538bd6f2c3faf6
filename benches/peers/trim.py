"""Times `axtree trim` against the same job in transformers. Both run as separate processes, and keep the same tokens.
"""

import json
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import safe_open

from peers.harness import ROOT, Row
from peers.tokens import measure

MODEL, MEGABYTES = "FacebookAI/xlm-roberta-base", 10

# This script does not rewrite the SentencePiece model, although axtree does.
WITH_TRANSFORMERS = """
import base64, json, sys
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

source, corpus, output = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForMaskedLM.from_pretrained(source)
pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["vocab"]
kept = set(tokenizer.all_special_ids) | {index for index, (piece, _) in enumerate(pieces) if len(piece) == 1}
with open(corpus, encoding="utf-8") as file:
    while lines := file.readlines(1 << 20):
        for encoding in tokenizer.backend_tokenizer.encode_batch_fast(lines, add_special_tokens=False):
            kept.update(encoding.ids)
kept = sorted(kept)

table, bias = model.get_input_embeddings().weight[kept], model.lm_head.bias[kept]
model.resize_token_embeddings(len(kept))
with torch.no_grad():
    model.get_input_embeddings().weight.copy_(table)
    model.lm_head.bias.copy_(bias)
model.save_pretrained(output)
charsmap = json.loads(tokenizer.backend_tokenizer.normalizer.__getstate__())["precompiled_charsmap"]
vocab = [tuple(pieces[index]) for index in kept]
type(tokenizer)(vocab=vocab, _spm_precompiled_charsmap=base64.b64decode(charsmap)).save_pretrained(output)
"""


def write_corpus(path: Path) -> None:
    """Writes a corpus of English and code, with no repeated text, from the sources of Python's standard library."""
    with path.open("w", encoding="utf-8") as corpus:
        for source in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
            if corpus.tell() < MEGABYTES * 1e6 and "site-packages" not in source.parts:
                corpus.write(source.read_text(encoding="utf-8", errors="ignore").replace("\0", ""))


def result(folder: Path) -> tuple[list[str], np.ndarray]:
    pieces = [piece for piece, _ in json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]]
    with safe_open(folder / "model.safetensors", "np") as weights:
        return pieces, weights.get_tensor("roberta.embeddings.word_embeddings.weight")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        corpus, our_output, their_output = (Path(scratch) / name for name in ("corpus.txt", "ours", "theirs"))
        write_corpus(corpus)
        work = f"trim xlm-roberta-base to a corpus of {corpus.stat().st_size / 1e6:.0f} MB"
        ours = measure([ROOT / "target/release/axtree", "trim", MODEL, "--corpus", corpus, "-o"], our_output)
        theirs = measure([sys.executable, "-c", WITH_TRANSFORMERS, MODEL, corpus], their_output)
        for mine, peers in zip(result(our_output), result(their_output), strict=True):
            np.testing.assert_array_equal(mine, peers)
    yield Row(work, ours[0], "transformers", theirs[0])
    yield Row(f"{work}, peak memory", ours[1], "transformers", theirs[1], "MB")
