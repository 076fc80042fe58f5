"""Attention with a user's score function and block mask, called as torch's FlexAttention is."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api.arguments import (
    DENSE,
    TORCH_NAMES,
    BackendName,
    checked_qkv,
    flag,
    optional_float,
    rename_arguments,
    required_tensor,
)
from tilewise._checks.functions import refuse_fp8
from tilewise._mods.program import ALL_SEEN, UNCHANGED_SCORE
from tilewise._mods.trace import trace_mask, trace_score
from tilewise._ops import flex
from tilewise._problem import (
    FP8_DTYPES,
    LSE_ONLY,
    MAX_LENGTH,
    NO_STATS,
    TRAINING_STATS,
    BlockLists,
    Captured,
    Functions,
    Options,
    Tensors,
)

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

# torch gives this block size to a mask that fits every length.
_ANY_LENGTH = 1 << 30
_TRITON_KERNELS = ("AUTO", "TRITON", "TRITON_DECODE")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
    backend: BackendName | None = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention` that needs no torch.compile.

    Positions are plain indices, so query 0 lines up with key 0, where `causal=True` lines up the last of each. The
    functions are traced at every call. Python numbers in them are compiled in, so keep one that changes in a 0-d
    tensor. An index outside a captured tensor reads its nearest entry.

    Args:
        query: (batch, heads, queries, dim).
        key: (batch or 1, kv_heads, keys, dim).
        value: (batch or 1, kv_heads, keys, v_dim).
        score_mod: `(score, b, h, q_idx, kv_idx)` to a new score, after the scale. A tensor that it reads gets a
            gradient if it requires one.
        block_mask: torch's BlockMask. Its function is asked only about partial blocks, so make a new mask after
            changing a tensor that the function reads.
        scale: Multiplies q·k. The default is 1/sqrt(dim).
        enable_gqa: Lets kv_heads be a divisor of heads.
        return_lse: Also returns each row's log-sum-exp.
        kernel_options: Tuning hints for torch's kernels, which do not change the result and are not used.
        return_aux: torch's AuxRequest. `max_scores` has no gradient.
        backend: "hopper", "triton" or "torch", or None to have it chosen.

    Returns:
        The output, (batch, heads, queries, v_dim), in a pair with the log-sum-exp or torch's AuxOutput if one was
        asked for. A row that sees no key is 0, and its statistics are -inf.
    """
    q, k, v = checked_qkv(query, key, value, DENSE, ("query", "key", "value"))
    if q.dtype in FP8_DTYPES:
        refuse_fp8(q)
    (batch, heads, queries, _), (kv_batch, kv_heads, keys, _) = q.shape, k.shape
    if heads != kv_heads and enable_gqa is not True and not flag("enable_gqa", enable_gqa):
        raise ValueError(f"key has {kv_heads} heads but query has {heads}; for grouped heads, pass enable_gqa=True")
    if kv_batch != batch and kv_batch == v.shape[0] == 1:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    if kernel_options is not None:
        _check_kernel_options(kernel_options)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is a {type(backend).__name__}; use 'hopper', 'triton', 'torch' or None")
    lse, max_scores = return_lse is True or (return_lse is not False and flag("return_lse", return_lse)), False
    if return_aux is not None:
        lse, max_scores = _requested(return_aux, lse)

    score, by_score = (None, ()) if score_mod is None else traced("score_mod", score_mod, q.device)
    mask, by_mask, lists, block_size = None, (), None, None
    if block_mask is not None:
        mask, by_mask = traced("mask_mod", _mask_mod_of(block_mask), q.device)
        lists, block_size = _lists_of(block_mask, queries, keys)

    planes = LSE_ONLY if lse or max_scores else NO_STATS
    if torch.is_grad_enabled() and any([x.requires_grad for x in (q, k, v, *by_score)]):  # noqa: C419
        planes = TRAINING_STATS
    scale = None if scale is None else optional_float("scale", scale)
    try:
        if score is None and lists is None and not max_scores:
            out, stats = _ops.attend(Tensors(q, k, v), Options(scale=scale, backend=backend, stat_planes=planes))
        else:
            functions = Functions(score, mask, block_size, max_scores)
            options = Options(scale=scale, backend=backend, stat_planes=planes, functions=functions)
            out, stats = flex.attend(Tensors(q, k, v, captured=Captured(by_score, by_mask, lists)), options)
    except (TypeError, ValueError) as error:
        rename_arguments(error, TORCH_NAMES)
        raise
    if return_aux is None:
        return (out, stats[0]) if lse and stats is not None else out
    # It is slow to import, and whoever has an AuxRequest has imported it.
    from torch.nn.attention.flex_attention import AuxOutput

    if stats is None:
        return out, AuxOutput()
    return out, AuxOutput(stats[0] if lse else None, stats[-1].detach() if max_scores else None)


