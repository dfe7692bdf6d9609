"""One of the processes that train an optimised model together, and compare it with one process in float64."""

import argparse
import contextlib
import copy
import os
import warnings
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import torch
from support import relative_error, use_precision
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import voxfuse
from voxfuse.cudagraphs import policy
from voxfuse.runtime import cuda_graph
from voxfuse.testing.accuracy import randomise

# Each of three convolutions has a forward pass and two gradients, but the input needs no gradient.
CALLS_IN_A_STEP = 3 * 3 - 1


class Block(nn.Module):
    def __init__(self, convolution, norm):
        super().__init__()
        self.convolution, self.norm = convolution, norm

    def forward(self, x):
        return nn.functional.silu(self.norm(self.convolution(x)))


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first = Block(nn.Conv3d(2, 8, 3, bias=False), norm(8))
        self.second = Block(nn.Conv3d(8, 8, 1), nn.Identity())
        self.head = nn.Conv3d(8, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.head(self.second(skip) + skip)


def models(norm=None):
    """Returns a model on the device, and its twin in float64 on the CPU. Every process gets the same weights."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    model = randomise(Network(norm or partial(nn.GroupNorm, 2)))
    return copy.deepcopy(model).to(DEVICE), model.double()


def in_tiny_buckets(model, **options):
    """Dynamo would cut this model's graph between such buckets, as it cuts a real network's."""
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 64
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2e-4, **options)


def graphs_compiled():
    return torch._dynamo.utils.counters["aot_autograd"]["total"]


def assert_trains_alike(parallel, model, exact, steps=2):
    """Each process takes one sample of the batch that `exact` takes whole. Returns where the convolutions ran."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, exact)]
    generator = torch.Generator().manual_seed(1)
    with voxfuse.watch() as seen:
        for _ in range(steps):
            batch = torch.randn(ARGUMENTS.processes, 2, 4, 6, 7, generator=generator)
            parallel(batch[ARGUMENTS.rank, None].to(DEVICE, copy=True)).square().mean().backward()
            exact(batch.double()).square().mean().backward()
            for name, wanted in exact.named_parameters():
                found = model.get_parameter(name).grad
                error = relative_error(found.full_tensor() if isinstance(found, DTensor) else found, wanted.grad)
                assert error < 1e-4, f"the gradient of {name} is off by {error:.1e}"
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    for name, wanted in exact.named_buffers():
        assert relative_error(model.get_buffer(name), wanted.double()) < 1e-4, name
    assert (seen.fused + seen.eager, seen.pytorch) == (steps * CALLS_IN_A_STEP, 0), seen
    print(seen)
    return seen


def ddp():
    model, exact = models()
    model.unused = nn.Parameter(torch.ones(1, device=DEVICE))
    seen = assert_trains_alike(in_tiny_buckets(voxfuse.optimize(model), find_unused_parameters=True), model, exact)
    assert (seen.eager, graphs_compiled()) == (0, 1)


def ddp_with_cuts():
    model, exact = models()
    with torch._dynamo.config.patch(optimize_ddp="ddp_optimizer"):
        seen = assert_trains_alike(in_tiny_buckets(voxfuse.optimize(model)), model, exact)
    assert not seen.eager
    assert graphs_compiled() > 1


def ddp_with_replay():
    """This model has too few launches to be replayed, and the clock must not decide either."""
    model, exact = models()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        patch("voxfuse.cudagraphs.wrapping._FEWEST_LAUNCHES", 0),
        patch.object(policy._Trial, "favours_replay", lambda _: True),
        patch.object(cuda_graph, "_launch", wraps=cuda_graph._launch) as launch,
    ):
        seen = assert_trains_alike(in_tiny_buckets(voxfuse.optimize(model)), model, exact, steps=6)
    assert (seen.eager, graphs_compiled()) == (0, 1)
    assert launch.called


def plain_compile_is_still_cut():
    graphs = []
    model = torch.compile(models()[0], backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with torch.no_grad():
        in_tiny_buckets(model)(torch.randn(1, 2, 4, 6, 7, device=DEVICE))
    assert len(graphs) > 1


def fsdp(parts=()):
    model, exact = models()
    mesh = init_device_mesh(DEVICE.type, (ARGUMENTS.processes,))
    for name in (*parts, ""):
        fully_shard(model.get_submodule(name), mesh=mesh)
    return assert_trains_alike(voxfuse.optimize(model), model, exact)


def fsdp_whole():
    assert not fsdp().eager


def fsdp_by_block():
    """The head lies between the hooks of other modules, outside any graph."""
    assert fsdp(["first", "second"]).eager == 2 * 3


def sync_batch_norm():
    model, exact = models(nn.BatchNorm3d)
    model = voxfuse.optimize(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    assert_trains_alike(in_tiny_buckets(model), model, exact)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rank", type=int)
    parser.add_argument("store", help="the file where the processes meet")
    parser.add_argument("scenarios", nargs="*", default=["ddp"], help="functions of this file")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", default="gloo")
    ARGUMENTS = parser.parse_args()
    DEVICE = ARGUMENTS.device

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    distributed.init_process_group(
        ARGUMENTS.backend,
        f"file://{ARGUMENTS.store}",
        timedelta(minutes=5),
        world_size=ARGUMENTS.processes,
        rank=ARGUMENTS.rank,
    )
    warnings.filterwarnings("error", "Grad strides")
    use_precision("ieee")
    with voxfuse.strict(), voxfuse.emulate() if DEVICE.type == "cpu" else contextlib.nullcontext():
        for scenario in ARGUMENTS.scenarios:
            globals()[scenario]()
            print(f"{scenario} passed", flush=True)
    distributed.barrier()
    distributed.destroy_process_group()
    print("gradients agree")
