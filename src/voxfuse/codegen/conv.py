"""Generates a region's program, which packs the weights, convolves with the epilogue, and merges any statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from voxfuse.codegen.arguments import TensorArgument, index_members, size_arguments, tensor_arguments, tensor_indices
from voxfuse.codegen.cpp import CPP_TYPES, block, expr_lines, translation_unit
from voxfuse.codegen.program import Program, entry_point, pipeline_members, struct
from voxfuse.ir.layout import Layout
from voxfuse.ir.orientation import turned, turned_weight
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Output
from voxfuse.planner.arch import WARPGROUP
from voxfuse.planner.conv.epilogue import Visitor
from voxfuse.planner.conv.kernel import ConvKernel
from voxfuse.planner.plan import Plan
from voxfuse.planner.tile import CELL_BYTES, ceil_div
from voxfuse.runtime.launch import Launch

_MAIN_LOOPS = {"wgmma": "WgmmaLoop", "mma.sync": "MmaSyncLoop"}
_VISITOR_HEADERS = {
    "BufferedStore": "buffered_store",
    "SharedOperand": "shared_operand",
    "Pool": "pool",
    "VolumeReduction": "statistics",
}
_PAIRED_STATISTICS = {"Moments": "Welford", "Softmax": "OnlineSoftmax"}
_POINTWISE = "each<{operation}>({inputs})"
_FORMS = {
    "operand": "operand{operand}.read(place)",
    "constant": "scalar({constant})",
    "channels": "over_channels<{reduction}>(place, {inputs})",
    "row": "Rows::reduce<{reduction}>(place, {inputs})",
}


def _statistic(output: Output) -> str:
    return _PAIRED_STATISTICS.get(output.reduction, f"Total<{output.statistic or output.reduction}>")


def _visitor_type(visitor: Visitor, output: Output | None, scratch_offset: int) -> str:
    element, channels = CPP_TYPES[visitor.dtype], "G::kThreadChannels" if visitor.per_channel else "1"
    runs = f"{visitor.run_columns}, {visitor.run_channels}"
    if visitor.kind == "SharedOperand":
        arguments = f"{element}, {scratch_offset}"
    elif output is None:
        fetching = f", {runs}, {str(visitor.whole_lines).lower()}"
        arguments = f"{element}, {channels}" + fetching * (visitor.kind == "VolumeOperand")
    elif output.window:
        window = ", ".join(map(str, (*output.window, output.ragged))).lower()
        sink = f"PoolReduction<G, {_statistic(output)}" if output.statistic else f"PoolStore<G, {element}"
        taken = "1" if output.reduces_channels and output.channels == 1 else channels
        arguments = f"{sink}, {taken}>, {output.reduction}, {channels}, {window}"
    elif output.is_statistic:
        arguments = f"{_statistic(output)}, {channels}"
    else:
        arguments = f"{element}, {str(visitor.whole_rows).lower() if visitor.kind == 'BufferedStore' else runs}"
    return f"{visitor.kind}<G, {arguments}>"


def _write(index: int, output: Output) -> str:
    call = f"output{index}.write(place, v{output.expr}"
    if not output.window:
        return f"{call});"
    body = list(expr_lines(output.after, _FORMS, _POINTWISE, output.first_operand))
    return block(f"{call}, [&](const auto& v0) VF_INLINE", [*body, f"return v{len(body)};"], "});")


def _epilogue(kernel: ConvKernel, indices: Mapping[str, int]) -> str:
    """Returns the struct that holds the epilogue's visitors, and whose `apply` computes its expressions."""
    region = kernel.region
    operands = len(kernel.visitors) - len(region.outputs)
    names = [f"operand{i}" for i in range(operands)] + [f"output{i}" for i in range(len(region.outputs))]
    types = list(map(_visitor_type, kernel.visitors, [None] * operands + [*region.outputs], kernel.scratch_offsets))

    def writes(expr: int) -> list[str]:
        return [_write(i, output) for i, output in enumerate(region.outputs) if output.expr == expr]

    body = writes(0)
    for expr, line in enumerate(expr_lines(region.exprs, _FORMS, _POINTWISE), 1):
        body += [line, *writes(expr)]

    # The visitor of a statistic writes its states into the workspace, and leaves the output to a later launch.
    targets = [indices.get(f"{name}_states", indices[name]) for name in names]
    initialisers = ", ".join(f"{name}{{{{tensors[{index}]}}}}" for name, index in zip(names, targets, strict=True))
    scratch = ", ".join(f"decltype({name})::kScratchBytes" for name in names[operands:])
    scratch = " + ".join([f"largest({scratch})", *(f"decltype({name})::kScratchBytes" for name in names[:operands])])
    rows = [f"using Rows = RowReducer<G, G::kConsumers * ({scratch})>;"] * region.reduces_rows
    members = [
        *(f"{visitor} {name};" for visitor, name in zip(types, names, strict=True)),
        *rows,
        f"static constexpr int kScratchBytes = {scratch}{' + Rows::kScratchBytes' * len(rows)};\n",
        f"VF_DEVICE explicit Epilogue(const Tensor* tensors) : {initialisers} {{}}\n",
        "template <class Visit>",
        f"VF_DEVICE void for_each_visitor(const Visit& visit) {{ {', '.join(f'visit({name})' for name in names)}; }}\n",
        block("VF_DEVICE void apply(const Place<G>& place, const Place<G>::Values& v0)", body),
    ]
    return block("struct Epilogue", members, "};")


