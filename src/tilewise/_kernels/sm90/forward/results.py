"""How a warpgroup's output leaves the persistent kernel."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.descriptors import query_origin
from tilewise._kernels.gluon.rings import as_matrix
from tilewise._kernels.gluon.scoring import Rows
from tilewise._kernels.shared.statistics import Stats
from tilewise._kernels.shared.versions import given, sync_partition, tma_store
from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90.products import piece_of
from tilewise._kernels.sm90.stores import store_rows


class Results(NamedTuple):
    """`port` is None if TMA cannot address the output."""

    port: Any
    staging: Any
    view: View
    stats: Stats


@gluon.jit
def store_output(
    out: gl.tuple,
    results: Results,
    rows: Rows,
    wanted: gl.tensor,
    by_tma: gl.tensor,
    stage: gl.tensor,
    config: gl.constexpr,
) -> None:
    """TMA writes all rows that exist, through the staging tile `stage`. Otherwise only the `wanted` are written."""
    if not given(results.port):
        _store_directly(out, results.view, rows, wanted, config)
    elif by_tma:
        staged = results.staging.index(stage)
        tma.store_wait(0)
        for index in gl.static_range(len(out)):
            piece_of(as_matrix(staged), index * config.v_first, out[index].shape[1]).store(out[index].to(staged.dtype))
        fence_async_shared()
        first, second, row = query_origin(results.port, rows.span, rows.head)
        tma_store(results.port.descriptor, [first, second, row + rows.first, 0], staged)
    elif rows.first >= 0:
        ptx.finish_tma_stores()
        sync_partition()
        _store_directly(out, results.view, rows, wanted, config)


@gluon.jit
def _store_directly(out: gl.tuple, view: View, rows: Rows, wanted: gl.tensor, config: gl.constexpr) -> None:
    outer, first = rows.span.q_row, rows.span.q_start + rows.first
    for index in gl.static_range(len(out)):
        store_rows(view, outer, rows.head, first, wanted, out[index], config.v_dim, index * config.v_first, WIDE=False)
