"""What the compiler decided about each convolution, and how to say it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from voxfuse.graph.match.nodes import hint, shape
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.problem import Problem, RegionProblem
from voxfuse.ir.region import Convolution, Output
from voxfuse.ops import watching
from voxfuse.planner.plan import Plan


def _describe(output: Output, shape: tuple[int, ...]) -> str:
    if output.reduction == "Products":
        return "the weight gradients on both sides of a hidden layer"
    if output.is_statistic:
        pairs = {"Moments": "mean and variance", "Softmax": "maximum and sum of exponentials"}
        reduction = output.statistic or output.reduction
        return f"the {pairs.get(reduction, reduction.lower())} of each {'pooled ' * bool(output.window)}volume"
    return f"{'x'.join(map(str, shape))} {output.dtype}" + " (pooled)" * bool(output.window)


@dataclass(frozen=True)
class Decision:
    """What becomes of the forward pass of one convolution, or of one of its gradients."""

    title: str
    layer: str  # It names the module that makes the call, and may be empty.
    flops: int
    fallback: str | None = None  # This says why PyTorch runs it.
    plan: Plan[Any] | None = None
    problem: Problem | None = None
    # These are the times of our kernel and of PyTorch, with the passes that fusing saves. Unknown ones are 0.
    seconds: float = 0
    pytorch_seconds: float = 0
    is_measured: bool = False
    read_through: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    eager_reason: str | None = None  # This says why it is in no graph.
    is_decided_at_run_time: bool = False

    @property
    def is_in_fp8(self) -> bool:
        return self.problem is not None and self.problem.input.dtype == FP8

    def __str__(self) -> str:
        rows = [("stays with PyTorch", self.fallback or ""), ("kernel", str(self.plan or ""))]
        rows += [("precision", "FP8 operands")] * self.is_in_fp8
        if self.plan:
            source = "measured" if self.is_measured else "estimated"
            rows.append(
                ("time", f"{self.seconds * 1e3:.3g} ms ({source}), PyTorch {self.pytorch_seconds * 1e3:.3g} ms")
            )
        rows += [("runs eagerly", self.eager_reason or "")] * (not self.fallback)
        rows += [("reads through", ", ".join(self.read_through)), ("fuses", ", ".join(self.fused))]
        rows += [("rules", ", ".join(self.rules))]
        if isinstance(problem := self.problem, RegionProblem):
            outputs = zip(problem.region.outputs, problem.outputs, strict=True)
            rows.append(("writes", ", ".join(_describe(output, layout.shape) for output, layout in outputs)))
        rows += [("ends before", stop) for stop in self.stops]
        heading = f"{self.layer}: {self.title}" if self.layer else self.title
        return "\n".join([heading, *(f"  {label}: {text}" for label, text in rows if text)])


def _layer_of(node: Node) -> str:
    """Returns the module's path if export traced it. Dynamo gives its `id`, which `explain` looks up."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    key, (path, *_) = list(stack.items())[-1]
    return str(identity if (identity := key.partition("@")[0]).isdigit() else path)


def undecided(title: str, node: Node, convolution: Convolution, input: Node, output: Node) -> Decision:
    """Returns a decision that so far only names the work. `input` and `output` are those of `convolution`."""
    (samples, _, *input_size), output_size = map(hint, shape(input)), list(map(hint, shape(output)[2:]))
    return Decision(title, _layer_of(node), convolution.flops(samples, input_size, output_size))


def outcomes_of(decisions: Iterable[Decision]) -> list[watching.Outcome]:
    """Returns what one run of the graph adds to a `watch()`. An operator that decides as it runs counts itself."""
    return [
        (
            watching.PYTORCH if each.fallback else watching.FUSED,
            each.title + ", in FP8" * each.is_in_fp8,
            each.fallback or "",
        )
        for each in decisions
        if not each.is_decided_at_run_time
    ]
