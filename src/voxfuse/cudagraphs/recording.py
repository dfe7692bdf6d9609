"""Captures one call of a compiled graph, so that it can run again on new inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import TorchDispatchMode, foreach_copy, tree_map_only
from voxfuse.cudagraphs.memory import PrivateMemory, borrowed
from voxfuse.cudagraphs.outputs import Outputs, own_memory
from voxfuse.runtime.cuda_graph import Capture
from voxfuse.runtime.launch import elements_spanned

# Inductor's code for a graph empties the list that it is given, so that it can free each input after its last use.
Call = Callable[[list[Any]], Sequence[Any]]


def span_of(tensor: Tensor) -> Tensor:
    """Returns a flat view from the tensor's first element to its last, with any gaps between them."""
    return tensor.as_strided((elements_spanned(tensor),), (1,))


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copies each source into its target, with one launch for each dtype."""
    pairs = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        pairs[source.dtype].append((target, source))
    for alike in pairs.values():
        foreach_copy([target for target, _ in alike], [source for _, source in alike])


class _LeaveOut(TorchDispatchMode):
    """Leaves calls with `out=` out of the capture, so that they run as usual between two CUDA graphs.

    Inductor makes such calls for cuBLAS, which would keep a workspace on our stream, and for random seeds, which must
    be new each time.
    """

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "out" not in (kwargs or {}):
            return function(*args, **(kwargs or {}))
        lasting_args, lasting_kwargs = tree_map_only(Tensor, borrowed, (args, kwargs))
        self._capture.interpose(partial(function, *lasting_args, **lasting_kwargs))
        return kwargs["out"]


class Recording:
    """One captured call.

    The inputs whose positions are in `moving` are copied into its memory, and the others must keep their addresses.
    The first `visible` outputs are copied out. The rest are lent, which means that they stay where they were written.
    """

    def __init__(self, memory: PrivateMemory, moving: Sequence[int]) -> None:
        self._memory, self.moving = memory, moving

    def record(self, call: Call, inputs: list[Any], visible: int | None, frees_inputs: bool) -> list[Tensor]:
        """Captures the call and runs it. Returns the outputs' memory: first what is copied out, then what is lent."""
        arguments = list(inputs)
        self._move_in(arguments)
        if frees_inputs:
            inputs.clear()
        kept, capture = [] if frees_inputs else list(arguments), Capture(self._memory.stream)
        with torch.cuda.stream(self._memory.stream), capture.running(), _LeaveOut(capture):
            outputs = call(arguments)
        if not self._memory.is_intact():
            raise RuntimeError(
                "voxfuse: GPU memory was released while a CUDA graph was being recorded. "
                "Call the model again, or set VOXFUSE_CUDA_GRAPHS=0."
            )
        copied = own_memory(outputs[:visible], kept)
        lent = own_memory(outputs, [*kept, *copied])
        self._steps, self._outputs = capture.segments, Outputs(outputs, [*kept, *copied, *lent])
        self.copied, self.lent = list(map(borrowed, copied)), list(map(borrowed, lent))
        self._run()
        return [*copied, *lent]

    def _move_in(self, arguments: list[Any]) -> None:
        sources = [span_of(arguments[index]) for index in self.moving]
        targets = self._memory.allocate((len(source), source.dtype) for source in sources)
        _copy(targets, sources)
        self._targets = list(map(borrowed, targets))
        for index, target in zip(self.moving, targets, strict=True):
            arguments[index] = target.as_strided(arguments[index].shape, arguments[index].stride())

    def _run(self) -> None:
        for step in self._steps:
            step()
        self._memory.mark_in_use()

    def replay(self, inputs: Sequence[Any]) -> None:
        """Runs the call again on these inputs. The caller must have claimed the memory."""
        _copy(self._targets, (span_of(inputs[index]) for index in self.moving))
        self._run()

    def outputs(self, kept_inputs: Sequence[Any], lent: Sequence[Tensor]) -> list[Any]:
        copies = list(map(torch.empty_like, self.copied))
        _copy(copies, self.copied)
        self._memory.mark_in_use()
        return self._outputs.rebuilt([*kept_inputs, *copies, *lent])
