"""`create_block_mask` gives what torch's gives."""

import random

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

import tilewise
from tests.flex.functions import mask_function, random_mask, tensors_for
from tests.support.flex import causal, every_position
from tilewise._kernels.pytorch import survey
from tilewise._mods.trace import trace_mask

_LISTS = [
    f"{kind}{side}_{part}" for kind in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")
]


def _assert_same(found, wanted):
    assert type(found) is torch_flex.BlockMask
    assert (found.seq_lengths, found.BLOCK_SIZE) == (wanted.seq_lengths, wanted.BLOCK_SIZE)
    for name in _LISTS:
        torch.testing.assert_close(getattr(found, name), getattr(wanted, name))
        assert getattr(found, name).is_contiguous()


def _random_case(seed, device):
    choices = random.Random(seed)
    sizes = choices.randint(1, 2), choices.randint(1, 3), choices.randint(1, 200), choices.choice([192, 77, 1])
    block_size = choices.choice([4, 16, 64, 7, 256]), choices.choice([4, 32, 64, 9, 256])
    return mask_function(random_mask(choices), tensors_for(sizes, device)[1]), sizes, block_size


@pytest.mark.parametrize("seed", range(6))
def test_equals_torchs(seed, device):
    mask_mod, sizes, block_size = _random_case(seed, device)
    arguments = mask_mod, *sizes, device, block_size
    found = tilewise.create_block_mask(*arguments)
    assert found.mask_mod is mask_mod
    _assert_same(found, torch_flex.create_block_mask(*arguments))


@pytest.mark.parametrize("mask_mod", [causal, torch_flex.noop_mask])
def test_defaults_equal_torchs(mask_mod, device):
    arguments = mask_mod, None, None, 300, 384, device
    _assert_same(tilewise.create_block_mask(*arguments), torch_flex.create_block_mask(*arguments))


@pytest.mark.parametrize("at_once", [1 << 18, 300])
def test_the_survey_judges_the_positions_that_exist(at_once, monkeypatch):
    monkeypatch.setattr(survey, "_AT_ONCE", at_once)
    for seed in range(120 if at_once > 300 else 8):
        mask_mod, sizes, (rows, keys) = _random_case(seed, "cpu")
        program, captured = trace_mask(mask_mod)
        seen = mask_mod(*every_position(sizes, "cpu")).expand(sizes).float()
        some, hidden = (torch.max_pool2d(x, (rows, keys), ceil_mode=True) for x in (seen, 1 - seen))
        found = survey.plan_survey(program, captured, sizes, (rows, keys), torch.device("cpu"))(captured)
        assert torch.equal(found, (some + 1 - hidden).to(torch.uint8)), program


def test_without_full_lists(device):
    found = tilewise.create_block_mask(causal, None, None, 300, 300, device, separate_full_blocks=False)
    assert found.full_kv_indices is None
    assert found.kv_num_blocks.tolist() == [[[1, 2, 3]]]


def test_more_tokens_than_a_dense_mask_could_hold(device):
    length = 1 << (20 if device.type == "cuda" else 17)
    documents = torch.arange(length, device=device) // 4096

    def mask_mod(b, h, q, k):
        return (q >= k) & (documents[q] == documents[k])

    found = tilewise.create_block_mask(mask_mod, None, None, length, length, device)
    blocks = torch.arange(length // 128, device=device, dtype=torch.int32)
    assert (found.kv_num_blocks == 1).all()
    assert torch.equal(found.kv_indices[0, 0, :, 0], blocks)
    assert torch.equal(found.full_kv_num_blocks[0, 0], blocks % 32)


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"Q_LEN": -1}, ValueError, "Q_LEN is -1"),
        ({"KV_LEN": 2.5}, TypeError, "KV_LEN is a float"),
        ({"BLOCK_SIZE": 0}, ValueError, "BLOCK_SIZE is 0"),
        ({"BLOCK_SIZE": (1, 2, 3)}, TypeError, "BLOCK_SIZE has 3"),
        ({"mask_mod": None}, TypeError, "mask_mod is a NoneType"),
        ({"mask_mod": lambda b, h, q, k: q - k}, ValueError, "a mask of torch.int64"),
        ({"mask_mod": lambda b, h, q, k: torch.ones(0)[q] > 0}, ValueError, "at least one entry"),
        ({"compute_dq_write_order": True}, ValueError, "compute_dq_write_order"),
    ],
)
def test_bad_arguments_are_named(changes, error, named):
    with pytest.raises(error, match=named):
        tilewise.create_block_mask(
            **{"mask_mod": causal, "B": 1, "H": 1, "Q_LEN": 9, "KV_LEN": 9, "device": "cpu"} | changes
        )
