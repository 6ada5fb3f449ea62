"""Which plugin a node asks for, and why it does not get it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelkiln.archive import protobuf
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.plugins import Plugin
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Finding, Location
from modelkiln.extensions import libraries
from modelkiln.extensions.plugin_nodes import (
    STANDARD_DOMAINS,
    Wanted,
    is_for_a_plugin,
    is_standard,
    leaf_nodes,
)
from modelkiln.graph import origins, stripping
from modelkiln.targets.tensorrt import creators, replacements
from modelkiln.targets.tensorrt.flavour import Flavour

_NEEDS_DYNAMIC = re.compile(r"must be V2DynamicExt")
_NOT_FOUND = re.compile(r"Plugin not found")
_ONLY_V3 = re.compile(r"imports IPluginV3 plugins")
_NOT_CREATED = re.compile(r"Could not (create|add) the plugin")
# The V3 plugins that the parser of TensorRT 10.1 to 10.3 puts behind standard operators.
_BEHIND = {"RoiAlign": "ROIAlign_TRT", "ScatterElements": "ScatterElements"}
_PORT = "Port it to IPluginV3, whose getOutputShapes gets each size as an expression."


@dataclass(frozen=True)
class Explained(Complaint):
    """A complaint about a plugin. Only the process that has the registry can explain it."""

    code: Code = Code.PLUGIN_MISSING
    cause: str = ""
    hints: tuple[str, ...] = ()

    def refusal(self, operator: str | None) -> Refusal:
        return Refusal(self.code, self.cause, *self.hints, op=operator, detail=self.detail)


def in_layers(flavour: Flavour, layers: Sequence[Any], onnx: Path) -> list[Plugin]:
    """Those that a network uses, which include any that stand behind a standard operator."""
    api, used, has_nameless = flavour.api, [], False
    for layer in layers:
        # The bindings give every layer as the base class.
        if layer.type.name == "PLUGIN_V3":
            layer.__class__ = api.IPluginV3Layer
            core = layer.plugin.get_capability_interface(api.PluginCapabilityType.CORE)
            if core is None:  # as it is for a native plugin, in the bindings before 10.4
                has_nameless = True
                continue
            used.append((core.plugin_name, core.plugin_version, core.plugin_namespace or "", "V3"))
        elif layer.type.name == "PLUGIN_V2":
            layer.__class__ = api.IPluginV2Layer
            made = layer.plugin
            used.append((made.plugin_type, made.plugin_version, made.plugin_namespace or "", "V2"))
    known = libraries.available_plugins() if used or has_nameless else []
    named = [
        Wanted(name, version, (space, *(p.namespace for p in known))).among(known)
        or Plugin.model_validate(
            {"name": name, "version": version, "namespace": space, "interface": interface}
        )
        for name, version, space, interface in dict.fromkeys(used)
    ]
    return list(dict.fromkeys([*named, *(_asked_for(onnx, known) if has_nameless else ())]))


def _asked_for(onnx: Path, known: Sequence[Plugin]) -> Iterator[Plugin]:
    """Gives the V3 plugins that the parser takes for a graph's nodes."""
    known = [plugin for plugin in known if plugin.interface == "V3"]
    for node in leaf_nodes(ir.load(onnx)):
        if not is_standard(node.op_type):
            yield from filter(None, [Wanted.by(node).among(known)])
        elif (
            node.op_type == "RoiAlign" or node.attributes.get_string("reduction", "none") != "none"
        ):
            yield from (plugin for plugin in known if plugin.name == _BEHIND.get(node.op_type))


def explained(complaints: list[Complaint], onnx: Path, flavour: Flavour) -> list[Complaint]:
    """The parser's complaints, with the cause added to each that is about a plugin."""
    if all(is_standard(complaint.op) for complaint in complaints if complaint.op):
        return complaints
    model = ir.load(onnx)
    custom = [node for node in leaf_nodes(model) if is_for_a_plugin(node)]
    has_dynamic_sizes = not all(map(_is_fixed, model.graph.inputs))

    def explain(complaint: Complaint) -> Complaint:
        alike = [node for node in custom if node.op_type == complaint.op]
        for node in [node for node in alike if node.name == complaint.node] or alike:
            is_dynamic = has_dynamic_sizes and not all(map(_is_fixed, filter(None, node.inputs)))
            if why := _why(node, complaint, flavour, is_dynamic=is_dynamic):
                return Explained(
                    **asdict(complaint), code=why.code, cause=why.cause, hints=why.hints
                )
        return complaint

    return list(map(explain, complaints))


def _is_fixed(value: ir.Value) -> bool:
    return value.is_initializer() or (value.shape is not None and value.shape.is_static())


