"""Saving a variant, and having transformers judge what the command makes of it."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch

from . import inputs
from .specimen import PLAIN_KERNELS
from .subject import Variant
from .tiny import SIZES

# Relative to the largest output. A new post-norm layer normalises again, which moves values by half its epsilon.
TOLERANCE = 1e-4


class Broken(Exception):
    """transformers cannot load or run a checkpoint."""


class Judge:
    def __init__(self, variant: Variant, source: Path) -> None:
        self.variant, self.source = variant, source
        variant.specimen.model.save_pretrained(source)
        if variant.is_sparse:
            saved = json.loads((source / "config.json").read_text())
            kept = {key: saved[key] for key in ("model_type", "architectures")}
            (source / "config.json").write_text(json.dumps(kept | variant.arguments))
        words = {f"w{token}": token for token in range(SIZES["vocab"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w3"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(source / "tokenizer.json"))
        self.expected = variant.specimen.run()

    def load(self, folder: Path) -> Any:
        """The model, which must find each of its tensors and leave none over."""
        try:
            model, found = self.variant.kind.from_pretrained(folder, output_loading_info=True, **PLAIN_KERNELS)
        except Exception as error:  # Configs and models refuse sizes with every kind of error.
            raise Broken(f"it does not load: {str(error).strip()[:200]}") from error
        for problem in ("missing_keys", "unexpected_keys", "mismatched_keys"):
            if found[problem]:
                raise Broken(f"{problem}: {sorted(found[problem])[:3]}")
        return model.eval()

    def outputs(self, model: Any, **changes: Any) -> dict[str, Any]:
        given = self.variant.specimen.inputs | changes
        if (states := given.get("encoder_hidden_states")) is not None:
            given["encoder_hidden_states"] = torch.nn.functional.pad(
                states, (0, model.config.hidden_size - states.shape[-1])
            )
        try:
            return inputs.run(model, given)
        except Exception as error:
            raise Broken(f"it does not run: {str(error).strip()[:200]}") from error

    def change(self, model: Any, **changes: Any) -> str | None:
        """How far the outputs are from the source's, unless that is only rounding."""
        outputs = self.outputs(model, **changes)
        distance = inputs.distance(self.expected, outputs)
        if distance > TOLERANCE:
            # Loading alone changes a few models, and loading the source is slow, so it waits until now.
            distance = inputs.distance(self.outputs(self.load(self.source)), outputs)
        return f"the outputs move by {distance:.1e}" if distance > TOLERANCE else None

    def new_token_change(self, model: Any, vocab: int) -> str | None:
        """A new token with the rows of an old one must act as that one does."""
        ids, old, new = self.variant.specimen.inputs.get("input_ids"), inputs.TEXT[3], SIZES["vocab"]
        if ids is None:
            return None
        for value in model.state_dict().values():
            if vocab in value.shape:
                rows = value.movedim(value.shape.index(vocab), 0)
                rows[new] = rows[old]
        change = self.change(model, input_ids=torch.where(ids == old, new, ids))
        return change and f"with a new token, {change}"

    def run_longer(self, model: Any) -> None:
        """Runs a text that is longer than the old limit."""
        texts = {name: ids for name, ids in self.variant.specimen.inputs.items() if name.endswith("input_ids")}
        if "pixel_values" not in self.variant.specimen.inputs:
            more = torch.full((1, SIZES["position"]), inputs.TEXT[1])
            self.outputs(model, **{name: torch.cat([more, ids], dim=1) for name, ids in texts.items()})
