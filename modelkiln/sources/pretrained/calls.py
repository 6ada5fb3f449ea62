"""Calls a transformers model with plain tensors by name, and gives plain tensors by name.

Inputs have the names of the model's arguments, and outputs those of its result's fields. The cache
goes in as `past_key_values.N.key` and `.value`, and comes out as `present.N.key` and `.value`, each
of batch x heads x length x size. So one graph serves the prompt, with a past of length 0, and each
later step. The cache holds only self-attention: the keys and values of a cross-attention are
computed at each step.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from modelkiln.sources.torch_source import result_leaves

PAST, PRESENT, ENCODED = "past_key_values", "present", "encoder_hidden_states"
CACHE = "cache"
"""What transformers calls the object that holds the past."""
SIDES = ("key", "value")
Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Call:
    model: Any
    component: str | None
    constants: Mapping[str, Any]

    @property
    def module(self) -> Any:
        """The decoder is the whole model, which has the head, given its encoder's result."""
        return self.model.get_encoder() if self.component == "encoder" else self.model

    @cached_property
    def parameters(self) -> set[str]:
        return set(inspect.signature(self.module.forward).parameters)

    def __call__(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        past = [tensor for name, tensor in tensors.items() if name.startswith(f"{PAST}.")]
        found = dict(self.raw(tensors, self._cache_of(past) if past else None))
        cache = found.pop(CACHE, None)
        found = {k: v for k, v in found.items() if not k.startswith("encoder_") or len(found) == 1}
        results = {
            ".".join(map(str, path)): leaf
            for path, leaf in result_leaves(found)
            if isinstance(leaf, torch.Tensor)
        }
        for index, layer in enumerate(layers_of(cache) if past else ()):
            pairs = zip(SIDES, (layer.keys, layer.values), strict=True)
            results |= {f"{PRESENT}.{index}.{side}": tensor for side, tensor in pairs}
        return results

    def raw(self, tensors: Tensors, cache: Any = None, *, keeps_cache: bool = False) -> Any:
        """Gives the model's own output, with its own kind of cache if it is to keep one."""
        from transformers.modeling_outputs import BaseModelOutput

        given: dict[str, Any] = {n: t for n, t in tensors.items() if not n.startswith(f"{PAST}.")}
        if self.component == "decoder":
            given["encoder_outputs"] = BaseModelOutput(last_hidden_state=given.pop(ENCODED))
        if "use_cache" in self.parameters or cache is not None or keeps_cache:
            given["use_cache"] = cache is not None or keeps_cache
        if cache is not None:
            given[CACHE] = cache
        return self.module(**{**self.constants, **given, "return_dict": True})

    def _cache_of(self, past: list[torch.Tensor]) -> Any:
        """Every layer keeps its whole past. A sliding window is then the mask's work alone."""
        from transformers import DynamicCache, EncoderDecoderCache

        cache = DynamicCache()
        for index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, index)
        is_crossed = self.model.config.is_encoder_decoder
        return EncoderDecoderCache(cache, DynamicCache()) if is_crossed else cache


def layers_of(cache: Any) -> list[Any]:
    """Gives the layers of its self-attention."""
    return list(getattr(cache, "self_attention_cache", cache).layers)
