"""Says what voxfuse is doing, once it has been at it for long."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_REPORTS = 15.0


@contextmanager
def reporting(describe: Callable[[], str]) -> Iterator[None]:
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(_SECONDS_BETWEEN_REPORTS):
            logging.getLogger("voxfuse").warning("voxfuse: %s (%.0f s)", describe(), time.monotonic() - start)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
