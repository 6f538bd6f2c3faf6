"""Resizes real and tiny random models with the command, and has transformers judge the results.

Usage: checkpoints.py AXTREE SCRATCH [NAME]...
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

AXTREE, SCRATCH, ONLY = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
OUT = SCRATCH / "resized"
IDS = torch.tensor([[5, 9, 17, 33, 8, 21, 2]])
GROWTH = {"vocab": 3, "position": 16, "layer": 2, "mlp": 24, "label": 2}
CONFIG_KEYS = {
    "vocab": ["vocab_size"],
    "position": ["n_positions", "max_position_embeddings"],
    "layer": ["num_hidden_layers"],
    "mlp": ["n_inner", "hidden_dim", "d_ff", "intermediate_size"],
    "label": ["num_labels"],
}
REAL = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]

SMALL = {"vocab_size": 50, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 20}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
ENCODER = {**SMALL, "hidden_size": 32, "intermediate_size": 40}
DECODER = {**ENCODER, "hidden_size": 48, "num_key_value_heads": 2, **TOKENS}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 4, "n_positions": 20}
TASKS = ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
# Each family's config, and its classes with a language-model head first.
TINY = {
    "gpt2": (tf.GPT2Config(**SMALL, **TOKENS, n_embd=32), ["GPT2LMHeadModel", "GPT2Model"]),
    "bert": (tf.BertConfig(**ENCODER), ["BertForMaskedLM", "BertForPreTraining", "BertForMultipleChoice"]),
    "roberta": (tf.RobertaConfig(**ENCODER), ["RobertaForMaskedLM"]),
    "xlm-roberta": (tf.XLMRobertaConfig(**ENCODER), ["XLMRobertaForMaskedLM", "XLMRobertaModel"]),
    "distilbert": (tf.DistilBertConfig(**SMALL, dim=32, hidden_dim=40), ["DistilBertForMaskedLM"]),
    "t5": (tf.T5Config(**T5, decoder_start_token_id=0), ["T5ForConditionalGeneration", "T5EncoderModel"]),
    "gated-t5": (
        tf.T5Config(**T5, num_decoder_layers=2, feed_forward_proj="gated-gelu", decoder_start_token_id=0),
        ["T5ForConditionalGeneration"],
    ),
    "llama": (tf.LlamaConfig(**DECODER, attention_bias=True, mlp_bias=True), ["LlamaForCausalLM", "LlamaModel"]),
    "mistral": (tf.MistralConfig(**DECODER), ["MistralForCausalLM"]),
    "qwen2": (tf.Qwen2Config(**DECODER), ["Qwen2ForCausalLM"]),
    "qwen3": (tf.Qwen3Config(**DECODER, head_dim=16), ["Qwen3ForCausalLM"]),
    "gemma": (tf.GemmaConfig(**DECODER, head_dim=16), ["GemmaForCausalLM"]),
    "gemma2": (tf.Gemma2Config(**DECODER, head_dim=16, sliding_window=3), ["Gemma2ForCausalLM"]),
}


def resize(source, *arguments):
    shutil.rmtree(OUT, ignore_errors=True)
    return subprocess.check_output([AXTREE, "resize", source, "-o", OUT, *arguments], stderr=subprocess.STDOUT, text=True)


def refusal(source, *arguments):
    command = [AXTREE, "resize", source, "-o", SCRATCH / "refused", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1, ended
    return ended.stderr


def load(folder):
    """The model, and the tensors that it did not expect. It may lack none."""
    kind = getattr(tf, json.loads((Path(folder) / "config.json").read_text())["architectures"][0])
    model, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"], found
    assert not found["mismatched_keys"], found
    return model.eval(), {".".join(p for p in key.split(".") if not p.isdigit()) for key in found["unexpected_keys"]}


def forward(model, ids=IDS):
    name = type(model).__name__
    inputs = {"input_ids": ids[None] if "MultipleChoice" in name else ids}
    if name in ("T5ForConditionalGeneration", "T5ForQuestionAnswering"):
        inputs["decoder_input_ids"] = ids
    if name == "T5ForSequenceClassification":
        inputs["input_ids"] = torch.cat([ids, torch.tensor([[model.config.eos_token_id]])], dim=1)
    return model(**inputs)[0]


def assert_same(old, new):
    error = (new[..., : old.shape[-1]] - old).abs().max().item()
    assert error <= 1e-4 * max(1, old.abs().max().item()), error


def size(model, axis):
    key = next(key for key in CONFIG_KEYS[axis] if hasattr(model.config, key))
    return getattr(model.config, key) or 4 * model.config.n_embd


def assert_trainable(old, new):
    """Within three steps, most new entries of every matrix must have had a gradient."""
    moved = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in new.named_parameters()}
    optimizer = torch.optim.SGD(new.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        output = forward(new)
        (output * torch.randn_like(output)).sum().backward()
        torch.nn.utils.clip_grad_norm_(new.parameters(), 1.0)
        for name, value in new.named_parameters():
            moved[name] |= value.grad != 0 if value.grad is not None else False
        optimizer.step()
    shapes = {name: value.shape for name, value in old.named_parameters()}
    for name, mask in moved.items():
        if mask.ndim == 2 and shapes.get(name) != mask.shape:
            fresh = torch.ones_like(mask)
            if name in shapes:
                fresh[: shapes[name][0], : shapes[name][1]] = False
            # A ReLU may be off for all of so few tokens.
            assert mask[fresh].float().mean() > 0.5, name


def check_growth(source, groups, train=False):
    """Grows each group of axes in one run, and gives the source's model."""
    old, unexpected = load(source)
    with torch.no_grad():
        expected = forward(old)
    for axes in groups:
        printed = resize(source, *(f"--axis={axis}=+{GROWTH[axis]}" for axis in axes))
        assert "warning" not in printed, printed
        new, now_unexpected = load(OUT)
        assert now_unexpected == unexpected, now_unexpected
        for axis in axes:
            assert size(new, axis) == size(old, axis) + GROWTH[axis], axis
        with torch.no_grad():
            assert_same(expected, forward(new))
        if train and axes[0] in ("layer", "mlp"):
            assert_trainable(old, new)
    return old


