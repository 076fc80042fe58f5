"""Builds key-value caches, and checks `cached_attention`: what it writes, and what it returns."""

import torch

from tests.support.memory import assert_same_bits, bits, dirty_allocator, poisoned
from tests.support.oracle import Padding, as_mask_and_bias, compare
from tilewise._problem import FP8_DTYPES

_SCORE_OPTIONS = ("causal", "scale", "window", "softcap", "alibi_slopes", "sinks")


def filled_cache(backend, lengths, capacity, *, heads=2, dim=64, dtype=None, left_padding=None):
    """One row for each length, with NaN in every slot that is not in use."""
    cache = backend.normal(len(lengths), heads, capacity, dim, dtype=dtype)
    slots = torch.arange(capacity, device=backend.device)
    unused = slots >= backend.indices(lengths)[:, None]
    if left_padding is not None:
        unused |= slots < backend.indices(left_padding)[:, None]
    poison = poisoned((), cache.dtype, backend.device)
    return torch.where(unused[:, None, :, None], bits(poison), bits(cache)).view(cache.dtype)


def paged(k_cache, v_cache, page_size):
    """The same caches in shuffled pages, and their block table. Page 0 belongs to no row, and is all NaN."""
    rows, _, capacity, _ = k_cache.shape
    table = 1 + torch.randperm(rows * capacity // page_size, device=k_cache.device)
    pools = []
    for cache in (k_cache, v_cache):
        pages = bits(cache).unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)
        pools.append(poisoned((len(pages) + 1, *pages.shape[1:]), cache.dtype, cache.device))
        bits(pools[-1])[table] = pages
    return *pools, table.view(rows, -1).int()


def rotary_tables(positions, pairs, device):
    angles = torch.arange(positions, device=device)[:, None] * 1000 ** -(torch.arange(pairs, device=device) / pairs)
    return angles.cos(), angles.sin()


def paths_of(parents):
    """For each draft of one sequence, those from its root down to itself."""
    paths = []
    for draft, parent in enumerate(parents):
        paths.append([*(paths[parent] if 0 <= parent < draft else []), draft])
    return paths


def check_cached(backend, q, k_cache, v_cache, cache_lengths, *, compare=compare, **options):
    """Checks one call, and returns its results. The index tensors must hold valid values."""
    before = k_cache.clone(), v_cache.clone()
    dirty_allocator(q)
    returned = backend.cached_attention(q, k_cache, v_cache, cache_lengths, **{"return_lse": True} | options)
    found = dict(zip(("out", "lse"), returned, strict=True)) if isinstance(returned, tuple) else {"out": returned}
    assert found["out"].dtype == q.dtype, f"the output is {found['out'].dtype}"
    call = _CachedCall(q, k_cache, cache_lengths, options)
    call.check_written("k", k_cache, before[0])
    call.check_written("v", v_cache, before[1])
    call.check_results(found, k_cache, v_cache, compare)
    return found


