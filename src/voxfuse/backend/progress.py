"""Says which phase of a compilation is running, once it has taken long."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_REPORTS = 15.0
# The phases that have begun, innermost last. Dynamo's lock lets only one thread compile at a time.
_phases: list[Callable[[], str]] = []


def _report(finished: threading.Event) -> None:
    start = time.monotonic()
    while not finished.wait(_SECONDS_BETWEEN_REPORTS):
        for describe in _phases[-1:]:
            logging.getLogger("voxfuse").warning("voxfuse: %s (%.0f s so far)", describe(), time.monotonic() - start)


@contextmanager
def phase(description: str | Callable[[], str]) -> Iterator[None]:
    finished = threading.Event()
    if not _phases:
        threading.Thread(target=_report, args=(finished,), daemon=True).start()
    _phases.append(description if callable(description) else lambda: description)
    try:
        yield
    finally:
        _phases.pop()
        finished.set()
