"""The rungs in order: where each lives, what it is compared with, and what it takes."""

from dataclasses import dataclass, field
from typing import Literal

import torch

HALF = (torch.float16, torch.bfloat16)
HALF_OR_SINGLE = (*HALF, torch.float32)

# "triton" also runs in Triton's interpreter, on a CPU.
Needs = Literal["pytorch", "triton", "cuda", "hopper"]


@dataclass(frozen=True)
class Rung:
    name: str
    module: str
    idea: str
    parent: str | None
    needs: Needs = "triton"
    dtypes: tuple[torch.dtype, ...] = HALF
    max_dim: int | None = 128
    dim_multiple: int = 1
    uses_tma: bool = False
    branch: Literal["climb", "fp8", "decode"] = "climb"
    settings: dict[str, int | bool] = field(default_factory=dict)


def _pytorch(name: str, module: str, idea: str, parent: str | None) -> Rung:
    return Rung(name, module, idea, parent, "pytorch", (*HALF_OR_SINGLE, torch.float64), max_dim=None)


def _fp32(name: str, module: str, idea: str, parent: str) -> Rung:
    return Rung(name, module, idea, parent, "triton", HALF_OR_SINGLE, max_dim=256)


def _layout(name: str, idea: str, parent: str, swizzle: bool) -> Rung:
    return Rung(name, "_07_shared_layout", idea, parent, "cuda", HALF_OR_SINGLE, settings={"swizzle": swizzle})


def _tma(depth: int) -> Rung:
    idea = f"TMA loads, with room for {depth} block{'s' * (depth > 1)} of keys and values"
    parent = f"tma_depth_{depth - 1}" if depth > 1 else "causal_skip"
    return Rung(f"tma_depth_{depth}", "_11_tma", idea, parent, dim_multiple=8, uses_tma=True, settings={"depth": depth})


def _decode(name: str, idea: str, parent: str | None, split: bool) -> Rung:
    return Rung(name, "_14_split_keys", idea, parent, branch="decode", settings={"split": split})


_IN_ORDER = (
    _pytorch("textbook", "_01_textbook", "Stores the whole matrix of scores", None),
    _pytorch("online_softmax", "_02_online_softmax", "Finds each row's maximum and sum in one pass", "textbook"),
    _pytorch("tiled", "_03_tiled", "Builds the output in that same pass", "online_softmax"),
    _fp32("keys_outer", "_04_keys_outer", "FlashAttention-1: one kernel, with keys in the outer loop", "tiled"),
    _fp32("queries_outer", "_05_queries_outer", "A program for each block of queries", "keys_outer"),
    _fp32("normalise_once", "_06_normalise_once", "FlashAttention-2: divides once, at the end", "queries_outer"),
    _layout("bank_conflicts", "Lays out shared memory by hand, row after row", "normalise_once", swizzle=False),
    _layout("conflict_free", "Swizzles those rows across the banks", "bank_conflicts", swizzle=True),
    Rung("tensor_cores", "_08_tensor_cores", "Runs both products on tensor cores, in 16 bits", "conflict_free"),
    Rung("exp2", "_09_exp2", "Takes exponentials in base 2", "tensor_cores"),
    Rung("causal_skip", "_10_causal_skip", "Skips hidden blocks, and masks only the diagonal", "exp2"),
    *(_tma(depth) for depth in (1, 2, 3, 4)),
    Rung(
        "warp_specialised",
        "_12_warp_specialised",
        "The production kernel: a loading warp, and softmax behind the products",
        "tma_depth_3",
        "hopper",
        max_dim=256,
        dim_multiple=8,
        uses_tma=True,
    ),
    Rung("fp8", "_13_fp8", "Runs both products in FP8", "tma_depth_3", "hopper", dim_multiple=16, branch="fp8"),
    _decode("decode_unsplit", "Decodes with one program a head", None, split=False),
    _decode("split_keys", "Shares a head's keys among many programs", "decode_unsplit", split=True),
)
CATALOG = {entry.name: entry for entry in _IN_ORDER}


def look_up(name: str) -> Rung:
    if name not in CATALOG:
        raise ValueError(f"there is no rung named {name!r}; use one of {', '.join(CATALOG)}")
    return CATALOG[name]
