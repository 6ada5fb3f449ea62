"""The ways to save a module. Each writes the file, and gives a way to run what it saved."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modelkiln_client.examples import Example


class Unfaithful(Exception):
    """The saved form might not compute what the module does."""


class _Flat(nn.Module):
    """Takes the call's tensors in a row, and has its other arguments fixed."""

    def __init__(self, model: nn.Module, example: Example, method: str) -> None:
        super().__init__()
        self.model, self._example, self._method = model, example, method
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._example.holding(tensors).call(entry(self.model, self._method))


def entry(module: nn.Module, method: str) -> Callable[..., Any]:
    """`forward` is reached through the module, so that its hooks run."""
    return module if method == "forward" else getattr(module, method)


def script(module: nn.Module, method: str, path: Path) -> Callable[[Example], Any]:
    for part in module.modules():
        for name, value in vars(part).items():
            if _holds_itself(value):  # torch.jit.script would overflow the stack, and end the run
                raise Unfaithful(f"The attribute '{name}' holds a container that holds itself.")
    scripted = torch.jit.script(module)
    run = entry(scripted, method)
    torch.jit.save(scripted, str(path))
    return lambda example: example.call(run)


def trace(
    module: nn.Module, method: str, path: Path, example: Example, *, wary: bool
) -> Callable[[Example], Any]:
    """The service can check a trace only against itself, so it cannot see what the trace froze."""
    # Since torch 2.0 the file holds the example, which samples=False must keep from being sent.
    stores = "_store_inputs" in inspect.signature(torch.jit.trace).parameters
    private: dict[str, Any] = {"_store_inputs": False} if stores else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.jit.TracerWarning.ignore_lib_warnings()
        flat, tensors = _flat(module, example, method), tuple(example.tensors.values())
        traced = torch.jit.trace(flat, tensors, strict=False, check_trace=False, **private)
    for warning in caught:
        if wary and issubclass(warning.category, torch.jit.TracerWarning):
            raise Unfaithful(f"{warning.filename}:{warning.lineno}: {warning.message}")
    torch.jit.save(traced, str(path))
    return lambda example: traced(*example.tensors.values())


def export(
    module: nn.Module, method: str, path: Path, example: Example, inputs: Sequence[Any]
) -> Callable[[Example], Any]:
    if not hasattr(torch, "export"):
        raise Unfaithful(f"torch {torch.__version__} has no torch.export.")
    tensors = list(example.tensors.values())
    free_axes = [_free_axes(item, tensor.ndim) for item, tensor in zip(inputs, tensors)]
    tensors = _without_ones(tensors, inputs, free_axes)
    free = [(tensor, axes) for tensor, axes in zip(tensors, free_axes) if axes]
    shapes: Any = None
    if free:
        shapes = torch.export.ShapesCollection()
        for tensor, axes in free:
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    flat = _flat(module, example, method)
    program = torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)
    # Or the file would hold the caller's data even with samples=False.
    program.example_inputs = (tuple(map(torch.zeros_like, tensors)), {})
    torch.export.save(program, str(path))
    return lambda example: program.module()(*example.tensors.values())


def _without_ones(
    tensors: list[torch.Tensor], inputs: Sequence[Any], free: list[list[int]]
) -> list[torch.Tensor]:
    """Makes each dynamic axis of size 1, which torch.export takes as fixed, one longer.

    An axis that is a sum of such axes grows with them.
    """
    places = [(index, axis) for index, axes in enumerate(free) for axis in axes]
    names = {
        (i, axis): dict(enumerate(inputs[i].get("axes") or ())).get(axis) for i, axis in places
    }
    grown = {names[i, axis] for i, axis in places if tensors[i].shape[axis] == 1}
    tensors = list(tensors)
    for index, axis in places:
        terms = re.findall(r"(?:(\d+)\s*\*\s*)?(\w+)", str(names[index, axis] or ""))
        more = sum(int(factor or 1) for factor, name in terms if name in grown)
        tensor, size = tensors[index], tensors[index].shape[axis]
        if size and (more or size == 1):
            last = [tensor.narrow(axis, size - 1, 1)] * max(more, 1)
            tensors[index] = torch.cat([tensor, *last], axis)
    return tensors


def _flat(module: nn.Module, example: Example, method: str) -> nn.Module:
    """A module that needs no wrapper gets none, so that a report names its own submodules."""
    plain = list(example.tensors) == list(example.positional) and not example.keywords
    return module if plain and method == "forward" else _Flat(module, example, method)


def _holds_itself(value: object, around: tuple[int, ...] = ()) -> bool:
    if not isinstance(value, (dict, list, tuple)):
        return False
    parts, inside = value.values() if isinstance(value, dict) else value, (*around, id(value))
    return id(value) in around or any(_holds_itself(part, inside) for part in parts)


def _free_axes(item: Mapping[str, Any], rank: int) -> list[int]:
    ends = [item.get(end) or item["shape"] for end in ("min_shape", "max_shape")]
    if ends[0] == ends[1]:
        return []
    if any(isinstance(end, str) or len(end) != rank for end in ends):
        raise ValueError(
            "Write shape, min_shape and max_shape as lists, with a size for each axis."
        )
    return [axis for axis in range(rank) if ends[0][axis] != ends[1][axis]]
