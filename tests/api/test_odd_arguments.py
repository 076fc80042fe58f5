"""Every public call, with odd values for each argument, gives a result or an error that names that argument."""

import inspect

import pytest
import torch

import tilewise
from tests.distributed.test_one_process import one_rank  # noqa: F401
from tests.support.flex import causal
from tests.support.odd_values import odd_arguments
from tilewise import distributed

E4M3 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def qkv(dtype=torch.float32, names="qkv"):
    return {name: ones(2, heads, 4, 16, dtype=dtype) for name, heads in zip(names, (4, 2, 2), strict=True)}


BY_HEAD = {"alibi_slopes": ones(4), "sinks": ones(4)}
DENSE = qkv() | BY_HEAD | {"mask": ones(4, 4).bool(), "bias": ones(4, 4), "window": (2, 1), "chunk": 3}
FP8 = qkv(E4M3) | {"q_scale": ones(2, 4), "k_scale": ones(2, 2, 1), "v_scale": 2.0}
TOKENS = {"q": ones(3, 4, 16), "k": ones(3, 2, 16), "v": ones(3, 2, 16), "q_offsets": ints(0, 1, 3)}
PACKED = TOKENS | {"k_offsets": ints(0, 2, 3), "chunk": 2}
CACHED = qkv() | {"k_cache": ones(2, 2, 8, 16), "v_cache": ones(2, 2, 8, 16), "cache_lengths": ints(1, 2)}
CACHED |= {"rotary": (ones(8, 4), ones(8, 4)), "cache_rows": ints(1, 0), "left_padding": ints(0, 1)}
PAGED = TOKENS | dict.fromkeys(["k_cache", "v_cache"], ones(4, 2, 2, 16, dtype=E4M3))
PAGED |= {"cache_lengths": 2, "block_table": ints(0, 1, 2, 3).view(2, 2), "k_scale": ones(2), "v_scale": 2.0}
PAGED |= {"chunk": 2}
CHOSEN = qkv() | {"indices": torch.zeros(2, 2, 4, 3, dtype=torch.int32), "out": ones(2, 4, 4, 16)}
DRAFTS = {"q": ones(2, 4, 2, 16), "cache_lengths": 4, "parents": ints(-1, 0)[None], "k_scale": ones(2, 2, 8)}
DRAFTS |= dict.fromkeys(["k_cache", "v_cache"], ones(2, 2, 8, 16, dtype=E4M3))
WRITE = {name: PAGED[name] for name in ("k", "v", "k_cache", "v_cache", "k_scale")}
WRITE |= {"slots": ints(0, -1, 5), "v_scale": ones(4, 2, 2)}
AS_TORCH = qkv(names=("query", "key", "value")) | {"enable_gqa": True}
SDPA = AS_TORCH | {"attn_mask": ones(4, 4)}
BLOCKS = {"mask_mod": causal, "B": 2, "H": 4, "Q_LEN": 4, "KV_LEN": 4, "device": "cpu", "BLOCK_SIZE": (128, 128)}
FLEX = AS_TORCH | {"score_mod": lambda score, b, h, q, k: score + BY_HEAD["sinks"][h]}
FLEX |= {"block_mask": tilewise.create_block_mask(**BLOCKS)}
PART = (ones(1, 2, 3, 4), ones(1, 2, 3))

# The function, a valid call, and whether to try the arguments that the call leaves out.
CALLS = {
    "dense": (tilewise.attention, DENSE, True),
    "FP8": (tilewise.attention, FP8, False),
    "quantising": (tilewise.attention, qkv(torch.bfloat16) | {"precision": "fp8"}, False),
    "packed": (tilewise.varlen_attention, PACKED, True),
    "cached": (tilewise.cached_attention, CACHED, True),
    "paged": (tilewise.cached_attention, PAGED, False),
    "chosen": (tilewise.attention, CHOSEN, False),
    "drafts": (tilewise.cached_attention, DRAFTS, False),
    "write": (tilewise.write_cache, WRITE, True),
    "explain dense": (tilewise.explain, DENSE | {"backend": "torch"}, False),
    "explain packed": (tilewise.explain, PACKED, False),
    "explain paged": (tilewise.explain, PAGED, False),
    "SDPA": (tilewise.scaled_dot_product_attention, SDPA, True),
    "flex": (tilewise.flex_attention, FLEX, True),
    "flex without functions": (tilewise.flex_attention, AS_TORCH, False),
    "block mask": (tilewise.create_block_mask, BLOCKS, True),
    "merge": (tilewise.merge_attention, {"parts": [PART, PART]}, True),
    "quantize": (tilewise.quantize_fp8, {"x": ones(1, 2, 4, 16), "rotate": True}, True),
    "ring": (distributed.ring_attention, qkv() | {"causal": True}, True),
    "all to all": (distributed.all_to_all_attention, qkv() | BY_HEAD, True),
    "shard": (distributed.shard_sequence, {"x": ones(3, 4), "dim": 1}, True),
    "gather": (distributed.gather_sequence, {"shard": ones(3, 4), "dim": 1}, True),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("function", "call", "whole"), CALLS.values(), ids=CALLS)
def test_odd_arguments(function, call, whole):
    skip = () if whole else set(inspect.signature(function).parameters) - set(call)
    found = odd_arguments(function, call, skip=skip, share=0.3 if function is tilewise.explain else 1)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("call", [FLEX, AS_TORCH], ids=["with functions", "without"])
def test_flex_attention_refuses_fp8_with_advice_that_works(call):
    fp8 = {name: call[name].to(E4M3).requires_grad_() for name in ("query", "key", "value")}
    with pytest.raises(TypeError, match=r"query is torch\.float8_e4m3fn.* to bfloat16"):
        tilewise.flex_attention(**call | fp8)
    assert tilewise.flex_attention(**call | {name: x.bfloat16() for name, x in fp8.items()}).eq(1).all()


def test_every_public_function_with_arguments_is_tried():
    public = [getattr(module, name) for module in (tilewise, distributed) for name in module.__all__]
    wanted = {x for x in public if inspect.isfunction(x) and inspect.signature(x).parameters}
    assert {function for function, _, _ in CALLS.values()} == wanted