def traced(name: str, function: Any, device: torch.device) -> tuple[str | None, Any]:
    """The program of a "score_mod" or a "mask_mod", or None if it changes nothing, and the tensors that it reads."""
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; it must be a function")
    scores = name == "score_mod"
    try:
        program, captured = trace_score(function, device) if scores else trace_mask(function, device)
    except TypeError as error:
        raise TypeError(f"{name} fails when called with ({'score, ' * scores}b, h, q_idx, kv_idx): {error}") from error
    if not captured:
        return None if program in (UNCHANGED_SCORE, ALL_SEEN) else program, ()
    placed = []
    for x in captured:
        required_tensor(f"a tensor that {name} reads", x)
        if x.ndim == 0 and x.is_cpu and x.device != device:
            # This passes the number to a kernel. A copy could not be captured in a CUDA graph.
            x = torch.zeros((), dtype=x.dtype, device=device) + x
        placed.append(x if scores or not x.requires_grad else x.detach())
    return program, tuple(placed)


def _check_kernel_options(kernel_options: Any) -> None:
    if not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options is a {type(kernel_options).__name__}; it must be a dict or None")
    if kernel_options.get("BACKEND", "AUTO") not in _TRITON_KERNELS or kernel_options.get("force_flash"):
        option = "force_flash" if kernel_options.get("force_flash") else "BACKEND"
        raise ValueError(
            f"kernel_options has {option}={kernel_options[option]!r}, but tilewise runs only its own kernels; "
            "remove it, and choose among those with backend="
        )


def _requested(return_aux: Any, return_lse: bool) -> tuple[bool, bool]:
    if return_lse:
        raise ValueError("return_lse and return_aux are both given; pass only return_aux=AuxRequest(lse=True)")
    if not hasattr(return_aux, "max_scores"):
        raise TypeError(f"return_aux is a {type(return_aux).__name__}; it must be torch's AuxRequest or None")
    return flag("return_aux.lse", return_aux.lse), flag("return_aux.max_scores", return_aux.max_scores)


def _mask_mod_of(block_mask: Any) -> Any:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; make one with tilewise.create_block_mask")
    # After a slice, this is a function of torch's that raises, and says how to set the right one.
    return block_mask.mask_mod


def _lists_of(block_mask: Any, queries: int, keys: int) -> tuple[BlockLists, tuple[int, int]]:
    rows_per_block, keys_per_block = block_mask.BLOCK_SIZE
    made_for = block_mask.seq_lengths
    if (made_for[0] != queries or made_for[1] != keys) and min(rows_per_block, keys_per_block) != _ANY_LENGTH:
        raise ValueError(
            f"block_mask was created for {made_for[0]} queries and {made_for[1]} keys, but query has {queries} and "
            f"key {keys}; make one for these lengths, or if it is a slice that covers them, set its seq_lengths"
        )
    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    rows = (queries + rows_per_block - 1) // max(rows_per_block, 1)
    counts = lists[0]
    if (
        counts.ndim < 3
        or counts.dtype is not torch.int32
        or lists[1].dtype is not torch.int32
        or counts.shape[2] > rows
    ):
        lists = tuple([x if x is None else x[(None,) * (3 - counts.ndim)][:, :, :rows].int() for x in lists])  # type: ignore[assignment]
    block_size = min(rows_per_block, MAX_LENGTH), min(keys_per_block, MAX_LENGTH)
    return BlockLists(*lists), block_size
