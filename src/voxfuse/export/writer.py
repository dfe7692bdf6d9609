"""Puts the parts of an exported file together.

The user's code comes first, and keeps all its names. `ModelNew` extends the user's `Model`. Our code follows inside one
function, with its own imports and even its own builtins, so that neither side can replace a name of the other.
"""

import ast
import builtins
import copy
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from textwrap import indent, wrap

import torch
from torch import Tensor, nn
from torch.fx import Node

from voxfuse._compat.eager import tree_unflatten
from voxfuse.export import standalone
from voxfuse.export.forward import Forward, RoutineTable
from voxfuse.export.pruning import with_used_headers
from voxfuse.export.tracing import Trace, trace
from voxfuse.export.user_source import carried_over, names_in, unused
from voxfuse.graph.match.nodes import is_tensor, results_of
from voxfuse.graph.report import Decision
from voxfuse.runtime.headers import KERNELS
from voxfuse.testing.accuracy import without_dropout
from voxfuse.testing.inputs import cast_to
from voxfuse.testing.model_file import ModelFile, UsageError

PRECISIONS = {
    "tf32": "TF32: float32 operands of a convolution are rounded to 11 bits, and summed in float32. "
    "A convolution with one input or one output channel in a group keeps float32 accuracy.",
    "fp32": "float32 accuracy: each float32 product of a convolution is the sum of three TF32 products.",
    "fp16": "float16: cast the model and its inputs to torch.float16. Convolutions are summed in float32.",
    "bf16": "bfloat16: cast the model and its inputs to torch.bfloat16. Convolutions are summed in float32.",
}
# At these precisions the model and its inputs are cast before they are traced, as KernelBench's harness casts them.
_CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Export:
    text: str
    decisions: list[Decision]
    siblings: list[str]  # The exported file imports these modules, which lie beside the model file.


class _Code(str):
    """A piece of source code, which `repr` writes without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _input_names(model: nn.Module, inputs: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[:inputs] + [unused(f"input{index}", names) for index in range(len(names), inputs)]


def _results_text(traced: Trace) -> str:
    """Returns an expression that puts the tensors in `outputs` back into the model's lists, tuples and dicts."""
    results, tensors = results_of(traced.program.graph)[-len(traced.program.graph_signature.user_outputs) :], count()
    if any(isinstance(result, Node) and not is_tensor(result) for result in results):
        raise UsageError("export takes no model that returns a size")
    leaves = [_Code(f"outputs[{next(tensors)}]") if is_tensor(result) else result for result in results]
    text = repr(tree_unflatten(leaves, traced.program.call_spec.out_spec))
    if any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(text))):
        raise UsageError(f"export takes results in plain lists, tuples and dicts, not {text}")
    return text


def _runtime_body(functions: Sequence[str], cast: torch.dtype | None) -> str:
    """Returns the body of the function that holds all our Python. It imports each builtin that it uses."""
    support = inspect.getsource(standalone).split('"""', 2)[2].strip()
    support = re.sub(r"  # noqa.*", "", re.sub(r"# In an exported file these(.+\n)+\n", "", support))
    ending = f"_runtime.forward, _runtime._CAST_TO = _forward, {cast}\nreturn _runtime"
    code = "\n\n".join([*functions, support, ending]).replace("\n\n\n", "\n\n")
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)} & vars(builtins).keys()
    imports = indent("\n".join(wrap(", ".join(sorted(used)), 108)), "    ")
    docstring = '"""Holds the code behind ModelNew in a scope of its own, apart from the names of the code above."""'
    return f"{docstring}\nfrom builtins import (\n{imports}\n)\n\n{code}"


def _added_code(file: ModelFile, arguments: Sequence[str], runtime_body: str, cuda: str) -> list[str]:
    """Returns what follows the user's code: ModelNew, and four globals with names that are free."""
    taken = names_in(file) | set(arguments)
    runtime, make_runtime, binding_name, cuda_name = (
        unused(name, taken) for name in ("_voxfuse", "_make_voxfuse", "_BINDING_SOURCE", "_CUDA_SOURCE")
    )
    parameters = ", ".join([unused("self", arguments), *arguments])
    binding = (KERNELS / "export/binding.cpp").read_text(encoding="utf-8")
    body = indent(runtime_body, "    ")
    return [
        f"class ModelNew(Model):\n    def forward({parameters}):\n        return {runtime}.forward({parameters})",
        f"def {make_runtime}(_stock_forward, _BINDING_SOURCE, _CUDA_SOURCE):\n{body}",
        f"{binding_name} = r'''\n{binding}'''\n\n{cuda_name} = r'''\n{cuda}'''",
        f"{runtime} = {make_runtime}(Model.forward, {binding_name}, {cuda_name})",
    ]


