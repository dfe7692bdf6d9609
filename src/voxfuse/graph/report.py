"""What the compiler decided about each convolution, and how to say it."""

from dataclasses import dataclass
from typing import Any

from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import Output
from voxfuse.planner.plan import Plan


def _describe(output: Output, shape: tuple[int, ...]) -> str:
    if output.is_statistic:
        what = "mean and variance" if output.reduction == "Moments" else output.reduction.lower()
        return f"the {what} of each volume"
    return f"{'x'.join(map(str, shape))} {output.dtype}" + " (pooled)" * bool(output.window)


@dataclass(frozen=True)
class Decision:
    title: str
    fallback: str | None = None
    plan: Plan[Any] | None = None
    problem: RegionProblem | WgradProblem | None = None
    read_through: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [("stays with PyTorch", self.fallback or ""), ("kernel", str(self.plan.kernel) if self.plan else "")]
        rows += [("reads through", ", ".join(self.read_through)), ("fuses", ", ".join(self.fused))]
        rows += [("rules", ", ".join(self.rules))]
        if isinstance(problem := self.problem, RegionProblem):
            outputs = zip(problem.region.outputs, problem.outputs, strict=True)
            rows.append(("writes", ", ".join(_describe(output, layout.shape) for output, layout in outputs)))
        rows += [("ends before", stop) for stop in self.stops]
        return "\n".join([self.title, *(f"  {label}: {text}" for label, text in rows if text)])
