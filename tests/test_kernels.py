"""Every plan must be right, not only the one that the planner likes. These tests run plans picked at random."""

from dataclasses import replace
from random import Random

import pytest
import torch
from chains import random_rank
from support import (
    DTYPES,
    TOLERANCES,
    exact_convolution,
    random_convolution,
    relative_error,
    scattered,
    seeds,
)

from voxfuse.config import DTYPE_NAMES, EMULATED_GPU, gpu_of
from voxfuse.graph.match.aten_ops import IN_PLANE
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import (
    CHANNELS_LAST,
    DEFAULT_ORDER,
    WHOLE_DEPTH,
    Convolution,
    Expr,
    Output,
    Piece,
    Prologue,
    Region,
)
from voxfuse.ops.loader import LoadedProgram
from voxfuse.planner.conv import search
from voxfuse.planner.plan import all_plans, search_plans
from voxfuse.runtime import emulator
from voxfuse.runtime.headers import with_headers

REDUCTIONS = {"Sum": torch.sum, "Mean": torch.mean, "Max": torch.amax, "Min": torch.amin}


def layout_of(tensor):
    return Layout.strided(tensor.shape, tensor.stride(), str(tensor.dtype).removeprefix("torch."), tensor.data_ptr())


def random_gpu(random, device):
    gpu = gpu_of(device)
    return replace(gpu, main_loop=random.choice([gpu.main_loop, gpu.main_loop, "mma.sync"]))


def with_random_index(random, problem):
    problem.__dict__["index"] = random.choice(["int32", "int32", "int64"])
    return problem


def run_random_plan(random, problem, inputs, weight, operands, only=None):
    gpu = random_gpu(random, weight.device)
    plan = random.choice(list(filter(only, [*all_plans(problem, gpu), *search_plans(problem, gpu)])))
    print(problem, plan, plan.schedule, sep="\n")
    outputs = [
        torch.empty_permuted(layout.shape, output.order, dtype=getattr(torch, output.dtype), device=weight.device)
        for output, layout in zip(problem.region.outputs, problem.outputs, strict=True)
    ]
    program = LoadedProgram(problem, plan, weight.device, layout_of(weight))
    program(inputs, weight, operands, [output.fill_(torch.nan) for output in outputs])
    return outputs


def random_operands(random, device, largest):
    precision = random.choice(list(TOLERANCES))
    convolution, size, output_size = random_convolution(random, largest, random_rank(random))
    input = scattered(random, (random.randint(1, 3), convolution.in_channels, *size), DTYPES[precision], device)
    weight = scattered(random, convolution.weight_shape, DTYPES[precision], device)
    return precision, convolution, input, weight, output_size


def largest_size(random, device):
    return (12, 40, 150) if device.type == "cuda" else random.choice([(6, 20, 20), (4, 5, 80)])


@seeds(on_emulator=23, on_gpu=300)
def test_convolution(device, seed):
    random = Random(seed)
    precision, convolution, input, weight, size = random_operands(random, device, largest_size(random, device))
    region = Region.plain(convolution, DTYPE_NAMES[input.dtype], random.choice([DEFAULT_ORDER, CHANNELS_LAST]))
    problem = with_random_index(random, RegionProblem(region, layout_of(input), (), size, precision != "ieee"))
    (output,) = run_random_plan(random, problem, [input], weight, [])
    assert relative_error(output, exact_convolution(convolution, input, weight, size)) < TOLERANCES[precision]


