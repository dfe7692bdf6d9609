"""Memory that keeps its addresses from one call to the next, though no one holds it in between.

PyTorch's allocator caches a freed block for the stream that it was taken on. On a stream that no one else knows, it
hands out the same blocks again. It can still release them, for `empty_cache` or when memory runs short.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import empty_strided_cuda, storage_at_address
from voxfuse.runtime.cuda_graph import private_stream

_LARGEST_SMALL_BLOCK = 1 << 20  # the allocator keeps such blocks in segments of their own
Block = tuple[int, int]  # an address, and a size in bytes


def _statistics(device: int) -> dict[str, Any]:
    return torch.cuda.memory_stats_as_nested_dict(device)


def bytes_ever_allocated(device: int) -> int:
    """Zero unless PyTorch's caching allocator is at work."""
    is_native = torch.cuda.get_allocator_backend() == "native"
    return int(_statistics(device)["allocated_bytes"]["all"]["allocated"]) if is_native else 0


def spare_bytes(device: int) -> int:
    """What the allocator can take without releasing anything."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, through a tensor that does not keep it from being freed."""
    owner = tensor.untyped_storage()
    storage = storage_at_address(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class PrivateMemory:
    """All that has been allocated while `stream` was current. The work on it runs on the caller's stream."""

    def __init__(self, device: int) -> None:
        self.device, self.stream = device, private_stream(device)
        self._releases = _statistics(device)["num_device_free"]

    def is_intact(self) -> bool:
        return bool(_statistics(self.device)["num_device_free"] == self._releases)

    @cached_property
    def blocks(self) -> set[Block]:
        """Ask once the stream has all that it will ever need."""
        blocks = set[Block]()
        for segment in torch.cuda.memory_snapshot():
            if segment["stream"] == self.stream.cuda_stream:
                start, total = segment["address"], segment["total_size"]
                size = _LARGEST_SMALL_BLOCK if segment["segment_type"] == "small" else total
                blocks.update((address, size) for address in range(start, start + total, size))
        return blocks

    def blocks_under(self, tensors: Sequence[Tensor]) -> set[Block]:
        spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        return {(start, size) for start, size in self.blocks if any(a < start + size and start < b for a, b in spans)}

    def allocate(self, wanted: Iterable[tuple[int, torch.dtype]]) -> list[Tensor]:
        """Flat tensors. In deterministic mode `torch.empty` would fill them, out of order with the caller's stream."""
        with torch.cuda.stream(self.stream):
            return [empty_strided_cuda((elements,), (1,), dtype) for elements, dtype in wanted]

    def claim(self, blocks: set[Block]) -> dict[Block, Tensor] | None:
        """A tensor for each block, which must be all the free ones. None if the allocator gives any other."""
        tensors = self.allocate((size, torch.uint8) for _, size in blocks)
        claimed = {(tensor.data_ptr(), tensor.numel()): tensor for tensor in tensors}
        return claimed if claimed.keys() == blocks else None

    def mark_in_use(self) -> None:
        """Before it unmaps an expandable segment, the allocator waits for that segment's stream alone."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
