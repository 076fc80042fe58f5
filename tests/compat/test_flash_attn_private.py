"""The private forward and backward functions of flash-attn 2 and FlashAttention-3, which other packages call."""

import inspect

import pytest
import torch

from tests.compat.flash_helpers import compare_batched, int32, normal, spans, tables
from tests.support.backends import backend  # noqa: F401
from tests.support.oracle import next_dropout_factors
from tilewise._kernels.shared.dropout_mask import every_place
from tilewise._ops.backward import gradients
from tilewise.compat import _flash_backward
from tilewise.compat import flash_attn_interface as fa3
from tilewise.compat.flash_attn import flash_attn_interface as fa2

GRADIENTS = ("dq", "dk", "dv")
# From dropout_p to alibi_slopes.
PLAIN = (0.0, None, False, -1, -1, 0.0, None)
CAUSAL = (0.0, None, True, -1, -1, 0.0, None)


def inputs(device, queries, keys, dtype=torch.bfloat16):
    """q, k, v and the upstream gradient. `queries` and `keys` are the axes before the heads."""
    return normal((*queries, 4, 64), (*keys, 2, 64), (*keys, 2, 64), (*queries, 4, 64), device=device, dtype=dtype)


def stale(*tensors):
    return [torch.full_like(x, torch.nan) for x in tensors]


def as_ours(lse):
    """flash-attn 2 gives +inf to a row with no key."""
    assert not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -torch.inf)


def compare_packed(found, q, k, v, dout, rows, keys, **options):
    """Each sequence has its place in `rows` and in `keys`. All other tokens must hold zeros."""
    places = {"out": rows, "dq": rows, "dk": keys, "dv": keys}
    for index, (row, key) in enumerate(zip(rows, keys, strict=True)):
        own = {name: x[None, :, row] if name == "lse" else x[None, places[name][index]] for name, x in found.items()}
        upstream = [] if dout is None else [dout[None, row]]
        compare_batched(own, q[None, row], k[None, key], v[None, key], *upstream, **options)
    for name in places.keys() & found.keys():
        rest = found[name].clone()
        for place in places[name]:
            rest[place] = 0
        assert not rest.any(), name


def test_flash_attn_2_dense(device):
    """The first rows see no key, and the gradients go into views of one tensor."""
    q, k, v, dout = inputs(device, (2, 9), (2, 6))
    slopes = torch.rand(4, device=device)
    options = (0.0, 0.3, True, 3, -1, 5.0, slopes)
    out, lse, mask, rng_state = fa2._flash_attn_forward(q, k, v, *options, False)
    assert mask.numel() == 0 and rng_state.shape == (2,) and lse[:, :, :3].isposinf().all()
    dq, dkv = stale(q, torch.stack([k, v], 2))
    fa2._flash_attn_backward(dout, q, k, v, out, lse, dq, *dkv.unbind(2), *options, True, rng_state)
    found = {"out": out, "lse": as_ours(lse), "dq": dq, "dk": dkv[:, :, 0], "dv": dkv[:, :, 1]}
    compare_batched(found, q, k, v, dout, scale=0.3, causal=True, window=(3, None), softcap=5.0, alibi_slopes=slopes)


