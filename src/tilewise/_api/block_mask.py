"""Builds torch's BlockMask without ever holding a value for each pair of a query and a key."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewise._api.arguments import flag, integer
from tilewise._api.flex import traced
from tilewise._mods.program import ALL_SEEN
from tilewise._ops.flex import survey
from tilewise._problem import FULL, HIDDEN, MAX_LENGTH, PARTIAL

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> "BlockMask":
    """The BlockMask that torch's `create_block_mask` makes, in memory linear in the number of blocks.

    Args:
        mask_mod: `(b, h, q_idx, kv_idx)` to whether that query sees that key. It is asked only about positions that
            exist.
        B: The batch size, or None if the mask is the same for every batch row.
        H: The number of query heads, or None if the mask is the same for each.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: The default is the accelerator, if there is one.
        BLOCK_SIZE: One size, or those for queries and keys.
        _compile: Changes nothing.
        separate_full_blocks: With False, full blocks are listed among the partial ones.
        compute_dq_write_order: It and `dq_kv_order` serve another library's kernel, so it must be False.
    """
    from torch.nn.attention.flex_attention import BlockMask

    if flag("compute_dq_write_order", compute_dq_write_order):
        raise ValueError(
            "compute_dq_write_order is for torch's FLASH backend; leave it unset, "
            "and get repeatable gradients from torch.use_deterministic_algorithms(True)"
        )
    named = {"B": 1 if B is None else B, "H": 1 if H is None else H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    sizes = [_size(name, size, least=0) for name, size in named.items()]
    pair = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    if len(pair) != 2:
        raise TypeError(f"BLOCK_SIZE has {len(pair)} entries; it must be an int, or a pair for queries and keys")
    block_size = _size("BLOCK_SIZE", pair[0], least=1), _size("BLOCK_SIZE", pair[1], least=1)
    separate_full_blocks, device = flag("separate_full_blocks", separate_full_blocks), _indexed(device)

    program, captured = traced("mask_mod", mask_mod, device)
    kinds = survey(program or ALL_SEEN, captured, sizes, block_size, device)
    full = kinds == FULL if separate_full_blocks else None
    if full is not None:
        # torch counts the positions past the end as hidden.
        full[:, :, sizes[2] // block_size[0] :] = False
        full[:, :, :, sizes[3] // block_size[1] :] = False
    partial = kinds != HIDDEN if full is None else (kinds >= PARTIAL) & ~full
    by_query = (*_listed(partial), *_listed(full))
    by_key = (*_listed(partial.mT), *_listed(None if full is None else full.mT))
    return BlockMask((sizes[2], sizes[3]), *by_query, *by_key, BLOCK_SIZE=block_size, mask_mod=mask_mod)  # type: ignore[misc]


def _size(name: str, value: Any, least: int) -> int:
    size = integer(name, value)
    if not least <= size <= MAX_LENGTH:
        raise ValueError(f"{name} is {size}; it must lie between {least} and {MAX_LENGTH}")
    return size


def _indexed(device: Any) -> torch.device:
    """The device as a tensor on it would give it, so that "cuda" equals a captured tensor's "cuda:0"."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    # For a kind of device that it was built without, torch fails an assertion or an import.
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"device is {device!r}, which torch cannot use; pass query.device. {error}") from error


def _listed(chosen: Tensor | None) -> tuple[Any, Any]:
    """For each row, how many blocks are chosen, and all blocks in rising order with the chosen ones first."""
    if chosen is None:
        return None, None
    chosen = chosen.to(torch.uint8, memory_format=torch.contiguous_format)
    order = chosen.argsort(dim=3, descending=True, stable=True)
    return chosen.sum(3, dtype=torch.int32), order.to(torch.int32)
