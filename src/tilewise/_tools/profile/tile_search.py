"""Searches the portable kernels' tiles: from the tile in use to its fastest neighbour, until none is faster."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import tilewise
from tilewise import _dispatch
from tilewise._kernels.portable import tuning
from tilewise._kernels.portable.tuning import Sizes, Slot
from tilewise._tools.bench import timing
from tilewise._tools.bench.errors import one_line
from tilewise._tools.profile.precompile import Call
from tilewise._tools.profile.self_check import compare_with_float64
from tilewise._tools.profile.workload import DenseWorkload

# Timings move by 2 to 3% from run to run, so a smaller gain is no gain.
LEAST_GAIN = 1.03
# Several tiles and a ragged end.
_CHECKED_LENGTH = 300
# fp32 values a thread holds between its scores and its sums. It has 255 registers, so more than this spills badly.
_MOST_VALUES_PER_THREAD = 256


class Trial(NamedTuple):
    slot: Slot
    sizes: Sizes
    workload: DenseWorkload
    device: torch.device

    def milliseconds(self) -> float:
        """Of the whole pass that the kernel is part of."""
        with self._in_force():
            return timing.race({"pass": self._bind()}, self.device)["pass"]

    def run_once(self) -> None:
        with self._in_force():
            self._bind()()

    def check(self, with_mask_and_bias: bool) -> None:
        """Raises if the tile gives a wrong result. With a mask and a bias it takes the most shared memory."""
        small = self.workload._replace(batch=1, heads=2, queries=_CHECKED_LENGTH, keys=_CHECKED_LENGTH)
        options: dict[str, Tensor] = {}
        q, k, v = small.inputs(self.device)
        if with_mask_and_bias:
            bias = torch.randn(_CHECKED_LENGTH, _CHECKED_LENGTH, dtype=q.dtype, device=self.device)
            options = {"bias": bias, "mask": bias > -2}
        with self._in_force():
            compare_with_float64(q, k, v, "triton", self.slot.kernel != "forward", causal=small.causal, **options)

    @contextlib.contextmanager
    def _in_force(self) -> Iterator[None]:
        _dispatch.forget_plans()
        try:
            with tuning.trying(self.slot, self.sizes):
                yield
        finally:
            _dispatch.forget_plans()

    def _bind(self) -> Callable[[], object]:
        q, k, v = (x.requires_grad_(self.slot.kernel != "forward") for x in self.workload.inputs(self.device))
        attend = partial(tilewise.attention, q, k, v, causal=self.workload.causal, backend="triton")
        if self.slot.kernel == "forward":
            return attend
        out = attend()
        return partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True)


class Outcome(NamedTuple):
    best: Sizes
    times: dict[Sizes, float]
    rejected: dict[Sizes, str]


def neighbours(slot: Slot, sizes: Sizes) -> list[Sizes]:
    """One step in one field, or in the warps together with a side of the tile."""

    def stepped(tile: Sizes, field: int, step: int) -> Sizes:
        choices = list(tuning.CHOICES.values())[field]
        # A default may lie outside the choices.
        beyond = [choice for choice in choices[::step] if (choice - tile[field]) * step > 0]
        return (*tile[:field], beyond[0] if beyond else tile[field], *tile[field + 1 :])

    found = [stepped(sizes, field, step) for field in range(4) for step in (-1, 1)]
    found += [stepped(stepped(sizes, side, step), 2, step) for side in (0, 1) for step in (-1, 1)]
    return [tile for tile in dict.fromkeys(found) if tile != sizes and _is_worth_compiling(slot, tile)]


def _is_worth_compiling(slot: Slot, sizes: Sizes) -> bool:
    rows, keys, warps, _ = sizes
    sums = 2 * keys * slot.width if slot.kernel == "key_sweep" else rows * slot.width
    storable = all(size in choices for size, choices in zip(sizes, tuning.CHOICES.values(), strict=True))
    return storable and rows * keys + sums <= _MOST_VALUES_PER_THREAD * 32 * warps


def search(
    start: Trial, rounds: int, precompile: Callable[[Sequence[Call]], None], note: Callable[[str], None]
) -> Outcome:
    """`best` is the starting tile, unless another is clearly faster and passes both checks."""
    times: dict[Sizes, float] = {}
    rejected: dict[Sizes, str] = {}
    leader = start.sizes
    for _ in range(rounds):
        untried = [tile for tile in (leader, *neighbours(start.slot, leader)) if tile not in times | rejected]
        trials = [start._replace(sizes=tile) for tile in untried]
        precompile([trial.run_once for trial in trials])
        for trial in trials:
            try:
                times[trial.sizes] = trial.milliseconds()
                note(f"  {describe(trial.sizes)}: {times[trial.sizes]:.4g} ms")
            except Exception as error:
                rejected[trial.sizes] = one_line(error)
                note(f"  {describe(trial.sizes)}: {rejected[trial.sizes]}")
        leader = min(times, key=times.__getitem__, default=leader)

    for tile in sorted(times, key=times.__getitem__):
        if times[tile] * LEAST_GAIN > times.get(start.sizes, float("inf")):
            break
        try:
            for with_mask_and_bias in (False, True):
                start._replace(sizes=tile).check(with_mask_and_bias)
        except Exception as error:
            rejected[tile] = one_line(error)
            note(f"  {describe(tile)} is passed over: {rejected[tile]}")
        else:
            return Outcome(tile, times, rejected)
    return Outcome(start.sizes, times, rejected)


def describe(sizes: Sizes) -> str:
    return "{}×{}, {} warps, {} stages".format(*sizes)
