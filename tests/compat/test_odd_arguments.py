"""Every adapter call, with odd values for each argument: a result, or a refusal that names it and writes nothing."""

import sys
from unittest import mock

import pytest
import torch

import tilewise.compat
from tests.compat.flash_helpers import int32, normal, tables
from tests.support.backends import AUTOMATIC
from tests.support.odd_values import odd_arguments
from tilewise.compat import flash_attn as fa
from tilewise.compat import flash_attn_interface as fa3
from tilewise.compat import flash_mla, tutorials
from tilewise.compat.flash_attn import bert_padding
from tilewise.compat.flash_attn import flash_attn_interface as fa2
from tilewise.compat.flash_attn.layers import rotary

# The part of the odd values that each argument meets. All of them take five times as long.
SHARE = 0.2


def tensors(dtype=torch.float32, **shapes):
    return dict(zip(shapes, normal(*shapes.values(), dtype=dtype), strict=True))


def turn(dim, base=10000.0, interleaved=False, scale_base=None):
    """torch's own errors speak for the device."""
    return rotary.RotaryEmbedding(dim, base, interleaved, scale_base)._update_cos_sin_cache(3)


def module_call(qkv, kv=None, seqlen_offset=0, max_seqlen=None, num_heads_q=None):
    return rotary.RotaryEmbedding(8, scale_base=4)(qkv, kv, seqlen_offset, max_seqlen, num_heads_q)


def install(force, version=None):
    with mock.patch.object(sys, "meta_path", list(sys.meta_path)), mock.patch.dict(sys.modules):
        return tilewise.compat.install(force=force, version=version)


# What is reached through a function of this file.
STAND_INS = {turn: rotary.RotaryEmbedding, module_call: rotary.RotaryEmbedding, install: tilewise.compat.install}