def test_flash_attn_2_varlen(device):
    q, k, v, dout = inputs(device, (13,), (12,))
    offsets = int32([0, 3, 11], device), int32([0, 6, 10], device)
    out, lse, _, _ = fa2._flash_attn_varlen_forward(q, k, v, *offsets, 8, 6, *CAUSAL)
    found = dict(zip(GRADIENTS, stale(q, k, v), strict=True))
    fa2._flash_attn_varlen_backward(dout, q, k, v, out, lse, *found.values(), *offsets, 8, 6, *CAUSAL, False)
    compare_packed(found | {"out": out, "lse": as_ours(lse)}, q, k, v, dout, *map(spans, offsets), causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_rng_state_repeats_the_dropout(device, packed):
    q, k, v, dout = inputs(device, (1, 7), (1, 9))
    factors = next_dropout_factors(0.4, *every_place(1, 4, 7, 9, device=device))
    forward, backward, lengths, at = fa2._flash_attn_forward, fa2._flash_attn_backward, (), slice(None)
    if packed:
        forward, backward, at = fa2._flash_attn_varlen_forward, fa2._flash_attn_varlen_backward, 0
        lengths = int32([0, 7], device), int32([0, 9], device), 7, 9
    options, targets = (*lengths, 0.4, *PLAIN[1:]), stale(q, k, v)
    out, lse, _, rng_state = forward(q[at], k[at], v[at], *options, True)
    arguments = dout[at], q[at], k[at], v[at], out, lse, *(x[at] for x in targets), *options, False
    with pytest.raises(ValueError, match="rng_state is None"):
        backward(*arguments)
    assert all(x.isnan().all() for x in targets)
    backward(*arguments, rng_state)
    found = dict(zip(GRADIENTS, targets, strict=True), out=out.view(q.shape))
    compare_batched(found, q, k, v, dout, dropout_factors=factors)


def test_each_part_of_the_keys_gives_its_share(backend, monkeypatch):  # noqa: F811
    """As in a ring, on each backend. The first query sees neither part, and the next five only the first."""
    q, k, v, dout = inputs(backend.device, (1, 12), (1, 11), backend.half)
    # Cutting both ends the diagonal where the whole problem has it.
    parts = [(slice(None), slice(5), (0.0, None, False, -1, 6, 0.0, None)), (slice(6, None), slice(5, None), CAUSAL)]
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    out, lse = backend.attention(*heads_first, causal=True, return_lse=True)
    out = out.transpose(1, 2)
    # The two versions mark that query's row differently.
    lse[0, :2, 0] = torch.inf

    def on_this_backend(tensors, options, *rest, **named):
        return gradients(tensors, options._replace(backend=backend.name), *rest, **named)

    monkeypatch.setattr(_flash_backward, "gradients", on_this_backend)
    dq, (dk, dv) = torch.zeros_like(q, dtype=torch.float32), stale(k, v)
    for rows, keys, options in parts:
        share = torch.empty_like(q[:, rows])
        tensors = dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[..., rows]
        fa2._flash_attn_backward(*tensors, share, dk[:, keys], dv[:, keys], *options, False)
        dq[:, rows] += share
    compare_batched({"out": out, "dq": dq.to(q.dtype), "dk": dk, "dv": dv}, q, k, v, dout, causal=True)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("starts", "ends"), [(None, [5, 3]), ([2, 1], None), ([2, 1], [5, 3])])
def test_flash_attn_2_varlen_on_some_of_the_keys(device, starts, ends, paged):
    q, k, v, _ = inputs(device, (5,), (16,))
    offsets, table = (int32([0, 2, 5], device), int32([0, 8, 16], device)), int32([[1], [0]], device)
    keys = [x.unflatten(0, (2, 8)).flip(0) if paged else x for x in (k, v)]
    out, lse, _, _ = fa2._flash_attn_varlen_forward(
        q, *keys, *offsets, 3, 8, *CAUSAL,
        block_table=table if paged else None,
        leftpad_k=starts and int32(starts, device),
        seqused_k=ends and int32(ends, device),
    )  # fmt: skip
    used = [slice(8 * i + (starts or [0, 0])[i], 8 * i + (ends or [8, 8])[i]) for i in range(2)]
    compare_packed({"out": out, "lse": as_ours(lse)}, q, k, v, None, spans(offsets[0]), used, causal=True)


def test_the_compiled_module_fills_out_and_makes_missing_gradients(device):
    q, k, v, dout = inputs(device, (1, 5), (1, 7))
    module, (target, packed_target), offsets = fa2.flash_attn_gpu, stale(q, q[0]), int32([[0, 5], [0, 7]], device)
    out, lse, _, _ = module.fwd(q, k, v, target, None, *CAUSAL[:-1], False, None)
    *found, _ = module.bwd(dout, q, k, v, out, lse, None, None, None, None, *CAUSAL[:-1], False, None, None)
    assert out is target
    compare_batched(dict(zip(GRADIENTS, found, strict=True), out=out), q, k, v, dout, causal=True)
    options = 5, 7, 0.0, None, False, True, -1, -1, 0.0, False
    out, *_ = module.varlen_fwd(q[0], k[0], v[0], packed_target, *offsets, None, None, None, None, *options, None)
    assert out is packed_target
    compare_batched({"out": out[None]}, q, k, v, causal=True)
    with pytest.raises(ValueError, match="generator"):
        module.fwd(q, k, v, None, None, *CAUSAL[:-1], False, torch.Generator())