def test_the_emulator_catches_a_missing_proxy_fence(monkeypatch):
    """With little shared memory the weights are streamed: bulk copies refill the stages that ldmatrix has read."""
    input, weight, output = torch.randn(1, 64, 3, 8, 8), torch.randn(8, 64, 3, 3, 3), torch.empty(1, 8, 1, 6, 6)
    convolution = Convolution.of_weight(weight.shape, (1,), (0,), (1,), False, 1)
    problem = RegionProblem(Region.plain(convolution, "float32", DEFAULT_ORDER), layout_of(input), (), (1, 6, 6), True)
    plan, *_ = search_plans(problem, replace(EMULATED_GPU, main_loop="mma.sync", shared_bytes=32 * 1024))
    assert not plan.kernel.resident_weights
    LoadedProgram(problem, plan, input.device)([input], weight, [], [output])
    assert relative_error(output, torch.conv3d(input.double(), weight.double())) < TOLERANCES["tf32"]

    def without_the_fence(source):
        return with_headers(source).replace("if constexpr (FencesReads) fence_async_proxy();", "")

    monkeypatch.setattr(emulator, "with_headers", without_the_fence)
    monkeypatch.setattr(emulator, "_kernels", emulator._kernels.__wrapped__)
    with pytest.raises(RuntimeError, match="since its last proxy fence"):
        LoadedProgram(problem, plan, input.device)([input], weight, [], [output])


