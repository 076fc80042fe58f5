"""A replay must hand each launcher what its plan would. The launchers here only write down what they get."""

import functools
import itertools

import pytest
import torch

import tilewise
from tests.support.memory import assert_same_bits
from tests.support.oracle import results_of
from tilewise import _dispatch
from tilewise._kernels.gluon import tickets
from tilewise._kernels.shared import counters, gpu, launch
from tilewise._kernels.shared.replay import replaying
from tilewise._kernels.shared.tape import Launcher


class Launches:
    """Each launch as a list, with an address for each tensor. No buffer is freed, so no two share an address."""

    def __init__(self, patch):
        self.seen, self.buffers, self.stream, self.through_plans = [], [], 0, 0
        run = launch.Launch._run

        def load(kernel, programs, arguments):
            kernel._launcher = Launcher(self._note, (kernel.kernel.fn.__name__,), lambda *descriptor: descriptor)
            kernel._descriptors = [place for place, x in enumerate(arguments) if hasattr(x, "geometry")][::-1]
            run(kernel, programs, arguments)

        def counted(kernel, programs, arguments):
            self.through_plans += 1
            run(kernel, programs, arguments)

        patch.setattr(launch.Launch, "_first_call", load)
        patch.setattr(launch.Launch, "_run", counted)
        patch.setattr(launch.Launch, "compile_for", lambda *arguments: None)
        patch.setattr(launch, "_ready_stream", lambda device: self.stream)
        patch.setattr(torch, "empty_strided", self._keeping(torch.empty_strided))
        patch.setattr(counters, "_unused_counters", self._keeping(counters._unused_counters))
        patch.setattr(_dispatch, "_plans", {})

    def of(self, call, *tensors):
        """The launches and then the result, with each new buffer's address replaced by its place and its layout."""
        self.seen, first, self.through_plans = [], len(self.buffers), 0
        self._note(call(*tensors))
        used = {x for values in self.seen for x in values if isinstance(x, int)}
        new = [x for x in self.buffers[first:] if x.numel() and not x.is_meta and x.data_ptr() in used]
        places = {x.data_ptr(): (place, x.shape, x.stride(), x.dtype) for place, x in enumerate(new)}
        return [[places.get(x, x) if isinstance(x, int) else x for x in values] for values in self.seen]

    def _keeping(self, make):
        return lambda *arguments, **named: self.buffers.append(make(*arguments, **named)) or self.buffers[-1]

    def _note(self, *arguments):
        self.seen.append(list(flattened(arguments)))


def flattened(value):
    if isinstance(value, tuple):
        yield from itertools.chain("(", *map(flattened, value), ")")
    else:
        yield value.data_ptr() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def launches(monkeypatch):
    with gpu.pretend(90):
        yield Launches(monkeypatch)


def halves(*shapes):
    return [torch.empty(shape, dtype=torch.float16) for shape in shapes]


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def qkv(queries=200, keys=200, dim=64):
    return halves((2, 2, queries, dim), (2, 2, keys, dim), (2, 2, keys, dim))


def training(call, **options):
    def step(d_out, *inputs):
        inputs = [x.requires_grad_() for x in inputs]
        return torch.autograd.grad(call(*inputs, **options), inputs, d_out)

    return step


def appending(q, k_cache, v_cache, lengths, table, k, v):
    return tilewise.cached_attention(q, k_cache, v_cache, lengths, block_table=table, k=k, v=v)


def with_function(q, k, v, table):
    return tilewise.flex_attention(q, k, v, lambda score, b, h, row, key: score + table[b, h, row, 0])


