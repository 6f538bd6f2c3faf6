"""Runs each code block of docs/recipes.md in a folder of its own, which holds the files that the page assumes.

Usage, from the repository's root and with the wheel's environment on PATH: recipes.py SCRATCH
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tiny import write_lora

INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}

folder = Path(sys.argv[1])
blocks = re.findall(r"^```(\w*)\n(.*?)^```", Path("docs/recipes.md").read_text(), re.MULTILINE | re.DOTALL)
assert blocks
for language, code in blocks:
    folder.mkdir()
    (folder / "terms.txt").write_text("kubernetes\nsafetensors\n")
    (folder / "german.txt").write_text("Die alte Mühle steht am Fluss, und ihr Rad dreht sich langsam.\n")
    write_lora(folder / "adapter", "model.layers.0.self_attn.q_proj", 576, 576)
    print(code, end="", flush=True)
    subprocess.run([*INTERPRETERS[language], code], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(folder)
