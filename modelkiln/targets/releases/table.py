"""Holds one node to a release's operators, types and forms."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from modelkiln.contracts.releases import Release
from modelkiln.extensions.plugin_nodes import is_for_a_plugin
from modelkiln.repairs.context import Context
from modelkiln.targets.releases import forms, operators


def lacks_operator(node: ir.Node, release: Release) -> bool:
    """A release may list an operator that came after its own opset, and that does not count."""
    op = node.op_type
    opset = release.opset >= 21 if op == "GroupNormalization" else onnx.defs.has(op, release.opset)
    return not (operators.has(release, op) and opset) or bool(node.domain)


def lacking_type(node: ir.Node, context: Context, release: Release) -> ir.DataType | None:
    types = filter(None, map(context.sizes.dtype, operators.data_of(node)))
    return next((each for each in types if not operators.takes(release, node.op_type, each)), None)


def lacking(node: ir.Node, context: Context, release: Release) -> str | None:
    """Gives what the release lacks for the node, as a phrase that follows "does not take"."""
    op = node.op_type
    if is_for_a_plugin(node):  # only the device knows its plugins
        return None
    if lacks_operator(node, release):
        return f"{node.domain}::{op}" if node.domain else op
    if dtype := lacking_type(node, context, release):
        return f"{op} on {dtype.name.lower()}"
    form = forms.refused_form(node, context, release)
    return f"{op} {form.what}" if form else None
