"""Turns a call into a Problem, or says what is wrong with it. Nothing here reads a tensor's values."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewise._checks.fp8 import check_fp8_weights
from tilewise._checks.functions import check_functions
from tilewise._checks.serving import check_indices, check_parents, check_qv, check_token_scales, check_writable
from tilewise._problem import (
    FP8_DTYPES,
    HALF_DTYPES,
    LOG2_E,
    MAX_HEAD_DIM,
    MAX_LATENT_DIM,
    MAX_LENGTH,
    NO_FUNCTIONS,
    SCALE_BLOCK,
    UNLIMITED,
    NewTokens,
    Options,
    Problem,
    Tensors,
    token_scales,
)

FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def describe(tensors: Tensors, options: Options) -> Problem:
    """Checks a call and says what it computes."""
    q, k, v = tensors[:3]
    _check_devices(q, named_tensors(tensors))
    _check_dtypes(tensors)
    sequences = _check_sequences(tensors)
    _check_heads_and_dims(tensors, options)
    _check_numbers(options)
    width = q.shape[3] if tensors.qv is None else q.shape[3] + v.shape[3]
    scale = width**-0.5 if options.scale is None else options.scale
    _check_factors(scale, options.softcap, torch.float64 if q.dtype == torch.float64 else torch.float32)
    paged = tensors.block_table is not None
    k_length = k.shape[2] if tensors.block_table is None else k.shape[2] * tensors.block_table.shape[1]
    for name, length in (("q", q.shape[2]), (_name("k", tensors), k_length)):
        if length > MAX_LENGTH:
            raise ValueError(f"{name} has room for {length} tokens, and the limit is {MAX_LENGTH}; split the call")
    _check_score_options(tensors, sequences)
    _check_scales(tensors, sequences)
    check_functions(tensors, options)
    check_qv(tensors)
    check_indices(tensors, options)
    check_parents(tensors, options)
    check_fp8_weights(tensors, options)

    left = UNLIMITED if options.left is None else min(options.left, UNLIMITED)
    right = 0 if options.causal else UNLIMITED if options.right is None else min(options.right, UNLIMITED)
    if options.top_left and options.causal:
        right = q.shape[2] - k_length
    return Problem(
        device=q.device,
        out_dtype=output_dtype(q, v),
        sequences=sequences,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        q_length=q.shape[2],
        k_length=k_length,
        qk_dim=q.shape[3],
        v_dim=v.shape[3],
        scale=scale,
        left=left,
        right=right,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        packed=tensors.q_offsets is not None,
        cached=tensors.cache_lengths is not None,
        page_size=k.shape[2] if paged else None,
        appended=options.appended,
        stat_planes=options.stat_planes,
        deterministic=options.deterministic,
        batch_invariant=options.batch_invariant,
        splits=options.splits,
        chunk=None if options.chunk is None else min(options.chunk, 2 * MAX_LENGTH),
        functions=options.functions or NO_FUNCTIONS,
        fp8_weights=options.fp8_weights,
    )


def named_tensors(tensors: Tensors) -> dict[str, Tensor]:
    """Those that are given, by the names that the caller knows them by."""
    given = zip(Tensors._fields, tensors, strict=True)
    return {_name(field, tensors): x for field, x in given if isinstance(x, Tensor)}


def _name(field: str, tensors: Tensors) -> str:
    return f"{field}_cache" if field in ("k", "v") and tensors.cache_lengths is not None else field


def check_room(length: int, added: int, capacity: int) -> None:
    if length < 0 or length + added > capacity:
        raise ValueError(
            f"cache_lengths is {length}, with {added} new tokens, but the cache holds 0 to {capacity}; "
            "use a larger k_cache and v_cache, or a wider block_table"
        )


def output_dtype(q: Tensor, v: Tensor) -> torch.dtype:
    """The first of q's and v's dtypes that is not FP8, or else bfloat16."""
    if q.dtype not in FP8_DTYPES:
        return q.dtype
    return torch.bfloat16 if v.dtype in FP8_DTYPES else v.dtype


def check_new_tokens(tensors: Tensors, new: NewTokens, problem: Problem) -> None:
    """Checks what is about to be written to a cache."""
    q = tensors.q
    _check_devices(q, {"k": new.k, "v": new.v, "rotary[0]": new.cos, "rotary[1]": new.sin})
    for name, scale in (("k", tensors.k_scale), ("v", tensors.v_scale)):
        if token_scales(scale, cached=True) is not None:
            raise ValueError(f"{name}_scale has a scale for each token; write k and v with tilewise.write_cache first")
    length = q.shape[2] if problem.packed else new.k.shape[2]
    if tensors.parents is not None and length != q.shape[2]:
        raise ValueError(f"parents needs a new key for each query, but q has {q.shape[2]} and k has {length}")
    for name, tokens, cache in (("k", new.k, tensors.k), ("v", new.v, tensors.v)):
        wanted = (q.shape[0], cache.shape[1], length, cache.shape[3])
        if tokens.shape != wanted:
            shown = _as_given(tokens.shape, problem.packed)
            raise ValueError(
                f"{name} has shape {shown}, but q and {name}_cache need {_as_given(wanted, problem.packed)}"
            )
        if tokens.dtype != q.dtype:
            raise TypeError(f"{name} is {tokens.dtype} but q is {q.dtype}; cast new keys and values to q's dtype")
        check_writable(f"{name}_cache", cache)
    if not problem.packed and length > problem.k_length:
        raise ValueError(
            f"k holds {length} new tokens, but the cache has room for {problem.k_length}; "
            "use a larger k_cache and v_cache, or a wider block_table"
        )
    if new.cos is None or new.sin is None:
        return
    if problem.front:
        raise ValueError(
            "rotary turns a key's first columns, which in a latent key are values; rotate q and k yourself"
        )
    if new.cos.ndim != 2 or new.cos.shape != new.sin.shape or not 0 < 2 * new.cos.shape[1] <= problem.qk_dim:
        raise ValueError(
            f"rotary holds shapes {tuple(new.cos.shape)} and {tuple(new.sin.shape)}; "
            f"both must be (positions, n), with n from 1 to {problem.qk_dim // 2}"
        )
    if new.cos.shape[0] < problem.k_length:
        raise ValueError(
            f"rotary covers {new.cos.shape[0]} positions, but the cache holds {problem.k_length}; "
            "extend the tables, or pass a shorter k_cache and v_cache or a narrower block_table"
        )
    if new.cos.dtype not in FLOAT_DTYPES or new.sin.dtype not in FLOAT_DTYPES:
        raise TypeError(f"rotary holds {new.cos.dtype} and {new.sin.dtype}; cast both tables to float32")


def _as_given(shape: tuple[int, ...], packed: bool) -> tuple[int, ...]:
    return (shape[2], shape[1], shape[3]) if packed else tuple(shape)


def _check_devices(q: Tensor, named: Mapping[str, Tensor | None]) -> None:
    for name, tensor in named.items():
        if isinstance(tensor, Tensor) and tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}; move them to one device")


def _check_dtypes(tensors: Tensors) -> None:
    q, k, v = tensors[:3]
    if tensors.cache_lengths is None and q.dtype in FP8_DTYPES:
        if k.dtype not in FP8_DTYPES or v.dtype not in FP8_DTYPES + HALF_DTYPES:
            raise TypeError(f"q is {q.dtype}, k {k.dtype} and v {v.dtype}; FP8 q needs FP8 k, and FP8 or 16-bit v")
        if tensors.q_offsets is not None:
            raise TypeError(f"q is {q.dtype}, which packed batches do not take; use float16 or bfloat16")
        return
    if q.dtype not in FLOAT_DTYPES:
        raise TypeError(f"q is {q.dtype}; cast it to float16, bfloat16 or float32")
    for name, tensor in (("k", k), ("v", v)):
        fp8_cache = tensors.cache_lengths is not None and tensor.dtype in FP8_DTYPES
        if tensor.dtype != q.dtype and not fp8_cache:
            raise TypeError(f"{_name(name, tensors)} is {tensor.dtype} but q is {q.dtype}; cast them to one dtype")


def _check_indices(name: str, indices: Tensor | None, rank: int, count: int | None, meaning: str) -> None:
    if indices is None:
        return
    if indices.dtype != torch.int32:
        raise TypeError(f"{name} is {indices.dtype}; cast it to torch.int32")
    if indices.ndim != rank or (count is not None and indices.shape[0] != count):
        raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must be {meaning}")


def _check_sequences(tensors: Tensors) -> int:
    q, k, v = tensors[:3]
    packed = tensors.q_offsets is not None
    sequences, counted_by = q.shape[0], "q_offsets" if packed else "q"
    if tensors.q_offsets is not None:
        _check_indices("q_offsets", tensors.q_offsets, 1, None, "(sequences + 1,)")
        sequences = tensors.q_offsets.shape[0] - 1
        if sequences < 0:
            raise ValueError("q_offsets is empty; it must be (sequences + 1,), starting with 0")
    _check_indices("k_offsets", tensors.k_offsets, 1, sequences + 1, f"({sequences + 1},), like q_offsets")
    for name in ("cache_lengths", "cache_rows", "left_padding"):
        _check_indices(
            name, getattr(tensors, name), 1, sequences, f"({sequences},), one entry for each sequence of {counted_by}"
        )
    if k.shape[:3] != v.shape[:3]:
        k_packed = tensors.k_offsets is not None
        shapes = _as_given(k.shape, k_packed), _as_given(v.shape, k_packed)
        raise ValueError(
            f"{_name('k', tensors)} has shape {shapes[0]} and {_name('v', tensors)} {shapes[1]}; "
            "only their last dimensions may differ"
        )
    if tensors.cache_lengths is None:
        if not packed and k.shape[0] != sequences:
            raise ValueError(f"k has a batch of {k.shape[0]} but q has {sequences}; expand one to match the other")
        return sequences
    _check_indices("block_table", tensors.block_table, 2, None, "(sequences, pages for each)")
    name, rows = (
        ("k_cache", k.shape[0]) if tensors.block_table is None else ("block_table", tensors.block_table.shape[0])
    )
    if rows < (sequences if tensors.cache_rows is None else min(sequences, 1)):
        raise ValueError(
            f"{name} has {rows} rows for {sequences} sequences in {counted_by}; "
            "add rows, or choose them with cache_rows"
        )
    if tensors.block_table is not None and (k.shape[0] == 0 or k.shape[2] == 0):
        raise ValueError(f"k_cache has shape {tuple(k.shape)}; a paged cache needs at least one page of one token")
    return sequences


def _check_heads_and_dims(tensors: Tensors, options: Options) -> None:
    q, k, v = tensors[:3]
    heads, kv_heads, k_name = q.shape[1], k.shape[1], _name("k", tensors)
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(
            f"{k_name} has {kv_heads} heads, which does not divide q's {heads}; grouped attention needs a whole ratio"
        )
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"{k_name} has head dim {k.shape[3]} but q has {q.shape[3]}; they must be equal")
    may_be_latent = (tensors.cache_lengths is not None or tensors.indices is not None) and tensors.qv is None
    widest_key = MAX_LATENT_DIM if may_be_latent else MAX_HEAD_DIM
    for name, dim, limit in (("q", q.shape[3], widest_key), (_name("v", tensors), v.shape[3], MAX_HEAD_DIM)):
        if dim < 1:
            raise ValueError(f"{name} has head dim 0; it must be at least 1")
        if dim > limit and options.backend != "torch":
            raise ValueError(f"{name} has head dim {dim}, and the limit is {limit}; backend='torch' has none")


def _check_numbers(options: Options) -> None:
    for side in (options.left, options.right):
        if side is not None and side < 0:
            raise ValueError(f"window holds {side}; each side counts keys, so use 0 or more, or None for no limit")
    if options.scale is not None and not math.isfinite(options.scale):
        raise ValueError(f"scale is {options.scale}; it must be finite, or None for 1/sqrt(head dim)")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise ValueError(f"softcap is {options.softcap}; it must be positive and finite, or None for no cap")
    if not 0 <= options.dropout_p <= 1:
        raise ValueError(f"dropout_p is {options.dropout_p}; it must lie between 0 and 1")
    if options.chunk is not None and options.chunk < 1:
        raise ValueError(f"chunk is {options.chunk}; it must be at least 1, or None for no chunks")
    if options.splits is not None and options.splits < 1:
        raise ValueError(f"splits is {options.splits}; it must be at least 1, or None to have it chosen")


def _check_factors(scale: float, softcap: float | None, dtype: torch.dtype) -> None:
    """The kernels multiply by these, in base 2, so none may leave the range of the dtype that they compute in."""
    smallest, largest = torch.finfo(dtype).tiny, torch.finfo(dtype).max / LOG2_E
    span = f"between {smallest:.2g} and {largest:.3g}"
    if abs(scale) > largest:
        raise ValueError(f"scale is {scale}; for {dtype} arithmetic it must be at most {largest:.3g} in size")
    if softcap is None:
        return
    # A quotient that underflows loses the scores, which is no loss if the scale alone makes them vanish.
    lost = abs(scale) / softcap < smallest and abs(scale) > smallest * 2**32
    if not smallest <= softcap <= largest or abs(scale) / softcap > largest or lost:
        raise ValueError(
            f"softcap is {softcap}; for {dtype} arithmetic both it and scale / softcap must lie {span}, "
            "so use a milder one, or None for no cap"
        )


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str, owner: str) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != wanted and size != 1 for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must broadcast to {meaning} = {shape} of {owner}")


def _check_score_options(tensors: Tensors, sequences: int) -> None:
    _, heads, q_length, _ = tensors.q.shape
    for name in ("bias", "alibi_slopes", "sinks"):
        tensor = getattr(tensors, name)
        if tensor is not None and tensor.dtype not in FLOAT_DTYPES:
            hint = "pass a boolean tensor as mask" if name == "bias" else "cast it to float32"
            raise TypeError(f"{name} is {tensor.dtype}, not a float of 16 bits or more; {hint}")
    if tensors.mask is not None and tensors.mask.dtype != torch.bool:
        raise TypeError(f"mask is {tensors.mask.dtype}, not torch.bool; pass a tensor to add to the scores as bias")
    for name in ("mask", "bias"):
        if (tensor := getattr(tensors, name)) is not None:
            shape = (sequences, heads, q_length, tensors.k.shape[2])
            _check_broadcast(name, tensor, shape, "(batch, heads, queries, keys)", "q and k")
    if tensors.alibi_slopes is not None:
        _check_broadcast("alibi_slopes", tensors.alibi_slopes, (sequences, heads), "(sequences, heads)", "q")
    if tensors.sinks is not None and tensors.sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {tuple(tensors.sinks.shape)}; it must be ({heads},), one for each head of q")


def _check_scales(tensors: Tensors, sequences: int) -> None:
    for name in ("q", "k", "v"):
        tensor, scale = getattr(tensors, name), getattr(tensors, f"{name}_scale")
        if scale is None:
            continue
        owner = _name(name, tensors)
        if tensor.dtype not in FP8_DTYPES:
            raise ValueError(f"{name}_scale is given, but {owner} is {tensor.dtype}; scales go with FP8 tensors only")
        if scale.dtype != torch.float32:
            raise TypeError(f"{name}_scale is {scale.dtype}; cast it to float32")
        if token_scales(scale, tensors.cache_lengths is not None) is not None:
            check_token_scales(name, scale, tensor, in_groups=name == "v" and tensors.qv is not None)
        elif scale.ndim == 3:
            blocks = (tensor.shape[2] + SCALE_BLOCK - 1) // SCALE_BLOCK
            _check_broadcast(
                f"{name}_scale", scale, (sequences, tensor.shape[1], blocks), "(batch, heads, blocks)", owner
            )
        else:
            _check_broadcast(f"{name}_scale", scale, (sequences, tensor.shape[1]), "(sequences, heads)", owner)
