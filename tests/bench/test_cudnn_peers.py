"""cuDNN's front end as a peer, against stand-ins that keep its contract."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest
import torch

import tilewise
from tests.bench.test_flex_suite import small
from tests.bench.test_measure import CACHED, SMALL, run
from tilewise._tools.bench import records
from tilewise._tools.bench.contenders import Selection
from tilewise._tools.bench.patterns import MASKS


class Operand:
    def __init__(self, **declared):
        self.declared = declared

    def __getattr__(self, setter):
        return lambda value: self.declared.update({setter.removeprefix("set_"): value}) or self


class Graph:
    """The library's plan is ranked first, and gives NaN."""

    plans = (None, "the front end's own")

    def __init__(self, **settings):
        self.selected_engine = self.plans[0]

    def tensor(self, name, **declared):
        return Operand(**declared)

    def sdpa(self, name, q, k, v, generate_stats, **scoring):
        self.sources, self.scoring = (q, k, v), scoring
        self.results = [Operand() for _ in range(1 + generate_stats)]
        return [*self.results, None][:2]

    def sdpa_backward(self, name, q, k, v, o, dO, stats, **scoring):
        self.sources, self.scoring, self.results = (q, k, v, dO), scoring, [Operand() for _ in "qkv"]
        return self.results

    def select_plan(self, index):
        self.selected_engine = self.plans[index]

    def get_workspace_size(self):
        return 0

    def execute(self, buffers, workspace, handle):
        for operand, x in buffers.items():
            assert [operand.declared[key] for key in ("dim", "stride")] == [list(x.shape), list(x.stride())]
            assert operand.declared["data_type"] == x.dtype
        q, k, v, *d_out = (buffers[source].detach().requires_grad_() for source in self.sources)
        with torch.enable_grad():
            out, lse = self.attend(q, k, v, **self.scoring)
        found = torch.autograd.grad(out, (q, k, v), d_out) if d_out else (out, lse[..., None])
        for result, values in zip(self.results, found, strict=False):
            buffers[result].copy_(values.detach() * (1 if self.selected_engine else torch.nan))

    def attend(self, q, k, v, attn_scale, diagonal_alignment="top", **band):
        diagonal = torch.arange(q.shape[2])[:, None] + (diagonal_alignment == "bottom") * (k.shape[2] - q.shape[2])
        ahead = torch.arange(k.shape[2]) - diagonal
        seen = ahead <= band.get("diagonal_band_right_bound", torch.inf)
        seen &= ahead > -(band.get("diagonal_band_left_bound") or torch.inf)
        return tilewise.attention(q, k, v, mask=seen, scale=attn_scale, return_lse=True)

    validate = build_operation_graph = create_execution_plans = check_support = build_plans = lambda *arguments: None


def create_mask_plan(mask_func, q, k, v, build_backward):
    assert (mask_func.dtype, mask_func.is_contiguous(), mask_func.shape[1] % 2) == (torch.int32, True, 1)
    assert (mask_func.diff(dim=1) >= 0).all()
    passed = (mask_func[..., None] <= torch.arange(k.shape[1])).sum(1)
    return (passed % 2 == 0).unflatten(1, q.shape[:2]).transpose(0, 1), build_backward


def flex_attn_func(q, k, v, *, mask_plan):
    seen, has_backward = mask_plan
    assert has_backward == q.requires_grad
    return tilewise.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=seen).transpose(1, 2)


@pytest.fixture
def front_end(monkeypatch):
    module = ModuleType("cudnn")
    module.pygraph, module.create_handle = Graph, object
    module.data_type = SimpleNamespace(BFLOAT16=torch.bfloat16, HALF=torch.float16, FLOAT=torch.float32)
    module.diagonal_alignment = SimpleNamespace(TOP_LEFT="top", BOTTOM_RIGHT="bottom")
    module.heur_mode = SimpleNamespace(A=0, FALLBACK=1)
    module.create_mask_plan, module.flex_attn_func = create_mask_plan, flex_attn_func
    for name in ("cudnn", "cudnn.sdpa.fwd", "cudnn.flex_attention", "cutlass.cute"):
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize(
    "workload",
    [
        replace(SMALL, step="training", v_dim=16),
        replace(SMALL, causal=False, dtype="fp16"),
        replace(SMALL, window=3),
        replace(CACHED, queries=20),
        CACHED,
    ],
    ids=str,
)
def test_the_front_ends_own_kernel_is_pinned_and_given_the_workload(front_end, workload):
    outcome = run(workload, "cudnn-cute").outcomes["cudnn-cute"]
    assert (outcome.status, outcome.reason) == (records.OK, None)


def test_the_librarys_kernel_is_not_timed_under_the_front_ends_name(front_end, monkeypatch):
    monkeypatch.setattr(Graph, "plans", (None,))
    outcome = run(SMALL, "cudnn-cute").outcomes["cudnn-cute"]
    assert (outcome.status, outcome.reason) == (
        records.UNSUPPORTED,
        "only the cuDNN library has a kernel for this sdpa",
    )


@pytest.mark.parametrize("workload", [*map(small, MASKS), small("causal", "training")], ids=str)
def test_a_mask_reaches_the_flex_kernels_as_runs_of_keys(front_end, workload):
    outcome = run(workload, "cudnn-flex").outcomes["cudnn-flex"]
    assert (outcome.status, outcome.reason) == (records.OK, None)


def test_it_is_absent_without_the_dsl(front_end, monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass.cute", None)
    selection = Selection([], on_gpu=True)
    assert [chosen.name for chosen in selection.of(["cudnn", "cudnn-cute"])] == ["tilewise", "cudnn"]
    assert "cutlass.cute" in selection.absent["cudnn-cute"]
