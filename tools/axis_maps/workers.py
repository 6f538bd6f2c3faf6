"""Doing the work for each model type in a process of its own, with limits: some configs ask for any amount."""

import gc
import multiprocessing
import multiprocessing.connection
import resource
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")

MAX_CPU_SECONDS = 240
MAX_BYTES = 8 << 30


def work(task: Callable[[str], Result], name: str, pipe: Any, verbose: bool) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    # The process is short-lived, and collecting would walk through all of torch and transformers again and again.
    gc.disable()
    try:
        pipe.send(task(name))
    except Exception as error:  # One type's failure must not end the others.
        pipe.send(RuntimeError(traceback.format_exc() if verbose else f"{type(error).__name__}: {error}"))


def each(
    task: Callable[[str], Result], names: list[str], jobs: int, verbose: bool
) -> Iterator[tuple[str, Result | Exception]]:
    """The result or failure for each name, as it ends. The processes are forked, so torch is imported only once."""
    context, waiting = multiprocessing.get_context("fork"), list(names)
    running: dict[Any, tuple[str, Any]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(task, waiting[0], writer, verbose))
            process.start()
            writer.close()
            running[reader] = (waiting.pop(0), process)
        ready: list[Any] = multiprocessing.connection.wait(list(running))
        for reader in ready:
            name, process = running.pop(reader)
            try:
                result = reader.recv()
            except EOFError:
                result = RuntimeError(f"it ended early; the limits are {MAX_CPU_SECONDS} s and {MAX_BYTES >> 30} GiB")
            process.join()
            reader.close()
            yield name, result
