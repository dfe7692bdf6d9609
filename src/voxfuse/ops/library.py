"""The operators that PyTorch sees. On CPU tensors they run the emulator, so callers check `unsupported_reason`.

A `policy` holds the flags of dispatch.py. Unless it forces our kernel, the planner may leave the work to PyTorch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import is_in_backward, set_cudnn_benchmark, suggest_memory_format
from voxfuse.config import LaunchSettings
from voxfuse.ir.layout import Layout, dense_strides
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import (
    CHANNELS_LAST,
    DEFAULT_ORDER,
    NO_PROLOGUE,
    Convolution,
    Region,
    Triple,
    as_text,
    lifted,
    read_prologue,
    read_region,
    triple,
)
from voxfuse.ops import attention, conversion, watching
from voxfuse.ops.call_cache import (
    Geometry,
    Signature,
    cached_by_layout,
    hashable,
    layout_of,
)
from voxfuse.ops.dispatch import COMPILING, FORCED, UNTUNED, Dispatch

aten = torch.ops.aten
_CONVOLUTION = "int[] stride, int[] padding, int[] dilation, bool transposed, int groups"
_library = torch.library.Library("voxfuse", "DEF")
_AS_THEY_ARE = as_text(NO_PROLOGUE), as_text(NO_PROLOGUE)
# Compiled graphs call the operators through this table, without the dispatcher.
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}

Blueprint = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # These are an output's shape, strides and dtype.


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
) -> tuple[Dispatch, list[Blueprint]]:
    region, layouts, device = read_region(text), list(map(layout_of, tensors)), tensors[0][3]
    _require_one_kind(tensors[0], tensors[inputs])
    weight, *operands = layouts[inputs:]
    problem = RegionProblem(
        region, Layout.joined(region.prologue, layouts[:inputs]), tuple(operands), triple(size), settings.allow_tf32
    )
    return Dispatch(problem, weight, device, FORCED, plan), _blueprints(problem)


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
        # Only a hidden layer's products have any elements then, and they are sums of nothing.
        return [each.zero_() for each in _fake_region(text, inputs, weight, operands, size, plan)]
    arguments = text, plan, tuple(size), LaunchSettings.current(), len(inputs)
    dispatch, blueprints = _prepared_region(arguments, (*inputs, weight, *operands))
    program = dispatch.program()
    assert program
    outputs = [program.allocate(*blueprint) for blueprint in blueprints]
    program(inputs, weight, operands, outputs)
    return outputs


run_region = _register(
    "run_region(str region, Tensor[] inputs, Tensor weight, Tensor[] operands, SymInt[] size, str plan) -> Tensor[]",
    _run_region,
    _fake_region,
)


# ---- A lone convolution of any rank. Its output size is spelled out, so that it also serves as dgrad. ----


def _is_channels_last(input: Tensor, weight: Tensor) -> bool:
    """Returns whether PyTorch would give the result in channels-last."""
    return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (input, weight))


def _fake_convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: list[int], policy: int, *geometry: Any
) -> Tensor:
    shape = (input.shape[0], Convolution.of_weight(weight.shape, *geometry).out_channels, *size)
    order = (0, *range(2, len(shape)), 1) if _is_channels_last(input, weight) else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=input.dtype, device=input.device)


@contextmanager
def _without_autotuning() -> Iterator[None]:
    """cuDNN's autotuning takes longer than our kernel does to compile, and would serve only this one call."""
    was_on = torch.backends.cudnn.benchmark
    set_cudnn_benchmark(False)
    try:
        yield
    finally:
        set_cudnn_benchmark(was_on)


def _standing_in(dispatch: Dispatch) -> AbstractContextManager[None]:
    return _without_autotuning() if dispatch.fallback == COMPILING else nullcontext()


