"""From an ONNX file to an ExportedProgram with the same inputs, outputs and ranges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import traceback
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.contracts.refusal import gist, lacks_memory
from modelkiln.graph import stripping
from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.normal_form import OPSET, prepare
from modelkiln.targets.executorch.translation.fusions import fuse
from modelkiln.targets.executorch.translation.ranges import DYNAMIC
from modelkiln.targets.executorch.translation.rules import RULES
from modelkiln.targets.executorch.translation.undelegated import Withholding
from modelkiln.targets.executorch.translation.values import (
    Constant,
    TraceAgain,
    Untranslatable,
    tensor_of,
)
from modelkiln.targets.executorch.translation.walker import Walker


@contextmanager
def tracing() -> Iterator[None]:
    """For all that traces the program. By default torch takes a dynamic size to be 2 or more."""
    oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with (
        oblivious,
        torch.no_grad(),
        patch.object(ShapeEnv, "_maybe_guard_rel", _narrow_unless_dynamic),
        patch.object(torch, "sym_sum", _added),  # ExecuTorch has only additions
        # Each pass would copy every node's whole history, which nothing changes.
        patch.object(traceback.NodeSource, "__deepcopy__", lambda same, _: same, create=True),
    ):
        yield


_NARROW = ShapeEnv._maybe_guard_rel


def _narrow_unless_dynamic(sizes: ShapeEnv, assumption: Any) -> None:
    """Having asked whether a batch of 1 to 2 is 1, torch would take it to be 2 from then on."""
    if not assumption.free_symbols <= DYNAMIC.get().keys():
        _NARROW(sizes, assumption)


def _added(*sizes: Any) -> Any:
    return sum(tree_leaves(sizes))


def load(file: Path) -> ir.Model:
    model = stripping.load(file)
    try:
        prepare(model)
    except Exception as error:
        if lacks_memory(error):
            raise
        raise Untranslatable(f"it cannot be raised to opset {OPSET}: {gist(error)}") from error
    fuse(model)
    return model


def without_a_rule(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain or node.op_type not in RULES]


@dataclass
class Translation:
    model: ir.Model
    shapes: ShapeRange
    _dynamic: list[tuple[Any, Dimension]] = field(default_factory=list)
    """Each dynamic size of an input, as torch has it."""

    def assumptions(self) -> tuple[list[Any], dict[Any, Dimension]]:
        """What tracing has taken to be true so far, and the dimension of each symbol in that."""
        guards = self._dynamic[0][0].node.shape_env.guards if self._dynamic else []
        return [guard.expr for guard in guards], {size.node._expr: d for size, d in self._dynamic}

    def exported(self) -> ExportedProgram:
        """Call it while `tracing`.

        The example is the largest shape, so that nothing which torch assumes from the example can
        leave a tensor too little capacity.
        """
        examples = [
            torch.empty(item.largest, dtype=getattr(torch, item.element_type))
            for item in self.shapes.inputs
        ]
        ranges = [
            {
                axis: Dim.DYNAMIC(min=size.least, max=size.most)
                for axis, size in enumerate(self.shapes.axes[item.name])
                if isinstance(size, Dimension)
            }
            for item in self.shapes.inputs
        ]
        while True:
            self._dynamic.clear()
            with traceback.preserve_node_meta(), suppress(TraceAgain):
                return torch.export.export(
                    _Forward(self._forward),
                    tuple(examples),
                    dynamic_shapes={"inputs": tuple(ranges)} if self.shapes.dynamic else None,
                )

    def _forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        DYNAMIC.set({})
        graph, named = self.model.graph, {}
        first: dict[Dimension, Any] = {}
        for item, x in zip(self.shapes.inputs, inputs, strict=True):
            named[item.name] = x
            for size, dimension in zip(x.shape, self.shapes.axes[item.name], strict=True):
                if isinstance(dimension, Dimension):
                    self._dynamic.append((size, dimension))
                    torch._check(size >= dimension.least)
                    torch._check(size <= dimension.most)
                    torch._check(size == first.setdefault(dimension, size))
        for dimension, size in first.items():
            if terms := [factor * first[term] for factor, term in dimension.terms]:
                torch._check(size == sum(terms, dimension.offset))
        DYNAMIC.set(self.assumptions()[1])
        given = {value: named[value.name] for value in graph.inputs if value.name in named}
        constants = {
            value: Constant(value.const_value.numpy())
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        derived = Bounds(self.model, self.shapes)
        walker = Walker(constants, self._bounds(), derived, Withholding(self.model, derived))
        results = walker.run(graph, given)
        # An output needs memory of its own, which an input, a constant or another output is not.
        seen, outputs = {id(x) for x in inputs}, []
        for result in results:
            is_shared = isinstance(result, Constant) or id(result) in seen
            seen.add(id(result))
            outputs.append(tensor_of(result).clone() if is_shared else tensor_of(result))
        return tuple(outputs)

    def _bounds(self) -> dict[ir.Value, Interval]:
        items = {item.name: item for item in self.shapes.inputs}
        return {
            value: Interval(item.low or 0, item.high)
            for value in self.model.graph.inputs
            if (item := items.get(str(value.name))) and item.high is not None
        }


class _Forward(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(inputs)
