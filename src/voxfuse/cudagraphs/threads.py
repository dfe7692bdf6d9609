"""Tracks which threads call compiled graphs, because only one thread may record and replay them.

During a recording, CUDA fails a `torch.cuda.synchronize()` on any other thread. So nothing is recorded while a second
caller lives. The recordings also have no locks, so only the earliest caller that still lives may use them.
"""

import threading

from voxfuse._compat.eager import is_in_backward

_callers: list[threading.Thread] = []  # They are in the order of their first calls.
_lock = threading.Lock()


def _drop_ended() -> None:
    _callers[:] = [thread for thread in _callers if thread.is_alive()]


def note_call() -> bool:
    """Notes that this thread calls a graph, and returns whether it is the thread that may replay.

    Autograd's thread is not noted. It runs a forward pass only for a checkpoint, and the caller then waits for it.
    """
    thread = threading.current_thread()
    with _lock:
        _drop_ended()
        if thread not in _callers and not is_in_backward():
            _callers.append(thread)
        return _callers[:1] == [thread]


def has_one_caller() -> bool:
    """Returns whether no second thread that has called a graph is alive."""
    with _lock:
        _drop_ended()
        return len(_callers) <= 1