def _config(kernel: ConvKernel, tensors: Sequence[TensorArgument]) -> str:
    convolution, gemm = kernel.region.convolution, kernel.gemm
    members = {
        "input": kernel.tile,
        "depth": gemm.depth,
        "groups": convolution.groups,
        "group_inputs": convolution.group_inputs,
        "group_outputs": convolution.group_outputs,
        "merged_groups": gemm.merged_groups,
        "block_channels": gemm.block_channels,
        "winograd": gemm.winograd,
        **asdict(kernel.arrangement),
        "resident_weights": kernel.resident_weights,
        "packs_own_weights": kernel.packs_own_weights,
        **pipeline_members(kernel.stages, kernel.producers, kernel.registers, kernel.shared_bytes),
    }
    hidden = {"hidden": convolution.hidden} if convolution.hidden else {}
    geometry = f"using G = {'Hidden' * bool(hidden)}Geometry<Config>;\nusing Tensors = Arguments<{len(tensors)}>;"
    return f"{struct('Config', members | hidden | index_members(tensors))}\n\n{geometry}"


def _workspace(problem: RegionProblem, plan: Plan[ConvKernel]) -> tuple[list[TensorArgument], int]:
    """Returns the tensors in the workspace, and its size. Packed weights come first, then the statistics' states."""
    tensors, size = [TensorArgument("workspace", (0, 0, 0, 0, 0), 0)], plan.kernel.packed_bytes
    states = math.prod(plan.schedule.tiles) * plan.kernel.arrangement.consumers * 4
    for index, output in enumerate(problem.region.outputs):
        if output.is_statistic:
            tensors.append(TensorArgument(f"output{index}_states", (output.channels * states, states, 1, 0, 0), size))
            size += problem.samples * output.channels * states * CELL_BYTES
    return tensors, size


def _merge(output: Output, name: str, indices: Mapping[str, int]) -> str:
    tensors = ", ".join(f"arguments.tensors[{indices[each]}]" for each in (f"{name}_states", name))
    return f"merge_states<{_statistic(output)}, {output.channels}>(arguments.sizes, {tensors})"


def _main_launch(name: str, plan: Plan[ConvKernel]) -> Launch:
    kernel = plan.kernel
    threads = (kernel.producers.warpgroups + kernel.arrangement.consumers) * WARPGROUP
    return Launch(name, kernel.gemm.n_tiles * plan.schedule.persistent_blocks, threads, kernel.shared_bytes)


