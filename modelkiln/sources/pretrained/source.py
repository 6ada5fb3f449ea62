"""A Hugging Face model, whose reference is transformers' own eager code."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from importlib.metadata import version
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import torch

from modelkiln.archive import pretrained
from modelkiln.contracts import frames
from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.pretrained import PREPROCESSOR
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Location, ModelInfo, Parameter
from modelkiln.contracts.spec import Spec
from modelkiln.graph.feeds import Feed
from modelkiln.sources import named_axes
from modelkiln.sources.base import DynamicAxis, KnownInput, Results, spec_mismatch
from modelkiln.sources.operator_watch import Watcher
from modelkiln.sources.pretrained import generation, loading
from modelkiln.sources.pretrained.calls import ENCODED, PAST, Call
from modelkiln.sources.pretrained.signature import Finder, Signature
from modelkiln.sources.state import fingerprint
from modelkiln.sources.torch_source import TorchSource

_OF_THIS_PACKAGE = str(Path(frames.__file__).parents[1])


class PretrainedSource(TorchSource):
    def __init__(self, folder: Path, spec: Spec) -> None:
        super().__init__()
        self._folder, self._spec = folder, spec
        self._call: Call | None = None
        self.names: list[str] = []
        self.knows_ranges = True
        call = self.call
        if spec.component and not call.model.config.is_encoder_decoder:
            raise spec_mismatch(
                f"`component` is for an encoder-decoder, and {type(call.model).__name__} is not.",
                "Remove it from the spec.",
            )
        self._check_names([*spec.constants], "constants")
        with torch.no_grad():
            self._signature = self._found_signature()
            given = self._signature.tensors({})
            with (census := _Census()):
                self._returns = [*call(given)] if given else []
        self._operators = census.counts
        self.operators = set(census.counts)
        self.findings += self._signature.findings if spec.inputs is None else []

    @property
    def call(self) -> Call:
        if self._call is None:
            # A lower precision is made from float32, by a search for the layers that bear it.
            model = loading.load(self._folder, in_float32=self._spec.precision != "fp32")
            self._call = Call(model, self._spec.component, self._spec.constants)
        return self._call

    def _found_signature(self) -> Signature:
        preprocessor = pretrained.read(self._folder / PREPROCESSOR)
        try:
            return Finder(self.call, preprocessor, self._spec.axes).signature()
        except Refusal as refusal:
            if self._spec.inputs is None or refusal.code != Code.INPUT_SHAPES_NEEDED:
                raise
            return Signature([])

    def _check_names(self, names: Sequence[str], field: str) -> None:
        takes = sorted(self.call.parameters - {"kwargs"})
        also = {"use_cache", *[ENCODED] * (self._spec.component == "decoder")}
        if unknown := [name for name in names if name not in {*takes, *also}]:
            raise spec_mismatch(
                f"The model has no argument '{unknown[0]}', named in {field}.",
                f"Its forward takes {', '.join(takes)}.",
            )

    def reset(self) -> None:
        self._call = None

    def describe(self) -> ModelInfo:
        return ModelInfo(
            kind="huggingface",
            architecture=type(self.call.model).__name__,
            producer=f"transformers {version('transformers')}",
            signature=[Parameter(name=i.name, type=_type_text(i)) for i in self._signature.inputs],
            returns=", ".join(self._returns),
            parameters=sum(weight.numel() for weight in self.call.module.parameters()),
            operators=dict(self._operators.most_common()),
        )

    def dumps(self) -> dict[str, str]:
        return {"modules.txt": str(self.call.module)}

    def known_inputs(self, constants: Mapping[str, Any]) -> list[KnownInput]:
        return named_axes.ranged(self._signature.inputs, {})

    def bind(self, inputs: Sequence[Input], constants: Mapping[str, Any]) -> list[KnownInput]:
        known = {item.name: item for item in self.known_inputs(constants)}
        given = [item.name for item in inputs]
        self._check_names([name for name in given if name not in known], "inputs")
        past = [name for name in known if name.startswith(f"{PAST}.")]
        if (lacking := [name for name in past if name not in given]) and lacking != past:
            raise spec_mismatch(
                f"The spec gives a part of the cache, and lacks '{lacking[0]}'.",
                "List all of it, or none. To change only its sizes, use `axes`.",
            )
        self.names = [name for name in given if name not in past] + past * (not lacking)
        return [known.get(name, KnownInput(name)) for name in given]

    def tensors(self, feed: Feed) -> dict[str, torch.Tensor]:
        return {name: self.tensor(feed, name) for name in self.names}

    def run(self, feed: Feed) -> Results:
        with torch.no_grad():
            return self.results_of(self.call(self.tensors(feed)))

    def generation(self, shapes: ShapeRange) -> Generator[Feed, Results, None]:
        if self._signature.tokens in self.names and "logits" in self._returns:
            yield from generation.greedy(shapes, str(self._signature.tokens))

    def own_cache(self, shapes: ShapeRange) -> Feed:
        if self._signature.tokens not in self.names:
            return {}
        return generation.cache_of(self.run, shapes, str(self._signature.tokens))

    def state(self) -> Mapping[str, Hashable]:
        return {name: fingerprint(own) for name, own in self.call.model.named_buffers()}

    def place_of_error(self, error: Exception) -> tuple[str | None, Location | None]:
        return None, place_in(traceback.extract_tb(error.__traceback__))


class _Census(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counts[name] += 1
        return func(*args, **kwargs)


def own_frames(chain: Iterable[frames.Frame]) -> list[frames.Frame]:
    """Cuts a stack, innermost first, down to the call of the model."""

    def is_ours(frame: frames.Frame) -> bool:
        return frame.file.startswith(_OF_THIS_PACKAGE)

    inner = dropwhile(lambda frame: is_ours(frame) or frames.is_library(frame.file), chain)
    return list(takewhile(lambda frame: not is_ours(frame), inner))


def place_in(stack: traceback.StackSummary) -> Location | None:
    chain = (frames.Frame(each.filename, each.lineno or 0, each.line) for each in reversed(stack))
    return frames.locate(own_frames(chain))


def _type_text(item: KnownInput) -> str:
    sizes = (axis.name if isinstance(axis, DynamicAxis) else axis for axis in item.shape or ())
    return f"{item.dtype}[{', '.join(map(str, sizes))}]"
