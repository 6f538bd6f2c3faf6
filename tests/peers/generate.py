"""Checks the example `generate` against transformers: generate.py EXAMPLE SCRATCH MODEL PROMPT."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 24

example, scratch, name, prompt = sys.argv[1:]
path = Path(scratch) / "logits.safetensors"


def generate(*flags):
    """The finished process, and the logits of each new token."""
    command = [example, name, "--prompt", prompt, "--tokens", str(TOKENS), "--logits", path, *flags]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    saved = load_file(path)
    path.unlink()
    return run, np.stack([saved[str(step)] for step in range(len(saved))])


ours, logits = generate()

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
theirs = model.generate(
    **tokenizer(prompt, return_tensors="pt"),
    max_new_tokens=TOKENS,
    do_sample=False,
    output_logits=True,
    return_dict_in_generate=True,
)
text = tokenizer.decode(theirs.sequences[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
expected = torch.cat(theirs.logits).numpy()

assert ours.stdout == text + "\n", (ours.stdout, text)
assert len(expected) > 3
np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
# One for the prompt, and one for all later steps.
assert ", 2 compilations" in ours.stderr, ours.stderr
print(f"{name}: {text!r}; logits within {np.abs(logits - expected).max():.1e}; {ours.stderr.strip()}")

# Rounding may change a choice of token, so transformers scores the text that bf16 gave.
ours, logits = generate("--dtype", "bf16")
ids = torch.tensor([tokenizer(prompt).input_ids + logits.argmax(-1).tolist()[:-1]])
with torch.no_grad():
    exact = model(ids).logits[0, -len(logits) :].log_softmax(-1)
divergence = (exact.exp() * (exact - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean().item()
assert divergence < 0.03, divergence
print(f"in bf16: KL divergence from f32 {divergence:.1e}; {ours.stderr.strip()}")
