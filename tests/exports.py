"""Writes model files, and loads their exports. Without a GPU, an export's kernels run on the emulator."""

from contextlib import nullcontext
from pathlib import Path
from textwrap import dedent, indent
from types import SimpleNamespace
from unittest.mock import patch

import torch

from voxfuse.export.writer import export_text
from voxfuse.testing.emulated_export import run_on_emulator, runtime_of
from voxfuse.testing.model_file import ModelFile

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
_UNKNOWN_GPU = (99, 0)  # This capability gets mma.sync as PTX, which any supported GPU runs.


def write_model(path, members, forward, inputs, arguments="x"):
    source = dedent("""\
        import torch
        from torch import nn
        from torch.nn import functional as F


        class Model(nn.Module):
            def __init__(self):
                super().__init__()
        {}

            def forward(self, {}):
        {}


        def get_inputs():
            return [{}]


        def get_init_inputs():
            return []
        """)
    path.write_text(source.format(indent(members, " " * 8), arguments, indent(forward, " " * 8), inputs))
    return path


class ModelInMemory(ModelFile):
    """A file whose Model is any module, for the ones that tests build at random."""

    def __init__(self, folder, model, inputs):
        arguments = ", ".join(f"x{index}" for index in range(len(inputs)))
        super().__init__(write_model(folder / "model.py", "", f"return self.inner({arguments})", "", arguments))
        self._inner, self._inputs = model, inputs

    def model(self):
        model = super().model()
        model.inner = self._inner
        return model

    def inputs(self):
        return self._inputs


def exported(file, device, precision="fp32", hopper=True):
    """Exports a file and loads the result, whose `routines` lists the routines that have run."""
    path = file.path.with_name("model_new.py")
    path.write_text(export_text(file, precision).text)
    loaded = ModelFile(path)
    loaded.routines, runtime = [], runtime_of(loaded)
    if device.type == "cpu":
        run_on_emulator(loaded, hopper)
    with nullcontext() if hopper else patch.object(torch.cuda, "get_device_capability", lambda *_: _UNKNOWN_GPU):
        run = runtime._extension(device).run
    recording = SimpleNamespace(run=lambda routine, *rest: (loaded.routines.append(routine), run(routine, *rest)))
    runtime._extension = lambda _: recording
    return loaded
