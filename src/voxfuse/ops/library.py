"""The operators that PyTorch sees. On CPU tensors they run the emulator, so callers check `modes.obstacle` first.

`forced` means that our kernel must run. Otherwise the planner may leave the work to PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import is_in_backward, suggest_memory_format
from voxfuse.config import LaunchSettings
from voxfuse.ir.layout import Layout, dense_strides
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import (
    CHANNELS_LAST,
    DEFAULT_ORDER,
    NO_PROLOGUE,
    Convolution,
    Order,
    Region,
    as_text,
    read_prologue,
    read_region,
    triple,
)
from voxfuse.ops import watching
from voxfuse.ops.call_cache import (
    Geometry,
    Signature,
    cached_by_layout,
    hashable,
    layout_of,
)
from voxfuse.ops.loader import LoadedProgram, load_region, load_wgrad

aten = torch.ops.aten
_CONVOLUTION = "int[] stride, int[] padding, int[] dilation, bool transposed, int groups"
_library = torch.library.Library("voxfuse", "DEF")
_NO_GAIN = "no clear gain on cuDNN"
_AS_IT_IS = as_text(NO_PROLOGUE)
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}  # by name, for compiled graphs to call without the dispatcher

Blueprint = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # of an output


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    IMPLEMENTATIONS[name] = real
    _library.impl(name, real, "CPU")
    _library.impl(name, real, "CUDA")
    torch.library.register_fake(f"voxfuse::{name}", fake, lib=_library)
    return getattr(torch.ops.voxfuse, name).default


def _require_one_kind(*tensors: Signature) -> None:
    """A kernel that reads another device's memory would end the process's CUDA context."""
    if len(kinds := dict.fromkeys(f"{dtype} on {device}" for _, _, dtype, device, _ in tensors)) > 1:
        raise RuntimeError(
            f"the tensors of a convolution must have one dtype and device, but got {' and '.join(kinds)}"
        )


def _blueprints(problem: RegionProblem) -> list[Blueprint]:
    shapes = [layout.shape for layout in problem.outputs]
    return [
        (shape, dense_strides(shape, output.order), getattr(torch, output.dtype))
        for shape, output in zip(shapes, problem.region.outputs, strict=True)
    ]


# ---- A region. Graphs call it after autograd, so it has no gradient. `inputs` are its prologue's tensors. ----


@cached_by_layout
def _prepared_region(
    text: str, plan: str, size: tuple[int, ...], settings: LaunchSettings, inputs: int, *tensors: Signature
) -> tuple[LoadedProgram, list[Blueprint]]:
    region, layouts, device = read_region(text), list(map(layout_of, tensors)), tensors[0][3]
    _require_one_kind(tensors[0], tensors[inputs])
    weight, *operands = layouts[inputs:]
    problem = RegionProblem(
        region, Layout.joined(region.prologue, layouts[:inputs]), tuple(operands), triple(size), settings.allow_tf32
    )
    program = load_region(problem, weight, device, forced=True, plan_text=plan)
    assert program
    return program, _blueprints(problem)


def _fake_region(
    text: str, inputs: list[Tensor], weight: Tensor, operands: list[Tensor], size: list[int], plan: str
) -> list[Tensor]:
    samples, device = inputs[0].shape[0], weight.device
    return [
        torch.empty_permuted(
            output.shape(samples, size), output.order, dtype=getattr(torch, output.dtype), device=device
        )
        for output in read_region(text).outputs
    ]


def _run_region(
    text: str, inputs: list[Tensor], weight: Tensor, operands: list[Tensor], size: list[int], plan: str
) -> list[Tensor]:
    if not inputs[0].shape[0]:
        return _fake_region(text, inputs, weight, operands, size, plan)
    arguments = text, plan, tuple(size), LaunchSettings.current(), len(inputs)
    program, blueprints = _prepared_region(arguments, (*inputs, weight, *operands))
    outputs = [program.allocate(*blueprint) for blueprint in blueprints]
    program(inputs, weight, operands, outputs)
    return outputs


run_region = _register(
    "run_region(str region, Tensor[] inputs, Tensor weight, Tensor[] operands, SymInt[] size, str plan) -> Tensor[]",
    _run_region,
    _fake_region,
)


# ---- A lone convolution, with the output size spelled out so that it also serves as the input gradient. ----


def _output_order(input: Tensor, weight: Tensor) -> Order:
    formats = map(suggest_memory_format, (input, weight))
    return CHANNELS_LAST if torch.channels_last_3d in formats else DEFAULT_ORDER


def _fake_convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: list[int], forced: bool, *geometry: Any
) -> Tensor:
    shape = (input.shape[0], Convolution.of_weight(weight.shape, *geometry).out_channels, *size)
    return torch.empty_permuted(shape, _output_order(input, weight), dtype=input.dtype, device=input.device)


@dataclass(frozen=True)
class PreparedConvolution:
    convolution: Convolution
    program: LoadedProgram | None  # None if PyTorch should be faster
    output: Blueprint
    output_padding: Sequence[int] | None

    def count(self) -> None:
        title = f"{self.convolution}{', in a backward pass' * is_in_backward()}"
        watching.count_eager_call(title, None if self.program else _NO_GAIN)

    def run(self, *tensors: Tensor) -> Tensor:
        assert self.program
        output = self.program.allocate(*self.output)
        self.program(tensors[:1], tensors[1], tensors[2:], (output,))
        return output


def prepare_convolution(
    geometry: Geometry, size: tuple[int, ...], forced: bool, settings: LaunchSettings, *tensors: Signature
) -> PreparedConvolution:
    _require_one_kind(*tensors)
    (input, weight, *bias), device = map(layout_of, tensors), tensors[0][3]
    convolution = Convolution.of_weight(weight.shape, *geometry)
    order = _output_order(*(torch.empty_strided(shape, strides, device="meta") for shape, strides, *_ in tensors[:2]))
    region = Region.plain(convolution, input.dtype, order, has_bias=bool(bias))
    problem = RegionProblem(region, input, tuple(bias), triple(size), settings.allow_tf32)
    output_padding = convolution.output_padding(input.size, size)
    program = load_region(problem, weight, device, forced or output_padding is None)
    return PreparedConvolution(convolution, program, _blueprints(problem)[0], output_padding)


_prepared_convolution = cached_by_layout(prepare_convolution)


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: list[int], forced: bool, *geometry: Any
) -> Tensor:
    if not input.shape[0]:
        return _fake_convolve(input, weight, bias, size, forced, *geometry)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    prepared = _prepared_convolution((hashable(*geometry), tuple(size), forced, LaunchSettings.current()), tensors)
    if watching.watches:
        prepared.count()
    if prepared.program:
        return prepared.run(*tensors)
    assert prepared.output_padding
    stride, padding, dilation, transposed, groups = geometry
    theirs = torch.convolution(
        input, weight, bias, stride, padding, dilation, transposed, prepared.output_padding, groups
    )
    return _with_strides(theirs, prepared.output[1])


def _with_strides(result: Tensor, promised: tuple[int, ...]) -> Tensor:
    """PyTorch's own kernels choose their layout, but an operator must keep to its fake's."""
    return result if result.stride() == promised else result.new_empty_strided(result.shape, promised).copy_(result)


convolve = _register(
    f"convolve(Tensor input, Tensor weight, Tensor? bias, SymInt[] size, bool forced, {_CONVOLUTION}) -> Tensor",
    _convolve,
    _fake_convolve,
)


# ---- Gradients of the weight and the bias. The weight is passed for its layout alone. ----


@cached_by_layout
def _prepared_wgrad(
    prologue: str,
    plan: str,
    geometry: Geometry,
    forced: bool,
    settings: LaunchSettings,
    weight: Signature,
    *tensors: Signature,
) -> tuple[LoadedProgram | None, tuple[int, ...], Sequence[int] | None]:
    """The program, the strides of its result, and the output padding that PyTorch would need in its place."""
    _require_one_kind(weight, *tensors[:2])
    shape, strides, dtype, device, _ = weight
    strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    result, gradient, *inputs = map(layout_of, ((shape, strides, dtype, device, 0), *tensors))
    convolution, input = Convolution.of_weight(shape, *geometry), Layout.joined(read_prologue(prologue), inputs)
    output_padding = convolution.output_padding(input.size, gradient.size)
    problem = WgradProblem.of(convolution, input, gradient, settings.allow_tf32)
    return load_wgrad(problem, result, device, forced or output_padding is None, plan), strides, output_padding


def _wgrad(
    prologue: str,
    plan: str,
    inputs: list[Tensor],
    gradient: Tensor,
    weight: Tensor,
    forced: bool,
    settings: LaunchSettings,
    *geometry: Any,
) -> Tensor:
    if not gradient.shape[0]:
        return torch.zeros_like(weight)
    (input, *further), (transposed, groups) = inputs, geometry[3:]
    program, strides, output_padding = _prepared_wgrad(
        (prologue, plan, hashable(*geometry), forced, settings), (weight, gradient, *inputs)
    )
    if program:
        result = program.allocate(tuple(weight.shape), strides, weight.dtype)
        first, second = (gradient, input) if transposed else (input, gradient)
        program((first, *further), result, (second,), ())
        return result
    theirs = aten.convolution_backward.default(
        gradient, input, weight, None, *geometry[:4], output_padding, groups, (False, True, False)
    )
    return _with_strides(theirs[1], strides)


def _weight_gradient(input: Tensor, gradient: Tensor, weight: Tensor, forced: bool, *geometry: Any) -> Tensor:
    settings = LaunchSettings.current()
    if watching.watches and gradient.shape[0]:
        program, *_ = _prepared_wgrad((_AS_IT_IS, "", hashable(*geometry), forced, settings), (weight, gradient, input))
        title = f"weight gradient of {Convolution.of_weight(weight.shape, *geometry)}"
        watching.count_eager_call(title, None if program else _NO_GAIN)
    return _wgrad(_AS_IT_IS, "", [input], gradient, weight, forced, settings, *geometry)


def _fused_weight_gradient(
    prologue: str, plan: str, inputs: list[Tensor], gradient: Tensor, weight: Tensor, *geometry: Any
) -> Tensor:
    return _wgrad(prologue, plan, inputs, gradient, weight, True, LaunchSettings.current(), *geometry)


# For graphs, as a region is.
fused_weight_gradient = _register(
    "fused_weight_gradient(str prologue, str plan, Tensor[] inputs, Tensor gradient, Tensor weight, "
    f"{_CONVOLUTION}) -> Tensor",
    _fused_weight_gradient,
    lambda prologue, plan, inputs, gradient, weight, *_: torch.empty_like(weight),
)
weight_gradient = _register(
    f"weight_gradient(Tensor input, Tensor gradient, Tensor weight, bool forced, {_CONVOLUTION}) -> Tensor",
    _weight_gradient,
    lambda input, gradient, weight, *_: torch.empty_like(weight),
)


def _bias_gradient(gradient: Tensor) -> Tensor:
    """A bias is the weight of a pointwise convolution of ones. With one input channel, it is never rounded to TF32."""
    samples, channels, *size = gradient.shape
    ones, weight = gradient.new_ones(()).expand(samples, 1, *size), gradient.new_empty(channels, 1, 1, 1, 1)
    settings = LaunchSettings.current()
    return _wgrad(_AS_IT_IS, "", [ones], gradient, weight, True, settings, (1,), (0,), (1,), False, 1).view(channels)


bias_gradient = _register(
    "bias_gradient(Tensor gradient) -> Tensor", _bias_gradient, lambda gradient: gradient.new_empty(gradient.shape[1])
)


def _convert_weight(weight: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty_like(weight, dtype=dtype, memory_format=layout).copy_(weight)


# An operator only to keep it from Inductor, whose kernel for a filter's few taps takes twice as long as PyTorch's.
convert_weight = _register(
    "convert_weight(Tensor weight, ScalarType dtype, bool channels_last) -> Tensor", _convert_weight, _convert_weight
)
