"""Captures CUDA graphs through the driver API. PyTorch's own would keep their memory for as long as they live."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from voxfuse._compat.eager import current_raw_stream
from voxfuse.runtime.cuda import bound, driver_api
from voxfuse.runtime.nvrtc import checked


def private_stream(device: int) -> torch.cuda.Stream:
    """Creates a stream that nobody else uses. `torch.cuda.Stream` hands out the same few streams to everyone."""
    driver = driver_api()
    with bound(device):
        handle = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(handle), device)


def _launch(executable: Any, device: int) -> None:
    driver = driver_api()
    with bound(device):
        checked(driver.cuGraphLaunch(executable, driver.CUstream(current_raw_stream(device))))


class Capture:
    """Turns the work that is queued on a stream into `segments`, and runs none of it.

    Each segment is a CUDA graph or a call between two graphs, and runs on the stream that is current when it is called.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.segments: list[Callable[[], Any]] = []
        self._driver, self._device = driver_api(), stream.device_index
        self._stream = self._driver.CUstream(stream.cuda_stream)

    def _begin(self) -> None:
        # A stricter mode would forbid the allocator to grow.
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(self._driver.cuStreamBeginCapture(self._stream, mode))

    def _end(self) -> None:
        graph = checked(self._driver.cuStreamEndCapture(self._stream))
        try:
            _, nodes = checked(self._driver.cuGraphGetNodes(graph))
            if nodes:
                executable = checked(self._driver.cuGraphInstantiate(graph, 0))
                self.segments.append(partial(_launch, executable, self._device))
                weakref.finalize(self.segments[-1], self._driver.cuGraphExecDestroy, executable)
        finally:
            self._driver.cuGraphDestroy(graph)

    def interpose(self, segment: Callable[[], Any]) -> None:
        """Ends one graph and begins another, so that `segment` runs between them."""
        self._end()
        self.segments.append(segment)
        self._begin()

    @contextmanager
    def running(self) -> Iterator[None]:
        with bound(self._device):
            self._begin()
            try:
                yield
            except BaseException:
                self._driver.cuStreamEndCapture(self._stream)
                raise
            self._end()
