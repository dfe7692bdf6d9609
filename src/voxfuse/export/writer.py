"""Puts the parts of an exported file together."""

import ast
import copy
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from textwrap import indent, wrap

from torch import Tensor, nn
from torch.fx import Node
from torch.utils._pytree import tree_unflatten

from voxfuse.export import standalone
from voxfuse.export.forward import Forward, StepTable
from voxfuse.export.pruning import with_used_headers
from voxfuse.export.tracing import Trace, trace
from voxfuse.export.user_source import with_new_forward
from voxfuse.graph.match.nodes import is_tensor, results_of
from voxfuse.graph.report import Decision
from voxfuse.runtime.headers import KERNELS
from voxfuse.testing.accuracy import without_dropout
from voxfuse.testing.model_file import ModelFile, UsageError

PRECISIONS = {
    "tf32": "TF32: float32 operands of a convolution are rounded to 11 bits, and summed in float32.",
    "fp32": "float32 accuracy: each float32 product of a convolution is the sum of three TF32 products.",
}


@dataclass(frozen=True)
class Export:
    text: str
    decisions: list[Decision]


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _input_names(model: nn.Module, inputs: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return names[:inputs] + [f"input{index}" for index in range(len(names), inputs)]


def _results_text(traced: Trace) -> str:
    """Puts `outputs` back into the model's lists, tuples and dicts."""
    results, tensors = results_of(traced.program.graph)[-len(traced.program.graph_signature.user_outputs) :], count()
    if any(isinstance(result, Node) and not is_tensor(result) for result in results):
        raise UsageError("export takes no model that returns a size")
    leaves = [_Code(f"outputs[{next(tensors)}]") if is_tensor(result) else result for result in results]
    text = repr(tree_unflatten(leaves, traced.program.call_spec.out_spec))
    if any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(text))):
        raise UsageError(f"export takes results in plain lists, tuples and dicts, not {text}")
    return text


def _support_code(cuda: str) -> str:
    code = inspect.getsource(standalone).split('"""', 2)[2].strip()
    binding = (KERNELS / "export/binding.cpp").read_text(encoding="utf-8")
    code = re.sub(r"  # noqa.*", "", code.replace('_CUDA_SOURCE = _BINDING_SOURCE = ""\n\n', ""))
    return f"{code}\n\n\n_BINDING_SOURCE = r'''\n{binding}'''\n\n_CUDA_SOURCE = r'''\n{cuda}'''"


def _header(file: ModelFile, decisions: Sequence[Decision], precision: str, batches: tuple[int, int]) -> str:
    sizes = f"a batch of {batches[0]}" if batches[0] == batches[1] else "batches of {} to {}".format(*batches)
    paragraphs = [
        f"Exported by voxfuse from {file.path.name!a}, for the shapes of get_inputs() and {sizes}.",
        f"Precision: {PRECISIONS[precision]}",
        "The first call builds the kernels with nvcc: wgmma for Hopper, mma.sync for other GPUs from sm_80 on. "
        "Backward recomputes through the stock operations.",
    ]
    lines = [line for paragraph in paragraphs for line in (*wrap(paragraph, 116), "")]
    lines += [line for decision in decisions for line in str(decision).splitlines()]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _in_each_mode(model: nn.Module) -> dict[tuple[bool, ...], nn.Module]:
    """As it was built comes first."""
    twins = [copy.deepcopy(model) for _ in range(3)]
    twins = [model, twins[0].train(), twins[1].eval(), without_dropout(twins[2].train())]
    return {standalone._modes(twin): twin for twin in twins}


def export_text(file: ModelFile, precision: str) -> Export:
    model, inputs, table = file.model(), file.inputs(), StepTable()
    if not any(isinstance(x, Tensor) and x.dim() for x in inputs):
        raise UsageError(f"{file.path}: get_inputs() gives no tensor")
    inputs = [x.contiguous() if isinstance(x, Tensor) else x for x in inputs]
    names, bodies, traces = _input_names(model, len(inputs)), dict[tuple[bool, ...], str](), []
    for modes, twin in _in_each_mode(model).items():
        with file.blamed():
            traced = trace(twin, inputs, precision == "tf32")
        if not traced.decisions:
            raise UsageError(f"{file.path}: Model runs no 3D convolution")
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
    chosen = "_fused_forward" if len(distinct) == 1 else "_for_modes(self, _FUSED_FORWARDS)"
    if len(distinct) > 1:
        rows = "".join(f"    {modes}: {titles[body]},\n" for modes, body in bodies.items())
        functions.append(f"# By the `training` flag of each module.\n_FUSED_FORWARDS = {{\n{rows}}}")
    (first, batches), arguments = traces[0], ", ".join(names)
    statements = f"outputs = _call({chosen}, self, {arguments})\nreturn {_results_text(first)}"
    method = f"def forward(self, {arguments}):\n{indent(statements, '    ')}"
    parts = [with_new_forward(file, method), *functions, _support_code(with_used_headers(table.source()))]
    return Export(
        _header(file, first.decisions, precision, batches) + "\n\n" + "\n\n\n".join(parts) + "\n", first.decisions
    )
