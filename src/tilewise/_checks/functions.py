"""Checks what a call with a user's functions adds to a plain one. Nothing here reads a tensor's values."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from tilewise._problem import FP8_DTYPES, Options, Tensors

_LIST_NAMES = (("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices"))


def check_functions(tensors: Tensors, options: Options) -> None:
    q, captured, functions = tensors.q, tensors.captured, options.functions
    if captured is None or functions is None:
        return
    if q.dtype in FP8_DTYPES:
        refuse_fp8(q)
    if q.numel() and tensors.k.numel():
        check_captured("score_mod", captured.by_score, q.device)
        check_captured("mask_mod", captured.by_mask, q.device)
    if captured.lists is None or functions.block_size is None:
        return
    if min(functions.block_size) < 1:
        raise ValueError(f"block_mask has BLOCK_SIZE {functions.block_size}; both sizes must be at least 1")
    for names, (counts, blocks) in zip(_LIST_NAMES, (captured.lists[:2], captured.lists[2:]), strict=True):
        if counts is not None and blocks is not None:
            _check_list(names, counts, blocks, q, functions.block_size[0])


def refuse_fp8(q: Tensor) -> NoReturn:
    raise TypeError(f"query is {q.dtype}, which flex_attention does not take; cast all three inputs to bfloat16")


def check_captured(reader: str, captured: Sequence[Tensor], device: torch.device) -> None:
    for tensor in captured:
        if tensor.device != device:
            raise ValueError(f"{reader} reads a tensor on {tensor.device}, but runs on {device}; move the tensor there")
        if tensor.numel() == 0:
            raise ValueError(f"{reader} reads a tensor of shape {tuple(tensor.shape)}; it needs at least one entry")


def _check_list(names: tuple[str, str], counts: Tensor, blocks: Tensor, q: Tensor, rows_per_block: int) -> None:
    for name, tensor in zip(names, (counts, blocks), strict=True):
        if tensor.device != q.device:
            raise RuntimeError(f"block_mask is on {tensor.device} but query is on {q.device}; use block_mask.to()")
        if tensor.dtype != torch.int32:
            raise TypeError(f"block_mask.{name} is {tensor.dtype}; cast it to torch.int32")
    batch, heads, rows = *q.shape[:2], (q.shape[2] + rows_per_block - 1) // rows_per_block
    if counts.ndim != 3 or blocks.shape[:-1] != counts.shape:
        raise ValueError(
            f"block_mask.{names[0]} has shape {tuple(counts.shape)}, and {names[1]} {tuple(blocks.shape)}; "
            "the first must be (batch, heads, query blocks), and the second the same with one more axis"
        )
    if counts.shape[0] not in (1, batch) or counts.shape[1] not in (1, heads):
        raise ValueError(
            f"block_mask is for a batch of {counts.shape[0]} with {counts.shape[1]} heads, but query has {batch} with "
            f"{heads}; make it with query's sizes, or with None for one that the mask does not depend on"
        )
    if counts.shape[2] != rows:
        raise ValueError(
            f"block_mask lists {counts.shape[2]} blocks of {rows_per_block} queries, but query's {q.shape[2]} fill "
            f"{rows}; make a block mask for this length"
        )
