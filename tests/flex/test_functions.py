"""A user's function, its traced program and the Triton written for it all give the same values and derivatives."""

import functools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from tests.flex.functions import mask_function, random_mask, random_score, score_function, tensors_for
from tests.support.flex import bound, every_position
from tests.support.memory import GuardBands
from tilewise._mods.emit import kernel_functions
from tilewise._mods.evaluate import evaluate
from tilewise._mods.intervals import intervals
from tilewise._mods.program import parse
from tilewise._mods.trace import trace_mask, trace_score

SIZES = 2, 2, 32, 32
RANDOM_CASES = max(int(os.environ.get("TILEWISE_FUZZ_CASES", 0)) // 50, 4)


@triton.jit
def _tile():
    q, k = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    return tl.program_id(0) // 2, tl.program_id(0) % 2, q, k, tl.program_id(0) * 1024 + q * 32 + k


@triton.jit
def _mask_kernel(seen, reads, FUNCTION: tl.constexpr):
    b, h, q, k, place = _tile()
    tl.store(seen + place, FUNCTION(b, h, q, k, reads))


@triton.jit
def _score_kernel(
    scores, upstream, results, offsets, reads, FUNCTION: tl.constexpr, SCATTER: tl.constexpr, PAIRS: tl.constexpr
):
    b, h, q, k, place = _tile()
    score = tl.load(scores + place)
    new, slope = FUNCTION(score, b, h, q, k, reads)
    tl.store(results + place, new)
    tl.store(results + 4096 + place, slope)
    if PAIRS > 0:
        pairs = SCATTER(tl.load(upstream + place), score, b, h, q, k, reads)
        for i in tl.static_range(PAIRS):
            tl.store(offsets + i * 4096 + place, pairs[2 * i])
            tl.store(results + (2 + i) * 4096 + place, pairs[2 * i + 1])


def _inputs(device):
    return dict(zip("bhqk", every_position(SIZES, device), strict=True))


def _check_mask(mask_mod, device, wanted=None):
    program, captured = trace_mask(mask_mod, device)
    wanted = (mask_mod(*every_position(SIZES, device)) if wanted is None else wanted).expand(SIZES)
    assert torch.equal(evaluate(program, _inputs(device), captured).expand(SIZES), wanted)
    functions, seen = kernel_functions(program, captured, SIZES), torch.empty(SIZES, dtype=torch.bool, device=device)
    _mask_kernel[(4,)](seen, functions.arguments(captured), functions.function)
    assert torch.equal(seen, wanted)


def _check_score(score_mod, parameters, device):
    program, captured = trace_score(score_mod, device)
    learned = [i for i, x in enumerate(captured) if x.requires_grad]
    scores, upstream = torch.randn(SIZES, device=device, requires_grad=True), torch.randn(SIZES, device=device)

    gradients = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)

    def with_gradients(new):
        return new, *gradients([new + 0 * scores], [scores, *parameters], [upstream])

    wanted = with_gradients(score_mod(scores, *every_position(SIZES, device)).float().expand(SIZES))
    evaluated = with_gradients(evaluate(program, _inputs(device) | {"score": scores}, captured).expand(SIZES))

    functions = kernel_functions(program, captured, SIZES)
    scatter, owners = functions.scatter(learned)
    results = torch.empty(2 + len(owners), *SIZES, device=device)
    offsets = torch.empty_like(results, dtype=torch.int64)
    reads = functions.arguments(captured)
    _score_kernel[(4,)](scores, upstream, results, offsets, reads, functions.function, scatter, len(owners))
    sums = {i: torch.zeros(captured[i].shape, device=device) for i in learned}
    for owner, places, values in zip(owners, offsets, results[2:], strict=False):
        sums[owner].view(-1).index_add_(0, places.flatten(), values.flatten())
    # A function may capture a tensor that it has just computed from a parameter.
    emitted = gradients([scores, *(captured[i] for i in learned)], parameters, [upstream, *sums.values()])
    for found in (evaluated, (results[0], results[1] * upstream, *emitted)):
        torch.testing.assert_close(found[:2], wanted[:2], rtol=1e-4, atol=2e-5)
        torch.testing.assert_close(found[2:], wanted[2:], rtol=1e-3, atol=2e-3)