@dataclass(frozen=True)
class PreparedConvolution:
    convolution: Convolution
    dispatch: Dispatch
    output: Blueprint
    output_padding: Sequence[int]

    def run(self, *tensors: Tensor) -> Tensor:
        program = self.dispatch.program()
        if watching.watches:
            title = f"{self.convolution}{', in a backward pass' * is_in_backward()}"
            watching.count_eager_call(title, self.dispatch.fallback)
        if program:
            output = program.allocate(*self.output)
            program(tensors[:1], tensors[1], tensors[2:], (output,))
            return output
        *geometry, groups = self.convolution.own_arguments
        with _standing_in(self.dispatch):
            theirs = aten.convolution.default(*(*tensors, None)[:3], *geometry, self.output_padding, groups)
        return _with_strides(theirs, self.output[1])


def _output_padding(convolution: Convolution, input: Layout, size: Triple, policy: int) -> tuple[Sequence[int], int]:
    """Returns what PyTorch would need for this output size, and the policy. If nothing will do, our kernel must run."""
    found = convolution.output_padding(input.size, size)
    return (found[-convolution.rank :], policy) if found else ((), policy | FORCED)


def prepare_convolution(
    geometry: Geometry, size: tuple[int, ...], policy: int, settings: LaunchSettings, *tensors: Signature
) -> PreparedConvolution:
    _require_one_kind(*tensors)
    (input, weight, *bias), (_, _, dtype, device, _) = map(layout_of, tensors), tensors[0]
    convolution = Convolution.of_weight(tensors[1][0], *geometry)
    fakes = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, *_ in tensors[:2]]
    order = CHANNELS_LAST if _is_channels_last(*fakes) else DEFAULT_ORDER
    region = Region.plain(convolution, input.dtype, order, has_bias=bool(bias))
    problem = RegionProblem(region, input, tuple(bias), lifted(size, convolution.rank, 1), settings.allow_tf32)
    output_padding, policy = _output_padding(convolution, input, problem.full_size, policy)
    output = _fake_convolve(fakes[0], fakes[1], None, list(size), policy, *geometry)
    blueprint = tuple(output.shape), output.stride(), dtype
    return PreparedConvolution(convolution, Dispatch(problem, weight, device, policy), blueprint, output_padding)


_prepared_convolution = cached_by_layout(prepare_convolution)


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, size: list[int], policy: int, *geometry: Any
) -> Tensor:
    if not input.shape[0]:
        return _fake_convolve(input, weight, bias, size, policy, *geometry)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    arguments = hashable(*geometry), tuple(size), policy, LaunchSettings.current()
    return _prepared_convolution(arguments, tensors).run(*tensors)


def _with_strides(result: Tensor, promised: tuple[int, ...]) -> Tensor:
    """PyTorch's own kernels choose their layout, but an operator must keep to its fake's."""
    return result if result.stride() == promised else result.new_empty_strided(result.shape, promised).copy_(result)


convolve = _register(
    f"convolve(Tensor input, Tensor weight, Tensor? bias, SymInt[] size, int policy, {_CONVOLUTION}) -> Tensor",
    _convolve,
    _fake_convolve,
)


# ---- Gradients of the weight and the bias. The weight is passed for its layout alone. ----


@dataclass(frozen=True)
class _PreparedWgrad:
    convolution: Convolution
    dispatch: Dispatch
    strides: tuple[int, ...]
    output_padding: Sequence[int]

    def run(self, inputs: list[Tensor], gradients: list[Tensor], weight: Tensor) -> Tensor:
        if program := self.dispatch.program():
            result = program.allocate(tuple(weight.shape), self.strides, weight.dtype)
            first, second = (gradients, inputs) if self.convolution.transposed else (inputs, gradients)
            program(first, result, second, ())
            return result
        (input,), (gradient,), (*geometry, groups) = inputs, gradients, self.convolution.own_arguments
        with _standing_in(self.dispatch):
            theirs = aten.convolution_backward.default(
                gradient, input, weight, None, *geometry, self.output_padding, groups, (False, True, False)
            )
        return _with_strides(theirs[1], self.strides)


