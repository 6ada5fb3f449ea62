"""A TorchScript upload, scripted or traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from modelkiln.archive import devices, mobile, support
from modelkiln.archive.torchscript import TracedTensor, code_files, code_of, traced_arguments
from modelkiln.contracts import frames
from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import Input, array_type
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Finding, Location, ModelInfo, Parameter
from modelkiln.graph.feeds import Feed
from modelkiln.sources import (
    arguments,
    branches,
    data_loops,
    eval_mode,
    explicit_state,
    file_access,
    traps,
    unchecked,
)
from modelkiln.sources.arguments import Slot
from modelkiln.sources.base import KnownInput, ResultPath, Results
from modelkiln.sources.returned_names import by_variables
from modelkiln.sources.script_program import ScriptProgram, Site, schema_of
from modelkiln.sources.state import fingerprint
from modelkiln.sources.torch_source import TorchSource

_CONTROL_FLOW = ("prim::If", "prim::Loop")


class TorchScriptSource(TorchSource):
    def __init__(self, path: Path, scratch: Path, method: str = "forward") -> None:
        super().__init__()
        support.check(path)
        file_access.check_loading(code_files(path))
        loadable = mobile.mended(path, scratch / "mended.pt")
        if loadable != path:
            self.findings.append(eval_mode.MENDED)
        self._path, self._method = devices.moved_to_cpu(loadable, scratch / "on-cpu.pt"), method
        program = ScriptProgram(self._path, method)
        self._program: ScriptProgram | None = program
        if not program.module._c._has_method(program.method):
            methods = ", ".join(program.module._c._method_names())
            raise Refusal(
                Code.SPEC_MISMATCH,
                f"The module has no method '{method}'.",
                f"Set `method` in the spec to one of: {methods}.",
            )
        operators = (s.node for s in program.sites if s.node.kind().startswith("aten::"))
        self.is_trace = any(frames.is_traced(n.sourceRange()) for n in islice(operators, 1))
        self._known: dict[str, KnownInput] = {}
        if self._path != loadable or devices.stores_tensors_off_cpu(path):
            self.findings.append(eval_mode.MOVED_TO_CPU)
        self.findings += eval_mode.settle_script(self.program)
        file_access.check_script(self.program)
        self.parameters = self.program.entry.schema.arguments[1:]
        self.arguments: list[Any] = []
        """The bound call, with a Slot wherever an input goes."""
        self._sizes_vary = False
        self.operators = {site.node.kind() for site in self.program.sites}
        self._values_decide_work: bool | None = None
        self._counter: data_loops.IterationCounter | None = None

    @property
    def program(self) -> ScriptProgram:
        if self._program is None:
            self._program = ScriptProgram(self._path, self._method)
            eval_mode.settle_script(self._program)
        return self._program

    def reset(self) -> None:
        self._program = self._counter = None

    def named(self, paths: Sequence[ResultPath]) -> Sequence[ResultPath]:
        [returned] = self.program.entry.graph.outputs()
        return [by_variables(path, returned) for path in paths]

    def values_decide_work(self) -> bool:
        if self._values_decide_work is None:
            self._values_decide_work = data_loops.values_decide_work(self.program)
        return self._values_decide_work

    def iterations(self, feed: Feed, most: int) -> int:
        if "prim::Loop" not in self.operators:
            return 0
        self._counter = self._counter or data_loops.IterationCounter(self.program)
        with unchecked.guard(self.operators):
            return self._counter.count(self.call_arguments(feed), most)

    def describe(self) -> ModelInfo:
        # What `mobile.mended` added is left out: this describes the upload.
        sites = [s for s in self.program.sites if not (s.caller and _mended_operator(s.caller))]
        kinds = Counter(_mended_operator(site) or site.node.kind() for site in sites)
        return ModelInfo(
            kind="torchscript",
            traced=self.is_trace,
            signature=[
                Parameter(name=p.name, type=p.type.annotation_str, required=_is_required(p))
                for p in self.parameters
            ],
            returns=self.program.entry.schema.returns[0].type.annotation_str,
            parameters=self._count_weights(),
            operators={
                kind: count
                for kind, count in kinds.most_common()
                if not kind.startswith("prim::") or kind in _CONTROL_FLOW
            },
        )

    def _count_weights(self) -> int:
        if count := sum(weight.numel() for weight in self.program.module.parameters()):
            return int(count)
        # Freezing turns the weights into constants of the graph; packing wraps them in objects.
        graph, module = self.program.entry.graph, self.program.module._c
        constants = [node.output() for node in graph.findAllNodes("prim::Constant")]
        weights = [v.toIValue() for v in constants if _is_tensor(v) or _is_packed(v)]
        reads = graph.findAllNodes("prim::GetAttr")
        names = {node.s("name") for node in reads if _is_packed(node.output())}
        weights += [module.getattr(name) for name in names if module.hasattr(name)]
        parts = (part for weight in weights for part in getattr(weight, "packed", [weight]))
        return sum(part.numel() for part in parts if isinstance(part, torch.Tensor))

    def dumps(self) -> dict[str, str]:
        return {
            "code.py": code_of(self._path),
            "torchscript.txt": str(self.program.entry.inlined_graph),
        }

    def known_inputs(self, constants: Mapping[str, Any]) -> list[KnownInput]:
        traced = self._traced()
        known = []
        for parameter in self.parameters:
            if parameter.name in constants or not arguments.holds_tensors(parameter.type):
                continue
            if parameter.name in traced:
                found = arguments.leaves(traced[parameter.name], parameter.name)
                known += [_known(name, tensor) for name, tensor in found.items()]
            elif _is_required(parameter):
                known += [KnownInput(name) for name in _likely_names(parameter)]
        return known

    def bind(self, inputs: Sequence[Input], constants: Mapping[str, Any]) -> list[KnownInput]:
        self.arguments = arguments.bind(self.parameters, [i.name for i in inputs], constants)
        self._sizes_vary = any(item.smallest != item.largest for item in inputs)
        traced, known = self._traced(), {}
        names = [parameter.name for parameter in self.parameters]
        for name, tree in zip(names, self.arguments, strict=True):
            recorded = arguments.leaves(traced.get(name), name)
            for place, slot in arguments.leaves(tree, name).items():
                if isinstance(slot, Slot):
                    known[slot.name] = _known(place, recorded.get(place))
        self._known = known
        return [known[item.name] for item in inputs]

    def _traced(self) -> dict[str, Any]:
        recorded = traced_arguments(self._path, self.program.method)
        if len(recorded) != len(self.parameters):
            return {}
        return {p.name: value for p, value in zip(self.parameters, recorded, strict=True)}

    def call_arguments(self, feed: Feed) -> list[Any]:
        """Sets the exposed state too. The tensors are fresh, since a model may write to them."""
        for part in self.exposed:
            given = feed[part.input]
            value = self.tensor(feed, part.input) if part.is_tensor else given.item()
            is_none = part.is_unset and given is part.initial
            explicit_state.write(self.program.module._c, part.attribute, None if is_none else value)
        return list(arguments.fill(self.arguments, lambda slot: self.tensor(feed, slot.name)))

    def call(self, feed: Feed) -> Any:
        # The profiling executor would fuse and reorder operators after a few calls.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            module = self.program.module  # calling the module itself runs its hooks
            method = module if self._method == "forward" else self.program.entry
            with unchecked.guard(self.operators):
                return method(*self.call_arguments(feed))

    def run(self, feed: Feed) -> Results:
        result = self.call(feed)
        try:
            return self.results_of(result)
        except Refusal as refusal:
            refusal.location = self.place_of_result()
            raise

    def read_state(self, attribute: str) -> Any:
        return explicit_state.read(self.program.module._c, attribute)

    def written_attributes(self) -> set[str]:
        return explicit_state.written_attributes(self.program)

    def state(self) -> Mapping[str, Hashable]:
        module = self.program.module
        weights = {name for name, _ in module.named_parameters()}
        read = {s.attribute for s in self.program.sites if s.node.kind() == "prim::GetAttr"}
        return {
            path: fingerprint(self.read_state(path), weight=path in weights)
            for path in read - {part.attribute for part in self.exposed}
            if path is not None
        }

    def place_of_state(self, attribute: str) -> Location | None:
        touching = [site for site in self.program.sites if site.attribute == attribute]
        setters = [site for site in touching if site.node.kind() == "prim::SetAttr"]
        users = [
            Site(use.user, site.module, site.caller)
            for site in touching
            for output in site.node.outputs()
            for use in output.uses()
        ]
        users.sort(key=lambda site: not site.node.kind().endswith("_"))
        return next(filter(None, (site.location() for site in setters + users)), None)

    def example_like(self, feed: Feed) -> Feed:
        return {
            name: np.resize(feed[name] > 0, cast(tuple[int, ...], own.shape)).astype(
                array_type(str(own.dtype))
            )
            for name, own in self._known.items()
            if own.shape is not None
        }

    def traps(self) -> list[Finding]:
        return traps.find(self.program) if self.is_trace else []

    def place_of_result(self) -> Location | None:
        waiting = list(self.program.entry.graph.outputs())
        while waiting:
            node = waiting.pop().node()
            if place := Site(node, "").location():
                return place
            waiting += node.inputs()
        return None

    def place_of_error(self, error: Exception) -> tuple[str | None, Location | None]:
        if site := self.program.site_of(error):
            return site.node.kind(), site.location()
        return None, frames.locate(frames.frames(str(error)))

    def random_operator(self) -> tuple[str, Location | None] | None:
        drawing = [site for site in self.program.sites if _may_draw(site.node)]
        # Library code is full of dropout that eval mode switches off, so it is suspected last.
        site = min(drawing, key=lambda site: "dropout" in site.node.kind(), default=None)
        return None if site is None else (site.node.kind(), site.location())

    def place_of_operator(self, kind: str) -> Location | None:
        sites = (site for site in self.program.sites if site.node.kind() in (kind, f"{kind}_"))
        return next(filter(None, (site.location() for site in sites)), None)

    def thresholds(self) -> set[int]:
        return branches.size_thresholds(site.node for site in self.program.sites)

    def untaken_branches(self, feeds: Sequence[Feed]) -> list[Finding]:
        if "prim::If" not in self.operators:
            return []
        varying = [
            any(isinstance(leaf, Slot) for leaf in arguments.leaves(tree, "").values())
            for tree in self.arguments
        ]
        with torch.no_grad(), torch.jit.optimized_execution(False):
            calls = map(self.call_arguments, feeds)
            return branches.untaken(self.program, calls, varying, self._sizes_vary)


def _mended_operator(site: Site) -> str | None:
    if site.node.kind() != "prim::CallFunction":
        return None
    return mobile.replaced_operator(site.node.inputsAt(0).type().annotation_str)


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")


def _is_packed(value: Any) -> bool:
    return bool(value.type().annotation_str.startswith(mobile.PACKED_CLASSES))


def _is_required(parameter: Any) -> bool:
    return not parameter.has_default_value()


def _known(name: str, recorded: Any) -> KnownInput:
    if isinstance(recorded, TracedTensor):
        return KnownInput(name, recorded.dtype, recorded.shape)
    return KnownInput(name)


def _likely_names(parameter: Any) -> list[str]:
    kind = parameter.type.kind()
    if kind == "TupleType":
        return [f"{parameter.name}.{index}" for index in range(len(parameter.type.elements()))]
    return [parameter.name + {"ListType": ".0", "DictType": ".KEY"}.get(kind, "")]


def _may_draw(node: Any) -> bool:
    schema = schema_of(node) if node.kind().startswith("aten::") else None
    return schema is not None and bool(node.isNondeterministic())