def _products_program(problem: RegionProblem, plan: Plan[ConvKernel], weight: Layout, split_k_warps: int) -> Program:
    """Generates the program that computes a hidden layer's products as split-K partials, and then adds them up."""
    count = problem.region.outputs[0].channels
    partials = TensorArgument("workspace", (count, 0, 0, 0, 0), 0)
    tensors = tensor_arguments(problem.input, weight, [partials], (), problem.outputs)
    output = f"arguments.tensors[{tensor_indices(tensors)['output0']}]"
    reduce = Launch("products_reduce", ceil_div(4 * count, WARPGROUP), WARPGROUP)
    calls = {
        _main_launch("products_multiply", plan): "hidden_products<G>(arguments)",
        reduce: f"reduce_products<G>(arguments, {output})",
    }
    definitions = [_config(plan.kernel, tensors), "\n".join(entry_point(*each) for each in calls.items())]
    source = translation_unit("products", ["conv/hidden_products", "common/operations"], definitions)
    workspace_bytes = plan.schedule.persistent_blocks * split_k_warps * problem.outputs[0].bytes
    sizes = size_arguments(problem.input, problem.size, plan.schedule)
    return Program(source, tuple(calls), sizes, tensors, workspace_bytes)


def region_program(problem: RegionProblem, plan: Plan[ConvKernel], weight: Layout, name: str = "region") -> Program:
    """Generates a region's program. `name` is its namespace, and the start of each kernel's name."""
    kernel, schedule = plan.kernel, plan.schedule
    problem, weight = turned(problem, plan.config.orientation), turned_weight(weight, plan.config.orientation)
    if (hidden := kernel.gemm.hidden) and hidden.layer.products:
        return _products_program(problem, plan, weight, hidden.split_k_warps(kernel.arrangement.consumers))
    in_workspace, workspace_bytes = _workspace(problem, plan)
    tensors = tensor_arguments(problem.input, weight, in_workspace, problem.operands, problem.outputs)
    indices, calls = tensor_indices(tensors), {}

    if not kernel.packs_own_weights:
        cells = kernel.packed_bytes // kernel.tile.tf32_parts // CELL_BYTES
        calls[Launch(f"{name}_pack", ceil_div(cells, WARPGROUP), WARPGROUP)] = "pack_weights<G>(arguments)"
    main_loop = "HiddenLoop" if hidden else _MAIN_LOOPS[kernel.main_loop]
    calls[_main_launch(f"{name}_convolve", plan)] = f"convolve<G, {main_loop}, Epilogue>(arguments)"
    if statistics := {f"output{i}": output for i, output in enumerate(kernel.region.outputs) if output.is_statistic}:
        warps = problem.samples * max(output.channels for output in statistics.values())
        merges = [_merge(output, output_name, indices) for output_name, output in statistics.items()]
        calls[Launch(f"{name}_merge", ceil_div(warps, 4), WARPGROUP)] = "; ".join(merges)

    headers = {_VISITOR_HEADERS.get(visitor.kind, "access") for visitor in kernel.visitors}
    headers.update(["statistics"] * bool(statistics))
    headers.update(["reductions"] * kernel.region.reduces_channels, ["rows"] * kernel.region.reduces_rows)
    definitions = [
        _config(kernel, tensors),
        _epilogue(kernel, indices),
        "\n".join(entry_point(launch, call) for launch, call in calls.items()),
    ]
    includes = ["conv/kernel", "common/operations", *(f"epilogue/{header}" for header in sorted(headers))]
    includes += ["conv/winograd"] * kernel.gemm.winograd + ["conv/hidden"] * bool(hidden)
    sizes = size_arguments(problem.input, problem.size, schedule)
    return Program(translation_unit(name, includes, definitions), tuple(calls), sizes, tensors, workspace_bytes)