@pytest.mark.parametrize(
    ("window", "causal"),
    [({"window_size_left": 3}, "is_causal"), ({"window_size": (3, -1)}, "causal")],
    ids=["today's names", "older names"],
)
def test_flash_attention_3_dense(device, window, causal):
    q, k, v, dout = inputs(device, (2, 9), (2, 6))
    options = {"softmax_scale": 0.3, "softcap": 5.0} | window
    out, lse, _, _ = fa3._flash_attn_forward(q, k, v, causal=True, **options)
    found = dict(zip(GRADIENTS, stale(q, k, v), strict=True))
    fa3._flash_attn_backward(dout, q, k, v, out, lse, **found, **options, **{causal: True})
    found |= {"out": out, "lse": lse}
    compare_batched(found, q, k, v, dout, scale=0.3, causal=True, window=(3, None), softcap=5.0)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("batched", ["", "q", "k", "qk"])
def test_flash_attention_3_varlen(device, batched, used):
    q, k, v, dout = inputs(device, (10,), (14,))
    ends = int32([0, 5, 10], device), int32([0, 7, 14], device)
    offsets = [None if side in batched else x for side, x in zip("qk", ends, strict=True)]
    lengths = [int32([3, 5], device), int32([6, 2], device)] if used else [None, None]

    def theirs(side, *tensors):
        return [x.unflatten(0, (2, -1)) if side in batched else x for x in tensors]

    found = dict(zip(GRADIENTS, stale(q, k, v), strict=True))
    tensors = *theirs("q", q), *theirs("k", k, v)
    out, lse, _, _ = fa3._flash_attn_forward(*tensors, *[None] * 4, *offsets, None, *lengths, 5, 7, causal=True)
    targets = *theirs("q", found["dq"]), *theirs("k", found["dk"], found["dv"])
    fa3._flash_attn_backward(*theirs("q", dout), *tensors, out, lse, *offsets, *lengths, 5, 7, *targets, is_causal=True)
    found |= {"out": out.view(q.shape), "lse": lse.transpose(0, 1).flatten(1) if "q" in batched else lse}
    places = ([slice(3), slice(5, 10)], [slice(6), slice(7, 9)]) if used else map(spans, ends)
    compare_packed(found, q, k, v, dout, *places, causal=True)


@pytest.mark.parametrize("name", ["out_", "out"])
def test_flash_attention_3_fills_out(device, name):
    q, k, v, _ = inputs(device, (2, 5), (2, 7))
    (target,) = stale(q)
    out, lse, _, _ = fa3._flash_attn_forward(q, k, v, **{name: target})
    assert out is target
    compare_batched({"out": out, "lse": lse}, q, k, v)


def test_flash_attention_3_on_pages(device):
    """Megatron's call for a step of inference."""
    q, k, v, _ = inputs(device, (5,), (16,))
    out, lse, _, _ = fa3._flash_attn_forward(
        q, *(x.unflatten(0, (2, 8)) for x in (k, v)), out=None, out_=None, cu_seqlens_q=int32([0, 2, 5], device),
        seqused_k=int32([4, 7], device), page_table=int32([[1], [0]], device), causal=True, window_size=(-1, -1),
        window_size_left=-1, window_size_right=-1, num_splits=0,
    )  # fmt: skip
    places = [slice(2), slice(2, 5)], [slice(8, 12), slice(7)]
    compare_packed({"out": out, "lse": lse}, q, k, v, None, *places, causal=True)


