"""flash-attn 2's varlen call with a block table."""

from typing import Any

from torch import Tensor

from tilewise._api.arguments import PACKED, check_rank, optional_float, required_tensor
from tilewise.compat._flash_cache import attend_to_cache
from tilewise.compat._packing import check_indices, count_sequences


def check_paging(k: Any, block_table: Tensor | None) -> None:
    if isinstance(k, Tensor) and k.ndim == (4 if block_table is None else 3) and not k.is_nested:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; it must be (pages, page size, kv_heads, dim) with a block_table, "
            f"and {PACKED} without one"
        )


def count_both(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> int:
    """The number of sequences, on which the two offsets must agree."""
    check_rank("q", q, PACKED)
    sequences = count_sequences("q", q, "cu_seqlens_q", required_tensor("cu_seqlens_q", cu_seqlens_q))
    check_indices("cu_seqlens_k", cu_seqlens_k, "cu_seqlens_q", cu_seqlens_q, sequences + 1)
    return sequences


def attend_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    dropout_p: float,
    options: dict[str, Any],
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    if optional_float("dropout_p", dropout_p):
        raise ValueError(f"dropout_p is {dropout_p}, but a call with block_table is for inference; set it to 0")
    count_both(q, cu_seqlens_q, cu_seqlens_k)
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return attend_to_cache(
        q, k, v, None, None, None, None, lengths, options | {"block_table": block_table},
        what="a call with block_table", q_offsets=cu_seqlens_q, out=out,
    )  # fmt: skip
