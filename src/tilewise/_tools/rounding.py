"""How far rounding can move each row of attention's results, from the sizes of the terms that the row sums.

Every source of error is counted in steps: a step is twice the most that one rounding can do, and about five times its
standard deviation. Separate roundings add in quadrature. So a bound follows the row's own terms: it is tight on the
small late rows of a long sequence, and still holds where the terms cancel to nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise._reference import reference_weights

# Nine standard deviations. A row with few columns to average over gets more: three steps, if it has only one.
_TERM_STEPS = 2.0
# The result is rounded once, and tied weights all round the same way.
_OWN_STEPS = 1.5
# Tensor cores truncate a running sum after every 16 terms, so that error grows with the length, not with its root.
_TERMS_PER_TRUNCATION = 16
_LEAST_SUM_STEPS = 16
_SINGLE_NUMBERS = ("lse", "dsinks")


class Arithmetic(NamedTuple):
    """The steps in which an implementation rounds. All are relative but `underflow` and `largest_score_error`."""

    operand: float  # The weights, the scores' gradients and the results
    underflow: float
    sums: float
    products: float  # The sum in q·k
    tanh: float = 0.0
    stored_scores: float = 0.0  # Where the scores, or q and k, pass through a narrower format
    largest_score_error: float = 1.0

    @classmethod
    def of(cls, dtype: torch.dtype, device: torch.device, stores_scores: bool = False) -> "Arithmetic":
        """That of a fused kernel, or with `stores_scores`, of the textbook formula too."""
        limits = torch.finfo(dtype)
        # float64 is judged by float64, whose own error then counts as well.
        sums = 16 * limits.eps if dtype is torch.float64 else torch.finfo(torch.float32).eps
        operand = limits.eps
        if dtype is torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            # TF32 keeps as many bits as fp16, and may truncate to them.
            operand, stores_scores = 2 * torch.finfo(torch.float16).eps, True
        return cls(
            operand,
            # The GPU's exp2 flushes to zero well above the smallest float32.
            underflow=max(limits.tiny * limits.eps, 2.0**-100),
            sums=sums,
            products=sums,
            # The hardware's tanh, good to 11 bits, serves only 16-bit results.
            tanh=2.0**-10 if dtype.itemsize == 2 else 0.0,
            stored_scores=operand / 2 if stores_scores else 0.0,
        )


def row_sizes(name: str, x: Tensor) -> Tensor:
    """A row runs along the last axis. In `lse` and `dsinks`, each number is one."""
    return x.abs() if name in _SINGLE_NUMBERS or x.ndim == 0 else torch.linalg.vector_norm(x, dim=-1)


def _width(name: str, x: Tensor) -> int:
    return 1 if name in _SINGLE_NUMBERS or x.ndim == 0 else max(x.shape[-1], 1)


def own_bound(name: str, exact: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    """The part of each row's bound that needs only the result, which is kept in `dtype`."""
    sizes = row_sizes(name, exact)
    if name == "lse":
        # The weights may be summed after they are rounded.
        return arithmetic.operand + 8 * arithmetic.sums * sizes.nan_to_num(posinf=0)
    limits, width = torch.finfo(dtype), _width(name, exact)
    return _OWN_STEPS * max(arithmetic.operand, limits.eps) * sizes + 2 * limits.tiny * limits.eps * width**0.5


def term_bounds(
    inputs: tuple[Tensor, Tensor, Tensor],
    upstream: tuple[Tensor | None, Tensor | None],
    exact: dict[str, Tensor],
    options: dict[str, Any],
    arithmetic: Arithmetic,
) -> dict[str, Tensor]:
    """The rest of each row's bound, for every result in `exact`. `upstream` is the gradients of `out` and `lse`."""
    noise, (d_out, d_lse) = _Noise(*inputs, options, arithmetic), upstream
    squares = noise.of_forward(exact)
    if d_out is not None:
        squares |= noise.of_backward(exact, d_out, d_lse)
    return {name: (_TERM_STEPS + 1 / _width(name, exact[name])) * x.squeeze(-1).sqrt() for name, x in squares.items()}


