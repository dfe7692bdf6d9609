"""Processes that train an optimised model together get the gradients of one process in float64."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from support import start_python


def assert_gradients_agree(folder, scenarios, processes=2, device="cpu", backend="gloo"):
    """Runs functions of ddp_worker.py. They share their processes, since starting those takes much of the time."""
    options = "--processes", processes, "--device", device, "--backend", backend
    workers = [
        start_python("-m", "ddp_worker", rank, folder / "store", *scenarios, *options) for rank in range(processes)
    ]
    with ThreadPoolExecutor(processes) as readers:
        try:
            for finished in as_completed([readers.submit(worker.communicate) for worker in workers]):
                stdout, stderr = finished.result()
                assert all(f"{scenario} passed" in stdout for scenario in scenarios), stdout + stderr
        finally:
            # After one process has failed, the other would wait for it until its timeout.
            for worker in workers:
                worker.kill()


def test_ddp_and_fsdp(tmp_path):
    scenarios = ["ddp", "ddp_with_cuts", "plain_compile_is_still_cut", "fsdp_whole", "fsdp_by_block"]
    assert_gradients_agree(tmp_path, scenarios)


@pytest.mark.gpu
def test_ddp_and_fsdp_over_nccl(tmp_path):
    """NCCL refuses two processes on one GPU."""
    assert_gradients_agree(tmp_path, ["fsdp_whole", "ddp_with_replay"], processes=1, device="cuda:0", backend="nccl")


@pytest.mark.gpu
def test_ddp_and_sync_batch_norm_with_two_processes_on_one_gpu(tmp_path):
    assert_gradients_agree(tmp_path, ["ddp", "sync_batch_norm"], device="cuda:0")
