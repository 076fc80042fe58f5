"""A seeded fuzzer: random functions and block masks against float64.

TILEWISE_FUZZ_CASES is the number of cases, shared among the tests that this machine can run, and TILEWISE_FUZZ_SEED
is the first seed of each. For a long run on a GPU:

    TILEWISE_FUZZ_CASES=2000 pytest -n 12 tests/flex/test_fuzz.py
"""

import os
import random
import traceback

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import tilewise
from tests.flex.functions import mask_function, random_mask, random_score, score_function, tensors_for
from tests.support.backends import CPU_BACKENDS, CUDA, HAS_GPU, Backend
from tests.support.flex import check_flex
from tests.support.memory import trim_allocator

_MOST_FAILURES_SHOWN = 5
_FAMILIES_ON_A_GPU, _MASKS_IN_A_FAMILY = 12, 4


def _targets():
    """A GPU compiles each family's kernels, so it keeps to a few. On the CPU each case draws its own."""
    if not HAS_GPU:
        return {name: (backend, None) for name, backend in CPU_BACKENDS.items() if not backend.dense_only}
    hopper = torch.cuda.get_device_capability() == (9, 0)
    names = ["hopper" if hopper and i % 3 else "triton" for i in range(_FAMILIES_ON_A_GPU)]
    return {f"{name}-{i}": (Backend(name, CUDA), i) for i, name in enumerate(names)}


TARGETS = _targets()
CASES_EACH = -(-int(os.environ.get("TILEWISE_FUZZ_CASES", 96 if HAS_GPU else 18)) // len(TARGETS))
FIRST_SEED = int(os.environ.get("TILEWISE_FUZZ_SEED", 0))


def _length(choices, longest):
    edge = choices.choice([64, 128, 256]) + choices.randint(-1, 1)
    return choices.choice([choices.randint(1, 40), choices.randint(1, longest), choices.randint(1, longest), edge])


def _hand_made(choices, planes, lengths, block_size, mask_mod, device):
    """Lists in any order, with other blocks after the counted ones, that owe nothing to the mask function."""
    shape = (*planes, *(-(-length // size) for length, size in zip(lengths, block_size, strict=True)))
    shares = [choices.random(), choices.random(), choices.choice([0, choices.random()])]
    kinds = torch.multinomial(torch.tensor(shares), torch.Size(shape).numel(), replacement=True).view(shape)
    lists = []
    for kind in (1, 2) if shares[2] else (1,):
        chosen = kinds == kind
        lists += [chosen.sum(3), (torch.rand(shape) + chosen).argsort(3, descending=True)]
    return BlockMask.from_kv_blocks(
        *(x.to(device, torch.int32) for x in lists),
        BLOCK_SIZE=block_size,
        mask_mod=choices.choice([mask_mod, mask_mod, None]),
        seq_lengths=lengths,
        compute_q_blocks=False,
    )


def _run_case(choices, backend, family_number, notes):
    family = random.Random(choices.random() if family_number is None else family_number)
    score_text = None if family_number in (0, 1) or family.random() < 0.1 else random_score(family)
    dim, max_scores = family.choice([64, 128]), family.random() < 0.3
    mask_text = choices.choice([random_mask(family) for _ in range(_MASKS_IN_A_FAMILY)])

    longest = backend.size(300, 900)
    batch, kv_heads, group = choices.randint(1, 2), choices.randint(1, 2), choices.choice([1, 1, 2, 3])
    keys = _length(choices, longest)
    queries = choices.choice([keys, _length(choices, longest), _length(choices, longest), choices.randint(1, 8)])
    sizes = batch, kv_heads * group, queries, keys
    q, k, v = backend.qkv(queries, keys, batch=batch, heads=sizes[1], kv_heads=kv_heads, dim=dim)
    if choices.random() < 0.1:
        k, v = k[:1], v[:1]
    learned, fixed = tensors_for(sizes, backend.device)

    block_size = tuple(choices.choice([128, 128, 64, 256, 32, choices.randint(5, 200)]) for _ in range(2))
    block_size = choices.choice([block_size, block_size, (128, 128)])
    planes = [choices.choice([size, size, 1]) for size in sizes[:2]]
    mask_mod, maker = mask_function(mask_text, fixed), choices.choice(["created"] * 4 + ["by hand"] * 3 + ["none"])
    notes += [f"{sizes=} {kv_heads=} {dim=} {block_size=} {planes=} {maker=} score: {score_text} mask: {mask_text}"]
    block_mask = None
    if maker == "created":
        block_mask = tilewise.create_block_mask(mask_mod, *planes, queries, keys, backend.device, block_size)
    elif maker == "by hand":
        block_mask = _hand_made(choices, planes, (queries, keys), block_size, mask_mod, backend.device)
    score_mod = score_text and score_function(score_text, fixed)
    options = {"max_scores": max_scores, "backward": choices.random() < 0.8, "through_lse": choices.random() < 0.3}
    check_flex(backend, q, k, v, score_mod, learned if score_mod else (), block_mask, **options)


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.simulated] * TARGETS[name][0].simulated) for name in TARGETS]
)
def test_against_float64(target, request):
    (backend, family_number), failures = TARGETS[target], []
    for seed in range(FIRST_SEED, FIRST_SEED + CASES_EACH):
        choices, notes = random.Random(f"{target} {seed}"), []
        torch.manual_seed(choices.getrandbits(32))
        try:
            with backend.context():
                _run_case(choices, backend, family_number, notes)
        except Exception as error:
            command = f"TILEWISE_FUZZ_SEED={seed} TILEWISE_FUZZ_CASES=1 pytest '{request.node.nodeid}'"
            failures.append(f"{command}  # {''.join(notes)}: {type(error).__name__}: {' '.join(str(error).split())}")
            # Anything but a wrong number, such as a kernel that does not compile, would only happen again.
            if not isinstance(error, AssertionError):
                traceback.print_exc()
                break
        trim_allocator()
    if failures:
        summary = f"{len(failures)} of {seed - FIRST_SEED + 1} cases failed"
        pytest.fail("\n".join([summary, *failures[:_MOST_FAILURES_SHOWN]]), pytrace=False)
