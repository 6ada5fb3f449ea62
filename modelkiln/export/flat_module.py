"""Wraps a TorchScript module in one that takes and returns only tensors.

The deprecated exporter rejects or mangles dicts, optionals and plain numbers at a model's edges.
Inside the graph, freezing removes them. The wrapper's body is built as a graph and not from
source text, so that the model's own types are reused and no key or string is ever parsed as code.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from modelkiln.export.call_tags import Tags
from modelkiln.sources.arguments import JitType, Slot, options
from modelkiln.sources.script_program import Graph, ScriptProgram

Value = Any
_KIND_OF = {list: "ListType", dict: "DictType", bool: "BoolType", int: "IntType"}
_KIND_OF |= {float: "FloatType", str: "StringType", tuple: "TupleType", torch.Tensor: "TensorType"}
_SCALAR_TYPE = {bool: torch.bool, int: torch.int64, float: torch.float32}


def flat_module(
    program: ScriptProgram,
    tags: Tags,
    arguments: Sequence[Any],
    names: Sequence[str],
    example: Any,
    outputs: int,
) -> Any:
    """`example` is one result of the module, which shows how to take every result apart."""
    wrapper: Any = torch.jit.script(_holder(program.module))
    parameters = "".join(f", input_{index}: Tensor" for index in range(len(names)))
    wrapper.define(f"def forward(self{parameters}):\n  return ({'torch.empty(0), ' * outputs})\n")
    graph = wrapper._c._get_method("forward").graph
    owner, *tensors = graph.inputs()
    schema = program.entry.schema
    with graph.insert_point_guard(graph.return_node()):
        inner = _add(graph, "prim::GetAttr", [owner], program.module._c._type())
        inner.node().s_("name", "model")
        slots = dict(zip(names, tensors, strict=True))
        pairs = zip(arguments, schema.arguments[1:], strict=True)
        values = [_build(graph, tree, parameter.type, slots) for tree, parameter in pairs]
        result = tags.insert_call(graph, [inner, *values])
        flat = list(_take_apart(graph, result, example))
        packed = _add(graph, "prim::TupleConstruct", flat, next(graph.outputs()).type())
    graph.return_node().replaceInput(0, packed)
    return wrapper.eval()


def _holder(module: Any) -> torch.nn.Module:
    class Holder(torch.nn.Module):  # a new class each time, as torch caches compiled types
        def __init__(self) -> None:
            super().__init__()
            self.model = module

    return Holder()


def _add(graph: Graph, kind: str, inputs: Sequence[Value], jit_type: JitType) -> Value:
    return graph.insertNode(graph.create(kind, list(inputs), 1)).output().setType(jit_type)


def _type_of(example: Any, declared: JitType) -> JitType:
    kind = next((k for python, k in _KIND_OF.items() if isinstance(example, python)), None)
    return next((option for option in options(declared) if option.kind() == kind), declared)


def _build(graph: Graph, tree: Any, declared: JitType, slots: Mapping[str, Value]) -> Value:
    if isinstance(tree, Slot):
        return slots[tree.name]
    jit_type = _type_of(tree, declared)
    if isinstance(tree, dict):
        kind, parts = "prim::DictConstruct", [part for pair in tree.items() for part in pair]
        types = [jit_type.getKeyType(), jit_type.getValueType()] * len(tree)
    elif isinstance(tree, list):
        kind, parts, types = "prim::ListConstruct", tree, [jit_type.getElementType()] * len(tree)
    elif isinstance(tree, tuple):
        kind, parts, types = "prim::TupleConstruct", list(tree), jit_type.elements()
    else:
        return graph.insertConstant(tree)
    values = [_build(graph, part, t, slots) for part, t in zip(parts, types, strict=True)]
    return _add(graph, kind, values, jit_type)


def _take_apart(graph: Graph, value: Value, example: Any) -> Iterator[Value]:
    if example is None:
        return
    jit_type = _type_of(example, value.type())
    if jit_type != value.type():
        value = _add(graph, "prim::unchecked_cast", [value], jit_type)
    if isinstance(example, dict):
        for key, part in example.items():
            item = graph.insert("aten::__getitem__", [value, graph.insertConstant(key)])
            yield from _take_apart(graph, item, part)
    elif isinstance(example, list | tuple):
        is_list = isinstance(example, list)
        kind = "prim::ListUnpack" if is_list else "prim::TupleUnpack"
        types = [jit_type.getElementType()] * len(example) if is_list else jit_type.elements()
        items = graph.insertNode(graph.create(kind, [value], len(example))).outputs()
        for item, item_type, part in zip(items, types, example, strict=True):
            yield from _take_apart(graph, item.setType(item_type), part)
    elif isinstance(example, torch.Tensor):
        yield graph.insert("aten::view_as_real", [value]) if example.is_complex() else value
    else:
        tensor = _add(graph, "prim::NumToTensor", [value], torch._C.TensorType.get())
        yield graph.insert("aten::to", [tensor, graph.insertConstant(_SCALAR_TYPE[type(example)])])
