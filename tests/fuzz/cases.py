"""One random case of each public call, checked against float64."""

import functools
import itertools

import torch

import tilewise
from tests.support.caches import check_cached, filled_cache, paged, rotary_tables
from tests.support.fp8 import E4M3, check_fp8, check_quantize
from tests.support.fp8_fast import check_fast, check_fast_cached, exact_in_e4m3
from tests.support.memory import dirty_allocator, poisoned
from tests.support.oracle import check_dense, check_packed, compare, results_of
from tilewise._problem import SCALE_BLOCK
from tilewise._reference import reference_attention


def _packed(dense):
    return dense[0].transpose(0, 1)


def dense_case(draw, family, backend):
    queries, keys = draw.queries(), draw.keys()
    q, k, v = map(draw.place, draw.qkv(queries, keys, draw.sequences))
    options = draw.score_options()
    if "mask" in family:
        options["mask"] = draw.mask(queries, keys)
    if "bias" in family:
        options["bias"] = draw.bias(queries, keys)
    if "indices" in family:
        options["indices"] = draw.chosen(*draw.broadcast_shape(*k.shape[:2], queries), keys=keys)
    if "latent" in family:
        v = k[..., : v.shape[3]]
    assert tilewise.explain(q, k, v, **options, backend=backend.name).backend == backend.name
    d_out = draw.place(draw.normal(*q.shape[:3], v.shape[3])) if "gradient" in family else None
    check_dense(backend, q, k, v, backward=d_out is not None, d_out=d_out, through_lse=draw.chance(0.3), **options)
    draw.bands.assert_intact()


def packed_case(draw, family, backend):
    def offsets():
        """Now and then, some tokens lie before the first sequence or after the last."""
        lengths = [draw.length() for _ in range(draw.sequences)]
        before, after = (draw.length(most=40) if draw.chance(0.2) else 0 for _ in range(2))
        return draw.indices(list(itertools.accumulate([before, *lengths]))), before + sum(lengths) + after

    q_offsets, queries = offsets()
    k_offsets, keys = offsets() if draw.chance(0.6) else (None, queries)
    qkv = [draw.place(_packed(x)) for x in draw.qkv(queries, keys, 1)]
    options = draw.score_options() | {"backward": "gradient" in family, "through_lse": draw.chance(0.3)}
    check_packed(backend, *qkv, q_offsets, k_offsets, **options)
    draw.bands.assert_intact()


