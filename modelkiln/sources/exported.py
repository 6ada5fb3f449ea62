"""A .pt2 upload: a program saved by torch.export."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelkiln.archive import devices
from modelkiln.contracts import frames
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import Location, ModelInfo, Parameter
from modelkiln.graph import origins
from modelkiln.graph.feeds import Feed
from modelkiln.sources import data_loops, eval_mode, file_access, unchecked
from modelkiln.sources.arguments import by_name_or_position, check_no_guess, leaves
from modelkiln.sources.base import (
    DynamicAxis,
    KnownInput,
    Results,
    Source,
    check_count,
    spec_mismatch,
)
from modelkiln.sources.results import flatten
from modelkiln.sources.state import fingerprint

# torch.export.load has no map_location, so its pickled tensors are kept on the CPU this way.
torch.serialization.register_package(0, lambda _: None, lambda storage, _location: storage)


class ExportedSource(Source):
    def __init__(self, path: Path, scratch: Path) -> None:
        super().__init__()
        self._path = devices.moved_to_cpu(path, scratch / "on-cpu.pt2")
        if self._path != path:
            self.findings.append(eval_mode.MOVED_TO_CPU)
        self.findings += self._load()
        self.operators = set(self.describe().operators)
        self.names: list[str] = []
        """The spec's name for each of the program's input tensors."""

    def _load(self) -> list[Any]:
        with self._path.open("rb") as file, file_access.tensors_only():
            self.program: Any = torch.export.load(file)
        self._check_file_access()
        changes = eval_mode.settle_exported(self.program)
        self._module: Any = self.program.module()
        values = {node.name: node.meta.get("val") for node in self.program.graph.nodes}
        self._arguments = [
            values[item.arg.name] if not hasattr(item.arg, "value") else item.arg.value
            for item in self.program.graph_signature.input_specs
            if item.kind.name == "USER_INPUT"
        ]
        """Each leaf of the call: a stand-in for a tensor, or the constant that was exported."""
        return changes

    def _check_file_access(self) -> None:
        for module in self.program.graph_module.modules():  # a branch or a loop is a module
            for name, node in _operators(module.graph):
                if name in file_access.OPERATORS:
                    raise file_access.refusal(name, _place(node))

    def reset(self) -> None:
        self._load()

    def release(self) -> None:
        self.program = self._module = None

    def values_decide_work(self) -> bool:
        return not self.operators.isdisjoint(data_loops.SIZES_FROM_VALUES | data_loops.READ_A_VALUE)

    def tensor_placeholders(self) -> list[str]:
        """The graph's own names for the input tensors, in order."""
        specs = self.program.graph_signature.input_specs
        names = [item.arg.name for item in specs if item.kind.name == "USER_INPUT"]
        pairs = zip(names, self._arguments, strict=True)
        return [name for name, value in pairs if torch.is_tensor(value)]

    def _named_arguments(self) -> dict[str, Any]:
        signature = self.program.module_call_graph[0].signature
        positions, keywords = pytree.tree_unflatten(
            list(range(len(self._arguments))), signature.in_spec
        )
        names = signature.forward_arg_names or [f"input_{i}" for i in range(len(positions))]
        call = dict(zip(names, positions, strict=False)) | keywords
        return {
            ".".join(_key_text(key) for key in path): self._arguments[index]
            for path, index in pytree.tree_flatten_with_path(call)[0]
        }

    def describe(self) -> ModelInfo:
        operators = Counter(name for name, _ in _operators(self.program.graph))
        return ModelInfo(
            kind="pt2",
            signature=[
                Parameter(name=name, type=_type_text(value), required=torch.is_tensor(value))
                for name, value in self._named_arguments().items()
            ],
            returns=f"{len(self.program.graph_signature.user_outputs)} values",
            parameters=sum(weight.numel() for weight in self.program.parameters()),
            operators=dict(operators.most_common()),
        )

    def dumps(self) -> dict[str, str]:
        return {"program.txt": str(self.program)}

    def known_inputs(self, constants: Mapping[str, Any]) -> list[KnownInput]:
        return [
            KnownInput(name, _dtype_text(value), tuple(map(self._axis, value.shape, example)))
            for (name, value), example in zip(
                self._named_arguments().items(), self._example_shapes(), strict=True
            )
            if isinstance(value, torch.Tensor)
        ]

    def _example_shapes(self) -> list[Sequence[int | None]]:
        examples = pytree.tree_leaves(self.program.example_inputs)
        if len(examples) != len(self._arguments) or self.program.example_inputs is None:
            return [[None] * getattr(value, "ndim", 0) for value in self._arguments]
        return [getattr(example, "shape", ()) for example in examples]

    def _axis(self, size: Any, example: int | None) -> int | DynamicAxis:
        if isinstance(size, int):
            return size
        formula = size.node.expr
        offset, term = formula.as_coeff_Add()
        step = math.gcd(int(offset), int(term.as_coeff_Mul()[0]))
        bounds = self.program.range_constraints.get(formula)
        if bounds is None or not bounds.upper.is_Integer:
            return DynamicAxis(example=example, step=step)
        name = str(formula) if formula.is_Symbol else None
        return DynamicAxis(name, example, max(int(bounds.lower), step), int(bounds.upper), step)

    def bind(self, inputs: Sequence[Input], constants: Mapping[str, Any]) -> list[KnownInput]:
        exported = self._named_arguments()
        for root, tree in constants.items():
            for name, value in leaves(tree, root).items():
                own = exported.get(name, ...)
                if torch.is_tensor(own) or own != value:
                    raise spec_mismatch(
                        f"The program was not exported with {name}={value!r}, and its constants "
                        "cannot change.",
                        "Remove it from `constants`, or export the model again with that value.",
                    )
        known = {item.name: item for item in self.known_inputs(constants)}
        check_count(inputs, list(known.values()))
        places = _places([item.name for item in inputs], list(known))
        self.names = [inputs[places.index(name)].name for name in known]
        return [known[place] for place in places]

    def flat_arguments(self, feed: Feed) -> list[Any]:
        tensors = (torch.from_numpy(feed[name].copy()) for name in self.names)
        return [next(tensors) if torch.is_tensor(v) else v for v in self._arguments]

    def run(self, feed: Feed) -> Results:
        if self.program is None:
            self._load()
        values = self.flat_arguments(feed)
        positions, keywords = pytree.tree_unflatten(values, self.program.call_spec.in_spec)
        with torch.no_grad(), unchecked.guard(self.operators):
            return flatten(self._module(*positions, **keywords))

    def state(self) -> Mapping[str, Hashable]:
        weights = {n: fingerprint(w, weight=True) for n, w in self._module.named_parameters()}
        others = dict(self._module.named_buffers()) | self.program.constants
        return weights | {name: fingerprint(value) for name, value in others.items()}

    def random_operator(self) -> tuple[str, Location | None] | None:
        for name, node in _operators(self.program.graph):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return name, _place(node)
        return None

    def place_of_operator(self, kind: str) -> Location | None:
        places = (_place(node) for name, node in _operators(self.program.graph) if name == kind)
        return next(places, None)


