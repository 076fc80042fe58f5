"""How far a result may lie from float64.

The bound is `allowed_error`: twice the error of plain attention, plus a rounding step of the largest result. That is
too tight where the exact result cancels to zero, or where a tiny case leaves plain attention exact by luck. So the
bound has a floor: two rounding steps of the terms that a result sums, added in quadrature. One rounding has a standard
deviation under 0.3 steps, which puts the floor at about seven of them.
"""

import torch

from tilewise._reference import allowed_error, largest_error, reference_attention

FP32_EPS = torch.finfo(torch.float32).eps
# Hopper's FP8 tensor cores keep 13 bits of a sum's fraction.
FP8_SUM_EPS = 2.0**-14
_FLOOR_STEPS = 2
# Larger scores are tested with exact products only, and must not widen the floor without limit.
_LARGEST_ROUNDED_SCORE = 2.0**11


def assert_within_tolerance(found, exact, plain, floors):
    """Takes dicts of results. `floors` is called only if a result needs it. Without `plain`, the floor alone holds."""
    faults, known_floors = [], None
    for name, result in found.items():
        assert result.shape == exact[name].shape, f"{name} has shape {result.shape}, not {exact[name].shape}"
        error = largest_error(result, exact[name])
        allowed = allowed_error(exact[name], plain[name] if plain else exact[name].to(result.dtype))
        if error > allowed:
            known_floors = known_floors or floors()
            allowed = max(allowed, known_floors[name]) if plain else allowed + known_floors[name]
        if error > allowed:
            wrong = ~((result.double() - exact[name]).abs() <= allowed) & (result != exact[name])
            where = wrong.nonzero()
            faults.append(
                f"{name} is off by {error:.3g} with {allowed:.3g} allowed, in {len(where)} of {wrong.numel()} "
                f"elements from {where[0].tolist()} to {where[-1].tolist()}"
            )
    assert not faults, "; ".join(faults)


def rounding_floors(q, k, v, options, d_out, d_lse, dtype, sum_eps=FP32_EPS):
    """The floor for each result of a dense call that rounds its weights and its output to `dtype`."""
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    q, k, v = q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
    scale = abs(q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"])
    out, lse, weights = _with_weights(q, k, v, options)
    factors = 1 if options.get("dropout_factors") is None else options["dropout_factors"]
    kept = weights * factors

    # A weight also carries the fp32 rounding of its score, and that of exp2 and the division.
    largest_lse = _largest(lse.nan_to_num(neginf=0))
    largest_score = scale * _largest(q.norm(dim=3)) * _largest(k.norm(dim=3)) + largest_lse
    step = torch.finfo(dtype).eps + 4 * FP32_EPS + sum_eps * min(largest_score, _LARGEST_ROUNDED_SCORE)

    def over_group(squares):
        return squares.unflatten(1, (kv_heads, group)).sum(2)

    squares = {"out": kept**2 @ v**2}
    if d_out is not None:
        d_out, d_lse = d_out.double(), 0 if d_lse is None else d_lse.double()[..., None]
        # Flash-style gradients take dO·O from the rounded output, and its error is common to a whole row.
        delta_squares = (d_out**2 * (out**2 + squares["out"])).sum(3, keepdim=True) + d_lse**2
        own_squares = kept**2 * (d_out**2 @ v.mT**2)
        score_squares = own_squares + weights**2 * delta_squares
        squares["dq"] = scale**2 * (score_squares @ k**2 + delta_squares * (weights @ k) ** 2)
        squares["dk"] = scale**2 * over_group(score_squares.mT @ q**2)
        squares["dv"] = over_group(kept.mT**2 @ d_out**2)
        if (bias := options.get("bias")) is not None:
            along_row = delta_squares if bias.ndim == 0 or bias.shape[-1] == 1 else 0
            squares["dbias"] = (score_squares + along_row * weights).sum_to_size(bias.shape)
        if (sinks := options.get("sinks")) is not None:
            squares["dsinks"] = ((sinks[:, None] - lse).exp() ** 2 * delta_squares[..., 0]).sum((0, 2))
    underflow = 16 * max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(torch.float32).tiny)
    floors = {name: _FLOOR_STEPS * step * _largest(terms) ** 0.5 + underflow for name, terms in squares.items()}
    return floors | {"lse": _FLOOR_STEPS * (step + 2 * FP32_EPS * largest_lse)}


def _with_weights(q, k, v, options):
    """The weights are the gradient of the log-sum-exp with respect to a bias."""
    with torch.enable_grad():
        probe = q.new_zeros(*q.shape[:3], k.shape[2]).requires_grad_()
        bias = probe if options.get("bias") is None else probe + options["bias"]
        out, lse = reference_attention(q, k, v, **options | {"bias": bias})
        (weights,) = torch.autograd.grad(lse, probe, torch.ones_like(lse))
    return out.detach(), lse.detach(), weights


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
