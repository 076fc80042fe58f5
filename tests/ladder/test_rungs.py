"""Every rung against float64: on the GPU if there is one, and otherwise the portable ones in the interpreter."""

import pytest
import torch

from tilewise import ladder
from tilewise._reference import largest_error, reference_attention
from tilewise._tools.judge import Judge
from tilewise._tools.rounding import Arithmetic
from tilewise.ladder._catalog import CATALOG

MARKS = {"cuda": [pytest.mark.gpu], "hopper": [pytest.mark.hopper]}
EXACT_RUNGS = [
    pytest.param(name, marks=MARKS.get(entry.needs, []))
    for name, entry in CATALOG.items()
    if entry.branch != "fp8" and name not in ("tma_depth_1", "tma_depth_2", "tma_depth_4")
]


def inputs(device, queries, keys, dim, batch=1, heads=2, dtype=torch.float16):
    """In flash-attn's layout, so that no stride is the contiguous one."""
    return [
        torch.randn(batch, length, heads, dim, device=device).to(dtype).transpose(1, 2)
        for length in (queries, keys, keys)
    ]


def assert_exact(name, q, k, v, causal):
    if CATALOG[name].uses_tma and q.is_cuda and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    out = ladder.rung(name)(q, k, v, causal=causal)
    assert out.dtype == q.dtype
    arithmetic = Arithmetic.of(q.dtype, q.device, stores_scores=CATALOG[name].needs == "pytorch")
    assert Judge(q, k, v, causal=causal).faults({"out": out}, arithmetic) == []


@pytest.mark.parametrize("name", EXACT_RUNGS)
@pytest.mark.parametrize(("queries", "keys", "causal"), [(133, 200, True), (20, 70, False)])
def test_ragged_lengths_and_a_padded_head(name, queries, keys, causal, device):
    assert_exact(name, *inputs(device, queries, keys, 24, batch=1 if causal else 2), causal)


@pytest.mark.parametrize("name", ["online_softmax", "tiled", "split_keys"])
def test_a_maximum_that_rises_from_block_to_block(name, device):
    q, k, v = inputs(device, 3, 1100, 16, heads=1)
    assert_exact(name, q, k * torch.linspace(0.1, 8, 1100, device=device).half()[:, None], v, True)


def test_a_share_in_which_early_rows_see_no_key(device):
    assert_exact("split_keys", *inputs(device, 16, 70, 16, heads=1), True)


@pytest.mark.parametrize("name", ["tiled", "keys_outer", "normalise_once"])
def test_fp32_is_not_rounded_to_16_bits(name, device):
    q, k, v = inputs(device, 40, 40, 16, heads=1, dtype=torch.float32)
    assert largest_error(ladder.rung(name)(q, k, v), reference_attention(q, k, v)[0]) < 1e-5


@pytest.mark.hopper
@pytest.mark.parametrize("causal", [False, True])
def test_fp8_is_near(causal, device):
    q, k, v = inputs(device, 133, 200, 64)
    exact = reference_attention(q, k, v, causal=causal)[0]
    assert (ladder.rung("fp8")(q, k, v, causal) - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("tiled", lambda q, k, v: (q[0], k, v), ValueError, "q has shape"),
        ("tiled", lambda q, k, v: (q, None, v), TypeError, "k is a NoneType"),
        ("tiled", lambda q, k, v: (q, k, v.float()), TypeError, "one dtype"),
        ("tiled", lambda q, k, v: (q, k[:, :1], v[:, :1]), ValueError, "grouped heads"),
        ("tiled", lambda q, k, v: (q, k[:, :, :4], v[:, :, :4]), ValueError, "rows with no key"),
        ("exp2", lambda q, k, v: (q.float(), k.float(), v.float()), TypeError, "exp2 rung takes"),
        ("exp2", lambda q, k, v: (q.requires_grad_(), k, v), ValueError, "q requires a gradient"),
        ("exp2", lambda *all: [x.repeat(1, 1, 1, 9) for x in all], ValueError, "head dims to 128"),
        ("tma_depth_2", lambda *all: [x[..., ::2] for x in all], ValueError, "TMA needs"),
        ("conflict_free", lambda *all: [x.cpu() for x in all], ValueError, "needs a CUDA GPU"),
    ],
)
def test_bad_input_is_refused_by_name(name, change, error, message, device):
    with pytest.raises(error, match=message):
        ladder.rung(name)(*change(*inputs(device, 8, 8, 16)), causal=True)


def test_an_unknown_name_lists_the_rungs():
    with pytest.raises(ValueError, match="use one of textbook, online_softmax"):
        ladder.rung("flash")
