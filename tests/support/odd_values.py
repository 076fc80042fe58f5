"""Replaces each argument of a valid call in turn by odd values, and reports what a user should never meet."""

import inspect
import math
import random
import re
import warnings

import numpy as np
import torch

REFUSALS = (TypeError, ValueError, NotImplementedError, RuntimeError)

_PYTHON_VALUES = [
    *(None, True, False, 0, 1, -1, 3, -7, 2**62, -(2**62), 2**64, 10**400),
    *(0.0, 1.0, 0.5, -1.5, 1e-46, 1e39, -1e39, math.nan, math.inf, -math.inf, 1j),
    *("", "1", "triton ", b"1", torch.float16, torch.int32, object, ...),
    *([], [1], [0, 2], ["triton"], [[1, 2], [3, 4]], {}, {"a": 1}, {1, 2}, range(2)),
    *((), (None, None), (1, 2), (1, 2, 3), (-3, 1), (1.5, 1), ("1", "2"), (True, False), (2**64, 10**400)),
    *(np.bool_(True), np.int64(1), np.int32(-1), np.uint8(2), np.float32(0.5), np.float64(1), np.float32("nan")),
    *((np.int64(1), np.int32(0)), np.array(0.5), np.array([1, 2]), np.zeros((2, 2), np.float32), np.str_("a")),
]


def odd_arguments(function, call, *, aliases=None, skip=(), share=1.0, seed=0):
    """A line for each odd call that neither returns nor refuses by the odd argument's name, or refuses after a write.

    Args:
        function: Every parameter in its signature is tried, and every key of `call`.
        call: Valid arguments, by name. Each call gets its own copies of the tensors.
        aliases: For an argument, the other words by which an error may name it.
        skip: The arguments to leave alone.
        share: The part of the odd values to try on each argument. `seed` chooses them.
    """
    function(**_copied(call))
    parameters = inspect.signature(function).parameters.values()
    names = dict.fromkeys([*(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)), *call])
    device = next((x.device for x in _tensors(call)), torch.device("cpu"))
    chance, found = random.Random(seed), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in (name for name in names if name not in skip):
            words = [name, *(aliases or {}).get(name, ())]
            for label, value in _odd_values(call.get(name), device):
                if chance.random() < share and (fault := _fault(function, {**_copied(call), name: value}, words)):
                    found.append(f"{name}={label}: {fault}")
    return found


def _fault(function, call, words):
    tensors = [(name, x) for name, value in call.items() for x in _tensors(value) if _has_values(x)]
    before = [_bytes(x) for _, x in tensors]
    try:
        function(**call)
    except Exception as error:
        told = f"{type(error).__name__}: {str(error)[:200]}"
        if changed := [name for (name, x), old in zip(tensors, before, strict=True) if _bytes(x) != old]:
            return f"changed {', '.join(changed)}, then {told}"
        if not isinstance(error, REFUSALS):
            return f"raw {told}"
        if not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", str(error)) for word in words):
            return f"not named in {told}"
    return None


def _odd_values(valid, device):
    yield from ((repr(value)[:40], value) for value in _PYTHON_VALUES)
    for shape in ((), (0,), (1,), (2,), (3, 5), (1, 1, 1, 1), (1, 1, 1, 1, 1)):
        for dtype in (torch.float32, torch.int32, torch.bool):
            yield f"zeros({shape}, {dtype})", torch.zeros(shape, dtype=dtype, device=device)
    yield "tensor(0.5) on the CPU", torch.tensor(0.5)
    yield "tensor(nan)", torch.tensor(math.nan, device=device)
    yield "tensor([1, 2]) on the CPU", torch.tensor([1, 2])
    yield "0-d meta tensor", torch.empty((), device="meta")
    if isinstance(valid, torch.Tensor):
        yield from _variants(valid)
    elif isinstance(valid, (tuple, list)) and valid:
        for place in (0, len(valid) - 1):
            for label, value in _odd_values(valid[place], device):
                yield (
                    f"[{place}] = {label}",
                    type(valid)([*_copied(valid[:place]), value, *_copied(valid[place + 1 :])]),
                )
    else:
        yield from _not_plain(torch.ones(2, 2, device=device))


def _variants(valid):
    """They keep the valid values where they can, since indices on a GPU are not checked."""
    x = valid.detach()
    yield "as a list", x.tolist()
    for dtype in (torch.float64, torch.float16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.bool):
        yield f"to({dtype})", x.to(dtype, copy=True)
    yield "with one more axis", x.clone()[None]
    if x.is_floating_point():
        yield "requiring a gradient", x.clone().requires_grad_()
    if x.device.type != "cpu":
        yield "on the CPU", x.cpu()
    for axis in range(x.ndim):
        yield f"empty on axis {axis}", x.narrow(axis, 0, 0).clone()
        if x.shape[axis]:
            yield f"without axis {axis}", x.select(axis, 0).clone()
            yield f"one longer on axis {axis}", torch.cat([x, x.narrow(axis, -1, 1)], axis)
    yield from _not_plain(x)


def _not_plain(x):
    yield "on meta", x.to("meta")
    # torch has no sparse or nested FP8.
    x = x.float() if x.is_floating_point() and x.element_size() == 1 else x
    yield "sparse", x.to_sparse()
    if x.ndim >= 2 and x.numel():
        yield "sparse CSR", torch.ones_like(x).to_sparse_csr()
        yield "nested", torch.nested.nested_tensor(list(x))
        yield "jagged", torch.nested.nested_tensor(list(x), layout=torch.jagged)


def _copied(value):
    if isinstance(value, dict):
        return {name: _copied(x) for name, x in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)(map(_copied, value))
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value


def _tensors(value):
    if isinstance(value, (dict, tuple, list)):
        return [x for part in (value.values() if isinstance(value, dict) else value) for x in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _has_values(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested and not x.is_meta


def _bytes(x):
    return x.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