def cached_case(draw, family, backend):
    page_size, sequences, options = family.page_size or 1, draw.sequences, draw.score_options()
    counts = [max(draw.queries(), 1)] * sequences
    if "tree" in family:
        counts = [draw.length(1, most=min(draw.longest, 150))] * sequences
    if "packed" in family:
        counts = [draw.random.choice([0, 1, 1, 3, draw.length()]) for _ in counts]
        options["q_offsets"] = draw.indices([0, *itertools.accumulate(counts)])
    capacity = -(-max(draw.keys() + max(counts), 1) // page_size) * page_size
    # A few appends pass the capacity, and must lose only the tokens that do.
    room = capacity if draw.chance(0.1) or "append" not in family else max(capacity - max(counts), 1)
    rows = sequences + draw.random.randint(0, 2)
    lengths = [draw.length(most=room) for _ in range(rows)]
    padding = [draw.random.randint(0, length) if "padding" in family else 0 for length in lengths]
    chosen = draw.random.sample(range(rows), sequences) if "rows" in family else range(sequences)
    if "rows" in family:
        options["cache_rows"] = draw.indices(chosen)
    if "padding" in family:
        options["left_padding"] = draw.indices([padding[row] for row in chosen])

    layout = {"heads": draw.kv_heads, "dtype": E4M3 if "fp8" in family else family.dtype, "left_padding": padding}
    caches = [filled_cache(backend, lengths, capacity, dim=dim, **layout) for dim in family.dims]
    if family.page_size:
        *caches, table = paged(*caches, page_size)
        options["block_table"] = draw.place(table, unaligned=True)
    caches = [draw.place(cache) for cache in caches]
    if "latent" in family:
        caches[1] = caches[0][..., : family.dims[1]]
    for name, cache in zip(("k_scale", "v_scale"), caches, strict=True):
        if "token-scales" in family:
            scales = 2 ** torch.empty(cache.shape[:3], device=backend.device).uniform_(-6, 1)
            options[name] = draw.place(scales.masked_fill(cache[..., 0].float().isnan(), torch.nan), unaligned=True)
        elif "fp8" in family:
            options[name] = draw.uniform(draw.broadcast_shape(sequences, draw.kv_heads), 0.25, 1.5)
    if "latent" in family and "fp8" in family:
        options["v_scale"] = options["k_scale"]

    if "packed" in family:
        q, k, v = (draw.place(_packed(x)) for x in draw.qkv(sum(counts), sum(counts), 1))
    else:
        q, k, v = map(draw.place, draw.qkv(counts[0], counts[0], sequences))
    if "append" in family:
        options |= {"k": k, "v": k[..., : family.dims[1]] if "latent" in family else v}
    if "indices" in family:
        rows = (len(q), draw.kv_heads) if "packed" in family else (sequences, draw.kv_heads, counts[0])
        options["indices"] = draw.chosen(*rows, keys=capacity)
    if "tree" in family:
        options |= {"parents": draw.parents(counts[0]), "causal": True}
    if draw.chance(0.3):
        out = poisoned((*q.shape[:-1], family.dims[1]), q.dtype, q.device)
        options["out"] = draw.place(out) if draw.chance(0.5) else out
    if "append" in family and "rotary" in family:
        pairs = family.dims[0] // 2 if "interleaved" not in family else max(family.dims[0] // 4, 1)
        # With 8 bits in the tables the products are exact, so a rotated query rounds as it does in float64.
        tables = rotary_tables(capacity, pairs, backend.device)
        options["rotary"] = tuple(draw.place(table.bfloat16().float()) for table in tables)
        options["rotary_interleaved"] = "interleaved" in family
    options["splits"] = draw.random.choice([None, None, 1, 2, 7, 64])
    options["batch_invariant"] = draw.chance(0.2)
    arguments = *caches, draw.indices([lengths[row] for row in chosen])
    if family.call == "fp8_fast_cached":
        options["splits"] = options["splits"] if "packed" in family else None
        check_fast_cached(draw.place(exact_in_e4m3(q)), *arguments, **options)
    else:
        check_cached(backend, q, *arguments, **options)
    draw.bands.assert_intact(*caches, options.get("out"))


def fp8_case(draw, family, backend):
    tensors, options = [], draw.score_options()
    for name, x in zip("qkv", draw.qkv(draw.length(), draw.length(), draw.sequences), strict=True):
        if name != "v" or "wide-values" not in family:
            shape = draw.broadcast_shape(*x.shape[:2], -(-x.shape[2] // SCALE_BLOCK))
            rank = 2 if (name, family.call) == ("v", "fp8_fast") else draw.random.choice([2, 3, 3])
            options[f"{name}_scale"] = draw.uniform(shape[:rank], 0.25, 1.5)
            x = x.to(family.fp8_dtype)
        tensors.append(draw.place(x))
    if family.call == "fp8_fast":
        check_fast(*tensors, **options, return_lse=draw.chance(0.5))
    else:
        check_fp8(backend, *tensors, **options)
    draw.bands.assert_intact()


def quantize_case(draw, family, backend):
    x = draw.qkv(draw.length(1), 0, draw.sequences)[0] * draw.random.choice([1, 1e-3, 300])
    per = draw.random.choice(["block", "head"])
    check_quantize(draw.place(x), dtype=family.fp8_dtype, per=per, rotate="rotate" in family)
    draw.bands.assert_intact()


def merge_case(draw, family, backend):
    queries, keys = draw.length(), draw.length()
    q, k, v = draw.qkv(queries, keys, draw.sequences)
    mask = draw.mask(queries, keys)
    cuts = [0, *sorted(draw.random.randint(0, keys) for _ in range(draw.random.randint(0, 4))), keys]

    def in_parts(q, k, v):
        parts = [
            reference_attention(q, k[:, :, start:stop], v[:, :, start:stop], mask=mask[..., start:stop])
            for start, stop in itertools.pairwise(cuts)
        ]
        return tilewise.merge_attention([(out.to(family.dtype), lse.float()) for out, lse in parts])

    upstream = ()
    if "gradient" in family:
        upstream = draw.normal(*q.shape[:3], v.shape[3]), draw.normal(*q.shape[:3], dtype=torch.float32)
    compare(results_of(in_parts, q, k, v, *upstream), q, k, v, *upstream, mask=mask)


def sdpa_case(draw, family, backend):
    queries, keys = draw.queries(), draw.keys()
    q, k, v = map(draw.place, draw.qkv(queries, keys, draw.sequences))
    options, attn_mask, causal = {"scale": draw.score_options().get("scale")}, None, False
    if "mask" in family:
        attn_mask = options["mask"] = draw.mask(queries, keys)
    elif "bias" in family:
        attn_mask = options["bias"] = draw.bias(queries, keys)
    elif causal := draw.chance(0.5):
        options["mask"] = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
    call = tilewise.scaled_dot_product_attention
    if draw.chance(0.2):
        call = tilewise.replace_sdpa()(torch.nn.functional.scaled_dot_product_attention)
    call = functools.partial(call, attn_mask=attn_mask, is_causal=causal, scale=options["scale"], enable_gqa=True)
    d_out = draw.place(draw.normal(*q.shape[:3], v.shape[3])) if "gradient" in family else None
    dirty_allocator(q, k, v)
    compare(results_of(call, q, k, v, d_out), q, k, v, d_out, **options)
    draw.bands.assert_intact()


CASES = {
    "dense": dense_case,
    "packed": packed_case,
    "cached": cached_case,
    "fp8": fp8_case,
    "fp8_fast": fp8_case,
    "fp8_fast_cached": cached_case,
    "quantize": quantize_case,
    "merge": merge_case,
    "sdpa": sdpa_case,
}
