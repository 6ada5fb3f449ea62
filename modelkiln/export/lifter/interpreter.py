"""The front end: walks TorchScript graphs, following each call itself so as to keep the chain."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from modelkiln.export.lifter import aliasing, branches, loops
from modelkiln.export.lifter.heap import Dict, List, Maybe, Object, Ref, Uninitialized, Unusable
from modelkiln.export.lifter.objects import Importer
from modelkiln.export.lifter.operators import SCALAR_TYPES, Operator, operator_for
from modelkiln.export.lifter.python import dicts, dispatch, lists, queries
from modelkiln.sources.script_program import Node, Site
from modelkiln.tensors import symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.errors import CannotLift, LiftError, NoRule, Raised
from modelkiln.tensors.operators import shapes
from modelkiln.tensors.tensor import scalar

MAX_CALL_DEPTH = 100
MAX_STEPS = 20_000_000
_KINDS: dict[str, Any] = {"TensorType": Ref, "ListType": List, "DictType": Dict, "TupleType": tuple}
_KINDS |= {"StringType": str, "NoneType": type(None), "ClassType": Object, "EnumType": Enum}
_NUMBER_KINDS: dict[str, list[type]] = {"IntType": [int], "FloatType": [float], "BoolType": [bool]}
_NUMBER_KINDS |= {"NumberType": [int, float]}
_ITEM_TYPES = {
    "IntType": SCALAR_TYPES.index(torch.int64),
    "FloatType": SCALAR_TYPES.index(torch.float32),
    "BoolType": SCALAR_TYPES.index(torch.bool),
}


Detour = Callable[[CannotLift, Operator, Sequence[Any]], Any]
"""Gives a result for an operator that cannot be lifted, so that the rest can be looked at."""


@dataclass
class Step:
    """A node, read once out of torch's slow bindings."""

    node: Node
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[Code]
    operator: Operator | None
    gives_text: bool
    constant: Any = None


@dataclass
class Code:
    inputs: list[int]
    steps: list[Step]
    outputs: list[int]


@dataclass
class Frame:
    module: str
    caller: Site | None
    depth: int
    values: dict[int, Any] = field(default_factory=dict)


@contextmanager
def attributed_to(site: Any) -> Iterator[None]:
    """Makes the site the origin of the nodes that a step emits, and of its errors."""
    builder().site = site
    try:
        yield
    except LiftError as error:
        error.site = error.site or site
        raise
    except Exception as error:  # a use of an operator that its rule did not foresee
        failure = NoRule(f"this use of it is not supported ({type(error).__name__}: {error})")
        failure.site = site
        raise failure from error


