"""Runs a Python file in KernelBench's format, and turns whatever goes wrong in it into one line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import decode_source
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

_serial_numbers = count()


class UsageError(Exception):
    """The user can mend it from the message alone."""


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self._module = path, ModuleType(f"voxfuse_model_file_{next(_serial_numbers)}")
        self._module.__file__ = str(path)
        sys.modules[self._module.__name__] = self._module  # Dynamo and dataclasses look a module up by name
        with self.blamed():
            self.source = decode_source(path.read_bytes())
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(self._module))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """For calls into the file's code."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self.path)]
            message = next(iter(str(error).strip().splitlines()), "")
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise UsageError(f"{place}: {type(error).__name__}: {message}") from error

    def defined(self, name: str) -> Any:
        if not callable(found := getattr(self._module, name, None)):
            raise UsageError(f"{self.path} does not define {name}")
        return found

    def _list_from(self, name: str) -> list[Any]:
        with self.blamed():
            values = self.defined(name)()
        if not isinstance(values, (list, tuple)):
            raise UsageError(f"{self.path}: {name}() must return a list, not {type(values).__name__}")
        return list(values)

    def inputs(self) -> list[Any]:
        return self._list_from("get_inputs")

    def init_inputs(self) -> list[Any]:
        return self._list_from("get_init_inputs")

    def model(self, name: str = "Model", init_inputs: list[Any] | None = None) -> nn.Module:
        with self.blamed():
            model = self.defined(name)(*(self.init_inputs() if init_inputs is None else init_inputs))
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.path}: {name} is not a torch.nn.Module")
        return model
