"""Loads an exported file. Without a GPU, its own Python and C++ launch its kernels on the emulator."""

import ctypes
from array import array
from itertools import chain
from pathlib import Path
from textwrap import dedent, indent
from types import SimpleNamespace
from unittest.mock import patch

import torch

from voxfuse.export import writer
from voxfuse.runtime import emulator
from voxfuse.runtime.headers import INCLUDE
from voxfuse.testing.model_file import ModelFile

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
_QUEUE = Path(__file__).with_name("emulated_queue.h")
_UNKNOWN_CAPABILITY = (99, 0)  # gets mma.sync as PTX, which any supported GPU runs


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


def _emulated_extension(source, hopper, steps):
    emulator._machine()
    library = emulator._kernels("#define VF_HOPPER\n" * hopper + _QUEUE.read_text() + source)
    library.run_step.restype = ctypes.c_char_p

    def run(step, batch, tensors):
        spans = array("Q", chain.from_iterable(map(emulator._span, tensors)))
        ctypes.c_void_p.in_dll(library, "allowed_spans").value = spans.buffer_info()[0]
        ctypes.c_int.in_dll(library, "span_count").value = len(tensors)
        data = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        assert not (fault := library.run_step(step, ctypes.c_longlong(batch), data, None)), fault
        steps.append(step)

    return SimpleNamespace(run=run)


def with_whole_headers(file, precision):
    def includes_first(source):
        return "".join(match[0] for match in INCLUDE.finditer(source)) + source

    with patch.object(writer, "with_used_headers", includes_first):
        return writer.export_text(file, precision)


def exported(file, device, precision="fp32", hopper=True):
    """`steps` of the result lists the steps that have run."""
    export = (with_whole_headers if device.type == "cpu" else writer.export_text)(file, precision)
    path = file.path.with_name("model_new.py")
    path.write_text(export.text)
    loaded = ModelFile(path)
    loaded.steps, module = [], loaded._module
    if device.type == "cpu":
        extension = _emulated_extension(module._CUDA_SOURCE, hopper, loaded.steps)
        module._generator = lambda _: torch.default_generator
    else:
        if not hopper:
            portable_flags = module._architecture_flags(*_UNKNOWN_CAPABILITY)
            module._architecture_flags = lambda *_: portable_flags
        run = module._extension(device).run
        extension = SimpleNamespace(run=lambda step, *rest: (loaded.steps.append(step), run(step, *rest)))
    module._extension = lambda _: extension
    return loaded
