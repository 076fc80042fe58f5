"""The sm_80 kernels, with the tiles of sm_80 and of sm_89."""

import pytest
import torch

import tilewise
from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, results_of
from tilewise._kernels.portable import tuning


def _takes(q, k, v, **options):
    return "sm_80 kernel" in str(tilewise.explain(q, k, v, backend="triton", **options))


@pytest.mark.parametrize(
    ("card", "dim", "v_dim", "deterministic"),
    [(80, 64, 64, False), (80, 128, 128, True), (80, 192, 128, False), (89, 72, 128, False), (89, 256, 256, True)],
    indirect=["card"],
)
def test_grouped_heads_with_ragged_ends(card, dim, v_dim, deterministic):
    q, k, v = card.qkv(*card.size((140, 150), (700, 901)), kv_heads=1, dim=dim, v_dim=v_dim)
    assert _takes(q, k, v)
    check_dense(card, q, k, v, causal=True, deterministic=deterministic, through_lse=True)


def test_packed_sequences_with_every_option(card):
    q, k, v = card.packed_qkv(200, 230, dim=128)
    by_head = torch.tensor([0.1, 0.3], device=card.device)
    options = {"window": (70, 5), "softcap": 5.0, "alibi_slopes": by_head, "sinks": by_head, "dropout_p": 0.2}
    check_packed(card, q, k, v, card.offsets([131, 0, 60]), card.offsets([77, 9, 140]), **options)


def test_huge_scores_with_ties(card):
    _, _, v = card.qkv(130, 260, heads=1)
    q, k = (2**15 * torch.randint(-1, 2, (1, 1, n, 64), device=card.device).to(v.dtype) for n in (130, 260))
    check_dense(card, q, k, v, d_out=card.normal(1, 1, 130, 64) / 256, scale=0.3, plain=False)


def test_nan_stays_in_its_head(card):
    """The last block of a head adds to the first rows of the next head's dq."""
    (q, k, v), d_out = card.qkv(70, 50), card.normal(1, 2, 70, 64)
    clean = results_of(card.attention, q, k, v, d_out)
    k[:, 0] = torch.nan
    found = results_of(card.attention, q, k, v, d_out)
    assert_same_bits({name: x[:, 1] for name, x in found.items()}, {name: x[:, 1] for name, x in clean.items()})


def test_an_upstream_gradient_of_any_layout(card):
    check_dense(card, *card.qkv(70, heads=1), d_out=card.normal(1, 1, 64, 70).mT)


def test_what_is_left_to_the_portable_kernels(card):
    q, k, v = card.qkv(70)
    assert _takes(q, k, v)
    assert not _takes(q, k, v, scale=-0.1)
    assert not _takes(q, k, v, bias=card.normal(70, 70))
    assert not _takes(q, k, card.normal(1, 2, 70, 65)[..., 1:])
    assert not _takes(*card.qkv(70, dim=60))
    with tuning.trying(tuning.Slot("any", "forward", "16-bit", 64), (64, 64, 4, 2)):
        assert not _takes(q, k, v)
