"""The cached call of flash-attn 2 and FlashAttention-3."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewise._api.arguments import Window, flag, optional_tensor, required_tensor
from tilewise._api.cached import cached_attention
from tilewise.compat._flash import check_tokens, heads_first
from tilewise.compat._packing import count_sequences
from tilewise.compat._qv import cached_with_qv, check_like_output
from tilewise.compat._rotary import check_tables, rotate_at, start_positions, token_positions
from tilewise.compat._wrapping import forward_only, outside_autocast, with_their_names


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    lengths: Tensor | int | None,
    options: dict[str, Any],
    *,
    what: str = "flash_attn_with_kvcache",
    qv: Tensor | None = None,
    out: Tensor | None = None,
    q_offsets: Tensor | None = None,
    new_offsets: Tensor | None = None,
    rotary_starts: Tensor | None = None,
    is_local: Callable[[Window, int], bool] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`cached_attention` with flash-attn's layouts and rotary positions. Gives the output and any log-sum-exp.

    Args:
        options: For `cached_attention`, block_table and return_lse among them.
        what: The call's name in the error of a backward pass.
        qv: Queries for the values, laid out like the output. So is out.
        new_offsets: Packs k and v, as q_offsets packs q.
        rotary_starts: The position of each sequence's first new token, where that is not its slot.
        is_local: Whether the library counts this window as one, in a cache of this capacity.
    """
    check_tokens("q", q, "q_offsets", q_offsets)
    if k is not None or v is not None:
        check_tokens("k", k, "cu_seqlens_k_new", new_offsets)
        check_tokens("v", v, "cu_seqlens_k_new", new_offsets)
        assert k is not None and v is not None
        if k.shape[-3] != v.shape[-3]:
            raise ValueError(f"k holds {k.shape[-3]} new tokens and v holds {v.shape[-3]}; they must be equal")
        if lengths is None:
            raise ValueError("cache_seqlens is None, which means a full cache; say where k and v are to be written")
    k_cache, v_cache = heads_first("k_cache", k_cache), heads_first("v_cache", v_cache)
    if qv is not None or out is not None:
        check_like_output(q, v_cache, qv, out, "v_cache")
        given = {"qv": qv, "out": out}.items()
        options |= {name: x.transpose(1, 2) if q_offsets is None else x for name, x in given if x is not None}
    table = optional_tensor("block_table", options["block_table"])
    if table is not None and table.ndim != 2:
        raise ValueError(f"block_table has shape {tuple(table.shape)}; it must be (sequences, pages for each)")
    capacity = k_cache.shape[2] * (1 if table is None else table.shape[1])
    lengths = capacity if lengths is None else lengths
    packed_alike = k is None or new_offsets is q_offsets

    rotary = None
    if cos is not None or sin is not None:
        if cos is None or sin is None:
            raise ValueError(f"{'cos' if cos is None else 'sin'} is missing; cos and sin are given together")
        rotary = required_tensor("cos", cos), required_tensor("sin", sin)
        if cos.ndim == 2 and cos.shape[0] < capacity:
            holder = "k_cache" if table is None else "k_cache and block_table"
            raise ValueError(f"cos covers {cos.shape[0]} positions; extend it and sin to {capacity}, as in {holder}")
    if rotary is not None and k is not None:
        # With no causal rule and no window, flash-attn puts every query at the position of the first.
        advance = flag("causal", options["causal"]) or (is_local is not None and is_local(options["window"], capacity))
        lone_query = q_offsets is None and q.shape[1] == 1
        # The append kernel turns each query and its key by the slot written to. Any other rule is applied here.
        if rotary_starts is not None or not packed_alike or q.shape[:-2] != k.shape[:-2] or not (advance or lone_query):
            starts = ("cache_lengths", lengths) if rotary_starts is None else ("rotary_seqlens", rotary_starts)
            interleaved = flag("rotary_interleaved", options["rotary_interleaved"])
            q = _rotated("q", q, "q_offsets", q_offsets, rotary, starts, interleaved, advance)
            k = _rotated("k", k, "cu_seqlens_k_new", new_offsets, rotary, starts, interleaved, advance=True)
            rotary = None

    call: Callable[..., Any] = cached_attention if qv is None else cached_with_qv
    if not packed_alike:
        assert k is not None
        _check_one_count(q, q_offsets, k, new_offsets)
        call, options = functools.partial(_append_then_attend, call), options | {"new_offsets": new_offsets}
    q = q.transpose(1, 2) if q_offsets is None else q
    if k is not None and v is not None and new_offsets is None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    call = outside_autocast(call, q, k_cache, v_cache, k, v)
    learned = options.get("k_scale"), options.get("v_scale"), options.get("sinks")
    call = forward_only(call, what, q, k_cache, v_cache, k, v, qv, cos, sin, *learned)
    found = call(q, k_cache, v_cache, lengths, k=k, v=v, q_offsets=q_offsets, rotary=rotary, **options)
    result, lse = found if type(found) is tuple else (found, None)
    if out is not None and not result.requires_grad:
        return out, lse
    return result.transpose(1, 2) if q_offsets is None else result, lse


def _rotated(
    name: str,
    x: Tensor,
    offsets_name: str,
    offsets: Tensor | None,
    tables: tuple[Tensor, Tensor],
    starts: tuple[str, Any],
    interleaved: bool,
    advance: bool,
) -> Tensor:
    check_tables((name, "cos", "sin"), x, *tables)
    positions = token_positions(x, start_positions(*starts, name, x, offsets_name, offsets), offsets, advance)
    return rotate_at(x, *tables, positions, interleaved)


def _check_one_count(q: Tensor, q_offsets: Tensor | None, k: Tensor, new_offsets: Tensor | None) -> None:
    counts = count_sequences("q", q, "q_offsets", q_offsets), count_sequences("k", k, "cu_seqlens_k_new", new_offsets)
    if counts[0] != counts[1]:
        names = "q" if q_offsets is None else "q_offsets", "k" if new_offsets is None else "cu_seqlens_k_new"
        raise ValueError(f"{names[0]} has {counts[0]} sequences and {names[1]} has {counts[1]}; they must be equal")


def _append_then_attend(
    attend: Callable[..., Any],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Any,
    *,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor | None,
    new_offsets: Tensor | None,
    **options: Any,
) -> Any:
    """For new tokens that are not packed as the queries are, which one call of `cached_attention` cannot take."""
    # A call with no queries launches nothing but checks everything, so a refusal comes before the write.
    by_query = {name: options.pop(name) for name in ("qv", "out") if name in options}
    no_queries = {name: x[:, :, :0] if q_offsets is None else x[:0] for name, x in (by_query | {"q": q}).items()}
    attend(no_queries.pop("q"), k_cache, v_cache, lengths, q_offsets=q_offsets, **no_queries, **options)
    # The append needs a query for each key. These see one key each, and their output is dropped.
    stand_ins = q.new_zeros(k.shape[0], k_cache.shape[1], *k.shape[2:-1], q.shape[-1])
    one_key: dict[str, Any] = options | {"window": (0, 0), "sinks": None}
    _append(stand_ins, k_cache, v_cache, lengths, k=k, v=v, q_offsets=new_offsets, **one_key)
    added = k.shape[2] if new_offsets is None else new_offsets.clamp(0, k.shape[0]).diff().clamp(min=0)
    before = lengths.clamp(min=0) if isinstance(lengths, Tensor) else int(lengths)
    return attend(q, k_cache, v_cache, before + added, q_offsets=q_offsets, **by_query, **options)


_append = with_their_names(q_offsets="cu_seqlens_k_new")(cached_attention)
