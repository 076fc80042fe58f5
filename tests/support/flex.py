"""Runs `flex_attention` on a backend, and compares all its results with float64.

The reference calls the user's functions on real tensors and reads the block lists itself, so it shares nothing with the
tracer.
"""

import itertools

import torch
from torch.nn.attention.flex_attention import AuxRequest

import tilewise
from tests.support.memory import dirty_allocator
from tests.support.oracle import compare
from tilewise._reference import reference_attention

_PROBES = 12
_PROBED_STEPS = 2.5


def causal(b, h, q, k):
    return q >= k


def relative_bias(score, b, h, q, k, gain, table):
    """Most tests share it, since a GPU compiles the attention kernels anew for each score function."""
    return score * gain + table[h, (q - k).clamp(-8, 8) + 8]


def relative_bias_tensors(heads, device):
    return torch.tensor(0.7, device=device), torch.randn(heads, 17, device=device)


def bound(score_mod, tensors):
    return score_mod and (lambda *arguments: score_mod(*arguments, *tensors))


def every_position(sizes, device):
    return [torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]


def seen_under(block_mask, sizes, device):
    if block_mask is None:
        return torch.ones(sizes, dtype=torch.bool, device=device)
    b, h, q, k = positions = every_position(sizes, device)
    rows, keys = block_mask.BLOCK_SIZE

    def listed(counts, blocks):
        if counts is None:
            return False
        counts, blocks = counts.cpu(), blocks.cpu()
        marked = torch.zeros(*counts.shape, -(-sizes[3] // keys), dtype=torch.bool)
        for row in itertools.product(*map(range, counts.shape)):
            marked[row][blocks[row][: counts[row]].long()] = True
        return marked.to(device)[b % counts.shape[0], h % counts.shape[1], q // rows, k // keys]

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(*positions)
    return (partial | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)).expand(sizes)


def check_flex(
    backend, q, k, v, score_mod=None, learned=(), block_mask=None, *, backward=True, frozen=False, max_scores=False,
    through_lse=False, scale=None,
):  # fmt: skip
    """Checks `flex_attention`, and returns its results.

    `score_mod` takes the `learned` tensors after its five arguments. Their gradients are `d0`, `d1` and so on. With
    `frozen`, only they require one.
    """
    d_out = torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype) if backward else None
    d_lse = torch.randn(q.shape[:3], device=q.device) if backward and through_lse else None
    inputs = [x.detach().requires_grad_(backward and not frozen) for x in (q, k, v)]
    inputs += [x.detach().requires_grad_(backward) for x in learned]
    dirty_allocator(q, k, v)
    out, aux = tilewise.flex_attention(
        *inputs[:3],
        bound(score_mod, inputs[3:]),
        block_mask,
        scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True, max_scores=max_scores),
        backend=backend.name,
    )
    assert out.dtype == q.dtype, f"the output is {out.dtype}"
    found = {"out": out.detach(), "lse": aux.lse.detach()}
    if backward:
        dirty_allocator(q, k, v)
        leaves = {name: x for name, x in zip(_gradient_names(learned), inputs, strict=True) if x.requires_grad}
        upstream = [d_out] if d_lse is None else [d_out, d_lse.to(aux.lse.dtype)]
        outputs = (out, aux.lse)[: len(upstream)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
        found |= zip(leaves, gradients, strict=True)
    if max_scores:
        found["max_scores"] = aux.max_scores
    compare_flex(found, q, k, v, d_out, d_lse, score_mod, learned, block_mask, scale)
    return found


def _gradient_names(learned):
    return ["dq", "dk", "dv", *(f"d{i}" for i in range(len(learned)))]


def compare_flex(found, q, k, v, d_out, d_lse, score_mod, learned, block_mask, scale=None):
    """What a score function adds is a bias, which `compare` can judge for every result but those behind the scores."""
    sizes, found = (*q.shape[:3], k.shape[2]), dict(found)
    seen = seen_under(block_mask, sizes, q.device)
    leaves = [x.detach().double().requires_grad_() for x in (q, k, v, *learned)]
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).expand(len(q), -1, -1, -1) for x in leaves[1:3])
    scores = leaves[0] @ keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    new = scores if score_mod is None else score_mod(scores, *every_position(sizes, q.device), *leaves[3:])
    # A function may ignore the score, and autograd needs a path to it.
    new = (new + 0 * scores).masked_fill(~seen, -torch.inf)
    if "max_scores" in found:
        torch.testing.assert_close(found.pop("max_scores").double(), new.detach().amax(3), rtol=1e-4, atol=1e-4)

    options = {"mask": seen, "scale": scale}
    if score_mod is not None:
        options["bias"] = (new - scores).detach().masked_fill(~seen, 0)
    shared = len(k) != len(q)
    as_with_a_bias = ["out", "lse"] + ([] if shared else ["dv"] if score_mod else ["dq", "dk", "dv"])
    usual = {name: found.pop(name) for name in as_with_a_bias if name in found}
    compare(usual, q, *(x.expand(len(q), -1, -1, -1) for x in (k, v)), d_out, d_lse, **options)
    if found:
        named = {name: x for name, x in zip(_gradient_names(learned), leaves, strict=True) if name in found}
        _compare_gradients(found, named, new, values, d_out.double(), d_lse, q.dtype)


