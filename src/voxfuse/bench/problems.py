"""Defines models with the shapes and operations of the 3D-convolution problems in KernelBench, levels 1 and 2."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import AdaptiveAvgPool3d, AvgPool3d, BatchNorm3d, Conv3d, ConvTranspose3d, GroupNorm, MaxPool3d
from torch.nn.functional import hardswish


class Apply(nn.Module):
    """A module that calls `function` on its input and on its parameters, of which it has one for each of `shapes`."""

    def __init__(self, function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> None:
        super().__init__()
        self.function = function
        self.learnt = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parameters())


class AddSecondInput(nn.Module):
    def __init__(self, before: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, x: Tensor, second: Tensor) -> Tensor:
        result: Tensor = self.after(self.before(x) + second)
        return result


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, ...]
    layers: Callable[[], list[nn.Module]]
    small_size: tuple[int, ...] = (5, 9, 11)  # The emulator runs a volume of this size.
    second_input: bool = False
    # If the model's output is zero whatever it computes, the check uses these layers, which let errors show.
    revealing_layers: Callable[[], list[nn.Module]] | None = None

    def model(self, revealing: bool = False) -> nn.Module:
        layers = (revealing and self.revealing_layers) or self.layers
        return AddSecondInput(*layers()) if self.second_input else nn.Sequential(*layers())

    def inputs(self, small: bool = False) -> list[Tensor]:
        shape = (2, self.shape[1], *self.small_size) if small else self.shape
        with torch.device("meta"):
            second_shape = self.layers()[0](torch.empty(shape)).shape
        return [torch.rand(shape), *[torch.rand(second_shape) for _ in range(self.second_input)]]


def _channels(count: int) -> tuple[int, ...]:
    return (count, 1, 1, 1)


def _upsample(inputs: int, outputs: int, output_padding: int = 0) -> nn.Module:
    return ConvTranspose3d(inputs, outputs, 3, stride=2, padding=1, output_padding=output_padding)


def _gated_by_itself(y: Tensor, bias: Tensor) -> Tensor:
    frozen = y.detach()
    return (y + bias + frozen) * frozen + frozen


def _clamped_norm(ceiling: float, low: float) -> list[nn.Module]:
    clamp = Apply(lambda t: torch.minimum(t, t.new_full((), ceiling)).clamp(low, 1))
    return [Conv3d(3, 16, 3), GroupNorm(8, 16), clamp, nn.Dropout(0.2)]


CORE = ("L1-60", "L1-66", "L1-58", "L2-6", "L2-23")
_TINY = (3, 4, 5)

# fmt: off
PROBLEMS = {
    "L1-60": Problem((16, 3, 64, 64, 64), lambda: [Conv3d(3, 64, (3, 5, 7), bias=False)], (5, 9, 43)),
    "L1-66": Problem((8, 3, 16, 128, 128), lambda: [Conv3d(3, 64, (3, 5, 7), bias=False)], (4, 13, 19)),
    "L1-58": Problem((16, 32, 16, 32, 64), lambda: [ConvTranspose3d(32, 16, (3, 5, 7), bias=False)], (3, 4, 7)),
    "L2-6": Problem((128, 3, 16, 32, 32), lambda: [
        Conv3d(3, 16, 3), nn.Softmax(1), MaxPool3d(2), MaxPool3d(2)], (11, 13, 20)),
    "L2-23": Problem((128, 3, 24, 32, 32), lambda: [
        Conv3d(3, 24, 3), GroupNorm(8, 24), Apply(lambda t: t.mean((1, 2, 3, 4)))], (7, 13, 20)),
    "L1-54": Problem((16, 3, 64, 64, 64), lambda: [Conv3d(3, 64, 3, bias=False)]),
    "L1-61": Problem((8, 48, 64, 64, 64), lambda: [ConvTranspose3d(48, 48, 3, bias=False)], _TINY),
    "L1-68": Problem((16, 32, 64, 64, 64), lambda: [ConvTranspose3d(32, 64, (3, 5, 5), bias=False)], (2, 3, 4)),
    "L1-72": Problem((8, 32, 12, 24, 48), lambda: [
        ConvTranspose3d(32, 32, (3, 5, 7), 2, (1, 2, 3), output_padding=1, groups=4, bias=False)], _TINY),
    "L1-77": Problem((16, 32, 16, 32, 32), lambda: [ConvTranspose3d(32, 64, 3, 2, 1, dilation=2, bias=False)], _TINY),
    "L2-3": Problem((32, 32, 16, 32, 32), lambda: [
        _upsample(32, 64, 1), Apply(torch.add, ()), nn.LayerNorm(64), AvgPool3d(2), nn.GELU()], (2, 3, 32)),
    "L2-8": Problem((128, 8, 16, 64, 64), lambda: [
        Conv3d(8, 16, 3), Apply(lambda t: t / 2), MaxPool3d(2), AdaptiveAvgPool3d(1),
        Apply(lambda t, b: (t + b).sum(1), _channels(16))], (7, 9, 11)),
    "L2-13": Problem((16, 16, 32, 128, 128), lambda: [
        ConvTranspose3d(16, 64, 3, padding=1),
        Apply(lambda t, b: (t.mean(2, keepdim=True) + b).softmax(1).tanh() * 2, _channels(64))]),
    "L2-20": Problem((16, 32, 16, 32, 32), lambda: [
        _upsample(32, 64, 1), Apply(_gated_by_itself, _channels(64))], _TINY),
    "L2-26": Problem((128, 32, 16, 16, 16), lambda: [
        _upsample(32, 64, 1), Apply(lambda t: t * hardswish(t))], _TINY, second_input=True),
    "L2-27": Problem((1024, 3, 16, 32, 32), lambda: [
        Conv3d(3, 16, 4), nn.Hardswish(), GroupNorm(4, 16), Apply(lambda t: t.mean((2, 3, 4)))]),
    "L2-34": Problem((32, 32, 16, 32, 32), lambda: [
        ConvTranspose3d(32, 64, 4, 2, 1), nn.LayerNorm(64), nn.GELU(), Apply(lambda t: t * 1.0)], (2, 2, 32)),
    "L2-38": Problem((32, 32, 32, 64, 64), lambda: [
        AvgPool3d(2), _upsample(32, 64, 1),
        Apply(lambda t, s: t.clamp(0, 1).flatten(2).softmax(2).view(t.shape) * s, _channels(64))]),
    "L2-43": Problem((4, 32, 32, 128, 128), lambda: [
        Conv3d(32, 64, 3, padding=1), MaxPool3d(2), Apply(lambda t: t.logsumexp(1, keepdim=True)), nn.ReLU()],
        (4, 5, 7)),
    "L2-48": Problem((128, 3, 16, 64, 64), lambda: [
        Conv3d(3, 16, 3), Apply(lambda t, s, b: ((t * s).tanh() * b).sigmoid(), _channels(16), _channels(16))]),
    "L2-50": Problem((128, 3, 16, 32, 32), lambda: [
        _upsample(3, 16), Apply(torch.mul, ()), AvgPool3d(2), Apply(lambda t, b, s: (t + b) * s, _channels(16), ())]),
    "L2-58": Problem((128, 3, 16, 32, 32), lambda: [
        _upsample(3, 16), Apply(lambda t: t.logsumexp(1, keepdim=True)),
        Apply(lambda t, b: (t * (t + 3).sigmoid() / 6 - b).clamp(-1, 1), (1, 1, 1, 1))]),
    "L2-61": Problem((16, 64, 32, 32, 32), lambda: [
        ConvTranspose3d(64, 128, 3, bias=False), nn.ReLU(), GroupNorm(8, 128)], (2, 3, 4)),
    "L2-72": Problem((64, 3, 32, 32, 32), lambda: [_upsample(3, 16), BatchNorm3d(16), AvgPool3d(2), AvgPool3d(2)]),
    "L2-77": Problem((16, 64, 16, 32, 32), lambda: [
        ConvTranspose3d(64, 128, 5), Apply(lambda t: t * 2), BatchNorm3d(128), AdaptiveAvgPool3d(1)], (1, 2, 3)),
    "L2-78": Problem((16, 32, 32, 32, 32), lambda: [
        ConvTranspose3d(32, 64, 5, 2, 2), MaxPool3d(2), MaxPool3d(3), Apply(lambda t: t.sum(1, keepdim=True))],
        (4, 4, 7)),
    "L2-83": Problem((128, 3, 16, 64, 64), lambda: _clamped_norm(0, 0),
        revealing_layers=lambda: _clamped_norm(0.5, -1)),
    "L2-90": Problem((128, 8, 16, 64, 64), lambda: [
        Conv3d(8, 64, 3), nn.LeakyReLU(0.2), Apply(lambda t, b: (t + b).clamp(-1, 1), _channels(64)), nn.GELU()]),
    "L2-96": Problem((128, 3, 16, 32, 32), lambda: [
        _upsample(3, 16), Apply(lambda t: t * 0.5), MaxPool3d(2), AdaptiveAvgPool3d(1),
        Apply(lambda t: t.clamp(0, 1))]),
    "L2-100": Problem((16, 64, 24, 48, 48), lambda: [
        _upsample(64, 128), Apply(lambda t: t.clamp(min=-1) / 2)], (2, 3, 4)),
}
# fmt: on