def _why(
    node: ir.Node, complaint: Complaint, flavour: Flavour, *, is_dynamic: bool
) -> Refusal | None:
    wanted, known = Wanted.by(node), libraries.available_plugins()
    if (plugin := wanted.among(known)) is None:
        if not _NOT_FOUND.search(complaint.detail or ""):  # the parser has a layer of that name
            return None
        return libraries.unless_a_library_failed(_missing(wanted, known, flavour))
    instead = replacements.hints(node.op_type)
    if plugin.interface == "V2" and is_dynamic:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        says_so = _NEEDS_DYNAMIC.search(complaint.reason)
        if says_so or creators.has_static_shapes(plugin, attributes):
            return _static(plugin, flavour, instead)
    if _ONLY_V3.search(complaint.reason):
        return Refusal(
            Code.TENSORRT_UNSUPPORTED,
            f"The plugin {plugin} is a V2 one, and {flavour.title} takes only IPluginV3.",
            *instead,
            f"{_PORT} Or convert on a worker that has classic TensorRT 10.",
        )
    if _NOT_CREATED.search(complaint.reason):
        fields = ", ".join(node.attributes) or "none"
        return Refusal(
            Code.LIBRARY_FAILED,
            f"The plugin {plugin} was found, but does not take this node: {complaint.reason}",
            f"Check the node's inputs, and its attributes ({fields}), against the plugin's fields. "
            "The log of `build` has what the plugin printed.",
        )
    return None


def _missing(wanted: Wanted, known: Sequence[Plugin], flavour: Flavour) -> Refusal:
    near = wanted.near(known)
    nearest = f" The nearest that it has: {'; '.join(map(str, near))}." if near else ""
    hints = replacements.hints(wanted.name)
    if any(plugin.name == wanted.name for plugin in near):
        hints.append(
            "The node's text attributes `plugin_version` and `plugin_namespace` say which one it "
            "means. Set those, or register the plugin as the node asks for it."
        )
    return Refusal(
        Code.PLUGIN_MISSING,
        f"{flavour.title} looked for the plugin {wanted}, and this worker has none.{nearest}",
        *hints,
        libraries.HOW_TO_INSTALL,
    )


def _static(plugin: Plugin, flavour: Flavour, instead: Sequence[str]) -> Refusal:
    if flavour.is_rtx:
        others = f"{flavour.title} takes no V2 plugin at all, even at fixed shapes."
    else:
        others = "Or port it to IPluginV2DynamicExt, or give the inputs fixed shapes."
    return Refusal(
        Code.PLUGIN_STATIC_SHAPES,
        f"The plugin {plugin} is written for static shapes (IPluginV2, IPluginV2Ext or "
        "IPluginV2IOExt), and its inputs here have dynamic dimensions. That interface is given "
        "sizes once, as plain numbers, before a dynamic one has a value, so the plugin sees zero "
        "or -1.",
        *instead,
        f"{_PORT} {others}",
    )


@dataclass(frozen=True)
class Shadowed:
    """A node that may be meant for a plugin, and has the name of one of the parser's layers."""

    name: str
    domain: str
    is_custom: bool
    """Then it is of another domain, and need not mean what the layer does."""
    place: Location

    def refusal(self, flavour: Flavour) -> Refusal:
        return Refusal(
            Code.TENSORRT_UNSUPPORTED,
            f"{flavour.title} reads a node's operator name and ignores its domain, so it takes "
            f"{self.domain}.{self.name} for its own {self.name}, which may compute something else.",
            *replacements.hints(self.name),
            "If it means what ONNX's operator does, put the node in ONNX's own domain.",
            "To have a plugin run it, give the operator and the plugin a name that ONNX lacks.",
            op=self.name,
            location=self.place,
        )

    def finding(self, flavour: Flavour) -> Finding:
        summary = (
            f"{flavour.title} has its own layer for {self.name}, with ONNX's meaning, and the "
            "engine has that in place of a plugin."
        )
        return caution(Caution.PLUGIN_REPLACED, summary, self.place)


def shadowed(onnx: Path, is_built_in: Callable[[str], bool]) -> list[Shadowed]:
    """The first node of each such operator."""
    installed = {plugin.name for plugin in libraries.installed_plugins()}
    found: dict[object, Shadowed] = {}
    if not installed and protobuf.domains_of(onnx) <= set(STANDARD_DOMAINS):
        return []
    for node in leaf_nodes(stripping.load(onnx)):
        name, is_custom = node.op_type, node.domain not in STANDARD_DOMAINS
        if (is_custom or name in installed) and is_built_in(name):
            own = Shadowed(name, node.domain, is_custom, origins.place_of(node))
            found.setdefault((node.domain, name), own)
    return list(found.values())


def aborted(node: ir.Node, complaint: Complaint) -> Complaint:
    """Lays a crash on this node at the operator's plugin for it, if there is one."""
    if complaint.phase != "abort" or not (
        plugin := Wanted.by(node).among(libraries.installed_plugins())
    ):
        return complaint
    return Explained(
        **asdict(complaint),
        code=Code.LIBRARY_FAILED,
        cause=f"The process dies ({complaint.reason}) when the plugin {plugin} is given this node.",
        hints=("The end of the log of `build` shows what it printed. Its author must fix it.",),
    )