def _compare_gradients(found, leaves, scores, values, d_out, d_lse, dtype):
    """Row by row. A row's bound comes from sending random errors, each of one rounding step, back through the function.

    A step is about five standard deviations of a rounding, and the errors are those that the judge of a bias counts.
    """
    blank = scores.new_zeros(*scores.shape[:3], 1), scores.new_zeros(*values.shape[:3], 1)
    out, lse = reference_attention(*blank, values, bias=scores)
    weights = (scores - lse[..., None]).exp().nan_to_num(0).detach()
    d_lse = torch.zeros_like(lse) if d_lse is None else d_lse.double()

    def pulled_back(outputs, upstream):
        gradients = torch.autograd.grad(
            outputs, [*leaves.values()], upstream, retain_graph=True, materialize_grads=True
        )
        return dict(zip(leaves, gradients, strict=True))

    exact = pulled_back((out, lse), (d_out, d_lse))
    with torch.no_grad():
        limits, largest = torch.finfo(dtype), lse.nan_to_num(neginf=0).abs()[..., None]
        step = limits.eps + 2**-20 * (4 + largest)
        delta = (d_out * out).sum(3, keepdim=True)
        own = weights * (d_out @ values.mT - delta + d_lse[..., None]).hypot((d_out**2 @ values.mT**2).sqrt())
        # dO·O comes from the rounded output, and its error is common to a whole row.
        common = ((d_out * out).square().sum(3, keepdim=True) + delta**2 + own.square().sum(3, keepdim=True)).sqrt()
        underflow = limits.tiny * limits.eps * (weights > 0)
        d_values = ((step * weights + underflow).square().mT @ d_out**2).sqrt()
    squares = dict.fromkeys(leaves, 0)
    for _ in range(_PROBES):
        errors = (step * own + underflow) * torch.randn_like(own) + step * weights * common * torch.randn_like(common)
        probed = pulled_back((scores, values), (errors, d_values * torch.randn_like(d_values)))
        squares = {name: squares[name] + _row_sizes(x) ** 2 / _PROBES for name, x in probed.items()}
    for name, result in found.items():
        assert result.shape == exact[name].shape, f"{name} has shape {result.shape}, not {exact[name].shape}"
        own_limits = torch.finfo(result.dtype)
        allowed = _PROBED_STEPS * squares[name].sqrt() + 1.5 * max(limits.eps, own_limits.eps) * _row_sizes(exact[name])
        # Two loads of one entry may cancel, in the probes too, and leave what a sum in float32 leaves.
        allowed += 16 * own_limits.tiny * own_limits.eps + 2**-20 * own.norm().item()
        ratios = (_row_sizes(result.double() - exact[name]) / allowed).nan_to_num(torch.inf)
        assert (ratios <= 1).all(), f"a row of {name} is off by {ratios.max():.3g} times what is allowed"


def _row_sizes(x):
    return x.abs() if x.ndim == 0 else torch.linalg.vector_norm(x, dim=-1)
