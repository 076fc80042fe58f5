"""The passes before and after the key sweep, done meanwhile by warps that it would leave idle.

Ahead of the sweep, two warps make each row's delta and zero its sum of dQ. Behind it, one casts the finished sums. Both
go piece by piece, in the order of the sweep's heads, and keep their accounts in a ledger in global memory. The ordinary
passes still serve the first heads, and whatever is left at the end.

Programs need not all be resident, so none may wait for work that another has yet to take up. Pieces to prepare are
therefore drawn, not dealt, and the casting warp gives up when its own program runs out of tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import cells, read_cell, write_cell
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import quotient
from tilewise._kernels.shared.masks import is_masked
from tilewise._kernels.shared.rowwise import SHUFFLED_RUN, Progress, row_tiles, unshuffle_columns
from tilewise._kernels.shared.schedule import Tile
from tilewise._kernels.shared.versions import given, sync_partition
from tilewise._kernels.shared.views import View, is_aligned, strides_of
from tilewise._kernels.sm90.tiles import keys_seen
from tilewise._problem import Problem, Saved, Tensors

# With fewer keys for each query, the sweep would catch up with the warps that prepare its rows.
_LEAST_KEYS_SEEN = 1536
# The ordinary pass prepares the heads of this many rounds of tiles. Chores pay only if twice as many follow.
_ROUNDS_AHEAD = 1.5
# The ledger counts the pieces drawn, and for each share of heads the pieces prepared and the halves of tiles summed.
# It ends with the pieces that each program has cast.
_DRAWN, _PREPARED, _SUMMED, _COUNTS_PER_SHARE = map(gl.constexpr, (0, 1, 2, 2))
# A program's notes say whether it is out of tiles, and which share each warpgroup has yet to report.
_OUT_OF_TILES, _UNREPORTED = gl.constexpr(0), gl.constexpr(1)


class Chores(NamedTuple):
    """Shares of heads are counted over all sequences. If `first_share` is past the last, there is nothing to do."""

    out: View
    d_out: View
    sums: View
    dq: View
    ledger: Any
    first_share: Any


class Piece(NamedTuple):
    sequence: Any
    head: Any
    first_row: Any


@dataclass(frozen=True)
class PieceSize:
    rows: int


class PlannedChores(NamedTuple):
    """`heads_ahead` are left to the ordinary pass. `make` also gives the record of which sums have been cast."""

    heads_ahead: int
    size: PieceSize | None
    make: Callable[[Saved, Tensor, Tensor], tuple[Chores | None, Progress | None]]


def plan_chores(
    problem: Problem, tensors: Tensors, saved: Saved, sums: Tensor | None, shares: int, keys: int
) -> PlannedChores:
    """Lengths decide at run time whether there are any, so that another length needs no other kernel."""
    all_heads, all_shares = problem.sequences * problem.heads, problem.sequences * shares
    wide_rows = is_aligned(saved.out) and problem.qk_dim % 8 == problem.v_dim % 8 == 0
    if sums is None or problem.ragged or is_masked(tensors) or saved.d_lse is not None or not wide_rows:
        return PlannedChores(all_heads, None, lambda saved, sums, dq: (None, None))
    programs, device = required_gpu(problem.device).processors, problem.device
    first_share = triton.cdiv(int(_ROUNDS_AHEAD * programs), triton.cdiv(problem.k_length, keys))
    if keys_seen(problem) < _LEAST_KEYS_SEEN or all_shares < 3 * first_share:
        first_share = all_shares
    strides = [strides_of(x) for x in (saved.out, saved.d_out, sums, outline_of(tensors.q))]
    counts = 1 + _COUNTS_PER_SHARE.value * all_shares
    unused = torch.empty(0, dtype=torch.int32, device=device)

    def make(saved: Saved, sums: Tensor, dq: Tensor) -> tuple[Chores, Progress]:
        ledger, progress = unused, Progress(unused, 0)
        if first_share < all_shares:
            ledger = torch.zeros(counts + programs, dtype=torch.int32, device=device)
            progress = Progress(ledger[counts:], programs)
        views = [View(x, *rest) for x, rest in zip((saved.out, saved.d_out, sums, dq), strides, strict=True)]
        return Chores._make([*views, ledger, first_share]), progress

    return PlannedChores(first_share * problem.heads // shares, PieceSize(row_tiles(sums)[2].rows), make)


@gluon.jit
def _share_number(work: Work, tile: Tile) -> gl.tensor:
    return tile.sequence * work.schedule.heads + tile.head


@gluon.jit
def await_prepared(chores: Chores, work: Work, tile: Tile, size: gl.constexpr) -> None:
    """For the loading warp."""
    if given(chores):
        share = _share_number(work, tile)
        if share >= chores.first_share:
            while not ptx.has_reached(_count(chores, share, _PREPARED), _pieces_per_share(work, size)):
                ptx.nap()


@gluon.jit
def new_notes() -> gl.shared_memory_descriptor:
    notes = cells(3)
    for index in gl.static_range(3):
        write_cell(notes, index, 0 if index == _OUT_OF_TILES else -1, gl.num_warps())
    return notes


@gluon.jit
def note_out_of_tiles(notes: gl.shared_memory_descriptor) -> None:
    if notes is not None:
        write_cell(notes, _OUT_OF_TILES, 1)


@gluon.jit
def note_summed(notes: gl.shared_memory_descriptor, work: Work, tile: Tile, HALF: gl.constexpr) -> None:
    """For a warpgroup that has sent off all its dQ for this tile. It has no register to remember that in."""
    if notes is not None:
        write_cell(notes, _UNREPORTED + HALF, _share_number(work, tile), gl.num_warps())


@gluon.jit
def report_summed(chores: Chores, notes: gl.shared_memory_descriptor, work: Work, HALF: gl.constexpr) -> None:
    """Of the warpgroup's last tile. It waits for every addition that has been sent off."""
    if given(chores):  # noqa: SIM102
        if chores.first_share < _all_shares(work):
            share = ptx.uniform(read_cell(notes, _UNREPORTED + HALF, gl.num_warps()))
            ptx.land_tma_stores()
            ptx.fence_for_tma()
            sync_partition()
            if share >= 0:
                gl.atomic_add(_count(chores, share, _SUMMED), 1, sem="release")


