"""Mends two faults of Inductor's scheduler, which show only when it writes Triton."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from torch._inductor import tiling_utils
from torch._inductor.codegen import simd
from torch._inductor.scheduler import ForeachKernelSchedulerNode

from voxfuse._compat import faults
from voxfuse._compat.fx import FUSES_WITH_NOTHING


def _is_kept_apart(node: Any) -> bool:
    origins = (origin for each in node.get_nodes() for origin in each.node.origins) if node.is_foreach() else ()
    return any(origin.meta.get(FUSES_WITH_NOTHING) for origin in origins)


@contextmanager
def scheduling() -> Iterator[None]:
    can_fuse, analyse = ForeachKernelSchedulerNode.can_fuse, tiling_utils.extract_normalized_read_writes

    def can_fuse_safely(producer: Any, consumer: Any) -> bool:
        return not (_is_kept_apart(producer) or _is_kept_apart(consumer)) and can_fuse(producer, consumer)

    def analyse_if_possible(node: Any) -> Any:
        """The analysis only suggests a tiling, and Inductor itself goes on without one where it finds none."""
        with suppress(AssertionError, simd.CantSplit):
            return analyse(node)
        return None

    with ExitStack() as stack:
        if faults.FOREACH_FUSION_RACES.is_present:
            stack.enter_context(patch.object(ForeachKernelSchedulerNode, "can_fuse", staticmethod(can_fuse_safely)))
        if faults.COALESCING_OF_FREE_SIZES.is_present:
            stack.enter_context(patch.object(tiling_utils, "extract_normalized_read_writes", analyse_if_possible))
        yield