def cases():
    """For each function, valid calls that take its different routes."""
    fp8, offsets, starts = torch.float8_e4m3fn, int32([0, 2, 6]), int32([1, 2])
    dense = {"q": (2, 3, 4, 8), "k": (2, 3, 2, 8), "v": (2, 3, 2, 8)}
    packed = {"q": (6, 4, 8), "k": (6, 2, 8), "v": (6, 2, 8)}
    caches = {"k_cache": (2, 8, 2, 8), "v_cache": (2, 8, 2, 8)}
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 4, "max_seqlen_k": 4}
    descales = {f"{name}_descale": torch.ones(2, 2) for name in "qkv"}
    table, (cos, sin) = int32([[1], [0]]), tables(8, 4)
    turns, appending = {"cos": cos, "sin": sin}, {"rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": starts}
    hidden, mask = tensors(hidden_states=(2, 3, 4)), int32([[1, 1, 0], [1, 0, 0]])
    indices = {"indices": torch.tensor([0, 1, 3])}
    heads_first = tensors(**dict.fromkeys("qkv", (2, 2, 3, 8)))
    seq_first = tensors(torch.float16, **dict.fromkeys("qkv", (3, 2, 16)))
    embedding = [
        tensors(x=(2, 3, 2, 8)) | turns | {"inplace": True, "seqlen_offsets": starts},
        tensors(x=(6, 2, 8)) | turns | {"inplace": True, "cu_seqlens": offsets, "max_seqlen": 4},
    ]
    for_kernels = {name: x.to(AUTOMATIC.device) for name, x in seq_first.items()}
    latent = tensors(qv=(2, 3, 4, 8), out=(2, 3, 4, 8), sinks=(4,))
    decoding = {"block_table": table, "cache_seqlens": starts, "head_dim_v": 4, "tile_scheduler_metadata": None}
    quantised, slots = torch.zeros(2, 2, 1, 656, dtype=torch.uint8), int32([[[0, 3]], [[2, -1]]])
    prefill = {"cu_seqlens_qo": offsets, "cu_seqlens_kv": offsets, "max_seqlen_qo": 4, "max_seqlen_kv": 4}
    return {
        fa.flash_attn_func: [tensors(**dense, alibi_slopes=(4,))],
        fa.flash_attn_kvpacked_func: [tensors(q=(2, 3, 4, 8), kv=(2, 3, 2, 2, 8))],
        fa.flash_attn_qkvpacked_func: [tensors(qkv=(2, 3, 3, 2, 8))],
        fa.flash_attn_varlen_func: [
            tensors(**packed) | lengths,
            tensors(q=(6, 4, 8), k=(2, 8, 2, 8), v=(2, 8, 2, 8)) | lengths | {"block_table": table},
        ],
        fa.flash_attn_varlen_kvpacked_func: [tensors(q=(6, 4, 8), kv=(6, 2, 2, 8)) | lengths],
        fa.flash_attn_varlen_qkvpacked_func: [tensors(qkv=(6, 3, 2, 8)) | {"cu_seqlens": offsets, "max_seqlen": 4}],
        fa.flash_attn_with_kvcache: [
            tensors(**dense, **caches) | appending | {"causal": True, "block_table": table},
            tensors(**dense, **caches) | appending | {"cache_batch_idx": int32([1, 0]), "cache_leftpad": starts},
        ],
        fa3.flash_attn_func: [tensors(fp8, **dense) | descales, tensors(**dense, qv=(2, 3, 4, 8))],
        fa3.flash_attn_qkvpacked_func: [tensors(qkv=(2, 3, 8, 8)) | {"num_heads_q": 4}],
        fa3.flash_attn_varlen_func: [
            tensors(**packed) | lengths,
            tensors(fp8, **packed) | lengths | descales | {"seqused_q": starts, "seqused_k": starts},
            tensors(**dense) | latent | {"cu_seqlens_q": None, "cu_seqlens_k": None, "seqused_q": starts},
            tensors(**packed, out=(6, 4, 8))
            | tensors(k=(2, 8, 2, 8), v=(2, 8, 2, 8))
            | {"cu_seqlens_q": offsets, "cu_seqlens_k": None, "page_table": table, "seqused_k": starts},
        ],
        fa3.flash_attn_with_kvcache: [
            tensors(fp8, **dense, **caches) | appending | descales | {"rotary_seqlens": starts},
            tensors(**packed, **caches)
            | {"cache_seqlens": starts, "page_table": table, "cu_seqlens_q": offsets, "max_seqlen_q": 4}
            | {"cu_seqlens_k_new": int32([0, 3, 6])},
            tensors(**packed | {"q": (2, 3, 4, 8)}, **caches)
            | latent
            | {"cache_seqlens": starts, "cu_seqlens_k_new": offsets},
        ],
        fa3.get_scheduler_metadata: [{"batch_size": 2, "max_seqlen_q": 1, "max_seqlen_k": 2, "cache_seqlens": starts}],
        flash_mla.FlashMLASchedMeta: [{}],
        flash_mla.get_mla_metadata: [{"cache_seqlens": starts}],
        flash_mla.flash_mla_with_kvcache: [
            tensors(fp8, q=(2, 3, 4, 8), k_cache=(2, 8, 1, 8)) | tensors(descale_q=(1,), descale_k=(1,)) | decoding,
            tensors(torch.bfloat16, q=(2, 1, 2, 576), attn_sink=(2,))
            | decoding
            | {"head_dim_v": 512, "k_cache": quantised, "indices": slots, "topk_length": starts}
            | {"extra_k_cache": quantised, "extra_indices_in_kvcache": slots, "extra_topk_length": starts},
        ],
        flash_mla.flash_mla_sparse_fwd: [
            tensors(q=(2, 4, 8), kv=(5, 1, 8), attn_sink=(4,))
            | {"indices": slots, "sm_scale": 0.5, "d_v": 4, "topk_length": starts}
        ],
        flash_mla.flash_attn_varlen_func: [tensors(**packed) | prefill | {"is_varlen": False}],
        flash_mla.flash_attn_varlen_kvpacked_func: [tensors(q=(6, 4, 8), kv=(6, 2, 12)) | prefill | {"head_dim_qk": 8}],
        flash_mla.flash_attn_varlen_qkvpacked_func: [
            tensors(qkv=(6, 2, 20)) | {"cu_seqlens": offsets, "max_seqlen": 4, "head_dim_qk": 8}
        ],
        fa3.flash_attn_combine: [tensors(out_partial=(2, 2, 3, 4, 8), lse_partial=(2, 2, 3, 4), out=(2, 3, 4, 8))],
        bert_padding.index_first_axis: [tensors(input=(6, 4)) | indices],
        bert_padding.index_first_axis_residual: [tensors(input=(6, 4)) | indices],
        bert_padding.index_put_first_axis: [tensors(values=(3, 4)) | indices | {"first_axis_dim": 6}],
        bert_padding.pad_input: [tensors(hidden_states=(3, 4)) | indices | {"batch": 2, "seqlen": 3}],
        bert_padding.unpad_input: [hidden | {"attention_mask": mask, "unused_mask": 1 - mask}],
        bert_padding.unpad_input_for_concatenated_sequences: [hidden | {"attention_mask_in_length": mask}],
        rotary.rotate_half: [tensors(x=(2, 3, 2, 8))],
        rotary.apply_rotary_emb_torch: [tensors(x=(2, 8, 2, 8)) | turns],
        rotary.apply_rotary: embedding,
        rotary.apply_rotary_emb: embedding,
        rotary.apply_rotary_emb_qkv_: [
            tensors(qkv=(2, 3, 3, 2, 8)) | turns | {"cos_k": sin, "sin_k": cos},
            tensors(qkv=(2, 3, 8, 8)) | turns | {"num_heads_q": 4},
        ],
        rotary.apply_rotary_emb_kv_: [tensors(kv=(2, 3, 2, 2, 8)) | turns],
        turn: [{"dim": 8, "scale_base": 4}],
        module_call: [
            tensors(qkv=(2, 3, 3, 2, 8)),
            tensors(qkv=(2, 3, 4, 8), kv=(2, 3, 2, 2, 8)) | {"seqlen_offset": starts, "max_seqlen": 8},
        ],
        tutorials.custom_attention_forward: [heads_first],
        tutorials.flash_attention_triton: [tensors(**dict.fromkeys("QKV", (2, 3, 8))) | {"causal": True}],
        tutorials.call_flash_attention_v1: [for_kernels],
        tutorials.call_flash_attention_v2: [for_kernels],
        tutorials.call_flash_attention_v3: [seq_first | {"use_fp8": True}],
        tutorials.call_flash_decoding: [heads_first | tensors(q=(2, 2, 1, 8))],
        install: [{"force": True}],
    }


