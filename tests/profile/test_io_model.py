import pytest
import torch

from tilewise._tools.profile import io_model
from tilewise._tools.profile.workload import DenseWorkload
from tilewise.ladder._catalog import CATALOG

N, D = 4096, 16
HEAD = DenseWorkload(1, 1, N, N, D)


def predict(name, l2_bytes=50 << 20):
    return io_model.predict(CATALOG[name], HEAD, l2_bytes)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("textbook", 8 * N * D + 13 * N**2),
        ("online_softmax", 8 * N * D + 56 * N**2),
        ("tiled", 8 * N * D + 35 * N**2),
        ("keys_outer", N / 32 * N * (10 * D + 16)),
        ("queries_outer", 4 * N * D + N / 64 * 4 * N * D),
        ("exp2", 4 * N * D + N / 128 * 4 * N * D),
        ("causal_skip", 4 * N * D + N / 128 * 2 * N * D),
    ],
)
def test_the_model_is_the_formulas_of_the_docs(name, formula):
    assert predict(name).requested == pytest.approx(formula, rel=0.03)


def test_l2_hides_the_rereading_only_if_the_keys_fit():
    assert predict("exp2").hbm == io_model.least_traffic(HEAD) == 8 * N * D
    assert predict("exp2", l2_bytes=1024).hbm == predict("exp2").requested


def test_flops_count_only_visible_scores():
    assert DenseWorkload(2, 3, 5, 9, 16).flops == 4 * 2 * 3 * 16 * torch.ones(5, 9).tril(4).sum()
