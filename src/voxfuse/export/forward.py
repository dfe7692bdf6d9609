"""Writes a traced graph as the body of a Python function. Every tensor in it is dense and in the default layout."""

import ast
import json
import keyword
import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from math import isfinite
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from voxfuse import ops
from voxfuse.codegen.arguments import call_order
from voxfuse.config import DTYPE_NAMES
from voxfuse.export import routines
from voxfuse.export.loops import Loop, can_compute
from voxfuse.export.sizes import scalar_text, shape_text, size_at, size_text
from voxfuse.export.tracing import Trace, is_literal
from voxfuse.graph.match.aten_ops import is_float, is_random, is_reshape, unreshaped
from voxfuse.graph.match.nodes import hint, is_tensor, named_arguments, packet, prims, product, results_of, shape, value
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import DEFAULT_ORDER, read_region, triple
from voxfuse.testing.model_file import UsageError

_INDEX_LIMIT = 2**31
_PLACEHOLDER = "ROUTINE_NAME"


class RoutineTable:
    """The C++ of every routine in the file, by number. The model's modes share those that they have in common."""

    def __init__(self) -> None:
        self._sources: list[str] = []

    def number(self, source: str) -> int:
        if source not in self._sources:
            self._sources.append(source)
        return self._sources.index(source)

    def source(self) -> str:
        names = [f"routine{index}" for index in range(len(self._sources))]
        named = [source.replace(_PLACEHOLDER, name) for source, name in zip(self._sources, names, strict=True)]
        return "\n".join([*named, routines.dispatcher(names), ""])


def _attribute(path: str) -> str:
    text = "model"
    for part in path.split("."):
        text = f"{text}.{part}" if part.isidentifier() and not keyword.iskeyword(part) else f"getattr({text}, {part!r})"
    return text


def _temporaries_in(line: str) -> list[str]:
    """The line is parsed because it also names the user's attributes and arguments, which may look the same."""
    variables = [node.id for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Name)]
    return [name for name in variables if re.fullmatch(r"t\d+", name)]


def _dense_layout(node: Node) -> Layout:
    return Layout.dense([hint(size) for size in shape(node)], DEFAULT_ORDER, DTYPE_NAMES[value(node).dtype])


