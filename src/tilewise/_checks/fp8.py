"""What `precision="fp8_fast"` needs of a call."""

from tilewise._problem import FP8_DTYPES, HALF_DTYPES, Options, Tensors, token_scales

_MODE = "precision='fp8_fast'"
_MAX_HEAD_DIM = 256


def check_fp8_weights(tensors: Tensors, options: Options) -> None:
    if not options.fp8_weights:
        return
    untaken = {name: getattr(tensors, name) for name in ("mask", "bias", "indices", "parents")}
    for name, value in (untaken | {"dropout_p": options.dropout_p or None}).items():
        if value is not None:
            raise ValueError(f"{_MODE} does not take {name}; leave one of the two unset")
    qk_dim, v_dim = tensors.q.shape[3], tensors.v.shape[3]
    if max(qk_dim, v_dim) > _MAX_HEAD_DIM or v_dim % 8:
        raise ValueError(
            f"{_MODE} takes head dims up to {_MAX_HEAD_DIM}, with v's a multiple of 8, but q has {qk_dim} and v "
            f"{v_dim}; leave precision unset"
        )
    if tensors.cache_lengths is not None:
        _check_cache(tensors, options)
    elif tensors.q.dtype not in FP8_DTYPES:
        raise TypeError(f"fp8_weights is set, but q is {tensors.q.dtype}; quantise q and k with quantize_fp8")
    elif tensors.v_scale is not None and tensors.v_scale.ndim == 3 and tensors.v_scale.shape[2] > 1:
        raise ValueError(
            f"{_MODE} takes one scale for each head of v, but v_scale has one for each block; "
            "quantise v with per='head'"
        )


def _check_cache(tensors: Tensors, options: Options) -> None:
    if tensors.q.dtype not in HALF_DTYPES:
        raise TypeError(f"{_MODE} got q in {tensors.q.dtype}; cast it to float16 or bfloat16")
    for name, cache, scale in (("k", tensors.k, tensors.k_scale), ("v", tensors.v, tensors.v_scale)):
        if cache.dtype not in FP8_DTYPES:
            raise TypeError(f"{_MODE} needs an FP8 cache, but {name}_cache is {cache.dtype}; leave precision unset")
        if token_scales(scale, cached=True) is not None:
            raise ValueError(f"{_MODE} does not take a {name}_scale for each token; leave precision unset")
    if tensors.block_table is not None and (tensors.k.shape[2] % 8 or tensors.left_padding is not None):
        raise ValueError(f"{_MODE} needs pages of a multiple of 8 tokens, and no left_padding; leave precision unset")
    if options.splits is not None and tensors.q_offsets is None:
        raise ValueError(f"{_MODE} takes splits only with q_offsets; leave one of the two unset")
