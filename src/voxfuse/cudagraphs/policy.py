"""Decides when a compiled graph is recorded and replayed. Inductor's code wraps its `call` in these classes."""

import os
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import backward_retains_graph, current_raw_stream, has_saved_tensor_hooks, is_in_backward
from voxfuse.config import LaunchSettings
from voxfuse.cudagraphs.memory import bytes_ever_allocated, spare_bytes
from voxfuse.cudagraphs.recording import Call, span_of
from voxfuse.cudagraphs.step import RecordedStep, lease_among, moving_inputs, places_of

_KEPT_KEYS = 4
_TIMED_CALL = 2  # the first one compiles and autotunes
_REPLAYS_THAT_PAY = 16  # for a recording
_REPLAY_SECONDS = 8e-4  # on the host
_SECONDS_PER_COPIED_BYTE = 1e-11  # ten times its cost, which falls on the GPU whether or not the host held it up
_other_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _context(device: int) -> Hashable:
    """All that steers the choice of a kernel, beside the inputs. cuDNN keeps its choices for each thread."""
    switches = LaunchSettings.current(), torch.backends.cudnn.benchmark, torch.is_inference_mode_enabled()
    return switches, current_raw_stream(device), threading.get_ident()


def _is_allowed() -> bool:
    """Hooks on saved tensors may keep them past the backward pass, or read them on other streams."""
    return not (
        os.environ.get("VOXFUSE_CUDA_GRAPHS") == "0"
        or not torch.backends.cudnn.enabled
        or torch.cuda.is_current_stream_capturing()
        or has_saved_tensor_hooks()
    )


def _is_on_main_thread() -> bool:
    """Also notes any other thread, but for autograd's, which runs while the main one waits."""
    thread = threading.current_thread()
    if thread is not threading.main_thread() and not is_in_backward():
        _other_callers.add(thread)
    return thread is threading.main_thread()


def _is_alone() -> bool:
    """During a capture, CUDA fails any other thread's `torch.cuda.synchronize()`."""
    return not any(thread.is_alive() for thread in list(_other_callers))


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
        if not self._events[1].query():
            return False
        gpu_seconds: float = self._events[0].elapsed_time(self._events[1]) / 1e3
        price = _REPLAY_SECONDS + self._copied_bytes * _SECONDS_PER_COPIED_BYTE
        if self._trains:
            # The backward pass is like two more of these, and the host also has the loss and the optimizer to queue.
            return self._host_seconds > max(gpu_seconds / 3, price / 3)
        return self._host_seconds > max(gpu_seconds * 3 / 4, price)

    def leaves_room(self) -> bool:
        """With much to spare, for the backward pass and because a capture cannot survive running short."""
        return 0 < 4 * self._allocated_bytes < spare_bytes(self._device)


@dataclass
class _History:
    """Of the calls with one key."""

    calls: int = 0
    trial: _Trial | None = None
    step: RecordedStep | None = None


class Forward:
    """Outputs after the first `visible` are saved for the backward pass. None means that there is none."""

    def __init__(self, call: Call, device: int, mutated: Sequence[int], visible: int | None) -> None:
        self._call, self._device, self._mutated, self._visible = call, device, mutated, visible
        self._histories: dict[Hashable, _History] = {}  # the latest last
        self._delay = 0  # in calls. It grows with each recording that was in vain.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if not (_is_on_main_thread() and _is_allowed()):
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
        if not (_is_alone() and history.trial.leaves_room()):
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
    def __init__(self, call: Call, device: int, mutated: Sequence[int]) -> None:
        self._call, self._device, self._mutated = call, device, mutated
        self._warm: set[int] = set()  # hashes of the calls that have run, and so will not autotune again

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        context, lease = _context(self._device), lease_among(inputs)
        # A recording writes over what the forward pass saved.
        may_replay = lease and _is_allowed() and not backward_retains_graph()
        if lease and may_replay and (outputs := lease.step.replay_backward(self._call, inputs, context, lease)):
            return outputs
        signature = hash((context, *(each.shape if isinstance(each, Tensor) else each for each in inputs)))
        if lease and may_replay and signature in self._warm and _is_alone() and lease.step.can_record_backward():
            return lease.step.record_backward(self._call, inputs, self._mutated, context)
        results = lease.step.run_backward(self._call, inputs) if lease else self._call(inputs)
        self._warm.add(signature)
        return results
