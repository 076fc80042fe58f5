"""Starts the real engine with tilewise as its attention, on the GPU if there is one."""

import contextlib
import gc
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.config import get_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform

from tests.conftest import HAS_GPU

HOPPER = DeviceCapability(9, 0)


def _select_as_on_cuda(platform, selected_backend, attn_selector_config, num_heads=None):
    backend = selected_backend.get_class()
    if reasons := backend.validate_configuration(device_capability=HOPPER, **attn_selector_config._asdict()):
        raise ValueError(reasons)
    return ".".join(backend.full_cls_name())


def _select_prefill_as_on_cuda(platform, selector_config):
    return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()


def _configure_as_on_cuda(platform, config, configure=CpuPlatform.check_and_update_config):
    """On a CPU, vLLM turns chunks and prefix caching off for latent attention."""
    with mock.patch.object(type(config.model_config), "use_mla", False, create=True):
        configure(config)


@contextlib.contextmanager
def _cuda_wheel_on_a_cpu():
    """vLLM's CPU platform would ignore the user's choice of backend, and call a library that this wheel lacks."""
    with (
        mock.patch.object(CpuPlatform, "get_attn_backend_cls", _select_as_on_cuda),
        mock.patch.object(CpuPlatform, "get_mla_prefill_backend_cls", _select_prefill_as_on_cuda),
        mock.patch.object(CpuPlatform, "check_and_update_config", _configure_as_on_cuda),
        mock.patch.object(CpuPlatform, "update_block_size_for_backend", Platform.update_block_size_for_backend),
        mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True),
        mock.patch.object(torch, "set_num_threads"),
        # To keep CUDA out of this process, vLLM would start another for each kind of model, which takes 20 s.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
    ):
        yield


@contextlib.contextmanager
def running(model, **options):
    defaults = {"attention_backend": "TILEWISE", "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}
    defaults |= {"max_num_batched_tokens": 32, "block_size": 16, "kv_cache_memory_bytes": 64 << 20}
    defaults |= {"gpu_memory_utilization": 0.05, "distributed_executor_backend": "uni"}
    if HAS_GPU:
        defaults["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL"}
    else:
        defaults |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    # vLLM collects garbage many times as it starts and stops.
    gc.freeze()
    with contextlib.nullcontext() if HAS_GPU else _cuda_wheel_on_a_cpu():
        engine = None
        try:
            engine = LLM(str(model), **defaults | options)
            layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
            assert {layer.attn_backend.get_name() for layer in layers} == {(defaults | options)["attention_backend"]}
            yield engine
        finally:
            if engine is not None:
                engine.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def generate(engine, prompts, new_tokens, **sampling):
    settings = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **sampling)
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