@gluon.jit
def prepare_rows(chores: Chores, work: Work, deltas: gl.tensor, size: gl.constexpr, config: gl.constexpr) -> None:
    per_share, share = _pieces_per_share(work, size), chores.first_share
    while share < _all_shares(work):
        number = chores.first_share * per_share + gl.atomic_add(chores.ledger + _DRAWN, 1, sem="relaxed")
        number = ptx.uniform(number)
        share = quotient(number, per_share)
        if share < _all_shares(work):
            piece = _piece(number, work, size)
            _zero_sums(chores.sums, piece, work.shape.q_length, size, config)
            _make_deltas(chores, deltas, piece, work, size, config)
            ptx.fence_for_tma()
            sync_partition()
            gl.atomic_add(_count(chores, share, _PREPARED), 1, sem="release")


@gluon.jit
def cast_rows(
    chores: Chores,
    work: Work,
    notes: gl.shared_memory_descriptor,
    scale: gl.tensor,
    size: gl.constexpr,
    config: gl.constexpr,
) -> None:
    """Pieces are dealt to the programs in turn."""
    if chores.first_share < _all_shares(work):
        halves_of_tiles, done = 2 * ((work.shape.k_length + (config.keys - 1)) // config.keys), 0
        while ptx.uniform(read_cell(notes, _OUT_OF_TILES, 1)) == 0:
            number = gl.program_id(0) + done * gl.num_programs(0)
            share = quotient(number, _pieces_per_share(work, size))
            ready = share < _all_shares(work)
            if ready:
                ready = ptx.has_reached(_count(chores, share, _SUMMED), halves_of_tiles)
            if ready:
                _cast(chores, _piece(number, work, size), work.shape.q_length, scale, size, config)
                done += 1
            else:
                ptx.nap()
        gl.store(_count(chores, _all_shares(work), _PREPARED) + gl.program_id(0), done)


@gluon.jit
def _all_shares(work: Work) -> gl.tensor:
    return work.shape.sequences * work.schedule.heads


@gluon.jit
def _count(chores: Chores, share: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return chores.ledger + (share * _COUNTS_PER_SHARE + WHICH)


@gluon.jit
def _pieces_per_head(work: Work, size: gl.constexpr) -> gl.tensor:
    return (work.shape.q_length + (size.rows - 1)) // size.rows


@gluon.jit
def _pieces_per_share(work: Work, size: gl.constexpr) -> gl.tensor:
    return _pieces_per_head(work, size) * quotient(work.shape.heads, work.schedule.heads)


@gluon.jit
def _piece(number: gl.tensor, work: Work, size: gl.constexpr) -> Piece:
    flat_head = quotient(number, _pieces_per_head(work, size))
    sequence = quotient(flat_head, work.shape.heads)
    first_row = (number - flat_head * _pieces_per_head(work, size)) * size.rows
    return Piece(sequence, flat_head - sequence * work.shape.heads, first_row)


@gluon.constexpr_function
def _in_runs(width: int, run: int, warps: int) -> gl.BlockedLayout:
    """A lane has one run of a row, which is all that these warps have registers for."""
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [warps, 1], [1, 0])


@gluon.jit
def _pointers(view: View, piece: Piece, rows: gl.tensor, columns: gl.tensor, IN_16_BYTES: gl.constexpr) -> gl.tensor:
    offsets = piece.sequence.to(gl.int64) * view.outer_stride + piece.head.to(gl.int64) * view.head_stride
    offsets += rows.to(gl.int64)[:, None] * view.row_stride
    # Triton 3.9 forgets on the way into a partition that strides are aligned.
    return view.base + gl.multiple_of(offsets, [IN_16_BYTES, IN_16_BYTES]) + columns[None, :]


@gluon.jit
def _zero_sums(sums: View, piece: Piece, length: gl.tensor, size: gl.constexpr, config: gl.constexpr) -> None:
    ROWS: gl.constexpr = 256 // config.qk_width
    LAYOUT: gl.constexpr = _in_runs(config.qk_width, 4, 2)
    columns = gl.arange(0, config.qk_width, gl.SliceLayout(0, LAYOUT))
    for first in range(piece.first_row, gl.minimum(piece.first_row + size.rows, length), ROWS):
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        wanted = (rows < length)[:, None] & (columns < config.qk_dim)[None, :]
        gl.store(_pointers(sums, piece, rows, columns, 4), gl.zeros(wanted.shape, gl.float32, LAYOUT), wanted)


@gluon.jit
def _make_deltas(
    chores: Chores, deltas: gl.tensor, piece: Piece, work: Work, size: gl.constexpr, config: gl.constexpr
) -> None:
    ROWS: gl.constexpr = 512 // config.v_width
    LAYOUT: gl.constexpr = _in_runs(config.v_width, 8, 2)
    columns, length = gl.arange(0, config.v_width, gl.SliceLayout(0, LAYOUT)), work.shape.q_length
    deltas += (piece.sequence * work.shape.heads + piece.head).to(gl.int64) * length
    for first in range(piece.first_row, gl.minimum(piece.first_row + size.rows, length), ROWS):
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        wanted = (rows < length)[:, None] & (columns < config.v_dim)[None, :]
        out = gl.load(_pointers(chores.out, piece, rows, columns, 8), wanted, 0.0, cache_modifier=".cg")
        d_out = gl.load(_pointers(chores.d_out, piece, rows, columns, 8), wanted, 0.0, cache_modifier=".cg")
        gl.store(deltas + rows, gl.sum(out.to(gl.float32) * d_out.to(gl.float32), 1), rows < length)


@gluon.jit
def _cast(
    chores: Chores, piece: Piece, length: gl.tensor, scale: gl.tensor, size: gl.constexpr, config: gl.constexpr
) -> None:
    ROWS: gl.constexpr = 256 // config.qk_width
    LAYOUT: gl.constexpr = _in_runs(config.qk_width, SHUFFLED_RUN, 1)
    columns = gl.arange(0, config.qk_width, gl.SliceLayout(0, LAYOUT))
    for first in range(piece.first_row, gl.minimum(piece.first_row + size.rows, length), ROWS):
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        wanted = (rows < length)[:, None] & (columns < config.qk_dim)[None, :]
        sums = gl.load(_pointers(chores.sums, piece, rows, columns, 4), wanted, 0.0)
        dq = gl.convert_layout(unshuffle_columns(sums * scale), LAYOUT, assert_trivial=True)
        gl.store(_pointers(chores.dq, piece, rows, columns, 8), dq.to(chores.dq.base.dtype.element_ty), wanted)
