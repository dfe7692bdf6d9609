"""The `voxfuse nnunet` commands, which hand all their arguments to nnU-Net."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import typer

app = typer.Typer(help="Run nnU-Net with its network optimised.", no_args_is_help=True)
# Even --help goes to nnU-Net, which knows its own arguments.
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _integration() -> ModuleType:
    if find_spec("nnunetv2") is None:
        typer.echo('voxfuse: nnU-Net is not installed. Install it with: pip install "voxfuse[nnunet]"', err=True)
        raise typer.Exit(2)
    return import_module("voxfuse.integrations.nnunet")


@app.command(context_settings=_UNPARSED)
def train(context: typer.Context) -> None:
    """Train, with the arguments of nnUNetv2_train."""
    _integration().train(context.args)


@app.command(context_settings=_UNPARSED)
def predict(context: typer.Context) -> None:
    """Predict, with the arguments of nnUNetv2_predict."""
    _integration().predict(context.args)
