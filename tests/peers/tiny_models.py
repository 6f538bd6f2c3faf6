"""What the checks on tiny random models share. Their usage is: SCRIPT AXTREE SCRATCH [WORD]...

With words, only the checks whose names have one of them are run.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers as tf

AXTREE, SCRATCH, WORDS = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
IDS = torch.tensor([[5, 9, 17, 33, 8, 21, 2]])
BLOCKS = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**BLOCKS, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
VISION = {**BLOCKS, "image_size": 16, "patch_size": 4}


def new_folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def saved(model, **options):
    """The folder of `model`. Its weights are made large enough for a wrong one to show."""
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    folder = new_folder()
    model.save_pretrained(folder, **options)
    return folder


def loaded(model_class, folder, **options):
    """The model in `folder`, which must have all of its weights."""
    model, found = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"] and not found["mismatched_keys"], found
    return model


def written(*arguments):
    """The output of a command, and what it printed."""
    output = new_folder()
    return output, subprocess.check_output([AXTREE, *arguments, "-o", output], stderr=subprocess.STDOUT, text=True)


def refusal(*arguments):
    output = new_folder() / "output"
    ended = subprocess.run([AXTREE, *arguments, "-o", output], check=False, text=True, capture_output=True)
    assert ended.returncode == 1 and not output.exists(), ended
    return ended.stderr


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, remove=(), **values):
    kept = {key: value for key, value in read_json(path).items() if key not in remove}
    Path(path).write_text(json.dumps(kept | values, indent=2))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def run_checks(names):
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for name, check in list(names.items()):
        if name.startswith("check_") and any(word in name for word in WORDS or [""]):
            torch.manual_seed(0)
            check()
            print("ok", name, flush=True)
