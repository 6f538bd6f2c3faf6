"""Checks the files of the wheel and the sdist, and the glibc versions that the docs state.

Usage, from the repository's root and in an environment that has the wheel: contents.py DIST
"""

import re
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path


def tracked(*paths):
    return set(subprocess.check_output(["git", "ls-files", *paths], text=True).splitlines())


[wheel], [sdist] = (Path(sys.argv[1]).glob(pattern) for pattern in ("*.whl", "*.tar.gz"))

with zipfile.ZipFile(wheel) as archive:
    installed = {name for name in archive.namelist() if ".dist-info/" not in name}
command = f"axtree-{metadata.version('axtree')}.data/scripts/axtree"
assert installed == {command} | {path.removeprefix("python/") for path in tracked("python")}, installed

with tarfile.open(sdist) as archive:
    sources = {name.split("/", 1)[1] for name in archive.getnames()}
needed = tracked("pyproject.toml", "Cargo.*", "build.rs", "README.md", "LICENSE-*")
needed |= tracked("src", "python", "derive", "kernels")
assert needed <= sources, needed - sources

page = Path("docs/python.md").read_text()
for name in ["axtree", "xla-cpu-pjrt"]:
    tag = re.search(r"manylinux_\d+_\d+", metadata.distribution(name).read_text("WHEEL"))[0]
    assert f"`{tag}`" in page, f"docs/python.md does not mention {tag}, which {name} needs"
    print("ok", name, tag)