def test_flash_attention_3_appends_as_its_cached_call_does(device):
    (q, *caches, _), (_, k, v, _) = inputs(device, (2, 2), (3, 8)), inputs(device, (2, 2), (2, 2))
    cos, sin = (x.to(device) for x in tables(8, 16))
    lengths, rows, padding, starts = int32([[4, 5], [2, 0], [1, 2], [0, 3]], device)
    shared = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False, "causal": True, "num_splits": 1}
    copies = [x.clone() for x in caches]
    wanted = fa3.flash_attn_with_kvcache(
        q, *copies, k, v, cache_seqlens=lengths, cache_batch_idx=rows, cache_leftpad=padding, rotary_seqlens=starts,
        return_softmax_lse=True, **shared,
    )  # fmt: skip
    found = fa3._flash_attn_forward(
        q, *caches, k, v, seqused_k=lengths, kv_batch_idx=rows, leftpad_k=padding, seqlens_rotary=starts, **shared
    )
    torch.testing.assert_close((*found, *caches), (*wanted, *copies), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_size": (2, 0), "window_size_left": 3}, "window_size is .* window_size_left"),
        ({"out": torch.empty(1, 5, 4, 64), "out_": torch.empty(1, 5, 4, 64)}, "both out_ and out"),
        ({"leftpad_k": int32([1]), "seqused_q": int32([2])}, "leftpad_k cannot go with seqused_q"),
    ],
)
def test_flash_attention_3_refuses_contradictions(arguments, message):
    with pytest.raises(ValueError, match=message):
        fa3._flash_attn_forward(*inputs(torch.device("cpu"), (1, 5), (1, 7))[:3], **arguments)


def test_the_backward_pass_refuses_float32(device):
    q, k, v, dout = inputs(device, (1, 5), (1, 7), torch.float32)
    out, lse, _, _ = fa2._flash_attn_forward(q, k, v, *PLAIN, False)
    with pytest.raises(TypeError, match=r"q is torch\.float32; .* float16 or bfloat16"):
        fa2._flash_attn_backward(dout, q, k, v, out, lse, *stale(q, k, v), *PLAIN, False)


def test_autocast_changes_nothing(device):
    q, k, v, dout = inputs(device, (1, 5), (1, 7), torch.float16)
    found = dict(zip(GRADIENTS, stale(q, k, v), strict=True))
    with torch.autocast(device.type, torch.bfloat16):
        out, lse, _, _ = fa2._flash_attn_forward(q, k, v, *PLAIN, False)
        fa2._flash_attn_backward(dout, q, k, v, out, lse, *found.values(), *PLAIN, False)
    assert out.dtype == torch.float16
    compare_batched(found | {"out": out}, q, k, v, dout)


def test_both_passes_compile(device):
    def step(q, k, v, dout):
        out, lse, _, rng_state = fa2._wrapped_flash_attn_forward(q, k, v, *CAUSAL, False)
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        fa2._wrapped_flash_attn_backward(dout, q, k, v, out, lse, dq, dk, dv, *CAUSAL, False, rng_state)
        return {"out": out, "dq": dq, "dk": dk, "dv": dv}

    tensors = inputs(device, (1, 5), (1, 7))
    compare_batched(torch.compile(step, fullgraph=True, backend="aot_eager")(*tensors), *tensors, causal=True)


_SCORES = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
_LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_BACKWARD = "dout q k v out softmax_lse"
SIGNATURES = [
    (fa2._flash_attn_forward, f"q k v {_SCORES} return_softmax"),
    (fa2._flash_attn_backward, f"{_BACKWARD} dq dk dv {_SCORES} deterministic rng_state"),
    (
        fa2._flash_attn_varlen_forward,
        f"q k v {_LENGTHS} {_SCORES} return_softmax block_table leftpad_k seqused_k zero_tensors",
    ),
    (
        fa2._flash_attn_varlen_backward,
        f"{_BACKWARD} dq dk dv {_LENGTHS} {_SCORES} deterministic rng_state zero_tensors",
    ),
    (
        fa3._flash_attn_forward,
        "q k v k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q "
        "max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale "
        "v_descale softmax_scale causal window_size_left window_size_right attention_chunk softcap rotary_interleaved "
        "scheduler_metadata num_splits pack_gqa sm_margin",
    ),
    (
        fa3._flash_attn_backward,
        f"{_BACKWARD} cu_seqlens_q cu_seqlens_k sequed_q sequed_k max_seqlen_q max_seqlen_k dq dk dv softmax_scale "
        "is_causal window_size_left window_size_right softcap deterministic sm_margin",
    ),
]


@pytest.mark.parametrize(("function", "names"), SIGNATURES, ids=range(len(SIGNATURES)))
def test_callers_can_inspect_the_signature(function, names):
    assert inspect.isfunction(function)
    assert inspect.getfullargspec(function).args == names.split()
