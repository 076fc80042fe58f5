"""torch's own calls, after `activate_flash_attention_impl("TILEWISE")`."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from tests.pytorch.activation import tilewise_activated
from tests.support.backends import AUTOMATIC
from tests.support.oracle import check_dense, check_packed, compare, results_of

aten = torch.ops.aten
VARLEN_ARGUMENTS = inspect.signature(varlen.varlen_attn).parameters


def needs(argument):
    return pytest.mark.skipif(argument not in VARLEN_ARGUMENTS, reason=f"this torch's varlen_attn has no {argument}")


@pytest.fixture
def activated():
    with tilewise_activated(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield


def varlen_attn(q, k, v, q_offsets, k_offsets, return_lse, causal=False, window=None, **options):
    if "window_size" in VARLEN_ARGUMENTS:
        options["window_size"] = window or ((-1, 0) if causal else (-1, -1))
    else:
        options["is_causal"] = causal
    if q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True
    aux = varlen.AuxRequest(lse=return_lse)
    return varlen.varlen_attn(q, k, v, q_offsets, k_offsets, len(q), len(k), return_aux=aux, **options)


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize(
    ("kv_heads", "options"),
    [
        (4, {}),
        (4, {"causal": True}),
        pytest.param(4, {"window": (2, 1), "scale": 0.3}, marks=needs("window_size")),
        pytest.param(2, {"causal": True}, marks=needs("enable_gqa")),
    ],
)
def test_varlen_attn(runs, kv_heads, options):
    offsets = AUTOMATIC.offsets([3, 7, 2]), AUTOMATIC.offsets([5, 4, 6])
    qkv = AUTOMATIC.packed_qkv(12, 15, heads=4, kv_heads=kv_heads)
    check_packed(SimpleNamespace(varlen_attention=varlen_attn), *qkv, *offsets, **options)
    assert len(runs) == 1


@needs("block_table")
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn_on_a_cache(paged):
    q, (k, v) = AUTOMATIC.normal(4, 2, 64), AUTOMATIC.normal(2, 2, 32, 2, 64)
    used, options = [20, 5], {"window_size": (-1, 0)}
    for row, length in enumerate(used):
        k[row, length:] = v[row, length:] = torch.nan
    caches = [x.flatten(0, 1) for x in (k, v)]
    if paged:
        caches = [x.view(4, 16, 2, 64).flip(0) for x in caches]
        options |= {"block_table": AUTOMATIC.indices([[3, 2], [1, 0]]), "num_splits": 1}
    call = (q, *caches, AUTOMATIC.offsets([3, 1]), AUTOMATIC.offsets([32, 32]), 3, 32)
    out = varlen.varlen_attn(*call, seqused_k=AUTOMATIC.indices(used), **options)
    for row, rows in enumerate((slice(3), slice(3, 4))):
        found, *qkv = (x.transpose(0, 1)[None] for x in (out[rows], q[rows], k[row, : used[row]], v[row, : used[row]]))
        compare({"out": found}, *qkv, causal=True)
    written = torch.empty_like(q)
    varlen.varlen_attn_out(written, *call, seqused_k=AUTOMATIC.indices(used), **options)
    assert torch.equal(written, out)


def flash_sdpa(q, k, v, return_lse, causal=False, dropout_p=0.0, scale=None):
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, causal, scale=scale)[:2]


def flash_forward(q, k, v, return_lse, window):
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    tokens = [x.transpose(1, 2) for x in (q, k, v)]
    out, lse, *_ = aten._flash_attention_forward(*tokens, None, None, q.shape[2], k.shape[2], 0, False, False, **sides)
    return out.transpose(1, 2), lse


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize(
    ("call", "options"),
    [
        (flash_sdpa, {"causal": True, "scale": 0.3}),
        (flash_sdpa, {"dropout_p": 0.3}),
        (flash_forward, {"window": (3, 1)}),
    ],
)
def test_the_dense_operators(runs, call, options):
    check_dense(SimpleNamespace(attention=call), *AUTOMATIC.qkv(6, 9, batch=2, heads=4, kv_heads=2), **options)
    assert len(runs) == 1


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("name", ["alibi_slopes", "seqused_k"])
def test_refusals(name):
    q, k, v = AUTOMATIC.qkv(4)
    with pytest.raises(ValueError, match=name):
        aten._flash_attention_forward(q, k, v, None, None, 2, 2, 0, False, False, **{name: AUTOMATIC.indices([1])})
    with pytest.raises(ValueError, match="return_debug_mask"):
        aten._scaled_dot_product_flash_attention(q, k, v, return_debug_mask=True)


def test_only_activation_changes_torch():
    assert "TILEWISE" in attention.list_flash_attention_impls()
    with tilewise_activated():
        assert attention.current_flash_attention_impl() == "TILEWISE"
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        aten._scaled_dot_product_flash_attention(*torch.ones(3, 1, 1, 2, 8))


@pytest.mark.gpu
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_pinned_to_flash(runs, compiled):
    q, k, v, d_out = AUTOMATIC.normal(4, 2, 300, 4, 64).transpose(2, 3)

    def call(*qkv):
        return functional.scaled_dot_product_attention(*qkv, is_causal=True)

    compare(results_of(torch.compile(call) if compiled else call, q, k, v, d_out), q, k, v, d_out, causal=True)
    assert len(runs) == 1
