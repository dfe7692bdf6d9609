"""A ComfyUI node that takes a VAE and returns it optimised. ComfyUI finds it through `NODE_CLASS_MAPPINGS`.

ComfyUI gives one VAE object to every node that is wired to its loader, and its memory manager moves, casts and replaces
the weights of that VAE's network. A copy of the network would escape the manager, and optimising it for good would
change what the other nodes run. So our VAE shares the network, and optimises it only while its own methods run.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn

from voxfuse._compat.wrappers import swap_call_slots
from voxfuse.api import optimize
from voxfuse.ops.watching import watch

_log = logging.getLogger("voxfuse")


class _Optimisation:
    """Keeps what `optimize` put into a network between calls, so that its graphs are compiled only once."""

    def __init__(self, compile: bool) -> None:
        self._compile, self._slots = compile, dict[nn.Module, Any]()

    @contextmanager
    def applied_to(self, network: nn.Module) -> Iterator[None]:
        is_known = network in self._slots
        theirs = swap_call_slots(network, self._slots if is_known else {})
        try:
            if not is_known:
                optimize(network, compile=self._compile)
            yield
        finally:
            self._slots = swap_call_slots(network, theirs)


class _OptimisedVae:
    """Comes before ComfyUI's VAE class in the bases of ours, and wraps the methods that nodes call."""

    first_stage_model: nn.Module
    voxfuse_optimisation: _Optimisation

    def _run(self, method: str, args: Any, kwargs: Any) -> Any:
        with self.voxfuse_optimisation.applied_to(self.first_stage_model), watch() as seen:
            result = getattr(super(), method)(*args, **kwargs)
        summary = f"{seen.fused} fused, {seen.eager} eager, {seen.pytorch} in PyTorch"
        _log.info("voxfuse: convolutions in the VAE's %s: %s", method, summary)
        _log.debug("%s", seen)
        return result

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("encode", args, kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("decode", args, kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("encode_tiled", args, kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("decode_tiled", args, kwargs)

    def clone(self) -> Any:
        """ComfyUI's own method always builds a plain VAE."""
        return _with_optimisation(super().clone(), self.voxfuse_optimisation)  # type: ignore[misc]


@cache
def _optimised_class(stock: type) -> type:
    return stock if issubclass(stock, _OptimisedVae) else type(stock.__name__, (_OptimisedVae, stock), {})


def _with_optimisation(vae: Any, optimisation: _Optimisation) -> Any:
    twin = copy.copy(vae)
    twin.__class__, twin.voxfuse_optimisation = _optimised_class(vae.__class__), optimisation
    return twin


class OptimizeVae:
    """The node. ComfyUI prescribes the names in capitals."""

    CATEGORY, FUNCTION, RETURN_TYPES = "voxfuse", "optimize", ("VAE",)
    DESCRIPTION = "Runs the VAE's convolutions on voxfuse's kernels. The VAE that comes in stays as it is."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "Also fuse each convolution with its neighbours. The first runs then wait for torch.compile."
        return {
            "required": {"vae": ("VAE",)},
            "optional": {"compile": ("BOOLEAN", {"default": False, "tooltip": tooltip})},
        }

    def optimize(self, vae: Any, compile: bool = False) -> tuple[Any]:
        if not isinstance(getattr(vae, "first_stage_model", None), nn.Module):
            raise TypeError(
                f"voxfuse needs a VAE whose first_stage_model is a network, and this {type(vae).__name__} has none. "
                "If it comes from a checkpoint, that checkpoint may hold no VAE."
            )
        return (_with_optimisation(vae, _Optimisation(compile)),)


NODE_CLASS_MAPPINGS = {"VoxfuseOptimizeVAE": OptimizeVae}
NODE_DISPLAY_NAME_MAPPINGS = {"VoxfuseOptimizeVAE": "Optimize VAE (voxfuse)"}