class Forward:
    """The fused forward pass of one trace. Its `lines` read `model` and `inputs`, and return the result's tensors."""

    def __init__(self, trace: Trace, input_names: Sequence[str], table: RoutineTable) -> None:
        self._program, self._settings, self._table = trace.program, trace.settings, table
        self._names: dict[Node, str] = {}
        self._temporaries = (f"t{number}" for number in count())
        self.lines: list[str] = []
        graph, signature = trace.program.graph, trace.program.graph_signature
        self._specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        inputs = [node for node, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT]
        if len(inputs) != len(input_names):
            raise UsageError("export takes tensors and plain values as inputs, not lists or dicts of them")
        self._read_inputs(inputs, input_names, is_batch_free=trace.batch is not None)

        # Random operations come first and in the graph's order, so that they draw the same numbers as the model's.
        for node in filter(is_random, graph.nodes):
            self._tensor(node)
        results = [
            (spec, self._tensor(node))
            for node, spec in zip(results_of(graph), signature.output_specs, strict=True)
            if is_tensor(node)
        ]
        for spec, name in results:
            if spec.kind == OutputKind.BUFFER_MUTATION:
                self.lines.append(f"{_attribute(str(spec.target))}.copy_({name})")
            elif spec.kind != OutputKind.USER_OUTPUT:
                raise UsageError(f"export takes no model that changes {spec.target} in place")
        self.lines.append(
            f"return ({''.join(f'{name}, ' for spec, name in results if spec.kind == OutputKind.USER_OUTPUT).strip()})"
        )
        self._free_temporaries()

    def _largest_tensor(self, batch: int) -> int:
        return max(size_at(product(shape(node)), batch) for node in self._program.graph.nodes if is_tensor(node))

    def _read_inputs(self, inputs: list[Node], names: Sequence[str], is_batch_free: bool) -> None:
        first = next(index for index, node in enumerate(inputs) if is_tensor(node))
        example = hint(shape(inputs[first])[0])
        # Kernels use 32-bit offsets if the example inputs allow it, which puts a limit on the batch size.
        self._is_large = self._largest_tensor(example) >= _INDEX_LIMIT
        most = max(example, bisect_left(range(_INDEX_LIMIT), _INDEX_LIMIT, key=self._largest_tensor) - 1)
        self.batches = (1, most) if is_batch_free else (example, example)
        self.lines += [
            f"batch = _batch_of(inputs[{first}], {self.batches[0]}, {self.batches[1]})",
            f"device = inputs[{first}].device",
            "run = _runtime._extension(device).run",
        ]
        for index, (node, name) in enumerate(zip(inputs, names, strict=True)):
            if is_tensor(node):
                self._names[node] = self._checked(node, name, f"inputs[{index}]")
            else:
                self.lines.append(f'_constant("{name}", inputs[{index}], {self._specs[node].arg.value!r})')

    def _assign(self, expression: str) -> str:
        name = next(self._temporaries)
        self.lines.append(f"{name} = {expression}")
        return name

    def _checked(self, node: Node, title: str, expression: str) -> str:
        return self._assign(
            f"_dense({json.dumps(title)}, {expression}, {shape_text(shape(node))}, {value(node).dtype}, device)"
        )

    def _allocate(self, sizes: str, dtype: object) -> str:
        return self._assign(f"torch.empty({sizes}, dtype={dtype}, device=device)")

    def _run(self, source: str, tensors: Sequence[str]) -> None:
        self.lines.append(f"run({self._table.number(source)}, batch, [{', '.join(tensors)}])")

    def _state(self, node: Node, spec: InputSpec) -> str:
        target = str(spec.target)
        if is_literal(target):
            values = self._argument(self._program.constants[target].tolist())
            return self._assign(f"torch.tensor({values}, dtype={value(node).dtype}, device=device)")
        # `Module.to` moves parameters and buffers only, so a tensor in a plain attribute may still be on the CPU.
        return self._checked(
            node, target, _attribute(target) + ".to(device)" * (spec.kind == InputKind.CONSTANT_TENSOR)
        )

    def _memory(self, node: Node) -> str:
        """Returns a variable that holds the node's elements in any shape, since a kernel needs only their address."""
        base = unreshaped(node)
        return self._tensor(base if base in self._names or not can_compute(base) else node)

    def _tensor(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._produce(node)
        return self._names[node]

    def _produce(self, node: Node) -> str:
        if node.op == "placeholder":
            return self._state(node, self._specs[node])
        if packet(node) is operator.getitem and node.args[0].target is ops.run_region:  # type: ignore[union-attr]
            self._region(node.args[0])  # type: ignore[arg-type]
            return self._names[node]
        if is_reshape(node) and (
            unreshaped(node) in self._names or not can_compute(unreshaped(node)) or not is_float(node)
        ):
            return self._assign(f"{self._tensor(unreshaped(node))}.view({shape_text(shape(node))})")
        if is_float(node) and can_compute(node) and hint(product(shape(node))):
            loop = Loop(node, self._names, self._tensor)
            tensors = [*map(self._tensor, loop.tensors), self._allocate(shape_text(shape(node)), value(node).dtype)]
            self._run(routines.loop_routine(_PLACEHOLDER, node, loop, self._is_large), tensors)
            return tensors[-1]
        expression = self._stock(node)
        if not is_tensor(node):
            return self._assign(expression)
        return self._checked(node, f"the result of {node.name}", expression)

    def _region(self, node: Node) -> None:
        text, inputs, weight, operands, size, _ = named_arguments(node).values()
        tensors = [*inputs, weight, *operands]
        if any(size_text(n) != str(hint(n)) for tensor in tensors for n in shape(tensor)[1:]):
            raise UsageError("export takes no convolution whose channels or volume depend on the batch size")
        region = read_region(text)
        region = replace(region, outputs=tuple(replace(output, order=DEFAULT_ORDER) for output in region.outputs))
        input = Layout.joined(region.prologue, list(map(_dense_layout, inputs)))
        allow_tf32 = self._settings.launch.allow_tf32
        layouts = tuple(map(_dense_layout, operands))
        problem = RegionProblem(region, input, layouts, triple(size), allow_tf32, has_free_batch=True)
        samples = size_text(shape(tensors[0])[0])
        routine = routines.region_routine(_PLACEHOLDER, problem, _dense_layout(weight), samples)

        sources, weights, others = ([*map(self._memory, nodes)] for nodes in (inputs, [weight], operands))
        self.lines.append(f"# {region.convolution}")
        fixed, growing = routine.workspace_bytes
        workspace = self._allocate(f"{fixed}" + f" + {growing} * {samples}" * bool(growing), torch.uint8)
        outputs = [self._allocate(shape_text(output.shape), output.dtype) for output in value(node)]
        self._run(routine.source, [workspace, *call_order(sources, weights[0], others, outputs)])
        self._names.update({user: outputs[user.args[1]] for user in node.users})  # type: ignore[index]

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(map(self._argument, argument))}]"
        if isinstance(argument, Node):
            is_scalar = isinstance(value(argument), (int, float, torch.SymInt, torch.SymFloat))
            return scalar_text(argument) if is_scalar else self._tensor(argument)
        if isinstance(argument, float) and not isfinite(argument):
            return f'float("{argument}")'
        return "device" if isinstance(argument, torch.device) else repr(argument)

    def _stock(self, node: Node) -> str:
        arguments = list(map(self._argument, node.args))
        forms: dict[Any, Callable[[], str]] = {
            operator.getitem: lambda: "{}[{}]".format(*arguments),
            prims.convert_element_type: lambda: "{}.to({})".format(*arguments),
        }
        if packet(node) in forms:
            return forms[packet(node)]()
        if getattr(node.target, "namespace", None) != "aten":
            raise UsageError(f"export cannot write {node.target}, which is not one of PyTorch's own operators")
        keywords = {name: self._argument(argument) for name, argument in node.kwargs.items()}
        if not any(map(is_tensor, node.all_input_nodes)):
            keywords["device"] = "device"
        return f"torch.ops.{node.target}({', '.join([*arguments, *map('='.join, keywords.items())])})"

    def _free_temporaries(self) -> None:
        """Deletes each tensor after its last use, so that the allocator can reuse its memory."""
        last_uses = {name: index for index, line in enumerate(self.lines) for name in _temporaries_in(line)}
        for index in reversed(range(len(self.lines) - 2)):
            if dead := [name for name, last in last_uses.items() if last == index]:
                self.lines.insert(index + 1, f"del {', '.join(dead)}")