class Interpreter:
    def __init__(
        self, graph_of: Callable[[str], Any], importer: Importer, detour: Detour | None = None
    ) -> None:
        """`graph_of` gives a function's graph by its name, or None."""
        self._graph_of, self._importer, self._detour = graph_of, importer, detour
        self._functions: dict[str, Code] = {}
        self._steps = 0

    def call(self, name: str, arguments: Sequence[Any], frame: Frame) -> Any:
        if frame.depth > MAX_CALL_DEPTH:
            raise CannotLift(f"calls are nested more than {MAX_CALL_DEPTH} deep")
        if name not in self._functions:
            if (graph := self._graph_of(name)) is None:
                raise NoRule(f"it calls {name}, which is not TorchScript")
            self._functions[name] = self._read(graph)
        return self._run(self._functions[name], arguments, frame)[0]

    def _read(self, block: Any) -> Code:
        steps = []
        for node in block.nodes():
            kind, schema = node.kind(), node.schema()
            results = list(node.outputs())
            step = Step(
                node,
                kind,
                [value.unique() for value in node.inputs()],
                [value.unique() for value in results],
                [self._read(inner) for inner in node.blocks()],
                None if schema == "(no schema)" or "..." in schema else operator_for(schema),
                len(results) == 1 and results[0].type().kind() == "StringType",
            )
            if kind == "prim::Constant" and results[0].type().kind() != "FunctionType":
                step.constant = results[0].toIValue()
            steps.append(step)
        inputs, outputs = ([v.unique() for v in side] for side in (block.inputs(), block.outputs()))
        return Code(inputs, steps, outputs)

    def _run(self, code: Code, arguments: Sequence[Any], frame: Frame) -> list[Any]:
        values = frame.values
        values.update(zip(code.inputs, arguments, strict=True))
        self._steps += len(code.steps)
        if self._steps > MAX_STEPS:
            raise CannotLift(f"unrolling takes more than {MAX_STEPS:,} steps")
        for step in code.steps:
            if step.kind == "prim::Constant":
                values[step.outputs[0]] = self._importer.lifted(step.constant)
                continue
            with attributed_to(site := self._site(step.node, frame)):
                results = self._step(step, [values[name] for name in step.inputs], frame, site)
            values.update(zip(step.outputs, results, strict=True))
        return [values[name] for name in code.outputs]

    def _site(self, node: Node, frame: Frame) -> Site:
        return Site(node, frame.module, frame.caller)

    def _step(self, step: Step, given: list[Any], frame: Frame, site: Site) -> Sequence[Any]:
        space, _, name = step.kind.partition("::")
        if name == "If":
            then, otherwise = (self._block(code, frame) for code in step.blocks)
            return branches.branch(_usable(given[0]), then, otherwise)
        if name == "Loop":
            trips, going, *carried = given
            return loops.loop(_usable(trips), _usable(going), carried, self._body(step, frame))
        if name in ("CallMethod", "CallFunction", "Enter", "Exit", "fork"):
            return [self._call(step, name, given, frame, site)]
        if space == "prim" and name in _UNPACKING:
            return _UNPACKING[name](step, _usable(given[0]))
        if space == "prim" and name in ("GetAttr", "SetAttr", "ModuleContainerIndex"):
            return self._attribute(step, name, given)
        if name in ("tensor", "as_tensor") and given[1] is None:
            given[1] = _type_of_items(step.node.inputsAt(0).type())
        if name in _PRIMITIVES:
            result = _PRIMITIVES[name](step, *given)
        else:
            try:
                result = dispatch.evaluate(name, step.operator, given, step.gives_text)
            except CannotLift as error:
                if self._detour is None or step.operator is None or error.site is not None:
                    raise
                error.site = builder().site = site
                result = self._detour(error, step.operator, given)
        return [result] if len(step.outputs) == 1 else result if step.outputs else []

    def _block(self, code: Code, frame: Frame) -> branches.Block:
        return lambda: self._run(code, [], frame)

    def _body(self, step: Step, frame: Frame) -> loops.Body:
        def body(iteration: Any, carried: Sequence[Any]) -> Sequence[Any]:
            going, *results = self._run(step.blocks[0], [iteration, *carried], frame)
            return [_usable(going), *results]

        return body

    def _call(self, step: Step, kind: str, given: list[Any], frame: Frame, site: Site) -> Any:
        inner = Frame(frame.module, site, frame.depth + 1)
        if kind == "fork":
            return self._run(self._read(step.node.g("Subgraph")), given, inner)[0]
        if kind == "CallFunction":
            return self.call(step.node.inputsAt(0).type().annotation_str, given[1:], inner)
        owner = _usable(given[0])
        if not isinstance(owner, Object):
            raise NoRule("it calls a method of a native object")
        inner.module = frame.module if owner.path is None else owner.path
        method = step.node.s("name") if kind == "CallMethod" else f"__{kind.lower()}__"
        return self.call(
            f"{owner.type_name}.{method}", given + [None] * 3 * (kind == "Exit"), inner
        )

    def _attribute(self, step: Step, kind: str, given: list[Any]) -> list[Any]:
        by_index = kind == "ModuleContainerIndex"
        name = str(symbols.static(_usable(given[1]))) if by_index else step.node.s("name")
        cell = self._importer.attribute(_usable(given[0]), name)
        if kind != "SetAttr":
            return [cell.content]
        cell.write(given[1])
        return []


