"""Lets continuous batching run on tilewise. transformers decides by name and has no hook, so we wrap its checks."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, masking_utils
from transformers.generation.continuous_batching import cache, continuous_api, initialization

from tilewise.compat._transformers.layer import attend
from tilewise.compat._transformers.models import masks_taken, refuse_own_attention
from tilewise.compat._transformers.paged_cache import SLIDING, Update, caches_latents
from tilewise.compat._transformers.paged_layer import UPDATE, is_paged


def join_continuous_batching(name: str) -> None:
    # Older releases ask for a mask beside a paged cache too, unless the name has no mask function.
    while_batching = name if hasattr(masking_utils, "PagedAttentionCache") else f"{name}_paged"
    names = name, while_batching
    if while_batching != name:
        AttentionInterface.register(while_batching, _attend_only_paged)
    _keep_implementation(names)
    _need_no_mask(names)
    _no_graphs_on_a_cpu(names)
    _take_block_tables(names)
    if hasattr(continuous_api.ContinuousBatchingManager, "_create_batch_processor"):
        _await_cleared_buffers(names)
    if "kwargs" in inspect.signature(cache.PagedAttentionCache.update).parameters:
        _put_off_updates(names)


def _attend_only_paged(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    if not is_paged(kwargs):
        raise ValueError(
            "attn_implementation is set for continuous batching, and builds no mask; "
            "stop the manager before calling the model, or call set_attn_implementation('tilewise')"
        )
    return attend(*args, **kwargs)


def _keep_implementation(names: tuple[str, str]) -> None:
    """transformers would switch to flash-attn where it finds that, or refuse a name that is not its own."""
    switch, while_batching = continuous_api.ContinuousBatchingManager.switch_to_cb_friendly_attn, names[1]

    @functools.wraps(switch)
    def switch_or_keep(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        config, text = model.config, model.config.get_text_config()
        if text._attn_implementation not in names:
            switch(manager, model, *args, **kwargs)
        elif masks_taken(type(text).__module__) == "none of ours":
            refuse_own_attention()
        elif text._attn_implementation != while_batching:
            parts = {"": config} | {part: getattr(config, part) for part in config.sub_configs}
            manager._original_attn_impl = {part: x._attn_implementation for part, x in parts.items() if x is not None}
            model.set_attn_implementation(while_batching)

    continuous_api.ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_or_keep


def _need_no_mask(names: tuple[str, str]) -> None:
    """These modules take "not flash" to mean that a mask needs memory, and that CUDA graphs would not pay."""
    is_flash = initialization.is_flash_attention_requested

    @functools.wraps(is_flash)
    def is_maskless(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        ours = config is not None and not args and not kwargs and config._attn_implementation in names
        return bool(ours or is_flash(config, *args, **kwargs))

    for module in (initialization, cache):
        if hasattr(module, "is_flash_attention_requested"):
            module.is_flash_attention_requested = is_maskless


def _no_graphs_on_a_cpu(names: tuple[str, str]) -> None:
    """Without a mask, graphs are the default on any machine that has a GPU, wherever the model is."""
    start = continuous_api.ContinuousBatchingManager.__init__

    @functools.wraps(start)
    def start_on_device(
        manager: Any, model: Any, generation_config: Any, continuous_batching_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        config = continuous_batching_config
        ours = model.config.get_text_config()._attn_implementation in names
        if ours and model.device.type == "cpu" and config.use_cuda_graph is None:
            config = copy.copy(config)
            config.use_cuda_graph = False
        start(manager, model, generation_config, config, *args, **kwargs)

    continuous_api.ContinuousBatchingManager.__init__ = start_on_device


def _await_cleared_buffers(names: tuple[str, str]) -> None:
    """Older releases clear their inputs on a stream that no step waits for, which can wipe the first step's."""
    create = continuous_api.ContinuousBatchingManager._create_batch_processor

    @functools.wraps(create)
    def create_and_wait(manager: Any) -> Any:
        processor, model = create(manager), manager.model
        if model.device.type == "cuda" and model.config.get_text_config()._attn_implementation in names:
            torch.cuda.synchronize(model.device)
        return processor

    continuous_api.ContinuousBatchingManager._create_batch_processor = create_and_wait


def _take_block_tables(names: tuple[str, str]) -> None:
    """Without one, the host lists the slot of every cached token at each step of decoding."""
    newer, older = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"
    label = newer if hasattr(initialization, newer) else older
    ensure = getattr(initialization, label)

    @functools.wraps(ensure)
    def ensure_or_allow(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation not in names or not _has_block_tables(config):
            ensure(config, *args, **kwargs)

    setattr(initialization, label, ensure_or_allow)


def _has_block_tables(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None)
    slides = getattr(config, "sliding_window", None) is not None if kinds is None else SLIDING in kinds
    return not slides and not caches_latents(config)


def _put_off_updates(names: tuple[str, str]) -> None:
    """The model calls `update`, which would hand it a copy of every cached key, and passes `kwargs` to attention."""
    update = cache.PagedAttentionCache.update

    @torch.compiler.disable
    def update_or_put_off(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if self.config._attn_implementation in names:
            if not caches_latents(self.config):
                kwargs[UPDATE] = Update(self, layer_idx, key_states, value_states)
                return key_states, value_states
            kwargs[UPDATE] = Update(self, layer_idx, None, None)
        return update(self, key_states, value_states, layer_idx, kwargs)

    cache.PagedAttentionCache.update = update_or_put_off