def _require_extendable(file: ModelFile, model: nn.Module) -> None:
    """ModelNew can replace `forward` only if Model is a class whose instances get `forward` from it."""
    if not inspect.isclass(file.defined("Model")):
        raise UsageError(f"{file.path}: export needs Model to be a class")
    if "forward" in vars(model):
        raise UsageError(f"{file.path}: export needs `forward` to be a method of Model, not set on the instance")


def _header(
    file: ModelFile, decisions: Sequence[Decision], precision: str, batches: tuple[int, int], siblings: Sequence[str]
) -> str:
    sizes = f"a batch of {batches[0]}" if batches[0] == batches[1] else "batches of {} to {}".format(*batches)
    paragraphs = [
        f"Exported by voxfuse from {file.path.name!a}, for the shapes of get_inputs() and {sizes}.",
        f"Precision: {PRECISIONS[precision]}",
        "The first call builds the kernels with nvcc: wgmma for Hopper, mma.sync for other GPUs from sm_80 on. "
        "Backward recomputes through the stock operations.",
    ]
    if siblings:
        paragraphs.append(f"This file imports {', '.join(siblings)} from the model's folder. Keep them importable.")
    lines = [line for paragraph in paragraphs for line in (*wrap(paragraph, 116), "")]
    # Routines are planned again for a free batch and the default layout, so each names its kernel in its own source.
    lines += [line for decision in decisions for line in str(replace(decision, plan=None)).splitlines()]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _in_each_mode(model: nn.Module) -> dict[tuple[bool, ...], nn.Module]:
    """Returns the model in each mode that the file supports, by its `training` flags. The mode as built is first."""
    twins = [copy.deepcopy(model) for _ in range(3)]
    twins = [model, twins[0].train(), twins[1].eval(), without_dropout(twins[2].train())]
    return {standalone._modes(twin): twin for twin in twins}


def export_text(file: ModelFile, precision: str) -> Export:
    """Returns the exported file. The model is traced on the CPU, so the text is the same with and without a GPU."""
    file = file.on_cpu()
    model, inputs, table = file.model(), file.inputs(), RoutineTable()
    _require_extendable(file, model)
    if not any(isinstance(x, Tensor) and x.dim() for x in inputs):
        raise UsageError(f"{file.path}: get_inputs() gives no tensor")
    if cast := _CASTS.get(precision):
        model, inputs = model.to(cast), cast_to(cast, inputs)
    inputs = [x.contiguous() if isinstance(x, Tensor) else x for x in inputs]
    names, bodies, traces = _input_names(model, len(inputs)), dict[tuple[bool, ...], str](), []
    for modes, twin in _in_each_mode(model).items():
        with file.blamed():
            traced = trace(twin, inputs, precision == "tf32")
        if not traced.decisions:
            raise UsageError(f"{file.path}: Model runs no convolution")
        forward = Forward(traced, names, table)
        bodies[modes] = "\n".join(forward.lines)
        traces.append((traced, forward.batches))
    if len({_results_text(traced) for traced, _ in traces}) > 1:
        raise UsageError(
            f"{file.path}: export takes no model whose results differ in number between train() and eval()"
        )

    distinct = list(dict.fromkeys(bodies.values()))
    titles = {body: "_fused_forward" + f"_{index}" * (len(distinct) > 1) for index, body in enumerate(distinct)}
    functions = [f"def {title}(model, *inputs):\n{indent(body, '    ')}" for body, title in titles.items()]
    chosen = "_fused_forward" if len(distinct) == 1 else "_for_modes(model, _FUSED_FORWARDS)"
    if len(distinct) > 1:
        rows = "".join(f"    {modes}: {titles[body]},\n" for modes, body in bodies.items())
        functions.append(f"# A key holds the `training` flag of each module.\n_FUSED_FORWARDS = {{\n{rows}}}")
    (first, batches), siblings = traces[0], sorted({name.partition(".")[0] for name in file.siblings.modules})
    statements = f"outputs = _call({chosen}, model, *inputs)\nreturn {_results_text(first)}"
    functions.insert(0, f"def _forward(model, *inputs):\n{indent(statements, '    ')}")
    added = _added_code(file, names, _runtime_body(functions, cast), with_used_headers(table.source()))
    parts = [carried_over(file), *added]
    header = _header(file, first.decisions, precision, batches, siblings)
    return Export(header + "\n\n" + "\n\n\n".join(parts) + "\n", first.decisions, siblings)
