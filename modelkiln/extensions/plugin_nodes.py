"""The ONNX nodes that ask for a plugin, and which plugin each asks for."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir

from modelkiln.contracts.plugins import Plugin

# TensorRT's parser knows these domains' operators, or they are ONNX Runtime's and no plugin's.
STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "trt")


@dataclass(frozen=True)
class Wanted:
    """What the parser looks for: by the node's attribute for the namespace, then its domain."""

    name: str
    version: str
    namespaces: tuple[str, ...]

    @classmethod
    def by(cls, node: ir.Node) -> Wanted:
        def text(name: str, default: str) -> str:
            return str(node.attributes[name].value) if name in node.attributes else default

        namespaces = dict.fromkeys([text("plugin_namespace", ""), node.domain])
        return cls(node.op_type, text("plugin_version", "1"), tuple(namespaces))

    def among(self, plugins: Sequence[Plugin]) -> Plugin | None:
        alike = [p for p in plugins if (p.name, p.version) == (self.name, self.version)]
        return next((p for space in self.namespaces for p in alike if p.namespace == space), None)

    def near(self, plugins: Sequence[Plugin]) -> list[Plugin]:
        names = {plugin.name.lower() for plugin in plugins}
        inside = sorted(name for name in names if self.name.lower() in name and len(self.name) > 2)
        close = dict.fromkeys([*difflib.get_close_matches(self.name.lower(), names), *inside])
        return [plugin for name in close for plugin in plugins if plugin.name.lower() == name][:5]

    def __str__(self) -> str:
        spaces = " or ".join(f"'{space}'" for space in self.namespaces)
        return f"'{self.name}', version '{self.version}', namespace {spaces}"


@cache
def is_standard(op_type: str) -> bool:
    return bool(onnx.defs.has(op_type))


def leaf_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, in the model's functions too, but for the calls of those functions."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        yield from (n for n in body.all_nodes() if n.op_identifier() not in model.functions)


def is_for_a_plugin(node: ir.Node) -> bool:
    if node.domain in ("", "ai.onnx"):  # where older exporters leave a plugin's node
        return not is_standard(node.op_type)
    return node.domain not in STANDARD_DOMAINS
