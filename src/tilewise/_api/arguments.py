"""Steps that the public calls share. They run on every call and under torch.compile, so they stay cheap."""

import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, strided
from torch._C import _is_any_autocast_enabled, is_grad_enabled

from tilewise._checks import named_tensors, output_dtype
from tilewise._checks.serving import check_writable
from tilewise._problem import FP8_DTYPES, LSE_ONLY, NO_STATS, TRAINING_STATS, Options, Tensors

Window = tuple[int | None, int | None]
BackendName = Literal["hopper", "triton", "torch"]

DENSE = "(batch, heads, seq, dim)"
PACKED = "(tokens, heads, dim)"
FLOAT32_MAX = torch.finfo(torch.float32).max
TORCH_NAMES = {"q": "query", "k": "key", "v": "value"}


def check_rank(name: str, tensor: Any, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor of shape {layout}")
    if tensor.is_nested or tensor.layout is not strided:
        refuse_layout(name, tensor)
    if tensor.ndim != (3 if layout.startswith("(tokens") else 4):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {layout}")


def checked_qkv(q: Any, k: Any, v: Any, layout: str, names: Iterable[str] = "qkv") -> tuple[Tensor, Tensor, Tensor]:
    """`check_rank` and `autocast` for all three. A good call passes in one expression, which saves four calls."""
    if not (
        isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
        and q.ndim == k.ndim == v.ndim == (4 if layout is DENSE else 3)
        and q.layout is k.layout is v.layout is strided
        and not (q.is_nested or k.is_nested or v.is_nested)
    ):  # fmt: skip
        for name, tensor in zip(names, (q, k, v), strict=True):
            check_rank(name, tensor, layout)
    return autocast(q, k, v) if _is_any_autocast_enabled() else (q, k, v)


def rename_arguments(error: Exception, names: Mapping[str, str]) -> None:
    """The checks speak of `attention`'s arguments, which a drop-in's caller knows by other names."""
    error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)


def refuse_layout(name: str, tensor: Tensor) -> NoReturn:
    if tensor.is_nested:
        raise TypeError(
            f"{name} is a nested tensor; pad it, or pass its values and offsets to tilewise.varlen_attention"
        )
    raise TypeError(f"{name} has the layout {tensor.layout}; make it an ordinary tensor with to_dense()")


def required_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {'None' if value is None else 'a ' + type(value).__name__}; it must be a tensor")
    if value.is_nested or value.layout is not strided:
        refuse_layout(name, value)
    return value


def optional_tensor(name: str, value: Any) -> Tensor | None:
    return None if value is None else required_tensor(name, value)


def index_tensor(name: str, value: Any) -> Tensor | None:
    return None if value is None else required_tensor(name, value).contiguous()


def _held_by(name: str, value: Any) -> Any:
    """The Python value in a NumPy scalar, or in a tensor or an array of no dimensions. Anything else stays as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    if isinstance(value, Tensor):
        if value.is_meta:
            raise ValueError(f"{name} is a meta tensor, which holds no value; pass a Python number")
        if value.requires_grad and is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which is not computed; detach it")
    return value.item()


def optional_float(name: str, value: Any) -> float | None:
    """Like `integer` and `flag`, it gives the built-in type: plans are found by equality, and 1 == 1.0 == True."""
    if value is None or type(value) is float:
        return value
    number = _held_by(name, value)
    if not isinstance(number, (int, float, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be one real number")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float; use a smaller number") from None


def integer(name: str, value: Any, wanted: str = "an int") -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    number = _held_by(name, value)
    if not isinstance(number, (int, numbers.Integral)):
        raise TypeError(f"{name} is a {type(number).__name__}; it must be {wanted}")
    return int(number)


def optional_int(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, "an int or None")


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    try:
        return bool(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} with no truth value; pass True or False") from error


def int_pair(name: str, value: Any) -> Window:
    """Two ints or Nones, from a tuple, a list, or a tensor or an array of two integers."""
    if type(value) is not tuple or len(value) != 2:
        _check_pair(name, value)
    left, right = value
    return (
        left if left is None or type(left) is int else optional_int(f"{name}[0]", left),
        right if right is None or type(right) is int else optional_int(f"{name}[1]", right),
    )


def _check_pair(name: str, value: Any) -> None:
    if isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise TypeError(f"{name} has {len(value)} entries; it must be a pair (left, right)")
    elif getattr(required_tensor(name, value) if isinstance(value, Tensor) else value, "shape", None) != (2,):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a pair (left, right)")


def scale_tensor(name: str, scale: Any, like: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return optional_tensor(name, scale)
    number = optional_float(name, scale)
    if number is None or not abs(number) <= FLOAT32_MAX:
        raise ValueError(f"{name} is {number}; it must be finite in float32")
    return torch.full((), number, dtype=torch.float32, device=like.device)


def as_batch_of_one(packed: Tensor) -> Tensor:
    return packed[None].transpose(1, 2)


def as_packed(batch_of_one: Tensor) -> Tensor:
    return batch_of_one.squeeze(0).transpose(0, 1)


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    if not _is_any_autocast_enabled() or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return None
    return torch.get_autocast_dtype(q.device.type)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Like torch's own products, attention runs in the autocast dtype, and leaves float64 and FP8 alone."""
    dtype = autocast_dtype(q)
    if dtype is None:
        return q, k, v
    q, k, v = (x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x for x in (q, k, v))
    return q, k, v