def _usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        value.fail()
    return value


def _type_of_items(jit_type: Any) -> int | None:
    """What torch.tensor makes of a list; an empty one tells only by its declared type."""
    while jit_type.kind() == "ListType":
        jit_type = jit_type.getElementType()
    return _ITEM_TYPES.get(jit_type.kind())


def _raise(_step: Step, message: Any, *_: Any) -> None:
    raise Raised(message if isinstance(message, str) else "an exception")


def _is_instance(step: Step, value: Any) -> Any:
    if isinstance(_usable(value), Maybe):
        return symbols.select(
            value.present, _is_instance(step, value.value), _is_instance(step, None)
        )
    return any(_matches(value, jit_type) for jit_type in step.node.tys("types"))


def _matches(value: Any, jit_type: Any) -> bool:
    kind, parts = jit_type.kind(), jit_type.containedTypes()
    if kind in ("OptionalType", "UnionType"):
        return any(_matches(value, part) for part in parts)
    if kind in _NUMBER_KINDS:
        return symbols.is_number(value) and symbols.kind_of(value) in _NUMBER_KINDS[kind]
    if not issubclass(type(value), _KINDS.get(kind.removeprefix("Any"), object)):
        return False
    if kind == "ListType" and isinstance(value.read(), tuple):
        return all(_matches(item, parts[0]) for item in value.read())
    if kind == "DictType":
        return all(_matches(k, parts[0]) and _matches(v, parts[1]) for k, v in value.read().items())
    if kind == "TupleType":
        return len(value) == len(parts) and all(map(_matches, value, parts))
    return kind != "ClassType" or bool(value.type_name == jit_type.qualified_name())


def _unwrapped(step: Step, value: Any) -> Any:
    stays_optional = step.node.output().type().kind() in ("OptionalType", "UnionType")
    return value.value if isinstance(value, Maybe) and not stays_optional else value


def _unpack_list(step: Step, target: List) -> Sequence[Any]:
    if len(found := lists.items(target, len(step.outputs))) != len(step.outputs):
        raise Raised("the wrong number of values to unpack")
    return found


def _constant_chunk(step: Step, x: Ref) -> Sequence[Any]:
    operator = operator_for(shapes.CHUNK_SCHEMA)
    return _unpack_list(
        step, aliasing.call(operator, [x, step.node.i("chunks"), step.node.i("dim")])
    )


_UNPACKING: dict[str, Callable[[Step, Any], Sequence[Any]]] = {
    "TupleUnpack": lambda _, value: tuple(value),
    "ListUnpack": _unpack_list,
    "ConstantChunk": _constant_chunk,
}
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "TupleConstruct": lambda _, *parts: parts,
    "ListConstruct": lambda _, *parts: List(parts),
    "DictConstruct": lambda _, *parts: Dict(
        dict(zip(map(dicts.key_of, parts[::2]), parts[1::2], strict=True))
    ),
    "TupleIndex": lambda _, parts, index: lists.pick(_usable(parts), _usable(index)),
    "TupleSlice": lambda step, parts: _usable(parts)[step.node.i("beg") : step.node.i("end")],
    "CreateObject": lambda step: Object(step.node.output().type().qualified_name()),
    "Uninitialized": lambda _: Uninitialized,
    "RaiseException": _raise,
    "isinstance": _is_instance,
    "unchecked_cast": _unwrapped,
    "unchecked_unwrap_optional": _unwrapped,
    "_unwrap_optional": _unwrapped,
    "wait": lambda _, value: value,
    "EnumValue": lambda _, member: _usable(member).value,
    "EnumName": lambda _, member: _usable(member).name,
    "NumToTensor": lambda _, number: aliasing.held(scalar(_usable(number))),
    "tolist": lambda _, x, *__: queries.to_list(aliasing.plain(x)),
}
