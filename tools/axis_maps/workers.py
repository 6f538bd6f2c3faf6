"""Running each model type in a separate process with CPU and memory limits, since some configs would exhaust both."""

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
    """Runs in the child process, and sends the task's result or error through `pipe`."""
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    # The process is short-lived, and each garbage collection would traverse all of torch and transformers.
    gc.disable()
    try:
        pipe.send(task(name))
    except Exception as error:  # A failure in one model type must not stop the others.
        pipe.send(RuntimeError(traceback.format_exc() if verbose else f"{type(error).__name__}: {error}"))


def each(
    task: Callable[[str], Result], names: list[str], jobs: int, verbose: bool
) -> Iterator[tuple[str, Result | Exception]]:
    """Yields each name with its result or error as it finishes. Workers are forked, so torch is imported only once."""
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
                result = RuntimeError(
                    f"the worker process died without a result; it may have exceeded its limit of "
                    f"{MAX_CPU_SECONDS} s of CPU time or {MAX_BYTES >> 30} GiB of memory"
                )
            process.join()
            reader.close()
            yield name, result
