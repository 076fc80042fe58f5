"""Runs a dense or packed call on a backend, and compares all its results with float64."""

import functools

import torch

from tests.support.memory import dirty_allocator
from tests.support.tolerance import assert_within_tolerance
from tilewise._api.arguments import dropout_seed
from tilewise._kernels.shared import dropout_mask
from tilewise._tools.judge import Judge, results_of

_NOT_FOR_THE_REFERENCE = ("deterministic", "dropout_p", "return_lse", "out")


def compare(found, q, k, v, d_out=None, d_lse=None, *, dtype=None, plain=True, sum_eps=None, **options):
    """Checks the results of a dense problem. `plain=False` is for scores that plain attention cannot hold."""
    options = {name: value for name, value in options.items() if name not in _NOT_FOR_THE_REFERENCE}
    judge = Judge(q, k, v, d_out, d_lse, **options)
    assert_within_tolerance(found, judge, dtype or q.dtype, plain=plain, sum_eps=sum_eps)


def next_dropout_factors(dropout_p, sequences, heads, rows, keys):
    """What the next call will multiply its weights by. It leaves torch's generator as it was."""
    with torch.random.fork_rng([rows.device] if rows.is_cuda else []):
        seed = dropout_seed(dropout_p, rows)
    kept = dropout_mask.kept(seed, dropout_p, sequences, heads, rows, keys)
    return kept.double() * dropout_mask.keep_scale(dropout_p)


def _upstream(q, v, backward, d_out, lse_shape):
    if backward and d_out is None:
        d_out = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    return d_out, torch.randn(lse_shape, device=q.device) if backward and lse_shape else None


def _run(call, q, k, v, d_out, d_lse, options):
    def dirtied(q, k, v, **options):
        dirty_allocator(q, k, v)
        returned = call(q, k, v, **options)
        dirty_allocator(q, k, v)
        return returned

    found = results_of(dirtied, q, k, v, d_out, d_lse, **{"return_lse": True} | options)
    assert found["out"].dtype == q.dtype, f"the output is {found['out'].dtype}"
    assert "lse" not in found or found["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    return found


def as_mask_and_bias(indices, heads, keys):
    """A key that is chosen n times weighs n times as much."""
    columns = indices.long().clamp(-1, keys) + 1
    counts = torch.zeros(*indices.shape[:3], keys + 2, dtype=torch.float64, device=indices.device)
    counts = counts.scatter_add_(3, columns, torch.ones_like(columns, dtype=torch.float64))[..., 1:-1]
    counts = counts.repeat_interleave(heads // counts.shape[1], 1)
    return {"mask": counts > 0, "bias": counts.clamp(min=1).log()}


def check_dense(backend, q, k, v, *, backward=True, through_lse=False, d_out=None, plain=True, **options):
    """Checks `attention`, and returns its results."""
    d_out, d_lse = _upstream(q, v, backward, d_out, through_lse and q.shape[:3])
    extra = {}
    if options.get("dropout_p"):
        places = dropout_mask.every_place(*q.shape[:3], k.shape[2], device=q.device)
        extra["dropout_factors"] = next_dropout_factors(options["dropout_p"], *places)
    found = _run(backend.attention, q, k, v, d_out, d_lse, options)
    if "indices" in options:
        extra = as_mask_and_bias(options.pop("indices"), q.shape[1], k.shape[2])
        # Keys that are never chosen may hold NaN.
        used = extra["mask"].any(2).expand(len(q), -1, -1)[:, :: q.shape[1] // k.shape[1], :, None]
        k, v = k.where(used, 0), v.where(used, 0)
    compare(found, q, k, v, d_out, d_lse, plain=plain, **options, **extra)
    return found


class Padding:
    """Lays ragged sequences out as a dense batch. They are padded on the left, which keeps each one's diagonal."""

    def __init__(self, starts, lengths):
        width = max(int(lengths.max()), 1) if len(lengths) else 1
        self.positions = torch.arange(width, device=starts.device) - (width - lengths.long()[:, None])
        self.used = self.positions >= 0
        self.tokens = starts.long()[:, None] + self.positions

    @classmethod
    def from_offsets(cls, offsets):
        return cls(offsets[:-1], offsets.diff())

    def dense(self, packed):
        """(tokens, heads, ...) as (sequences, heads, width, ...), with zeros as padding."""
        padded = packed.new_zeros(*self.used.shape, *packed.shape[1:])
        padded[self.used] = packed[self.tokens[self.used]]
        return padded.transpose(1, 2)

    def dense_lse(self, lse, sinks):
        unseen = -torch.inf if sinks is None else sinks.to(lse.dtype)[:, None]
        strays = lse[:, self.outside(lse.shape[1])]
        torch.testing.assert_close(strays, torch.zeros_like(strays) + unseen, msg="lse is wrong outside the sequences")
        return torch.where(self.used[:, None], self.dense(lse.T), unseen)

    def mask_with(self, keys, chunk=None):
        return self.used[:, None, :, None] & keys.seen_by(self.used.shape[1], chunk)

    def seen_by(self, queries, chunk=None):
        """The keys in use. Padding would shift the edges of chunks, so they become part of the mask."""
        seen = self.used[:, None, None, :]
        if chunk is None:
            return seen
        diagonals = self.positions[:, -1:] + torch.arange(1 - queries, 1, device=seen.device)
        return seen & (diagonals[:, None, :, None] // chunk == self.positions[:, None, None, :] // chunk)

    def outside(self, tokens):
        outside = torch.ones(tokens, dtype=torch.bool, device=self.used.device)
        outside[self.tokens[self.used]] = False
        return outside

    def assert_zero_outside(self, packed, name):
        assert (packed[self.outside(len(packed))] == 0).all(), (
            f"{name} is not zero at the tokens outside every sequence"
        )


def check_packed(
    backend, q, k, v, q_offsets, k_offsets=None, *, backward=True, through_lse=False, plain=True, **options
):
    """Checks `varlen_attention`, and returns its results."""
    tokens, heads, _ = q.shape
    queries, keys = (Padding.from_offsets(x) for x in (q_offsets, q_offsets if k_offsets is None else k_offsets))
    d_out, d_lse = _upstream(q, v, backward, None, through_lse and (heads, tokens))
    if d_lse is not None:
        # Outside every sequence the log-sum-exp is the sink's, and the dense problem has no such rows.
        d_lse = d_lse.masked_fill(queries.outside(tokens), 0)
    extra = {"mask": queries.mask_with(keys, options.get("chunk")), "plain": plain}
    if options.get("dropout_p"):
        places = dropout_mask.every_place(len(queries.positions), heads, device=q.device)
        places += [queries.positions.clamp(min=0)[:, None, :, None], keys.positions.clamp(min=0)[:, None, None]]
        extra["dropout_factors"] = next_dropout_factors(options["dropout_p"], *places)
    call = functools.partial(backend.varlen_attention, q_offsets=q_offsets, k_offsets=k_offsets)
    found = _run(call, q, k, v, d_out, d_lse, options)

    padded = dict(found)
    for name, padding in (("out", queries), ("dq", queries), ("dk", keys), ("dv", keys)):
        if name in found:
            padding.assert_zero_outside(found[name], name)
            padded[name] = padding.dense(found[name])
    if "lse" in found:
        padded["lse"] = queries.dense_lse(found["lse"], options.get("sinks"))
    d_out = None if d_out is None else queries.dense(d_out)
    d_lse = None if d_lse is None else queries.dense(d_lse.T)
    compare(padded, queries.dense(q), keys.dense(k), keys.dense(v), d_out, d_lse, **options | {"chunk": None}, **extra)
    return found
