"""`python -m axtree` is the `axtree` command."""

import os
import sys

from ._process import environment, executable

if __name__ == "__main__":
    # The command replaces this process, so signals and the exit code need no forwarding.
    command = str(executable())
    os.execve(command, [command, *sys.argv[1:]], environment())
