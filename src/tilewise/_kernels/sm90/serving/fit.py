"""Which calls the serving kernels can run, and which they should."""

from tilewise._kernels.shared.views import is_aligned
from tilewise._kernels.sm90.serving.tiles import scale_groups
from tilewise._problem import FP8_DTYPES, Problem, Tensors, token_scales

_VALUES, _MOST_ROTARY = 512, 64
_MOST_DECODED_ROWS, _MOST_QUERIES = 16, 128


def is_latent(problem: Problem, tensors: Tensors) -> bool:
    return problem.front > 0 or tensors.qv is not None


def is_grouped(problem: Problem, tensors: Tensors) -> bool:
    return problem.cached and not is_latent(problem, tensors)


def is_faster_grouped(problem: Problem, tensors: Tensors) -> bool:
    """Whether the kernel for grouped heads goes before the decode kernel and the persistent one."""
    always = (
        problem.packed or problem.batch_invariant or tensors.parents is not None or problem.group > _MOST_DECODED_ROWS
    )
    return is_grouped(problem, tensors) and (always or 1 < problem.q_length <= _MOST_QUERIES)


def grouped_objection(problem: Problem, tensors: Tensors) -> str | None:
    if tensors.k.dtype != tensors.v.dtype:
        return "k_cache and v_cache have different dtypes"
    return _layout_objection(tensors)


def latent_objection(problem: Problem, tensors: Tensors) -> str | None:
    k, v, scales = tensors.k, tensors.v, (tensors.k_scale, tensors.v_scale)
    by_token = [token_scales(scale, problem.cached) is not None for scale in scales]
    if problem.v_dim != _VALUES or problem.qk_dim - problem.front > _MOST_ROTARY:
        return f"latent attention needs values of {_VALUES} columns, and at most {_MOST_ROTARY} more in the keys"
    if problem.front and (k.dtype, k.stride()) != (v.dtype, v.stride()):
        return f"the values of latent keys must be their first {_VALUES} columns"
    if problem.front and any(by_token):
        return "latent keys take no FP8 scales for each token"
    if not problem.front and (k.dtype in FP8_DTYPES or (scales[1] is not None and not by_token[1])):
        return "with qv, only the values may be FP8, and their scales must be for each token"
    if scale_groups(scales[1], problem) > 4:
        return "a token's values have more than 4 scales"
    return _layout_objection(tensors)


def _layout_objection(tensors: Tensors) -> str | None:
    for name in ("q", "k", "v", "qv"):
        x = getattr(tensors, name)
        if x is not None and x.numel() and not (is_aligned(x) and x.shape[3] * x.element_size() % 16 == 0):
            return f"{name} needs a last stride of 1, and its base, its other strides and its head dim on 16 bytes"
    return None
