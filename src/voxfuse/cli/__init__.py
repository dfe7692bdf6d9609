"""The `voxfuse` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

import voxfuse
from voxfuse.cli import nnunet
from voxfuse.config import gpu_named
from voxfuse.testing.check import Check
from voxfuse.testing.check_on_cpu import findings_on_cpu
from voxfuse.testing.inputs import moved_to
from voxfuse.testing.model_file import ModelFile, UsageError

app = typer.Typer(
    help="Fused CUDA kernels for 1D, 2D and 3D convolution models. Commands that take a model file run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(nnunet.app, name="nnunet")
ModelPath = Annotated[Path, typer.Argument(help="A file that defines Model, get_inputs and get_init_inputs.")]
_CHART_FORMATS = (".png", ".svg", ".pdf")
_TABLE_WIDTH = 200


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        typer.echo(f"voxfuse: {error}", err=True)
        raise typer.Exit(2) from error


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _require_writable(path: Path | None) -> None:
    """Refuses an output path before the work starts, since the work can take minutes."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")


@app.command()
@_one_line_errors()
def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Workloads, model files, or the groups core (the default), problems, chains, layers, layers-2d, "
            "networks, sizes and first-call."
        ),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write every figure to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Check each workload against float64, then time it beside PyTorch."""
    # These are imported here so that the other commands, and the processes that nnU-Net spawns, need not load them.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from voxfuse.bench import present
    from voxfuse.bench.measure import measure
    from voxfuse.bench.programs import Timed, programs_named, run_program
    from voxfuse.bench.workloads import Workload, find_workloads

    _require_writable(json)
    _require_writable(plot)
    if plot and plot.suffix.lower() not in _CHART_FORMATS:
        raise UsageError(f"--plot takes a name that ends in {', '.join(_CHART_FORMATS)}, not {plot}")
    programs = [program for name in names or () for program in programs_named(name)]
    workloads = find_workloads([name for name in names or ["core"] if not programs_named(name)])
    device, results, rows = _device(), [], list[Timed]()
    if programs and device.type == "cpu":
        raise UsageError(f"{programs[0]} measures waiting and speed, so it needs a GPU")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(workloads) + len(programs))

        def show(name: str, activity: str) -> None:
            progress.update(task, description=f"{name}: {activity}")

        jobs: list[Workload | str] = [*workloads, *programs]
        for each in jobs:
            if isinstance(each, str):
                rows += run_program(each, partial(show, each))
            else:
                results.append(measure(each, device, partial(show, each.name)))
            progress.advance(task)
            if json:
                json.write_text(present.as_json(results, device, rows), encoding="utf-8")

    for result in results:
        if result.plan and not result.costs:
            typer.echo(f"{result.name}: {result.plan}\n")
    typer.echo(f"On {present.machine(device)}")
    console = Console()
    tables = [present.table(results)] * bool(results) + [present.program_table(rows)] * bool(rows)
    Console(width=None if console.is_terminal else _TABLE_WIDTH).print(*tables)
    if device.type == "cpu":
        typer.echo("There is no GPU, so small sizes ran on the emulator and nothing was timed.")
    if plot:
        present.plot(results, device, plot)
    raise typer.Exit(
        not all(result.accuracy.passed for result in results) or not all(row.accuracy.passed for row in rows)
    )


@app.command()
@_one_line_errors()
def explain(
    model: ModelPath,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Plan for this GPU, such as A100 or RTX4090.")] = None,
) -> None:
    """Show the kernels that a model's forward pass gets, and what stays with PyTorch."""
    if gpu is not None:
        try:
            gpu_named(gpu)
        except ValueError as error:
            raise UsageError(f"--gpu: {error}") from error
    file, device = ModelFile(model), _device()
    module, inputs = file.model().to(device), moved_to(device, file.inputs())
    with torch.no_grad(), file.blamed():
        explanation = voxfuse.explain(module, *inputs, gpu=gpu or ("H100" if device.type == "cpu" else None))
    if gpu:
        typer.echo(f"Planned for {gpu}:")
    elif device.type == "cpu":
        typer.echo("There is no GPU, so PyTorch would run this model here. On an H100:")
    typer.echo(explanation)


class Precision(str, Enum):
    tf32 = "tf32"
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"
    auto = "auto"


@app.command()
@_one_line_errors()
def export(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    precision: Annotated[
        Precision,
        typer.Option(help="The precision of float32 convolutions. fp16 and bf16 cast the model and its inputs."),
    ] = Precision.auto,
) -> None:
    """Write the model as one file with class ModelNew and inline CUDA. Needs no GPU."""
    # Imported here because Inductor takes seconds to load.
    from voxfuse.export.precision import guess_export, measured_export
    from voxfuse.export.writer import export_text

    _require_writable(output)
    file, device = ModelFile(model), _device()
    if output.exists() and output.samefile(model):
        raise UsageError(f"cannot write {output}: it is the model file")
    if precision != Precision.auto:
        exported, reason = export_text(file, precision.value), precision.value
    elif device.type == "cuda":
        exported, reason = measured_export(file, device)
    else:
        exported, reason = guess_export(file)
        reason += ". There is no GPU to compare on"
    # The file appears by a rename, so that a failure leaves an earlier file whole.
    unfinished = output.with_name(output.name + ".partial")
    unfinished.write_text(exported.text, encoding="utf-8")
    unfinished.replace(output)
    typer.echo(f"Wrote {output}. Precision: {reason}.")
    if exported.siblings:
        typer.echo(f"It imports {', '.join(exported.siblings)} from the model's folder. Keep them importable.")


@app.command()
@_one_line_errors()
def check(model: ModelPath, model_new: Annotated[Path, typer.Argument(help="A file that defines ModelNew.")]) -> None:
    """Judge a ModelNew file against its model: shapes, values, gradients, inputs, then the time."""
    reference, device, verdicts = ModelFile(model), _device(), set()
    judge = (
        Check(reference, ModelFile(model_new, reference.siblings.folders), device) if device.type == "cuda" else None
    )
    for finding in judge.findings() if judge else findings_on_cpu(reference, model_new):
        typer.echo(finding)
        verdicts.add(finding.passed)
    if False in verdicts:
        raise typer.Exit(1)
    if None in verdicts:
        typer.echo("Nothing was found wrong, but the check is incomplete. Run it on a GPU.")
        raise typer.Exit(3)
    typer.echo(f"time: {judge.timed()}" if judge else "There is no GPU, so nothing was timed.")
