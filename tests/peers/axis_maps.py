"""Tests the tool that derives axis maps, and the built-in maps against the names in published checkpoints.

Usage, from the repository's root: PYTHONPATH=. axis_maps.py AXTREE SCRATCH
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers as tf
from torch import nn

from tools.axis_maps.command import Command
from tools.axis_maps.corrections import Correction
from tools.axis_maps.derive import derive
from tools.axis_maps.prove import prove
from tools.axis_maps.ship import ship
from tools.axis_maps.subject import Subject

AXTREE, SCRATCH = sys.argv[1], Path(sys.argv[2])
# Published files often have older names and buffers than today's transformers writes.
PUBLISHED = {
    "facebook/bart-large-cnn": ["vocab", "position", "layer", "mlp"],
    "facebook/bart-large-mnli": ["vocab", "layer", "mlp", "label"],
    "openai/whisper-tiny": ["vocab", "position", "layer", "mlp"],
    "google/vit-base-patch16-224": ["layer", "mlp", "label"],
    "facebook/dinov2-small": ["layer", "mlp"],
    "sentence-transformers/all-mpnet-base-v2": ["vocab", "position", "layer", "mlp"],
    "facebook/wav2vec2-base-960h": ["vocab", "layer", "mlp"],
    "microsoft/resnet-50": ["label"],
}


class ToyConfig(tf.PreTrainedConfig):
    model_type = "toy"
    vocab_size: int = 1000
    hidden_size: int = 256
    num_hidden_layers: int = 8
    inner: int = 1024
    centre: bool = False


class ToyBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.centre = config.centre
        # The output side comes first and has no telling name, and gates alternate with values.
        self.a = nn.Linear(config.inner, config.hidden_size)
        self.b = nn.Linear(config.hidden_size, 2 * config.inner)

    def forward(self, stream):
        fused = self.b(stream)
        inner = fused[..., ::2].sigmoid() * fused[..., 1::2]
        return stream + self.a(inner - inner.mean(-1, keepdim=True) if self.centre else inner)


class Toy(tf.PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.Sequential(*(ToyBlock(config) for _ in range(config.num_hidden_layers)))
        self.post_init()

    def forward(self, input_ids):
        return self.blocks(self.table(input_ids))


def toy():
    return Subject("toy", Correction(classes=["__main__:Toy"], keys={"mlp": "inner"}), set())


def a_map_is_derived_for_a_class_of_ones_own():
    subject = toy()
    document, outcomes = ship(subject, derive(subject), AXTREE, SCRATCH)
    assert document["tensors"]["blocks.{layer}.b.weight"]["axes"] == ["mlp * 2", "embed"], document
    assert document["tensors"]["blocks.{layer}.a.weight"]["fill"] == {"mlp": 0, "layer": 0}, document
    verdicts = {(own.variant, own.request): own.verdict for own in outcomes}
    assert [verdicts["Toy", request] for request in ("vocab", "add-tokens", "layer", "mlp")] == ["kept"] * 4, verdicts
    assert verdicts["centre=True", "mlp"] == "refused", verdicts


def the_proof_catches_a_wrong_map():
    path = SCRATCH / "toy.toml"
    right = path.read_text()
    mistakes = [
        ('"mlp * 2"', '"2 * mlp"', ("mlp", "changed")),
        ("mlp = 0, layer = 0", "mlp = 0", ("layer", "changed")),
        ('["mlp * 2"]', '["_"]', ("mlp", "broken")),
    ]
    for old, new, expected in mistakes:
        assert old in right, right
        path.write_text(right.replace(old, new))
        found = {(own.request, own.verdict) for own in prove(toy(), Command(AXTREE, "toy", SCRATCH))}
        assert expected in found, (new, found)


def published_headers_fit_their_maps():
    for model, axes in PUBLISHED.items():
        report = json.loads(subprocess.check_output([AXTREE, "inspect", model, "--json"]))
        sizes = {axis["name"]: axis["size"] for axis in report["axes"]}
        assert {*axes} <= {*sizes}, (model, sizes)
        known = {sizes[axis] for axis in ("vocab", "embed", "mlp") if axis in sizes}
        unnamed = [own["name"] for own in report["tensors"] if known & {*own["shape"]} and not any(own["axes"])]
        assert not unnamed, (model, unnamed)


def published_models_keep_their_outputs():
    speech = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 50259, 7]])}
    cases = [
        ("openai/whisper-tiny", tf.WhisperForConditionalGeneration, speech, ["vocab=+3", "layer=+1", "mlp=+8"]),
        (
            "facebook/dinov2-small",
            tf.Dinov2Model,
            {"pixel_values": torch.randn(1, 3, 56, 56)},
            ["layer=+1", "mlp=+384"],
        ),
    ]
    for model, kind, inputs, growth in cases:
        output = SCRATCH / kind.__name__
        command = [AXTREE, "resize", model, "-o", output, *(f"--axis={change}" for change in growth)]
        printed = subprocess.check_output(command, stderr=subprocess.STDOUT)
        # Whisper reads new ids as timestamps, which is worth a warning and changes no old output.
        warnings = [line for line in printed.splitlines() if b"warning" in line and b"timestamp" not in line]
        assert not warnings, printed
        old, (new, found) = kind.from_pretrained(model), kind.from_pretrained(output, output_loading_info=True)
        assert not any(found.values()), found
        assert new.config.num_hidden_layers == old.config.num_hidden_layers + 1
        with torch.no_grad():
            before, after = old(**inputs)[0], new(**inputs)[0]
        torch.testing.assert_close(after[..., : before.shape[-1]], before, atol=1e-3, rtol=1e-4)


torch.set_num_threads(1)
tf.logging.disable_progress_bar()
tf.logging.set_verbosity(tf.logging.CRITICAL)
SCRATCH.mkdir()
for test in (
    a_map_is_derived_for_a_class_of_ones_own,
    the_proof_catches_a_wrong_map,
    published_headers_fit_their_maps,
    published_models_keep_their_outputs,
):
    test()
    print("ok", test.__name__)
