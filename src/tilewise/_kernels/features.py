"""What a call asks of a kernel, as a set of names. A kernel gets the call only if it claims them all."""

import torch

from tilewise._problem import FP8_DTYPES, MAX_LATENT_DIM, Options, Problem, Tensors, token_scales

FLOAT32, FLOAT64 = "float32", "float64"
FP8_PRODUCTS, FP8_CACHE = "FP8 q and k", "an FP8 cache"
FP8_PAIRWISE = "FP8 together with a mask, a bias or functions"
OVER_256, OVER_512 = "a head dim over 256", "a head dim over 512"
LATENT, TOKEN_SCALES = "latent keys", "FP8 scales for each token"
# A swizzled tile repeats every 8 rows, so TMA needs a page to hold whole repeats.
ODD_PAGES = "pages that are no multiple of 8 tokens, or that come with left_padding"


def features_of(problem: Problem, tensors: Tensors, options: Options) -> frozenset[str]:
    """Every argument that is set is a feature of its own name, so a new one is refused until a kernel claims it."""
    named = {name for name, tensor in zip(Tensors._fields[3:], tensors[3:], strict=True) if tensor is not None}
    named |= {name for name, default in Options._field_defaults.items() if getattr(options, name) != default}
    fp8, width = tensors.q.dtype in FP8_DTYPES, max(problem.qk_dim, problem.v_dim)
    latent = problem.v_dim <= 512 < problem.qk_dim <= MAX_LATENT_DIM and tensors.qv is None
    scales = [token_scales(scale, problem.cached) for scale in (tensors.k_scale, tensors.v_scale)]
    derived = {
        FLOAT32: tensors.q.dtype == torch.float32,
        FLOAT64: tensors.q.dtype == torch.float64,
        FP8_PRODUCTS: fp8,
        FP8_CACHE: problem.cached and {tensors.k.dtype, tensors.v.dtype} != {tensors.q.dtype},
        FP8_PAIRWISE: fp8 and not named.isdisjoint({"mask", "bias", "captured"}),
        OVER_256: width > 256,
        OVER_512: width > 512 and not latent,
        LATENT: latent,
        TOKEN_SCALES: any(scale is not None for scale in scales),
        ODD_PAGES: problem.page_size is not None and (problem.page_size % 8 > 0 or "left_padding" in named),
    }
    return frozenset(named | {name for name, present in derived.items() if present})
