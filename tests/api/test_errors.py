"""Bad arguments raise before anything runs, with a message that names the argument."""

import pytest
import torch

import tilewise
from tests.support.fp8 import E4M3
from tests.support.memory import assert_same_bits


def ones(*shape, dtype=torch.float16, **options):
    return torch.ones(shape, dtype=dtype, **options)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def cases(*rows):
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=[row[2] for row in rows])


FP8 = {name: ones(2, 4, 8, 16, dtype=E4M3) for name in "qkv"}
LEARNED = ones(2, 4, 8, 16, requires_grad=True)
TOO_LONG = ones(2, 4, 1, 16).expand(2, 4, 2**29 + 1, 16)


@cases(
    ({"q": [1.0]}, TypeError, "q is a list; it must be a tensor"),
    ({"k": ones(4, 8, 16)}, ValueError, r"k has shape \(4, 8, 16\); it must be \(batch, heads, seq, dim\)"),
    ({"v": ones(2, 4, 9, 16)}, ValueError, "only their last dimensions may differ"),
    ({"q": ones(3, 4, 8, 16)}, ValueError, "k has a batch of 2 but q has 3"),
    ({"q": ones(2, 6, 8, 16)}, ValueError, "k has 4 heads, which does not divide q's 6"),
    (dict.fromkeys("kv", ones(2, 0, 8, 16)), ValueError, "k has 0 heads"),
    ({"k": ones(2, 4, 8, 32)}, ValueError, "k has head dim 32 but q has 16"),
    ({"v": ones(2, 4, 8, 0)}, ValueError, "v has head dim 0"),
    ({"v": ones(2, 4, 8, 513)}, ValueError, "v has head dim 513, and the limit is 512"),
    ({"q": TOO_LONG}, ValueError, "q has room for 536870913 tokens"),
    (dict.fromkeys("kv", TOO_LONG), ValueError, "k has room for 536870913 tokens"),
    ({"q": ones(2, 4, 8, 16, dtype=torch.int32)}, TypeError, "q is torch.int32; cast it"),
    ({"v": ones(2, 4, 8, 16).float()}, TypeError, "v is torch.float32 but q is torch.float16"),
    ({"k": ones(2, 4, 8, 16, device="meta")}, ValueError, "k is on meta but q is on cpu"),
    ({"sinks": ones(4, device="meta")}, ValueError, "sinks is on meta"),
    ({"scale": torch.ones(2)}, TypeError, "scale is a Tensor; it must be one real number"),
    ({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale requires a gradient"),
    ({"scale": 1e39}, ValueError, r"scale is 1e\+39"),
    ({"scale": -3e38}, ValueError, r"scale is -3e\+38"),
    ({"softcap": 3e38}, ValueError, r"softcap is 3e\+38"),
    ({"softcap": 1e-46}, ValueError, "softcap is 1e-46"),
    ({"softcap": 1e30, "scale": 1e-20}, ValueError, r"softcap is 1e\+30"),
    ({"softcap": 1e-30, "scale": 1e20}, ValueError, "softcap is 1e-30"),
    (FP8 | {"q_scale": 1e39}, ValueError, r"q_scale is 1e\+39"),
    ({"scale": torch.nan}, ValueError, "scale is nan"),
    ({"window": 4}, TypeError, "window is a int; it must be a pair"),
    ({"window": (1.5, 0)}, TypeError, r"window\[0\] is a float"),
    ({"window": (-1, 0)}, ValueError, "window holds -1"),
    ({"softcap": 0}, ValueError, "softcap is 0.0; it must be positive"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ({"mask": [True]}, TypeError, "mask is a list"),
    ({"mask": ones(8, 8)}, TypeError, "mask is torch.float16, not torch.bool; .* as bias"),
    ({"mask": ones(8, 7).bool()}, ValueError, r"mask has shape \(8, 7\); it must broadcast"),
    ({"bias": ones(8, 8).bool()}, TypeError, "bias is torch.bool.* as mask"),
    ({"bias": ones(1, 2, 4, 8, 8)}, ValueError, "bias has shape"),
    ({"alibi_slopes": ones(3)}, ValueError, r"alibi_slopes has shape \(3,\)"),
    ({"alibi_slopes": ints(1, 2, 3, 4)}, TypeError, "alibi_slopes is torch.int32"),
    ({"alibi_slopes": ones(4, requires_grad=True)}, ValueError, "alibi_slopes requires a gradient"),
    ({"sinks": ones(1)}, ValueError, r"sinks has shape \(1,\); it must be \(4,\)"),
    ({"backend": "cudnn"}, ValueError, "backend is 'cudnn'; use"),
    ({"backend": "hopper"}, ValueError, "backend='hopper' cannot run this call: .+; leave backend unset"),
    ({"k_scale": 2.0}, ValueError, "k_scale is given, but k is torch.float16"),
    ({"q": FP8["q"]}, TypeError, "FP8 q needs FP8 k"),
    (FP8 | {"q_scale": ones(2, 4)}, TypeError, "q_scale is torch.float16; cast it to float32"),
    (FP8 | {"k_scale": ones(3).float()}, ValueError, r"k_scale has shape \(3,\)"),
    (FP8 | {"v_scale": ones(2, 4, 2).float()}, ValueError, r"v_scale has shape .*\(batch, heads, blocks\)"),
    (FP8 | {"v": LEARNED}, ValueError, "FP8 attention has no backward pass"),
    ({"precision": "int8"}, ValueError, "precision is 'int8'"),
    (FP8 | {"precision": "fp8"}, TypeError, "cast q, k and v to one 16-bit dtype"),
    ({"precision": "fp8", "q_scale": 1.0}, ValueError, "takes its scales from the data"),
    ({"precision": "fp8", "q": LEARNED}, ValueError, "precision='fp8' has no backward pass"),
)
@pytest.mark.parametrize("call", [tilewise.attention, tilewise.explain])
def test_dense(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**{name: ones(2, 4, 8, 16) for name in "qkv"} | changes)


@cases(
    ({"q": ones(1, 8, 4, 16)}, ValueError, r"q has shape .*; it must be \(tokens, heads, dim\)"),
    ({"q_offsets": None}, TypeError, "q_offsets is None"),
    ({"q_offsets": [0, 8]}, TypeError, "q_offsets is a list"),
    ({"q_offsets": ints(0, 8).long()}, TypeError, "q_offsets is torch.int64; cast it to torch.int32"),
    ({"q_offsets": ints(0, 8)[None]}, ValueError, r"q_offsets has shape \(1, 2\)"),
    ({"q_offsets": ints()}, ValueError, "q_offsets is empty"),
    ({"q_offsets": ints(0, 8).to("meta")}, ValueError, "q_offsets is on meta"),
    ({"k_offsets": ints(0, 8)}, ValueError, r"k_offsets has shape \(2,\); it must be \(3,\)"),
    ({"q": ones(9, 4, 16)}, ValueError, "k needs its own offsets"),
    ({"v": ones(9, 4, 16)}, ValueError, r"k has shape \(8, 4, 16\) and v \(9, 4, 16\)"),
    ({"alibi_slopes": ones(3, 4)}, ValueError, r"broadcast to \(sequences, heads\) = \(2, 4\)"),
    (dict.fromkeys("qkv", ones(8, 4, 16, dtype=E4M3)), TypeError, "which packed batches do not take"),
)
def test_packed(changes, error, message):
    with pytest.raises(error, match=message):
        tilewise.varlen_attention(**{name: ones(8, 4, 16) for name in "qkv"} | {"q_offsets": ints(0, 3, 8)} | changes)


TABLES = ones(8, 4), ones(8, 4)


@cases(
    ({"k_cache": ones(2, 8, 16)}, ValueError, "k_cache has shape"),
    ({"cache_lengths": [1, 2]}, TypeError, "cache_lengths is a list"),
    ({"cache_lengths": ints(1, 2).long()}, TypeError, "cache_lengths is torch.int64"),
    ({"cache_lengths": ints(1)}, ValueError, r"cache_lengths has shape \(1,\); it must be \(2,\)"),
    ({"cache_lengths": 8}, ValueError, "cache_lengths is 8, with 1 new tokens, but the cache holds 0 to 8"),
    ({"cache_lengths": -1}, ValueError, "cache_lengths is -1"),
    ({"cache_rows": ints(0)}, ValueError, "cache_rows has shape"),
    ({"left_padding": ones(2)}, TypeError, "left_padding is torch.float16"),
    ({"block_table": ints(0, 1)}, ValueError, r"block_table has shape \(2,\)"),
    ({"block_table": ints(0, 1)[None]}, ValueError, "block_table has 1 rows for 2 sequences"),
    (dict.fromkeys(["k_cache", "v_cache"], ones(1, 2, 8, 16)), ValueError, "k_cache has 1 rows for 2 sequences"),
    (
        dict.fromkeys(["k_cache", "v_cache"], ones(0, 2, 8, 16)) | {"block_table": ints(0, 0)[:, None]},
        ValueError,
        "at least one page",
    ),
    ({"v": None}, ValueError, "v is missing"),
    ({"k": ones(2, 4, 1, 16)}, ValueError, r"k has shape \(2, 4, 1, 16\), but q and k_cache need \(2, 2, 1, 16\)"),
    ({"v": ones(2, 2, 1, 16).float()}, TypeError, "cast new keys and values to q's dtype"),
    ({"v": ones(2, 2, 1, 16, device="meta")}, ValueError, "v is on meta"),
    (dict.fromkeys("kv", ones(2, 2, 9, 16)), ValueError, "k holds 9 new tokens, but the cache has room for 8"),
    ({"v_cache": ones(1, 2, 8, 16).expand(2, 2, 8, 16)}, ValueError, "v_cache is an expanded view"),
    ({"q": ones(2, 4, 0, 16)}, ValueError, "q has no queries, but k has new tokens"),
    ({"q": ones(2, 3, 1, 16)}, ValueError, "does not divide"),
    ({"q": ones(2, 4, 1, 16, requires_grad=True)}, ValueError, "cached_attention has no backward pass"),
    ({"k": ones(2, 2, 1, 16, requires_grad=True)}, ValueError, "call it under torch.no_grad"),
    ({"rotary": TABLES, "k": None, "v": None}, ValueError, "rotary turns q and the new keys, but there are none"),
    ({"rotary": TABLES[0]}, TypeError, "rotary must be a pair of tensors"),
    ({"rotary": TABLES, "q": ones(2, 4, 2, 16)}, ValueError, "rotary needs a new key for each query"),
    ({"rotary": (ones(8, 9), ones(8, 9))}, ValueError, "with n from 1 to 8"),
    ({"rotary": (ones(7, 4), ones(7, 4))}, ValueError, "rotary covers 7 positions"),
    ({"rotary": (TABLES[0], TABLES[1].int())}, TypeError, "cast both tables"),
    ({"splits": 0}, ValueError, "splits is 0"),
    ({"splits": 2.0}, TypeError, "splits is a float"),
    ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
    ({"backend": "hopper"}, ValueError, "backend='hopper' cannot run this call"),
)
def test_cached_call_leaves_the_cache_as_it_was(changes, error, message):
    caches = {name: torch.randn(2, 2, 8, 16).half() for name in ("k_cache", "v_cache")}
    before = {name: cache.clone() for name, cache in caches.items()}
    good = {"q": ones(2, 4, 1, 16), "k": ones(2, 2, 1, 16), "v": ones(2, 2, 1, 16), "cache_lengths": ints(1, 2)}
    with pytest.raises(error, match=message):
        tilewise.cached_attention(**good | caches | changes)
    assert_same_bits(caches, before)


@cases(
    ({"x": ones(8, 16)}, ValueError, "x has shape"),
    ({"x": ones(1, 1, 8, 16).double()}, TypeError, "x is torch.float64"),
    ({"dtype": torch.int8}, TypeError, "dtype is torch.int8"),
    ({"per": "token"}, ValueError, "per is 'token'"),
    ({"x": ones(1, 1, 8, 528)}, ValueError, "x has head dim 528"),
    ({"x": ones(1, 1, 8, 24), "rotate": True}, ValueError, "a multiple of 16, not 24"),
    ({"x": LEARNED}, ValueError, "quantize_fp8 has no backward pass"),
)
def test_quantize(changes, error, message):
    with pytest.raises(error, match=message):
        tilewise.quantize_fp8(**{"x": ones(1, 1, 8, 16)} | changes)


OUT, LSE = ones(1, 2, 3, 4), ones(1, 2, 3).float()


@cases(
    ({"parts": []}, ValueError, "at least one"),
    ({"parts": [OUT]}, TypeError, r"parts\[0\] is not an \(output, log-sum-exp\) pair"),
    ({"parts": [(OUT, LSE), (OUT[..., :2], LSE)]}, ValueError, r"parts\[1\] has an output of shape"),
    ({"parts": [(OUT, LSE.mT)]}, ValueError, r"log-sum-exp of shape \(1, 3, 2\); it must be \(1, 2, 3\)"),
    ({"parts": [(OUT, LSE.half())]}, TypeError, "keep it in float32"),
    ({"parts": [(OUT, LSE), (OUT, LSE.to("meta"))]}, ValueError, "move the parts to one device"),
)
def test_merge(changes, error, message):
    with pytest.raises(error, match=message):
        tilewise.merge_attention(**changes)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_packed_sequence_must_have_room_after_an_int_length(device, compiled):
    torch.compiler.reset()
    call = tilewise.cached_attention
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    x = ones(6, 2, 64, dtype=torch.bfloat16, device=device)
    caches = [x.new_zeros(2, 2, 8, 64) for _ in "kv"]
    with pytest.raises(ValueError, match="cache_lengths is 5, with 4 new tokens"):
        call(x, *caches, 5, k=x, v=x, q_offsets=ints(0, 4, 6).to(device))
    assert not torch.cat(caches).any()
    # Four of the tokens belong to no sequence.
    call(x, *caches, 7, k=x, v=x, q_offsets=ints(0, 1, 2).to(device))
    assert torch.cat(caches).sum((0, 1, 3)).tolist() == [0] * 7 + [512]


def test_the_torch_backend_has_no_limit_on_head_dim():
    x = ones(1, 1, 2, 520)
    assert_same_bits(tilewise.attention(x, x, x, backend="torch"), x)
