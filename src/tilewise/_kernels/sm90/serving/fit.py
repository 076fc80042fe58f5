"""Which calls the serving kernels can run, and which they should."""

from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.views import is_aligned
from tilewise._kernels.sm90.serving.tiles import scale_groups
from tilewise._problem import FP8_DTYPES, Problem, Tensors, token_scales

_VALUES, _MOST_ROTARY = 512, 64
# Up to this many rows, the decode kernel is as fast, and saves the schedule's launch. Not so for many short tiles.
_MOST_DECODED_ROWS, _MANY_TILES_EACH = 16, 4
# A long chunk is about 15% faster by TMA, except in small pages. Beside a few decodes, it gains more from overlapping.
_MOST_QUERIES, _SMALL_PAGE, _PROMPT_TOKENS = 64, 16, 256


def is_latent(problem: Problem, tensors: Tensors) -> bool:
    return problem.front > 0 or tensors.qv is not None


def is_grouped(problem: Problem, tensors: Tensors) -> bool:
    return problem.cached and not is_latent(problem, tensors)


def is_faster_grouped(problem: Problem, tensors: Tensors) -> bool:
    """Whether the kernel for grouped heads goes before the decode kernel and the persistent one."""
    if not is_grouped(problem, tensors):
        return False
    if problem.batch_invariant or tensors.parents is not None:
        return True
    small_pages = problem.page_size is not None and problem.page_size <= _SMALL_PAGE
    if problem.packed:
        return small_pages or problem.q_length < _PROMPT_TOKENS * problem.sequences or tensors.k.dtype in FP8_DTYPES
    if problem.q_length * problem.group > _MOST_DECODED_ROWS:
        return small_pages or problem.q_length <= _MOST_QUERIES or tensors.k.dtype in FP8_DTYPES
    many = problem.sequences * problem.kv_heads > _MANY_TILES_EACH * required_gpu(problem.device).processors
    return many and tensors.k.dtype not in FP8_DTYPES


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
