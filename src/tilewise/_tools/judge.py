"""Holds each row of attention's results to float64. The tests, the benchmark and the other commands all judge here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise._reference import reference_attention
from tilewise._tools.rounding import Arithmetic, own_bound, row_sizes, term_bounds

_LEARNED_OPTIONS = ("bias", "sinks")


def results_of(
    call: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor | None = None,
    d_lse: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """A dict of `out`, `lse` if the call returns it, and with `d_out`, the gradients: `dq`, `dk`, `dbias` and so on."""
    learned = {name: options[name] for name in _LEARNED_OPTIONS if options.get(name) is not None}
    inputs = {name: x.detach().requires_grad_(d_out is not None) for name, x in dict(q=q, k=k, v=v, **learned).items()}
    leaves = list(inputs.values())
    returned = call(*leaves[:3], **options | {name: inputs[name] for name in learned})
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results = dict(zip(("out", "lse"), (x.detach() for x in outputs), strict=False))
    if d_out is None:
        return results
    upstream = [d_out] if d_lse is None else [d_out, d_lse]
    upstream = [gradient.to(output.dtype) for gradient, output in zip(upstream, outputs, strict=False)]
    gradients = torch.autograd.grad(outputs[: len(upstream)], leaves, upstream)
    return results | {f"d{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


class WorstRow(NamedTuple):
    """The row of a result that takes the largest share of its bound, and how many rows pass theirs."""

    name: str
    place: list[int]
    error: float
    allowed: float
    ratio: float
    rows_over: int

    def __str__(self) -> str:
        return (
            f"a row of {self.name} is off by {self.ratio:.3g} times what is allowed: {self.error:.3g} against "
            f"{self.allowed:.3g}, at {self.place}; rows over: {self.rows_over}"
        )


class Judge:
    """The exact results of one dense problem, and how far from them each row may lie.

    The options are those of `reference_attention`. With `rows`, the upstream gradients and every result that has a row
    for each query hold only those rows.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        d_out: Tensor | None = None,
        d_lse: Tensor | None = None,
        **options: Any,
    ) -> None:
        options |= {name: options[name].double() for name in _LEARNED_OPTIONS if options.get(name) is not None}
        self.exact = results_of(reference_attention, q.double(), k.double(), v.double(), d_out, d_lse, **options)
        self._rows = options.get("rows")
        if self._rows is not None and d_out is not None:
            self.exact["dq"] = self.exact["dq"][:, :, self._rows]
        self._problem = (q, k, v), (d_out, d_lse), self.exact, options
        self._term_bounds: dict[Arithmetic, dict[str, Tensor]] = {}

    def faults(self, found: Mapping[str, Tensor], arithmetic: Arithmetic) -> list[str]:
        """What is wrong with each result that is wrong."""
        faults = []
        for name, result in found.items():
            exact = self.exact[name]
            if result.shape != exact.shape:
                faults.append(f"{name} has shape {tuple(result.shape)}, not {tuple(exact.shape)}")
            # Most results pass on their own size, which spares another pass over the scores.
            elif not (self._errors(name, result) <= own_bound(name, exact, result.dtype, arithmetic)).all():
                worst = self.worst_row(name, result, arithmetic)
                faults += [str(worst)] if worst.rows_over else []
        return faults

    def worst_row(self, name: str, result: Tensor, arithmetic: Arithmetic) -> WorstRow:
        """Of a result that has rows. NaN is off by infinitely much."""
        if arithmetic not in self._term_bounds:
            with torch.no_grad():
                self._term_bounds[arithmetic] = term_bounds(*self._problem, arithmetic)
        errors = self._errors(name, result)
        allowed = own_bound(name, self.exact[name], result.dtype, arithmetic).hypot(self._term_bounds[arithmetic][name])
        # A bound that overflowed must not pass everything.
        ratios = (errors / allowed).masked_fill(allowed.isinf(), torch.inf).nan_to_num(torch.inf, torch.inf)
        place = [int(index) for index in torch.unravel_index(ratios.argmax(), ratios.shape)]
        error, bound, ratio = (x[tuple(place)].item() for x in (errors, allowed, ratios))
        if self._rows is not None and name in ("out", "lse", "dq"):
            place[2] = int(self._rows[place[2]])
        return WorstRow(name, place, error, bound, ratio, int((ratios > 1).sum()))

    def _errors(self, name: str, result: Tensor) -> Tensor:
        result, exact = result.detach(), self.exact[name]
        return row_sizes(name, (exact - result).masked_fill_(exact == result, 0))
