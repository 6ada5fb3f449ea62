"""What a DLC file holds, from the listing that the provider writes beside it."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.dlc import DlcTensor
from modelkiln.targets.dlc.probe import fixed_shape

INPUT, OUTPUT = 0, 1
# A Qnn_DataType_t is a kind in its high byte, and the bits in decimal digits in its low one.
_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint"}
_BOOL = 0x0508


class Listing:
    def __init__(self, file: Path) -> None:
        graph = json.loads(file.read_text())["graph"]
        self._nodes, self._tensors = graph["nodes"], graph["tensors"]

    @property
    def operators(self) -> dict[str, int]:
        return dict(sorted(Counter(node["type"] for node in self._nodes.values()).items()))

    def interface(self, side: int, values: Sequence[ir.Value]) -> Iterator[DlcTensor]:
        """Those of the ONNX graph's inputs or outputs that the file has.

        One that was renamed keeps its name as a part of the new one.
        """
        own = [name for name, tensor in self._tensors.items() if tensor["type"] == side]
        renamed = {*own} - {value.name for value in values}
        for value in values:
            name, elements = str(value.name), math.prod(fixed_shape(value) or ())
            fitting = [n for n in renamed if name in n and math.prod(self._shape(n)) == elements]
            for found in [name] if name in own else sorted(fitting, key=len)[:1]:
                renamed.discard(found)
                dtype, shape = self._dtype(found), self._shape(found)
                yield DlcTensor(name=found, dtype=dtype, shape=shape, onnx_name=name)

    def as_text(self) -> str:
        def typed(name: str) -> str:
            return f"{name}: {self._dtype(name)}{self._shape(name)}"

        lines = [
            f"{word} {typed(name)}"
            for word, side in (("input", INPUT), ("output", OUTPUT))
            for name, tensor in self._tensors.items()
            if tensor["type"] == side
        ]
        lines += (
            f"{', '.join(map(typed, node['output_names']))} = "
            f"{node['type']}({', '.join(node['input_names'])})"
            for node in self._in_order()
        )
        return "\n".join(lines) + "\n"

    def _in_order(self) -> list[dict[str, list[str]]]:
        """The listing sorts them by name."""
        makers = {out: name for name, node in self._nodes.items() for out in node["output_names"]}
        needs = {
            name: [makers[read] for read in node["input_names"] if read in makers]
            for name, node in self._nodes.items()
        }
        return [self._nodes[name] for name in TopologicalSorter(needs).static_order()]

    def _shape(self, name: str) -> list[int]:
        return list(self._tensors[name]["dims"])

    def _dtype(self, name: str) -> str:
        code = self._tensors[name]["data_type"]
        return "bool" if code == _BOOL else f"{_KINDS.get(code >> 8, 'unknown')}{code & 0xFF:x}"
