"""A graph that is replayed gives the bits that it gives when it is not, and holds nothing between calls."""

import copy
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from support import relative_error, run_python, through_inductor
from torch import nn
from torch._inductor.codecache import PyCodeCache
from torch.utils.checkpoint import checkpoint

import voxfuse
from voxfuse.cudagraphs import policy, threads
from voxfuse.cudagraphs.outputs import Outputs, own_memory
from voxfuse.cudagraphs.step import moving_inputs, places_of
from voxfuse.runtime import cuda_graph
from voxfuse.testing.accuracy import gradients, randomise, tensors_in

gpu = pytest.mark.gpu


class Classifier(nn.Module):
    """Mutates buffers, draws random numbers, calls cuBLAS, and returns a tensor that it also saves."""

    def __init__(self):
        super().__init__()
        block = [nn.Conv3d(8, 8, 3, padding=1), nn.BatchNorm3d(8), nn.SiLU()]
        self.body = nn.Sequential(*(copy.deepcopy(layer) for layer in block * 7))
        self.dropout, self.head = nn.Dropout3d(0.2), nn.Linear(8, 5)

    def forward(self, x):
        features = self.body(x)
        return self.head(self.dropout(features).mean((2, 3, 4))).exp(), features


def volume(samples=2):
    return torch.randn(samples, 8, 4, 8, 8, device="cuda")


def loss_of(outputs):
    return sum(output.square().mean() for output in outputs)


@pytest.fixture
def replays(monkeypatch, full_float32):
    """Counts the launches of CUDA graphs. Whether they pay is not left to the clock."""
    launched, launch = [], cuda_graph._launch
    monkeypatch.setattr(cuda_graph, "_launch", lambda *arguments: (launched.append(1), launch(*arguments)))
    monkeypatch.setattr(policy._Trial, "favours_replay", lambda _: True)
    PyCodeCache.cache_clear()
    with voxfuse.strict():
        yield launched


@pytest.fixture
def assert_unchanged(replays, launches, monkeypatch):
    """Runs a scenario without replay and with it. Whatever it yields is kept to its end."""

    def check(scenario, replayed=True):
        runs, model = [], voxfuse.optimize(randomise(Classifier()).cuda())
        state = copy.deepcopy(model.state_dict())
        for switch in "01":
            monkeypatch.setenv("VOXFUSE_CUDA_GRAPHS", switch)
            model.train().zero_grad()
            model.load_state_dict(state)
            torch.manual_seed(1)
            runs.append(tensors_in([list(scenario(model)), copy.deepcopy(model.state_dict())]))
            assert bool(replays) == (replayed and switch == "1")
        assert launches
        assert all(tensor.isfinite().all() for tensor in runs[0])
        torch.testing.assert_close(*runs, rtol=0, atol=0, check_stride=True)

    return check


def train(model, steps, draw=volume):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    for _ in range(steps):
        outputs = model(draw())
        optimizer.zero_grad()
        loss_of(outputs).backward()
        optimizer.step()
        yield outputs, [parameter.grad for parameter in model.parameters()]


@gpu
def test_replays_match_float64(replays, launches):
    model = randomise(Classifier()).cuda()
    exact, model = copy.deepcopy(model).double(), voxfuse.optimize(model)
    for step in range(6):
        launches.clear()
        x, runs = volume(), []
        for module, input in ((model, x.requires_grad_()), (exact, x.detach().double().requires_grad_())):
            outputs = module(input)
            found = gradients([input, *module.parameters()], outputs)
            runs.append([*outputs, torch.cat([gradient.flatten() for gradient in found])])
        assert all(relative_error(ours, wanted.detach()) < 1e-4 for ours, wanted in zip(*runs, strict=True))
        assert bool(launches) == (step < 3), "the third call is recorded"
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), check_dtype=False)
    assert replays


@gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_training(assert_unchanged, deterministic):
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        assert_unchanged(lambda model: train(model, 8))
    finally:
        torch.use_deterministic_algorithms(False)


@gpu
def test_passes_in_any_order(assert_unchanged):
    def scenario(model):
        yield from train(model, 5)
        first, second = model(volume()), model(volume())
        loss_of(second).backward()
        third = model(volume())
        loss_of(first).backward()
        loss_of(third).backward()
        model(volume())
        yield first, second, third, [parameter.grad.clone() for parameter in model.parameters()]
        yield from train(model, 2)

    assert_unchanged(scenario)


