"""Checks against the real hub that axtree and huggingface_hub can each use the other's cache."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import WeakFileLock

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AXTREE, SCRATCH = sys.argv[1], Path(sys.argv[2])
# Comparing the model with itself fetches all of it, and needs no XLA.
FETCH = [AXTREE, "diff", MODEL, MODEL]


def environment(cache, **variables):
    return os.environ | {"HF_HUB_CACHE": str(cache)} | variables


def fetch(cache, **variables):
    return subprocess.run(FETCH, env=environment(cache, **variables), capture_output=True, text=True, check=False)


def links(snapshot):
    """Where each file of a snapshot leads, and when that was written."""
    files = (path for path in Path(snapshot).rglob("*") if not path.is_dir())
    return {str(path.relative_to(snapshot)): (os.readlink(path), path.stat().st_mtime_ns) for path in files}


def main():
    ours, theirs = SCRATCH / "axtree", SCRATCH / "python"
    fetch(ours).check_returncode()
    snapshot = Path(snapshot_download(MODEL, cache_dir=ours, local_files_only=True))
    written = links(snapshot)
    assert {"model.safetensors", "tokenizer.json", "1_Pooling/config.json"} <= written.keys(), written
    scan = scan_cache_dir(ours)
    assert not scan.warnings and [set(repo.refs) for repo in scan.repos] == [{"main"}], scan
    assert snapshot_download(MODEL, cache_dir=ours, allow_patterns=list(written)) == str(snapshot.resolve())
    assert links(snapshot) == written, "Python fetched files again"

    # Python's own download has the same links and bytes.
    twin = Path(snapshot_download(MODEL, cache_dir=theirs, allow_patterns=list(written)))
    before = links(twin)
    for name, (target, _) in written.items():
        assert before[name][0] == target and (twin / name).read_bytes() == (snapshot / name).read_bytes(), name
    fetch(theirs, HF_HUB_OFFLINE="1").check_returncode()
    fetch(theirs).check_returncode()
    assert links(twin) == before, "axtree fetched files again"

    # A damaged file is refused offline, and mended under Python's lock.
    config = Path(hf_hub_download(MODEL, "config.json", cache_dir=theirs)).resolve()
    config.write_text("Too Many Requests")
    assert "`config.json` missing or damaged" in fetch(theirs, HF_HUB_OFFLINE="1").stderr
    with WeakFileLock(theirs / ".locks" / config.parents[1].name / f"{config.name}.lock"):
        waiting = subprocess.Popen(FETCH, env=environment(theirs), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert any(b"waiting for another process" in line for line in waiting.stderr)
    assert waiting.wait() == 0 and config.read_bytes() == (snapshot / "config.json").read_bytes()

    # With no authority to trust, the hub's certificate is refused.
    (SCRATCH / "no-authorities").mkdir()
    (SCRATCH / "none.pem").touch()
    distrust = {"SSL_CERT_FILE": str(SCRATCH / "none.pem"), "SSL_CERT_DIR": str(SCRATCH / "no-authorities")}
    refused = fetch(SCRATCH / "empty", **distrust)
    assert refused.returncode == 1 and "SSL_CERT_FILE" in refused.stderr, refused
    print(f"{MODEL}: axtree and huggingface_hub share a cache of {len(written)} files")


if __name__ == "__main__":
    main()