class _Noise:
    """Squares of errors, in float64. What has one for each row keeps a last axis of 1.

    The largest tests fill a GPU, so tensors are widened only while they are needed, and scores are changed in place.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], arithmetic: Arithmetic) -> None:
        self.options = dict(options)
        factors = self.options.pop("dropout_factors", None)
        self.weights, lse = reference_weights(q, k, **self.options)
        rows = slice(None) if options.get("rows") is None else options["rows"]
        self.q, self.k, self.v, self.lse = q[:, :, rows], k, v, lse[..., None]
        self.queries, self.group = q.shape[2], q.shape[1] // max(k.shape[1], 1)
        self.scale = abs(q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"])
        self.q_squares = _squared_norms(self.q.double())
        self.k_squares, self.v_squares = (_squared_norms(self._for_each_head(x)) for x in (k, v))

        score_errors = self._score_errors(arithmetic)
        stored_lse = 2 * arithmetic.sums * self.lse.nan_to_num(neginf=0).abs()
        self.lse_errors = (self.weights * score_errors).sum(3, keepdim=True)
        self.lse_errors += stored_lse.clamp(max=arithmetic.largest_score_error)
        longest_sum = max(k.shape[2], self.group * self.q.shape[2])
        self.sum_error = arithmetic.sums * (_LEAST_SUM_STEPS + longest_sum / _TERMS_PER_TRUNCATION)
        # Relative, and shared by all the weights of a row.
        self.of_row = (arithmetic.operand + self.sum_error) ** 2 + self.lse_errors**2
        self.of_weights = score_errors.square_().add_(self.of_row).mul_(self.weights).mul_(self.weights)

        self.factors, self.of_kept_weights, self.underflow = None, self.of_weights, arithmetic.underflow**2
        if factors is not None and factors.numel():
            self.factors = factors[:, :, rows]
            self.of_kept_weights = self.of_weights * self.factors**2
            self.underflow *= max(factors.max().item(), 1) ** 2
        self.out_underflow = self.underflow * (self.v_squares.sum(2, keepdim=True) + v.shape[3])

    def of_forward(self, exact: dict[str, Tensor]) -> dict[str, Tensor]:
        of_normalising = (self.lse_errors**2 + self.sum_error**2) * _squared_norms(exact["out"])
        return {
            "out": self.of_kept_weights @ self.v_squares + of_normalising + self.out_underflow,
            "lse": (self.lse_errors + self.sum_error) ** 2,
        }

    def of_backward(self, exact: dict[str, Tensor], d_out: Tensor, d_lse: Tensor | None) -> dict[str, Tensor]:
        out, v_dim, underflow = exact["out"], self.v.shape[3], self.underflow
        d_out_squares, delta = _squared_norms(d_out.double()), (d_out * out).sum(3, keepdim=True)
        # A fused backward takes dO·O from the rounded output, and that error is common to a whole row.
        of_delta = self.of_row * (_squared_norms(d_out * out) + delta**2) + self.out_underflow * d_out_squares / v_dim
        delta = delta if d_lse is None else delta - d_lse[..., None]
        mean_key_squares = _squared_norms(self.weights @ self._for_each_head(self.k))
        of_d_scores = self._of_d_scores(d_out, delta)
        of_delta += of_d_scores.sum(3, keepdim=True)
        of_d_scores.addcmul_(self.weights**2, of_delta)

        # The scores' gradients may be rounded before or after they take the scale.
        d_score_underflow = underflow * max(self.scale, 1) ** 2
        dq = self.scale**2 * (of_d_scores @ self.k_squares + of_delta * mean_key_squares)
        dq += d_score_underflow * self.k_squares.sum(2, keepdim=True)
        dk = self.scale**2 * (of_d_scores.mT @ self.q_squares)
        dk += d_score_underflow * self.q_squares.sum(2, keepdim=True) + underflow * self.q.shape[3]
        # Weights that underflow all err downwards, so upstream rows that agree add up in full.
        agreeing = _squared_norms(d_out.sum(2, keepdim=True, dtype=torch.float64))
        dv = self.of_kept_weights.mT @ d_out_squares
        dv += underflow * (d_out_squares.sum(2, keepdim=True) + agreeing + v_dim)
        dk, dv = (x.unflatten(1, (self.k.shape[1], self.group)).sum(2) for x in (dk, dv))
        squares = {"dq": dq, "dk": dk, "dv": dv}
        squares = {name: x + self.sum_error**2 * _squared_norms(exact[name]) for name, x in squares.items()}

        if (bias := self.options.get("bias")) is not None:
            by_row = of_d_scores.sum(3, keepdim=True) + underflow
            if bias.ndim == 0 or bias.shape[-1] == 1:
                by_row += of_delta
            if (rows := self.options.get("rows")) is not None:
                by_row = by_row.new_zeros(*by_row.shape[:2], self.queries, 1).index_copy_(2, rows, by_row)
            squares["dbias"] = by_row.sum_to_size(*bias.shape[:-1], 1)
        if (sinks := self.options.get("sinks")) is not None:
            sink_weights = (sinks[:, None, None] - self.lse).exp().nan_to_num(0)
            squares["dsinks"] = (sink_weights**2 * (of_delta + self.of_row * delta**2) + underflow).sum((0, 2))
        return squares

    def _score_errors(self, arithmetic: Arithmetic) -> Tensor:
        """A step of each score, which is a relative step of its weight."""
        partial_sums = self.scale * self.q_squares.sqrt() * self.k_squares.sqrt().mT
        scores = self.weights.log().add_(self.lse).nan_to_num_(neginf=0).abs_()
        errors = (partial_sums + scores).mul_(2 * arithmetic.products)
        if arithmetic.stored_scores:
            errors.add_(scores.hypot_(partial_sums.div_(self.q.shape[3] ** 0.5)), alpha=arithmetic.stored_scores)
        if arithmetic.tanh and (softcap := self.options.get("softcap")) is not None:
            capped = (self.q.double() @ self._for_each_head(self.k).mT).mul_(self.scale).abs_().clamp_(max=softcap)
            # The cap's slope, 1 - tanh², takes twice the error of the tanh.
            errors.add_(capped, alpha=arithmetic.tanh * (1 + 2 / softcap))
        return errors.clamp_(max=arithmetic.largest_score_error)

    def _of_d_scores(self, d_out: Tensor, delta: Tensor) -> Tensor:
        """Each counts its own size, and that of the terms of dO·v, which may cancel."""
        d_out, v = d_out.to(torch.float64, copy=True), self._for_each_head(self.v)
        d_weights = d_out @ v.mT if self.factors is None else (d_out @ v.mT).mul_(self.factors)
        own = d_weights.sub_(delta).square_().mul_(self.of_weights)
        return own.addcmul_(self.of_kept_weights, d_out.square_() @ v.square_().mT)

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return shared.repeat_interleave(self.group, 1).double()


def _squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=3, keepdim=True) ** 2
