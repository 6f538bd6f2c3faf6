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
command = [example, name, "--prompt", prompt, "--tokens", str(TOKENS), "--logits", path]
ours = subprocess.run(command, capture_output=True, text=True, check=False)
assert ours.returncode == 0, ours.stderr
saved = load_file(path)
logits = np.stack([saved[str(step)] for step in range(len(saved))])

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