def dropout_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """Drawn on the device by torch's generator, so that checkpointing repeats it and a CUDA graph renews it."""
    return torch.randint(1 << 32, (2,), device=like.device) if dropout_p > 0 else None


def options_of(
    tensors: Tensors,
    causal: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    dropout_p: float,
    deterministic: Any,
    return_lse: Any,
    backend: Any,
    chunk: Any,
    top_left: bool = False,
    appended: int = 0,
    batch_invariant: bool = False,
    splits: int | None = None,
) -> Options:
    """The usual value of each argument is recognised in place, which is cheaper than a call."""
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is a {type(backend).__name__}; use 'hopper', 'triton', 'torch' or None")
    planes = (
        LSE_ONLY if return_lse is True or (return_lse is not False and flag("return_lse", return_lse)) else NO_STATS
    )
    if is_grad_enabled():
        for tensor in tensors[:-1]:
            if tensor is not None and tensor.requires_grad:
                _check_differentiable(tensors)
                planes = TRAINING_STATS
                break
    left, right = (None, None) if window is None else int_pair("window", window)
    return Options(
        causal if causal is True or causal is False else flag("causal", causal),
        left,
        right,
        scale if scale is None or type(scale) is float else optional_float("scale", scale),
        None if softcap is None else optional_float("softcap", softcap),
        dropout_p,
        deterministic is not False and flag("deterministic", deterministic),
        backend,
        planes,
        top_left,
        appended,
        batch_invariant,
        splits,
        None if chunk is None else optional_int("chunk", chunk),
    )


def checked_out(out: Any, tensors: Tensors, options: Options) -> Tensor:
    """As (batch, heads, seq, dim)."""
    q, packed = tensors.q, tensors.q_offsets is not None
    (batch, heads, length, _), dim, dtype = q.shape, tensors.v.shape[3], output_dtype(q, tensors.v)
    shape = (length, heads, dim) if packed else (batch, heads, length, dim)
    if required_tensor("out", out).shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {shape}, like q with v's head dim")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype}; for this q and v it must be {dtype}")
    if out.device != q.device:
        raise ValueError(f"out is on {out.device} but q is on {q.device}; move them to one device")
    check_writable("out", out)
    if options.stat_planes == TRAINING_STATS or (out.requires_grad and is_grad_enabled()):
        refuse_gradient(
            "a call with out",
            next(name for name, x in (named_tensors(tensors) | {"out": out}).items() if x.requires_grad),
        )
    return as_batch_of_one(out) if packed else out


def _check_differentiable(tensors: Tensors) -> None:
    if tensors.alibi_slopes is not None and tensors.alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes requires a gradient, which is not computed; detach it, or use bias")
    if tensors.cache_lengths is not None or tensors.q.dtype in FP8_DTYPES:
        learned = [name for name, x in named_tensors(tensors).items() if x.requires_grad]
        if tensors.cache_lengths is not None:
            refuse_gradient("cached_attention", learned[0])
        refuse_gradient(f"q is {tensors.q.dtype}, and FP8 attention", learned[0])


def refuse_gradient(what: str, name: str = "an input") -> NoReturn:
    raise ValueError(f"{what} has no backward pass, but {name} requires a gradient; call it under torch.no_grad()")
