"""What the kernels that hold a tile of queries share: finding that tile, and fetching its keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewise._kernels.gluon.scoring import Rows
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.integers import block_of, quotient
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, tile_of
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import Walk, band_walk
from tilewise._kernels.sm80.copies import start_copy


@gluon.jit
def own_queries(schedule: Schedule, shape: Shape, rule: Rule, config: gl.constexpr) -> tuple:
    """This program's rows, and their walk over the keys."""
    sequence, head, rank, span = tile_of(gl.program_id(0), schedule, shape, config.rows, BY_KEYS=False)
    first = (block_of(span.q_length - 1, config.rows) - rank) * config.rows
    rows = Rows(sequence, head, quotient(head, shape.group), span, band_of_keys(shape, span), first, rule.factor)
    return rows, band_walk(rows.band, first, gl.minimum(first + config.rows, span.q_length) - 1, config.keys)


@gluon.jit
def start_block(
    target: gl.shared_memory_descriptor, view: View, rows: Rows, walk: Walk, place: gl.tensor, DIM: gl.constexpr
) -> None:
    """Starts to copy keys or values, as a group of its own. Past the walk's end it reads nothing."""
    first, end = place * target.shape[0], gl.minimum(walk.stop * target.shape[0], rows.span.k_length)
    start_copy(target, view, (rows.span.kv_row, rows.kv_head, rows.span.k_start + first), end - first, DIM)
    async_copy.commit_group()
