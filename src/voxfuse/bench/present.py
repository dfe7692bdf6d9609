"""Presents results as a table, as JSON and as a chart."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from math import isfinite
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from rich import box
from rich.table import Table

from voxfuse.bench.measure import EAGER, Result
from voxfuse.bench.programs import Timed
from voxfuse.config import gpu_of
from voxfuse.runtime import nvrtc


def machine(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the emulator"
    return f"{name}, PyTorch {version('torch')}"


def _timing_cells(result: Result) -> list[str]:
    ours, eager, best = result.fastest(ours=True), result.costs[EAGER], result.fastest(ours=False)
    times = [ours.milliseconds, eager.milliseconds, best.milliseconds, result.floor_milliseconds]
    ratios = [eager.milliseconds / ours.milliseconds, result.speedup]
    peaks = " / ".join(f"{cost.peak_bytes / 1e6:.0f}" for cost in (ours, eager, best))
    return [*(f"{time:.3g}" for time in times), *(f"{ratio:.2f}x" for ratio in ratios), peaks]


def table(results: Sequence[Result]) -> Table:
    speedups = [result.speedup for result in results if result.costs]
    timing = ["voxfuse ms", "eager ms", "best PyTorch ms", "floor ms", "over eager", "over best"]
    timing = [*timing, "peak MB: ours / eager / best"] if speedups else []
    rows = Table(box=box.MARKDOWN)
    for heading in ["workload", *timing, "error", "PyTorch's error", "check"]:
        rows.add_column(heading, justify="left" if heading == "workload" else "right", overflow="fold")
    for result in results:
        accuracy, cells = result.accuracy, _timing_cells(result) if result.costs else [""] * len(timing)
        verdict = "ok" if accuracy.passed else "[red]WRONG"
        rows.add_row(result.name, *cells, f"{accuracy.ours:.1e}", f"{accuracy.pytorch:.1e}", verdict)
    if len(speedups) > 1:
        rows.caption = f"Over best PyTorch: geometric mean {geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x"
    return rows


def program_table(rows: Sequence[Timed]) -> Table:
    found = Table("workload", "how", "input", "first call s", "then ms", "graphs", "error", "check", box=box.MARKDOWN)
    for row in rows:
        figures = f"{row.wait_seconds:.1f}", f"{row.milliseconds:.3g}", str(row.graphs), f"{row.accuracy.ours:.1e}"
        found.add_row(row.workload, row.how, row.input, *figures, "ok" if row.accuracy.passed else "[red]WRONG")
    return found


def _versions(device: torch.device) -> dict[str, Any]:
    """Returns what someone needs to know to compare a result with their own."""
    found = {"voxfuse": version("voxfuse"), "torch": torch.__version__, "system": platform.platform(terse=True)}
    if device.type != "cuda":
        return found
    libraries = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "nvrtc": nvrtc.version()}
    return {
        **found,
        **libraries,
        "gpu": torch.cuda.get_device_name(device),
        "architecture": gpu_of(device).architecture,
    }


def as_json(results: Sequence[Result], device: torch.device, programs: Sequence[Timed] = ()) -> str:
    def entry(result: Result) -> dict[str, Any]:
        errors = {key: error if isfinite(error) else None for key, error in asdict(result.accuracy).items()}
        speedup = result.speedup if result.costs else None
        return asdict(result) | {"accuracy": errors, "passed": result.accuracy.passed, "speedup": speedup}

    figures = {"results": list(map(entry, results)), "programs": list(map(asdict, programs))}
    return json.dumps({"machine": machine(device), "versions": _versions(device), **figures}, indent=2) + "\n"


def plot(results: Sequence[Result], device: torch.device, path: Path) -> None:
    """Draws the speed-ups, or the errors if nothing was timed."""
    # Imported here because matplotlib is slow to load, and only a chart needs it.
    from matplotlib.figure import Figure

    timed = [result for result in results if result.costs]
    shown = timed or results
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    values = [result.speedup if timed else result.accuracy.ours / result.accuracy.limit for result in shown]
    colours = ["tab:blue" if (value >= 1) == bool(timed) else "tab:red" for value in values]
    bars = axes.barh(
        [result.name for result in shown], [value if isfinite(value) else 1 for value in values], color=colours
    )
    axes.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    label = "speed over best PyTorch" if timed else "error over its limit (nothing was timed)"
    axes.set(title=machine(device), xlabel=label)
    figure.savefig(path)
