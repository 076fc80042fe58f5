"""Checks a contender against float64, on a sample of heads and rows that stays cheap at any length."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._api.arguments import dropout_seed
from tilewise._kernels.shared import dropout_mask
from tilewise._reference import largest_error, reference_attention
from tilewise._tools.bench.inputs import Inputs

RESULT_NAMES = ("the output", "dq", "dk", "dv")
SEED = 0
_FORWARD_ROWS = 256
_MAX_SCORES = 1 << 25
_FP8_TOLERANCE = 0.25
_FP32_TOLERANCE = 1e-4
_OUTPUT_STEPS, _GRADIENT_STEPS = 4, 8


class Verdict(NamedTuple):
    error: float
    fault: str | None


class _Sample(NamedTuple):
    """One KV head of one sequence, with its query heads. `rows` count from the start of the sequence."""

    batch: int
    heads: slice
    kv_head: slice
    queries: slice
    keys: slice
    rows: Tensor

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.batch, self.heads, self.queries][None]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.batch, self.kv_head, self.keys][None]

    def of_results(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [*(self.of_queries(x)[:, :, self.rows] for x in results[:2]), *map(self.of_keys, results[2:])]


class Truth:
    """The exact results of a workload's samples.

    A key's gradient sums over all queries. So that it follows from the sampled rows alone, `d_out` is zero on the
    other rows of the sampled heads.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._samples = _samples(inputs)
        self.d_out: Tensor | None = None
        if inputs.workload.step != "forward":
            self.d_out = inputs.d_out.clone()
            for sample in self._samples:
                sample.of_queries(self.d_out).zero_()
                sample.of_queries(self.d_out)[:, :, sample.rows] = sample.of_queries(inputs.d_out)[:, :, sample.rows]
        self._exact = [self._compute(sample) for sample in self._samples]

    def judge(self, results: Sequence[Tensor], fp8: bool = False) -> Verdict:
        """The largest absolute error of the output and any gradients, and what is wrong with them, if anything."""
        inputs = self._inputs
        shapes = [(*inputs.q.shape[:3], inputs.v.shape[3]), inputs.q.shape, inputs.k.shape, inputs.v.shape]
        for name, result, shape in zip(RESULT_NAMES, results, shapes, strict=False):
            if result.shape != shape:
                return Verdict(torch.inf, f"{name} has shape {tuple(result.shape)}, not {tuple(shape)}")
            if not result.isfinite().all():
                return Verdict(torch.inf, f"{name} holds NaN or infinity")
        error, fault = 0.0, None
        for sample, exacts in zip(self._samples, self._exact, strict=True):
            for name, found, exact in zip(RESULT_NAMES, sample.of_results(results), exacts, strict=False):
                error = max(error, largest_error(found, exact))
                off, allowed = _worst_row(found, exact), _tolerance(inputs.q, fp8, name != RESULT_NAMES[0])
                if off > allowed and fault is None:
                    fault = f"a row of {name} is off by {off:.2g} of its size, and {allowed:.2g} is allowed"
        return Verdict(error, fault)

    def _compute(self, sample: _Sample) -> list[Tensor]:
        inputs, workload = self._inputs, self._inputs.workload
        q, k, v = (
            x.to(torch.float64).requires_grad_(self.d_out is not None)
            for x in (sample.of_queries(inputs.q), sample.of_keys(inputs.k), sample.of_keys(inputs.v))
        )
        out, _ = reference_attention(
            q,
            k,
            v,
            causal=workload.causal,
            window=(workload.window, None),
            mask=None if inputs.mask is None else inputs.mask[sample.batch],
            bias=None if inputs.bias is None else inputs.bias[:, sample.heads],
            dropout_factors=self._dropout_factors(sample) if inputs.dropout_p else None,
            rows=sample.rows,
        )
        if self.d_out is None:
            return [out]
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), sample.of_queries(self.d_out)[:, :, sample.rows].double())
        return [out.detach(), dq[:, :, sample.rows], dk, dv]

    def _dropout_factors(self, sample: _Sample) -> Tensor:
        """The mask that tilewise draws after `torch.manual_seed(SEED)`."""
        q, keys, dropout_p = self._inputs.q, self._inputs.workload.keys, self._inputs.dropout_p
        torch.manual_seed(SEED)
        seed = dropout_seed(dropout_p, q)
        assert seed is not None
        sequences, heads, rows, columns = dropout_mask.every_place(*q.shape[:3], keys, device=q.device)
        kept = dropout_mask.kept(seed, dropout_p, sequences[sample.batch], heads[:, sample.heads], rows, columns)
        return kept.double() * dropout_mask.keep_scale(dropout_p)


def _samples(inputs: Inputs) -> list[_Sample]:
    """The first head of the shortest sequence, a middle one, and the last head of the longest."""
    workload = inputs.workload
    by_length = sorted(range(workload.batch), key=workload.key_counts.__getitem__)
    places = {(by_length[0], 0), (by_length[workload.batch // 2], workload.kv_heads // 2)}
    samples = []
    for sequence, kv_head in sorted(places | {(by_length[-1], workload.kv_heads - 1)}):
        batch, queries, keys = inputs.span(sequence)
        length = queries.stop - queries.start
        count = min(length, max(_MAX_SCORES // (workload.group * (keys.stop - keys.start)), 2))
        if workload.step == "forward":
            count = min(count, _FORWARD_ROWS)
        rows = length - 1 - torch.arange(count, device=inputs.device).flip(0) * (length - 1) // max(count - 1, 1)
        heads = slice(kv_head * workload.group, (kv_head + 1) * workload.group)
        samples.append(_Sample(batch, heads, slice(kv_head, kv_head + 1), queries, keys, rows))
    return samples


def _worst_row(found: Tensor, exact: Tensor) -> float:
    """The largest error of a row, as a share of its size.

    The late rows of a long sequence are a hundred times smaller than the first, so one absolute bound would pass
    zeros there. A row that is small by chance is measured by its neighbours, or by the median row.
    """
    sizes = torch.nn.functional.max_pool1d(exact.norm(dim=3), 5, stride=1, padding=2)
    nonzero = sizes[sizes > 1e-9]
    floor = nonzero.median().item() if nonzero.numel() else 1.0
    return ((found.detach().double() - exact).norm(dim=3) / sizes.clamp(min=floor)).max().item()


def _tolerance(q: Tensor, fp8: bool, gradient: bool) -> float:
    if fp8:
        return _FP8_TOLERANCE
    tf32 = q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if q.dtype is torch.float32 and not tf32:
        return _FP32_TOLERANCE
    # TF32 keeps as many bits as fp16.
    step = torch.finfo(torch.float16 if q.dtype is torch.float32 else q.dtype).eps
    return step * (_GRADIENT_STEPS if gradient else _OUTPUT_STEPS)
