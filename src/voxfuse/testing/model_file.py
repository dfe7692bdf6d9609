"""Runs a Python file in KernelBench's format, and turns whatever goes wrong in it into one line."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import invalidate_caches
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from voxfuse.testing.cpu_only import setup_on_cpu, tensors_on_cpu
from voxfuse.testing.siblings import Siblings, unique_module_name


class UsageError(Exception):
    """An error that the user can mend from its one-line message alone."""


class ModelFile:
    """A model file that has been run.

    It can import the modules beside it, and after those the ones in `more_folders`. If there is no GPU, or with
    `on_cpu`, whatever it puts on a GPU stays on the CPU.
    """

    def __init__(self, path: Path, more_folders: Sequence[Path] = (), on_cpu: bool = False) -> None:
        self.path, self.module = path, ModuleType(unique_module_name())
        self.siblings = Siblings([path.resolve().parent, *more_folders])
        self._is_on_cpu, self._names_cuda = on_cpu or not torch.cuda.is_available(), False
        self.module.__file__ = str(path)
        sys.modules[self.module.__name__] = self.module  # Dynamo and dataclasses look a module up by its name.
        invalidate_caches()
        with self.blamed():
            self.source = decode_source(path.read_bytes())
            code = compile(self.source, path, "exec", dont_inherit=True)
        self.siblings.claim(self.source)
        with self._setting_up():
            exec(code, vars(self.module))
        self._names_cuda = "cuda" in self.all_source()

    def all_source(self) -> str:
        """Returns the text of the file and of the siblings that it has imported."""
        return "\n".join([self.source, *self.siblings.sources().values()])

    def on_cpu(self) -> "ModelFile":
        """Returns the file as it loads without a GPU."""
        return ModelFile(self.path, on_cpu=True) if self._names_cuda and not self._is_on_cpu else self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Any call into the file's code belongs in this block, where its imports and its CUDA devices work."""
        # Dynamo has to trace the redirection along with the model, so only a file that can need it gets it.
        with self.siblings.importable(), tensors_on_cpu() if self._is_on_cpu and self._names_cuda else nullcontext():
            yield

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Does what `running` does, and turns an exception into a `UsageError` that names the file and the line."""
        try:
            with self.running():
                yield
        except UsageError:
            raise
        except Exception as error:
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self.path)]
            message = next(iter(str(error).strip().splitlines()), "")
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise UsageError(f"{place}: {type(error).__name__}: {message}") from error

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        with self.blamed(), setup_on_cpu() if self._is_on_cpu else nullcontext():
            yield

    def defined(self, name: str) -> Any:
        if not callable(found := getattr(self.module, name, None)):
            raise UsageError(f"{self.path} does not define {name}")
        return found

    def _list_from(self, name: str) -> list[Any]:
        with self._setting_up():
            values = self.defined(name)()
        if not isinstance(values, (list, tuple)):
            raise UsageError(f"{self.path}: {name}() must return a list, not {type(values).__name__}")
        return list(values)

    def inputs(self) -> list[Any]:
        return self._list_from("get_inputs")

    def init_inputs(self) -> list[Any]:
        return self._list_from("get_init_inputs")

    def model(self, name: str = "Model", init_inputs: list[Any] | None = None) -> nn.Module:
        constructor, arguments = self.defined(name), self.init_inputs() if init_inputs is None else init_inputs
        with self._setting_up():
            model = constructor(*arguments)
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.path}: {name} is not a torch.nn.Module")
        return model
