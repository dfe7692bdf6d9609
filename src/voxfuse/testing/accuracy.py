"""Compares a result with float64, in a way that zeros, stale weights or a skipped norm cannot pass."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from voxfuse._compat.eager import tree_leaves, tree_map_only
from voxfuse.config import allows_tf32

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_LOSS_SCALES = 1.0, 2.0**-4, 2.0**-8
Results = TypeVar("Results")


def tolerance(dtype: torch.dtype) -> float:
    """Returns the relative L2 error that one convolution may have."""
    return {torch.float16: 2e-3, torch.bfloat16: 1e-2}.get(dtype, 1e-3 if allows_tf32() else 1e-5)


def without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, _DROPOUTS):
            module.eval()
    return model


@torch.no_grad()
def randomise(model: nn.Module) -> nn.Module:
    """Moves every parameter and running statistic off its initial value, and turns dropout off."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        is_constant = parameter.unique().numel() == 1
        parameter.add_(torch.randn_like(parameter) * (0.3 if is_constant else 0.25 * parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(std=0.3)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 2)
    return without_dropout(model)


def varied(inputs: Sequence[Any]) -> list[Any]:
    """Gives each sample its own scale and offset. On uniform inputs all samples have the same statistics."""

    def vary(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or not tensor.dim():
            return tensor
        per_sample = tensor.new_empty(len(tensor), *[1] * (tensor.dim() - 1))
        return tensor * per_sample.uniform_(0.5, 2) - torch.rand_like(per_sample)

    return tree_map_only(Tensor, vary, list(inputs))  # type: ignore[no-any-return]


def widened(model: nn.Module, inputs: Sequence[Any], dtype: torch.dtype = torch.float64) -> tuple[nn.Module, list[Any]]:
    def widen(tensor: Tensor) -> Tensor:
        return (
            tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)
            if tensor.is_floating_point()
            else tensor
        )

    return copy.deepcopy(model).to(dtype), tree_map_only(Tensor, widen, list(inputs))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def gradients(sources: Sequence[Tensor], outputs: Sequence[Tensor], loss_scale: float = 1) -> list[Tensor]:
    """Returns the gradients of a randomly weighted sum of the outputs. An unused source gets zeros.

    The weights are the same at every precision, so that the results can be compared.
    """
    sources = [tensor for tensor in sources if tensor.requires_grad]
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs:
        return [torch.zeros_like(source) for source in sources]
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    weights = [torch.randn(o.shape, generator=generator, device=o.device).bfloat16().to(o.dtype) for o in outputs]
    return list(torch.autograd.grad(outputs, sources, [loss_scale * each for each in weights], materialize_grads=True))


def without_overflow(run: Callable[[float], Results]) -> tuple[Results, float]:
    """Returns the results of `run` and their loss scale, which is lowered while they overflow, as GradScaler does."""
    for loss_scale in _LOSS_SCALES:
        results = run(loss_scale)
        if all(tensor.isfinite().all() for tensor in tensors_in(results)):
            break
    return results, loss_scale


def relative_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Returns the relative L2 error of all the tensors together.

    NaN counts as an infinite error, and so does any error if the exact result is all zeros.
    """
    if [result.shape for result in results] != [tensor.shape for tensor in exact]:
        return float("inf")
    gap = size = 0.0
    for result, tensor in zip(results, exact, strict=True):
        gap += torch.dist(result.detach().to(tensor.device, torch.float64), tensor.detach().double()).item() ** 2
        size += torch.linalg.vector_norm(tensor.detach().double()).item() ** 2
    return 0.0 if gap == 0 else (gap / size) ** 0.5 if size > 0 and gap > 0 else float("inf")


@dataclass(frozen=True)
class Accuracy:
    """The relative errors of our result and of PyTorch's against float64, and the tolerance for their dtype."""

    ours: float
    pytorch: float
    tolerance: float

    @property
    def limit(self) -> float:
        return max(2 * self.pytorch, self.tolerance)

    @property
    def passed(self) -> bool:
        return self.ours <= self.limit < float("inf")

    @staticmethod
    def worst(accuracies: Sequence["Accuracy"]) -> "Accuracy":
        return max(accuracies, key=lambda accuracy: (not accuracy.passed, accuracy.ours / accuracy.limit))

    def __str__(self) -> str:
        return f"error {self.ours:.1e} (PyTorch's {self.pytorch:.1e}, limit {self.limit:.1e})"
