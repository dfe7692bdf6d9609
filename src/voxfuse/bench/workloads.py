"""Turns the names that a user types into things to measure."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from voxfuse.api import optimize
from voxfuse.bench.chains import CHAINS
from voxfuse.bench.layers import IMAGE_LAYERS, LAYERS, LayerPass, on_voxfuse
from voxfuse.bench.networks import FURTHER_NETWORKS, NETWORKS, Network
from voxfuse.bench.problems import CORE, PROBLEMS
from voxfuse.testing.inputs import shrunk
from voxfuse.testing.model_file import ModelFile, UsageError

_GROUPS: dict[str, Collection[str]] = {
    "core": CORE,
    "problems": PROBLEMS,
    "chains": CHAINS,
    "layers": LAYERS,
    "layers-2d": IMAGE_LAYERS,
    "networks": NETWORKS,
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    inputs: Callable[[bool], list[Any]]  # Its argument asks for inputs that are small enough to emulate.
    checked_model: Callable[[], nn.Module] | None = None
    is_layer: bool = False
    is_network: bool = False
    trains: bool = False
    autocasts: bool = False
    exact_dtype: torch.dtype = torch.float64
    # For a model file, these are the ModelFile's methods of the same names.
    running: Callable[[], AbstractContextManager[None]] = nullcontext
    blamed: Callable[[], AbstractContextManager[None]] = nullcontext

    def accelerated(self, model: nn.Module) -> nn.Module:
        return on_voxfuse(model) if self.is_layer else optimize(model)

    def autocast(self, device: torch.device) -> AbstractContextManager[None]:
        return torch.autocast(device.type, torch.float16, enabled=self.autocasts)


def file_workload(file: ModelFile) -> Workload:
    def inputs(small: bool) -> list[Any]:
        with torch.device("cpu"):  # The file's author expects the usual default device.
            return shrunk(file.model(), file.inputs()) if small else file.inputs()

    return Workload(file.path.name, file.model, inputs, running=file.running, blamed=file.blamed)


def _network_workload(name: str, network: Network) -> Workload:
    dtype = torch.bfloat16 if network.mode == "infer" else torch.float32

    def model() -> nn.Module:
        try:
            return network.model().to(dtype)
        except ModuleNotFoundError as error:
            raise UsageError(f"{name} needs {error.name}: install voxfuse with its `networks` extra") from error

    def inputs(small: bool) -> list[Tensor]:
        return [torch.randn(network.small_shape if small else network.shape, dtype=dtype)]

    # In float64 a training step would not fit in the GPU's memory.
    trains, autocasts = network.mode == "train", network.mode != "infer"
    return Workload(name, model, inputs, is_network=True, trains=trains, autocasts=autocasts, exact_dtype=torch.float32)


def _named() -> dict[str, list[Workload]]:
    problems = {
        name: [Workload(name, problem.model, problem.inputs, partial(problem.model, revealing=True))]
        for name, problem in (PROBLEMS | CHAINS).items()
    }
    layers = {
        name: [
            Workload(f"{name}:{which}", partial(LayerPass, layer.convolution, which), layer.inputs, is_layer=True)
            for which in layer.passes
        ]
        for name, layer in (LAYERS | IMAGE_LAYERS).items()
    }
    networks = {name: [_network_workload(name, network)] for name, network in (NETWORKS | FURTHER_NETWORKS).items()}
    named = problems | layers | networks
    named |= {group: [workload for name in names for workload in named[name]] for group, names in _GROUPS.items()}
    return named | {workload.name: [workload] for passes in layers.values() for workload in passes}


def find_workloads(names: Sequence[str]) -> list[Workload]:
    named, found = _named(), []
    for name in names:
        if name in named:
            found += named[name]
        elif name.endswith(".py") or Path(name).exists():
            file = ModelFile(Path(name))
            file.defined("Model"), file.defined("get_inputs")
            found.append(file_workload(file))
        else:
            similar = get_close_matches(name, named) or list(_GROUPS)
            raise UsageError(f"{name} is neither a workload nor a file. Try {', '.join(similar)}.")
    return found
