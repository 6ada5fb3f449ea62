"""Keeps saving from changing anything of the training run's."""

from __future__ import annotations

import copy
import random
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from modelkiln_client.examples import Example


@contextmanager
def undisturbed() -> Iterator[None]:
    """Restores every global generator, and sets aside the caller's autocast and gradient modes."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.inference_mode(False))
        # Without gradients, attention layers take fused paths that have no ONNX form.
        stack.enter_context(torch.enable_grad())
        yield


def copy_of_example(example: Example) -> Example:
    return example.holding(
        [
            torch.as_tensor(tensor).detach().to("cpu", copy=True)
            for tensor in example.tensors.values()
        ]
    )


def copy_of_module(module: nn.Module) -> nn.Module:
    """On the CPU and in eval mode. Weights go straight there, and gradients are left behind."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    ready: dict[int, Any] = {}
    for value in _within(attributes):
        if isinstance(value, torch.Tensor) and id(value) not in ready:
            ready[id(value)] = _on_cpu(value)
        elif isinstance(value, torch.device):
            ready[id(value)] = torch.device("cpu")
    memo = dict(ready)
    try:
        twin = copy.deepcopy(module, memo)
    except Exception:
        # A lock, an open log or a trainer is no part of the model, and is shared instead.
        known = {**ready, **{id(part): part for part in module.modules()}}
        memo = {**ready, **{id(v): v for v in attributes if not _can_copy(v, dict(known))}}
        twin = copy.deepcopy(module, memo)
    for part in twin.modules():
        for name, value in vars(part).items():
            if isinstance(value, types.FunctionType) and value.__closure__:
                vars(part)[name] = _rebound(value, memo)
    twin.cpu()  # a scripted submodule keeps its weights where `vars` does not show them
    twin.eval()
    return twin


def _within(values: list[Any]) -> Iterator[Any]:
    """Through plain containers, which may hold themselves."""
    waiting, seen = list(values), set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, (dict, list, tuple)):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _can_copy(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return False
    return True


def _rebound(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """deepcopy shares functions, so `lambda x: self.norm(x)` would run the caller's own layer."""

    def moved(cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(memo[id(cell.cell_contents)])
        except (KeyError, ValueError):
            return cell

    cells = tuple(map(moved, function.__closure__ or ()))
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
