"""How vLLM finds tilewise, and what it is told that tilewise can serve."""

import importlib.metadata
import pickle
import subprocess
import sys

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from tests.vllm.engine import HOPPER
from tilewise.compat._vllm import register
from tilewise.compat._vllm.backend import Backend
from tilewise.compat._vllm.latent import LatentBackend, LatentPrefill


def test_the_entry_point_adds_the_name_and_may_run_again():
    assert importlib.metadata.entry_points(group="vllm.general_plugins")["tilewise"].load() is register
    load_general_plugins()
    register()
    assert AttentionBackendEnum["TILEWISE"].get_class() is Backend
    assert MLAPrefillBackendEnum["TILEWISE"].get_class() is LatentPrefill


def test_a_spawned_engine_can_read_the_name_and_tilewise_alone_imports_no_vllm(tmp_path):
    register()
    sent = pickle.dumps([AttentionBackendEnum["TILEWISE"], MLAPrefillBackendEnum["TILEWISE"]])
    program = (
        "import pickle, sys, tilewise.compat._vllm\n"
        "assert 'vllm' not in sys.modules\n"
        "assert [member.name for member in pickle.load(sys.stdin.buffer)] == ['TILEWISE'] * 2"
    )
    subprocess.run([sys.executable, "-c", program], input=sent, cwd=tmp_path, check=True)


def reasons(backend=Backend, capability=HOPPER, **asked):
    plain = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    plain |= {"head_size": 576, "use_mla": True} if backend is LatentBackend else {}
    config = AttentionSelectorConfig(**plain | asked)
    return " ".join(backend.validate_configuration(device_capability=capability, **config._asdict()))


def test_what_is_served():
    everything = {"has_sink": True, "has_sliding_window": True, "use_non_causal": True, "use_batch_invariant": True}
    assert reasons(kv_cache_dtype="fp8", use_per_head_quant_scales=True, **everything) == ""
    assert reasons(capability=DeviceCapability(8, 0), attn_type="encoder_decoder", kv_cache_dtype="bfloat16") == ""
    assert reasons(LatentBackend, kv_cache_dtype="fp8") == ""


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"capability": DeviceCapability(7, 5)}, "compute capability"),
        ({"capability": DeviceCapability(8, 0), "kv_cache_dtype": "fp8"}, "sm_89"),
        ({"kv_cache_dtype": "float16"}, "differs from the model's"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"block_size": 12}, "block_size"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, "DCP"),
        ({"backend": LatentBackend, "use_pcp": True}, "PCP"),
        ({"backend": LatentBackend, "use_sparse": True}, "sparse"),
        ({"backend": LatentBackend, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
        ({"backend": LatentBackend, "has_sliding_window": True}, "sliding window"),
        ({"backend": LatentBackend, "use_batch_invariant": True}, "batch invariance"),
    ],
)
def test_what_is_refused(asked, reason):
    assert reason in reasons(**asked)
