"""tilewise, as a user would call it, and its variants."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

import tilewise
from tilewise._tools.bench.contenders.call import PACKED, Call, Unsupported, dense_mask, refuse_if, refuse_pattern
from tilewise._tools.bench.contenders.ours_serving import serving
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.pages import Pages


def default(inputs: Inputs, **options: Any) -> Call:
    workload, tensors = inputs.workload, (inputs.q, inputs.k, inputs.v)
    if workload.serves:
        return serving(inputs, **options)
    if workload.pattern:
        refuse_if("deterministic" in options, "flex_attention has no such argument")
        options |= {"score_mod": inputs.pattern.score_mod, "block_mask": inputs.block_mask}
        return Call(functools.partial(tilewise.flex_attention, enable_gqa=workload.group > 1, **options), tensors)
    if workload.call == "cached":
        refuse_if("deterministic" in options, "a cached call has no gradients")
        return Call(_cached(inputs, **options), tensors)
    if workload.call == "packed":
        function = functools.partial(tilewise.varlen_attention, q_offsets=inputs.offsets, **_seen(inputs), **options)
        return Call(function, tuple(map(PACKED.to_own, tensors)), PACKED)
    if workload.dtype == "fp8":
        (q, q_scale), (k, k_scale), (v, v_scale) = inputs.fp8
        return _dense(inputs, (q, k, v), True, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, **options)
    return _dense(inputs, tensors, False, **options)


def scheduled(inputs: Inputs) -> Call:
    """The calls of one graph share a schedule, as a step's layers do. The first of them makes it, and that is timed."""
    refuse_if(inputs.workload.call != "cached", "it needs a cache")
    call, schedule = default(inputs), tilewise.SharedSchedule()

    def attend(*tensors: Tensor) -> Tensor:
        with schedule:
            return call.function(*tensors)

    return dataclasses.replace(call, function=attend)


def built_in_causal(inputs: Inputs) -> Call:
    refuse_if(inputs.workload.pattern != "causal", "it stands in only for causal attention written as a function")
    return _dense(inputs, (inputs.q, inputs.k, inputs.v), False, causal=True)


def mask_as_tensor(inputs: Inputs) -> Call:
    refuse_if(not inputs.workload.pattern, "it needs a mask function")
    return _dense(inputs, (inputs.q, inputs.k, inputs.v), False, mask=dense_mask(inputs))


def unquantized(inputs: Inputs) -> Call:
    """The dense call on the tensors as they were drawn: before FP8, or without a cache."""
    refuse_pattern(inputs)
    refuse_if(inputs.workload.lengths and inputs.mask is None, "the sequences differ in length")
    return _dense(inputs, (inputs.q, inputs.k, inputs.v), False)


def quantizing(inputs: Inputs) -> Call:
    workload = inputs.workload
    refuse_pattern(inputs)
    refuse_if(workload.call != "dense" or workload.step != "forward", "it is for dense forward calls")
    refuse_if(workload.dtype == "fp32" or workload.dim % 16, "it needs 16-bit input and a head dim in multiples of 16")
    return _dense(inputs, (inputs.q, inputs.k, inputs.v), True, precision="fp8")


def fp8_fast(inputs: Inputs) -> Call:
    refuse_if(inputs.workload.dtype != "fp8" and not inputs.workload.fp8_cache, "it needs FP8 inputs or an FP8 cache")
    try:
        return default(inputs, precision="fp8_fast")
    except ValueError as refusal:
        raise Unsupported(str(refusal)) from refusal


def paged(inputs: Inputs, page_size: int) -> Call:
    refuse_if(inputs.workload.call != "cached", "it needs a cache")
    pages = Pages(inputs, page_size)
    k, v = (pages.holding(x).transpose(1, 2).contiguous() for x in (inputs.k, inputs.v))
    return Call(_cached(inputs, block_table=pages.table), (inputs.q, k, v))


def fp8_cache(inputs: Inputs) -> Call:
    refuse_if(inputs.workload.call != "cached", "it needs a cache")
    (k, k_scale), (v, v_scale) = inputs.fp8_cache
    return Call(_cached(inputs, k_scale=k_scale, v_scale=v_scale), (inputs.q, k, v), fp8=True)


def _seen(inputs: Inputs) -> dict[str, Any]:
    window = inputs.workload.window
    return {"causal": inputs.workload.causal, "window": None if window is None else (window, None)}


def _cached(inputs: Inputs, **options: Any) -> functools.partial[Tensor]:
    return functools.partial(tilewise.cached_attention, cache_lengths=inputs.lengths, **_seen(inputs), **options)


def _dense(inputs: Inputs, tensors: tuple[Tensor, Tensor, Tensor], fp8: bool, **options: Any) -> Call:
    options = {"mask": inputs.mask, "bias": inputs.bias, "dropout_p": inputs.dropout_p, **_seen(inputs), **options}
    backend = tilewise.explain(*tensors, **options).backend
    return Call(functools.partial(tilewise.attention, **options), tensors, fp8=fp8, backend=backend)
