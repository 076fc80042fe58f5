"""Checks of what serving adds to a call: chosen keys, a tree of drafts, scales for each token and writes by slot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise._problem import FP8_DTYPES, HALF_DTYPES, MAX_DRAFTS, MAX_LATENT_DIM, Options, Tensors, Write


def check_writable(name: str, tensor: Tensor) -> None:
    for stride, size in zip(tensor.stride(), tensor.shape, strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise ValueError(f"{name} is an expanded view, so its elements share memory; clone it before writing to it")


def _check_int32(name: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} is {tensor.dtype}; cast it to torch.int32")


def _broadcasts(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return all(size in (1, full) for size, full in zip(shape, wanted, strict=True))


def check_qv(tensors: Tensors) -> None:
    q, v, qv = tensors.q, tensors.v, tensors.qv
    if qv is None:
        return
    if qv.dtype != q.dtype or q.dtype in FP8_DTYPES:
        raise TypeError(f"qv is {qv.dtype} and q is {q.dtype}; cast both to one dtype of 16 bits or more")
    if qv.shape != (*q.shape[:3], v.shape[3]):
        raise ValueError(f"qv has {qv.numel()} elements in the wrong shape; it must be like q, with v's head dim")


def check_indices(tensors: Tensors, options: Options) -> None:
    q, indices = tensors.q, tensors.indices
    if indices is None:
        return
    _check_int32("indices", indices)
    wanted = (q.shape[0], tensors.k.shape[1], q.shape[2])
    if not _broadcasts(indices.shape[:3], wanted):
        shape, meaning = tuple(indices.shape), f"(batch, kv_heads, queries) = {wanted}"
        if tensors.q_offsets is not None:
            shape, meaning = (shape[2], shape[1], shape[3]), f"(tokens, kv_heads) = {wanted[:0:-1]}"
        raise ValueError(f"indices has shape {shape}; all but its last axis must broadcast to {meaning} of q and k")
    beside = {"mask": tensors.mask, "bias": tensors.bias, "parents": tensors.parents}
    for name, value in (beside | {"dropout_p": options.dropout_p or None}).items():
        if value is not None:
            raise ValueError(f"indices and {name} are both given; pass only one, and hide a key by an index of -1")
    if q.dtype in FP8_DTYPES:
        raise TypeError(f"indices is given, but q is {q.dtype}; use 16-bit q and k, and leave precision unset")


def check_parents(tensors: Tensors, options: Options) -> None:
    parents, (batch, _, queries, _) = tensors.parents, tensors.q.shape
    if parents is None:
        return
    _check_int32("parents", parents)
    if tensors.q_offsets is not None:
        raise ValueError("parents and q_offsets are both given; pass drafts as a batch, (batch, heads, queries, dim)")
    if parents.ndim != 2 or parents.shape[1] != queries or parents.shape[0] not in (1, batch):
        raise ValueError(
            f"parents has shape {tuple(parents.shape)}; it must be (batch, queries) = {batch, queries} of q"
        )
    if not options.causal:
        raise ValueError("parents says which earlier drafts each one sees, but causal is off; turn it on")
    if queries > MAX_DRAFTS:
        raise ValueError(f"parents has {queries} drafts, and the limit is {MAX_DRAFTS}; verify fewer at once")


def check_token_scales(name: str, scale: Tensor, cache: Tensor, in_groups: bool) -> None:
    """Beside `qv`, a fourth axis may cut the values' columns into equal groups."""
    groups, width = scale.shape[-1], cache.shape[3]
    grouped = in_groups and scale.ndim == 4 and groups > 0 and width % groups == 0 and width & (width - 1) == 0
    if (scale.ndim != 3 and not grouped) or not _broadcasts(scale.shape[:3], cache.shape[:3]):
        raise ValueError(
            f"{name}_scale has shape {tuple(scale.shape)}; it must broadcast to (sequences, kv_heads), "
            f"or be {tuple(cache.shape[:3])}, with one for each token of {name}_cache"
        )


def check_writes(writes: Sequence[Write], slots: Tensor) -> None:
    if slots.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"slots is {slots.dtype}; cast it to torch.int32 or torch.int64")
    if slots.ndim != 1:
        raise ValueError(f"slots has shape {tuple(slots.shape)}; it must be (tokens,)")
    for name, write in zip("kv", writes, strict=False):
        _check_write(name, write, slots)
    caches = [tuple(write.cache.shape) for write in writes]
    if caches[0][:3] != caches[-1][:3]:
        raise ValueError(
            f"k_cache has shape {caches[0]} and v_cache {caches[1]}; only their last dimensions may differ"
        )


def _check_write(name: str, write: Write, slots: Tensor) -> None:
    tokens, cache, scale = write
    for own_name, tensor in zip((name, f"{name}_cache", f"{name}_scale"), write, strict=True):
        if tensor is not None and tensor.device != slots.device:
            raise ValueError(
                f"{own_name} is on {tensor.device} but slots is on {slots.device}; move them to one device"
            )
    if tokens.dtype not in (*HALF_DTYPES, torch.float32, torch.float64):
        raise TypeError(f"{name} is {tokens.dtype}; cast it to float16, bfloat16 or float32")
    if cache.dtype != tokens.dtype and cache.dtype not in FP8_DTYPES:
        raise TypeError(f"{name}_cache is {cache.dtype} but {name} is {tokens.dtype}; it must be that too, or FP8")
    wanted = (slots.shape[0], cache.shape[1], cache.shape[3])
    if tokens.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(tokens.shape)}, but slots and {name}_cache need {wanted}")
    if not 0 < wanted[2] <= MAX_LATENT_DIM:
        raise ValueError(f"{name} has head dim {wanted[2]}; it must be from 1 to {MAX_LATENT_DIM}")
    check_writable(f"{name}_cache", cache)
    if scale is None:
        return
    if cache.dtype not in FP8_DTYPES:
        raise ValueError(f"{name}_scale is given, but {name}_cache is {cache.dtype}; scales go with FP8 tensors only")
    if scale.dtype != torch.float32:
        raise TypeError(f"{name}_scale is {scale.dtype}; cast it to float32")
    if scale.ndim == 3 and scale.shape == cache.shape[:3]:
        check_writable(f"{name}_scale", scale)
    elif scale.ndim > 1 or scale.numel() not in (1, wanted[1]):
        raise ValueError(
            f"{name}_scale has shape {tuple(scale.shape)}; it must be one number, ({wanted[1]},) for each head, "
            f"or {tuple(cache.shape[:3])} for each token of {name}_cache"
        )
