"""Checks with transformers that FOLDER is distilgpt2 with 50,304 tokens. Usage: judge.py FOLDER"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_grad_enabled(False)
old = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
new, loading = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not loading["missing_keys"] and not loading["mismatched_keys"], loading

inputs = AutoTokenizer.from_pretrained(sys.argv[1])("The old mill stands by the river.", return_tensors="pt")
expected, logits = old(**inputs).logits, new(**inputs).logits
assert logits.shape[-1] == 50304
torch.testing.assert_close(logits[..., :50257], expected, rtol=0, atol=1e-3)
# The new rows are the mean of the old ones, which XLA computed.
table = new.get_input_embeddings().weight
torch.testing.assert_close(table[50257:], table[:50257].mean(0).expand(47, -1))
print("ok", sys.argv[1])
