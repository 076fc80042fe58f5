"""What `precision="fp8_fast"` needs of a call."""

from tilewise._problem import FP8_DTYPES, Options, Tensors

_MODE = "precision='fp8_fast'"
_MAX_HEAD_DIM = 256


def check_fp8_weights(tensors: Tensors, options: Options) -> None:
    if not options.fp8_weights:
        return
    if tensors.q.dtype not in FP8_DTYPES:
        raise TypeError(f"fp8_weights is set, but q is {tensors.q.dtype}; quantise q and k with quantize_fp8")
    for name, value in (("mask", tensors.mask), ("bias", tensors.bias), ("dropout_p", options.dropout_p or None)):
        if value is not None:
            raise ValueError(f"{_MODE} does not take {name}; leave one of the two unset")
    for name, x in (("q", tensors.q), ("v", tensors.v)):
        if x.shape[3] > _MAX_HEAD_DIM:
            raise ValueError(f"{name} has head dim {x.shape[3]}, and {_MODE} takes up to {_MAX_HEAD_DIM}; leave it unset")
    if tensors.v_scale is not None and tensors.v_scale.ndim == 3 and tensors.v_scale.shape[2] > 1:
        raise ValueError(
            f"v_scale has a scale for each block, and {_MODE} takes one for each head; quantise v with per='head'"
        )