def private_cases():
    """The same for the functions that flash-attn keeps private."""
    offsets, starts, table = int32([0, 2, 6]), int32([1, 2]), int32([[1], [0]])
    dense = tensors(q=(2, 3, 4, 8), k=(2, 3, 2, 8), v=(2, 3, 2, 8))
    packed = tensors(q=(6, 4, 8), k=(6, 2, 8), v=(6, 2, 8))
    packed |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 4, "max_seqlen_k": 4}
    caches = tensors(k=(2, 8, 2, 8), v=(2, 8, 2, 8))
    scores = {"dropout_p": 0.0, "softmax_scale": 0.5, "causal": True, "softcap": 0.0, "alibi_slopes": None}
    scores |= {"window_size_left": -1, "window_size_right": -1}
    dropping = scores | {"dropout_p": 0.5, "deterministic": False, "rng_state": torch.tensor([1, 2])}

    def backward(call):
        q, k = call["q"].shape, call["k"].shape
        halves = tensors(torch.bfloat16, q=q, k=k, v=k, dout=q, out=q, dq=q, dk=k, dv=k)
        return call | halves | tensors(softmax_lse=(*q[:-3], q[-2], q[-3]))

    return {
        fa2._flash_attn_forward: [dense | scores | {"return_softmax": False}],
        fa2._flash_attn_varlen_forward: [
            packed | scores | {"leftpad_k": starts - 1, "seqused_k": starts},
            packed | caches | scores | {"block_table": table, "leftpad_k": starts - 1, "seqused_k": starts},
        ],
        fa2._flash_attn_backward: [backward(dense) | dropping],
        fa2._flash_attn_varlen_backward: [backward(packed) | dropping],
        fa3._flash_attn_forward: [
            packed | tensors(out_=(6, 4, 8)),
            dense | caches | tensors(k_new=(2, 3, 2, 8), v_new=(2, 3, 2, 8)) | {"seqused_k": starts},
        ],
        fa3._flash_attn_backward: [backward(dense), backward(packed) | {"sequed_q": starts, "sequed_k": starts}],
    }


CASES = [(function, index) for function, calls in (cases() | private_cases()).items() for index in range(len(calls))]


def label(value):
    return f"{value.__module__.removeprefix('tilewise.compat.')}.{value.__name__}" if callable(value) else None


@pytest.mark.parametrize(("function", "index"), CASES, ids=label)
def test_an_odd_argument_gives_a_result_or_is_named(function, index):
    call = (cases() | private_cases())[function][index]
    found = odd_arguments(function, call, share=SHARE, seed=CASES.index((function, index)))
    assert not found, "\n".join(found)


def test_every_public_name_is_tried():
    modules = (tilewise.compat, fa, fa3, flash_mla, tutorials, bert_padding, rotary)
    public = [getattr(module, name) for module in modules for name in module.__all__]
    called = {item if item is rotary.RotaryEmbedding else getattr(item, "apply", item) for item in public}
    assert called == {STAND_INS.get(function, function) for function in cases()}
