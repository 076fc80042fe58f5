"""Stand-ins for vLLM 0.35's FlashAttention-3 and sgl-flash-mla 1.0.0, which run only on an H100.

They have the real packages' argument names, insist on what their kernels insist on, and compute in plain PyTorch.
"""

import types

import torch

from tilewise._reference import reference_attention

E4M3 = torch.float8_e4m3fn


def _attend(q, k, v, **options):
    """On (tokens, heads, dim)."""
    out, _ = reference_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), dtype=torch.float32, **options)
    return out[0].transpose(0, 1).bfloat16()


def _attend_to_chosen(q, tokens, indices, scale):
    assert indices.dtype == torch.int32
    assert indices.min() >= 0
    rows = zip(q.split(1), indices, strict=True)
    return torch.cat([_attend(row, tokens[chosen], tokens[chosen, :, :512], scale=scale) for row, chosen in rows])


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, qkv_dtype=torch.bfloat16,
    headdim_v=None, *, cu_seqlens_q=None, page_size=None, causal=False, window_size=(-1, -1), num_splits=0,
):  # fmt: skip
    sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, headdim_v, page_size
    return sizes, qkv_dtype, cache_seqlens.tolist(), cu_seqlens_q.tolist(), causal, window_size, num_splits


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k, causal=False, window_size=(-1, -1),
    block_table=None, scheduler_metadata=None, q_descale=None, k_descale=None, v_descale=None, num_splits=0,
    fa_version=2,
):  # fmt: skip
    batch, kv_heads, paged = len(seqused_k), k.shape[2], block_table is not None
    assert fa_version == 3
    assert q.dtype == k.dtype == v.dtype
    assert {x.dtype for x in (cu_seqlens_q, seqused_k, block_table) if x is not None} == {torch.int32}
    assert len(block_table) == batch if paged else k.shape[:2] == (batch, max_seqlen_k)
    assert (cu_seqlens_q.diff() <= max_seqlen_q).all()
    assert (seqused_k <= max_seqlen_k).all()
    if scheduler_metadata is not None:
        assert scheduler_metadata == get_scheduler_metadata(
            batch, max_seqlen_q, max_seqlen_k, q.shape[1], kv_heads, q.shape[2], seqused_k, q.dtype, v.shape[3],
            cu_seqlens_q=cu_seqlens_q, page_size=k.shape[1] if paged else None, causal=causal, window_size=window_size,
            num_splits=num_splits,
        )  # fmt: skip

    def widened(x, scales, sequence):
        if q.dtype != E4M3:
            return x
        assert (scales.shape, scales.dtype) == ((batch, kv_heads), torch.float32)
        return x * scales[sequence].repeat_interleave(x.shape[1] // kv_heads)[:, None]

    outs = []
    for sequence, queries in enumerate(q.float().split(cu_seqlens_q.diff().tolist())):
        rows = block_table[sequence] if paged else [sequence]
        keys, values = (x.float()[rows].flatten(0, 1)[: seqused_k[sequence]] for x in (k, v))
        tensors = map(widened, (queries, keys, values), (q_descale, k_descale, v_descale), [sequence] * 3)
        outs.append(_attend(*tensors, causal=causal, window=[None if side < 0 else side for side in window_size]))
    return torch.cat(outs)


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, *, causal=False, is_fp8_kvcache=None,
    indices=None, use_legacy=False,
):  # fmt: skip
    assert (use_legacy, head_dim_v, tile_scheduler_metadata) == (True, 512, "schedule")
    assert q.is_contiguous()
    assert k_cache.is_contiguous()
    if indices is None:
        assert (k_cache.shape[1:], k_cache.dtype, is_fp8_kvcache) == ((64, 1, 576), q.dtype, False)
        assert block_table.dtype == cache_seqlens.dtype == torch.int32
        keys = [k_cache[row].flatten(0, 1)[:length] for row, length in zip(block_table, cache_seqlens, strict=True)]
        return torch.stack([_attend(x, k, k[..., :512], causal=causal) for x, k in zip(q, keys, strict=True)]), None
    assert (k_cache.shape[2:], k_cache.dtype, is_fp8_kvcache, causal) == ((1, 656), torch.uint8, True, False)
    assert indices.shape[:-1] == q.shape[:2]
    values, scales, rotary = k_cache.flatten(0, 1).split((512, 16, 128), 2)
    values = values.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, 2)
    tokens = torch.cat([values, rotary.view(torch.bfloat16)], 2)
    return _attend_to_chosen(q.flatten(0, 1), tokens, indices.flatten(0, 1), None).unflatten(0, q.shape[:2]), None


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, *, use_legacy=False, return_log2_lse=None):
    assert (use_legacy, d_v, kv.shape[1:], indices.shape[:2]) == (True, 512, (1, 576), (len(q), 1))
    return [_attend_to_chosen(q, kv, indices[:, 0], sm_scale), None, None]


MODULES = {
    "vllm.vllm_flash_attn": types.SimpleNamespace(
        FA3_AVAILABLE=True, get_scheduler_metadata=get_scheduler_metadata, flash_attn_varlen_func=flash_attn_varlen_func
    ),
    "flash_mla": types.SimpleNamespace(
        get_mla_metadata=lambda: ("schedule", None),
        flash_mla_with_kvcache=flash_mla_with_kvcache,
        flash_mla_sparse_fwd=flash_mla_sparse_fwd,
    ),
}