class _CachedCall:
    """Says where each token of a call lies, from the documented meaning of its arguments."""

    def __init__(self, q, k_cache, cache_lengths, options):
        self.q, self.options, self.offsets = q, options, options.get("q_offsets")
        self.sequences = len(q) if self.offsets is None else len(self.offsets) - 1
        self.lengths = torch.as_tensor(cache_lengths, device=q.device).expand(self.sequences).long()
        self.rows = options.get("cache_rows", torch.arange(self.sequences, device=q.device)).long()
        self.table, self.page_size = options.get("block_table"), k_cache.shape[2]
        self.capacity = self.page_size * (1 if self.table is None else self.table.shape[1])
        self.counts = torch.zeros_like(self.lengths)
        if "k" in options:
            self.counts += options["k"].shape[2] if self.offsets is None else self.offsets.diff()
        self.new = Padding(self.lengths, self.counts)
        self.paths = None
        if "parents" in options:
            self.paths = [paths_of(row) for row in options["parents"].expand(self.sequences, -1).tolist()]
            self.depths = self.lengths.new_tensor([[len(path) - 1 for path in paths] for paths in self.paths])

    def check_written(self, name, cache, before):
        if name in self.options and self.counts.any():
            tokens = self._dense(self.options[name]).double()
            tokens = (self._rotated(tokens) if name == "k" else tokens) / self._scale(name)
            written = self.new.used & (self.new.tokens < self.capacity)
            outer, inner = (index[written] for index in self._places(self.new.tokens))
            wanted, limits = tokens.transpose(1, 2)[written], torch.finfo(cache.dtype)
            stored = bits(cache)[outer, :, inner]
            rounded = cache.dtype in FP8_DTYPES or (name == "k" and "rotary" in self.options)
            torch.testing.assert_close(
                stored.view(cache.dtype).double(),
                wanted.clamp(limits.min, limits.max),
                rtol=limits.eps if rounded else 0,
                atol=max(limits.tiny * limits.eps, 1e-5) if rounded else 0,
                msg=lambda details: f"{name}_cache holds the wrong new tokens. {details}",
            )
            bits(before)[outer, :, inner] = stored
        assert_same_bits(cache, before, f"{name}_cache, outside the new tokens' slots,")

    def check_results(self, found, k_cache, v_cache, compare):
        starts = self.options.get("left_padding", torch.zeros_like(self.lengths))
        keys = Padding(starts, (self.lengths + self.counts - starts).clamp(min=0))
        # A token that did not fit is not there, but it keeps its place on the diagonal.
        keys.used &= keys.tokens < self.capacity
        outer, inner = self._places(keys.tokens)
        k, v = (
            (
                bits(cache)[outer, :, inner].view(cache.dtype).double().transpose(1, 2)
                * self._scale(name, outer, inner)
            ).where(keys.used[:, None, :, None], 0)
            for name, cache in (("k", k_cache), ("v", v_cache))
        )
        q = self._rotated(self._dense(self.q).double()).to(self.q.dtype)
        mask = keys.seen_by(q.shape[2], self.options.get("chunk"))
        if self.offsets is not None:
            queries = Padding.from_offsets(self.offsets)
            queries.assert_zero_outside(found["out"], "out")
            mask, packed, found = (
                queries.mask_with(keys, self.options.get("chunk")),
                found,
                {"out": queries.dense(found["out"])},
            )
            if "lse" in packed:
                found["lse"] = queries.dense_lse(packed["lse"], self.options.get("sinks"))
        score_options = {name: self.options[name] for name in _SCORE_OPTIONS if name in self.options}
        score_options = {"causal": True, "mask": mask} | score_options
        if "indices" in self.options:
            indices = self._dense(self.options["indices"]).long()
            shifted = (indices - keys.positions[:, :1, None, None]).where(indices >= 0, -1)
            chosen = as_mask_and_bias(shifted, q.shape[1], k.shape[2])
            score_options |= chosen | {"mask": mask & chosen["mask"]}
            used = score_options["mask"].any(2)[:, :: q.shape[1] // k.shape[1], :, None]
            k, v = k.where(used, 0), v.where(used, 0)
        if self.paths is not None:
            score_options |= self._along_paths(keys, q.shape[2])
        compare(found, q, k, v, **score_options)

    def _along_paths(self, keys, drafts):
        """Every option that goes by position, as a mask and a bias."""
        first_draft = keys.positions[:, -1:] + 1 - drafts
        own = (first_draft + self.depths)[:, :, None]
        positions = torch.cat([keys.positions[:, :-drafts], own[..., 0]], 1)[:, None, -keys.used.shape[1] :]
        on_path = [[[draft in path for draft in range(drafts)] for path in paths] for paths in self.paths]
        seen = (keys.used[:, None] & (positions >= 0)).repeat(1, drafts, 1)
        seen[..., -drafts:] &= seen.new_tensor(on_path)[..., -seen.shape[2] :]
        if (left := (self.options.get("window") or (None, None))[0]) is not None:
            seen &= own - positions <= left
        if chunk := self.options.get("chunk"):
            seen &= own // chunk == positions // chunk
        slopes = self.options.get("alibi_slopes")
        bias = None if slopes is None else -slopes.double()[..., None, None] * (own - positions)[:, None]
        return {"causal": False, "window": None, "alibi_slopes": None, "mask": seen[:, None], "bias": bias}

    def _dense(self, tokens):
        return tokens if self.offsets is None else Padding.from_offsets(self.offsets).dense(tokens)

    def _places(self, slots):
        slots = slots.clamp(0, self.capacity - 1)
        rows = self.rows[:, None].expand_as(slots)
        if self.table is None:
            return rows, slots
        return self.table[rows, slots // self.page_size].long().clamp(min=0), slots % self.page_size

    def _scale(self, name, outer=None, inner=None):
        scale = torch.as_tensor(self.options.get(f"{name}_scale", 1.0), device=self.q.device).double()
        return scale[outer, :, inner].transpose(1, 2)[..., None] if scale.ndim == 3 else scale[..., None, None]

    def _rotated(self, x):
        """Rotary embedding as a product of complex numbers."""
        if "rotary" not in self.options:
            return x
        positions = self.new.tokens if self.paths is None else self.lengths[:, None] + self.depths
        positions = positions.clamp(0, self.capacity - 1)
        turns = torch.complex(*(table[positions][:, None].double() for table in self.options["rotary"]))
        pairs = torch.arange(turns.shape[3], device=x.device)
        real, imaginary = (pairs, pairs + len(pairs))
        if self.options.get("rotary_interleaved"):
            real, imaginary = 2 * pairs, 2 * pairs + 1
        turned, x = torch.complex(x[..., real], x[..., imaginary]) * turns, x.clone()
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x
