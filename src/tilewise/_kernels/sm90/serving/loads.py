"""What each sequence of a step asks for. A cohort of sequences is worked on at once, one by each thread."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.lookups import one_each
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import block_of, clamp, quotient
from tilewise._kernels.shared.sequences import Ragged, span_of
from tilewise._kernels.shared.trees import masking_drafts
from tilewise._kernels.shared.walks import Walk, band_walk, block_count
from tilewise._kernels.sm90.serving.room import INVARIANT_LEAST_KEYS, INVARIANT_PARTS, Room

COHORT = gl.constexpr(128)
# A cohort is set against this many questions at once: limits to try, classes to count, or entries to place.
QUESTIONS = gl.constexpr(16)


class Batch(NamedTuple):
    """Its sequences are those from `first` to before `stop`.

    In a packed batch, the tokens outside all sequences form two more. They see nothing, so their rows become zeros.
    """

    first: Any
    stop: Any
    shape: Shape
    ragged: Ragged
    room: Room


class Load(NamedTuple):
    """`tiles` for each key head, of `rows` rows, and the most and the fewest blocks that a tile has."""

    queries: Any
    tiles: Any
    rows: Any
    longest: Any
    shortest: Any


@gluon.constexpr_function
def _by_question() -> gl.BlockedLayout:
    """Eight lanes have a question, so its answer takes three shuffles and no barrier."""
    return gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])


@gluon.jit
def questions() -> gl.tensor:
    return gl.arange(0, QUESTIONS, gl.SliceLayout(1, _by_question()))


@gluon.jit
def to_all_questions(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(0, _by_question()))[None, :]


@gluon.jit
def cohort_load(batch: Batch, first: gl.tensor, tiling: gl.constexpr) -> Load:
    return load_of(batch, span_in(batch, first + gl.arange(0, COHORT, one_each())), tiling)


@gluon.jit
def reloaded(last: Load, batch: Batch, first: gl.tensor, tiling: gl.constexpr) -> Load:
    """For a later pass over the cohorts. Most batches have only one."""
    if batch.stop - batch.first > COHORT:
        last = cohort_load(batch, first, tiling)
    return last


@gluon.jit
def span_in(batch: Batch, sequences: gl.tensor) -> Span:
    span = span_of(batch.ragged, batch.shape, sequences)
    queries = gl.where(sequences < batch.stop, span.q_length, 0)
    keys = gl.where((sequences >= 0) & (sequences < batch.shape.sequences), span.k_length, 0)
    return Span(span.q_row, span.q_start, queries, span.kv_row, span.k_start, keys, span.diagonal, span.skipped)


@gluon.jit
def load_of(batch: Batch, span: Span, tiling: gl.constexpr) -> Load:
    queries, group = span.q_length, batch.shape.group
    if tiling.chosen:
        tiles, rows = queries * _tiles_for(group, tiling), gl.minimum(queries, 1) * group
    else:
        tiles, rows = _tiles_for(queries * group, tiling), queries * group
    first = block_count(tile_of(batch, span, tiles * 0, tiling)[2])
    last = block_count(tile_of(batch, span, gl.maximum(tiles - 1, 0), tiling)[2])
    longest, shortest = gl.maximum(gl.maximum(first, last), 1), gl.maximum(gl.minimum(first, last), 1)
    return Load(queries, tiles, gl.minimum(rows, tiling.rows), longest, shortest)


@gluon.jit
def _tiles_for(rows: gl.tensor, tiling: gl.constexpr) -> gl.tensor:
    return block_of(rows + (tiling.rows - 1), tiling.rows)


@gluon.jit
def tile_of(batch: Batch, span: Span, tile: gl.tensor, tiling: gl.constexpr) -> tuple:
    """A tile's first row, its count of rows, and its walk. Chosen keys belong to one query, and so does their tile."""
    group = batch.shape.group
    if tiling.chosen:
        query = quotient(tile, _tiles_for(group, tiling))
        first_head = (tile - query * _tiles_for(group, tiling)) * tiling.rows
        first_row, rows = query * group + first_head, gl.minimum(group - first_head, tiling.rows)
        walk = Walk(tile * 0, tile * 0, tile * 0, gl.where(span.k_length > 0, batch.room.chosen_blocks, 0), ())
    else:
        first_row = tile * tiling.rows
        rows = clamp(span.q_length * group - first_row, 1, tiling.rows)
        # A draft's position lies anywhere between the first query's and its own.
        first_query = tile * 0 if tiling.tree else quotient(first_row, group)
        last_query = quotient(first_row + rows - 1, group)
        walk = band_walk(band_of_keys(batch.shape, span), first_query, last_query, tiling.keys)
        if tiling.tree:
            walk = masking_drafts(walk, span, tiling.keys)
    return first_row, rows, walk


@gluon.jit
def parts_of(load: Load, limit: gl.tensor, batch: Batch, tiling: gl.constexpr) -> gl.tensor:
    if tiling.invariant:
        group, room, LEAST = batch.shape.group, batch.room, INVARIANT_LEAST_KEYS // tiling.keys
        decoded = load.queries == 1 if tiling.chosen else load.queries * group <= gl.maximum(room.rows_per_slot, group)
        parts = gl.where(
            decoded & (room.slots > 0), gl.minimum((load.longest + (LEAST - 1)) // LEAST, INVARIANT_PARTS), 1
        )
    else:
        parts = parts_under(load.longest.to(gl.float32), limit).to(gl.int32)
    return gl.minimum(parts, batch.room.most_parts)


@gluon.jit
def parts_under(blocks: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """Rounds up. Half a block keeps the quotient clear of whole numbers, which the quick division could miss."""
    return gl.floor((blocks - 0.5) * (1.0 / limit)) + 1.0
