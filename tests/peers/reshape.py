"""Widens, deepens and prunes models with the command, and has transformers judge the results.

Usage, from the repository's root: PYTHONPATH=. reshape.py AXTREE SCRATCH [TEST]...
"""

import codecs
import contextlib
import copy
import functools
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import transformers as tf

from tools.axis_maps import catalog, corrections, inputs, tiny
from tools.axis_maps.judge import Judge
from tools.axis_maps.subject import Subject, Variant

AXTREE, SCRATCH, ONLY = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
SOURCE, OUT, LIST = SCRATCH / "source", SCRATCH / "resized", SCRATCH / "keep.json"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
# Each type, the changes to its tiny config, and its new width. The old one is 96.
WIDENED = [
    ("llama", TIED, 120),
    ("llama", UNTIED, 192),
    ("qwen3", TIED, 100),
    ("qwen3", UNTIED, 100),
    ("gemma", TIED, 100),
    ("gemma3_text", TIED, 102),
    ("gemma4_text", TIED, 100),
    ("olmo2", TIED, 100),
    ("glm4", UNTIED, 100),
    ("mixtral", UNTIED, 100),
    ("deepseek_v3", UNTIED, 100),
    ("llama4_text", TIED, 100),
    ("qwen3_next", UNTIED, 100),
    ("lfm2", TIED, 100),
    ("t5", TIED, 100),
    ("gpt2", TIED, 112),
    ("cohere2", TIED, 100),
    ("opt", TIED | {"word_embed_proj_dim": 96}, 112),
    ("llava", {}, 120),
    ("bert", TIED, 192),
    ("bert", TIED, 384),
    ("electra", TIED | {"embedding_size": 96}, 192),
    ("modernbert", TIED, 288),
    ("bart", TIED | {"scale_embedding": True}, 192),
    ("whisper", TIED, 192),
]


def resize(source, *arguments):
    shutil.rmtree(OUT, ignore_errors=True)
    return subprocess.check_output([AXTREE, "resize", source, "-o", OUT, *arguments], stderr=subprocess.STDOUT, text=True)


def grade(printed):
    return re.search(r"^warning: \[(\w+)", printed, re.MULTILINE)[1]


@functools.cache
def main_variant(model_type):
    correction = corrections.read(None).get(model_type, corrections.Correction())
    return Subject(model_type, correction, {*catalog.all_types()}).main


def variant_of(model_type, changes=None):
    """A tiny model with random weights. Its epsilons are so large that a wrong one shows."""
    main = main_variant(model_type)
    tables = {"": main.settings, "text_config.": main.settings.get("text_config") or {}}
    epsilons = {scope + key: 0.01 for scope, table in tables.items() for key in table if re.search("norm.*_eps", key)}
    return Variant(model_type, main.model_class, tiny.edited(main.arguments, epsilons | (changes or {})))


def saved(variant):
    shutil.rmtree(SOURCE, ignore_errors=True)
    return Judge(variant, SOURCE)


def assert_computes(judge, model):
    """The command's output must compute what `model` does."""
    new = judge.load(OUT)
    distance = inputs.distance(judge.outputs(model), judge.outputs(new))
    assert distance < 3e-5, (judge.variant.name, distance)
    return new


