"""What a lowered program consists of, and where in the user's code each part comes from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from modelkiln.contracts.pte import NotDelegated, Pte
from modelkiln.graph.origins import place_of
from modelkiln.targets.executorch.runner import VERSION
from modelkiln.targets.executorch.translation.walker import ORIGIN

_MOST_PLACES = 5
_INSTRUCTION = re.compile(r"instruction \d+:(\d+)")
_KERNEL = re.compile(r"(?:operator \w+::|\[op_|Missing operator: \[\d+\] \w+::)(\w+)")


class Contents:
    def __init__(self, lowered: Any, nodes: Mapping[str | None, ir.Node]) -> None:
        """`nodes` are the ONNX graph's, by name."""
        self._nodes, [self._plan] = nodes, lowered.executorch_program.execution_plan
        self._module = lowered.exported_program().graph_module
        self._own = list(_operators(self._module))
        self._pieces = [
            module.original_module.graph_module
            for module in self._module.modules()
            if hasattr(module, "original_module")
        ]

    def summary(self) -> Pte:
        by_name = defaultdict(list)
        for node in self._own:
            by_name[node.target._schema.name].append(self._origin(node))
        left = []
        for name, origins in sorted(by_name.items(), key=lambda item: -len(item[1])):
            places = {str(place): place for place in map(place_of, filter(None, origins))}
            first = list(places.values())[:_MOST_PLACES]
            left.append(NotDelegated(op=name, count=len(origins), locations=first))
        delegated = sum(len(list(_operators(piece))) for piece in self._pieces)
        kernels = {f"{op.name}.{op.overload}".rstrip(".") for op in self._plan.operators}
        return Pte(
            runtime_version=VERSION,
            operators=delegated + len(self._own),
            delegated=delegated,
            partitions=len(self._pieces),
            not_delegated=left,
            kernels=sorted(kernels),
            planned_bytes=sum(self._plan.non_const_buffer_sizes),
        )

    def text(self) -> str:
        pieces = (f"XNNPACK's piece {n}:\n{piece.graph}" for n, piece in enumerate(self._pieces))
        graphs = (f"{name or 'forward'}:\n{module.graph}" for name, module in _graphs(self._module))
        return "\n\n".join([*graphs, *pieces])

    def blamed(self, log: str) -> ir.Node | None:
        """The node that the runtime's log points at, if it points at one alone."""
        kernels = {name.lstrip("_") for name in _KERNEL.findall(log)}
        named = [
            n for n in self._own if n.target._schema.name.partition("::")[2].lstrip("_") in kernels
        ]
        # The emitter leaves in each node of the main graph the number of its instruction.
        numbers = [int(number) for number in _INSTRUCTION.findall(log)]
        exact = [
            n
            for n in named
            if n.graph is self._module.graph and n.meta.get("debug_handle") in numbers
        ]
        origins = {self._origin(node) for node in exact or named}
        return origins.pop() if len(origins) == 1 else None

    def _origin(self, node: fx.Node) -> ir.Node | None:
        return self._nodes.get(node.meta.get("custom", {}).get(ORIGIN, ""))


def _graphs(top: fx.GraphModule) -> Iterator[tuple[str, fx.GraphModule]]:
    return ((name, m) for name, m in top.named_modules() if isinstance(m, fx.GraphModule))


def _operators(top: fx.GraphModule) -> Iterator[Any]:
    """Not arithmetic on sizes, nor the bookkeeping of memory and of calls."""
    for _, module in _graphs(top):
        for node in module.graph.nodes:
            gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
            if gives_tensors and hasattr(node.target, "_schema"):
                yield node
