"""Corrects the Triton code that Inductor writes."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel, TritonKernelOverrides
from torch._inductor.virtualized import V

from voxfuse._compat import faults

_SIZE = re.compile(r"\bks\d+\b")
_ADDRESSING = re.compile(r"\s*([xyz]\d+ = |r\d+_\d+ = |tmp\d+ = tl\.load\(|tl\.store\()")


def with_narrow_sizes(source: str) -> str:
    """A size in an address is bounded by a tensor's span. Wherever else it is used, it is widened again."""
    start = source.index("):\n", source.rindex("@triton.jit\ndef "))
    head, body = source[:start], source[start:]
    if re.search(r"numel': 'i64'", head):
        return source
    lines = body.splitlines(keepends=True)
    narrow = {size for line in lines if _ADDRESSING.match(line) for size in _SIZE.findall(line)}
    for size in narrow:
        head = head.replace(f"'{size}': 'i64'", f"'{size}': 'i32'")
    widened = (line if _ADDRESSING.match(line) else _SIZE.sub(r"tl.cast(\g<0>, tl.int64)", line) for line in lines)
    return head + "".join(widened) if narrow else source


@contextmanager
def narrow_sizes() -> Iterator[None]:
    """Gives kernels 32-bit addresses when sizes are free, as they have when sizes are fixed.

    Inductor passes each free size in 64 bits, since a value such as the count of a mean may be a large product of them.
    Every index then takes a 64-bit division, and a kernel that gathers takes five times the instructions.
    """
    write = TritonKernel.codegen_kernel

    def write_and_narrow(kernel: TritonKernel, *args: Any, **kwargs: Any) -> str:
        source = write(kernel, *args, **kwargs)
        # The other wrappers launch a kernel by a signature of their own.
        applies = faults.SIZES_IN_64_BITS.is_present and not (config.cpp_wrapper or config.fx_wrapper)
        return with_narrow_sizes(source) if applies else source

    with patch.object(TritonKernel, "codegen_kernel", write_and_narrow):
        yield


def lasting_masks() -> AbstractContextManager[Any]:
    """Applies a mask also where the load is replaced by a value that the same kernel has just stored.

    That happens when a padded pool runs over axes of length 1. The padding would then tie with the one real element.
    """
    stock = TritonKernelOverrides.masked

    def masked(mask: Any, body: Any, other: Any) -> Any:
        result = stock(mask, body, other)
        if not any(result is stored for stored in V.kernel.cse.store_cache.values()):
            return result
        return V.ops.where(mask, result, V.ops.constant(other, result.dtype))

    if not faults.MASK_DROPPED.is_present:
        return nullcontext()
    return patch.object(TritonKernelOverrides, "masked", staticmethod(masked))