@cached_by_layout
def _prepared_wgrad(
    prologues: tuple[str, str],
    inputs: int,
    plan: str,
    geometry: Geometry,
    policy: int,
    settings: LaunchSettings,
    weight: Signature,
    *tensors: Signature,
) -> _PreparedWgrad:
    _require_one_kind(weight, tensors[0], tensors[inputs])
    shape, strides, dtype, device, _ = weight
    # On the meta device this call would load SymPy. The CPU's memory is never touched.
    strides = torch.empty_like(torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu")).stride()
    result, *layouts = map(layout_of, ((shape, strides, dtype, device, 0), *tensors))
    input, gradient = map(Layout.joined, map(read_prologue, prologues), (layouts[:inputs], layouts[inputs:]))
    convolution = Convolution.of_weight(shape, *geometry)
    output_padding, policy = _output_padding(convolution, input, gradient.size, policy)
    problem = WgradProblem.of(convolution, input, gradient, settings.allow_tf32)
    return _PreparedWgrad(convolution, Dispatch(problem, result, device, policy, plan), strides, output_padding)


def _weight_gradient(input: Tensor, gradient: Tensor, weight: Tensor, policy: int, *geometry: Any) -> Tensor:
    if not gradient.shape[0]:
        return torch.zeros_like(weight)
    arguments = _AS_THEY_ARE, 1, "", hashable(*geometry), policy, LaunchSettings.current()
    prepared = _prepared_wgrad(arguments, (weight, input, gradient))
    result = prepared.run([input], [gradient], weight)
    if watching.watches:
        watching.count_eager_call(f"weight gradient of {prepared.convolution}", prepared.dispatch.fallback)
    return result


def _fused_weight_gradient(
    of_input: str,
    of_gradient: str,
    plan: str,
    inputs: list[Tensor],
    gradients: list[Tensor],
    weight: Tensor,
    *geometry: Any,
) -> Tensor:
    if not gradients[0].shape[0]:
        return torch.zeros_like(weight)
    prologues, settings = (of_input, of_gradient), LaunchSettings.current()
    arguments = prologues, len(inputs), plan, hashable(*geometry), FORCED | UNTUNED, settings
    return _prepared_wgrad(arguments, (weight, *inputs, *gradients)).run(inputs, gradients, weight)


# Like a region, this is for graphs, and has no gradient. The input and the output's gradient each have a prologue.
fused_weight_gradient = _register(
    "fused_weight_gradient(str of_input, str of_gradient, str plan, Tensor[] inputs, Tensor[] gradients, "
    f"Tensor weight, {_CONVOLUTION}) -> Tensor",
    _fused_weight_gradient,
    lambda of_input, of_gradient, plan, inputs, gradients, weight, *_: torch.empty_like(weight),
)
weight_gradient = _register(
    f"weight_gradient(Tensor input, Tensor gradient, Tensor weight, int policy, {_CONVOLUTION}) -> Tensor",
    _weight_gradient,
    lambda input, gradient, weight, *_: torch.empty_like(weight),
)


def _bias_gradient(gradient: Tensor) -> Tensor:
    """A bias is the weight of a pointwise convolution of ones. With one input channel, it is never rounded to TF32."""
    samples, channels, *size = gradient.shape
    ones, weight = gradient.new_ones(()).expand(samples, 1, *size), gradient.new_empty(channels, 1, *[1] * len(size))
    geometry = (1,), (0,), (1,), False, 1
    return _fused_weight_gradient(*_AS_THEY_ARE, "", [ones], [gradient], weight, *geometry).view(channels)


bias_gradient = _register(
    "bias_gradient(Tensor gradient) -> Tensor", _bias_gradient, lambda gradient: gradient.new_empty(gradient.shape[1])
)


convert_weight = _register(
    "convert_weight(Tensor weight, ScalarType dtype, bool channels_last) -> Tensor",
    conversion.convert_weight,
    conversion.converted_like,
)
attend = _register(
    "attend(Tensor query, Tensor key, Tensor value, float scale) -> Tensor", attention.attend, attention.attended_like
)
