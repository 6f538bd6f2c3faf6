"""Runs the example that learns a trigger, and has transformers confirm its first and last loss."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, TRIGGER = "distilbert/distilgpt2", "<zqv>"


@torch.no_grad()
def loss(model, tokenizer, captions, vectors):
    """The mean cross-entropy of the tokens after the trigger, one caption at a time."""
    embed, losses = model.get_input_embeddings(), []
    for caption in captions:
        before, after = (torch.tensor(tokenizer.encode(part)) for part in caption.split(TRIGGER))
        logits = model(inputs_embeds=torch.cat([embed(before), vectors, embed(after)])[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[-len(after) - 1 : -1], after, reduction="none"))
    return torch.cat(losses).mean().item()


def main(example):
    saved = Path(os.environ["SCRATCH"]) / "trigger.safetensors"
    printed = subprocess.run([example, MODEL, "-o", saved], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(printed, end="")
    captions = re.findall(r"caption: (.*)", printed)
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    (learned,) = load_file(saved).values()
    start = model.get_input_embeddings().weight.mean(0).expand_as(learned)
    for ours, vectors in [(first, start), (last, learned)]:
        theirs = loss(model, tokenizer, captions, vectors)
        assert math.isclose(ours, theirs, abs_tol=1e-3), (ours, theirs)


if __name__ == "__main__":
    main(sys.argv[1])
