"""Checks a contender against float64, on a sample of heads and rows that stays cheap at any length."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._api.arguments import dropout_seed
from tilewise._kernels.shared import dropout_mask
from tilewise._reference import largest_error
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.score_judge import ScoreJudge
from tilewise._tools.judge import Judge
from tilewise._tools.rounding import Arithmetic

RESULT_NAMES = ("out", "dq", "dk", "dv")
SEED = 0
_MAX_SCORES = 1 << 25
# FP8 is judged against the values before quantising, so q, k and v are rounded as well as the weights.
_FP8_STEP = 0.08
# Some peers build a float32 product from three in TF32, which loses a few bits.
_FINEST_STEP = 2.0**-15


class Verdict(NamedTuple):
    error: float
    fault: str | None


class _Sample(NamedTuple):
    """One KV head of one sequence, with its query heads. `rows` count from the start of the sequence.

    If `stacked`, the heads are judged as rows of one head: a float64 copy of a latent cache for each would not fit.
    """

    batch: int
    heads: slice
    kv_head: slice
    queries: slice
    keys: slice
    rows: Tensor
    stacked: bool

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.batch, self.heads, self.queries][None]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.batch, self.kv_head, self.keys][None]

    def of_rows(self, x: Tensor) -> Tensor:
        rows = self.of_queries(x)[:, :, self.rows]
        return rows.flatten(1, 2)[:, None] if self.stacked else rows

    def of_results(self, results: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = [*map(self.of_rows, results[:2]), *map(self.of_keys, results[2:])]
        return dict(zip(RESULT_NAMES, parts, strict=False))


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
        self._judges = [self._judge_of(sample) for sample in self._samples]

    def judge(self, results: Sequence[Tensor], fp8: bool = False) -> Verdict:
        """The largest absolute error of the output and any gradients, and what is wrong with them, if anything."""
        inputs = self._inputs
        shapes = [(*inputs.q.shape[:3], inputs.v.shape[3]), inputs.q.shape, inputs.k.shape, inputs.v.shape]
        for name, result, shape in zip(RESULT_NAMES, results, shapes, strict=False):
            if result.shape != shape:
                return Verdict(torch.inf, f"{name} has shape {tuple(result.shape)}, not {tuple(shape)}")
            if not result.isfinite().all():
                return Verdict(torch.inf, f"{name} holds NaN or infinity")
        error, faults, arithmetic = 0.0, [], _arithmetic(inputs.q, fp8)
        for sample, judge in zip(self._samples, self._judges, strict=True):
            found = sample.of_results(results)
            error = max(error, *(largest_error(x, judge.exact[name]) for name, x in found.items()))
            faults += judge.faults(found, arithmetic)
        return Verdict(error, faults[0] if faults else None)

    def _judge_of(self, sample: _Sample) -> Judge | ScoreJudge:
        inputs, workload = self._inputs, self._inputs.workload
        q, k, v = sample.of_queries(inputs.q), sample.of_keys(inputs.k), sample.of_keys(inputs.v)
        d_out = None if self.d_out is None else sample.of_rows(self.d_out)
        if sample.stacked:
            return Judge(sample.of_rows(inputs.q), k, v, mask=_seen(inputs, sample).repeat(workload.group, 1))
        if workload.pattern:
            heads = list(range(workload.heads)[sample.heads])
            seen, score_mod = torch.stack(list(map(inputs.seen_by, heads))), inputs.pattern.score_mod
            if score_mod is None:
                return Judge(q, k, v, d_out, mask=seen, rows=sample.rows)
            positions = inputs.positions(sample.batch, heads)
            return ScoreJudge(q, k, v, d_out, lambda scores: score_mod(scores, *positions), seen, sample.rows)
        return Judge(
            q,
            k,
            v,
            d_out,
            causal=workload.causal,
            window=(workload.window, None),
            mask=None if inputs.mask is None else inputs.mask[sample.batch],
            bias=None if inputs.bias is None else inputs.bias[:, sample.heads],
            dropout_factors=self._dropout_factors(sample) if inputs.dropout_p else None,
            rows=sample.rows,
        )

    def _dropout_factors(self, sample: _Sample) -> Tensor:
        """The mask that tilewise draws after `torch.manual_seed(SEED)`."""
        q, keys, dropout_p = self._inputs.q, self._inputs.workload.keys, self._inputs.dropout_p
        torch.manual_seed(SEED)
        seed = dropout_seed(dropout_p, q)
        assert seed is not None
        sequences, heads, rows, columns = dropout_mask.every_place(*q.shape[:3], keys, device=q.device)
        kept = dropout_mask.kept(seed, dropout_p, sequences[sample.batch], heads[:, sample.heads], rows, columns)
        return kept.double() * dropout_mask.keep_scale(dropout_p)


def _seen(inputs: Inputs, sample: _Sample) -> Tensor:
    """Which keys each of a sample's rows sees, in a step of serving: (rows, keys)."""
    queries, keys = (span.stop - span.start for span in (sample.queries, sample.keys))
    seen = torch.ones(len(sample.rows), keys, dtype=torch.bool, device=inputs.device)
    if inputs.indices is not None:
        chosen = inputs.indices[sample.batch, sample.kv_head.start, sample.rows]
        return (~seen).scatter_(1, chosen.long(), True)
    if inputs.parents is not None:
        parents, drafts = inputs.parents[sample.batch].tolist(), seen[:, keys - queries :].fill_(False)
        for row, draft in enumerate(sample.rows.tolist()):
            while draft >= 0:
                drafts[row, draft], draft = True, parents[draft]
    elif inputs.workload.causal:
        seen &= torch.arange(keys, device=inputs.device) <= sample.rows[:, None] + keys - queries
    return seen


def _samples(inputs: Inputs) -> list[_Sample]:
    """The first head of the shortest sequence, a middle one, and the last head of the longest.

    Where the queries are packed, there is also a sequence for each count of them.
    """
    workload = inputs.workload
    by_length = sorted(range(workload.batch), key=workload.key_counts.__getitem__)
    places = {(by_length[0], 0), (by_length[workload.batch // 2], workload.kv_heads // 2)}
    by_queries = {count: sequence for sequence, count in enumerate(workload.query_lengths)}
    places |= {(sequence, sequence % workload.kv_heads) for sequence in by_queries.values()}
    samples = []
    for sequence, kv_head in sorted(places | {(by_length[-1], workload.kv_heads - 1)}):
        batch, queries, keys = inputs.span(sequence)
        length = queries.stop - queries.start
        count = min(length, max(_MAX_SCORES // (workload.group * (keys.stop - keys.start)), 2))
        rows = length - 1 - torch.arange(count, device=inputs.device).flip(0) * (length - 1) // max(count - 1, 1)
        heads = slice(kv_head * workload.group, (kv_head + 1) * workload.group)
        samples.append(_Sample(batch, heads, slice(kv_head, kv_head + 1), queries, keys, rows, workload.serves))
    return samples


def _arithmetic(q: Tensor, fp8: bool) -> Arithmetic:
    """Wide enough for any honest contender, the textbook formula included."""
    arithmetic = Arithmetic.of(q.dtype, q.device)
    step = _FP8_STEP if fp8 else max(arithmetic.operand, _FINEST_STEP)
    return arithmetic._replace(operand=step, stored_scores=step / 2)