@pytest.fixture
def scope(device):
    tensors = {
        "w": torch.tensor(0.7),
        "zero": torch.zeros(2),
        "table": torch.randn(2, 64),
        "columns": torch.randn(32, 2).T,
        "halves": torch.tensor([0.5, 0.25]).half(),
        "ids": (torch.arange(64) // 7).view(2, 32),
        "small": torch.randint(256, (32,), dtype=torch.uint8),
        "flags": torch.rand(2, 32) < 0.5,
        "times": 1e9 + torch.arange(32, dtype=torch.float64),
        "large": torch.arange(32) + 2**60,
    }
    tensors = {name: x.to(device).requires_grad_(x.dtype == torch.float32) for name, x in tensors.items()}
    return {"torch": torch, "F": F, "math": math, "and_masks": and_masks, "or_masks": or_masks, **tensors}


SCORES = [
    "s + table[h, q - k + 32] + table[h, k - q] - columns[h, ids[b, k]]",
    "s * 0.2 * torch.log(q + 2) / 3 - torch.exp2(-(h + 1) * 8.0 / 2) * abs(q - k) + halves[h] * (k - q)",
    "30 * torch.tanh(s / 30) + torch.tanh(s * w) + torch.sigmoid(s + w) + F.silu(s) + F.softplus(s * 9)",
    "torch.exp(s * w) + torch.log1p(s * s * w) + torch.log2(s**2 + w) + torch.log10(k + w) + 2 ** (s * w)",
    "torch.sqrt(s**2 + w) * torch.rsqrt(k + w) + torch.sin(s * w) / (2 + torch.cos(s)) + (q + 1.0) ** w",
    "s.clamp(-1, 1) + s.clamp(max=w) + F.relu(s) + s.abs() + torch.max(s, table[h, k]) + torch.minimum(s, w)",
    "s + torch.relu(zero[h]) + torch.maximum(zero[h], zero[b]) + zero[h].abs() + table[h, k].detach()",
    "torch.where(q >= k, s, -math.inf).masked_fill(k == 3, 2.0) + torch.where(flags[b, k], 1.0, w) + (q > k) * 0.5",
    "s + (q / 3).floor() + (k / 4).ceil() + (k / 2).round() + ((q - k) / 4).trunc() + (q - k).sign() + (q - k) % 2.5",
    "s + table[h, (torch.log((q - k).abs().clamp(min=1) / 4) / math.log(8) * 5).long()] + (k / 7).half().to(s.dtype)",
    "table[h, k].type_as(s) + torch.ones_like(s) + torch.add(w, q, alpha=2) + (w - k) + w / (k + 1) + (k - 9.0) ** 3",
    "s.clamp_min(zero[h]) + (k + w) ** -1.5",
    "q - k",
]
MASKS = [
    "((q - k) // 3 == (k - 20) // -4) | ((q - k) % 5 == (k - q) % -3 + 2) | ((k - q) // 4 == (q - k) % 8)",
    "(torch.div(q - k, 3, rounding_mode='trunc') == torch.fmod(k - q, 4)) ^ (q // (h + 2) > 20 % (k + 1))",
    "((q * 1103515245 + k * 2**33) % 7 < 3) ^ ((q << 35) >> 34 > k) ^ ((~q & k | 5) > 9)",
    "2 ** (h + 2) > (q - k) ** 2",
    "(small[q] - small[k] < 100) ^ (small[q] + 200 > k) ^ (small[k].to(torch.int8) < 0) ^ (small[q] * k > 900)",
    "(times[q] - times[k] > 0.5) ^ (times[q] > 1e9 + 3.5) ^ (large[q] == large[k]) ^ (halves[h] * q > k)",
    "torch.logical_and(q % 2, flags[b, k]) | torch.logical_not(k) | (flags[b, q] == flags[0, -1 - k]) * (q > 9)",
    "and_masks(lambda b, h, q, k: q >= k, or_masks(lambda b, h, q, k: ids[b, q] == ids[b, k]))(b, h, q, k)",
    "q.new_zeros((), dtype=torch.bool)",
]


@pytest.mark.parametrize("text", SCORES, ids=range(len(SCORES)))
def test_score_operations(text, scope, device):
    parameters = [scope[name] for name in ("w", "zero", "table", "columns")]
    _check_score(eval(f"lambda s, b, h, q, k: {text}", scope), parameters, device)


@pytest.mark.parametrize("text", MASKS, ids=range(len(MASKS)))
def test_mask_operations(text, scope, device):
    _check_mask(eval(f"lambda b, h, q, k: {text}", scope), device)


@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_functions(seed, device):
    choices, (learned, fixed) = random.Random(seed), tensors_for(SIZES, device)
    _check_mask(mask_function(random_mask(choices), fixed), device)
    learned = [x.requires_grad_() for x in learned]
    _check_score(bound(score_function(random_score(choices), fixed), learned), learned, device)


def test_intervals_hold_every_value():
    _, fixed = tensors_for(SIZES, "cpu")
    for seed in range(150):
        program, captured = trace_mask(mask_function(random_mask(random.Random(seed)), fixed))
        lines = program.split(";")
        for end in range(1, len(lines)):
            prefix = ";".join(lines[:end])
            values, (low, high) = evaluate(prefix, _inputs("cpu"), captured), intervals(parse(prefix), SIZES)[-1]
            assert low <= values.min().item() <= values.max().item() <= high, prefix


def test_masks_of_transformers(scope, device):
    masks = pytest.importorskip("transformers.masking_utils")
    parts = (
        masks.sliding_window_causal_mask_function(9),
        masks.chunked_causal_mask_function(12, scope["ids"][:, 0]),
        masks.padding_mask_function(scope["flags"]),
        masks.add_offsets_to_mask_function(masks.causal_mask_function, 3, 4),
    )
    _check_mask(masks.or_masks(masks.and_masks(*parts), masks.packed_sequence_mask_function(scope["ids"])), device)


def test_an_index_outside_a_tensor_reads_its_nearest_entry(device):
    flags = GuardBands().place(torch.arange(9, device=device) % 4 == 2)
    far = torch.tensor([-(2**40), 2**40], device=device)
    b, _, q, k = every_position(SIZES, device)
    wanted = flags[torch.where(q < k, q - k + 9, q - k).clamp(0, 8)] | flags[b * 8]
    _check_mask(lambda b, h, q, k: flags[q - k] | flags[far[b]], device, wanted)


def test_a_stride_past_32_bits(device):
    flags = (torch.arange(32, device=device) % 3 == 0).as_strided((1, 32), (2**33, 1))
    _check_mask(lambda b, h, q, k: flags[0, k], device)


def test_lengths_values_and_closures_do_not_change_the_source():
    def functions(length):
        table, ids = torch.randn(4, 2 * length), torch.zeros(length, dtype=torch.int64)
        traced = trace_score(lambda s, b, h, q, k: s + table[h, q - k + 500] + table[h, ids[k] + (q - k) // 3])
        return kernel_functions(*traced, (1, 4, min(length, 500), min(length, 500))).function

    assert functions(600) is functions(7000)


def test_indices_may_come_one_at_a_time(scope):
    table, ids = scope["table"], scope["ids"]
    chained = trace_score(lambda s, b, h, q, k: s + table[h][ids[b][k]])
    assert chained[0] == trace_score(lambda s, b, h, q, k: s + table[h, ids[b, k]])[0]


def test_a_program_holds_only_what_its_result_needs():
    unused = torch.zeros(3)
    assert trace_mask(and_masks(lambda b, h, q, k: (unused[b], q >= k)[1], noop_mask)) == trace_mask(
        lambda b, h, q, k: q >= k
    )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("torch.erf(s)", "`erf`"),
        ("s.cumsum(0)", "`cumsum`"),
        ("s.add_(1)", "`add_`"),
        ("s if q > k else -s", "control flow"),
        ("s + min(q, k)", "control flow"),
        ("s + math.log(q)", "Python numbers"),
        ("s + [1, 2][h]", "Python numbers"),
        ("s + table[h]", r"shape \(2, 64\) under 1 indices"),
        ("s + table[h].sum()", r"shape \(2, 64\) under 1 indices"),
        ("s + table[h, q, k]", r"shape \(2, 64\) under 3 indices"),
        ("s + table[:, k]", "slice"),
        ("s + table[h, q / 2]", "an index of torch.float32"),
        ("torch.where(q, s, 0)", "a condition of torch.int64"),
        ("s & q", "`and` of torch.float32"),
        ("s.to(torch.complex64)", "complex64"),
        ("None", "NoneType"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_name(text, named, scope):
    with pytest.raises(ValueError, match=named):
        trace_score(eval(f"lambda s, b, h, q, k: {text}", scope))
