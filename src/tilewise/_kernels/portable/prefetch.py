"""Asks L2 for a decoding program's first keys and values while the kernel ahead of it is still ending.

Otherwise memory idles for about 3 µs, while a program waits, reads the lengths, finds its part and loads its queries.
The kernel ahead may yet change the lengths, so the part is only a guess, and no result depends on it.
"""

import triton
import triton.language as tl

from tilewise._kernels.portable.parts import Cut, find_part, members_of_cohort, part_of_walk, walk_of_sequence
from tilewise._kernels.shared.extents import Shape, Span, plain_span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.sequences import Ragged
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.views import View, address, is_aligned
from tilewise._problem import Problem, Tensors

_LINE_BYTES = tl.constexpr(128)
_PREFETCH = tl.constexpr(
    "{.reg .pred wanted; setp.ne.b32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0;}"
)


def can_prefetch(problem: Problem, tensors: Tensors) -> bool:
    """Whether the lengths alone say where a part lies."""
    others = (tensors.q_offsets, tensors.block_table, tensors.cache_rows, tensors.left_padding)
    plain = all(x is None for x in (*others, tensors.mask, tensors.captured))
    return plain and is_aligned(tensors.k) and is_aligned(tensors.v)


@triton.jit
def prefetch_part(
    source: KeySource, shape: Shape, ragged: Ragged, cut: Cut, COHORT: tl.constexpr, config: tl.constexpr
) -> None:
    members = members_of_cohort(cut, COHORT)
    sequence, part, parts = find_part(members, _guessed_span(ragged, shape, members), cut, shape, config.keys)
    span = _guessed_span(ragged, shape, sequence)
    walk = part_of_walk(walk_of_sequence(span, shape, config.keys), part, parts)
    first, kv_head = walk.start * config.keys, tl.program_id(0) % cut.units // cut.row_tiles
    stop = tl.minimum(tl.minimum(walk.stop, walk.start + cut.ahead) * config.keys, span.k_length)
    for key in range(first, stop, config.keys):
        keys = key + tl.arange(0, config.keys)[:, None]
        _prefetch_rows(
            source.k, address(source.k, sequence, kv_head, keys), keys < stop, config.qk_dim, config.qk_width
        )
        _prefetch_rows(source.v, address(source.v, sequence, kv_head, keys), keys < stop, config.v_dim, config.v_width)


@triton.jit
def _guessed_span(ragged: Ragged, shape: Shape, sequences: tl.tensor) -> Span:
    """The load is volatile, so that no stale length stays in L1 for the program to find later."""
    zero = sequences * 0
    length = zero + shape.k_length
    if ragged.cache_lengths is not None:
        stored = tl.load(ragged.cache_lengths + tl.minimum(sequences, shape.sequences - 1), volatile=True)
        length = tl.minimum(clamp(stored, 0, length) + ragged.appended, length)
    return plain_span((sequences, zero, zero + shape.q_length, sequences, zero, length))


@triton.jit
def _prefetch_rows(view: View, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    LINE: tl.constexpr = _LINE_BYTES * 8 // view.base.dtype.element_ty.primitive_bitwidth
    columns = tl.arange(0, (WIDTH + LINE - 1) // LINE)[None, :] * LINE
    lines, wanted = (starts + columns).to(tl.int64), (wanted & (columns < DIM)).to(tl.int32)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [lines, wanted], tl.int32, is_pure=False, pack=1)