hopper = functools.partial(tilewise.attention, backend="hopper")
portable = functools.partial(tilewise.attention, backend="triton")
CALLS = {
    "short": (hopper, qkv),
    "persistent": (functools.partial(hopper, causal=True), lambda: qkv(dim=128)),
    "portable": (portable, qkv),
    "masked": (lambda q, k, v, mask: hopper(q, k, v, mask=mask), lambda: [*qkv(dim=128), ints(200, 200).bool()]),
    "function": (with_function, lambda: [*qkv(), qkv()[0]]),
    "packed": (tilewise.varlen_attention, lambda: [*halves(*[(200, 2, 64)] * 3), ints(3)]),
    "decode": (tilewise.cached_attention, lambda: [*qkv(1, 300), ints(2)]),
    "drafts": (tilewise.cached_attention, lambda: [*qkv(20, 300), ints(2)]),
    "append": (appending, lambda: [*qkv(1, 16), ints(2), ints(2, 8), *qkv(1, 1)[1:]]),
    "training": (training(hopper), lambda: [qkv()[0], *qkv()]),
    "deterministic": (training(hopper, deterministic=True), lambda: [qkv()[0], *qkv()]),
    "portable training": (training(portable), lambda: [qkv()[0], *qkv()]),
    "bias": (training(tilewise.scaled_dot_product_attention), lambda: [qkv()[0], *qkv(), *halves((2, 2, 200, 200))]),
}


@pytest.mark.parametrize(("call", "make"), CALLS.values(), ids=CALLS)
def test_a_replay_launches_what_its_plan_would(launches, call, make):
    tensors, others = make(), make()
    launches.stream = 7
    planned = launches.of(call, *tensors)
    assert launches.through_plans == len(planned) - 1 > 0
    launches.stream = 0
    launches.of(call, *others)
    launches.stream = 7
    assert launches.of(call, *tensors) == planned
    assert launches.through_plans == 0


def test_a_tape_of_one_tensor_in_two_places_does_not_serve_two(launches):
    q, k, v, table = CALLS["function"][1]()
    planned = launches.of(with_function, q, k, v, table)
    launches.of(with_function, q, k, v, q)
    assert [launches.of(with_function, q, k, v, table) for _ in range(2)] == [planned] * 2


def test_an_output_that_is_offered_is_written(launches):
    tensors, out = qkv(), qkv()[0]
    for _ in range(3):
        hopper(*tensors)
    assert out.data_ptr() in launches.of(functools.partial(hopper, out=out), *tensors)[0]


def test_a_shared_schedule_is_made_once_by_a_plan_that_has_a_replay(launches):
    call, make = CALLS["drafts"]
    alone = [len(launches.of(call, *make())) for _ in range(3)][-1]
    tensors = make()
    with tilewise.SharedSchedule():
        assert [len(launches.of(call, *tensors)) for _ in range(2)] == [alone, alone - 1]


STRAY = torch.ones(1)
OTHER_WORK = {
    "a torch operation": lambda x: x.add_(1),
    "an address": lambda x: x.data_ptr() and x,
    "a tensor of its own": lambda x: STRAY,
    "a list": lambda x: [x],
}


@pytest.mark.parametrize("modes", [torch.no_grad, torch._C.DisableTorchFunction], ids=["modes on", "modes off"])
@pytest.mark.parametrize("work", OTHER_WORK.values(), ids=OTHER_WORK)
def test_a_plan_with_other_work_is_not_replayed(launches, work, modes):
    kernel, given = launch.Launch(tickets.next_ticket, torch.device("cpu")), (torch.ones(1),)
    plan = replaying(lambda given: kernel(1, work(given[0])))
    with modes():
        for _ in range(3):
            plan(given)
    assert launches.through_plans == 3


@pytest.mark.gpu
def test_a_replay_gives_the_same_bits(backend, monkeypatch):
    monkeypatch.setattr(_dispatch, "_plans", {})

    def results(q, k, v):
        decoded = backend.attention(q[:, :, :1], k, v)
        return results_of(backend.attention, q, k, v, q, causal=True, deterministic=True) | {"decoded": decoded}

    tensors = backend.qkv(300, dim=128)
    planned = results(*tensors)
    results(*backend.qkv(300, dim=128))
    for _ in range(2):
        assert_same_bits(results(*tensors), planned)