@gpu
def test_retained_graphs_and_checkpoints(assert_unchanged):
    def scenario(model):
        yield from train(model, 5)
        loss, parameters = loss_of(model(volume())), list(model.parameters())
        yield torch.autograd.grad(loss, parameters, retain_graph=True)
        yield from (torch.autograd.grad(loss_of(model(volume())), parameters) for _ in range(2))
        yield torch.autograd.grad(loss, parameters)
        yield torch.autograd.grad(loss_of(checkpoint(model, volume(), use_reentrant=False)), parameters)

    assert_unchanged(scenario)


@gpu
def test_a_backward_pass_that_is_not_replayed_keeps_its_gradients(assert_unchanged, monkeypatch):
    def scenario(model):
        x, parameters = volume().requires_grad_(), list(model.parameters())
        for step in range(8):
            loss = loss_of(model(x * (step + 1)))
            with monkeypatch.context() as patch:
                patch.setattr(torch.backends.cudnn, "benchmark", step == 5)
                yield torch.autograd.grad(loss, [x, *parameters])

    assert_unchanged(scenario)


@gpu
def test_a_write_to_a_saved_output_is_detected(replays):
    model = voxfuse.optimize(Classifier().cuda())
    list(train(model, 5))
    replays.clear()
    scores, _ = model(volume())
    assert replays
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.mul_(2).sum().backward()


@gpu
def test_memory_is_not_held_and_can_be_released(assert_unchanged, replays):
    def scenario(model):
        yield from train(model, 5)
        for _ in range(3):
            model.zero_grad()
            before = torch.cuda.memory_allocated()
            loss_of(model(volume())).backward()
            model.zero_grad()
            assert torch.cuda.memory_allocated() <= before
        gc.collect()
        torch.cuda.empty_cache()
        assert all(segment["active_size"] for segment in torch.cuda.memory_snapshot())
        yield from train(model, 4)
        outputs = model(volume())
        torch.cuda.empty_cache()
        yield torch.autograd.grad(loss_of(outputs), list(model.parameters()))
        replays.clear()
        yield from train(model, 8)

    assert_unchanged(scenario)


@gpu
def test_parameters_that_move_and_sizes_that_change(assert_unchanged):
    def any_batch(samples=2):
        torch._dynamo.mark_dynamic(x := volume(samples), 0)
        return x

    def scenario(model):
        yield from train(model, 4, any_batch)
        old = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9
        for samples in (2, 3) * 5:
            yield from train(model, 1, partial(any_batch, samples))
        del old

    assert_unchanged(scenario)


@gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_on_windows_of_a_scan(assert_unchanged, mode):
    def scenario(model):
        scan = torch.randn(2, 8, 12, 8, 8, device="cuda")
        with mode():
            yield from (model(scan[:, :, start : start + 4]) for start in range(8))

    assert_unchanged(scenario)


@gpu
def test_a_side_stream_and_the_users_own_graph(assert_unchanged, replays):
    stream = torch.cuda.Stream()

    def scenario(model):
        # CUDA waits for the GPU as it loads a kernel, which the first recording of a process makes it do.
        with torch.no_grad():
            yield from (model(volume()) for _ in range(4))
        replays.clear()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.no_grad():
            yield from (model(volume()) for _ in range(2))
            torch.cuda._sleep(2 * 10**9)
            yield from (model(volume()) for _ in range(3))
            assert not stream.query(), "a call synchronised"
            x, graph = volume(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                outputs = model(x)
            x.normal_()
            graph.replay()
            yield outputs
        stream.synchronize()

    assert_unchanged(scenario)


@gpu
def test_nothing_is_recorded_beside_another_caller(assert_unchanged):
    def scenario(model):
        has_run, finished = threading.Event(), threading.Event()

        def call_and_synchronise():
            with voxfuse.strict():
                model(volume())
            has_run.set()
            while not finished.wait(0.001):
                torch.cuda.synchronize()

        (thread := threading.Thread(target=call_and_synchronise)).start()
        try:
            assert has_run.wait(600)
            yield from train(model, 5)
        finally:
            finished.set()
            thread.join()

    assert_unchanged(scenario, replayed=False)


@gpu
def test_a_worker_thread_that_is_the_only_caller(assert_unchanged, monkeypatch):
    def work(model):
        with voxfuse.strict():
            return list(train(model, 6))

    monkeypatch.setattr(threads, "_callers", [])  # Earlier tests have called models on the main thread.
    with ThreadPoolExecutor(1) as worker:
        assert_unchanged(lambda model: worker.submit(work, model).result())


def test_only_the_earliest_live_caller_replays_and_only_a_lone_one_records(monkeypatch):
    def call():
        return threads.note_call(), threads.has_one_caller()

    monkeypatch.setattr(threads, "_callers", [])
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(call).result() == (True, True)
        assert call() == (False, False)
        assert worker.submit(call).result() == (True, False)
    assert call() == (True, True)


def test_a_forward_pass_within_a_backward_pass_is_no_second_caller(monkeypatch):
    monkeypatch.setattr(threads, "_callers", [])
    assert threads.note_call()
    x, answers = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: answers.append((threads.note_call(), threads.has_one_caller())))
    with ThreadPoolExecutor(1) as autograd:
        autograd.submit(x.sum().backward).result()
    assert answers == [(False, True)]