def shares_with_gradient(model, given):
    """For each parameter, the share of its entries that get a gradient within four steps."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    reached = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in model.named_parameters()}
    for _ in range(4):
        optimizer.zero_grad()
        logits = model(**given).logits.flatten(0, -2)
        torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) + 50).backward()
        for name, value in model.named_parameters():
            if value.grad is not None:
                # Where the true gradient is zero, rounding leaves less than this.
                reached[name] |= value.grad.abs() > 2e-8
        optimizer.step()
    return {name: mask.float().mean().item() for name, mask in reached.items()}


def assert_trains(judge, new, counterpart=lambda name: name):
    """Gradients must reach as much of each parameter as they do in the source. Routed experts get them by chance."""
    given = judge.variant.specimen.inputs
    old_shares, new_shares = shares_with_gradient(judge.load(SOURCE), given), shares_with_gradient(new, given)
    for name, share in new_shares.items():
        expected = old_shares[counterpart(name)]
        is_judged = not re.search(r"experts\.|router|\.gate\.|A_log|dt_bias|relative_attention", name)
        assert share >= 0.95 * expected or not is_judged, (judge.variant.name, name, share, expected)


def widening_keeps_the_outputs_and_the_new_width_trains():
    for model_type, changes, width in WIDENED:
        judge = saved(variant_of(model_type, changes))
        printed = resize(SOURCE, f"--axis=embed={width}")
        assert "warning" not in printed, printed
        new = assert_computes(judge, judge.variant.specimen.model)
        assert new.config.get_text_config().hidden_size == width
        assert_trains(judge, new)
        if model_type == "bert":
            copies = new.bert.encoder.layer[0].output.dense.weight.split(96)
            assert all((a - b).abs().mean() > 1e-4 for a, b in itertools.combinations(copies, 2))


def widening_goes_with_other_changes():
    for model_type, width in [("llama", 144), ("gpt2", 128), ("bart", 192)]:
        judge = saved(variant_of(model_type, TIED))
        growth = [f"--axis=embed={width}", "--axis=mlp=+8", "--axis=layer=+1", "--insert=layer=1", "--axis=vocab=+3"]
        assert "warning" not in resize(SOURCE, *growth)
        assert not judge.change(judge.load(OUT)), model_type


def a_post_norm_model_is_told_which_widths_keep_its_outputs():
    judge = saved(variant_of("bert"))
    assert "such as 192 or 288" in resize(SOURCE, "--axis=embed=128")
    assert judge.change(judge.load(OUT))


def an_inserted_layer_changes_nothing_and_trains():
    judge = saved(variant_of("llama"))
    assert "warning" not in resize(SOURCE, "--insert=layer=0,2,2")
    old, origins = judge.variant.specimen.model, [0, 0, 1, 2, 2, 2, 3]
    new = assert_computes(judge, old)
    for place, (layer, origin) in enumerate(zip(new.model.layers, origins, strict=True)):
        assert layer.mlp.up_proj.weight.equal(old.model.layers[origin].mlp.up_proj.weight)
        assert layer.mlp.down_proj.weight.any() == (place not in (1, 4, 5))
    assert_trains(judge, new, lambda name: re.sub(r"\d+", lambda place: str(origins[int(place[0])]), name))


def keep_per_layer(axis, lists):
    LIST.write_text(json.dumps(lists))
    return resize(SOURCE, f"--keep={axis}=@{LIST}")


def without(model, projection, size, lists):
    """The model in which only the listed units or heads of each layer reach its output projection."""
    model = copy.deepcopy(model)
    modules = [module for name, module in model.named_modules() if name.endswith(projection)]
    for module, kept in zip(modules, lists, strict=True):
        columns = module.weight.data.view(len(module.weight), size, -1)
        columns[:, [entry for entry in range(size) if entry not in kept]] = 0
    return model


def each_layer_keeps_its_own_units_and_heads():
    heads = [[0, 2, 3, 4], [1, 2, 4, 5], [5, 3, 1, 0], [0, 1, 3, 5]]
    groups = [[0, 1, 2], [3, 4, 5], [5, 4, 3], [0, 1, 2]]
    units = [torch.randperm(40)[:25].tolist() for _ in range(8)]
    cases = [
        ("llama", "head", "o_proj", 6, heads),
        ("llama", "head", "o_proj", 6, groups),
        ("phi3", "head", "o_proj", 6, heads),
        ("phi3", "mlp", "down_proj", 40, units[:4]),
        ("t5", "mlp", "DenseReluDense.wo", 40, units),
    ]
    for model_type, axis, projection, size, lists in cases:
        judge = saved(variant_of(model_type))
        keep_per_layer(axis, lists)
        assert_computes(judge, without(judge.variant.specimen.model, projection, size, lists))


def magnitude_keeps_the_largest_in_each_layer():
    judge = saved(variant_of("llama"))
    old, units, heads = judge.variant.specimen.model, [], []
    for layer in old.model.layers:
        mlp, attention = layer.mlp, layer.self_attn
        going_in = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight], dim=1).abs().amax(dim=1)
        units.append((going_in * mlp.down_proj.weight.abs().amax(dim=0)).topk(30).indices.tolist())
        shared = [own.weight.view(2, -1).repeat_interleave(3, dim=0) for own in (attention.k_proj, attention.v_proj)]
        going_in = torch.cat([attention.q_proj.weight.view(6, -1), *shared], dim=1).norm(dim=1)
        scores = going_in * attention.o_proj.weight.T.reshape(6, -1).norm(dim=1)
        heads.append((scores.view(2, 3).topk(2).indices + torch.tensor([[0], [3]])).flatten().tolist())
    resize(SOURCE, "--axis=mlp=30", "--axis=head=4", "--by=magnitude")
    assert_computes(judge, without(without(old, "down_proj", 40, units), "o_proj", 6, heads))


def keys_and_values_are_pooled_by_their_mean_or_repeated():
    judge = saved(variant_of("qwen2", {"num_key_value_heads": 6}))
    pooled = copy.deepcopy(judge.variant.specimen.model)
    for name, value in pooled.state_dict().items():
        if re.search("[kv]_proj", name):
            groups = value.view(2, 3, -1)
            groups[:] = groups.mean(dim=1, keepdim=True)
    assert grade(resize(SOURCE, "--axis=kv_head=2")) == "ruinous"
    assert assert_computes(judge, pooled).config.num_key_value_heads == 2
    judge = saved(variant_of("phi3"))
    assert "warning" not in resize(SOURCE, "--axis=kv_head=6")
    assert assert_computes(judge, judge.variant.specimen.model).config.num_key_value_heads == 6


def assert_has_experts(old, new, lists):
    kept = new.state_dict()
    for name, value in old.state_dict().items():
        is_routed = re.search(r"layers\.(\d+)\.mlp\.(experts|gate|router)\.", name)
        assert kept[name].equal(value[lists[int(is_routed[1])]] if is_routed else value), name


def experts_come_and_go_with_their_routers():
    # Experts are tensors of their own in the first, and fused in the second.
    for model_type in ("mixtral", "gpt_oss"):
        judge = saved(variant_of(model_type, {"num_experts_per_tok": 2}))
        old, lists = judge.variant.specimen.model, [[0, 5, 2], [1, 2, 3], [4, 0, 1], [3, 4, 5]]
        keep_per_layer("expert", lists)
        assert_has_experts(old, judge.load(OUT), lists)
        resize(SOURCE, "--axis=expert=1", "--top-k=1")
        assert judge.outputs(judge.load(OUT))
        # Each chosen expert then comes with its copy, and each has half the weight.
        resize(SOURCE, "--axis=expert=12", "--top-k=4")
        assert_computes(judge, old)


def magnitude_keeps_experts_in_their_routing_groups():
    variant = variant_of("deepseek_v3", {"first_k_dense_replace": 1})
    old, lists = variant.specimen.model, {1: [0, 1, 3, 5], 2: [1, 2, 4, 5], 3: [0, 2, 3, 4]}
    for layer, kept in lists.items():
        experts = old.model.layers[layer].mlp.experts
        experts.down_proj.data[kept] *= 2
        # Without the groups, all of the first would stay.
        experts.down_proj.data[:3] *= 5
    judge = saved(variant)
    assert "n_group" not in resize(SOURCE, "--axis=expert=4", "--by=magnitude")
    assert_has_experts(old, new := judge.load(OUT), lists)
    assert judge.outputs(new)


@functools.cache
def text_ids(model_id):
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    text = " ".join(codecs.decode(this.s, "rot13").split())
    return tf.AutoTokenizer.from_pretrained(model_id)(text, return_tensors="pt").input_ids


def logits_and_perplexity(folder, model_id):
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(text_ids(model_id), labels=text_ids(model_id))
    return output.logits, output.loss.exp().item()


def real_models_widen():
    # GPT-2 is stored in f32, and SmolLM2 in bf16.
    for model_id, width, rounding, tolerance in [(GPT2, 896, "16777216", 2e-3), (SMOL, 720, "256", 1.0)]:
        old, old_perplexity = logits_and_perplexity(model_id, model_id)
        printed = resize(model_id, f"--axis=embed={width}", "--insert=layer=2")
        assert "warning" not in printed, printed
        assert f"1 part in {rounding}" in printed, printed
        new, new_perplexity = logits_and_perplexity(OUT, model_id)
        moved = (new - old).abs().max().item()
        print(f"  {model_id}: logits move by {moved:.1e}, perplexity {old_perplexity:.2f} -> {new_perplexity:.2f}")
        assert moved < tolerance
        assert abs(new_perplexity / old_perplexity - 1) < 0.01


def grades_tell_a_small_change_from_a_ruinous_one():
    base = logits_and_perplexity(SMOL, SMOL)[1]
    limits = {"small": (1, 3), "large": (3, 30), "ruinous": (30, float("inf"))}
    cases = [
        ("small", "--keep=layer=0-11,16-29"),
        ("large", "--axis=layer=-1"),
        ("ruinous", "--axis=layer=-4"),
        ("small", "--axis=mlp=-64 --by=magnitude"),
        ("large", "--axis=mlp=-256"),
        ("ruinous", "--axis=kv_head=1"),
    ]
    for expected, request in cases:
        assert grade(resize(SMOL, *request.split())) == expected, request
        ratio = logits_and_perplexity(OUT, SMOL)[1] / base
        print(f"  {request}: {expected}, and the perplexity is {ratio:.1f} times as high")
        assert limits[expected][0] < ratio < limits[expected][1]


torch.manual_seed(0)
tf.logging.disable_progress_bar()
tf.logging.set_verbosity(tf.logging.CRITICAL)
warnings.simplefilter("ignore")
for test in (
    widening_keeps_the_outputs_and_the_new_width_trains,
    widening_goes_with_other_changes,
    a_post_norm_model_is_told_which_widths_keep_its_outputs,
    an_inserted_layer_changes_nothing_and_trains,
    each_layer_keeps_its_own_units_and_heads,
    magnitude_keeps_the_largest_in_each_layer,
    keys_and_values_are_pooled_by_their_mean_or_repeated,
    experts_come_and_go_with_their_routers,
    magnitude_keeps_experts_in_their_routing_groups,
    real_models_widen,
    grades_tell_a_small_change_from_a_ruinous_one,
):
    if not ONLY or test.__name__ in ONLY:
        test()
        print("ok", test.__name__, flush=True)
