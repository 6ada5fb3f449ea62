"""Traces a Hugging Face model in memory, and notes each value that Python read from a tensor.

A trace keeps only the path that its example took. What Python read is all that chose the path, so
those readings are what must be shown to hold, or not to matter, for every other input.
"""

from __future__ import annotations

import linecache
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx

from modelkiln.contracts.report import Location
from modelkiln.sources.pretrained.calls import Call
from modelkiln.sources.pretrained.source import place_in

_READERS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist")
_COUNTERS = ("__len__", "__iter__")
_LOOP = re.compile(r"\bfor\b.*\brange\(")
Line = tuple[str, int]
Hook = Callable[[Line, torch.Tensor, Any], Any]


@dataclass(frozen=True)
class Reading:
    line: Line
    value: Any
    """What Python got from the example."""
    location: Location | None
    is_a_loop: bool
    """Whether it is the number of iterations of a loop in Python."""


@dataclass(frozen=True)
class Trace:
    graph: Any
    """It returns the model's results, and then the tensor of each reading."""
    readings: list[Reading]


def trace(call: Call, example: Mapping[str, torch.Tensor]) -> Trace:
    readings, read = list[Reading](), list[torch.Tensor]()

    def note(line: Line, tensor: torch.Tensor, value: Any) -> Any:
        readings.append(Reading(line, value, place_in(traceback.extract_stack()), _is_a_loop(line)))
        read.append(tensor.clone())  # the model may write to it later
        return value

    def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with reading(note), _traceable():
            results = call(dict(zip(example, tensors, strict=True)))
        return (*results.values(), *read)

    names = {module: name for name, module in call.model.named_modules()}
    weights = [weight for weight in call.model.parameters() if weight.requires_grad]
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch.object(torch.jit._trace, "_trace_module_map", names))
        for weight in weights:  # only then can it be a constant of the graph
            stack.callback(weight.requires_grad_(False).requires_grad_)
        graph, _ = torch._C._create_graph_by_tracing(
            flat, tuple(example.values()), lambda _: "", False, False, None, []
        )
    torch._C._jit_pass_inline(graph)
    return Trace(graph, readings)


@contextmanager
def reading(hook: Hook) -> Iterator[None]:
    """Passes each value that Python reads from a tensor through the hook."""

    def patched(name: str) -> Any:
        own = getattr(torch.Tensor, name)

        def read(tensor: torch.Tensor) -> Any:
            value, frame = own(tensor), sys._getframe(1)
            if _is_in_a_check(frame):
                return value
            line = frame.f_code.co_filename, frame.f_lineno
            if name == "__index__" and not _is_a_loop(line):
                return value  # torch reads a size so too, and still traces where it came from
            if name not in _COUNTERS:
                return hook(line, tensor, value)
            if torch.jit.is_tracing():
                size: Any = tensor.shape[0]
                hook(line, size, torch._C.TensorBase.item(size))
            return value

        return mock.patch.object(torch.Tensor, name, read)

    with ExitStack() as stack:
        for name in (*_READERS, *_COUNTERS):
            stack.enter_context(patched(name))
        yield


def _is_a_loop(line: Line) -> bool:
    return bool(_LOOP.search(linecache.getline(*line)))


@contextmanager
def _traceable() -> Iterator[None]:
    """Works round two gaps in torch's tracer."""

    def plainly(function: Any, *given: Any, **keywords: Any) -> Any:
        """It would record an autograd function as a call of Python."""
        has_context = function.setup_context is torch.autograd.Function.setup_context
        return function.forward(*[FunctionCtx()] * has_context, *given, **keywords)

    def without_truths(own: Any) -> Any:
        """It finds no scatter of True or False."""
        return lambda *given, **keywords: own(
            *(int(each) if isinstance(each, bool) else each for each in given), **keywords
        )

    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(torch.autograd.Function, "apply", classmethod(plainly))
        )
        for name in ("scatter", "scatter_"):
            patched = without_truths(getattr(torch.Tensor, name))
            stack.enter_context(mock.patch.object(torch.Tensor, name, patched))
        yield


def _is_in_a_check(frame: Any) -> bool:
    """Whether torch._check or its like reads the value, which raises or else changes nothing."""
    return bool(frame.f_code.co_filename == torch.__file__)
