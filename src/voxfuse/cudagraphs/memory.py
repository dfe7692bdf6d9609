"""Provides memory that has the same addresses in every call, although nothing holds it between calls.

PyTorch's allocator caches a freed block for the stream that it was taken on. So on a stream that nothing else uses,
it hands out the same blocks again. It can still release them, for `empty_cache` or when memory runs short.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import empty_strided_cuda, storage_at_address
from voxfuse.runtime.cuda_graph import private_stream

_LARGEST_SMALL_BLOCK = 1 << 20  # The allocator keeps blocks up to this size in segments of their own.
Block = tuple[int, int]  # A block is an address and a size in bytes.


def _statistics(device: int) -> dict[str, Any]:
    return torch.cuda.memory_stats_as_nested_dict(device)


def bytes_ever_allocated(device: int) -> int:
    """Returns the sum of all allocations so far, or zero if PyTorch's caching allocator is not the one in use."""
    is_native = torch.cuda.get_allocator_backend() == "native"
    return int(_statistics(device)["allocated_bytes"]["all"]["allocated"]) if is_native else 0


def spare_bytes(device: int) -> int:
    """Returns how much more the allocator can take from the GPU before it has to release cached blocks."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def borrowed(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory that does not keep that memory from being freed."""
    owner = tensor.untyped_storage()
    storage = storage_at_address(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class PrivateMemory:
    """The memory that has been allocated while `stream` was current.

    That stream only keeps the blocks apart from all others. The kernels that use them run on the caller's stream.
    """

    def __init__(self, device: int) -> None:
        self.device, self.stream = device, private_stream(device)
        self._releases = _statistics(device)["num_device_free"]

    def is_intact(self) -> bool:
        """Returns whether the allocator has given nothing back to the GPU, so that our blocks must still exist."""
        return bool(_statistics(self.device)["num_device_free"] == self._releases)

    @cached_property
    def blocks(self) -> set[Block]:
        """All the blocks of the stream. The answer is cached, so read it only after the last recording."""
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
        """Returns a flat tensor for each number of elements and dtype.

        It avoids `torch.empty`, which in deterministic mode would fill them out of order with the caller's stream.
        """
        with torch.cuda.stream(self.stream):
            return [empty_strided_cuda((elements,), (1,), dtype) for elements, dtype in wanted]

    def claim(self, blocks: set[Block]) -> dict[Block, Tensor] | None:
        """Allocates these blocks, which must be all the free ones. Returns None if the allocator gives any other."""
        tensors = self.allocate((size, torch.uint8) for _, size in blocks)
        claimed = {(tensor.data_ptr(), tensor.numel()): tensor for tensor in tensors}
        return claimed if claimed.keys() == blocks else None

    def mark_in_use(self) -> None:
        """Makes our stream wait for the work that the caller's stream has queued on this memory.

        Before the allocator unmaps an expandable segment, it waits only for the stream that the segment belongs to.
        """
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
