"""One of two processes that train an optimised model together. Takes its rank and the file where they meet."""

import copy
import os
import sys
import warnings
from unittest.mock import patch

import torch
from support import relative_error, use_precision
from torch import distributed, nn

import voxfuse
from voxfuse.ops.loader import LoadedProgram

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
warnings.filterwarnings("error", "Grad strides")
use_precision("ieee")
torch.manual_seed(0)
model, batch = nn.Sequential(nn.Conv3d(2, 8, 3), nn.SiLU(), nn.Conv3d(8, 2, 1)), torch.randn(2, 2, 4, 6, 7)
model.unused = nn.Parameter(torch.ones(1))
exact = copy.deepcopy(model).double()
exact(batch.double()).square().mean().backward()

# Buckets so small that Dynamo cuts the graph between them, as it does a real network's.
distributed._DEFAULT_FIRST_BUCKET_BYTES = 64
parallel = nn.parallel.DistributedDataParallel(voxfuse.optimize(model), find_unused_parameters=True, bucket_cap_mb=1e-3)
with (
    voxfuse.emulate(),
    patch.object(LoadedProgram, "__call__", autospec=True, side_effect=LoadedProgram.__call__) as run,
):
    for _ in range(2):
        model.zero_grad()
        parallel(batch[rank : rank + 1]).square().mean().backward()
assert torch._dynamo.utils.counters["aot_autograd"]["total"] == 2
assert run.call_count == 2 * 5
assert model.unused.grad is None
for ours, wanted in list(zip(model.parameters(), exact.parameters(), strict=True))[1:]:
    assert relative_error(ours.grad, wanted.grad) < 1e-5
distributed.destroy_process_group()
print("gradients agree")
