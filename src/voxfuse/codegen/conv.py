"""The program of a region: pack the weights, convolve with the epilogue, then merge any statistics."""

import math
from dataclasses import asdict

from voxfuse.codegen.cpp import CPP_TYPES, block, expr_lines, translation_unit
from voxfuse.codegen.program import FIRST_SCRATCH, Program, entry_point, ring_members, sizes_of, struct
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Output
from voxfuse.planner.arch import WARPGROUP
from voxfuse.planner.conv.epilogue import Port
from voxfuse.planner.conv.kernel import ConvKernel
from voxfuse.planner.plan import Plan
from voxfuse.planner.tile import CELL_BYTES, ceil_div
from voxfuse.runtime.launch import Launch

_MAIN_LOOPS = {"wgmma": "WgmmaLoop", "mma.sync": "MmaSyncLoop"}
_PORT_HEADERS = {"StagedStore": "staged_store", "Pool": "pool", "Summarise": "statistics"}
_FORMS = {
    "operand": "operand{operand}.read(place)",
    "constant": "scalar({constant})",
    "channels": "over_channels<{reduction}>(place, {inputs})",
}


def _statistic(output: Output) -> str:
    return "Moments" if output.reduction == "Moments" else f"Total<{output.reduction}>"


def _port_type(port: Port, output: Output | None) -> str:
    element, channels = CPP_TYPES[port.dtype], "G::kThreadChannels" if port.wide else "1"
    runs = f"{port.run_columns}, {port.run_channels}"
    if output is None:
        arguments = f"{element}, {channels}" + f", {runs}" * (port.kind == "VolumeOperand")
    elif output.window:
        window = ", ".join(map(str, (*output.window, output.ragged))).lower()
        arguments = f"{element}, {output.reduction}, {channels}, {window}"
    elif output.is_statistic:
        arguments = f"{_statistic(output)}, {channels}"
    else:
        arguments = f"{element}, {str(port.whole_rows).lower() if port.kind == 'StagedStore' else runs}"
    return f"{port.kind}<G, {arguments}>"


def _epilogue(kernel: ConvKernel, slots: list[int]) -> str:
    region = kernel.region
    operands = len(kernel.ports) - len(region.outputs)
    names = [f"operand{i}" for i in range(operands)] + [f"output{i}" for i in range(len(region.outputs))]
    types = list(map(_port_type, kernel.ports, [None] * operands + [*region.outputs]))

    def writes(step: int) -> list[str]:
        return [f"output{i}.write(place, v{step});" for i, output in enumerate(region.outputs) if output.expr == step]

    body = writes(0)
    for step, line in enumerate(expr_lines(region.exprs, _FORMS, "each<{operation}>({inputs})"), 1):
        body += [line, *writes(step)]

    initialisers = ", ".join(f"{name}{{{{tensors[{slot}]}}}}" for name, slot in zip(names, slots, strict=True))
    scratch = ", ".join(f"decltype({name})::kScratchBytes" for name in names[operands:])
    members = [
        *(f"{port} {name};" for port, name in zip(types, names, strict=True)),
        f"static constexpr int kScratchBytes = largest({scratch});\n",
        f"VF_DEVICE explicit Epilogue(const Tensor* tensors) : {initialisers} {{}}\n",
        "template <class Visit>",
        f"VF_DEVICE void for_each_port(const Visit& visit) {{ {', '.join(f'visit({name})' for name in names)}; }}\n",
        block("VF_DEVICE void apply(const Place<G>& place, const Place<G>::Values& v0)", body),
    ]
    return block("struct Epilogue", members, "};")


def _config(kernel: ConvKernel) -> str:
    convolution, product = kernel.region.convolution, kernel.product
    members = {
        "input": kernel.tile,
        "depth": product.depth,
        "groups": convolution.groups,
        "group_inputs": convolution.group_inputs,
        "group_outputs": convolution.group_outputs,
        "bundled_groups": product.bundled_groups,
        "block_channels": product.block_channels,
        **asdict(kernel.arrangement),
        "resident_weights": kernel.resident_weights,
        "packs_own_weights": kernel.packs_own_weights,
        **ring_members(kernel.stages, kernel.load_teams, kernel.registers, kernel.shared_bytes),
    }
    return struct("Config", members)


def region_program(problem: RegionProblem, plan: Plan[ConvKernel], weight: Layout, name: str = "region") -> Program:
    """The caller's tensors are the input, the weight, the operands, the outputs and the rest of the prologue's."""
    kernel, schedule = plan.kernel, plan.schedule
    consumers, outputs = kernel.arrangement.consumers, kernel.region.outputs
    input, *further = problem.input.tensors
    statistics = [index for index, output in enumerate(outputs) if output.is_statistic]
    first_operand = FIRST_SCRATCH + 1 + len(statistics)
    slots = list(range(first_operand, first_operand + len(kernel.ports)))

    pack = Launch(
        f"{name}_pack", ceil_div(kernel.packed_bytes // kernel.tile.terms // CELL_BYTES, WARPGROUP), WARPGROUP
    )
    blocks = kernel.product.parts * schedule.workers
    convolve = Launch(f"{name}_convolve", blocks, (consumers + 1) * WARPGROUP, kernel.shared_bytes)
    calls = {} if kernel.packs_own_weights else {pack: "pack_weights<G>(arguments)"}
    calls[convolve] = f"convolve<G, {_MAIN_LOOPS[kernel.main_loop]}, Epilogue>(arguments)"

    # The port of a statistic writes summaries into the workspace, and one more launch merges them.
    scratch, workspace_bytes, merges = [(0, (0, 0, 0, 0, 0))], kernel.packed_bytes, []
    summaries = math.prod(schedule.tiles) * consumers * 4
    for index in statistics:
        output, port = outputs[index], len(problem.operands) + index
        results, slots[port] = slots[port], FIRST_SCRATCH + len(scratch)
        scratch.append((workspace_bytes, (output.channels * summaries, summaries, 1, 0, 0)))
        workspace_bytes += problem.samples * output.channels * summaries * CELL_BYTES
        tensors = f"arguments.tensors[{slots[port]}], arguments.tensors[{results}]"
        merges.append(f"merge_summaries<{_statistic(output)}, {output.channels}>(arguments.sizes, {tensors})")
    if merges:
        warps = problem.samples * max(outputs[index].channels for index in statistics)
        calls[Launch(f"{name}_merge", ceil_div(warps, 4), WARPGROUP)] = "; ".join(merges)

    headers = {"operations", *(_PORT_HEADERS.get(port.kind, "access") for port in kernel.ports)}
    definitions = [
        _config(kernel),
        f"using G = Geometry<Config>;\nusing Tensors = Arguments<{first_operand + len(kernel.ports) + len(further)}>;",
        _epilogue(kernel, slots),
        "\n".join(entry_point(launch, call) for launch, call in calls.items()),
    ]
    source = translation_unit(
        name, ["convolve", *sorted(headers), *["reductions"] * kernel.region.reduces_channels], definitions
    )
    sizes = sizes_of(problem.input, problem.size, schedule)
    offsets, scratch_strides = zip(*scratch, strict=True)
    strides = (input.strides, weight.strides, *scratch_strides)
    strides += tuple(layout.strides for layout in (*problem.operands, *problem.outputs, *further))
    return Program(source, tuple(calls), sizes, strides, offsets, workspace_bytes)
