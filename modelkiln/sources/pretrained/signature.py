"""Finds the inputs of a transformers model, and their default ranges, by trying what it takes.

Without a cache, a text has up to the config's positions, and at most 512 tokens. With one, a call
has up to `_MOST_PROMPT` new tokens or a quarter of the positions, and the past runs from 0 until
both together reach the positions or `_MOST_CONTEXT`. Other sizes come from the config or the
preprocessor. The defaults are then halved, the batch first, until one call's tensors are no larger
than the weights in float32, or `_LEAST_BYTES_OF_A_CALL`.
"""

from __future__ import annotations

import bisect
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.refusal import Refusal, caution, gist, lacks_memory
from modelkiln.contracts.report import Finding
from modelkiln.sources.arrays import type_name
from modelkiln.sources.base import DynamicAxis, KnownInput
from modelkiln.sources.pretrained import calls, modalities
from modelkiln.sources.pretrained.calls import CACHE, ENCODED, PAST, SIDES, Call
from modelkiln.sources.pretrained.modalities import BATCH, MASK, Layout, Modalities

log = logging.getLogger(__name__)

PAST_LENGTH = "past_sequence_length"
_MOST_CONTEXT, _MOST_PROMPT, _USUAL_PAST = 2048, 256, 64
_LEAST_BYTES_OF_A_CALL = 256 * 1024**2
_FEWEST_ROWS, _FEWEST_TOKENS = 2, 64
_MOST_RESERVED_POSITIONS = 4
Sizes = Mapping[str | None, int]


