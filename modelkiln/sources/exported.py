"""A .pt2 upload: a program saved by torch.export."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelkiln.archive import devices
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import Location, ModelInfo, Parameter
from modelkiln.graph.feeds import Feed
from modelkiln.sources import data_loops, eval_mode, file_access, program_file, unchecked
from modelkiln.sources.arguments import by_name_or_position, check_no_guess, leaves
from modelkiln.sources.arrays import type_name
from modelkiln.sources.base import (
    DynamicAxis,
    KnownInput,
    Results,
    check_count,
    spec_mismatch,
)
from modelkiln.sources.program_site import ProgramSite
from modelkiln.sources.state import fingerprint
from modelkiln.sources.torch_source import TorchSource


class ExportedSource(TorchSource):
    def __init__(self, path: Path, scratch: Path) -> None:
        super().__init__()
        self._path = devices.moved_to_cpu(path, scratch / "on-cpu.pt2")
        self._was_moved = self._path != path
        if self._was_moved:
            self.findings.append(eval_mode.MOVED_TO_CPU)
        self.findings += self._load()
        self.operators = set(self.describe().operators)
        self.names: list[str] = []
        """The spec's name for each of the program's input tensors."""

    def _load(self) -> list[Any]:
        self.program: Any = program_file.load(self._path)
        self._check_file_access()
        changes = eval_mode.settle_exported(self.program)
        if self._was_moved:
            eval_mode.autocast_on_cpu(self.program)
        self.module: Any = self.program.module()
        self._versions = self._write_counts()
        values = {node.name: node.meta.get("val") for node in self.program.graph.nodes}
        self._arguments = [
            values[item.arg.name] if not hasattr(item.arg, "value") else item.arg.value
            for item in self.program.graph_signature.input_specs
            if item.kind.name == "USER_INPUT"
        ]
        """Each leaf of the call: a stand-in for a tensor, or the constant that was exported."""
        return changes

    def _check_file_access(self) -> None:
        for name, node in self._operators():
            if name in file_access.OPERATORS:
                raise file_access.refusal(name, _place(node))

    def _operators(self) -> Iterator[tuple[str, Any]]:
        """Gives each node that calls an operator, with that operator's name."""
        for module in self.program.graph_module.modules():  # a branch or a loop is a module
            nodes = module.graph.nodes
            yield from ((n.target._schema.name, n) for n in nodes if hasattr(n.target, "_schema"))

    def reset(self) -> None:
        self._load()

    def release(self) -> None:
        self.program = self.module = None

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
        operators = Counter(name for name, _ in self._operators())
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
            KnownInput(name, type_name(value), tuple(map(self._axis, value.shape)))
            for name, value in self._named_arguments().items()
            if isinstance(value, torch.Tensor)
        ]

    def _axis(self, size: Any) -> int | DynamicAxis:
        if isinstance(size, int):
            return size
        formula, example = size.node.expr, size.node.hint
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

    def arguments_with(self, tensor_of: Callable[[str], Any]) -> list[Any]:
        """Gives the leaves of a call, with each input tensor made from its name in the spec."""
        tensors = map(tensor_of, self.names)
        return [next(tensors) if torch.is_tensor(v) else v for v in self._arguments]

    def flat_arguments(self, feed: Feed) -> list[Any]:
        """Sets the exposed state too."""
        if self.program is None:
            self._load()
        for part in self.exposed:
            self.read_state(part.attribute).data = self.tensor(feed, part.input)
        return self.arguments_with(partial(self.tensor, feed))

    def run(self, feed: Feed) -> Results:
        values = self.flat_arguments(feed)
        positions, keywords = pytree.tree_unflatten(values, self.program.call_spec.in_spec)
        with torch.no_grad(), unchecked.guard(self.operators):
            return self.results_of(self.module(*positions, **keywords))

    def read_state(self, attribute: str) -> Any:
        return attrgetter(attribute)(self.module)

    def _attributes(self) -> dict[str, torch.Tensor]:
        """Gives the tensors that the graph reads, by their paths."""
        reads = self.module.graph.find_nodes(op="get_attr")
        found = {node.target: self.read_state(node.target) for node in reads if node.users}
        return {path: value for path, value in found.items() if torch.is_tensor(value)}

    def _write_counts(self) -> dict[str, int]:
        return {path: tensor._version for path, tensor in self._attributes().items()}

    def written_attributes(self) -> set[str]:
        """A program runs every step at each call, so one call has made all of its writes."""
        return {path for path, now in self._write_counts().items() if now != self._versions[path]}

    def state(self) -> Mapping[str, Hashable]:
        exposed = {part.attribute for part in self.exposed}
        return {
            path: fingerprint(tensor, weight=isinstance(tensor, torch.nn.Parameter))
            for path, tensor in self._attributes().items()
            if path not in exposed
        }

    def place_of_state(self, attribute: str) -> Location | None:
        reads = self.module.graph.find_nodes(op="get_attr")
        users = [user for node in reads if node.target == attribute for user in node.users]
        users.sort(key=lambda user: not str(user.target).partition(".")[2].count("_."))
        return next(filter(None, map(_place, users)), None)

    def random_operator(self) -> tuple[str, Location | None] | None:
        for name, node in self._operators():
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return name, _place(node)
        return None

    def place_of_operator(self, kind: str) -> Location | None:
        return next((_place(node) for name, node in self._operators() if name == kind), None)


def _place(node: Any) -> Location | None:
    return ProgramSite(node).location()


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


def _type_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{type_name(value)}{list(value.shape)}"
    return repr(value)
