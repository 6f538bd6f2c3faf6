"""Checks that `axtree doctor --json` ran on a plugin in FOLDER, at its first attempt. Usage: plugin.py REPORT FOLDER"""

import json
import sys
from pathlib import Path

report, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
assert [attempt["outcome"] for attempt in report["attempts"]] == ["loaded"] and report["error"] is None, report
library = Path(report["plugin"]["library"])
assert library.resolve().is_relative_to(folder.resolve()), library
print("ok", library)
