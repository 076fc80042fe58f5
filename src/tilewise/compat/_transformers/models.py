"""What a model's source module tells of it. transformers lets any model load with a registered name."""

import functools
import sys
from typing import Any, Literal, NoReturn

import torch
from transformers import PreTrainedModel

from tilewise.compat._transformers.chosen_keys import MASK_FROM_INDICES, keep_indices
from tilewise.compat._transformers.towers import pack_towers

Masks = Literal["any", "boolean", "additive", "none of ours"]


@torch.compiler.assume_constant_result
def masks_taken(config_module: str) -> Masks:
    """A model that runs with `eager` alone may add its mask to scores of its own, or join it to a bias."""
    return _masks_taken(config_module)


@functools.cache
def _masks_taken(config_module: str) -> Masks:
    module = config_module.replace(".configuration_", ".modeling_")
    names = {} if module == config_module else _names_in(module)
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        return "none of ours" if any(name.endswith("Attention") for name in names) else "any"
    classes: list[Any] = [x for x in names.values() if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    models = [x for x in classes if x is not PreTrainedModel]
    if models and not any(x._supports_sdpa or x._supports_flash_attn for x in models):
        return "additive"
    # In transformers 5.17 an indexer reads the layer's mask.
    return "boolean" if MASK_FROM_INDICES not in names and any(name.endswith("Indexer") for name in names) else "any"


@torch.compiler.assume_constant_result
def is_half_of_encoder_decoder(config_module: str, config_name: str) -> bool:
    """T5Gemma's encoder and decoder have configs of their own, which do not say so."""
    return _encoder_decoder_configs(config_module) not in ((), (config_name,))


@functools.cache
def _encoder_decoder_configs(config_module: str) -> tuple[str, ...]:
    classes = [x for x in _names_in(config_module).values() if isinstance(x, type) and x.__module__ == config_module]
    return tuple(x.__name__ for x in classes if getattr(x, "is_encoder_decoder", False))


def _names_in(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def refuse_own_attention(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "attn_implementation is 'tilewise', but this model computes attention itself; "
        "load it with attn_implementation='eager', or leave the argument out"
    )


def guard_loading(name: str) -> None:
    """Some models look the name up in a table of their own layers, which would end in a bare KeyError.
    Others would turn their indices into a full mask, or call attention once for each window of an image.

    transformers has no hook for these, so the method that each model calls before it builds its layers is wrapped.
    """
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_guard(model: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        # One name serves continuous batching too. Newer releases strip the prefix themselves.
        requested = name if requested_attention == f"paged|{name}" else requested_attention
        chosen: str = choose(model, requested, *args, **kwargs)
        if chosen == name:
            for ancestor in type(model).__mro__:
                keep_indices(_names_in(ancestor.__module__), name)
                pack_towers(_names_in(ancestor.__module__), name)
                for label, table in _names_in(ancestor.__module__).items():
                    if label.endswith("_ATTENTION_CLASSES"):
                        table.setdefault(name, refuse_own_attention)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_guard
