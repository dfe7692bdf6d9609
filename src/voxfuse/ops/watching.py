"""Counts where convolutions run, for `voxfuse.watch()`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from voxfuse.config import switches

FUSED, EAGER, PYTORCH = "fused", "eager", "pytorch"
_HEADINGS = {FUSED: "ran fused", EAGER: "ran on voxfuse's kernels one at a time", PYTORCH: "ran in PyTorch"}

# Where a convolution or one of its gradients ran, its description, and why it ran there.
Outcome = tuple[str, str, str]


class Watch:
    """Print it. The forward pass of a convolution and each of its two gradients count as one call each."""

    def __init__(self) -> None:
        self._calls = Counter[Outcome]()

    def _total(self, place: str) -> int:
        return sum(calls for outcome, calls in self._calls.items() if outcome[0] == place)

    @property
    def fused(self) -> int:
        return self._total(FUSED)

    @property
    def eager(self) -> int:
        return self._total(EAGER)

    @property
    def pytorch(self) -> int:
        return self._total(PYTORCH)

    def __repr__(self) -> str:
        lines = [f"Calls of convolutions: {self.fused} fused, {self.eager} eager, {self.pytorch} in PyTorch."]
        for place, heading in _HEADINGS.items():
            rows = [(title, reason, n) for (where, title, reason), n in self._calls.items() if where == place]
            lines += [f"These {heading}:"] * bool(rows)
            lines += [f"  {calls} x {title}" + f": {reason}" * bool(reason) for title, reason, calls in rows]
        return "\n".join(lines)


# These hold for every thread, since backward passes run on autograd's.
watches: list[Watch] = []


def count(*outcomes: Outcome) -> None:
    for each in watches:
        each._calls.update(outcomes)


@contextmanager
def watch() -> Iterator[Watch]:
    """Counts the convolutions of optimised models and drop-ins that run in this block, by where they ran and why."""
    watches.append(seen := Watch())
    try:
        yield seen
    finally:
        watches.remove(seen)


def count_eager_call(title: str, fallback: str | None) -> None:
    count((PYTORCH, title, fallback) if fallback else (EAGER, title, switches.cause))
