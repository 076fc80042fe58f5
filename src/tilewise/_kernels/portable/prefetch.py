"""Asks L2 for a decoding program's first keys and values while the kernel ahead of it is still ending.

That kernel may yet change the length, so the block is only a guess, and no result depends on it. It saves about 0.6 µs
behind a kernel that lets the next start early, and nothing behind any other. More blocks are slower, and so is a batch.
"""

import triton
import triton.language as tl

from tilewise._kernels.portable.parts import Cut, find_part, members_of_cohort, part_of_walk, walk_of_sequence
from tilewise._kernels.shared.extents import Shape, plain_span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.sequences import Ragged
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.views import address, is_aligned
from tilewise._problem import Problem, Tensors

_PREFETCH_RUN = tl.constexpr(
    "{.reg .pred first; mov.b32 $0, %tid.x; setp.eq.b32 first, $0, 0;@first cp.async.bulk.prefetch.L2.global [$1], $2;}"
)


def can_prefetch(problem: Problem, tensors: Tensors) -> bool:
    """Whether there is one sequence, each of whose blocks is a run of memory that its length alone places."""
    placing = (tensors.q_offsets, tensors.block_table, tensors.cache_rows, tensors.left_padding)
    plain = problem.sequences == 1 and all(x is None for x in (*placing, tensors.mask, tensors.captured))
    return plain and all(
        is_aligned(x) and x.stride(2) == x.shape[3] and x.shape[3] * x.element_size() % 16 == 0
        for x in (tensors.k, tensors.v)
    )


@triton.jit
def prefetch_first_block(source: KeySource, shape: Shape, ragged: Ragged, cut: Cut, config: tl.constexpr) -> None:
    length = shape.k_length
    if ragged.cache_lengths is not None:
        # Volatile, so that no stale length stays in L1 for the program to find later.
        length = tl.minimum(clamp(tl.load(ragged.cache_lengths, volatile=True), 0, length) + ragged.appended, length)
    members = members_of_cohort(cut, 1)
    zero = members * 0
    spans = plain_span((zero, zero, zero + shape.q_length, zero, zero, zero + length))
    sequence, part, parts = find_part(members, spans, cut, shape, config.keys)
    span = plain_span((sequence, sequence * 0, shape.q_length, sequence, sequence * 0, length))
    walk = part_of_walk(walk_of_sequence(span, shape, config.keys), part, parts)
    first, kv_head = walk.start * config.keys, tl.program_id(0) % cut.units // cut.row_tiles
    count = tl.minimum(tl.minimum(walk.stop, walk.start + 1) * config.keys, length) - first
    if count > 0:
        _prefetch_run(address(source.k, sequence, kv_head, first), count * config.qk_dim)
        _prefetch_run(address(source.v, sequence, kv_head, first), count * config.v_dim)


@triton.jit
def _prefetch_run(start: tl.tensor, elements: tl.tensor) -> None:
    size = elements * (start.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(_PREFETCH_RUN, "=&r,l,r", [start.to(tl.int64), size], tl.int32, is_pure=False, pack=1)
