"""Runs the source of the Gluon kernels on a CPU, in float16, or in FP8 where both products are.

It finds wrong indices, accesses out of bounds, deadlocks and buffers released too early. It says nothing about layouts,
inline PTX or the compiler: those need the GPU tests.
"""

import contextlib
import dataclasses
import functools
import inspect
import random
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction

from tests.emulator.language import STAND_INS, current
from tests.emulator.machine import Program, TensorMap
from tests.emulator.values import Pointer, Value
from tilewise import _dispatch
from tilewise._kernels.gluon.descriptors import Descriptor
from tilewise._kernels.portable import decode
from tilewise._kernels.shared import gpu, merging, trees
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.views import Stride
from tilewise._kernels.sm80 import fit

# Few processors, so that each program gets several tiles.
_GPU = gpu.Gpu("emulator", 90, 3, 232448, 1 << 18)
_NO_EARLY_LAUNCH = {"gdc_wait": lambda: None, "gdc_launch_dependents": lambda: None}


def emulated_hopper():
    return _emulating(_GPU)


@contextlib.contextmanager
def emulated_older_card(capability):
    older = _GPU._replace(capability=capability, shared_memory=gpu._SHARED_MEMORY[capability])
    with _emulating(older), mock.patch.object(fit, "CAPABILITIES", [capability]):
        yield


@contextlib.contextmanager
def _emulating(pretended):
    interpret, generator = Launch._first_call, random.Random(0)

    def launch(self, programs, arguments):
        # These kernels multiply FP8, and move it as bytes. Triton's interpreter would round it wrongly.
        keep_narrow = ".fp8." in self.kernel.fn.__module__
        if not keep_narrow and not isinstance(self.kernel, GluonJITFunction):
            return interpret(self, programs, arguments)
        for index in generator.sample(range(programs), programs):
            current.program = Program(index, programs, generator)
            current.warps = self.options.get("num_warps", 4)
            body, values = _emulated(self.kernel.fn), _argument(arguments, keep_narrow)
            if "warp_specialize" in self.kernel.fn.__code__.co_names:
                body(*values)
            else:
                current.program.specialize([(body, values)])
        return None

    with (
        mock.patch.object(gpu, "_pretended", [pretended]),
        mock.patch.object(Launch, "_first_call", launch),
        mock.patch.object(_dispatch, "_plans", {}),
        mock.patch.multiple(decode, **_NO_EARLY_LAUNCH),
        mock.patch.multiple(trees, **_NO_EARLY_LAUNCH),
        mock.patch.multiple(merging, **_NO_EARLY_LAUNCH),
    ):
        yield


def _argument(x, keep_narrow):
    if isinstance(x, tuple):
        members = (_argument(member, keep_narrow) for member in x)
        return x._make(members) if hasattr(x, "_make") else tuple(members)
    if isinstance(x, torch.Tensor):
        return Pointer.to_tensor(x, keep_narrow)
    if isinstance(x, Descriptor):
        return TensorMap(x, keep_narrow)
    if isinstance(x, Stride):
        return Value(np.int64(x))
    if dataclasses.is_dataclass(x):
        return dataclasses.replace(x, **{name: _stand_in(field) for name, field in vars(x).items()})
    return Value(x) if isinstance(x, (int, float)) else x


@functools.cache
def _emulated(function):
    """The same code among stand-ins. Numbers become values on the way in, unless they are compile-time constants."""
    body = types.FunctionType(function.__code__, _scope(function.__module__), argdefs=function.__defaults__)
    at_run_time = {name: p.annotation is tl.tensor for name, p in inspect.signature(function).parameters.items()}

    def call(*arguments, **named):
        named.update(zip(at_run_time, arguments, strict=False))
        return body(**{n: Value(x) if at_run_time[n] and isinstance(x, (int, float)) else x for n, x in named.items()})

    return call


@functools.cache
def _scope(module_name):
    members = vars(__import__(module_name, fromlist=["_"]))
    return {name: STAND_INS.get(name) or _stand_in(member) for name, member in members.items()}


def _stand_in(member):
    if isinstance(member, tl.constexpr):
        return member.value
    if isinstance(member, types.ModuleType) and member.__name__.startswith("tilewise._kernels"):
        return types.SimpleNamespace(**_scope(member.__name__))
    if not isinstance(member, types.ModuleType) and isinstance(getattr(member, "fn", None), types.FunctionType):
        return lambda *arguments, **named: _emulated(member.fn)(*arguments, **named)
    return member
