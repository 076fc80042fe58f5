"""The CuTe DSL kernels of cuDNN's front end, for dense calls.

Left to itself, the front end ranks the cuDNN library's kernels first for most shapes on Hopper, and those are the
`cudnn` contender already. So this builds the graphs, and pins the best plan that the front end implements itself.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewise._tools.bench.contenders.call import Call, Unsupported, refuse_if, refuse_pattern, refuse_uneven_and_fp8
from tilewise._tools.bench.inputs import Inputs

Pass = Callable[..., list[Tensor]]


def import_front_end() -> ModuleType:
    """Older releases have no kernels of their own, and without the DSL a newer one would only decline every graph."""
    for needed in ("cudnn.sdpa.fwd", "cutlass.cute"):
        importlib.import_module(needed)
    return importlib.import_module("cudnn")


def dense(inputs: Inputs) -> Call:
    workload, q, k, v = inputs.workload, inputs.q, inputs.k, inputs.v
    refuse_pattern(inputs)
    refuse_if(workload.option, f"the benchmark does not give it a {workload.option}")
    refuse_uneven_and_fp8(inputs)
    refuse_if(workload.dtype == "fp32", "it has no fp32")
    cudnn = import_front_end()
    scoring = _scoring(cudnn, inputs)
    out = torch.empty(*q.shape[:3], workload.v_dim, dtype=q.dtype, device="meta")
    if workload.step == "forward":
        infer = _plan(cudnn, "sdpa", (q, k, v), (out,), generate_stats=False, **scoring)
        return Call(lambda q, k, v: infer(q, k, v)[0], (q, k, v))

    stats = torch.empty(*q.shape[:3], 1, dtype=torch.float32, device="meta")
    backward = _plan(cudnn, "sdpa_backward", (q, k, v, out, out, stats), (q, k, v), **scoring)
    forward = _plan(cudnn, "sdpa", (q, k, v), (out, stats), generate_stats=True, **scoring)
    return Call(lambda q, k, v: _Differentiable.apply(q, k, v, forward, backward), (q, k, v))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, forward: Pass, backward: Pass) -> Tensor:
        out, stats = forward(q, k, v)
        ctx.save_for_backward(q, k, v, out, stats)
        ctx.backward_pass = backward
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, stats = ctx.saved_tensors
        return *ctx.backward_pass(q, k, v, out, d_out.contiguous(), stats), None, None


def _scoring(cudnn: ModuleType, inputs: Inputs) -> dict[str, Any]:
    """cuDNN's left bound counts the key on the diagonal. Top-left is its best-served case, and a square is both."""
    workload, corners = inputs.workload, cudnn.diagonal_alignment
    scoring = {"attn_scale": workload.dim**-0.5}
    if not workload.hides_future and workload.window is None:
        return scoring
    return scoring | {
        "diagonal_alignment": corners.TOP_LEFT if workload.queries == workload.keys else corners.BOTTOM_RIGHT,
        "diagonal_band_left_bound": None if workload.window is None else workload.window + 1,
        "diagonal_band_right_bound": 0,
    }


def _plan(cudnn: ModuleType, node: str, reads: Sequence[Tensor], writes: Sequence[Tensor], **options: Any) -> Pass:
    """A graph of one node, as a function from tensors like `reads` to new ones like `writes`."""
    device, kinds = reads[0].device, cudnn.data_type
    handle = _handle(cudnn, device)
    kind = {torch.bfloat16: kinds.BFLOAT16, torch.float16: kinds.HALF, torch.float32: kinds.FLOAT}
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=kind[reads[0].dtype],
        intermediate_data_type=kinds.FLOAT,
        compute_data_type=kinds.FLOAT,
    )
    names = ("q", "k", "v", "o", "dO", "stats")
    sources = {
        name: graph.tensor(name=name, dim=list(x.shape), stride=list(x.stride()), data_type=kind[x.dtype])
        for name, x in zip(names, reads, strict=False)
    }
    results = getattr(graph, node)(name=node, **sources, **options)[: len(writes)]
    for result, x in zip(results, writes, strict=True):
        result.set_output(True).set_dim(list(x.shape)).set_stride(list(x.stride())).set_data_type(kind[x.dtype])
    _build_own_kernel(cudnn, graph, node)
    operands, workspace_bytes = [*sources.values(), *results], max(graph.get_workspace_size(), 1)

    def run(*tensors: Tensor) -> list[Tensor]:
        written = [torch.empty_like(x, device=device) for x in writes]
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
        if device.type == "cuda":
            cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream(device).cuda_stream)
        graph.execute(dict(zip(operands, (*tensors, *written), strict=True)), workspace, handle=handle)
        return written

    return run


def _build_own_kernel(cudnn: ModuleType, graph: Any, node: str) -> None:
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    for index in range(len(graph.plans)):
        graph.select_plan(index)
        if graph.selected_engine is not None:
            graph.check_support()
            graph.build_plans()
            return
    raise Unsupported(f"only the cuDNN library has a kernel for this {node}")


@functools.cache
def _handle(cudnn: ModuleType, device: torch.device) -> Any:
    return cudnn.create_handle()