@dataclass
class Signature:
    inputs: Layout
    tokens: str | None = None
    """For a model that generates: the input that takes each new token."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def axes(self) -> dict[str | None, DynamicAxis]:
        every = (axis for item in self.inputs for axis in item.shape or ())
        return {a.name: a for a in every if isinstance(a, DynamicAxis) and " " not in str(a.name)}

    def change(self, name: str | None, **ends: int) -> None:
        """Moves the ends of one axis, and keeps its usual size between them."""
        new = replace(self.axes[name], **ends)  # type: ignore[arg-type]
        new = replace(new, example=min(max(new.example or 0, new.least or 0), new.most or 0))
        self.inputs = [
            replace(
                i, shape=tuple(new if getattr(a, "name", 0) == name else a for a in i.shape or ())
            )
            for i in self.inputs
        ]

    def tensors(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        """Makes an input of those sizes. Any other axis is small, and unlike its neighbours."""
        at = {name: _small(axis) for name, axis in self.axes.items()} | dict(sizes)
        generator, made = torch.Generator().manual_seed(0), {}
        for item in self.inputs:
            shape = [
                a if isinstance(a, int) else sum(at[name] for name in str(a.name).split(" + "))
                for a in item.shape or ()
            ]
            if item.name == "position_ids":
                first = at.get(PAST_LENGTH, 0)
                values = torch.arange(first, first + shape[1]).repeat(shape[0], 1)
            elif "high" in item.values:
                high = item.values["high"]  # the special tokens are near either end
                values = torch.randint(high // 2, high * 3 // 4 + 1, shape, generator=generator)
            else:
                values = (
                    torch.ones(shape) if item.values else torch.randn(shape, generator=generator)
                )
            made[item.name] = values.to(getattr(torch, str(item.dtype)))
        return made


def _small(axis: DynamicAxis) -> int:
    wanted = {BATCH.name: 2, "image_batch_size": 3, PAST_LENGTH: 5}.get(axis.name)
    wanted = wanted or (7 if str(axis.name).endswith("length") else axis.example or 1)
    return min(max(wanted, axis.least or 0), axis.most or 0)


class Finder:
    def __init__(
        self, call: Call, preprocessor: Mapping[str, Any], asked: Mapping[str, list[int]]
    ) -> None:
        """`asked` has the spec's ranges, which the other axes' defaults must leave space for."""
        self._call, self._preprocessor, self._asked = call, preprocessor, asked
        self._facts = Modalities(call, preprocessor)
        self._errors: list[Exception] = []

    def signature(self) -> Signature:
        found = next(filter(self._fits, self._candidates()), None)
        if found is None:
            why = f": {gist(self._errors[0])}" if self._errors else "."
            raise Refusal(
                Code.INPUT_SHAPES_NEEDED,
                f"{type(self._call.module).__name__} does not run on a text, an image or a sound "
                f"alone{why}",
                "List its tensors in the spec's `inputs`, under the names that its forward has.",
            )
        for name in (name for name in found.axes if "batch" not in str(name)):
            self._find_longest(found, name, {})
        if found.tokens and self._call.constants.get("use_cache", True):
            found = self._with_cache(found)
        self._fit_in_memory(found)
        given = {item.name for item in found.inputs}
        others = [n for n in modalities.NAMES if n in self._call.parameters and n not in given]
        if others and self._call.component != "decoder":
            summary = (
                f"The model also takes {', '.join(others)}, which the graph leaves out. To include "
                "that, list all of the model's input tensors in the spec's `inputs`."
            )
            found.findings.append(caution(Caution.PARTLY_CONVERTED, summary))
        return found

    def _candidates(self) -> Iterator[Signature]:
        call = self._call
        generates = call.component != "encoder" and call.model.can_generate()
        if call.component == "decoder":
            yield self._with_target(self._encoded(), generates)
            return
        for layout in self._facts.layouts():
            if not (generates and call.model.config.is_encoder_decoder):
                has_ids = generates and layout[0].name == "input_ids"
                yield Signature(layout, "input_ids" if has_ids else None)
            if "decoder_input_ids" in call.parameters:
                yield self._with_target(layout, generates)

    def _with_target(self, layout: Layout, generates: bool) -> Signature:
        most = min(self._facts.most_positions("decoder") or _MOST_PROMPT, _MOST_PROMPT)
        axis = DynamicAxis("decoder_sequence_length", min(_USUAL_PAST, most), 1, most)
        ids = self._facts.tokens("decoder_input_ids", axis, self._call.model.get_decoder())
        return Signature([*layout, ids], ids.name if generates else None)

    def _encoded(self) -> Layout:
        """Gives the decoder's inputs for what the encoder makes at its least and its most."""
        call = replace(self._call, component="encoder")
        own = Finder(call, self._preprocessor, {}).signature()
        ends = [
            {name: getattr(axis, end) for name, axis in own.axes.items()} | {BATCH.name: 1}
            for end in ("least", "example", "most")
        ]
        states = [call(own.tensors(end))["last_hidden_state"] for end in ends]
        least, usual, most = (each.shape[1] for each in states)
        is_text = own.inputs[0].name == "input_ids"
        name = "sequence_length" if is_text else "encoder_sequence_length"
        shape = (BATCH, DynamicAxis(name, usual, least, most), states[0].shape[2])
        # A mask of sound is at the rate of the encoder's input, and not of its output.
        masks = [item for item in own.inputs if item.name == "attention_mask"]
        masks = [replace(item, shape=shape[:2]) for item in masks] if is_text else masks
        return [KnownInput(ENCODED, type_name(states[0]), shape), *masks]

    def _takes(self, signature: Signature, sizes: Sizes) -> dict[str, torch.Tensor] | None:
        try:
            return self._call(signature.tensors(sizes))
        except Exception as error:
            if lacks_memory(error):
                raise
            self._errors.append(error.with_traceback(None))
            return None

    def _fits(self, signature: Signature) -> bool:
        """Whether the model takes this layout. If so, each axis starts where the model does."""
        usual = {n: a.example or 1 for n, a in signature.axes.items() if a.name != BATCH.name}
        at = next((each for each in ({}, usual) if self._takes(signature, each)), None)
        for name, axis in signature.axes.items() if at is not None else ():
            sizes = range(axis.least or 0, max((at or {}).get(name, 0), _small(axis)))

            def takes(size: int, name: str | None = name) -> bool:
                return bool(self._takes(signature, {**(at or {}), name: size}))

            if sizes and not takes(sizes[0]):
                signature.change(name, least=sizes[0] + bisect.bisect(sizes, False, key=takes))
        return at is not None

    def _find_longest(self, signature: Signature, name: str | None, others: Sizes) -> None:
        """Some models keep their first positions for padding, and their configs count those."""
        axis = signature.axes[name]
        sizes = range(axis.most or 0, _small(axis) - 1, -1)

        def takes(size: int) -> bool:
            return bool(self._takes(signature, {BATCH.name: 1, **others, name: size}))

        if len(sizes) > 1 and not takes(sizes[0]):
            near = (size for size in sizes[1:_MOST_RESERVED_POSITIONS] if takes(size))
            most = next(near, 0) or sizes[0] - bisect.bisect(sizes, False, key=takes)
            signature.change(name, most=max(most, sizes[-1]))

    def _with_cache(self, plain: Signature) -> Signature:
        try:
            cached = self._cached(plain)
            self._check_cache(plain, cached)
        except Exception as error:
            if lacks_memory(error):
                raise
            log.info("It does not keep a plain cache of keys and values: %s", gist(error))
            summary = (
                "The model does not keep a plain cache of keys and values, so the graph has no "
                "cache. Give it the whole sequence at each step."
            )
            return replace(plain, findings=[caution(Caution.PARTLY_CONVERTED, summary)])
        return cached

    def _cached(self, plain: Signature) -> Signature:
        [ids] = (item for item in plain.inputs if item.name == plain.tokens)
        old = (ids.shape or ())[1]
        assert isinstance(old, DynamicAxis)
        limit = self._facts.most_positions("decoder") or _MOST_CONTEXT
        limit = old.most if old.most and 0 < limit - old.most < _MOST_RESERVED_POSITIONS else limit
        longest = self._asked.get(str(old.name), [min(_MOST_PROMPT, max(limit // 4, 1))])[-1]
        most = max(min(limit, _MOST_CONTEXT) - longest, 0)
        new = replace(old, example=old.least, most=longest)
        past = DynamicAxis(PAST_LENGTH, min(_USUAL_PAST, most), 0, most)
        inputs = [replace(ids, shape=(BATCH, new))]
        if plain.tokens == "input_ids":
            total = DynamicAxis(f"{PAST_LENGTH} + {new.name}")
            masks = (item for item in plain.inputs if item.name == "attention_mask")
            inputs += [KnownInput(item.name, item.dtype, (BATCH, total), MASK) for item in masks]
            if "position_ids" in self._call.parameters:
                context = self._asked.get(PAST_LENGTH, [most])[-1] + longest
                bounds = {"low": 0, "high": min(context, limit) - 1}
                inputs.append(KnownInput("position_ids", "int64", (BATCH, new), bounds))
        else:
            inputs[:0] = plain.inputs[:-1]
        cache = self._call.raw(plain.tensors({}), keeps_cache=True)[CACHE]
        for index, layer in enumerate(calls.layers_of(cache)):
            for side, tensor in zip(SIDES, (layer.keys, layer.values), strict=True):
                _, heads, _, size = tensor.shape
                shape = (BATCH, heads, past, size)
                inputs.append(KnownInput(f"{PAST}.{index}.{side}", type_name(tensor), shape))
        return Signature(inputs, plain.tokens)

    def _check_cache(self, plain: Signature, cached: Signature) -> None:
        """Holds a step on plain tensors against one on the model's own cache, past any window."""
        [name] = (
            a.name
            for i in cached.inputs
            if i.name == cached.tokens
            for a in (i.shape or ())[1:]
            if isinstance(a, DynamicAxis)
        )
        window, most = self._facts.stated("sliding_window"), cached.axes[PAST_LENGTH].most or 0
        length = window + 2 if isinstance(window, int) and window + 2 <= most else min(5, most or 5)
        sizes = {BATCH.name: 1, name: length, PAST_LENGTH: 0}
        prompt = cached.tensors(sizes)
        step = cached.tensors(sizes | {name: 1, PAST_LENGTH: length})
        step |= {n: t for n, t in prompt.items() if n in _inputs_of_the_encoder(cached)}
        wanted = self._call.raw(step, self._call.raw(prompt, keeps_cache=True)[CACHE])["logits"]
        present = {n: t for n, t in self._call(prompt).items() if n.startswith(calls.PRESENT)}
        step |= {PAST + n.removeprefix(calls.PRESENT): t for n, t in present.items()}
        got = self._call(step)
        self._call(cached.tensors({}))  # several new tokens after a past
        bound = 8 * torch.finfo(wanted.dtype).eps ** 0.75 * wanted.abs().max().item()
        torch.testing.assert_close(got["logits"], wanted, rtol=0, atol=bound)
        if {got[name].shape[2] for name in present} != {length + 1}:
            raise ValueError("it does not grow by one with each token")

    def _fit_in_memory(self, signature: Signature) -> None:
        """Narrows the defaults until one call's tensors are no larger than the model's weights."""
        weights = sum(4 * weight.numel() for weight in self._call.model.parameters())
        small = {name: _small(axis) for name, axis in signature.axes.items()}

        def size_at(sizes: Sizes) -> int:
            given = signature.tensors(sizes)
            return sum(4 * t.numel() for t in (*given.values(), *self._call(given).values()))

        free = [n for n, a in signature.axes.items() if a.least != a.most and "batch" not in str(n)]
        one = {name: 1 for name in small if "batch" in str(name)}
        base, slopes = size_at(one), {}
        for name in free:
            other = min(2 * small[name], signature.axes[name].most or 0)
            grown = other > small[name] and self._takes(signature, one | {name: other})
            slopes[name] = (
                (size_at(one | {name: other}) - base) / (other - small[name]) if grown else 0
            )
        while True:
            most = {name: axis.most or 0 for name, axis in signature.axes.items()}
            parts = {name: slope * (most[name] - small[name]) for name, slope in slopes.items()}
            if most[BATCH.name] * (base + sum(parts.values())) <= max(
                weights, _LEAST_BYTES_OF_A_CALL
            ):
                return
            long = [n for n in parts if most[n] > _FEWEST_TOKENS and n not in self._asked]
            if most[BATCH.name] > _FEWEST_ROWS:
                signature.change(BATCH.name, most=most[BATCH.name] // 2)
            elif long:
                name = max(long, key=parts.__getitem__)
                signature.change(name, most=most[name] // 2)
            else:
                return


def _inputs_of_the_encoder(signature: Signature) -> list[str]:
    names = [item.name for item in signature.inputs]
    return names[: names.index(str(signature.tokens))]
