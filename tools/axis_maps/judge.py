"""Saving a variant as a checkpoint, and checking the command's output by loading and running it with transformers."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch

from . import inputs
from .specimen import PLAIN_KERNELS
from .subject import Variant
from .tiny import SIZES

# Relative to the largest output. A new post-norm layer normalizes again, which changes values by half its epsilon.
TOLERANCE = 1e-4


class Broken(Exception):
    """transformers cannot load or run a checkpoint."""


class Judge:
    """Saves a variant to the folder `source`, and compares resized models with it."""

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
        """Loads a checkpoint. Raises `Broken` if any tensor is missing, unexpected or of the wrong shape."""
        try:
            model, loading_info = self.variant.model_class.from_pretrained(
                folder, output_loading_info=True, **PLAIN_KERNELS
            )
        except Exception as error:  # A config or model may reject a size with any type of exception.
            raise Broken(f"transformers cannot load the checkpoint: {str(error).strip()[:200]}") from error
        for problem in ("missing_keys", "unexpected_keys", "mismatched_keys"):
            if loading_info[problem]:
                raise Broken(f"{problem}: {sorted(loading_info[problem])[:3]}")
        return model.eval()

    def outputs(self, model: Any, **changes: Any) -> dict[str, Any]:
        """Runs a model on the variant's inputs, with `changes` replacing some of them."""
        model_inputs = self.variant.specimen.inputs | changes
        if (states := model_inputs.get("encoder_hidden_states")) is not None:
            model_inputs["encoder_hidden_states"] = torch.nn.functional.pad(
                states, (0, model.config.hidden_size - states.shape[-1])
            )
        try:
            return inputs.run(model, model_inputs)
        except Exception as error:
            raise Broken(f"the model fails to run: {str(error).strip()[:200]}") from error

    def change(self, model: Any, **changes: Any) -> str | None:
        """Describes how far the outputs are from the source's. Returns None if they are within the tolerance."""
        outputs = self.outputs(model, **changes)
        distance = inputs.distance(self.expected, outputs)
        if distance > TOLERANCE:
            # Saving and loading alone changes the outputs of a few models, so compare with the reloaded source. That is
            # slow, and is therefore done only after a mismatch.
            distance = inputs.distance(self.outputs(self.load(self.source)), outputs)
        return f"the outputs change by {distance:.1e}" if distance > TOLERANCE else None

    def new_token_change(self, model: Any, vocab: int) -> str | None:
        """Copies an old token's rows to a new token, feeds that instead, and describes any change in the outputs."""
        ids, old_token, new_token = self.variant.specimen.inputs.get("input_ids"), inputs.TEXT[3], SIZES["vocab"]
        if ids is None:
            return None
        for value in model.state_dict().values():
            if vocab in value.shape:
                rows = value.movedim(value.shape.index(vocab), 0)
                rows[new_token] = rows[old_token]
        change = self.change(model, input_ids=torch.where(ids == old_token, new_token, ids))
        return change and f"with a new token, {change}"

    def run_longer(self, model: Any) -> None:
        """Runs a text that is longer than the old position limit, unless the model takes images."""
        texts = {name: ids for name, ids in self.variant.specimen.inputs.items() if name.endswith("input_ids")}
        if "pixel_values" not in self.variant.specimen.inputs:
            prefix = torch.full((1, SIZES["position"]), inputs.TEXT[1])
            self.outputs(model, **{name: torch.cat([prefix, ids], dim=1) for name, ids in texts.items()})
