"""Runs the bound call of each kind of torch model on lifted values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

from modelkiln.export.lifter.heap import Object, Ref
from modelkiln.export.lifter.interpreter import Detour, Frame, Interpreter
from modelkiln.export.lifter.objects import Importer
from modelkiln.export.lifter.programs import Program
from modelkiln.sources import arguments
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.torch_source import TorchSource
from modelkiln.sources.torchscript import TorchScriptSource

Inputs = Mapping[str, Ref]
Called = tuple[Any, list[Any]]


@singledispatch
def call(
    source: TorchSource,
    inputs: Inputs,
    importer: Importer,
    state: Sequence[str],
    detour: Detour | None,
) -> Called:
    """Gives the call's result, and the value that it leaves in each attribute of `state`."""
    raise NotImplementedError


@call.register
def _script(
    source: TorchScriptSource,
    inputs: Inputs,
    importer: Importer,
    state: Sequence[str],
    detour: Detour | None,
) -> Called:
    program = source.program
    module = importer.lifted(program.module._c, "")
    trees = arguments.fill(source.arguments, lambda slot: inputs[slot.name])
    result = Interpreter(program.function, importer, detour).call(
        f"{module.type_name}.{program.method}",
        [module, *map(importer.lifted, trees)],
        Frame("", None, 0),
    )
    return result, [_attribute(importer, module, path) for path in state]


def _attribute(importer: Importer, owner: Object, path: str) -> Any:
    for name in path.split("."):
        owner = importer.attribute(owner, name).content
    return owner


@call.register
def _program(
    source: ExportedSource,
    inputs: Inputs,
    importer: Importer,
    state: Sequence[str],
    detour: Detour | None,
) -> Called:
    program = Program(source.module, importer, detour)
    result = program.run(source.module, source.arguments_with(inputs.__getitem__))
    return result, [program.attribute(source.module, path) for path in state]