@gpu
def test_expandable_segments():
    tests = f"{__file__}::test_memory_is_not_held_and_can_be_released", "--capture=no"
    result = run_python("-m", "pytest", *tests, PYTORCH_ALLOC_CONF="expandable_segments:True")
    assert "1 passed" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("trains", "host_milliseconds", "copied_megabytes", "favoured"),
    [(True, 5, 100, True), (True, 3, 100, False), (False, 5, 1, False), (False, 9, 100, True), (False, 9, 2000, False)],
)
def test_replay_must_pay(monkeypatch, trains, host_milliseconds, copied_megabytes, favoured):
    """The GPU takes 10 ms."""
    event = Mock(**{"elapsed_time.return_value": 10})
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(policy, "bytes_ever_allocated", lambda _: 0)
    monkeypatch.setattr(policy, "time", Mock(**{"perf_counter.side_effect": [0, host_milliseconds / 1e3]}))
    trial, input = policy._Trial(0), torch.empty(copied_megabytes, 10**6, dtype=torch.uint8, device="meta")
    trial.run(lambda _: [], [input], moving=[0], visible=1 if trains else None)
    assert trial.favours_replay() == favoured
    event.query.return_value = False
    assert not trial.favours_replay(), "it does not wait for the GPU"


@pytest.mark.parametrize(("compiler", "considered"), [(through_inductor, 2), (torch.compile, 0)])
def test_only_our_own_graphs_are_considered(monkeypatch, compiler, considered):
    monkeypatch.setattr(logging.getLogger("voxfuse"), "info", log := Mock())
    with voxfuse.emulate(), torch._inductor.config.patch(fx_graph_cache=False):
        compiler(voxfuse.nn.Conv3d(2, 4, 1, bias=False))(torch.randn(1, 2, 2, 2, 2)).sum().backward()
    assert [call.args[1] for call in log.call_args_list] == ["it is not all on one GPU"] * considered


def test_outputs_are_rebuilt_with_their_aliases():
    def call(x, weight):
        visible, saved = x * weight, x.exp()
        return [visible, visible[1:].view(torch.int32), x[2:], None, visible, weight, saved.t(), 7]

    first, second = ([torch.randn(9, 4)[start : start + 5], torch.randn(4)] for start in (1, 3))
    recorded, wanted = call(*first), call(*second)
    memory = own_memory(recorded, first)
    assert [flat.shape for flat in memory] == [(20,), (20,)]
    copies = [flat.clone() for flat in own_memory(wanted, second)]
    rebuilt = Outputs(recorded, [*first, *memory]).rebuilt([*second, *copies])
    torch.testing.assert_close(rebuilt, wanted, rtol=0, atol=0, check_stride=True)
    assert rebuilt[0] is rebuilt[4]
    assert rebuilt[5] is second[1]
    assert (rebuilt[1].data_ptr(), rebuilt[2].data_ptr()) == (rebuilt[0][1].data_ptr(), second[0][2].data_ptr())


def test_a_recording_serves_inputs_that_it_can_copy():
    def key(*inputs):
        return places_of(inputs, moving_inputs(inputs, staying={0}))

    weight, scan = torch.randn(3), torch.randn(4, 16)
    assert key(weight, scan[0], 5) == key(weight, scan[1], 5)
    others = [(weight.clone(), scan[0], 5), (weight, scan[0], 6)]
    assert all(key(*other) != key(weight, scan[0], 5) for other in others)
    assert key(weight, scan[0, 1:], 5) != key(weight, scan[1, 1:], 5), "a copy would be aligned"