def reduce_exactly(values, output):
    if output.reduction == "Moments":
        variance, mean = torch.var_mean(values, (2, 3, 4), correction=0, keepdim=True)
        return torch.cat([mean, variance], 2)
    if output.is_store:
        return values
    for axis, window in enumerate(output.window or (0, 0, 0), 2):
        length = window or values.shape[axis]
        windows = values.split(length, axis)[: None if output.ragged else values.shape[axis] // length]
        values = torch.stack([REDUCTIONS[output.reduction](each, axis) for each in windows], axis)
    if output.statistic:
        return REDUCTIONS[output.statistic](values.abs(), (2, 3, 4), keepdim=True)
    return values


@seeds(on_emulator=18, on_gpu=200)
def test_epilogue_visitors(device, seed):
    """Adds a per-channel operand, multiplies by a full one, maybe reduces the channels, and writes two outputs."""
    random = Random(1000 + seed)
    precision, convolution, input, weight, size = random_operands(random, device, largest_size(random, device))
    samples, channels, allow_tf32 = input.shape[0], convolution.out_channels, precision != "ieee"
    shapes = [
        (random.choice([1, samples]), channels, 1, 1, 1),
        [random.choice([n, n, 1]) for n in (samples, channels, *size)],
    ]
    operands = [scattered(random, shape, random.choice([input.dtype, torch.float32]), device) for shape in shapes]
    exact = (exact_convolution(convolution, input, weight, size) + operands[0].cpu()) * operands[1].cpu()
    exprs = [
        Expr("convolution"),
        Expr("operand"),
        Expr("Add", (0, 1)),
        Expr("operand"),
        Expr("Multiply", (2, 3)),
    ]
    if convolution.out_channels <= 32 and random.random() < 0.3:
        exprs.append(Expr("channels", (4,), reduction=random.choice(list(REDUCTIONS))))
        exact = REDUCTIONS[exprs[-1].reduction](exact, 1, keepdim=True)

    store = Output(
        len(exprs) - 1, exact.shape[1], DTYPE_NAMES[input.dtype], random.choice([DEFAULT_ORDER, CHANNELS_LAST])
    )
    windows = [w for w in [(2, 2, 2), (1, 2, 4), (3, 1, 2), (4, 4, 4), WHOLE_DEPTH] if all(map(int.__le__, w, size))]
    choices = [
        store,
        replace(store, reduction=random.choice(list(REDUCTIONS)), window=random.choice(windows)),
        Output(store.expr, store.channels, "float32", reduction=random.choice([*REDUCTIONS, "Moments", "Moments"])),
    ]
    outputs = random.sample(choices, random.randint(1, 2))
    if random.random() < 0.2 and all(stride in (1, 2) for stride in convolution.stride):
        kind, window = random.choice(["Sum", "Max", "Min"]), random.choice(list(IN_PLANE.values()))
        outputs[0] = replace(store, reduction=kind, window=window, ragged=True)
    if choices[1] in outputs and seed % 2:
        tail = {"after": (Expr("input"), Expr("Abs", (0,))), "statistic": random.choice(["Sum", "Mean", "Max"])}
        outputs[outputs.index(choices[1])] = replace(choices[1], dtype="float32", order=DEFAULT_ORDER, **tail)
    region = Region(convolution, tuple(exprs), tuple(outputs))
    problem = RegionProblem(region, layout_of(input), tuple(map(layout_of, operands)), size, allow_tf32)
    results = run_random_plan(random, with_random_index(random, problem), [input], weight, operands)
    for result, output in zip(results, outputs, strict=True):
        # A sum of signed values is small, so its error is held against their size.
        scale = reduce_exactly(exact.abs(), output).norm() if output.reduction in ("Sum", "Mean") else None
        expected = reduce_exactly(exact, output)
        assert (result.cpu() - expected).norm() / (scale or expected.norm()) < 2 * TOLERANCES[precision]


@seeds(on_emulator=4, on_gpu=60)
def test_reductions_over_rows(device, seed):
    """Subtracts a reduction of each row, and scales by an operand that varies along the row."""
    random, problem = Random(1500 + seed), None
    while not (problem and any(all_plans(problem, replace(gpu_of(device), main_loop="mma.sync")))):
        precision, convolution, input, weight, size = random_operands(random, device, (4, 20, 70))
        kind, shape = random.choice(list(REDUCTIONS)), (1, random.choice([1, convolution.out_channels]), 1, 1, size[2])
        operand = scattered(random, shape, input.dtype, device)
        exprs = Expr("row", (0,), reduction=kind), Expr("Subtract", (0, 1)), Expr("operand"), Expr("Multiply", (2, 3))
        output = Output(4, convolution.out_channels, "float32", random.choice([DEFAULT_ORDER, CHANNELS_LAST]))
        region = Region(convolution, (Expr("convolution"), *exprs), (output,))
        problem = size[2] > 1 and RegionProblem(
            region, layout_of(input), (layout_of(operand),), size, precision != "ieee"
        )
    (found,) = run_random_plan(random, problem, [input], weight, [operand])
    exact = exact_convolution(convolution, input, weight, size)
    exact = (exact - REDUCTIONS[kind](exact, 4, keepdim=True)) * operand.cpu()
    assert relative_error(found, exact) < 2 * TOLERANCES[precision]


@seeds(on_emulator=3, on_gpu=40)
def test_skipping_the_depth_taps_that_meet_no_plane(device, seed):
    random = Random(1700 + seed)
    precision, convolution = random.choice(list(TOLERANCES)), None
    while not (convolution and convolution.transposed and min(convolution.stride[0], convolution.kernel[0]) > 1):
        convolution, size, output_size = random_convolution(random, (8, 10, 20))
    convolution = replace(convolution, groups=1, in_channels=random.choice([8, 16]))
    input = scattered(random, (2, convolution.in_channels, *size), DTYPES[precision], device)
    weight = scattered(random, convolution.weight_shape, DTYPES[precision], device)
    region = Region.plain(convolution, DTYPE_NAMES[input.dtype], DEFAULT_ORDER)
    problem = RegionProblem(region, layout_of(input), (), output_size, precision != "ieee")
    (output,) = run_random_plan(random, problem, [input], weight, [], only=lambda plan: plan.kernel.gemm.skips_taps)
    assert relative_error(output, exact_convolution(convolution, input, weight, output_size)) < TOLERANCES[precision]


def random_wgrad_program(random, problem, weight):
    gpu, problem = gpu_of(weight.device), with_random_index(random, problem)
    plan = random.choice([*all_plans(problem, gpu), *search_plans(problem, gpu)])
    print(problem, plan, plan.schedule, sep="\n")
    return LoadedProgram(problem, plan, weight.device, layout_of(weight))


@seeds(on_emulator=15, on_gpu=200)
def test_wgrad(device, seed):
    random = Random(2000 + seed)
    largest = (12, 40, 70) if device.type == "cuda" else (5, 10, 20)
    precision, convolution, input, weight, size = random_operands(random, device, largest)
    gradient = scattered(random, (input.shape[0], convolution.out_channels, *size), input.dtype, device)
    problem = WgradProblem.of(convolution, layout_of(input), layout_of(gradient), precision != "ieee")
    program = random_wgrad_program(random, problem, weight)

    exact_weight = weight.cpu().double().requires_grad_()
    exact_convolution(convolution, input, exact_weight, size).backward(gradient.cpu().double())
    first, second = (gradient, input) if convolution.transposed else (input, gradient)
    program([first], weight.fill_(torch.nan), [second], [])
    assert relative_error(weight, exact_weight.grad) < TOLERANCES[precision]


def random_piece(random, shape, upsampling, dtype, device, paired=False):
    """A piece, its tensors and its value. Its expressions do not keep zero, so padding that goes through them shows."""
    tensors = [scattered(random, [n // f for n, f in zip(shape, (1, 1, *upsampling), strict=True)], dtype, device)]
    exact, piece = tensors[0].cpu().double(), Piece(upsampling)
    if random.random() < 0.7:
        shapes = (random.choice([1, shape[0]]), shape[1], 1, 1, 1), (1, random.choice([1, shape[1]]), 1, 1, 1)
        tensors += [scattered(random, each, random.choice([dtype, torch.float32]), device) for each in shapes]
        exprs = (
            Expr("operand"),
            Expr("Multiply", (0, 1)),
            Expr("operand"),
            Expr("Add", (2, 3)),
            Expr("Sigmoid", (4,)),
        )
        piece = Piece(upsampling, (Expr("input"), *exprs), tuple(DTYPE_NAMES[t.dtype] for t in tensors[1:]))
        exact = torch.sigmoid(exact * tensors[1].cpu() + tensors[2].cpu())
    if paired:
        tensors.insert(1, partner := scattered(random, tensors[0].shape, dtype, device))
        later = [replace(expr, inputs=tuple(i + (i > 0) for i in expr.inputs)) for expr in piece.exprs[1:]]
        last = Expr("Subtract", (len(later) + bool(later), 1))
        exprs, dtypes = (Expr("input"), Expr("operand"), *later, last), (DTYPE_NAMES[dtype], *piece.operands)
        piece, exact = Piece(upsampling, exprs, dtypes, paired), exact - partner.cpu()
    for axis, factor in enumerate(upsampling, 2):
        exact = exact.repeat_interleave(factor, axis)
    return piece, tensors, exact


def random_prologue(random, dtype, device):
    """A prologue, its tensors and the input that they make before the padding."""
    rows, columns = (24, 72) if device.type == "cuda" else (12, 18)
    shape = [random.randint(1, 2), random.choice([8, 16, 24]), 0, random.choice([6, rows]), random.choice([6, columns])]
    shape[2], parts = random.choice([1, 4, 6]), []
    axis = random.choice([1, 2][: shape[2]])
    for _ in range(random.randint(1, 3)):
        shape[axis] = random.choice([8, 16, 32] if axis == 1 else [2, 4])
        upsampling = (min(shape[2], random.choice([1, 1, 2])), random.choice([1, 1, 2, 3]), random.choice([1, 1, 2, 3]))
        parts.append(random_piece(random, shape, upsampling, dtype, device, random.random() < 0.2))
    pieces, tensors, values = zip(*parts, strict=True)
    edges = tuple(random.choice(["Zeros", "Zeros", "Replicate", "Reflect"]) for _ in range(3))
    return Prologue(pieces, axis, edges), [tensor for each in tensors for tensor in each], torch.cat(values, axis)


@seeds(on_emulator=5, on_gpu=100)
def test_prologues(device, seed):
    """Forward, and in the weight gradient."""
    random = Random(3000 + seed)
    precision = random.choice(list(TOLERANCES))
    dtype, allow_tf32 = DTYPES[precision], precision != "ieee"
    prologue, tensors, exact = random_prologue(random, dtype, device)
    channels, befores = exact.shape[1], [random.randint(0, min(2, n - 1)) for n in exact.shape[2:]]
    for axis, (edge, before) in enumerate(zip(prologue.edges, befores, strict=True)):
        amounts = [0, 0] * (2 - axis) + [before, random.randint(0, exact.shape[2 + axis] > 1)] + [0, 0] * axis
        exact = torch.nn.functional.pad(exact, amounts, edge.lower().replace("zeros", "constant"))

    groups = random.choice([1, 1, 1, channels])
    kernel, stride = [random.randint(1, min(3, n)) for n in exact.shape[2:]], [random.choice([1, 1, 2]) for _ in "dhw"]
    outputs = channels if groups > 1 else random.choice([3, 16])
    weight = scattered(random, (outputs, channels // groups, *kernel), dtype, device)
    convolution = Convolution.of_weight(weight.shape, stride, befores, (1,), False, groups)
    exact_weight = weight.cpu().double().requires_grad_()
    expected = torch.conv3d(exact, exact_weight, stride=stride, groups=groups)
    input = Layout.joined(prologue, list(map(layout_of, tensors)))

    region = replace(Region.plain(convolution, input.dtype, CHANNELS_LAST), prologue=prologue)
    problem = with_random_index(random, RegionProblem(region, input, (), tuple(expected.shape[2:]), allow_tf32))
    (output,) = run_random_plan(random, problem, tensors, weight, [])
    assert relative_error(output, expected.detach()) < TOLERANCES[precision]

    gradient = scattered(random, expected.shape, dtype, device)
    expected.backward(gradient.cpu().double())
    program = random_wgrad_program(random, WgradProblem(convolution, input, layout_of(gradient), allow_tf32), weight)
    program(tensors, weight.fill_(torch.nan), [gradient], [])
    assert relative_error(weight, exact_weight.grad) < TOLERANCES[precision]


@seeds(on_emulator=2, on_gpu=30)
def test_weights_stream_beside_pieces_that_load_through_registers(device, seed):
    """Each thread starts its part of the weights once, in whichever piece it loads first."""
    random = Random(3500 + seed)
    parts = [random_piece(random, [1, n, 3, 6, 10], (1, 1, 1), torch.float32, device, False) for n in (8, 40, 16)]
    pieces, tensors, values = zip(*parts, strict=True)
    prologue, tensors = Prologue(pieces, 1), [tensor for each in tensors for tensor in each]
    weight = scattered(random, (64, 64, 3, 3, 3), torch.float32, device)
    convolution = Convolution.of_weight(weight.shape, (1,), (0,), (1,), False, 1)
    region = replace(Region.plain(convolution, "float32", CHANNELS_LAST), prologue=prologue)
    problem = RegionProblem(region, Layout.joined(prologue, list(map(layout_of, tensors))), (), (1, 4, 8), True)
    (output,) = run_random_plan(random, problem, tensors, weight, [], lambda plan: not plan.kernel.resident_weights)
    assert relative_error(output, torch.conv3d(torch.cat(values, 1), weight.cpu().double())) < TOLERANCES["tf32"]


@seeds(on_emulator=4, on_gpu=60)
def test_a_prologue_of_the_gradient_in_wgrad(device, seed):
    random = Random(3500 + seed)
    precision = random.choice(list(TOLERANCES))
    largest = (12, 40, 70) if device.type == "cuda" else (5, 10, 20)
    convolution, size, output_size = random_convolution(random, largest, random_rank(random))
    if convolution.transposed:
        convolution, size = convolution.adjoint(), output_size
    convolution = replace(convolution, out_channels=random.choice([8, 16]) * convolution.groups)
    input = scattered(random, (random.randint(1, 3), convolution.in_channels, *size), DTYPES[precision], device)
    weight = scattered(random, convolution.weight_shape, input.dtype, device)
    exact_weight = weight.cpu().double().requires_grad_()
    output = torch.convolution(
        input.cpu().double(), exact_weight, None, *convolution.arguments[:4], [0] * 3, convolution.groups
    )
    piece, tensors, exact = random_piece(random, output.shape, (1, 1, 1), input.dtype, device, paired=seed % 2 == 0)
    output.backward(exact)
    gradient = Layout.joined(Prologue((piece,)), list(map(layout_of, tensors)))
    problem = WgradProblem(convolution, layout_of(input), gradient, precision != "ieee")
    random_wgrad_program(random, problem, weight)([input], weight.fill_(torch.nan), tensors, [])
    assert relative_error(weight, exact_weight.grad) < TOLERANCES[precision]


@pytest.mark.parametrize("transposed", [False, True])
def test_every_orientation_of_an_image(device, transposed):
    """The epilogue has an operand for each sample, which varies in space once samples are rows, and a pool."""
    input, weight = torch.randn(3, 8, 1, 6, 9, device=device), torch.randn(8, 8, 1, 3, 2, device=device)
    convolution = Convolution.of_weight(weight.shape, (1, 2, 1), (0, 1, 0), (1,), transposed, 1)
    size, scales = convolution.output_size(input.shape[2:]), torch.randn(3, 8, 1, 1, 1, device=device)
    exact_weight = weight.cpu().double().requires_grad_()
    exact, gradient = exact_convolution(convolution, input, exact_weight, size), torch.randn(3, 8, *size, device=device)
    exact.backward(gradient.cpu().double())

    output = Output(2, 8, "float32", reduction="Max", window=(1, 2, 2))
    region = Region(convolution, (Expr("convolution"), Expr("operand"), Expr("Multiply", (0, 1))), (output,))
    forward = RegionProblem(region, layout_of(input), (layout_of(scales),), size, False)
    wgrad = WgradProblem.of(convolution, layout_of(input), layout_of(gradient), False)
    for problem, orientations in ((forward, 3), (wgrad, 2)):
        plans = {plan.config.orientation: plan for plan in search_plans(problem, gpu_of(device))}
        assert len(plans) == orientations
        for plan in plans.values():
            program = LoadedProgram(problem, plan, device)
            if problem is forward:
                result = torch.full(problem.outputs[0].shape, torch.nan, device=device)
                program([input], weight, [scales], [result])
                assert relative_error(result, reduce_exactly(exact.detach() * scales.cpu(), output)) < 1e-5
            else:
                result, (first, second) = (
                    torch.full_like(weight, torch.nan),
                    (input, gradient)[:: -1 if transposed else 1],
                )
                program([first], result, [second], [])
                assert relative_error(result, exact_weight.grad) < 1e-5


def uses_winograd(plan):
    return plan.kernel.gemm.winograd


@pytest.fixture
def narrow_winograd(monkeypatch):
    """Layers as wide as those that the planner offers it for would take the emulator minutes."""
    monkeypatch.setattr(search, "_WINOGRAD_CHANNELS", 8)


@seeds(on_emulator=5, on_gpu=60)
def test_winograd(device, seed, narrow_winograd):
    """A forward pass reads a prologue, and a transposed convolution stands for dgrad. Both add an operand."""
    random = Random(4000 + seed)
    precision, transposed = random.choice(["float16", "bfloat16"]), seed % 3 == 2
    prologue, tensors, exact = random_prologue(random, DTYPES[precision], device)
    prologue = replace(prologue, edges=("Zeros",) * 3) if transposed or exact.shape[2] < 3 else prologue
    tensors = [tensor.clone(memory_format=torch.channels_last_3d) for tensor in tensors]
    input, outputs = Layout.joined(prologue, list(map(layout_of, tensors))), random.choice([8, 24, 40])
    kernel, padding = (3, *random.choices([1, 3], k=2)), random.choice([1, 2] if exact.shape[2] > 3 else [2])
    shape = (exact.shape[1], outputs) if transposed else (outputs, exact.shape[1])
    weight = scattered(random, (*shape, *kernel), DTYPES[precision], device)
    padding = 2 - padding if transposed else padding
    convolution = Convolution.of_weight(weight.shape, (1,), (padding, 0, 0), (1,), transposed, 1)
    if transposed:
        expected = torch.conv_transpose3d(exact, weight.cpu().double(), padding=(padding, 0, 0))
    else:
        mode = prologue.edges[0].lower().replace("zeros", "constant")
        expected = torch.conv3d(torch.nn.functional.pad(exact, [0] * 4 + [padding] * 2, mode), weight.cpu().double())
    operand = scattered(random, expected.shape, DTYPES[precision], device)
    region = replace(Region.plain(convolution, precision, CHANNELS_LAST, has_bias=True), prologue=prologue)
    problem = RegionProblem(region, input, (layout_of(operand),), tuple(expected.shape[2:]), True)
    (output,) = run_random_plan(random, problem, tensors, weight, [operand], uses_winograd)
    assert relative_error(output, expected + operand.cpu()) < TOLERANCES[precision]


def test_winograd_keeps_large_values_finite_and_earlier_planes_apart_from_later_ones(device, narrow_winograd):
    input = torch.full((1, 8, 8, 3, 3), 6e4, device=device).half().contiguous(memory_format=torch.channels_last_3d)
    input[:, :, 1], input[:, :, 5] = -6e4, torch.nan
    weight = torch.full((8, 8, 3, 1, 1), 2**-6, device=device).half()
    convolution = Convolution.of_weight(weight.shape, (1,), (0,), (1,), False, 1)
    problem = RegionProblem(Region.plain(convolution, "float16", CHANNELS_LAST), layout_of(input), (), (6, 3, 3), True)
    (output,) = run_random_plan(Random(0), problem, [input], weight, [], uses_winograd)
    expected = torch.conv3d(input.cpu().double(), weight.cpu().double())
    torch.testing.assert_close(output.cpu().double(), expected, rtol=1e-3, atol=0, equal_nan=True)


@seeds(on_emulator=3, on_gpu=30)
def test_operands_in_shared_memory(device, seed):
    """One of the two differs from sample to sample, and the last block has fewer channels than the others."""
    random = Random(6000 + seed)
    precision, channels = random.choice(["tf32", "bfloat16"]), random.choice([64, 96, 120])
    input, weight = (
        scattered(random, (n, 96, *size), DTYPES[precision], device)
        for n, size in [(3, (2, 5, 9)), (channels, (1, 1, 1))]
    )
    operands = [
        scattered(random, (n, channels, 1, 1, 1), dtype, device) for n, dtype in [(3, torch.float32), (1, input.dtype)]
    ]
    exprs = Expr("convolution"), Expr("operand"), Expr("Multiply", (0, 1)), Expr("operand"), Expr("Add", (2, 3))
    output = Output(4, channels, "float32", random.choice([DEFAULT_ORDER, CHANNELS_LAST]))
    region = Region(Convolution.of_weight(weight.shape, (1,), (0,), (1,), False, 1), exprs, (output,))
    problem = RegionProblem(region, layout_of(input), tuple(map(layout_of, operands)), (2, 5, 9), True)
    (result,) = run_random_plan(
        random, problem, [input], weight, operands, lambda plan: plan.kernel.visitors[0].kind == "SharedOperand"
    )
    exact = torch.conv3d(input.cpu().double(), weight.cpu().double()) * operands[0].cpu() + operands[1].cpu()
    assert relative_error(result, exact) < TOLERANCES[precision]
