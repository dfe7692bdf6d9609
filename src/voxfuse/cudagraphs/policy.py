"""Decides when a compiled graph is recorded and replayed. Inductor's code wraps its `call` in these classes."""

import os
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import backward_retains_graph, current_raw_stream, has_saved_tensor_hooks
from voxfuse.config import LaunchSettings
from voxfuse.cudagraphs.memory import bytes_ever_allocated, spare_bytes
from voxfuse.cudagraphs.recording import Call, span_of
from voxfuse.cudagraphs.step import RecordedStep, lease_among, moving_inputs, places_of
from voxfuse.cudagraphs.threads import has_one_caller, note_call

_KEPT_KEYS = 4  # A graph keeps its history for this many combinations of sizes, parameters and stream.
_TIMED_CALL = 2  # The second call is timed, because the first one compiles and autotunes.
_REPLAYS_THAT_PAY = 16  # A recording has repaid its cost after this many replays.
_REPLAY_SECONDS = 8e-4  # A replay takes the host this long.
# This is ten times what a copy costs, because the GPU pays for it even when the host was not what held it up.
_SECONDS_PER_COPIED_BYTE = 1e-11


def _context(device: int) -> Hashable:
    """Returns everything beside the inputs that steers the choice of a kernel.

    That includes the thread, since cuDNN keeps its choices for each. Its native id is used because Python hands the
    `get_ident` of a thread that has ended straight to the next one.
    """
    switches = LaunchSettings.current(), torch.backends.cudnn.benchmark, torch.is_inference_mode_enabled()
    return switches, current_raw_stream(device), threading.get_native_id()


def _is_allowed() -> bool:
    """Returns whether the present settings permit a recording or a replay.

    Hooks on saved tensors do not, since they may keep those past the backward pass or read them on other streams.
    """
    return not (
        os.environ.get("VOXFUSE_CUDA_GRAPHS") == "0"
        or not torch.backends.cudnn.enabled
        or torch.cuda.is_current_stream_capturing()
        or has_saved_tensor_hooks()
    )


class _Trial:
    """Times one ordinary call on the host and on the GPU, and waits for neither."""

    def __init__(self, device: int) -> None:
        self._device, self._events = device, [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def run(self, call: Call, inputs: list[Any], moving: Sequence[int], visible: int | None) -> Sequence[Any]:
        stream, allocated = torch.cuda.current_stream(self._device), bytes_ever_allocated(self._device)
        self._copied_bytes = sum(span_of(inputs[index]).nbytes for index in moving)
        self._events[0].record(stream)
        start = time.perf_counter()
        outputs = call(inputs)
        self._host_seconds = time.perf_counter() - start
        self._events[1].record(stream)
        self._copied_bytes += sum(each.nbytes for each in outputs[:visible] if isinstance(each, Tensor))
        self._trains = visible is not None
        self._allocated_bytes = bytes_ever_allocated(self._device) - allocated
        return outputs

    def favours_replay(self) -> bool:
        """Returns whether the host was slow enough for a replay to pay. It is False until the GPU has finished."""
        if not self._events[1].query():
            return False
        gpu_seconds: float = self._events[0].elapsed_time(self._events[1]) / 1e3
        price = _REPLAY_SECONDS + self._copied_bytes * _SECONDS_PER_COPIED_BYTE
        if self._trains:
            # The backward pass takes about two forward passes, and the host also queues the loss and the optimizer.
            return self._host_seconds > max(gpu_seconds / 3, price / 3)
        return self._host_seconds > max(gpu_seconds * 3 / 4, price)

    def leaves_room(self) -> bool:
        """Returns whether far more memory is free than the call needed.

        The backward pass needs some too, and a capture cannot recover from a shortage as an ordinary call does.
        """
        return 0 < 4 * self._allocated_bytes < spare_bytes(self._device)


@dataclass
class _History:
    """What is known about the calls of a graph that have the same sizes, parameters and context."""

    calls: int = 0
    trial: _Trial | None = None
    step: RecordedStep | None = None


class Forward:
    """Runs a forward or inference graph, first as usual, and as a replay once that has been found to pay.

    The outputs after the first `visible` are saved for the backward pass. In inference, `visible` is None.
    """

    def __init__(self, call: Call, device: int, mutated: Sequence[int], visible: int | None) -> None:
        self._call, self._device, self._mutated, self._visible = call, device, mutated, visible
        self._histories: dict[Hashable, _History] = {}  # The one that was used last comes last.
        self._delay = 0  # A recording waits for this many more calls. Each one that did not pay raises it.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if not (note_call() and _is_allowed()):
            return self._call(inputs)
        parameters = {index for index, each in enumerate(inputs) if type(each) is torch.nn.Parameter}
        moving = moving_inputs(inputs, parameters.union(self._mutated))
        # Dynamo's guards fix the layouts of parameters.
        layouts = tuple((each.shape, each.stride()) for each in inputs if type(each) is Tensor)
        history = self._history_of((_context(self._device), places_of(inputs, moving), layouts))
        if history.step:
            if history.step.is_lent:
                return self._call(inputs)
            if (outputs := history.step.replay_forward(inputs)) is not None:
                return outputs
            self._give_up(history)
        return self._towards_recording(history, inputs, moving)

    def _history_of(self, key: Hashable) -> _History:
        self._histories[key] = history = self._histories.pop(key, None) or _History()
        if len(self._histories) > _KEPT_KEYS and (oldest := self._histories.pop(next(iter(self._histories)))).step:
            self._give_up(oldest)
        return history

    def _give_up(self, history: _History) -> None:
        has_paid = history.step and history.step.replays >= _REPLAYS_THAT_PAY
        self._delay = 0 if has_paid else 2 * self._delay + 1
        history.calls, history.step = _TIMED_CALL, None

    def _towards_recording(self, history: _History, inputs: list[Any], moving: list[int]) -> Sequence[Any]:
        history.calls += 1
        if history.calls >= _TIMED_CALL and not history.trial:
            trial = _Trial(self._device)
            outputs, history.trial = trial.run(self._call, inputs, moving, self._visible), trial
            return outputs
        if not (history.trial and history.calls > _TIMED_CALL + self._delay and history.trial.favours_replay()):
            return self._call(inputs)
        if not (has_one_caller() and history.trial.leaves_room()):
            self._give_up(history)
            return self._call(inputs)
        step = RecordedStep(self._device, moving)
        try:
            outputs = step.record_forward(self._call, inputs, self._visible)
        except BaseException:
            self._give_up(history)
            raise
        history.step = step
        return outputs


class Backward:
    """Runs a backward graph. It is recorded or replayed only if its forward pass was."""

    def __init__(self, call: Call, device: int, mutated: Sequence[int]) -> None:
        self._call, self._device, self._mutated = call, device, mutated
        # These are the hashes of the calls that have run. Only those can be recorded, since a first call autotunes.
        self._warm: set[int] = set()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        context, lease = _context(self._device), lease_among(inputs)
        # A recording writes over what the forward pass saved, which a retained graph would need again.
        may_replay = lease and _is_allowed() and not backward_retains_graph()
        if lease and may_replay and (outputs := lease.step.replay_backward(self._call, inputs, context, lease)):
            return outputs
        signature = hash((context, *(each.shape if isinstance(each, Tensor) else each for each in inputs)))
        if lease and may_replay and signature in self._warm and has_one_caller() and lease.step.can_record_backward():
            return lease.step.record_backward(self._call, inputs, self._mutated, context)
        results = lease.step.run_backward(self._call, inputs) if lease else self._call(inputs)
        self._warm.add(signature)
        return results
