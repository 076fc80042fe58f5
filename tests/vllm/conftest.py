"""These tests need vLLM, which pins a torch of its own, so `scripts/test` gives them their own environment."""

import importlib.util
import os

import torch

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if not torch.cuda.is_available():
        os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
