"""Asks L2 for a decoding program's first keys and values, since its own loads start only once its queries are in."""

import triton
import triton.language as tl

from tilewise._kernels.portable.parts import Cut, find_part, members_of_cohort, part_of_walk, walk_of_sequence
from tilewise._kernels.shared.extents import Shape, Span, plain_span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.sequences import Ragged
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.views import View, address, is_aligned
from tilewise._kernels.shared.walks import Walk
from tilewise._problem import Problem, Tensors

_LINE_BYTES = tl.constexpr(128)
_PREFETCH = tl.constexpr(
    "{.reg .pred wanted; setp.ne.b32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0;}"
)
_PREFETCH_RUN = tl.constexpr(
    "{.reg .pred first; mov.b32 $0, %tid.x; setp.eq.b32 first, $0, 0;@first cp.async.bulk.prefetch.L2.global [$1], $2;}"
)


def can_prefetch(problem: Problem, tensors: Tensors) -> bool:
    """Whether a part is one run of memory in the keys, and one in the values."""
    plain = tensors.block_table is None and tensors.mask is None and tensors.captured is None
    return plain and all(
        is_aligned(x) and x.stride(2) == x.shape[3] and x.shape[3] * x.element_size() % 16 == 0
        for x in (tensors.k, tensors.v)
    )


@triton.jit
def prefetch_guess(
    source: KeySource, shape: Shape, ragged: Ragged, cut: Cut, BULK: tl.constexpr, config: tl.constexpr
) -> None:
    members = members_of_cohort(cut, 1)
    length = shape.k_length
    if ragged.cache_lengths is not None:
        # Volatile, so that no stale length stays in L1 for the program to find later.
        length = tl.minimum(clamp(tl.load(ragged.cache_lengths, volatile=True), 0, length) + ragged.appended, length)
    zero = members * 0
    spans = plain_span((zero, zero, zero + shape.q_length, zero, zero, zero + length))
    sequence, part, parts = find_part(members, spans, cut, shape, config.keys)
    span = plain_span((sequence, sequence * 0, shape.q_length, sequence, sequence * 0, length))
    walk = part_of_walk(walk_of_sequence(span, shape, config.keys), part, parts)
    prefetch_start(source, span, tl.program_id(0) % cut.units // cut.row_tiles, walk, cut.ahead, BULK, config)


@triton.jit
def prefetch_start(
    source: KeySource,
    span: Span,
    kv_head: tl.tensor,
    walk: Walk,
    blocks: tl.tensor,
    BULK: tl.constexpr,
    config: tl.constexpr,
) -> None:
    stop = tl.minimum(tl.minimum(walk.stop, walk.start + blocks) * config.keys, span.k_length)
    for key in range(walk.start * config.keys, stop, config.keys):
        if BULK:
            count = tl.minimum(stop - key, config.keys)
            _prefetch_run(address(source.k, span.kv_row, kv_head, span.k_start + key), count * config.qk_dim)
            _prefetch_run(address(source.v, span.kv_row, kv_head, span.k_start + key), count * config.v_dim)
        else:
            keys = key + tl.arange(0, config.keys)[:, None]
            _prefetch_rows(
                source.k,
                address(source.k, span.kv_row, kv_head, span.k_start + keys),
                keys < stop,
                config.qk_dim,
                config.qk_width,
            )
            _prefetch_rows(
                source.v,
                address(source.v, span.kv_row, kv_head, span.k_start + keys),
                keys < stop,
                config.v_dim,
                config.v_width,
            )


@triton.jit
def _prefetch_run(start: tl.tensor, elements: tl.tensor) -> None:
    size = elements * (start.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(_PREFETCH_RUN, "=&r,l,r", [start.to(tl.int64), size], tl.int32, is_pure=False, pack=1)


@triton.jit
def _prefetch_rows(view: View, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    LINE: tl.constexpr = _LINE_BYTES * 8 // view.base.dtype.element_ty.primitive_bitwidth
    columns = tl.arange(0, (WIDTH + LINE - 1) // LINE)[None, :] * LINE
    lines, wanted = (starts + columns).to(tl.int64), (wanted & (columns < DIM)).to(tl.int32)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [lines, wanted], tl.int32, is_pure=False, pack=1)