def _operators(graph: Any) -> Iterator[tuple[str, Any]]:
    """Gives each node that calls an operator, with that operator's name."""
    return ((n.target._schema.name, n) for n in graph.nodes if hasattr(n.target, "_schema"))


def _place(node: Any) -> Location | None:
    return origins.location_of(origin_of(node.meta))


def origin_of(meta: Mapping[str, Any]) -> dict[str, str]:
    """From what torch.export noted on one of its nodes."""
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    chain = frames.frames(meta.get("stack_trace") or "")
    return origins.notes(chain, paths[-1] if paths else "", None)


def _places(names: Sequence[str], own: Sequence[str]) -> list[str]:
    """The program's tensor for each input: arguments by name or else position, parts by key."""
    given, roots = (list(dict.fromkeys(n.partition(".")[0] for n in side)) for side in (names, own))
    check_no_guess((n for n in given if n not in roots), [n for n in roots if n not in given])
    if not any("." in name for name in own):
        return by_name_or_position(names, own)
    unnamed = (root for root in roots if root not in given)
    renamed = {root: root if root in roots else next(unnamed, "") for root in given}
    places = [renamed[root] + dot + key for root, dot, key in (n.partition(".") for n in names)]
    if set(places) != set(own):
        raise spec_mismatch(
            f"The inputs {', '.join(names)} do not fit the program's {', '.join(own)}.",
            "What follows the dot in a name must be the program's own key or position.",
        )
    return places


def _key_text(key: Any) -> str:
    return str(next(getattr(key, part) for part in ("key", "idx", "name") if hasattr(key, part)))


def _dtype_text(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _type_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{_dtype_text(value)}{list(value.shape)}"
    return repr(value)
