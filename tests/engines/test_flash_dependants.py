"""After `install`, the packages that call flash-attn import, and give float64 attention."""

import ast
import functools
import importlib
import importlib.util
from pathlib import Path

import pytest
import torch

import tilewise.compat
from tests.compat.flash_helpers import assert_close, compare_batched
from tests.compat.test_install import _import_state_restored  # noqa: F401
from tests.engines.flash_cases import DOCUMENTS, LENGTH, UNPADDED, installed, whole_inputs
from tests.engines.flash_ranks import CASES, RANKS
from tests.engines.flash_worker import DIFFUSERS_BACKENDS, padding_mask
from tests.support.workers import run_worker


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """result(name, device) is what that case gave. The worker runs once for each device."""

    @functools.cache
    def launch(device):
        folder = tmp_path_factory.mktemp("dependants")
        done = run_worker(["-m", "tests.engines.flash_worker", str(folder), device], device, HF_HUB_OFFLINE="1")
        return folder, done.stderr

    def load(name, device, rank=0):
        if not installed(name.split()[0]):
            pytest.skip(f"needs {name.split()[0]}")
        folder, errors = launch(str(device))
        file = folder / f"{name} {rank}.pt"
        assert file.exists(), errors[-4000:]
        found = torch.load(file)
        assert not isinstance(found, str), found
        return found

    return load


@pytest.fixture
def inputs(device):
    return whole_inputs(device=device)


@pytest.mark.parametrize("name", CASES)
def test_a_sequence_spread_over_two_ranks(result, name):
    shards = [result(name, "cpu", rank) for rank in range(RANKS)]
    found = {key: sum(shard[key] for shard in shards) for key in ("out", "dq", "dk", "dv")}
    packed, document = "documents" in name, torch.bucketize(torch.arange(LENGTH), torch.tensor(DOCUMENTS), right=True)
    mask = document[:, None] == document if packed else None
    compare_batched(found, *whole_inputs(1 if packed else 2), causal="causal" in name, mask=mask)


@pytest.mark.parametrize("backend", DIFFUSERS_BACKENDS)
def test_a_backend_of_diffusers(result, inputs, device, backend):
    mask = padding_mask(device)[:, None, None] if "varlen" in backend else None
    compare_batched(result(f"diffusers {backend}", device), *inputs, mask=mask)


def test_a_model_of_diffusers_matches_its_native_backend(result, device):
    found = result("diffusers model", device)
    for backend in DIFFUSERS_BACKENDS:
        assert_close(found[backend], found["native"], 1e-4)


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.gpu), 3])
def test_the_flash_attention_of_transformers(result, inputs, device, version):
    used = padding_mask(device)
    mask = used[:, None, :, None] & used[:, None, None]
    compare_batched(result(f"transformers {version}", device), *inputs, causal=True, mask=mask)


def test_the_padding_helpers_of_verl(result, device):
    found, hidden, used = result("verl", device), whole_inputs(device=device)[0], padding_mask(device)
    assert set(found["sources"]) == {"tilewise.compat.flash_attn.bert_padding"}
    assert torch.equal(found["tokens"], hidden[used]) and torch.equal(found["indexed"], hidden[used])
    assert torch.equal(found["padded"], hidden * used[..., None, None])
    assert found["lengths"] == ([0, UNPADDED[0], sum(UNPADDED)], LENGTH)


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_the_flash_operators_of_xformers(result, inputs, device, layout):
    compare_batched(result(f"xformers {layout}", device), *inputs, causal=True)


@pytest.mark.parametrize("version", [2, 3])
def test_all_that_transformer_engine_imports_is_there(version):
    """The package loads CUDA libraries, so its import statements are taken from its source, and run alone."""
    spec = importlib.util.find_spec("transformer_engine")
    if spec is None:
        pytest.skip("needs transformer_engine")
    source = Path(spec.origin).parent / "pytorch/attention/dot_product_attention/backends.py"
    # It imports each version once it finds that distribution's metadata, and `cute` belongs to version 4.
    packages = {2: {"flash_attn", "flash_attn_2_cuda"}, 3: {"flash_attn_3", "flash_attn_interface"}}
    imports = [
        node
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("flash") and ".cute" not in node.module
    ]
    assert {node.module.partition(".")[0] for node in imports} <= packages[2] | packages[3]
    tilewise.compat.install(force=True, version=version)
    found = [
        getattr(importlib.import_module(node.module), alias.name)
        for node in imports
        if node.module.partition(".")[0] in packages[version]
        for alias in node.names
    ]
    assert found and all(function.__module__.startswith("tilewise.") for function in found)