def check_real(name):
    resize(name, "--axis=vocab=+1", "--dry-run")
    source = snapshot_download(name, allow_patterns=["config.json"])
    check_growth(source, [[axis] for axis in GROWTH if axis != "label"])
    if name == "FacebookAI/roberta-base":
        resize(name, "--axis=vocab=+3", "--axis=position=2048")
        old, new = (load_file(Path(folder) / "model.safetensors") for folder in (source, OUT))
        assert len(new["lm_head.bias"]) == len(new["roberta.embeddings.word_embeddings.weight"]) == 50268
        table = "roberta.embeddings.position_embeddings.weight"
        assert len(new[table]) == 2050
        assert torch.equal(new[table][:514], old[table])
        assert new["roberta.embeddings.position_ids"].tolist() == [list(range(2050))]
    if name in ("FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"):
        resize(name, "--axis=position=600")
        ids = tf.AutoTokenizer.from_pretrained(OUT)("word " * 700, truncation=True, return_tensors="pt").input_ids
        with torch.no_grad():
            assert forward(load(OUT)[0], ids).shape[1] == 600
    if name == "HuggingFaceTB/SmolLM2-135M-Instruct":
        assert "vocab: 49152, unchanged" in resize(name, "--multiple-of=vocab=64")
        assert "are identical" in subprocess.check_output([AXTREE, "diff", name, OUT], text=True).splitlines()[-1]
    if name == "distilbert/distilgpt2":
        message = refusal(name, "--axis=vocab=32000")
        assert "50256" in message
        assert "--cut-tokens" in message


def save_tiny(name, kind, config):
    model = getattr(tf, kind)(config)
    # Fresh norms are ones and fresh biases are zeros, which would hide one in the wrong place.
    with torch.no_grad():
        for value in model.parameters():
            value += 0.1 * torch.randn_like(value)
    folder = SCRATCH / "tiny"
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size="20KB" if name == "mistral" else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == (name == "mistral")
    return folder


def check_heads_and_cuts(name, source, old):
    with torch.no_grad():
        expected = forward(old)
        if name in ("gpt2", "bert", "roberta", "xlm-roberta", "distilbert"):
            assert "cannot express" in refusal(source, "--axis=head=8")
            assert ("whole multiple" in resize(source, "--axis=head=6", "--axis=embed=48")) == (name != "gpt2")
            assert forward(load(OUT)[0]).shape == expected.shape
        else:
            resize(source, "--axis=head=6")
            assert_same(expected, forward(load(OUT)[0]))
        # Reordering hidden units, or whole groups of heads, is the same function.
        units = size(old, "mlp")
        resize(source, f"--keep=mlp=7-{units - 1},0-6", "--keep=head=2-3,0-1")
        assert_same(expected, forward(load(OUT)[0]))
        resize(source, "--keep=layer=2,1")
        new = load(OUT)[0]
        assert forward(new).shape == expected.shape
        if name == "gemma2":
            assert new.config.layer_types == old.config.layer_types[:0:-1]
        if "t5" in name:
            bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            assert torch.equal(new.state_dict()[bias], old.state_dict()[bias])


def check_tiny(name):
    config, kinds = TINY[name]
    source = save_tiny(name, kinds[0], config)
    old = check_growth(source, [[axis] for axis in GROWTH if axis != "label"], train=True)
    check_heads_and_cuts(name, source, old)
    family = type(config).__name__.removesuffix("Config")
    for kind in kinds[1:] + [f"{family}For{task}" for task in TASKS if hasattr(tf, f"{family}For{task}")]:
        axes = [axis for axis in GROWTH if axis != "label" or "Classification" in kind]
        source = save_tiny(name, kind, config)
        tensors = json.loads(subprocess.check_output([AXTREE, "inspect", source, "--json"]))["tensors"]
        assert all(any(tensor["axes"]) or max(tensor["shape"]) <= 2 for tensor in tensors), kind
        check_growth(source, [axes])


def main():
    torch.manual_seed(0)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for name in ONLY or [*TINY, *REAL]:
        (check_tiny if name in TINY else check_real)(name)
        print("ok", name, flush=True)
    shutil.rmtree(OUT, ignore_errors=True)


main()
