"""Has Inductor generate the code of one ATen graph, with our passes inside it."""

from concurrent.futures import Future
from typing import Any

from torch.fx import Graph, GraphModule

from voxfuse import ops
from voxfuse._compat import inductor
from voxfuse._compat.speed import quick_compilation
from voxfuse.backend import progress
from voxfuse.backend.precompile import start_kernels, wait_for_kernels
from voxfuse.config import CompileSettings
from voxfuse.cudagraphs.wrapping import replay_lines
from voxfuse.graph.match.nodes import device_of, is_tensor
from voxfuse.graph.pipeline import Phase, run_passes
from voxfuse.graph.report import Decision, outcomes_of

inductor.call_directly(ops.IMPLEMENTATIONS, "voxfuse.ops", "IMPLEMENTATIONS")


class InductorCompiler:
    """Compiles the forward graph of one Dynamo graph, and later its backward graph."""

    def __init__(self, settings: CompileSettings) -> None:
        self._settings, self._decisions = settings, list[Decision]()
        self._kernels = set[Future[bytes]]()

    def post_grad_pass(self, graph: Graph) -> None:
        with progress.phase("fusing, and planning or timing kernels"):
            decisions = run_passes(graph, self._settings, Phase.POST_GRAD)
        self._decisions += decisions
        devices = (device_of(node) for node in graph.nodes if is_tensor(node))
        if gpu := next((device for device in devices if device.type == "cuda"), None):
            self._kernels |= start_kernels(decisions, self._settings.gpu(gpu).architecture)

    def _last_lines(self, graph: inductor.GeneratedGraph) -> list[str]:
        lines = replay_lines(graph) if any(name.startswith("voxfuse::") for name in graph.operators) else []
        outcomes = outcomes_of(self._decisions)
        wrapping = f"call = voxfuse.ops.graph_call.wrap(call, {outcomes}, {graph.overwritten_inputs})"
        return [*lines, "import voxfuse.ops.graph_call", wrapping]

    def __call__(self, module: GraphModule, inputs: Any, **how: Any) -> Any:
        which, self._decisions, self._kernels = "backward" if how.get("is_backward") else "forward", [], set()
        with progress.phase(f"Inductor is compiling the rest of the {which} pass"), quick_compilation():
            compiled = inductor.generate_code(module, inputs, self._last_lines, **how)
            wait_for_kernels(self._kernels)
        return compiled
