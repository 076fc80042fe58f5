"""Lets the judge, which knows only a bias, judge attention with a score function."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tilewise._tools.judge import Judge
from tilewise._tools.rounding import Arithmetic


class ScoreJudge:
    """The function is called on the float64 scores. Its slope goes into q, and the rest of its result into a bias.

    So the judge's bounds grow with the slope, as a kernel's errors do. The slope must be the same along a row.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        d_out: Tensor | None,
        new_scores: Callable[[Tensor], Tensor],
        mask: Tensor,
        rows: Tensor,
    ) -> None:
        scores = (q.double() @ k.double().mT * q.shape[3] ** -0.5).requires_grad_()
        changed = new_scores(scores)
        (slopes,) = torch.autograd.grad(changed.sum(), scores)
        gains = slopes[..., :1].clone()
        if not (slopes == gains).all():
            raise ValueError("the score function's slope varies along a row, so its gradients cannot be judged")
        bias = (changed - gains * scores).detach()
        self._judge = Judge(q * gains, k, v, d_out, mask=mask, bias=bias, rows=rows)
        self._gains = gains[:, :, rows]
        self.exact = {name: x * self._gains if name == "dq" else x for name, x in self._judge.exact.items()}

    def faults(self, found: Mapping[str, Tensor], arithmetic: Arithmetic) -> list[str]:
        return self._judge.faults(
            {name: x / self._gains if name == "dq" else x for name, x in found.items()}, arithmetic
        )
